"""Rank 0's share of a gang's `chat`, on one device and WITH THE COLLECTIVES LEFT OUT. A real gang is slower.

python scripts/bench_rank.py FOLDER_WITH_CONFIG --ranks 8
"""

import argparse
import gc
import random
import statistics
import time
from collections import deque
from pathlib import Path
from unittest import mock

import torch

from shardline.config.settings import Settings
from shardline.contracts.sampling import Sampling
from shardline.coordinator.scheduling.request import Request
from shardline.coordinator.scheduling.scheduler import Limits, Scheduler
from shardline.models.families import load_model_spec
from shardline.models.moe import Moe
from shardline.models.spec import DTYPE_BYTES
from shardline.planning.workloads import WORKLOADS
from shardline.worker import assembly
from shardline.worker.process import startup
from shardline.worker.tools import peak_rates
from shardline.worker.tools.tune import NoCollectives

CHAT = WORKLOADS["chat"]
((TOKENS_IN, TOKENS_OUT),) = CHAT.shapes


class NoSubgroup:
    """Its own tensor stands in for every rank's."""

    def __init__(self, size: int):
        self._size = size

    def gather_parts(self, x: torch.Tensor) -> torch.Tensor:
        return x.expand(self._size, *x.shape).contiguous()

    def swap_parts(self, x: torch.Tensor) -> torch.Tensor:
        return x


class LoneRank:
    """The real scheduler and runner, with random weights."""

    def __init__(self, folder: Path, ranks: int, cache_ranks: int = 1):
        torch.set_grad_enabled(False)
        self._spec, self._random = load_model_spec(folder, {}), random.Random(0)
        self._shard = self._spec.shards(ranks)[0]
        self._settings = settings = Settings(
            str(folder),
            load_format="dummy",
            language_model_only=True,
            tensor_parallel_size=ranks,
            decode_context_parallel_size=cache_ranks,
            max_model_len=min(32768, self._spec.max_context),
            max_num_seqs=1,
            max_num_batched_tokens=TOKENS_IN,
        )
        with mock.patch.object(startup, "Group", NoCollectives):
            started = startup.Startup(settings, folder, 0, 0, 1)
        with mock.patch.object(assembly, "Subgroup", NoSubgroup):
            self._loaded = started.load(lambda *_: None)
        groups, size = started.runner.pool.layout.groups, settings.block_size
        blocks = groups.state_blocks + len(groups.windows) * -(-CHAT.context // size)
        self.summary = started.finish(blocks)
        self.runner, self.device = started.runner, started.device
        self._scheduler = Scheduler(Limits(blocks, size, 1, TOKENS_IN, prefix_caching=False, groups=groups))

    def seconds(self, tokens_out: int) -> float:
        """Of one request. Its ids are this rank's, since the others' would embed as zeros."""
        request = Request(self._random.choices(self._shard.vocab, k=TOKENS_IN), Sampling(tokens_out, seed=0))
        scheduler, pending, start = self._scheduler, deque(), time.perf_counter()
        scheduler.add(request)
        while pending or not request.ended:
            pending += map(self.runner.run, iter(scheduler.plan, None))
            scheduler.record(pending.popleft().wait())
        assert request.finish_reason == "length", "the logits were not finite"
        return time.perf_counter() - start

    def chat_milliseconds(self) -> float:
        self.seconds(8)
        medians = (statistics.median(self.seconds(out) for _ in range(CHAT.runs)) for out in (TOKENS_OUT, 1))
        return CHAT.figure(*medians)

    @property
    def bytes_a_token(self) -> float:
        """Its weights, less the embedding and the experts not chosen, and its KV at the mean context."""
        spec, shard, loaded = self._spec, self._shard, self._loaded
        value_bytes = DTYPE_BYTES[loaded.dtype]
        unread = 0 if spec.tied_embeddings else len(shard.vocab) * spec.hidden * value_bytes
        scope = spec.scope(shard)
        for moe, layers in spec.sublayers.items():
            if isinstance(moe, Moe):
                idle = layers * (moe.routed - moe.top_k) * 3 * len(moe.held(scope).width) * spec.hidden
                unread += idle * (spec.quantization.formats[0].weight_bytes if spec.quantization else value_bytes)
        context = TOKENS_IN + TOKENS_OUT / 2
        paged = sum(min(context, window or context) for window in loaded.windows) / self._settings.block_size
        cache = (paged + 2 * loaded.state_blocks) * loaded.block_bytes  # A state is read and written.
        return loaded.weight_bytes - unread + cache


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--ranks", type=int, default=8)
    parser.add_argument("--cache-ranks", type=int, default=1, help="as -dcp")
    parser.add_argument("--bandwidth", type=float, help="in TB/s; measured if not given")
    options = parser.parse_args()
    gc.disable()  # As while a worker starts.
    rank = LoneRank(options.model, options.ranks, options.cache_ranks)
    taken = rank.chat_milliseconds()
    bandwidth = options.bandwidth or peak_rates.bytes_per_second(rank.device) / 1e12
    floor = rank.bytes_a_token / bandwidth / 1e9
    print(rank.summary)
    print(
        f"{options.model.name}, rank 0 of {options.ranks}, collectives left out: chat {taken:.3f} ms a token; floor "
        f"{floor:.3f} ms ({rank.bytes_a_token / 1e9:.3f} GB at {bandwidth:.2f} TB/s); {taken / floor:.2f} times that"
    )


if __name__ == "__main__":
    main()
