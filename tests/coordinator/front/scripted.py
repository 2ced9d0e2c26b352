"""A real front on loopback, before an engine that follows a script."""

import asyncio
import gzip
import json
import time
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Sequence
from contextlib import ExitStack, asynccontextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import aiohttp
import grpc
import openai
from prometheus_client.parser import text_string_to_metric_families

from shardline.config.settings import Settings
from shardline.contracts.sampling import Sampling
from shardline.coordinator.engine.interface import (
    ClusterStatus,
    EngineState,
    EngineStats,
    GangStatus,
    Phase,
    RankStatus,
    Submission,
    TokenChunk,
    TokenLogprobs,
)
from shardline.coordinator.engine.response_store import ResponseStore
from shardline.coordinator.front.launch import prepare_launch
from shardline.coordinator.front.listeners import Front
from shardline.coordinator.front.served_model import ServedModel
from shardline.errors import UnavailableError
from shardline.models.families import load_model_spec
from shardline.sdk.base import CHANNEL_OPTIONS
from tests.coordinator.front.text.checkpoints import smollm_folder, smollm_tokenizer

CONTEXT = 512
VOCAB = 49152
EOS = 2
CACHED_TOKENS = 1
HELLO = [{"role": "user", "content": "Hello"}]
TOOLS_TEMPLATE = str(Path(__file__).with_name("tools.jinja"))


def ids(text: str) -> list[int]:
    return smollm_tokenizer().encode(text, False)


class ScriptedStream:
    """Draws the script's tokens. When they run out it raises the engine's error, or waits for one."""

    def __init__(self, engine: "ScriptedEngine", prompt: Sequence[int], sampling: Sampling, of: Submission) -> None:
        self.prompt, self.sampling = list(prompt), sampling
        self.client, self.request_id, self.cache_salt = of.client, of.request_id, of.cache_salt
        self.is_streamed = of.is_streamed
        self.images = of.images
        self.closed = asyncio.Event()
        self._engine = engine
        self._script = list(engine.next_scripts.pop(0) if engine.next_scripts else engine.script)
        self._drawn = 0
        self._scheduled_at = 0.0

    @property
    def unread(self) -> int:
        return len(self._script)

    async def read(self) -> TokenChunk:
        self._scheduled_at = self._scheduled_at or time.monotonic()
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
            logprobs = [
                TokenLogprobs(-0.5, [drawn, EOS + 1][:count], [-0.5, float("-inf")][:count]) for drawn in token_ids
            ]
        of_prompt = None
        if (count := self.sampling.prompt_logprobs) is not None and self._drawn == len(token_ids):
            top = [EOS, EOS + 1][:count], [-0.25, -0.75][:count]
            of_prompt = [TokenLogprobs(-float(position), *top) for position in range(1, len(self.prompt))]
        return TokenChunk(token_ids, logprobs, reason, CACHED_TOKENS, self._scheduled_at, of_prompt)

    def close(self) -> None:
        self.closed.set()


