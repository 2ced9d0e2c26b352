"""The drawn token's logprob and the likeliest alternatives, in one pass over the logits."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from shardline.contracts.sampling import MAX_TOP_LOGPROBS
from shardline.kernels.layouts import Entries, RowTable
from shardline.kernels.runtime.launcher import Launcher, await_inputs, ceil_div, power_of_two
from shardline.kernels.sampling.candidates import NO_CANDIDATE, pack_candidates, unpack_candidates

_LANES = 4096


def top_logprobs(
    gpu: Launcher, logits: Tensor, drawn: Tensor, table: RowTable, entries: Entries
) -> tuple[Tensor, Tensor]:
    assert logits.is_contiguous()
    count, vocab = logits.shape
    ids = drawn.new_empty(count, 1 + MAX_TOP_LOGPROBS)
    logprobs = torch.empty_like(ids, dtype=torch.float32)
    gpu.launch(
        _top_logprobs, (len(entries.rows), count // len(entries.rows)), logits, drawn, table.logprobs, entries.rows,
        ids, logprobs, VOCAB=vocab, COLUMNS=ids.shape[1], LANES=_LANES, DEPTH=power_of_two(ceil_div(vocab, _LANES)),
        num_warps=16,
    )  # fmt: skip
    return ids, logprobs


@triton.jit
def _top_logprobs(
    all_logits: tl.tensor, drawn: tl.tensor, wanted_by_row: tl.tensor, rows: tl.tensor, ids: tl.tensor,
    logprobs: tl.tensor, VOCAB: tl.constexpr, COLUMNS: tl.constexpr, LANES: tl.constexpr, DEPTH: tl.constexpr,
    PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Token i belongs to lane i % LANES. Each lane keeps its best, and is read again only when that is taken."""
    draw = tl.program_id(0).to(tl.int64) * tl.num_programs(1) + tl.program_id(1)
    await_inputs(PDL)
    token, wanted = tl.load(drawn + draw), tl.load(wanted_by_row + tl.load(rows + tl.program_id(0)))
    if (token < 0) | (wanted < 0):
        return
    logits = all_logits + draw * VOCAB
    lane = tl.arange(0, LANES)
    best = tl.full((LANES,), NO_CANDIDATE, tl.int64)
    peaks = tl.full((LANES,), -1e38, tl.float32)
    totals = tl.zeros((LANES,), tl.float32)
    for first in range(0, VOCAB, LANES):
        scores = tl.load(logits + first + lane, first + lane < VOCAB, other=-float("inf")).to(tl.float32)
        best = tl.maximum(best, pack_candidates(scores, first + lane))
        new_peaks = tl.maximum(peaks, scores)
        totals = totals * tl.exp(peaks - new_peaks) + tl.exp(scores - new_peaks)
        peaks = new_peaks
    peak = tl.max(peaks)
    log_total = tl.log(tl.sum(totals * tl.exp(peaks - peak)))

    tl.store(ids + draw * COLUMNS, token)
    tl.store(logprobs + draw * COLUMNS, tl.load(logits + token).to(tl.float32) - peak - log_total)
    for rank in range(tl.minimum(wanted, VOCAB)):
        taken = tl.max(best)
        score, token_id = unpack_candidates(taken)
        tl.store(ids + draw * COLUMNS + 1 + rank, token_id)
        tl.store(logprobs + draw * COLUMNS + 1 + rank, score - peak - log_total)
        lane_ids = token_id % LANES + tl.arange(0, DEPTH) * LANES
        lane_scores = tl.load(logits + lane_ids, lane_ids < VOCAB, other=-float("inf")).to(tl.float32)
        offered = pack_candidates(lane_scores, lane_ids)
        best = tl.where(best == taken, tl.max(tl.where(offered < taken, offered, NO_CANDIDATE)), best)
