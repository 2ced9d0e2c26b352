"""Timing a workload on a server."""

import asyncio
import random
import statistics
import time
from dataclasses import dataclass

from prometheus_client.parser import text_string_to_metric_families

from shardline.errors import GenerationError
from shardline.planning.workloads import Shapes, Workload
from shardline.sdk.async_client import AsyncClient
from shardline.system.http_client import HttpClient

_COUNTERS = ("experts_chosen", "expert_routings", "busy_seconds", "draft_tokens", "accepted_draft_tokens")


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
    """Sends fresh random prompts, so that none hits the prefix cache."""

    def __init__(self, client: AsyncClient, http: HttpClient, vocab: int, structured: bool) -> None:
        self._client, self._http = client, http
        self._format = {"json": CONTACTS_SCHEMA} if structured else None
        self._vocab, self._random = range(vocab), random.Random(0)

    async def measure(self, name: str, workload: Workload) -> Figure:
        await self.run([[(tokens_in, min(out, 8))] for tokens_in, out in workload.shapes])  # Warm-up.
        before = await self._counters()
        times = await self._times(workload.clients, workload.runs)
        after = await self._counters()
        chosen, routings, busy, drafted, accepted = (now - then for now, then in zip(after, before, strict=True))
        per_token, rounds = workload.unit == "ms/token", len(workload.clients[0])
        first_token = await self._times([workload.first_token_shapes], workload.runs) if per_token else [0.0]
        figure = workload.figure(statistics.median(times) / rounds, statistics.median(first_token))
        experts, acceptance = chosen / routings if routings else None, accepted / drafted if drafted else None
        return Figure(name, figure, workload.unit, None, busy / sum(times), experts, acceptance)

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

    async def _times(self, clients: list[Shapes], runs: int) -> list[float]:
        return [await self.run(clients) for _ in range(runs)]

    async def _request(self, prompt: list[int], tokens_out: int) -> None:
        # Every option is given, so that the model's generation_config.json changes nothing.
        reply = await self._client.generate(
            prompt,
            max_tokens=tokens_out,
            temperature=1.0,
            top_k=0,
            top_p=1.0,
            min_p=0.0,
            repetition_penalty=1.0,
            ignore_eos=True,
            detokenize=False,
            structured_outputs=self._format,
        )
        if len(reply.token_ids) != tokens_out:
            raise GenerationError(f"A request for {tokens_out} tokens got {len(reply.token_ids)}.")
