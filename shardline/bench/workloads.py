"""The workloads, how each is timed, and the best figure that the hardware allows for it."""

import asyncio
import random
import statistics
import time
from dataclasses import dataclass
from typing import Literal

from shardline.errors import GenerationError
from shardline.model_spec import ModelSpec
from shardline.sdk.async_client import AsyncClient

Shapes = list[tuple[int, int]]  # Tokens in and out, of requests that are sent at once.


@dataclass(frozen=True)
class Workload:
    shapes: Shapes
    unit: Literal["ms/token", "ms", "tokens/s"]
    runs: int  # The figure is from their median.

    @property
    def context(self) -> int:
        return max(tokens_in + tokens_out for tokens_in, tokens_out in self.shapes)

    def figure(self, seconds: float, first_token_seconds: float) -> float:
        tokens_out = sum(out for _, out in self.shapes)
        if self.unit == "ms/token":
            return (seconds - first_token_seconds) / (tokens_out - 1) * 1e3
        return seconds * 1e3 if self.unit == "ms" else tokens_out / seconds

    @property
    def first_token_shapes(self) -> Shapes:
        return [(tokens_in, 1) for tokens_in, _ in self.shapes]


WORKLOADS = {
    "chat": Workload([(128, 257)], "ms/token", 3),
    "long": Workload([(30000, 257)], "ms/token", 2),
    "prefill": Workload([(8192, 1)], "ms", 3),
    "batch64": Workload([(1024, 256)] * 64, "tokens/s", 2),
    "mixed": Workload([(100 + 397 * i % 925, 100 + 631 * i % 925) for i in range(256)], "tokens/s", 1),
}


class Load:
    """Sends fresh random prompts, so that none hits the prefix cache."""

    def __init__(self, client: AsyncClient, vocab: int) -> None:
        self._client, self._vocab, self._random = client, range(vocab), random.Random(0)

    async def measure(self, workload: Workload) -> float:
        await self.run([(tokens_in, min(out, 8)) for tokens_in, out in workload.shapes])  # Warm-up.
        seconds = await self._median(workload.shapes, workload.runs)
        per_token = workload.unit == "ms/token"
        first_token = await self._median(workload.first_token_shapes, workload.runs) if per_token else 0
        return workload.figure(seconds, first_token)

    async def run(self, shapes: Shapes) -> float:
        prompts = [(self._random.choices(self._vocab, k=tokens_in), out) for tokens_in, out in shapes]
        start = time.perf_counter()
        await asyncio.gather(*(self._request(prompt, out) for prompt, out in prompts))
        return time.perf_counter() - start

    async def _median(self, shapes: Shapes, runs: int) -> float:
        return statistics.median([await self.run(shapes) for _ in range(runs)])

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
        )
        if len(reply.token_ids) != tokens_out:
            raise GenerationError(f"A request for {tokens_out} tokens got {len(reply.token_ids)}.")


@dataclass(frozen=True)
class Ceilings:
    """Of all the gang's devices together."""

    bytes_per_second: float
    flops: float
    value_bytes: int  # Of a weight or a cached value.


def floor(workload: Workload, spec: ModelSpec, ceilings: Ceilings) -> float:
    return workload.figure(*(_least_seconds(s, spec, ceilings) for s in (workload.shapes, workload.first_token_shapes)))


def _least_seconds(shapes: Shapes, spec: ModelSpec, ceilings: Ceilings) -> float:
    """Prefill's operations at the peak rate, plus decode's weight and KV bytes at full bandwidth."""
    query_width, kv_width = spec.heads * spec.head_dim, 2 * spec.kv_heads * spec.head_dim
    layer_weights = spec.layers * spec.hidden * (2 * query_width + kv_width + 3 * spec.intermediate)
    operations = sum(2 * n * layer_weights + 2 * n * n * spec.layers * query_width for n, _ in shapes)
    weights_read = (max(out for _, out in shapes) - 1) * (layer_weights + spec.vocab * spec.hidden)
    kv_read = sum((out - 1) * (n + out / 2) for n, out in shapes) * spec.layers * kv_width
    return operations / ceilings.flops + (weights_read + kv_read) * ceilings.value_bytes / ceilings.bytes_per_second
