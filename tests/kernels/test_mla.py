import math

import pytest
import torch

from shardline.kernels.layouts import Entries, Indexer, MlaCache
from shardline.kernels.mla import expanded as latent_expanded
from shardline.kernels.mla import indexer
from shardline.kernels.quant.reference import to_fp8
from tests.kernels.cases import (
    DEVICE,
    DTYPES,
    FP8,
    ON_GPU,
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

# (heads, rank, nope_dim, rope, value)
TINY, FLASH, DEEPSEEK, GLM_5 = (
    (3, 40, 24, 8, 16),
    (20, 512, 192, 64, 256),
    (16, 512, 128, 64, 128),
    (64, 512, 192, 64, 256),
)
# (tokens in the step, context) of each entry. Entry 1 is frozen in the tests.
MIXED = [(1, 1), (1, 50), (1, 300), (37, 37), (2, 130), (1, 64), (70, 120)]
DECODES = [(1 + i % 3, 3 + 397 * i % 1900) for i in range(256)]
HALF = torch.bfloat16 if ON_GPU else torch.float16


def step_of(sizes, block_size):
    if sizes is not DECODES:
        return make_batch(sizes, block_size, frozen=[1], padding=3) if sizes[1:] else make_batch(sizes, block_size)
    # As when drafts are verified: each entry is followed by one that is skipped, here with no tokens.
    batch, blocks = make_batch(sizes, block_size, frozen=[1], rows=2 * len(sizes))
    entries = Entries(batch.entries.rows.repeat_interleave(2), batch.entries.starts.repeat_interleave(2)[1:].clone())
    contexts = torch.stack([batch.context_lens, 0 * batch.context_lens], 1).flatten()
    return batch._replace(entries=entries, context_lens=contexts), blocks


def poison_past_contexts(pages, batch, sizes):
    """What an earlier request left behind must not leak."""
    block_size = pages.shape[1]
    for row, (_, context) in zip(dict.fromkeys(batch.entries.rows.tolist()), sizes, strict=False):
        pages[batch.blocks[row, (context - 1) // block_size], (context - 1) % block_size + 1 :] = math.nan
    return pages


def random_choice(batch, top_k, block_size):
    chosen = batch.slots.new_full((len(batch.slots), top_k), -(2**30))
    rows = batch.entries.rows.repeat_interleave(batch.entries.starts.diff()).tolist()
    for token, (row, position) in enumerate(zip(rows, batch.positions.tolist(), strict=False)):
        places = torch.randperm(position + 1, device=DEVICE)[:top_k].sort().values
        chosen[token, : len(places)] = batch.blocks[row, places // block_size] * block_size + places % block_size
    return chosen


def check_attention(ops, sizes, shape, block_size, dtype, form="absorbed", fp8=False):
    heads, rank, nope_dim, rope_width, _ = shape
    batch, blocks = step_of(sizes, block_size)
    batch = with_prompts(batch) if form == "expanded" else batch
    chosen = random_choice(batch, 2048 if rank == 512 else 40, block_size) if form == "sparse" else None
    rows = poison_past_contexts(randn(blocks, block_size, rank + rope_width, dtype=dtype), batch, sizes)
    cache = MlaCache(to_fp8(rows * 4, FP8), rows[..., :0], 0.25) if fp8 else MlaCache(rows, rows[..., :0])
    expected_cache = cache._replace(rows=cache.rows.clone())
    # Slices of one projection, as a model's are.
    widths = [heads * (nope_dim + rope_width), rank + rope_width]
    q, kv = randn(len(batch.slots), sum(widths), dtype=dtype, scale=2).split(widths, 1)
    weights = (random_mla(*shape, dtype), random_rope(max(context for _, context in sizes), rope_width), chosen)
    live = batch.slots >= 0
    out = ops.mla_attention(q, kv, batch, cache, *weights)[live]
    expected = REFERENCE.mla_attention(q, kv, batch, expected_cache, *weights)[live]
    # A value on the edge between two steps of FP8 may take either.
    written = (each.rows.flatten(0, 1)[batch.slots[live]].to(dtype) for each in (cache, expected_cache))
    assert_close(*written, 0.04 if fp8 else None)
    assert_close(out, expected, 0.04 if fp8 else 1.5 * TOLERANCE[dtype])
    assert torch.equal(out, ops.mla_attention(q, kv, batch, cache, *weights)[live])


@pytest.mark.parametrize("form", ["absorbed", "expanded", "sparse"])
@pytest.mark.parametrize(("dtype", "fp8"), [(torch.float32, False), pytest.param(HALF, True, marks=pytest.mark.full)])
def test_mla_attention(fused, form, dtype, fp8):
    sizes = [(1, 9), (1, 5), (1, 70), (5, 43)] if form == "sparse" else [*MIXED[:2], (1, 90), *MIXED[3:]]
    check_attention(fused, sizes, TINY, 16, dtype, form, fp8)


def test_a_lone_context_is_cut_and_merged(fused):
    check_attention(fused, [(2, 200)], TINY, 8, torch.float32)


def test_heads_are_expanded_in_turns_when_the_workspace_is_small(fused, monkeypatch):
    monkeypatch.setattr(latent_expanded, "WORKSPACE_BYTES", 4 * 64 * (48 + 2 * 40))
    check_attention(fused, [(40, 60)], TINY, 16, torch.float32, "expanded")


@pytest.mark.parametrize("kernels", ["best", "triton"])
@pytest.mark.parametrize(
    ("sizes", "shape", "block_size", "form", "options"),
    [
        on_gpu([(1, 30100)], FLASH, 64, "absorbed", {}),
        on_gpu([(3, 193)], FLASH, 64, "absorbed", {}),
        on_gpu(DECODES, FLASH, 64, "absorbed", {}),
        on_gpu([*MIXED, (300, 1000)], DEEPSEEK, 16, "absorbed", {"dtype": torch.float16}),
        on_gpu([(1, 9000), (1, 5), (2000, 2000), (1, 70), (700, 1500)], FLASH, 64, "expanded", {}),
        on_gpu([(600, 40000)], FLASH, 64, "expanded", {}),
        on_gpu([*MIXED, (900, 1000)], DEEPSEEK, 16, "expanded", {"dtype": torch.float16}),
        on_gpu([*MIXED, (900, 1000)], FLASH, 64, "expanded", {"fp8": True}),
        on_gpu([*MIXED, (1, 30100), (300, 1000)], FLASH, 64, "absorbed", {"fp8": True}),
        on_gpu([(3, 9000)], DEEPSEEK, 16, "absorbed", {"fp8": True, "dtype": torch.float16}),
        on_gpu([*MIXED, (200, 2150)], FLASH, 64, "sparse", {"fp8": True}),
        on_gpu([(2, 50000)], GLM_5, 64, "sparse", {}),
        on_gpu([*MIXED, (200, 2150)], FLASH, 64, "sparse", {}),
    ],
)
def test_mla_attention_at_real_widths(sizes, shape, block_size, form, options, kernels):
    launcher = make_launcher(cuda=kernels == "best")
    check_attention(fused_ops(launcher), sizes, shape, block_size, form=form, **{"dtype": HALF} | options)


@pytest.mark.parametrize("dtype", [DTYPES[0], on_gpu(HALF)])  # On sm_90, the second takes the CUDA kernel.
@pytest.mark.parametrize(
    ("sizes", "heads", "width", "top_k", "interleaved", "tokens_at_once"),
    [
        ([(1, 7), (1, 50), (1, 300), (16, 26), (2, 70)], 6, 24, 12, False, 9),
        ([(2, 100)], 1, 16, 40, True, 9),  # Half the scores are 0, so the cut falls among ties.
        on_gpu([(2, 200000)], 32, 128, 2048, True, None),
        on_gpu([(1, 40000), (1, 5), (1, 2048), (1, 2049), (300, 2200), (150, 9000)], 64, 128, 2048, False, 200),
    ],
)
def test_dsa_topk(fused, sizes, heads, width, top_k, interleaved, tokens_at_once, dtype, monkeypatch):
    batch, blocks = step_of(sizes, 16)
    if tokens_at_once:
        monkeypatch.setattr(indexer, "SCORES_BYTES", tokens_at_once * 5 * batch.blocks.shape[1] * 16)
    keys = poison_past_contexts(randn(blocks, 16, width, dtype=dtype), batch, sizes)
    cache, expected_cache = MlaCache(keys[..., :0], keys), MlaCache(keys[..., :0], keys.clone())
    widths = [heads * width, width, heads]
    q, key, weights = randn(len(batch.slots), sum(widths), dtype=dtype).split(widths, 1)
    inputs = (q, key, weights if heads > 1 else -weights.abs(), batch)
    rest = (
        Indexer(random_norm(width, dtype), randn(width, dtype=dtype), top_k),
        random_rope(max(context for _, context in sizes), width // 2, interleaved),
    )
    chosen, expected = fused.dsa_topk(*inputs, cache, *rest), REFERENCE.dsa_topk(*inputs, expected_cache, *rest)
    live = batch.slots >= 0
    assert_close(*(each.index_keys.flatten(0, 1)[batch.slots[live]] for each in (cache, expected_cache)))
    for token in live.nonzero()[:, 0].tolist():
        count = min(top_k, int(batch.positions[token]) + 1)
        ours, theirs = chosen[token, :count].tolist(), expected[token, :count].tolist()
        # Among thousands of scores, the two at the cut may lie within rounding of each other.
        common = set(ours) & set(theirs)
        assert len(set(ours)) == count and count - len(common) <= count // 1000
        assert [slot for slot in ours if slot in common] == [slot for slot in theirs if slot in common]
