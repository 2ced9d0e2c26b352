"""Ranks that each hold a part of a cache, against the reference on all of it."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from shardline.kernels.layouts import Indexer, MlaCache
from shardline.kernels.quant.reference import to_fp8
from shardline.models.mla import Mla
from shardline.models.sharding import Shard
from shardline.worker.layers import split_cache
from tests.kernels.cases import (
    FP8,
    REFERENCE,
    TOLERANCE,
    assert_close,
    fused_ops,
    make_batch,
    make_launcher,
    on_gpu,
    randn,
    random_mla,
    random_norm,
    random_rope,
    with_prompts,
)
from tests.kernels.test_mla import FLASH, GLM_5, HALF, TINY, poison_past_contexts
from tests.serving import full

SHORT = [(1, 1), (1, 9), (1, 90), (5, 43), (2, 2)]  # Some tokens see no key of some ranks.
LONG = [(1, 30100), (1, 9), (1, 3), (3, 2100), (1, 70)]
PROMPTS = [(1, 5000), (1, 9), (1, 2), (700, 3000), (1, 70), (300, 300)]


class Turns:
    """The collectives of threads that run one at a time, since Triton's interpreter is not thread-safe."""

    def __init__(self, ranks, launcher):
        self.running, self._barrier, self._parts = threading.Lock(), threading.Barrier(ranks), [None] * ranks
        self.local, self._watch = threading.local(), getattr(launcher, "watch", None)

    def gather_parts(self, x):
        self._parts[self.local.rank] = x
        self.running.release()
        try:
            self._barrier.wait(240)
            gathered = torch.stack(self._parts)
            self._barrier.wait(240)
        finally:
            self.running.acquire()
        if self._watch:
            self._watch.settle()
        return gathered

    def swap_parts(self, x):
        return self.gather_parts(x)[:, self.local.rank].contiguous()

    def run(self, work):
        def take_turns(rank):
            self.local.rank = rank
            with self.running:
                try:
                    return work(rank)
                except threading.BrokenBarrierError:
                    return None
                except Exception:
                    self._barrier.abort()
                    raise

        with ThreadPoolExecutor(len(self._parts)) as threads:
            return list(threads.map(take_turns, range(len(self._parts))))


def check_split(launcher, sizes, shape, ranks, top_k, gathers, dtype=torch.float32, block_size=16, fp8=False):
    ops = fused_ops(launcher) if launcher else REFERENCE
    heads, rank, nope_dim, rope_dim, value_dim = shape
    batch, blocks = make_batch(sizes, block_size, frozen=[1], padding=3)
    batch, index_dim = with_prompts(batch) if gathers else batch, 128 if rank == 512 else 16
    rows, keys = (
        poison_past_contexts(randn(blocks, block_size, width, dtype=dtype), batch, sizes)
        for width in (rank + rope_dim, index_dim)
    )
    rows, scale = (to_fp8(rows * 4, FP8), 0.25) if fp8 else (rows, 1.0)
    widths = [heads * (nope_dim + rope_dim), rank + rope_dim, 32 * index_dim, index_dim, 32]
    q, kv, *asked = randn(len(batch.slots), sum(widths), dtype=dtype).split(widths, 1)
    latent, rope = random_mla(*shape, dtype), random_rope(max(context for _, context in sizes), rope_dim)
    indexer = Indexer(random_norm(index_dim, dtype), randn(index_dim, dtype=dtype), top_k)
    spec, group = Mla(heads, 0, rank, nope_dim, value_dim, None, 1.0), Turns(ranks, launcher)

    def attend(part):
        shard = Shard(part, ranks, range(0), None, 1, cache_ranks=ranks)
        split, own = split_cache.SplitCache(ops, group, shard), shard.heads(heads)[0]
        cache = MlaCache(rows[:, part::ranks].contiguous(), keys[:, part::ranks].contiguous(), scale)
        assert split.page_rows(block_size) == cache.rows.shape[1]
        split.begin(batch, spec)
        assert bool(split._step.gathered) == gathers
        chosen = split.choose(*asked, cache, indexer, rope) if top_k else (None, None)
        own_q = q[:, own.start * (nope_dim + rope_dim) : own.stop * (nope_dim + rope_dim)]
        own_latent = latent._replace(up=latent.up[own.start : own.stop])
        return split.attend(own_q, kv, cache, own_latent, rope, heads, *chosen)

    out, live = torch.cat(group.run(attend), 1), batch.slots >= 0
    whole = MlaCache(rows, keys, scale)
    chosen = REFERENCE.dsa_topk(*asked, batch, whole, indexer, rope) if top_k else None
    expected = REFERENCE.mla_attention(q, kv, batch, whole, latent, rope, chosen)
    assert_close(out[live], expected[live], 0.04 if fp8 else 2 * TOLERANCE[dtype])


@pytest.mark.parametrize("top_k", [0, 12])
@pytest.mark.parametrize("gathers", [False, True], ids=["queries-travel", "keys-travel"])
@pytest.mark.parametrize(
    ("kernels", "ranks"), [("reference", 3), full("reference", 2), full("best", 2), full("best", 3)]
)
def test_ranks_together_attend_as_one(monkeypatch, kernels, ranks, gathers, top_k):
    monkeypatch.setattr(split_cache, "MOST_UNGATHERED_TOKENS", 4)
    monkeypatch.setattr(split_cache, "SPLIT_TOKENS_AT_ONCE", 8)
    sizes = [*SHORT[:3], (9, 26), (1, 20), (7, 7)] if gathers else SHORT
    check_split(None if kernels == "reference" else make_launcher(), sizes, TINY, ranks, top_k, gathers)


@pytest.mark.full
def test_a_ranks_keys_are_cut_and_merged():
    check_split(make_launcher(), [(1, 1), (1, 9), (1, 300)], TINY, 2, 130, False)


def test_lower_ranks_win_ties_at_the_cut(fused):
    absent, shape = -(2**31), split_cache.IndexerShape(4, 1, 16, 4, 64)
    scores = randn(3, 2, 4).int()
    scores[:, 0] = scores.new_tensor([[5, 0, 5, 0], [5, 9, 5, 5], [5, 5, 5, absent]])
    scores[:, 1] = scores.new_tensor([[-7, absent, absent, absent], [absent] * 4, [3, -9, absent, absent]])
    slots = scores.new_tensor([[10, 11, 12, 13]] * 2)
    expected = [[[10, 12], [10]], [[10, 11], []], [[], [10, 11]]]
    for ops in (fused, REFERENCE):
        for part, lists in enumerate(expected):
            kept, counts = ops.dsa_keep(shape, scores, part, slots)
            assert kept.tolist() == [each + [-1] * (4 - len(each)) for each in lists]
            assert counts.tolist() == [*map(len, lists)]


@pytest.mark.parametrize("kernels", ["best", "triton"])
@pytest.mark.parametrize(
    ("sizes", "shape", "ranks", "top_k", "gathers", "fp8"),
    [
        on_gpu(LONG, GLM_5, 8, 2048, False, False),
        on_gpu(LONG, FLASH, 3, 0, False, True),
        on_gpu(PROMPTS, GLM_5, 8, 2048, True, False),
        on_gpu(PROMPTS, GLM_5, 8, 0, True, False),
        on_gpu(PROMPTS, GLM_5, 8, 0, False, False),
    ],
)
def test_at_real_widths(sizes, shape, ranks, top_k, gathers, fp8, kernels):
    check_split(make_launcher(cuda=kernels == "best"), sizes, shape, ranks, top_k, gathers, HALF, 64, fp8)
