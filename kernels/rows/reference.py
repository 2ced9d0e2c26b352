"""The two ends of a step: from the row table to model inputs, and from drawn tokens back to the table."""

import torch
from torch import Tensor

from shardline.contracts.sampling import NO_TOKEN, NOT_FINITE, REJECTED
from shardline.kernels.layouts import Batch, Entries, RowTable
from shardline.kernels.sampling.reference import drawing_entries, mix, unpack_candidates


def prepare_batch(table: RowTable, entries: Entries, tokens: int, block_size: int, max_chunks: int) -> Batch:
    """Lay out each entry's next tokens, padded to `tokens`."""
    token_ids, positions, rope_positions = entries.rows.new_zeros(3, tokens)
    slots = entries.rows.new_full((len(table.tables), tokens), -1)
    counts = entries.starts.diff() * (1 - table.frozen[entries.rows])
    computed = table.computed[entries.rows]
    owner = torch.repeat_interleave(counts)
    offset = torch.arange(len(owner), device=owner.device, dtype=torch.int32)
    offset -= (counts.cumsum(0, dtype=torch.int32) - counts)[owner]
    row, position, token = entries.rows[owner], computed[owner] + offset, entries.starts[owner] + offset
    token_ids[token] = table.token_ids[row, position]
    positions[token], rope_positions[token] = position, (position + table.rope_shift[row]).clamp(min=0)
    slots[:, token] = table.tables[:, row, position // block_size] * block_size + position % block_size
    context_lens = (computed + counts) * (counts > 0)
    return Batch.of(table, token_ids, positions, slots, context_lens, entries, max_chunks, 1, rope_positions)


def copy_blocks(memory: Tensor, pairs: Tensor) -> None:
    """memory: [blocks, words]; pairs: [copies, 2], from and to. No block is both."""
    memory[pairs[:, 1]] = memory[pairs[:, 0]]


def commit_tokens(candidates: Tensor, table: RowTable, entries: Entries, forced_chance: float | None = None) -> Tensor:
    """Advance the rows past this step, append each one's best candidate, and freeze those that end.

    candidates: [entries * width, any], from draw_candidates. A row goes on to its next place while the token that it
    appends is its draft. Returns [entries * width]: token ids, NO_TOKEN, NOT_FINITE or REJECTED.
    With a `forced_chance`, which is for benchmarks, luck decides whether a draft is kept, and not the draw.
    """
    width = len(candidates) // len(entries.rows)
    drawn = entries.rows.new_full((len(candidates),), NO_TOKEN)
    drawing = drawing_entries(table, entries)
    table.computed.index_add_(0, entries.rows, entries.starts.diff() * (1 - table.frozen[entries.rows]))
    scores, token_ids = unpack_candidates(candidates.amax(1))
    for entry, row in drawing:
        first = entry * width
        last = first + min(int(table.drafts[row]), width - 1)
        drawn[first : last + 1], table.drafts[row] = REJECTED, 0
        for draw in range(first, last + 1):
            if not scores[draw].isfinite():
                drawn[draw], table.frozen[row] = NOT_FINITE, 1
                break
            token, length = int(token_ids[draw]), int(table.length[row])
            draft = int(table.token_ids[row, length])
            keeps = draw < last and (token == draft if forced_chance is None else _luck(table, row) < forced_chance)
            drawn[draw] = token = draft if keeps else token
            _append(table, row, token)
            if not keeps or table.frozen[row]:
                break
            table.computed[row] += 1
    return drawn


def _append(table: RowTable, row: int, token: int) -> None:
    length = int(table.length[row])
    table.token_ids[row, length], table.length[row] = token, length + 1
    if table.adjusted[row]:
        table.seen[row, token] += 2
    stops = table.stop_ids[row, : int(table.stop_count[row])]
    table.frozen[row] = int(length + 1 >= int(table.max_length[row]) or token in stops)


def _luck(table: RowTable, row: int) -> float:
    return (mix(mix(int(table.length[row])) ^ int(table.seed_low[row])) >> 8) * 2.0**-24
