"""Untrusted grammars are built and compiled first in child processes, with caps on CPU time and memory."""

import asyncio
import json
import pickle
import socket
import subprocess
import time
from collections import OrderedDict
from contextlib import suppress
from secrets import randbits
from typing import Any
from weakref import WeakValueDictionary

from shardline.contracts.grammar_tokens import QUICK_COMPILE_SECONDS, SLOW_COMPILES
from shardline.contracts.sampling import GrammarUse
from shardline.coordinator.front.grammar.builder import Grammars, GrammarSource, unusable
from shardline.coordinator.front.grammar.process import MAX_MEMORY_BYTES
from shardline.coordinator.front.turns import FairSemaphore
from shardline.errors import InvalidRequestError, QueueFullError, UnavailableError
from shardline.system.process import spawn

MAX_CPU_SECONDS = 1.5

_SLOW_WAIT_SECONDS = 1.0
_STUCK_SECONDS = 30.0  # For a child that uses no CPU time, such as a stopped one.
_CACHE_CHARACTERS = 32 * 2**20
_ENTRY_CHARACTERS = 1024  # What an entry costs besides its grammar.
_OVERRUN_MEMORY_SECONDS = 60.0  # A child may also die for no fault of its grammar.


class GrammarPool:
    """A grammar gets a short try first, and only then queues for a long one, so slow grammars hold up no quick one."""

    def __init__(self, grammars: Grammars) -> None:
        """Starts nothing until the first grammar."""
        self._server = _ForkServer(grammars)
        self._quick, self._slow = FairSemaphore(SLOW_COMPILES), FairSemaphore(SLOW_COMPILES)
        self._cache: OrderedDict[tuple[int, bytes], dict[str, Any]] = OrderedDict()  # The stalest first.
        self._cached_characters = 0
        self._locks: WeakValueDictionary[tuple[int, bytes], asyncio.Lock] = WeakValueDictionary()

    async def check(self, source: GrammarSource, client: int, choices: int = 1) -> tuple[str, GrammarUse]:
        """The grammar of one request. Cancelling this ends the child.

        Raises InvalidRequestError, QueueFullError or UnavailableError.
        """
        name = client, source.digest  # By client, or a quick answer would show what others had sent.
        async with self._locks.setdefault(name, asyncio.Lock()):  # Equal requests wait for the first.
            answer = self._cache.get(name)
            if answer is None or time.monotonic() > answer.get("expires", float("inf")):
                self._remember(name, answer := await self._try_both_lanes(source, client))
            else:
                self._cache.move_to_end(name)
        if "grammar" in answer:
            return answer["grammar"], GrammarUse(randbits(63) + 1, choices, answer["seconds"], answer["size_bytes"])
        if "refusal" in answer:
            raise InvalidRequestError(answer["refusal"], answer["field"])
        limits = f"{MAX_CPU_SECONDS} s or {MAX_MEMORY_BYTES >> 20} MiB"
        raise unusable(source.field, f"it nests too deeply, or takes more than {limits} to compile")

    def close(self) -> None:
        self._server.close()

    async def _try_both_lanes(self, source: GrammarSource, client: int) -> dict[str, Any]:
        with await self._quick.acquire(client):
            answer = await self._server.run(source, QUICK_COMPILE_SECONDS)
        if not answer:
            try:
                with await self._slow.acquire(client, _SLOW_WAIT_SECONDS):
                    answer = await self._server.run(source, MAX_CPU_SECONDS)
            except TimeoutError:
                raise QueueFullError("Too many large schemas or regexes are being compiled. Retry later.") from None
        if "bug" in answer:
            raise RuntimeError(f"Building a grammar failed:\n{answer['bug']}")
        return answer or {"expires": time.monotonic() + _OVERRUN_MEMORY_SECONDS}

    def _remember(self, name: tuple[int, bytes], answer: dict[str, Any]) -> None:
        if name in self._cache:
            self._cached_characters -= _weight(self._cache.pop(name))
        self._cache[name] = answer
        self._cached_characters += _weight(answer)
        while self._cached_characters > _CACHE_CHARACTERS:
            self._cached_characters -= _weight(self._cache.popitem(last=False)[1])


def _weight(answer: dict[str, Any]) -> int:
    return _ENTRY_CHARACTERS + len(answer.get("grammar", ""))


class _ForkServer:
    """The client of the process in process.py, which is started again if it dies."""

    def __init__(self, grammars: Grammars) -> None:
        self._grammars = grammars
        self._process: subprocess.Popen[bytes] | None = None
        self._control: socket.socket
        self._ready: asyncio.Task[bool]

    async def run(self, source: GrammarSource, cpu_seconds: float) -> dict[str, Any]:
        """A child's answer, which is empty if it died."""
        if self._process is None or self._process.poll() is not None:
            self._start()
        process, loop, parts = self._process, asyncio.get_running_loop(), []
        with suppress(OSError):  # TimeoutError is one.
            async with asyncio.timeout(_STUCK_SECONDS):
                if await asyncio.shield(self._ready) and process is self._process:
                    ours, theirs = socket.socketpair()
                    with ours:
                        with theirs:
                            socket.send_fds(self._control, [b"."], [theirs.fileno()])
                        ours.setblocking(False)
                        await loop.sock_sendall(ours, pickle.dumps((cpu_seconds, source)))
                        while part := await loop.sock_recv(ours, 2**20):
                            parts.append(part)
                    answer: dict[str, Any] = json.loads(b"".join(parts) or "{}")
                    return answer
        if process is self._process:
            self.close()
        raise UnavailableError("The process that compiles grammars has stopped. Try again.")

    def close(self) -> None:
        if self._process is not None:
            self._process.kill()
            self._process.wait()
            self._process, control = None, self._control
            self._ready.add_done_callback(lambda _: control.close())

    def _start(self) -> None:
        self.close()
        self._control, theirs = socket.socketpair()
        self._control.setblocking(False)
        env = {"MALLOC_ARENA_MAX": "1"}  # A second arena would reserve address space, which the memory cap counts.
        with theirs:
            self._process = spawn("shardline.coordinator.front.grammar.process", env=env, stdin=theirs)
        self._ready = asyncio.create_task(self._send_vocabulary(self._control))

    async def _send_vocabulary(self, control: socket.socket) -> bool:
        loop = asyncio.get_running_loop()
        with suppress(OSError):
            await loop.sock_sendall(control, pickle.dumps(self._grammars))
            return bool(await loop.sock_recv(control, 1))
        return False
