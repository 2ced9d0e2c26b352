"""Pieces that the sampler's kernels share. They mirror those in reference.py."""

import triton
import triton.language as tl

NO_CANDIDATE = tl.constexpr(-(2**63) + 1)


@triton.jit
def pack_candidates(scores: tl.tensor, token_ids: tl.tensor) -> tl.tensor:
    bits = scores.to(tl.int32, bitcast=True)
    return ((bits ^ ((bits >> 31) & 0x7FFFFFFF)).to(tl.int64) << 32) | (0x7FFFFFFF - token_ids).to(tl.int64)


@triton.jit
def unpack_candidates(candidates: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    bits = (candidates >> 32).to(tl.int32)
    scores = (bits ^ ((bits >> 31) & 0x7FFFFFFF)).to(tl.float32, bitcast=True)
    return scores, 0x7FFFFFFF - (candidates & 0x7FFFFFFF).to(tl.int32)


@triton.jit
def read_entry(table: tl.tuple, entries: tl.tuple, entry: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The entry's row, how many tokens it computes (0 if frozen), and whether it draws one."""
    row = tl.load(entries.rows + entry).to(tl.int64)
    count = tl.load(entries.starts + entry + 1) - tl.load(entries.starts + entry)
    count *= 1 - tl.load(table.frozen + row)
    return row, count, (count > 0) & (tl.load(table.computed + row) + count == tl.load(table.length + row))


@triton.jit
def mix(bits: tl.tensor) -> tl.tensor:
    bits = (bits ^ (bits >> 16)) * 0x85EBCA6B
    bits = (bits ^ (bits >> 13)) * 0xC2B2AE35
    return bits ^ (bits >> 16)