class ScriptedEngine:
    max_model_len = CONTEXT

    def __init__(self) -> None:
        self.script = [*ids("Hi there"), EOS]
        self.next_scripts: list[list[int]] = []  # For one request each, in place of `script`.
        self.chunk_size = 1
        self.phase: Phase = "serving"
        self.no_room: Exception | None = None
        ranks = [RankStatus("node-a", "H100", 7, 1.5), RankStatus("node-b", "H100", 7, 1.25)]
        serving = GangStatus(0, "serving", ranks, running=3, waiting=4, kv_usage=0.25, kv_tokens=6400)
        loading = GangStatus(2, "loading", [RankStatus("node-c", "", 0, 0.0)], loaded_fraction=0.5)
        self.cluster = ClusterStatus([serving, loading], 1, "Rank 1 on node-b went silent.")
        self.error: asyncio.Future[Exception] = asyncio.get_running_loop().create_future()
        self.streams: list[ScriptedStream] = []
        self.submitted = asyncio.Event()
        self.responses = ResponseStore()
        self.usage = defaultdict(Counter)

    @property
    def refusal(self) -> str | None:
        return None if self.phase in ("serving", "recovering") else f"The engine is {self.phase}."

    @property
    def state(self) -> EngineState:
        return EngineState(self.phase, self.refusal, self.max_model_len, replicas=1)

    async def check_room(self, client: int) -> None:
        if self.refusal:
            raise UnavailableError(self.refusal)
        if self.no_room:
            raise self.no_room

    async def submit(self, submission: Submission) -> list[ScriptedStream]:
        await self.check_room(submission.client)
        streams = [ScriptedStream(self, prompt, sampling, submission) for prompt, sampling in submission.choices]
        self.streams += streams
        self.submitted.set()
        return streams

    def stats(self) -> EngineStats:
        return EngineStats(
            3, 4, 0.25, 5, 60, 20, 7, 1.5, draft_tokens=11, accepted_draft_tokens=8, gang_restarts=2, resumed_requests=9
        )

    async def report(self) -> tuple[EngineStats, ClusterStatus]:
        return self.stats(), self.cluster

    def record_usage(self, usages) -> None:
        for tenant, usage in usages.items():
            self.usage[tenant].update(usage)

    async def tenant_usage(self):
        return self.usage

    async def profile(self, gang: int | None, rank: int, seconds: float) -> bytes:
        return gzip.compress(json.dumps([gang, rank, seconds]).encode())

    async def store_response(self, *args) -> None:
        self.responses.put(*args)

    async def find_response(self, *args):
        return self.responses.find(*args)

    async def aborted(self) -> bool:
        """Whether the latest request is closed, or soon will be."""
        await asyncio.wait_for(self.submitted.wait(), 20)
        return await asyncio.wait_for(self.streams[-1].closed.wait(), 20)


@dataclass
class Server:
    front: Front
    engine: ScriptedEngine

    def session(self, key: str | None = None) -> aiohttp.ClientSession:
        return aiohttp.ClientSession(self.front.http_url, headers={"Authorization": f"Bearer {key}"} if key else None)

    def openai_client(self, strict: bool = False) -> openai.AsyncOpenAI:
        """If strict, it fails on any reply that does not fit its types."""
        return openai.AsyncOpenAI(
            base_url=f"{self.front.http_url}/v1",
            api_key="none",
            max_retries=0,
            http_client=openai.DefaultAsyncHttpxClient(trust_env=False, verify=False),
            _strict_response_validation=strict,
        )

    def channel(self) -> grpc.aio.Channel:
        return grpc.aio.insecure_channel(self.front.grpc_address, CHANNEL_OPTIONS)


async def samples(http: aiohttp.ClientSession) -> dict[str, float]:
    """/metrics, with each sample's label values after its name, in the order of the labels' names."""
    families = text_string_to_metric_families(await (await http.get("/metrics")).text())
    return {
        ":".join([s.name, *map(s.labels.get, sorted(s.labels))]): s.value for family in families for s in family.samples
    }


async def events(http: aiohttp.ClientSession, path: str, body: dict) -> list[dict]:
    text = await (await http.post(path, json={**body, "stream": True})).text()
    *chunks, done = [event.removeprefix("data: ") for event in text.split("\n\n")[:-1]]
    assert done == "[DONE]"
    return [json.loads(chunk) for chunk in chunks]


def settings(**flags) -> Settings:
    return Settings(**{"model": "smol", "port": 0, "grpc_port": 0, **flags})


@cache
def smollm(skip_tokenizer_init: bool = False, chat_template: str | None = None) -> ServedModel:
    spec = load_model_spec(smollm_folder(), {})
    return ServedModel.load(
        smollm_folder(), spec, settings(skip_tokenizer_init=skip_tokenizer_init, chat_template=chat_template)
    )


@asynccontextmanager
async def listening(given: Settings) -> AsyncIterator[Front]:
    with ExitStack() as ports:
        front = Front(prepare_launch(given, ports), 0)
        await front.listen()
        try:
            yield front
        finally:
            await front.stop()


@asynccontextmanager
async def serving(**flags) -> AsyncIterator[Server]:
    async with listening(settings(**flags)) as front:
        model = smollm(flags.get("skip_tokenizer_init", False), flags.get("chat_template"))
        front.service.start(model, engine := ScriptedEngine())
        yield Server(front, engine)
