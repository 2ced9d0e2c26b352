"""Places that clients take in turn: in a pool of threads, and in a turn of the event loop."""

import asyncio
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

_Result = TypeVar("_Result")


class FairThreads:
    """A client can fill every thread, but its backlog waits outside the pool's queue, so it delays only itself."""

    def __init__(self, count: int, name: str) -> None:
        self._pool = ThreadPoolExecutor(count, thread_name_prefix=name)
        self._places: defaultdict[int, asyncio.Semaphore] = defaultdict(lambda: asyncio.Semaphore(count))

    async def run(self, client: int, work: Callable[[], _Result]) -> _Result:
        async with self._places[client]:
            return await asyncio.get_running_loop().run_in_executor(self._pool, work)


class FairTurns:
    """Lets so many callers go on in each turn of the loop. As above, a client's backlog delays only itself."""

    def __init__(self, count: int) -> None:
        self._turn = asyncio.Semaphore(count)
        self._places: defaultdict[int, asyncio.Semaphore] = defaultdict(lambda: asyncio.Semaphore(count))

    async def wait(self, client: int) -> None:
        async with self._places[client]:
            await self._turn.acquire()
        asyncio.get_running_loop().call_soon(self._turn.release)
