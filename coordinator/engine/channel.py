"""Calls in both directions between the coordinator and a front, as pickles on a socket pair that only they hold."""

import asyncio
import pickle
import socket
from collections.abc import Callable, Mapping
from contextlib import suppress
from itertools import count
from typing import Any, Self

from shardline.errors import ShardlineError, UnavailableError

STOPPING = "The server is shutting down."


class Channel:
    """Calls are handled in the order in which they were made."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer
        self._numbers = count(1)
        self._answers: dict[int, asyncio.Future[Any]] = {}

    @classmethod
    async def open(cls, end: socket.socket) -> Self:
        return cls(*await asyncio.open_unix_connection(sock=end))

    def tell(self, name: str, *args: object) -> None:
        """Call a handler at the other end, and want no answer."""
        self._send(name, 0, args)

    async def ask(self, name: str, *args: object) -> Any:
        """Raises the handler's ShardlineError, or UnavailableError if the channel closes first."""
        if self._writer.is_closing():
            raise UnavailableError(STOPPING)
        answer = self._answers[number := next(self._numbers)] = asyncio.get_running_loop().create_future()
        self._send(name, number, args)
        if isinstance(result := await answer, ShardlineError):
            raise result
        return result

    async def serve(self, handlers: Mapping[str, Callable[..., object]]) -> None:
        """Handle calls until either end closes. A handler may be async."""
        tasks: set[asyncio.Task[None]] = set()
        try:
            with suppress(asyncio.IncompleteReadError, ConnectionError):
                while True:
                    size = int.from_bytes(await self._reader.readexactly(4))
                    name, number, args = pickle.loads(await self._reader.readexactly(size))
                    if name is None:
                        self._resolve(number, args)
                        continue
                    try:
                        result = handlers[name](*args)
                    except ShardlineError as error:
                        result = error
                    if asyncio.iscoroutine(result):
                        tasks.add(task := asyncio.create_task(self._answer_later(number, result)))
                        task.add_done_callback(tasks.discard)
                    elif number:
                        self._send(None, number, result)
        finally:
            self.close()
            for number in list(self._answers):
                self._resolve(number, UnavailableError(STOPPING))

    def close(self) -> None:
        """What has been sent is still delivered."""
        self._writer.close()

    async def _answer_later(self, number: int, work: Any) -> None:
        try:
            self._send(None, number, await work)
        except ShardlineError as error:
            self._send(None, number, error)
        except Exception:
            self.close()  # Or the caller would wait for ever.
            raise

    def _resolve(self, number: int, result: object) -> None:
        if not (answer := self._answers.pop(number)).cancelled():
            answer.set_result(result)

    def _send(self, name: str | None, number: int, content: object) -> None:
        """An answer has no name."""
        if not self._writer.is_closing():
            data = pickle.dumps((name, number, content))
            self._writer.writelines((len(data).to_bytes(4), data))
