"""A model's ranks as threads of the test's process: the real layers and loader, without a server's start-up."""

import math
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

import torch

from shardline.checkpoint.inventory import Inventory
from shardline.config.cache_groups import CacheGroups
from shardline.kernels.layouts import Batch, Entries, RowTable
from shardline.kernels.ops import Ops
from shardline.models.families import load_model_spec
from shardline.models.offload import expert_stacks, fit_offload
from shardline.worker.layers.cache_pool import CachePool
from shardline.worker.layers.context import BuildContext
from shardline.worker.layers.decoder import Decoder
from shardline.worker.layers.offload import ExpertPools
from shardline.worker.layers.rope import build_rope
from shardline.worker.layers.split_cache import SplitCache
from shardline.worker.loading.weights import Weights
from tests.checkpoints import load_reference
from tests.e2e.reference import LOGPROB_TOLERANCE

CPU = torch.device("cpu")
TOKENS = torch.randint(1000, (48,), generator=torch.Generator().manual_seed(0))
_BLOCK_SIZE = 16


class _ThreadGroup:
    def __init__(self, rank: int, parts: list, barrier: threading.Barrier):
        self.rank, self.size, self._parts, self._barrier = rank, len(parts), parts, barrier

    def all_reduce(self, x, residual, norm):
        return *Ops.add_rms_norm(self.sum_floats(x), residual, norm), None

    def sum_floats(self, x):
        self._parts[self.rank] = x
        self._barrier.wait()
        total = sum(self._parts)
        self._barrier.wait()
        return total


class _ThreadSubgroup:
    def __init__(self, group: _ThreadGroup, size: int):
        self._group, self._own = group, group.rank % size
        self._ranks = slice(group.rank - self._own, group.rank - self._own + size)

    def gather_parts(self, x):
        assert x.is_contiguous()
        group = self._group
        group._parts[group.rank] = x
        group._barrier.wait()
        gathered = torch.stack(group._parts[self._ranks])
        group._barrier.wait()
        return gathered

    def swap_parts(self, x):
        return self.gather_parts(x)[:, self._own].contiguous()


class ThreadedGang:
    def __init__(
        self,
        folder: Path,
        ranks: int = 1,
        placement: str | None = None,
        *,
        quantization: str | None = None,
        dtype: torch.dtype = torch.float32,
        fp8_dtype: torch.dtype = torch.float8_e4m3fn,
        fp8_cache: bool = False,
        dummy: bool = False,
        drafts: bool = False,
        ops: Ops | None = None,
        offloaded: float = 0,
        cache_ranks: int = 1,
    ):
        spec = load_model_spec(folder, {}, quantization)
        self._barrier, parts = threading.Barrier(ranks), [None] * ranks
        self.models, self.weights, self._builds, self.expert_pools = [], [], {}, []
        for rank, shard in enumerate(spec.shards(ranks, placement)):
            weights = Weights(CPU, dtype, Inventory(None if dummy else folder, spec.quantization), fp8_dtype)
            group, rope = (
                _ThreadGroup(rank, parts, self._barrier),
                cache(partial(build_rope, positions=spec.max_context, device=CPU)),
            )
            build = BuildContext(spec, shard, group, ops or Ops(), weights, rope, fp8_cache, drafts)
            if cache_ranks > 1:
                shard = replace(shard, cache_ranks=cache_ranks)
                split = SplitCache(build.ops, _ThreadSubgroup(group, cache_ranks), shard)
                build = replace(build, shard=shard, split_cache=split)
            if offloaded:  # That share of the experts' bytes.
                stacks = expert_stacks(spec, shard, dtype.itemsize, drafts, weights.inventory)
                offload = fit_offload(stacks, int(offloaded * sum(stack.bytes for _, stack in stacks)), math.inf)
                build = replace(build, expert_pools=ExpertPools(offload, spec, build.ops, weights))
                self.expert_pools.append(build.expert_pools)
            self.models.append(Decoder(build))
            self._builds[self.models[-1]] = build
            self.weights.append(weights)
            if dummy:
                weights.fill_randomly(rank)
            else:
                weights.load(lambda *_: None)

    def logprobs(self, tokens: torch.Tensor = TOKENS, chunk: int | None = None) -> torch.Tensor:
        """[tokens, vocab], for one prompt, whole or a `chunk` at a time."""

        def logits(model):
            pool = CachePool(model, self._builds[model], len(tokens), _BLOCK_SIZE)
            groups, tables = pool.layout.groups, pool.layout.tables
            pool.allocate(len(groups.windows) * cache_size(tokens)[0] + groups.state_blocks)
            pool.memory.fill_(255)  # NaN in every dtype.
            caches, steps = pool.caches[: len(model.attentions)], batches(tokens, chunk, groups)
            hidden = [model.forward(model.embedding(batch.token_ids), batch, caches, tables) for batch in steps]
            return model.head.logits(torch.cat(hidden))

        return self.join_logits(logits)

    def join_logits(self, logits: Callable) -> torch.Tensor:
        """Logprobs, from a function that each rank calls with its model."""

        def run(model):
            try:
                return logits(model)
            except Exception:
                self._barrier.abort()
                raise

        with ThreadPoolExecutor(len(self.models)) as threads:
            return torch.cat(list(threads.map(run, self.models)), 1).float().log_softmax(1)


def cache_size(tokens: torch.Tensor) -> tuple[int, int]:
    return -(-len(tokens) // _BLOCK_SIZE), _BLOCK_SIZE


def batches(tokens: torch.Tensor, chunk: int | None = None, groups: CacheGroups | None = None) -> list[Batch]:
    """The steps of one prompt, whose blocks lie in the cache in reverse."""
    groups, steps = groups or CacheGroups(), []
    paged = len(groups.windows) * cache_size(tokens)[0]
    tables = torch.arange(paged, dtype=torch.int32).flip(0).view(len(groups.windows), 1, -1)
    state = torch.arange(paged, paged + groups.state_blocks, dtype=torch.int32).flip(0)[None]
    table = RowTable(*[None] * len(RowTable._fields))._replace(
        blocks=tables[0], tables=tables, state_blocks=state, snapshot_blocks=state, snapshot_at=tables.new_zeros(1)
    )
    for positions in torch.arange(len(tokens), dtype=torch.int32).split(chunk or len(tokens)):
        slots = tables[:, 0, positions // _BLOCK_SIZE] * _BLOCK_SIZE + positions % _BLOCK_SIZE
        entries = Entries(*(torch.tensor(each, dtype=torch.int32) for each in ([0], [0, len(positions)])))
        steps.append(Batch.of(table, tokens[positions], positions, slots, positions[-1:] + 1, entries, 1))
    return steps


def assert_shardings_match(folder: Path, reference: Path, shardings, **options) -> list[ThreadedGang]:
    """Each (ranks, placement) of `folder` gives the logprobs that transformers gives for `reference`."""
    expected, gangs = expected_logprobs(reference), [ThreadedGang(folder, *each, **options) for each in shardings]
    for sharding, gang in zip(shardings, gangs, strict=True):
        assert (gang.logprobs() - expected).abs().max() <= LOGPROB_TOLERANCE, sharding
    return gangs


def expected_logprobs(folder: Path, tokens: torch.Tensor = TOKENS) -> torch.Tensor:
    with torch.no_grad():
        return load_reference(folder)(tokens[None]).logits[0].log_softmax(1)
