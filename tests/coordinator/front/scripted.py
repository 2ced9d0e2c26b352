"""A real front on loopback, before an engine that follows a script."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import cache

from shardline.coordinator.api.served_model import ServedModel
from shardline.coordinator.front import Front
from shardline.coordinator.interface import EngineStats, TokenChunk, TokenLogprobs
from shardline.model_spec import load_model_spec
from shardline.sampling import Sampling
from shardline.settings import Settings
from tests.coordinator.text.checkpoints import smollm_folder, smollm_tokenizer

CONTEXT = 512
VOCAB = 49152
EOS = 2
CACHED_TOKENS = 1
HELLO = [{"role": "user", "content": "Hello"}]


def ids(text: str) -> list[int]:
    return smollm_tokenizer().encode(text, False)


class ScriptedStream:
    """Draws the script's tokens. When they run out it raises the engine's error, or waits for one."""

    def __init__(self, engine: "ScriptedEngine", prompt: Sequence[int], sampling: Sampling) -> None:
        self.prompt, self.sampling = list(prompt), sampling
        self.closed = asyncio.Event()
        self._engine = engine
        self._script = list(engine.script)
        self._drawn = 0

    async def read(self) -> TokenChunk:
        await asyncio.sleep(0)
        if not self._script:
            raise await asyncio.shield(self._engine.error)
        token_ids, reason = [], None
        while self._script and reason is None and len(token_ids) < self._engine.chunk_size:
            token_ids.append(self._script.pop(0))
            self._drawn += 1
            if token_ids[-1] in self.sampling.stop_token_ids:
                reason = "stop"
            elif self._drawn == self.sampling.max_tokens:
                reason = "length"
        logprobs = None
        if (count := self.sampling.logprobs) is not None:
            logprobs = [TokenLogprobs(-0.5, [(drawn, -0.5), (EOS + 1, float("-inf"))][:count]) for drawn in token_ids]
        return TokenChunk(token_ids, logprobs, reason, CACHED_TOKENS)

    def close(self) -> None:
        self.closed.set()


class ScriptedEngine:
    max_model_len = CONTEXT

    def __init__(self) -> None:
        self.script = [*ids("Hi there"), EOS]
        self.chunk_size = 1
        self.failure: str | None = None
        self.refusal: Exception | None = None
        self.error: asyncio.Future[Exception] = asyncio.get_running_loop().create_future()
        self.streams: list[ScriptedStream] = []
        self.submitted = asyncio.Event()

    def submit(self, prompt: Sequence[int], sampling: Sampling) -> ScriptedStream:
        if self.refusal:
            raise self.refusal
        self.streams.append(ScriptedStream(self, prompt, sampling))
        self.submitted.set()
        return self.streams[-1]

    def stats(self) -> EngineStats:
        return EngineStats(3, 4, 0.25, 5, 60, 20, 7, 1.5)

    async def aborted(self) -> bool:
        """Whether the latest request is closed, or soon will be."""
        await asyncio.wait_for(self.submitted.wait(), 20)
        return await asyncio.wait_for(self.streams[-1].closed.wait(), 20)


@dataclass
class Server:
    front: Front
    engine: ScriptedEngine


def settings(**flags) -> Settings:
    return Settings(**{"model": "smol", "port": 0, "grpc_port": 0, **flags})


@cache
def smollm(skip_tokenizer_init: bool = False) -> ServedModel:
    spec = load_model_spec(smollm_folder(), {})
    return ServedModel.load(smollm_folder(), spec, settings(skip_tokenizer_init=skip_tokenizer_init))


@asynccontextmanager
async def serving(**flags) -> AsyncIterator[Server]:
    front = await Front.bind(settings(**flags))
    try:
        front._model = smollm(flags.get("skip_tokenizer_init", False))  # load() would take 0.2 s a test.
        engine = ScriptedEngine()
        await front.start(engine)
        yield Server(front, engine)
    finally:
        await front.stop()
