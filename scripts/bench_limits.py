"""Sends hostile requests to a real server on a tiny model, each beside a plain stream.

    python scripts/bench_limits.py [REGEX]    # Only the rows whose name matches.

Exits 1 if one takes over 5 s or pauses the stream for 1 s. The server is killed at 2 GB beyond its idle size.
"""

import asyncio
import gzip
import io
import json
import re
import sys
import tempfile
import time
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any

import aiohttp
import grpc
import psutil

from shardline.coordinator.front import limits
from shardline.sdk.base import CHANNEL_OPTIONS
from shardline.v1 import inference_pb2 as pb

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.checkpoints import save_random_checkpoint
from tests.coordinator.front.scripted import TOOLS_TEMPLATE
from tests.serving import serve

MEMORY_CAP, ANSWER_SECONDS, PAUSE_SECONDS = 2 * 10**9, 5, 1
CONTEXT = 32768
TEXT, CHAT = "/v1/completions", "/v1/chat/completions"
USER = {"role": "user", "content": "Hi"}
Send = Callable[[], Awaitable[object]]


class Bench:
    def __init__(self, server: Any, http: aiohttp.ClientSession, channel: grpc.Channel) -> None:
        self.server, self.http, self.channel = server, http, channel
        self.root = psutil.Process(server.process.pid)
        self.idle = self.memory()
        self.peak, self.pause, self.last_token_at = 0, 0.0, time.monotonic()

    def memory(self) -> int:
        total = 0
        for process in (self.root, *self.root.children(recursive=True)):
            with suppress(psutil.NoSuchProcess):
                total += process.memory_info().rss
        return total

    async def cap_memory(self) -> None:
        while (used := self.memory() - self.idle) < MEMORY_CAP:
            self.peak = max(self.peak, used)
            await asyncio.sleep(0.05)
        self.root.kill()
        raise MemoryError(f"The server grew by {used} bytes.")

    async def stream(self) -> None:
        body = {"prompt": "a", "max_tokens": 2000, "ignore_eos": True, "stream": True, "return_token_ids": True}
        while True:
            async with self.http.post(TEXT, json=body) as response:
                response.raise_for_status()
                async for _ in response.content.iter_any():
                    self.pause = max(self.pause, time.monotonic() - self.last_token_at)
                    self.last_token_at = time.monotonic()

    def post(self, path: str = TEXT, data: bytes = b"", encoding: str = "identity", **fields: Any) -> Send:
        prompt = {"messages": [USER]} if path == CHAT else {"prompt": "a"}
        data = data or json.dumps(prompt | {"max_tokens": 1} | fields, ensure_ascii=False).encode()

        async def send() -> int:
            async with self.http.post(path, data=io.BytesIO(data), headers={"Content-Encoding": encoding}) as response:
                async for _ in response.content.iter_any():
                    pass
                return response.status

        return send

    def rpc(self, data: bytes = b"", compression: grpc.Compression | None = None, **options: Any) -> Send:
        data = data or pb.GenerateRequest(prompt={"text": "a"}, options={"max_tokens": 1} | options).SerializeToString()

        def send() -> str:
            call: Any = self.channel.unary_stream("/shardline.v1.Inference/Generate")(data, compression=compression)
            with suppress(grpc.RpcError):
                list(call)
            return str(call.code().name)

        return partial(asyncio.to_thread, send)  # Compressing on this loop would look like a pause.

    def hang_up(self, *sends: Send) -> Send:
        """The time is that of another client's small grammar, a second after these were sent."""

        async def send() -> object:
            with suppress(TimeoutError):
                await asyncio.wait_for(asyncio.gather(*(each() for each in sends)), 1)
            return await self.post(CHAT, guided_regex="[ab]+")()

        return send

    async def unread(self) -> object:
        body = {"prompt": "a", "max_tokens": 30_000, "ignore_eos": True, "logprobs": 20, "stream": True}
        async with AsyncExitStack() as streams:
            for _ in range(16):
                await streams.enter_async_context(self.http.post(TEXT, json=body))
            await asyncio.sleep(2)
            return await self.post()()

    async def measure(self, name: str, send: Send) -> tuple[float, bool]:
        await asyncio.sleep(0.2)  # Making the request held this loop.
        self.peak, self.pause, started = 0, 0.0, time.monotonic()
        status = await send()
        seconds = time.monotonic() - started
        await asyncio.sleep(0.2)
        pause = max(self.pause, time.monotonic() - self.last_token_at)
        passed = seconds < ANSWER_SECONDS and pause < PAUSE_SECONDS and status not in (500, "INTERNAL", "UNKNOWN")
        print(f"{name:46}{status!s:>20}{seconds:8.2f}{pause:8.2f}{self.peak / 1e6:8.0f}{'' if passed else '  FAILED'}")
        return seconds, passed


def optional(count: int, stem: str = "p") -> dict[str, Any]:
    return {"type": "object", "properties": {f"{stem}{n}": {"type": "string"} for n in range(count)}}


