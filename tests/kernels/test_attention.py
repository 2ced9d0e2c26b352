import math

import pytest
import torch

from shardline.kernels.layouts import KVCache, QkvLayout, Rope
from tests.kernels.cases import (
    DEVICE,
    DTYPES,
    FP8,
    REFERENCE,
    assert_close,
    make_batch,
    on_gpu,
    randn,
    random_cache,
    random_norm,
    spread_blocks,
)
from tests.serving import full

# (tokens in the step, context) of each entry. Entry 2 is frozen in the tests.
MIXED = [(1, 1), (37, 37), (1, 50), (1, 700), (2, 130), (1, 64), (70, 200), (1, 129)]
DECODES = [(1, 1 + 397 * i % 1900) for i in range(256)]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("heads", "kv_heads", "key_width", "value_width", "rotary", "interleaved", "normed"),
    [
        (9, 3, 64, 64, 64, False, ""),
        (32, 8, 128, 128, 128, False, "qk"),
        (4, 2, 256, 256, 256, True, "qk"),
        (12, 10, 128, 128, 64, False, "qk"),
        (4, 1, 192, 128, 64, True, "k"),
        (2, 2, 24, 24, 24, False, "qk"),
    ],
)
def test_rope_and_cache(fused, heads, kv_heads, key_width, value_width, rotary, interleaved, normed, dtype):
    batch, blocks = make_batch([(1, 40), (5, 19), (1, 3)], frozen=[2], padding=2)
    qkv = randn(len(batch.slots), (heads + kv_heads) * key_width + kv_heads * value_width, dtype=dtype)
    angles = randn(40, rotary // 2, scale=3)
    rope = Rope(torch.stack([angles.cos(), angles.sin()], 1), interleaved)
    norms = [random_norm(key_width, dtype) if which in normed else None for which in "qk"]
    cache = random_cache(blocks, kv_heads, 16, key_width, value_width, dtype)
    expected = KVCache(*(pages.clone() for pages in cache[:2]))
    q = fused.rope_and_cache(qkv, batch, cache, rope, *norms)
    assert_close(q, REFERENCE.rope_and_cache(qkv, batch, expected, rope, *norms))
    assert_close(cache.keys.flatten(0, 2), expected.keys.flatten(0, 2))
    assert torch.equal(cache.values, expected.values)


def test_rope_and_cache_sums_split_k_partials_and_scales_queries(fused):
    batch, blocks = make_batch([(1, 40), (5, 19)])
    parts, rope, norm = randn(6, 3, 6 * 24), Rope(randn(40, 2, 8), False, randn(40)), random_norm(24, torch.float32)
    cache = random_cache(blocks, 2, 16, 24, 24, torch.float32)
    expected = KVCache(*(pages.clone() for pages in cache[:2]))
    q = fused.rope_and_cache(parts, batch, cache, rope, norm, norm)
    assert_close(q, REFERENCE.rope_and_cache(parts, batch, expected, rope, norm, norm))
    for pages, wanted in zip(cache[:2], expected[:2], strict=True):
        assert_close(pages.flatten(0, 2), wanted.flatten(0, 2))


@pytest.mark.parametrize(
    ("layout", "width", "rotary"),
    [(QkvLayout(gated=True), 256, 64), (QkvLayout(k_eq_v=True, v_norm_eps=1e-6), 512, 512)],
)
def test_rope_and_cache_takes_gates_and_keys_as_values(fused, layout, width, rotary):
    batch, blocks = make_batch([(1, 40), (2, 19)])
    parts = randn(3, 2, (6 * (1 + layout.gated) + 3 * (2 - layout.k_eq_v)) * width)
    rope, norm = Rope(randn(40, 2, rotary // 2), False), random_norm(width, torch.float32)
    expected = random_cache(blocks, 3, 16, width, width, torch.float32)
    cache = spread_blocks(expected)
    q = fused.rope_and_cache(parts, batch, cache, rope, norm, norm, layout)
    assert_close(q, REFERENCE.rope_and_cache(parts, batch, expected, rope, norm, norm, layout))
    for pages, wanted in zip(cache[:2], expected[:2], strict=True):
        assert_close(pages.flatten(0, 2), wanted.flatten(0, 2))


@pytest.mark.parametrize("interleaved", [False, True])
def test_unrotated_pairs_are_as_pairs_with_no_angle(fused, interleaved):
    batch, blocks = make_batch([(1, 40), (2, 19)])
    qkv, short, norm = (
        randn(3, 4 * 32),
        Rope(randn(40, 2, 5), interleaved, randn(40), 9),
        random_norm(32, torch.float32),
    )
    no_angle = short.cos_sin.new_tensor([[1], [0]]).expand(40, 2, 9)
    whole = short._replace(cos_sin=torch.cat([short.cos_sin, no_angle], 2), unrotated_pairs=0)
    expected = random_cache(blocks, 1, 16, 32, 32, torch.float32)
    caches = [expected._replace(keys=expected.keys.clone(), values=expected.values.clone()) for _ in range(2)]
    q = REFERENCE.rope_and_cache(qkv, batch, expected, whole, norm, norm)
    for ops, cache in zip((fused, REFERENCE), caches, strict=True):
        assert_close(ops.rope_and_cache(qkv, batch, cache, short, norm, norm), q)
        assert_close(cache.keys.flatten(0, 2), expected.keys.flatten(0, 2))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("sizes", "heads", "kv_heads", "key_width", "value_width", "block_size"),
    [
        (MIXED, 6, 2, 64, 64, 16),
        (MIXED[:3], 2, 2, 128, 128, 64),
        full(MIXED, 2, 2, 128, 128, 64),
        full(MIXED, 4, 1, 192, 128, 128),
        (MIXED[:5], 20, 1, 8, 8, 8),
        on_gpu([(1, 30100)], 32, 8, 128, 128, 64),
        on_gpu(MIXED, 4, 2, 256, 256, 16),
        on_gpu(MIXED, 9, 3, 64, 64, 64),
        on_gpu([(1, 30000), (8192, 9000), (1, 5), (700, 700)], 32, 8, 128, 128, 64),
        on_gpu(DECODES, 16, 8, 128, 128, 64),
        on_gpu([*MIXED, (1, 9000), (300, 1000)], 24, 2, 128, 128, 256),
        on_gpu([(1, 20001)], 7, 1, 128, 128, 128),
        on_gpu([(300, 24000)], 32, 8, 128, 128, 64),  # Split-KV in prefill, as are the next two.
        on_gpu([(33, 30001), (70, 70), (9, 3000), (200, 2300), *DECODES[:40], (2, 9000)], 12, 2, 128, 128, 64),
        on_gpu([(3000, 5100)], 1, 1, 128, 128, 64),
        on_gpu([*DECODES[:70], *[(3, 64), (129, 129)] * 20], 16, 1, 128, 128, 64),
        on_gpu(DECODES, 28, 4, 128, 128, 16),
    ],
)
def test_paged_attention(fused, sizes, heads, kv_heads, key_width, value_width, block_size, dtype):
    batch, blocks = make_batch(sizes, block_size, frozen=[2], padding=3) if sizes[1:] else make_batch(sizes, block_size)
    cache = random_cache(blocks, kv_heads, block_size, key_width, value_width, dtype)
    for row, (_, context) in zip(batch.entries.rows.tolist(), sizes, strict=False):
        for pages in cache[:2]:  # What an earlier request left behind must not leak.
            pages[batch.blocks[row, (context - 1) // block_size], :, (context - 1) % block_size + 1 :] = math.nan
    q = randn(len(batch.slots), heads, key_width, dtype=dtype, scale=2)
    live = batch.slots >= 0
    out = fused.paged_attention(q, batch, cache, key_width**-0.5)[live]
    assert_close(out, REFERENCE.paged_attention(q, batch, cache, key_width**-0.5)[live])
    assert torch.equal(out, fused.paged_attention(q, batch, cache, key_width**-0.5)[live])


@pytest.mark.parametrize("fp8", [False, True])
@pytest.mark.parametrize(
    ("sizes", "heads", "key_width", "value_width", "sinks", "dtype"),
    [
        (MIXED[:5], 4, 48, 24, 70, torch.float32),
        on_gpu([*MIXED, (1, 30000), (700, 900)], 32, 192, 128, 128, torch.bfloat16),
        on_gpu(MIXED, 8, 128, 128, 128, torch.bfloat16),  # Without sinks, the CUDA kernels would take this.
    ],
)
def test_every_query_attends_to_the_sinks_once(fused, sizes, heads, key_width, value_width, sinks, dtype, fp8):
    batch, blocks = make_batch(sizes, 64, frozen=[2], padding=3)
    pages = random_cache(blocks, 2, 64, key_width, value_width, torch.float8_e4m3fn if fp8 else dtype)[:2]
    held = (randn(sinks, 3, width, dtype=dtype)[:, 1:] for width in (key_width, value_width))
    cache = KVCache(*pages, *((0.5, 3.0) if fp8 else (1.0, 1.0)), *held)
    q, live = randn(len(batch.slots), heads, key_width, dtype=dtype, scale=2), batch.slots >= 0
    expected = REFERENCE.paged_attention(q, batch, cache, key_width**-0.5)
    assert_close(fused.paged_attention(q, batch, cache, key_width**-0.5)[live], expected[live])


def share_prefixes(batch, block_size, families):
    """Each family is a prefix's tokens, and the entries that have it."""
    for tokens, entries in families:
        rows = batch.entries.rows[list(entries)]
        batch.blocks[rows, : tokens // block_size] = batch.blocks[rows[0], : tokens // block_size].clone()


def test_decodes_are_grouped_by_their_longest_shared_prefix(fused):
    sizes = [
        (1, 1500),
        (1, 2100),
        (9, 1500),
        (1, 1300),
        (1, 2049),
        (1, 1280),
        (1, 900),
        (1, 1400),
        (1, 1400),
        (1, 1400),
    ]
    batch, _ = make_batch(sizes, 64, frozen=[7], padding=2)
    share_prefixes(
        batch, 64, [(1280, [0, 1, 2, 3, 4, 7]), (2048, [1, 4]), (1216, [0, 5]), (960, [8, 9]), (896, [8, 6])]
    )
    groups = fused.group_by_prefix(batch, 64)
    assert torch.equal(groups, REFERENCE.group_by_prefix(batch, 64))
    alone = {entry: [0, 1, 0] for entry in (2, 6, 7, 8, 9, 10, 11)}
    shared = {0: [0, 2, 20], 3: [1, 2, 20], 1: [0, 2, 32], 4: [1, 2, 32], 5: [0, 1, 19]}
    assert {entry: rest for entry, *rest in groups.tolist()} == alone | shared


@pytest.mark.gpu
@pytest.mark.parametrize("fp8", [False, True])
@pytest.mark.parametrize(
    ("heads", "kv_heads", "width", "block_size", "options"),
    [(32, 8, 128, 64, ""), (24, 4, 256, 128, "gated"), (16, 2, 64, 64, "sinks"), (5, 5, 128, 256, "")],
)
def test_a_shared_prefix_changes_no_result(fused, heads, kv_heads, width, block_size, options, fp8):
    sizes = [(1, 4097 + 331 * index % 2500) for index in range(23)] + [(1, 70), (200, 5000), (1, 9000), (1, 1025)]
    batch, blocks = make_batch(sizes, block_size, frozen=[2], padding=3)
    share_prefixes(batch, block_size, [(4096, [*range(0, 23, 2), 24]), (1024, [*range(1, 23, 2), 26]), (3072, [3, 25])])
    cache = random_cache(blocks, kv_heads, block_size, width, width, FP8 if fp8 else torch.bfloat16)
    scales = {"key_scale": 0.5, "value_scale": 3.0} if fp8 else {}
    cache = cache._replace(sink_logits=randn(heads, scale=3) if "sinks" in options else None, **scales)
    q = randn(len(batch.slots), heads, width * (1 + ("gated" in options)), dtype=torch.bfloat16, scale=2)
    grouped, live = batch._replace(prefixes=fused.group_by_prefix(batch, block_size)), batch.slots >= 0
    assert torch.equal(grouped.prefixes, REFERENCE.group_by_prefix(batch, block_size))
    expected = REFERENCE.paged_attention(q, batch, cache, width**-0.5)
    assert_close(fused.paged_attention(q, grouped, cache, width**-0.5)[live], expected[live])


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, FP8])
def test_nan_reaches_no_other_request_with_the_same_prefix(fused, dtype):
    batch, blocks = make_batch([(1, 1100 + index) for index in range(6)], 64)
    share_prefixes(batch, 64, [(1024, range(6))])
    cache, q = random_cache(blocks, 8, 64, 128, 128, dtype), randn(6, 32, 128, dtype=torch.bfloat16)
    expected = REFERENCE.paged_attention(q, batch, cache, 0.1)
    cache.values[int(batch.blocks[batch.entries.rows[1], 16])].fill_(torch.nan)
    attended = fused.paged_attention(q, batch._replace(prefixes=fused.group_by_prefix(batch, 64)), cache, 0.1)
    assert attended[1].isnan().all()
    assert_close(attended[[0, 2, 3, 4, 5]], expected[[0, 2, 3, 4, 5]])


LONG = [*MIXED, (1, 9000), (1300, 3000)]


@pytest.mark.parametrize("fp8", [False, on_gpu(True)])
@pytest.mark.parametrize(
    ("sizes", "heads", "kv_heads", "width", "block_size", "window", "options"),
    [
        (MIXED, 4, 2, 16, 16, 20, "sinks"),
        (MIXED, 3, 1, 16, 128, 300, "gated"),
        (MIXED[:5], 2, 1, 16, 8, None, "sinks gated"),
        *(
            on_gpu(sizes, *shape)
            for sizes in (LONG, DECODES, [(1, 300)], [(1, 20001)])
            for shape in [
                (64, 8, 64, 64, 128, "sinks"),  # gpt-oss.
                (64, 8, 64, 64, None, "sinks"),
                (24, 4, 256, 64, None, "gated"),  # Qwen3.5.
                (16, 1, 256, 128, None, "gated"),
                (16, 8, 256, 64, 1024, ""),  # Gemma 4.
                (16, 2, 512, 64, None, ""),
                (32, 16, 128, 64, 1024, ""),  # Gemma 3.
                (32, 16, 128, 64, None, ""),
            ]
        ),
    ],
)
def test_windows_sink_logits_and_gates(fused, sizes, heads, kv_heads, width, block_size, window, options, fp8):
    dtype = torch.float32 if width == 16 else torch.bfloat16
    batch, blocks = make_batch(sizes, block_size, frozen=[2], padding=3) if sizes[1:] else make_batch(sizes, block_size)
    cache = spread_blocks(random_cache(blocks, kv_heads, block_size, width, width, FP8 if fp8 else dtype))
    cache = cache._replace(key_scale=0.5, value_scale=3.0) if fp8 else cache
    cache = cache._replace(window=window, sink_logits=randn(heads, scale=3) if "sinks" in options else None)
    for row, (count, context) in zip(batch.entries.rows.tolist(), sizes, strict=False):
        freed = max(0, context - count + 1 - (window or context)) // block_size
        for pages in cache[:2]:
            pages[batch.blocks[row, :freed]] = math.nan
            pages[batch.blocks[row, (context - 1) // block_size], :, (context - 1) % block_size + 1 :] = math.nan
    q, live = randn(len(batch.slots), heads, width * (1 + ("gated" in options)), dtype=dtype, scale=2), batch.slots >= 0
    expected = REFERENCE.paged_attention(q, batch, cache, width**-0.5)
    assert_close(fused.paged_attention(q, batch, cache, width**-0.5)[live], expected[live])


@pytest.mark.parametrize(("window", "sink_logits"), [(None, None), (7, randn(6))])
def test_reference_attention_follows_the_formula(window, sink_logits):
    batch, blocks = make_batch([(300, 340)])
    cache, q = random_cache(blocks, 2, 16, 8, 4, torch.float32), randn(300, 6, 8)
    out = REFERENCE.paged_attention(q, batch, cache._replace(window=window, sink_logits=sink_logits), 0.3)
    for token, head in [(0, 0), (255, 2), (256, 3), (299, 5)]:
        position = torch.arange(40 + token + 1, device=DEVICE)[-(window or 0) :]
        keys, values = (pages[batch.blocks[0, position // 16], head // 3, position % 16] for pages in cache[:2])
        scores = keys @ q[token, head] * 0.3
        share = 1 if sink_logits is None else (scores.logsumexp(0) - sink_logits[head]).sigmoid()
        assert_close(out[token, head][None], share * (scores.softmax(0) @ values)[None])
