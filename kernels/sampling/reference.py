"""Gumbel-max sampling: a row draws the token with the highest scaled logit plus noise.

The noise depends on (seed, position, token id) alone, so a draw is the same however the vocabulary is
sharded, whatever else is in the batch, and after a row is rebuilt.
"""

import math
from itertools import product
from typing import TypeVar

import torch
from torch import Tensor

from shardline.contracts.sampling import BANNED, LAST_RESORT, MAX_TOP_LOGPROBS
from shardline.kernels.layouts import Entries, RowTable

_LOW_BITS = 0xFFFFFFFF
_Bits = TypeVar("_Bits", int, Tensor)


def draw_candidates(
    logits: Tensor, first_id: int, table: RowTable, entries: Entries, filtered: bool, first_place: int = 0
) -> Tensor:
    """Score a run of the vocabulary. The highest candidate over all runs is the drawn token.

    logits: [entries * width, run], for the ids from `first_id`. An entry's draws have the places from `first_place`:
    one at place n is made as if the row's first n drafts had been appended. Returns packed candidates,
    [entries * width, any] int64, undefined where an entry does not draw or has too few drafts. Top-k, top-p and
    min-p apply only if `filtered`, which needs the whole vocabulary.
    """
    candidates = logits.new_zeros((len(logits), 1), dtype=torch.int64)
    token_ids = torch.arange(first_id, first_id + logits.shape[1], device=logits.device)
    width = len(logits) // len(entries.rows)
    for (entry, row), offset in product(drawing_entries(table, entries), range(width)):
        draw, place = entry * width + offset, first_place + offset
        if place > table.drafts[row]:
            continue
        position = int(table.length[row]) + place
        scores = _adjust(logits[draw].float(), token_ids, table, row, position)
        if table.constrained[row]:
            allowed = (table.masks[draw, token_ids >> 5] >> (token_ids & 31)) & 1
            scores = scores.masked_fill(allowed == 0, -math.inf)
        if table.temperature[row] > 0:
            scores = scores / table.temperature[row]
            if filtered and scores.max().isfinite():
                scores = _filter(scores, int(table.top_k[row]), float(table.top_p[row]), float(table.min_p[row]))
            scores = scores + _gumbel_noise(token_ids, table, row, position)
        # NaN wins, as infinity, so that it is reported and not skipped.
        score, index = scores.nan_to_num(math.inf, math.inf, -math.inf).max(0)
        candidates[draw] = pack_candidates(score, token_ids[index])
    return candidates