def hostile(b: Bench) -> dict[str, Callable[[], Send]]:
    call = {
        "role": "assistant",
        "tool_calls": [{"function": {"name": "f", "arguments": f'{{"a":[{"[]," * 5 * 10**6}0]}}'}}],
    }
    return {
        "a const of 40,000 keys": lambda: b.post(guided_json={"const": {f"k{n}": n for n in range(40_000)}}),
        "a? 100,000 times": lambda: b.post(guided_regex="a?" * 100_000),
        "a? 100,000 times, gRPC": lambda: b.rpc(structured_outputs={"regex": "a?" * 100_000}),
        "6 schemas of 5,000 properties, a hang-up": lambda: b.hang_up(
            *(b.post(guided_json=optional(5000, stem)) for stem in "abcdef")
        ),
        "2,000 properties, n 128, a hang-up": lambda: b.hang_up(b.post(guided_json=optional(2000), n=128)),
        "a cache_salt of 2 MiB": lambda: b.post(prompt=["a"] * 8, n=128, cache_salt="s" * 2**21),
        "a cache_salt of 2 MiB, gRPC": lambda: b.rpc(n=128, cache_salt="s" * 2**21),
        "10 MB of emoji": lambda: b.post(prompt="\N{GRINNING FACE}" * 2_500_000),
        "16 streams with logprobs, unread": lambda: b.unread,
        "8 million prompt logprobs": lambda: b.post(prompt=[[5] * 8000] * 8, n=128, prompt_logprobs=0),
        "an echo of 80 MB": lambda: b.post(prompt="-" * 640_000, n=128, echo=True),
        "a million levels of nesting": lambda: b.post(data=b"[" * 10**6),
        "16 MiB of empty lists": lambda: b.post(metadata=[[]] * 4_000_000),
        "5 million lists in a call's arguments": lambda: b.post(CHAT, messages=[USER, call]),
        "80,000 messages": lambda: b.post(CHAT, messages=[USER] * 80_000),
        "8 million messages, gRPC": lambda: b.rpc(
            pb.GenerateRequest(prompt={"chat": {"messages": [{}] * 1000}}).SerializeToString() * 8000
        ),
        "4 GB of gzip": lambda: b.post(data=gzip.compress(b" " * 2**25) * 128, encoding="gzip"),
        "256 MB of gzip, gRPC": lambda: b.rpc(b" " * 2**28, grpc.Compression.Gzip),
    }


def sized(b: Bench) -> dict[str, tuple[int, Callable[[int], Send]]]:
    """Each limit, and a request of a given size."""
    return {
        "body bytes": (2**24 - 100, lambda n: b.post(user="u" * n)),
        "token ids": (limits.MAX_LISTED_INTEGERS, lambda n: b.post("/detokenize", tokens=[100] * n)),
        "JSON values": (limits.MAX_OTHER_VALUES - 10, lambda n: b.post(metadata=["a"] * n)),
        "messages": (limits.MAX_MESSAGES, lambda n: b.post("/tokenize", messages=[USER] * n)),
        "tools": (
            limits.MAX_TOOLS,
            lambda n: b.post("/tokenize", messages=[USER], tools=[{"function": {"name": f"f{i}"}} for i in range(n)]),
        ),
        "choices": (
            limits.MAX_CHOICES - 24,
            lambda n: b.post(prompt=["a"] * n, cache_salt="s" * limits.MAX_CACHE_SALT_LENGTH),
        ),
        "stops, n 128": (
            limits.MAX_STOP_STRINGS,
            lambda n: b.post(n=128, stop=[f"{i:x>{limits.MAX_STOP_LENGTH}}" for i in range(n)]),
        ),
        "logit biases, n 128": (
            limits.MAX_LOGIT_BIASES,
            lambda n: b.post(n=128, logit_bias=dict.fromkeys(range(n), 1)),
        ),
        "strings to choose among": (
            limits.MAX_FORMAT_CHOICES,
            lambda n: b.post(guided_choice=[f"c{i}" for i in range(n)]),
        ),
    }


async def run(server: Any, pattern: str) -> bool:
    passed = True
    async with aiohttp.ClientSession(server.http_url) as http, asyncio.TaskGroup() as group:
        bench = Bench(server, http, grpc.insecure_channel(server.grpc_address, CHANNEL_OPTIONS))
        beside = [group.create_task(bench.cap_memory()), group.create_task(bench.stream())]
        await bench.post(guided_regex="a")()  # A warm-up.
        print(f"{'Request':46}{'Status':>20}{'Time, s':>8}{'Pause':>8}{'MB':>8}")
        for name, make in hostile(bench).items():
            if re.search(pattern, name):
                passed &= (await bench.measure(name, await asyncio.to_thread(make)))[1]
        for name, (most, make_sized) in sized(bench).items():
            if re.search(pattern, name):
                tenth, whole = [await bench.measure(f"{n:,} {name}", make_sized(n)) for n in (most // 10, most)]
                print(f"  Ten times the size took {whole[0] / tenth[0]:.1f} times as long.")
                passed &= tenth[1] and whole[1]
        for task in beside:
            task.cancel()
    return passed


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        model = save_random_checkpoint(Path(folder), "llama", tokenizer=True, max_position_embeddings=CONTEXT)
        flags = "--max-model-len", CONTEXT, "--num-gpu-blocks-override", 2048, "--chat-template", TOOLS_TEMPLATE
        with serve(model, *flags) as server:
            sys.exit(not asyncio.run(run(server, "".join(sys.argv[1:]))))
