"""The sampler: one pass over the logits, and a second kernel for rows with top-k, top-p or min-p.

Nothing is sorted. The first pass notes the highest logit in each small tile, so the second visits only the tiles
that can hold a survivor.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from shardline.contracts.sampling import BANNED, LAST_RESORT, MAX_BAD_WORD_TOKENS, MAX_BAD_WORDS
from shardline.kernels.layouts import Entries, RowTable
from shardline.kernels.runtime.launcher import Launcher, await_inputs, ceil_div, power_of_two
from shardline.kernels.sampling.candidates import NO_CANDIDATE, mix, pack_candidates, read_entry, unpack_candidates

_SPAN = 2048  # Logits a program.
_TILE = 128
# A token this far below the best can be ignored: the noise spans less, and its probability is nothing.
_OUT_OF_REACH = tl.constexpr(64.0)
_LAST_RESORT = tl.constexpr(LAST_RESORT)
_BANNED = tl.constexpr(BANNED)
_WORDS = tl.constexpr(MAX_BAD_WORDS)
_WORD_TOKENS = tl.constexpr(MAX_BAD_WORD_TOKENS)
_WORDS_AT_ONCE = tl.constexpr(32)


def draw_candidates(
    gpu: Launcher, logits: Tensor, first_id: int, table: RowTable, entries: Entries, filtered: bool,
    first_place: int = 0,
) -> Tensor:  # fmt: skip
    assert logits.is_contiguous()
    count, run = logits.shape
    spans, draws = ceil_div(run, _SPAN), (len(entries.rows), count // len(entries.rows))
    tiles = spans * _SPAN // _TILE
    candidates = logits.new_empty((count, spans), dtype=torch.int64)
    kept: list[Tensor | None] = [None] * 3
    if filtered:
        shapes = ((count, tiles, _TILE), (count, tiles, _TILE), (count, tiles))
        kept = [logits.new_empty(shape, dtype=torch.float32) for shape in shapes]
    gpu.launch(
        _score, (spans, *draws), logits, table, entries, candidates, *kept, first_id, run, table.seen.stride(0),
        table.token_ids.stride(0), first_place, STOPS=table.stop_ids.shape[1], SPAN=_SPAN, TILE=_TILE,
        NVIDIA=gpu.platform.vendor == "nvidia", num_warps=4,
    )  # fmt: skip
    if filtered:
        gpu.launch(
            _redraw, draws, table, entries, candidates, *kept, entries.rows.new_empty(count, tiles), first_place,
            SPANS=spans, TILES=tiles, TILE=_TILE, TILE_SPAN=power_of_two(tiles), AT_ONCE=32, num_warps=8, num_stages=1,
        )  # fmt: skip
    return candidates


@triton.jit(do_not_specialize=["first_place"])
def _score(
    logits: tl.tensor, table: tl.tuple, entries: tl.tuple, candidates: tl.tensor, all_scaled: tl.tensor,
    all_noisy: tl.tensor, tile_peaks: tl.tensor, first_id: tl.tensor, run: tl.tensor, vocab: tl.tensor,
    ids_stride: tl.tensor, first_place: tl.tensor, STOPS: tl.constexpr, SPAN: tl.constexpr, TILE: tl.constexpr,
    NVIDIA: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    span, entry, place = tl.program_id(0), tl.program_id(1), first_place + tl.program_id(2)
    draw = entry.to(tl.int64) * tl.num_programs(2) + tl.program_id(2)
    tile = tl.arange(0, SPAN // TILE)
    within = tile[:, None] * TILE + tl.arange(0, TILE)[None, :]
    inside = span * SPAN + within < run
    token_ids = first_id + span * SPAN + within
    await_inputs(PDL)
    # Before any branch, so that they share their trips to memory.
    scaled = tl.load(logits + draw * run + span * SPAN + within, inside, other=-float("inf"))
    row, draws = _read_draw(table, entries, entry, place)
    position, min_length = tl.load(table.length + row) + place, tl.load(table.min_length + row)
    adjusted, constrained = tl.load(table.adjusted + row), tl.load(table.constrained + row)
    temperature, seed = tl.load(table.temperature + row), _read_seed(table, row)
    if not draws:
        return
    scaled = scaled.to(tl.float32)
    if adjusted != 0:
        seen = tl.load(table.seen + row * vocab + token_ids, inside, other=0)
        for drafted in range(position - place, position):
            seen += tl.where(token_ids == tl.load(table.token_ids + row * ids_stride + drafted), 2, 0)
        repetition = tl.load(table.repetition_penalty + row)
        scaled += tl.load(table.bias + row * vocab + token_ids, inside, other=0.0)
        scaled = tl.where(seen > 0, tl.where(scaled > 0, scaled / repetition, scaled * repetition), scaled)
        scaled -= tl.load(table.frequency_penalty + row) * (seen >> 1)
        scaled -= tl.where(seen > 1, tl.load(table.presence_penalty + row), 0.0)
        scaled = _ban_bad_words(scaled, token_ids, table, row, table.token_ids + row * ids_stride, position)
    if position < min_length:
        for stop in range(tl.load(table.stop_count + row)):
            scaled = tl.where(token_ids == tl.load(table.stop_ids + row * STOPS + stop), _LAST_RESORT, scaled)
    if constrained != 0:
        words = tl.load(table.masks + draw * tl.cdiv(vocab, 32) + (token_ids >> 5), inside, other=0)
        scaled = tl.where((words >> (token_ids & 31)) & 1 != 0, scaled, -float("inf"))
    scaled = tl.where(scaled != scaled, float("inf"), scaled)

    noisy = scaled
    if temperature > 0:
        scaled *= 1 / temperature
        noisy = scaled + _gumbel_noise(token_ids, seed, position, NVIDIA)
    at = draw * tl.num_programs(0) + span
    best = tl.max(noisy)
    winner = first_id + span * SPAN + tl.min(tl.where(noisy == best, within, SPAN))
    tl.store(candidates + at, pack_candidates(best, winner))
    if tile_peaks is not None:  # noqa: SIM102 (the outer test is settled when compiling)
        if _has_filter(table, row):
            tl.store(all_scaled + at * SPAN + within, scaled)
            tl.store(all_noisy + at * SPAN + within, noisy)
            tl.store(tile_peaks + at * (SPAN // TILE) + tile, tl.max(scaled, 1))


@triton.jit(do_not_specialize=["first_place"])
def _redraw(
    table: tl.tuple, entries: tl.tuple, candidates: tl.tensor, all_scaled: tl.tensor, all_noisy: tl.tensor,
    tile_peaks: tl.tensor, tile_lists: tl.tensor, first_place: tl.tensor, SPANS: tl.constexpr, TILES: tl.constexpr,
    TILE: tl.constexpr, TILE_SPAN: tl.constexpr, AT_ONCE: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Replace a filtered row's candidates by the best token that survives its filters."""
    draw = tl.program_id(0).to(tl.int64) * tl.num_programs(1) + tl.program_id(1)
    await_inputs(PDL)
    row, draws = _read_draw(table, entries, tl.program_id(0), first_place + tl.program_id(1))
    if not (draws & _has_filter(table, row)):
        return
    tile = tl.arange(0, TILE_SPAN)
    peaks = tl.load(tile_peaks + draw * TILES + tile, tile < TILES, other=-float("inf"))
    peak = tl.max(peaks)
    if tl.abs(peak) == float("inf"):
        return
    scaled, noisy = all_scaled + draw * TILES * TILE, all_noisy + draw * TILES * TILE
    listed = tile_lists + draw * TILES

    floor = peak + tl.maximum(tl.log(tl.load(table.min_p + row)), -_OUT_OF_REACH)
    top_k = tl.load(table.top_k + row)
    if top_k > 0:
        # The k-th highest tile peak is a floor under the k-th highest logit, and leaves about k tiles to search.
        ceiling = peak
        while floor < ceiling:
            pivot = _midpoint(floor, ceiling)
            count, above, below = _split_at(peaks, pivot)
            floor, ceiling = _narrow(floor, ceiling, count, above, below, top_k)
        live = _list_tiles(listed, peaks >= floor)
        ceiling = peak
        while floor < ceiling:
            pivot = _midpoint(floor, ceiling)
            count, above, below = 0, peak, floor
            for first in range(0, live, AT_ONCE):
                token_ids, real = _listed_tokens(listed, first, live, TILE, AT_ONCE)
                more, least, most = _split_at(tl.load(scaled + token_ids, real, other=-float("inf")), pivot)
                count, above, below = count + more, tl.minimum(above, least), tl.maximum(below, most)
            floor, ceiling = _narrow(floor, ceiling, count, above, below, top_k)

    total, best = _survey(scaled, noisy, listed, peaks, peak, floor, True, TILE, AT_ONCE)
    # A token is in the nucleus if the likelier ones weigh less than top_p. If the best is not, only those can be.
    top_p = tl.load(table.top_p + row)
    settled = top_p >= 1
    while not settled:
        _score_of_best, token = unpack_candidates(best)
        weight, better = _survey(scaled, noisy, listed, peaks, peak, tl.load(scaled + token), False, TILE, AT_ONCE)
        settled = (weight < top_p * total) | (weight == 0)
        best = tl.where(settled, best, better)
    tl.store(candidates + draw * SPANS + tile, best, tile < SPANS)