def top_logprobs(logits: Tensor, drawn: Tensor, table: RowTable, entries: Entries) -> tuple[Tensor, Tensor]:
    """Logprobs of the model's own distribution: the drawn token's, then the likeliest tokens'.

    logits: [entries * width, vocab]. Returns (ids, logprobs), each [entries * width, 1 + MAX_TOP_LOGPROBS] and
    defined as far as each row that drew asks.
    """
    ids = drawn.new_zeros(len(drawn), 1 + MAX_TOP_LOGPROBS)
    logprobs = torch.zeros_like(ids, dtype=torch.float32)
    asked = table.logprobs[entries.rows].repeat_interleave(len(drawn) // len(entries.rows))
    for draw, (token, wanted) in enumerate(zip(drawn.tolist(), asked.tolist(), strict=True)):
        if token >= 0 and wanted >= 0:
            wide = logits[draw].float()
            packed = pack_candidates(wide, torch.arange(len(wide), device=wide.device))
            _, likeliest = unpack_candidates(packed.topk(min(wanted, len(wide))).values)
            ids[draw, 0], ids[draw, 1 : 1 + len(likeliest)] = token, likeliest
            logprobs[draw] = wide.log_softmax(0)[ids[draw]]
    return ids, logprobs


def drawing_entries(table: RowTable, entries: Entries) -> list[tuple[int, int]]:
    """(entry, row) for each live entry that reaches the end of its row's tokens."""
    rows, counts = entries.rows, entries.starts.diff()
    draws = (counts > 0) & (table.frozen[rows] == 0) & (table.computed[rows] + counts == table.length[rows])
    return list(zip(draws.nonzero()[:, 0].tolist(), rows[draws].tolist(), strict=True))


def pack_candidates(scores: Tensor, token_ids: Tensor) -> Tensor:
    """One int64 that orders by float32 score, then by lower id."""
    bits = scores.view(torch.int32)
    return ((bits ^ ((bits >> 31) & 0x7FFFFFFF)).long() << 32) | (0x7FFFFFFF - token_ids)


def unpack_candidates(candidates: Tensor) -> tuple[Tensor, Tensor]:
    bits = (candidates >> 32).int()
    return (bits ^ ((bits >> 31) & 0x7FFFFFFF)).view(torch.float32), 0x7FFFFFFF - (candidates & 0x7FFFFFFF)


def _adjust(scores: Tensor, token_ids: Tensor, table: RowTable, row: int, position: int) -> Tensor:
    if table.adjusted[row]:
        drafts = table.token_ids[row, int(table.length[row]) : position]
        seen = table.seen[row, token_ids] + 2 * (token_ids[:, None] == drafts).sum(1)
        repetition = table.repetition_penalty[row]
        scores = scores + table.bias[row, token_ids]
        scores = torch.where(seen > 0, torch.where(scores > 0, scores / repetition, scores * repetition), scores)
        scores = scores - table.frequency_penalty[row] * (seen >> 1) - table.presence_penalty[row] * (seen > 1)
        output = table.token_ids[row, int(table.prompt_length[row]) : position]
        latest = output[-table.bad_words.shape[2] :].flip(0).tolist()
        for word in table.bad_words[row, : int(table.bad_word_count[row])].tolist():
            last, *earlier = (token for token in word if token >= 0)
            if latest[: len(earlier)] == earlier:
                scores = scores.masked_fill(token_ids == last, BANNED)
    if position < table.min_length[row]:
        stops = table.stop_ids[row, : int(table.stop_count[row])]
        scores = scores.masked_fill(torch.isin(token_ids, stops), LAST_RESORT)
    return scores


def _filter(scores: Tensor, top_k: int, top_p: float, min_p: float) -> Tensor:
    """Min-p and top-k, then top-p among what they leave, as vLLM orders them. Tied tokens stay together."""
    if min_p > 0:
        scores = scores.masked_fill(scores < scores.max() + math.log(min_p), -math.inf)
    if 0 < top_k < len(scores):
        scores = scores.masked_fill(scores < scores.topk(top_k).values[-1], -math.inf)
    if top_p < 1:
        falling = scores.sort(descending=True).values
        last_kept = (falling.double().softmax(0).cumsum(0)[:-1] < top_p).sum()
        scores = scores.masked_fill(scores < falling[last_kept], -math.inf)
    return scores


def _gumbel_noise(token_ids: Tensor, table: RowTable, row: int, position: int) -> Tensor:
    low, high = int(table.seed_low[row]) & _LOW_BITS, int(table.seed_high[row]) & _LOW_BITS
    first_key = mix(mix(mix(position) + high) ^ low)
    second_key = mix(mix(first_key + low) ^ high)
    bits = mix(mix(token_ids ^ first_key) + second_key)
    # Winners come from tiny `uniform`, where floats are dense; log1p keeps that resolution.
    uniform = ((bits.float() + 0.5) * 2.0**-32).clamp(max=1 - 2.0**-24)
    return -(-(-uniform).log1p()).log()


def mix(bits: _Bits) -> _Bits:
    """A 32-bit avalanche hash, with the constants of MurmurHash3's finaliser."""
    bits = bits & _LOW_BITS
    bits = ((bits ^ (bits >> 16)) * 0x85EBCA6B) & _LOW_BITS
    bits = ((bits ^ (bits >> 13)) * 0xC2B2AE35) & _LOW_BITS
    return bits ^ (bits >> 16)
