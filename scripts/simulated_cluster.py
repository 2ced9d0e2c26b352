"""A real `shardline coordinator` with simulated workers, and a plain client of each of its ports."""

import asyncio
import json
import os
import re
import string
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import AbstractAsyncContextManager, ExitStack, asynccontextmanager, contextmanager
from dataclasses import dataclass
from itertools import product
from pathlib import Path

import aiohttp
import grpc
import tokenizers
from tokenizers import decoders, models, pre_tokenizers

from shardline.sdk.base import CHANNEL_OPTIONS
from shardline.v1 import inference_pb2 as pb
from shardline.v1.inference_pb2_grpc import InferenceStub

WORDS = ["".join(pair) for pair in product(string.ascii_lowercase, repeat=2)]  # Each is one of the tiny model's tokens.
API_KEY = "simulated"  # Scrapes send it, in case the flags ask for keys.
_PATIENCE_SECONDS = 400
_CONNECTIONS = 4096  # Linux's usual listen backlog. Past it, the kernel may drop or reset new connections.
_WORKER = Path(__file__).with_name("simulated_worker.py")


def write_tiny_model(folder: Path) -> Path:
    """All that a coordinator reads of a model."""
    letters = [("Ġ", letter) for letter in string.ascii_lowercase]
    merges = letters + [("Ġ" + word[0], word[1]) for word in WORDS]
    pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    tokenizer = tokenizers.Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, merges))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(), decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))
    template = "{% for message in messages %}{{ message.role }}: {{ message.content }}\n{% endfor %}assistant:"
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": template}))
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 32, "num_attention_heads": 1}
    config = {"architectures": ["LlamaForCausalLM"], "vocab_size": len(pieces), "max_position_embeddings": 8192}
    (folder / "config.json").write_text(json.dumps(config | sizes))
    return folder


class Cluster:
    def __init__(self, model: object, flags: tuple[object, ...], log: Path, cleanup: ExitStack, ranks: int) -> None:
        self.model, self._log, self._cleanup, self._ranks = model, log, cleanup, ranks
        self._has_stages = "--pipeline-parallel-size" in flags  # Of one rank each.
        flags += () if self._has_stages else ("--tensor-parallel-size", ranks)
        self.workers: list[subprocess.Popen] = []
        ports = ("--port", 0, "--grpc-port", 0, "--worker-port", 0)
        self.coordinator = self._start("-m", "shardline", "coordinator", model, "--load-format=dummy", *ports, *flags)
        self._worker_address = self._wait(lambda: re.search(r"Workers join at ([\d.:]+)", self.log))[1]

    @property
    def log(self) -> str:
        return self._log.read_text()

    def grow_to(self, gangs: int, step_seconds: float) -> None:
        flags = ("--coordinator", self._worker_address, "--step-seconds", step_seconds, "--ranks", self._ranks)
        for gang in range(len(self.workers) // self._ranks, gangs):
            for slot, ends in enumerate(self._pipe_ends()):
                place = (
                    "--supervisor",
                    f"gang-{gang}",
                    "--slot",
                    slot,
                    *["--stages"] * self._has_stages,
                    "--pipes",
                    *ends,
                )
                self.workers.append(self._start(_WORKER, *flags, *place, pass_fds=ends))
                for end in ends:
                    os.close(end)
        ready = self._wait(lambda: re.search(r"Serving .* at (\S+) and grpc://([\d.:]+)", self.log))
        self.http_url, self.grpc_address = ready.groups()
        self._wait(lambda: self.metrics()['gangs{state="serving"}'] == gangs)

    def metrics(self) -> dict[str, float]:
        """Without the `shardline_` of their names."""
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        direct.addheaders = [("Authorization", f"Bearer {API_KEY}")]
        with direct.open(f"{self.http_url}/metrics", timeout=60) as reply:
            samples = [line.rsplit(" ", 1) for line in reply.read().decode().splitlines() if line[0] != "#"]
        return {name.removeprefix("shardline_"): float(value) for name, value in samples}

    def waits(self, start: float, end: float) -> list[float]:
        """The seconds of each wait of a worker for a step, between two times on time.monotonic()."""
        spans = [tuple(map(float, span)) for span in re.findall(r"Waited from ([\d.]+) to ([\d.]+)", self.log)]
        return [min(until, end) - max(since, start) for since, until in spans if since < end and until > start]

    def _pipe_ends(self) -> list[list[int]]:
        """Each rank's, in a ring of stages or else in a star around rank 0."""
        pipes = [os.pipe() for _ in range(self._ranks - (not self._has_stages))]
        if self._has_stages:
            return [[pipes[slot - 1][0], pipes[slot][1]] for slot in range(self._ranks)]
        return [[reader for reader, _ in pipes], *([writer] for _, writer in pipes)]

    def _start(self, *args: object, **options) -> subprocess.Popen:
        keyless = {name: value for name, value in os.environ.items() if not name.endswith("_API_KEY")}
        with self._log.open("ab") as log:
            command = [sys.executable, *map(str, args)]
            process = subprocess.Popen(command, stdout=log, stderr=log, env=keyless, **options)
        self._cleanup.callback(process.wait)
        self._cleanup.callback(process.kill)
        return process

    def _wait(self, condition: Callable[[], object]):
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while not (outcome := condition()):
            if time.monotonic() > deadline or any(p.poll() is not None for p in (self.coordinator, *self.workers)):
                raise RuntimeError(f"The cluster did not start:\n{self.log}")
            time.sleep(0.05)
        return outcome


@contextmanager
def simulated_cluster(model: object, *flags: object, step_seconds: float, ranks: int = 1) -> Iterator[Cluster]:
    """With one gang. A `model` of None is the tiny one."""
    with ExitStack() as cleanup:
        folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory()))
        cluster = Cluster(model or write_tiny_model(folder), flags, folder / "log", cleanup, ranks)
        cluster.grow_to(1, step_seconds)
        yield cluster


