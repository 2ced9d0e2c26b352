"""Bidirectional FlashAttention over packed sequences. There is no KV cache."""

import math

import triton
import triton.language as tl
from torch import Tensor

from shardline.kernels.runtime.launcher import Launcher, find_owner, power_of_two
from shardline.kernels.runtime.nvrtc import CudaKernel, TensorMap

_LEAST_SEQUENCE_SPAN = 256  # So that steps of all usual sizes share one compiled kernel.


def packed_attention_sm90(gpu: Launcher, qkv: Tensor, starts: Tensor, scale: float) -> Tensor:
    assert qkv.is_contiguous()
    tokens, _, heads, dim = qkv.shape
    out = qkv.new_empty(tokens, heads, dim)
    kernel = CudaKernel("encoder/packed", qkv.dtype, (("HEADS", heads), ("WIDTH", dim)), headers=("attention/flash",))
    by_head = TensorMap(qkv.flatten(1, 2), rows=1, planes=128)
    gpu.launch_cuda(kernel, by_head, qkv, out, starts, len(starts) - 1, scale * math.log2(math.e))
    return out


def packed_attention(gpu: Launcher, qkv: Tensor, starts: Tensor, scale: float) -> Tensor:
    assert qkv.is_contiguous()
    (tokens, _, heads, dim), sequences, (q, k, v) = qkv.shape, len(starts) - 1, qkv.unbind(1)
    out = q.new_empty(q.shape)
    queries, keys, stages = (64, 64, 3 if dim <= 64 else 2) if q.itemsize == 2 else (32, 32, 2)
    tiles = (tokens + sequences * (queries - 1)) // queries  # At most, so that one graph serves any lengths.
    gpu.launch(
        _packed_attention, (tiles * heads,), q, k, v, out, starts, sequences, scale * math.log2(math.e),
        STRIDE=q.stride(0), HEADS=heads, DIM=dim, SPAN=max(16, power_of_two(dim)), QUERIES=queries, KEYS=keys,
        SEQUENCE_SPAN=max(_LEAST_SEQUENCE_SPAN, power_of_two(sequences)), num_warps=4, num_stages=stages,
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["sequences"])
def _packed_attention(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, out: tl.tensor, starts: tl.tensor, sequences: tl.tensor,
    scale: tl.tensor, STRIDE: tl.constexpr, HEADS: tl.constexpr, DIM: tl.constexpr, SPAN: tl.constexpr,
    QUERIES: tl.constexpr, KEYS: tl.constexpr, SEQUENCE_SPAN: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes one head of a tile of queries. No tile spans sequences, so a NaN stays in its own.

    Heads are padded to a power of two: with 72 held as 64 and 16 columns, Triton 3.6 gave wrong results on an H100.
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
    query, column = (tile - first_tile) * QUERIES + tl.arange(0, QUERIES)[:, None], tl.arange(0, SPAN)[None, :]
    real = (query < length) & (column < DIM)
    queries = tl.load(q + origin + query * STRIDE + column, real, other=0.0)

    peak, total = tl.full((QUERIES,), -float("inf"), tl.float32), tl.zeros((QUERIES,), tl.float32)
    acc, whole = tl.zeros((QUERIES, SPAN), tl.float32), length // KEYS * KEYS
    for start in range(0, whole, KEYS):
        peak, total, acc = _attend(
            peak, total, acc, queries, k + origin, v + origin, start, None, scale, STRIDE, DIM, SPAN, KEYS
        )
    if whole < length:
        peak, total, acc = _attend(
            peak, total, acc, queries, k + origin, v + origin, whole, length, scale, STRIDE, DIM, SPAN, KEYS
        )
    tl.store(out + ((first + query).to(tl.int64) * HEADS + head) * DIM + column, acc / total[:, None], real)


@triton.jit
def _attend(
    peak: tl.tensor, total: tl.tensor, acc: tl.tensor, queries: tl.tensor, k: tl.tensor, v: tl.tensor, start: tl.tensor,
    end: tl.tensor, scale: tl.tensor, STRIDE: tl.constexpr, DIM: tl.constexpr, SPAN: tl.constexpr, KEYS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """Online softmax over one tile of keys, which is whole if `end` is None."""
    key, column = start + tl.arange(0, KEYS), tl.arange(0, SPAN)[None, :]
    at, inside = key[:, None] * STRIDE + column, column < DIM
    if end is not None:
        inside = inside & (key[:, None] < end)
    scores = tl.dot(queries, tl.trans(tl.load(k + at, inside, other=0.0)), input_precision="ieee")
    if end is not None:
        scores = tl.where(key[None, :] < end, scores, -float("inf"))
    new_peak = tl.maximum(peak, tl.max(scores, 1) * scale)
    weights, decay = tl.exp2(scores * scale - new_peak[:, None]), tl.exp2(peak - new_peak)
    values = tl.load(v + at, inside, other=0.0)
    acc = tl.dot(weights.to(values.dtype), values, acc * decay[:, None], input_precision="ieee")
    return new_peak, total * decay + tl.sum(weights, 1), acc
