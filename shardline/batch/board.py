"""The actor through which the driver talks with the Answerer, whose handle Ray Data keeps to itself."""

from dataclasses import dataclass, field

from shardline.batch.progress import Tally
from shardline.batch.sender import Server
from shardline.errors import ShardlineError


@dataclass
class Notices:
    serving: tuple[Server, list[str]] | None = None
    failure: ShardlineError | None = None
    trouble: str | None = None
    tally: Tally = field(default_factory=Tally)


class Board:
    def __init__(self) -> None:
        self._notices = Notices()

    def read(self) -> Notices:
        return self._notices

    def open(self, server: Server, served: list[str]) -> None:
        self._notices.serving = server, served

    def fail(self, failure: ShardlineError) -> None:
        self._notices.failure = self._notices.failure or failure

    def report(self, news: Tally, trouble: str | None) -> Notices:
        self._notices.tally += news
        self._notices.trouble = trouble
        return self._notices