async def until(condition: Callable[[], object]) -> None:
    """The condition may block, as a scrape does."""
    async with asyncio.timeout(_PATIENCE_SECONDS):
        while not await asyncio.to_thread(condition):
            await asyncio.sleep(0.05)


@dataclass(frozen=True)
class Chat:
    text: str
    max_tokens: int
    streamed: bool = True  # gRPC always streams.
    abort: bool = False  # Hang up after the first chunk.


@dataclass(frozen=True)
class Outcome:
    status: str  # "ok", "aborted", "refused" or "invalid". Anything else raises.
    tokens: int = 0  # As the reply's usage has it.


class HttpCaller:
    def __init__(self, session: aiohttp.ClientSession) -> None:
        self._session = session
        self.chunks = self.words = 0

    async def send(self, chat: Chat) -> Outcome:
        body = {"messages": [{"role": "user", "content": chat.text}], "max_tokens": chat.max_tokens}
        body |= {"stream": True, "stream_options": {"include_usage": True}} if chat.streamed else {}
        async with self._session.post("/v1/chat/completions", json=body) as reply:
            if status := {429: "refused", 400: "invalid"}.get(reply.status):
                await reply.read()
                return Outcome(status)
            reply.raise_for_status()
            tail = b""
            async for data in reply.content.iter_any():
                self.chunks += data.count(b'"delta"')
                self.words += data.count(b" ") - data.count(b"data:")  # The JSON has no spaces of its own.
                tail = (tail + data)[-512:]
                if chat.abort:
                    reply.close()
                    return Outcome("aborted")
        return Outcome("ok", int(re.findall(rb'"completion_tokens":(\d+)', tail)[0]))


class GrpcCaller:
    def __init__(self, channel: grpc.aio.Channel) -> None:
        self._stub = InferenceStub(channel)
        self.chunks = self.words = 0

    async def send(self, chat: Chat) -> Outcome:
        prompt = {"chat": {"messages": [{"role": "user", "content": chat.text}]}}
        call = self._stub.Generate(pb.GenerateRequest(prompt=prompt, options={"max_tokens": chat.max_tokens}))
        try:
            async for response in call:
                self.chunks += 1
                self.words += response.text.count(" ")
                tokens = response.usage.completion_tokens
                if chat.abort:
                    return Outcome("aborted")
        except grpc.aio.AioRpcError as error:
            if status := {"RESOURCE_EXHAUSTED": "refused", "INVALID_ARGUMENT": "invalid"}.get(error.code().name):
                return Outcome(status)
            raise
        finally:
            call.cancel()
        return Outcome("ok", tokens)


@asynccontextmanager
async def _http_caller(url: str) -> AsyncIterator[HttpCaller]:
    patient = aiohttp.ClientTimeout()  # Its default for connecting counts the client's own backlog.
    pool = aiohttp.TCPConnector(limit=_CONNECTIONS)
    async with aiohttp.ClientSession(url, connector=pool, timeout=patient) as session:
        yield HttpCaller(session)


@asynccontextmanager
async def _grpc_caller(address: str) -> AsyncIterator[GrpcCaller]:
    async with grpc.aio.insecure_channel(address, CHANNEL_OPTIONS) as channel:
        yield GrpcCaller(channel)


def caller(target: str) -> AbstractAsyncContextManager[HttpCaller | GrpcCaller]:
    """`target` is a cluster's `http_url` or its `grpc_address`."""
    return _http_caller(target) if target.startswith("http://") else _grpc_caller(target)
