"""A semaphore and a thread pool that clients share fairly."""

import asyncio
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from typing import TypeVar

_Result = TypeVar("_Result")


class FairSemaphore:
    """A client can take every place, but its backlog waits outside the shared queue, so it delays only itself."""

    def __init__(self, count: int) -> None:
        self._shared = asyncio.Semaphore(count)
        self._own: defaultdict[int, asyncio.Semaphore] = defaultdict(lambda: asyncio.Semaphore(count))

    async def acquire(self, client: int, timeout: float | None = None) -> ExitStack:
        """Closing the result releases the place. Only the wait behind the client's own can raise TimeoutError."""
        with ExitStack() as held:
            for semaphore, seconds in ((self._own[client], timeout), (self._shared, None)):
                async with asyncio.timeout(seconds):
                    await semaphore.acquire()
                held.callback(semaphore.release)
            return held.pop_all()


class FairThreads:
    def __init__(self, count: int, name: str) -> None:
        self._pool, self._places = ThreadPoolExecutor(count, thread_name_prefix=name), FairSemaphore(count)

    async def run(self, client: int, work: Callable[[], _Result]) -> _Result:
        with await self._places.acquire(client):
            return await asyncio.get_running_loop().run_in_executor(self._pool, work)
