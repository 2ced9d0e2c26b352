"""The engine as a front has it: the coordinator's Engine, at the other end of a Channel."""

from collections.abc import Mapping
from functools import partial
from itertools import count

from shardline.coordinator.engine.channel import Channel
from shardline.coordinator.engine.interface import ClusterStatus, EngineState, EngineStats, Submission
from shardline.coordinator.engine.ledger import Usage
from shardline.coordinator.engine.response_store import Found, StoredResponse
from shardline.coordinator.engine.streams import Batch, RequestStream


class RemoteEngine:
    def __init__(self, channel: Channel) -> None:
        self.state = EngineState()
        self.handlers = {"state": partial(setattr, self, "state"), "news": self._deliver}
        self._channel = channel
        self._numbers = count()
        self._streams: dict[int, RequestStream] = {}

    async def submit(self, submission: Submission) -> list[RequestStream]:
        """Queue all of its choices or none. Raises QueueFullError or UnavailableError."""
        numbers = [next(self._numbers) for _ in submission.choices]
        streams = {number: RequestStream(partial(self._close, number)) for number in numbers}
        self._streams |= streams  # Before the answer, which the first tokens may follow at once.
        try:
            await self._channel.ask("submit", submission, numbers)
        except BaseException:  # If the caller has left, the request may have been queued all the same.
            for stream in streams.values():
                stream.close()
            raise
        return list(streams.values())

    async def check_room(self, client: int) -> None:
        """Raise QueueFullError if one choice would not fit, so that a request is refused before it is read."""
        if self.state.queue_is_full:
            await self._channel.ask("check_room", client)

    async def report(self) -> tuple[EngineStats, ClusterStatus]:
        stats, status = await self._channel.ask("report")
        return stats, status

    def record_usage(self, usages: Mapping[str, Usage]) -> None:
        self._channel.tell("record_usage", usages)

    async def tenant_usage(self) -> Mapping[str, Usage]:
        usages: Mapping[str, Usage] = await self._channel.ask("tenant_usage")
        return usages

    async def profile(self, gang: int | None, rank: int, seconds: float) -> bytes:
        """A gzipped Chrome trace of one rank. `gang` None is the first that serves."""
        trace: bytes = await self._channel.ask("profile", gang, rank, seconds)
        return trace

    async def load_adapter(self, name: str, source: str, replaces: bool) -> None:
        await self._channel.ask("load_adapter", name, source, replaces)

    async def unload_adapter(self, name: str) -> bool:
        return bool(await self._channel.ask("unload_adapter", name))

    async def adapter_usage(self) -> tuple[int, list[str], list[str]] | None:
        """The slots of a replica, the adapters that run and those that wait. None if there are no slots."""
        usage: tuple[int, list[str], list[str]] | None = await self._channel.ask("adapter_usage")
        return usage

    async def store_response(self, client: int, response_id: str, response: StoredResponse) -> None:
        await self._channel.ask("store_response", client, response_id, response)

    async def find_response(self, client: int, response_id: str, delete: bool) -> Found:
        found: Found = await self._channel.ask("find_response", client, response_id, delete)
        return found

    def _deliver(self, batch: Batch) -> None:
        for number, news in zip(batch[::2], batch[1::2], strict=True):
            if stream := self._streams.get(number):
                stream.receive(news)

    def _close(self, number: int, is_unfinished: bool) -> None:
        if self._streams.pop(number, None) and is_unfinished:
            self._channel.tell("abort", number)
