"""Timing a workload on a server."""

import asyncio
import random
import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import cycle, pairwise
from typing import Any

from prometheus_client.parser import text_string_to_metric_families

from shardline.bench.endpoint import WORDS
from shardline.errors import GenerationError
from shardline.planning.workloads import Conversations, Shapes, Turn, Workload
from shardline.sdk.async_client import AsyncClient
from shardline.system.http_client import HttpClient

_COUNTERS = ("experts_chosen", "expert_routings", "busy_seconds", "draft_tokens", "accepted_draft_tokens")
# Every option is given, so that the model's generation_config.json changes nothing.
_SAMPLING = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0, "repetition_penalty": 1.0}


_CONTACT = {
    "name": {"type": "string", "maxLength": 40},
    "age": {"type": "integer", "minimum": 0, "maximum": 120},
    "role": {"enum": ["admin", "editor", "viewer"]},
    "email": {"type": "string", "pattern": r"^[a-z]{1,12}@[a-z]{1,8}\.com$"},
    "tags": {"type": "array", "items": {"type": "string", "maxLength": 20}, "maxItems": 3},
    "notes": {"type": "string"},
    "active": {"type": "boolean"},
}
# No workload asks for enough tokens to finish it.
CONTACTS_SCHEMA = {
    "type": "array",
    "items": {"type": "object", "properties": _CONTACT, "required": list(_CONTACT), "additionalProperties": False},
    "minItems": 1000,
}


@dataclass(frozen=True)
class Figure:
    name: str
    value: float
    unit: str
    floor: float | None = None  # The best that the hardware allows, in the same unit.
    device_busy: float | None = None  # The share of the time that the device spent inside steps.
    distinct_experts: float | None = None  # The mean over layers and steps, if the model has experts.
    draft_acceptance: float | None = None  # Of the tokens drafted, if any were.


class Load:
    """Sends fresh random prompts, so that only a conversation's later turns hit the prefix cache."""

    def __init__(
        self, client: AsyncClient, http: HttpClient, vocab: int, structured: bool, adapters: Sequence[str] = ()
    ) -> None:
        """Requests take the `adapters` in turn."""
        self._adapters: Sequence[str | None] = adapters or [None]
        self._models = cycle(self._adapters)
        self._client, self._http = client, http
        self._options: dict[str, Any] = {**_SAMPLING, "ignore_eos": True, "detokenize": False}
        self._options["structured_outputs"] = {"json": CONTACTS_SCHEMA} if structured else None
        self._vocab, self._random = range(vocab), random.Random(0)

    async def measure(self, name: str, workload: Workload) -> Figure:
        await self.run([[(tokens_in, min(out, 8))] for tokens_in, out in workload.shapes])  # Warm-up.
        before = await self._counters()
        times = await self._times(workload.clients, workload.runs)
        shares = await self._shares(before, sum(times))
        per_token, rounds = workload.unit == "ms/token", len(workload.clients[0])
        first_token = await self._times([workload.first_token_shapes], workload.runs) if per_token else [0.0]
        figure = workload.figure(statistics.median(times) / rounds, statistics.median(first_token))
        return Figure(name, figure, workload.unit, None, *shares)

    async def converse(self, name: str, workload: Conversations) -> list[Figure]:
        as_text = workload.name == "turn"

        def fresh(size: int) -> Any:
            if as_text:
                return " " + " ".join(self._random.choices(WORDS, k=size))
            return self._random.choices(self._vocab, k=size)

        async def client(turns: list[Turn], additions: list[Any]) -> None:
            prompt, model = shared, next(self._models)
            for turn, addition in zip(turns, additions, strict=True):
                await asyncio.sleep(turn.pause)
                replies.append((turn.out, await self._chunk_times(prompt := prompt + addition, turn.out, model)))

        shared, replies = fresh(workload.shared), list[tuple[int, list[float]]]()
        additions = [[fresh(turn.new) for turn in turns] for turns in workload.clients]
        await self.run([[(min(turns[0].new, 8192), 8)] for turns in workload.clients[:8]])  # Warm-up.
        if as_text:
            for model in self._adapters:
                await self._chunk_times(shared, 1, model)  # The conversation so far.
        before, start = await self._counters(), time.perf_counter()
        await asyncio.gather(*map(client, workload.clients, additions))
        seconds = time.perf_counter() - start
        shares, firsts = await self._shares(before, seconds), [times[0] for _, times in replies]
        if workload.name == "agents":
            return [Figure(name, seconds, "s", None, *shares)]
        if workload.name == "turn":
            return [Figure(name, 1e3 * statistics.median(firsts), "ms", None, *shares)]
        per_token = statistics.median((times[-1] - times[0]) / (out - 1) for out, times in replies)
        gaps = [later - earlier for _, times in replies for earlier, later in pairwise(times)]
        return [
            Figure(name, 1e3 * per_token, "ms/token", None, *shares),
            Figure(f"{name}, median first token", 1e3 * statistics.median(firsts), "ms"),
            Figure(f"{name}, p99 first token", 1e3 * _p99(firsts), "ms"),
            Figure(f"{name}, p99 gap", 1e3 * _p99(gaps), "ms"),
        ]

    async def run(self, clients: list[Shapes]) -> float:
        """Seconds until all clients, which start at once, have each sent their requests in turn."""

        async def send(requests: list[tuple[list[int], int]]) -> None:
            for prompt, out in requests:
                await self._request(prompt, out)

        prompts = [[(self._random.choices(self._vocab, k=size), out) for size, out in shapes] for shapes in clients]
        start = time.perf_counter()
        await asyncio.gather(*map(send, prompts))
        return time.perf_counter() - start

    async def _counters(self) -> list[float]:
        _, text = await self._http.get("/metrics")
        totals = {each.name: each.value for family in text_string_to_metric_families(text) for each in family.samples}
        return [totals[f"shardline_{name}_total"] for name in _COUNTERS]

    async def _shares(self, before: list[float], seconds: float) -> tuple[float, float | None, float | None]:
        """A Figure's last three fields, since the counters were `before`."""
        after = await self._counters()
        chosen, routings, busy, drafted, accepted = (now - then for now, then in zip(after, before, strict=True))
        return busy / seconds, chosen / routings if routings else None, accepted / drafted if drafted else None

    async def _times(self, clients: list[Shapes], runs: int) -> list[float]:
        return [await self.run(clients) for _ in range(runs)]

    async def _request(self, prompt: list[int], tokens_out: int) -> None:
        reply = await self._client.generate(prompt, model=next(self._models), max_tokens=tokens_out, **self._options)
        _check_length(len(reply.token_ids), tokens_out)

    async def _chunk_times(self, prompt: str | list[int], tokens_out: int, model: str | None) -> list[float]:
        """In seconds since the request was sent."""
        start, times, tokens = time.perf_counter(), [], 0
        async for chunk in self._client.stream(prompt, model=model, max_tokens=tokens_out, **self._options):
            if chunk.token_ids:
                times.append(time.perf_counter() - start)
                tokens += len(chunk.token_ids)
        _check_length(tokens, tokens_out)
        return times


def _check_length(tokens: int, asked: int) -> None:
    if tokens != asked:
        raise GenerationError(f"A request for {asked} tokens got {tokens}.")


def _p99(values: list[float]) -> float:
    return sorted(values)[len(values) * 99 // 100] if values else 0.0
