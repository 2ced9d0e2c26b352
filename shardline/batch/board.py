"""The actor through which the driver talks with the Answerer, whose handle Ray Data keeps to itself."""

from dataclasses import dataclass, field

from shardline.batch.progress import Tally
from shardline.batch.sender import Models, Server
from shardline.errors import ShardlineError


@dataclass
class Notices:
    serving: tuple[Server, Models] | None = None
    failure: ShardlineError | None = None
    trouble: str | None = None
    reports: int = 0  # The Answerer's heartbeat.
    awaits_reader: bool = False
    tally: Tally = field(default_factory=Tally)


class Board:
    def __init__(self) -> None:
        self._notices = Notices()

    def read(self) -> Notices:
        return self._notices

    def open(self, server: Server, served: Models) -> None:
        self._notices.serving = server, served

    def await_reader(self, awaited: bool) -> None:
        self._notices.awaits_reader = awaited

    def fail(self, failure: ShardlineError) -> None:
        self._notices.failure = self._notices.failure or failure

    def report(self, news: Tally, trouble: str | None) -> Notices:
        self._notices.reports += 1
        self._notices.tally += news
        self._notices.trouble = trouble
        return self._notices
