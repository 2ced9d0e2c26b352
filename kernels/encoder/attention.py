"""Bidirectional FlashAttention over packed sequences, in Triton. There is no KV cache."""

import math

import triton
import triton.language as tl
from torch import Tensor

from shardline.kernels.platform import Platform
from shardline.kernels.runtime.launcher import Launcher, find_owner, power_of_two

_LEAST_SEQUENCE_SPAN = 256  # So that steps of all usual sizes share one compiled kernel.


def packed_attention(gpu: Launcher, q: Tensor, k: Tensor, v: Tensor, starts: Tensor, scale: float) -> Tensor:
    (tokens, heads, dim), sequences = q.shape, len(starts) - 1
    assert q.stride() == k.stride() == v.stride() and q.stride()[1:] == (dim, 1)
    out = q.new_empty(q.shape)
    queries, keys, warps, stages = _tiles(gpu.platform, q.itemsize, dim)
    main = max(16, power_of_two(dim + 1) // 2)
    tiles = (tokens + sequences * (queries - 1)) // queries  # At most, so that one graph serves any lengths.
    gpu.launch(
        _packed_attention, (tiles * heads,), q, k, v, out, starts, sequences, scale * math.log2(math.e),
        STRIDE=q.stride(0), HEADS=heads, DIM=dim, MAIN=main, REST=max(16, power_of_two(dim - main)), QUERIES=queries,
        KEYS=keys, SEQUENCE_SPAN=max(_LEAST_SEQUENCE_SPAN, power_of_two(sequences)), num_warps=warps, num_stages=stages,
    )  # fmt: skip
    return out


def _tiles(platform: Platform, itemsize: int, dim: int) -> tuple[int, int, int, int]:
    """Queries, keys, warps and stages. Heads of over 64 are those of vision towers, whose sequences are long."""
    if itemsize > 2:
        return 32, 32, 4, 2
    if dim <= 64:
        return 64, 64, 4, 3
    return (128, 64, 8, 3) if platform.is_hopper else (64, 64, 4, 2)


@triton.jit(do_not_specialize=["sequences"])
def _packed_attention(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, out: tl.tensor, starts: tl.tensor, sequences: tl.tensor,
    scale: tl.tensor, STRIDE: tl.constexpr, HEADS: tl.constexpr, DIM: tl.constexpr, MAIN: tl.constexpr,
    REST: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr, SEQUENCE_SPAN: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes one head of a tile of queries. No tile spans sequences, so a NaN stays in its own.

    A head is held as its first MAIN columns and the rest, so that one of 72 costs as much as 80, and not 128.
    """
    tile, head = tl.program_id(0) // HEADS, tl.program_id(0) % HEADS
    index = tl.arange(0, SEQUENCE_SPAN)
    listed = index < sequences
    tiles = tl.cdiv(tl.load(starts + index + 1, listed, other=0) - tl.load(starts + index, listed, other=0), QUERIES)
    if tile >= tl.sum(tiles):
        return
    sequence, first_tile = find_owner(tiles, tile)
    first = tl.load(starts + sequence)
    length = tl.load(starts + sequence + 1) - first
    origin = first.to(tl.int64) * STRIDE + head * DIM
    query = (tile - first_tile) * QUERIES + tl.arange(0, QUERIES)[:, None]
    queries = _load_columns(q + origin + query * STRIDE, query < length, 0, MAIN, DIM)
    queries_rest = _load_columns(q + origin + query * STRIDE, query < length, MAIN, REST, DIM)

    peak, total = tl.full((QUERIES,), -float("inf"), tl.float32), tl.zeros((QUERIES,), tl.float32)
    acc, acc_rest = tl.zeros((QUERIES, MAIN), tl.float32), tl.zeros((QUERIES, REST), tl.float32)
    whole = length // KEYS * KEYS
    for start in range(0, whole, KEYS):
        peak, total, acc, acc_rest = _attend(
            peak, total, acc, acc_rest, queries, queries_rest, k + origin, v + origin, start, None, scale,
            STRIDE, DIM, KEYS,
        )  # fmt: skip
    if whole < length:
        peak, total, acc, acc_rest = _attend(
            peak, total, acc, acc_rest, queries, queries_rest, k + origin, v + origin, whole, length, scale,
            STRIDE, DIM, KEYS,
        )  # fmt: skip
    target, column = out + ((first + query).to(tl.int64) * HEADS + head) * DIM, tl.arange(0, MAIN)[None, :]
    tl.store(target + column, acc / total[:, None], (query < length) & (column < DIM))
    if DIM > MAIN:
        rest = MAIN + tl.arange(0, REST)[None, :]
        tl.store(target + rest, acc_rest / total[:, None], (query < length) & (rest < DIM))


@triton.jit
def _attend(
    peak: tl.tensor, total: tl.tensor, acc: tl.tensor, acc_rest: tl.tensor, queries: tl.tensor, queries_rest: tl.tensor,
    k: tl.tensor, v: tl.tensor, start: tl.tensor, end: tl.tensor, scale: tl.tensor,
    STRIDE: tl.constexpr, DIM: tl.constexpr, KEYS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """Online softmax over one tile of keys, which is whole if `end` is None."""
    MAIN: tl.constexpr = acc.shape[1]
    REST: tl.constexpr = acc_rest.shape[1]
    key = start + tl.arange(0, KEYS)
    at = key[:, None] * STRIDE
    real = None if end is None else key[:, None] < end
    scores = tl.dot(queries, _load_columns(k + at, real, 0, MAIN, DIM).T, input_precision="ieee")
    if DIM > MAIN:
        scores = tl.dot(queries_rest, _load_columns(k + at, real, MAIN, REST, DIM).T, scores, input_precision="ieee")
    if end is not None:
        scores = tl.where(key[None, :] < end, scores, -float("inf"))
    new_peak = tl.maximum(peak, tl.max(scores, 1) * scale)
    weights, decay = tl.exp2(scores * scale - new_peak[:, None]), tl.exp2(peak - new_peak)
    total, rounded = total * decay + tl.sum(weights, 1), weights.to(queries.dtype)
    acc = tl.dot(rounded, _load_columns(v + at, real, 0, MAIN, DIM), acc * decay[:, None], input_precision="ieee")
    if DIM > MAIN:
        values = _load_columns(v + at, real, MAIN, REST, DIM)
        acc_rest = tl.dot(rounded, values, acc_rest * decay[:, None], input_precision="ieee")
    return new_peak, total, acc, acc_rest


@triton.jit
def _load_columns(
    rows: tl.tensor, real: tl.tensor, FIRST: tl.constexpr, SPAN: tl.constexpr, DIM: tl.constexpr
) -> tl.tensor:
    column = FIRST + tl.arange(0, SPAN)[None, :]
    inside = column < DIM
    if real is not None:
        inside = inside & real
    return tl.load(rows + column, inside, other=0.0)
