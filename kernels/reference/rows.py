"""The two ends of a step: from the row table to model inputs, and from drawn tokens back to the table."""

import torch
from torch import Tensor

from shardline.kernels.layouts import Batch, Entries, RowTable
from shardline.kernels.reference.sampling import drawing_entries, unpack_candidates
from shardline.sampling import NO_TOKEN, NOT_FINITE


def prepare_batch(table: RowTable, entries: Entries, tokens: int, block_size: int, max_chunks: int) -> Batch:
    """Lay out each entry's next tokens, padded to `tokens`."""
    token_ids, positions = entries.rows.new_zeros(2, tokens)
    slots = entries.rows.new_full((tokens,), -1)
    counts = entries.starts.diff() * (1 - table.frozen[entries.rows])
    computed = table.computed[entries.rows]
    owner = torch.repeat_interleave(counts)
    offset = torch.arange(len(owner), device=owner.device, dtype=torch.int32)
    offset -= (counts.cumsum(0, dtype=torch.int32) - counts)[owner]
    row, position, token = entries.rows[owner], computed[owner] + offset, entries.starts[owner] + offset
    token_ids[token] = table.token_ids[row, position]
    positions[token] = position
    slots[token] = table.blocks[row, position // block_size] * block_size + position % block_size
    context_lens = (computed + counts) * (counts > 0)
    return Batch(token_ids, positions, slots, context_lens, entries, table.blocks, max_chunks)


def commit_tokens(candidates: Tensor, table: RowTable, entries: Entries) -> Tensor:
    """Advance the rows past this step, append each one's best candidate, and freeze those that end.

    candidates: [entries, any], from draw_candidates. Returns [entries]: token ids, NO_TOKEN or NOT_FINITE.
    """
    drawn = torch.full_like(entries.rows, NO_TOKEN)
    drawing = drawing_entries(table, entries)
    table.computed.index_add_(0, entries.rows, entries.starts.diff() * (1 - table.frozen[entries.rows]))
    scores, token_ids = unpack_candidates(candidates.amax(1))
    for entry, row in drawing:
        if not scores[entry].isfinite():
            drawn[entry], table.frozen[row] = NOT_FINITE, 1
            continue
        token, length = int(token_ids[entry]), int(table.length[row])
        drawn[entry] = table.token_ids[row, length] = token
        table.length[row] = length + 1
        if table.adjusted[row]:
            table.seen[row, token] += 2
        stops = table.stop_ids[row, : int(table.stop_count[row])]
        table.frozen[row] = int(length + 1 >= int(table.max_length[row]) or token in stops)
    return drawn