@triton.jit
def _read_draw(table: tl.tuple, entries: tl.tuple, entry: tl.tensor, place: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    row, _, draws = read_entry(table, entries, entry)
    return row, draws & (place <= tl.load(table.drafts + row))


@triton.jit
def _ban_bad_words(
    scaled: tl.tensor, token_ids: tl.tensor, table: tl.tuple, row: tl.tensor, own_ids: tl.tensor, position: tl.tensor
) -> tl.tensor:
    """Ban the last token of each word whose other tokens end the output."""
    count, back = tl.load(table.bad_word_count + row), tl.arange(0, _WORD_TOKENS)[None, :]
    for first in range(0, count, _WORDS_AT_ONCE):
        in_output = (back > 0) & (position - back >= tl.load(table.prompt_length + row))
        latest = tl.load(own_ids + position - back, in_output, other=-1)
        word = first + tl.arange(0, _WORDS_AT_ONCE)[:, None]
        spelled = tl.load(table.bad_words + (row * _WORDS + word) * _WORD_TOKENS + back, word < count, other=-1)
        differences = tl.sum(((back > 0) & (spelled >= 0) & (spelled != latest)).to(tl.int32), 1)
        banned = tl.where(differences == 0, tl.max(tl.where(back == 0, spelled, -1), 1), -1)
        token = tl.max(banned)
        while token >= 0:
            scaled = tl.where(token_ids == token, _BANNED, scaled)
            token = tl.max(tl.where(banned < token, banned, -1))
    return scaled


@triton.jit
def _has_filter(table: tl.tuple, row: tl.tensor) -> tl.tensor:
    filters = (tl.load(table.top_k + row) > 0) | (tl.load(table.top_p + row) < 1) | (tl.load(table.min_p + row) > 0)
    return filters & (tl.load(table.temperature + row) > 0)


@triton.jit
def _midpoint(floor: tl.tensor, ceiling: tl.tensor) -> tl.tensor:
    """A midpoint, above the floor even when the two are neighbouring floats, so that a search always ends."""
    middle = floor + (ceiling - floor) * 0.5
    return tl.where(middle > floor, middle, ceiling)


@triton.jit
def _split_at(scores: tl.tensor, pivot: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """How many scores reach the pivot, the lowest that does, and the highest that does not."""
    reaches = scores >= pivot
    above, below = tl.where(reaches, scores, float("inf")), tl.where(reaches, -float("inf"), scores)
    return tl.sum(reaches.to(tl.int32)), tl.min(above), tl.max(below)


@triton.jit
def _narrow(
    floor: tl.tensor,
    ceiling: tl.tensor,
    count: tl.tensor,
    above: tl.tensor,
    below: tl.tensor,
    top_k: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:
    """One step of bisecting for the k-th highest score. The bounds land on real scores, so ties cost nothing."""
    return tl.where(count >= top_k, above, floor), tl.where(count > top_k, ceiling, below)


@triton.jit
def _list_tiles(listed: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    """Write the numbers of the wanted tiles to `listed`, and count them."""
    tl.debug_barrier()  # The last list has been read.
    tl.store(listed + tl.cumsum(wanted.to(tl.int32), 0) - 1, tl.arange(0, wanted.shape[0]), wanted)
    tl.debug_barrier()
    return tl.sum(wanted.to(tl.int32))


@triton.jit
def _listed_tokens(
    listed: tl.tensor, first: tl.tensor, live: tl.tensor, TILE: tl.constexpr, AT_ONCE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    index = first + tl.arange(0, AT_ONCE)[:, None]
    return tl.load(listed + index, index < live, other=0) * TILE + tl.arange(0, TILE)[None, :], index < live


@triton.jit
def _survey(
    scaled: tl.tensor, noisy: tl.tensor, listed: tl.tensor, peaks: tl.tensor, peak: tl.tensor, floor: tl.tensor,
    INCLUSIVE: tl.constexpr, TILE: tl.constexpr, AT_ONCE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """The weight of the tokens above `floor`, and the best candidate among them."""
    live = _list_tiles(listed, peaks >= floor)
    weights = tl.zeros((AT_ONCE, TILE), tl.float32)
    best = tl.full((AT_ONCE, TILE), NO_CANDIDATE, tl.int64)
    for first in range(0, live, AT_ONCE):
        token_ids, real = _listed_tokens(listed, first, live, TILE, AT_ONCE)
        scores = tl.load(scaled + token_ids, real, other=-float("inf"))
        offered = pack_candidates(tl.load(noisy + token_ids, real, other=0.0), token_ids)
        counts = scores >= floor if INCLUSIVE else scores > floor
        weights += tl.where(counts, tl.exp(scores - peak), 0.0)
        best = tl.where(counts, tl.maximum(best, offered), best)
    return tl.sum(weights), tl.max(best)


@triton.jit
def _read_seed(table: tl.tuple, row: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    return tl.load(table.seed_low + row).to(tl.uint32), tl.load(table.seed_high + row).to(tl.uint32)


@triton.jit
def _gumbel_noise(token_ids: tl.tensor, seed: tl.tuple, position: tl.tensor, NVIDIA: tl.constexpr) -> tl.tensor:
    low, high = seed
    first_key = mix(mix(mix(position.to(tl.uint32)) + high) ^ low)
    second_key = mix(mix(first_key + low) ^ high)
    bits = mix(mix(token_ids.to(tl.uint32) ^ first_key) + second_key)
    uniform = tl.minimum((bits.to(tl.float32) + 0.5) * 2.0**-32, 1 - 2.0**-24)
    # -log1p(-uniform): by its series where 1 - uniform would lose the digits that decide the winner.
    series = uniform * (1 + uniform * (1 / 2 + uniform * (1 / 3 + uniform * (1 / 4))))
    return -_log(tl.where(uniform < 1 / 32, series, -_log(1 - uniform, NVIDIA)), NVIDIA)


@triton.jit
def _log(x: tl.tensor, NVIDIA: tl.constexpr) -> tl.tensor:
    """One instruction in place of twenty, which moves the noise by less than 1e-5."""
    if NVIDIA:
        return 0.69314718056 * tl.inline_asm_elementwise("lg2.approx.ftz.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1)
    else:
        return tl.log(x)
