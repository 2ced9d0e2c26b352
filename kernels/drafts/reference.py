"""Proposing drafts, and laying them out to be verified.

A row's drafts follow its tokens in `token_ids`. None stands in the last place that the row may fill, since no draw
would follow it. In a step that verifies, the coordinator's entries have one token each, and each owns `width` places:
one for its last token, and one for each draft that it could have.
"""

from itertools import takewhile
from typing import NamedTuple

import torch
from torch import Tensor

from shardline.kernels.layouts import Batch, Entries, RowTable
from shardline.kernels.sampling.reference import drawing_entries, unpack_candidates


class Replies(NamedTuple):
    """Earlier replies, in a ring whose size is a power of two. A row sees only those of its own scope."""

    tokens: Tensor  # [ring]: -1 after each reply, and wherever there is none.
    scopes: Tensor  # [ring], int64
    row_scopes: Tensor  # [rows], int64
    oldest: Tensor  # [1]: where the next reply will go.


def prepare_verification(table: RowTable, entries: Entries, width: int, block_size: int, singly: bool) -> Batch:
    """Lay out each entry's last token and drafts at the start of its places.

    The batch has entries of its own: one for each place if `singly`, or else two for each of `entries`, of which the
    second holds the unused places and is skipped.
    """
    place = torch.arange(width, dtype=torch.int32, device=entries.rows.device)
    rows = entries.rows[:, None]
    counts = (entries.starts.diff()[:, None] * (1 - table.frozen[rows])) * (1 + table.drafts[rows])
    token_ids, positions, slots = _lay_out(table, rows, table.computed[rows] + place, place < counts, 0, block_size)
    shifted = (positions + table.rope_shift[entries.rows].repeat_interleave(width)).clamp(min=0)
    edges = torch.arange(len(rows) * width + 1, dtype=torch.int32, device=rows.device)
    if singly:
        own, context_lens = Entries(entries.rows.repeat_interleave(width), edges), (positions + 1) * (slots[0] >= 0)
    else:
        firsts = edges[:-1:width, None]
        starts = torch.cat([torch.cat([firsts, firsts + counts], 1).flatten(), edges[-1:]])
        own = Entries(entries.rows.repeat_interleave(2), starts)
        context_lens = torch.cat([(table.computed[rows] + counts) * (counts > 0), 0 * counts], 1).flatten()
    return Batch.of(table, token_ids, positions, slots, context_lens, own, 0 if singly else len(rows), width, shifted)


def take_last_drawn(x: Tensor, drawn: Tensor) -> Tensor:
    """x: [entries * width, hidden]; drawn: [entries, width]. Each entry's row at the last place that drew a token."""
    last = ((drawn >= 0).sum(1) - 1).clamp(min=0)
    return x[torch.arange(len(drawn), device=x.device) * drawn.shape[1] + last]


def append_draft(candidates: Tensor, table: RowTable, entries: Entries, place: int, block_size: int) -> Batch:
    """Give each row that has `place` drafts one more: its best candidate. Returns the draft head's next input."""
    scores, token_ids = unpack_candidates(candidates.amax(1))
    live = torch.zeros_like(entries.rows, dtype=torch.bool)
    for entry, row in drawing_entries(table, entries):
        position = int(table.length[row]) + place
        if table.drafts[row] == place and position + 1 < table.max_length[row] and scores[entry].isfinite():
            table.token_ids[row, position], table.drafts[row], live[entry] = token_ids[entry], place + 1, True
    inputs = _lay_out(table, entries.rows, table.computed[entries.rows] + place, live, 1, block_size)
    shifted = (inputs[1] + table.rope_shift[entries.rows]).clamp(min=0)
    return Batch.of(table, *inputs, (inputs[1] + 1) * live, entries, 0, 1, shifted)


def mask_drafts(table: RowTable, entries: Entries, width: int, mask_token: int) -> Tensor:
    """Give each row as many drafts as it has room for, all `mask_token`.

    Returns [entries * width]: at the places of a row's last token and its drafts, the position after them. Else 0.
    """
    ends = entries.rows.new_zeros(len(entries.rows), width)
    for entry, row in drawing_entries(table, entries):
        length = int(table.length[row])
        count = min(width - 1, int(table.max_length[row]) - 1 - length)
        table.token_ids[row, length : length + count], table.drafts[row] = mask_token, count
        ends[entry, : 1 + count] = length + count
    return ends.flatten()


def unmask_drafts(candidates: Tensor, table: RowTable, entries: Entries) -> None:
    """Replace each draft by the best candidate at its place. A row's drafts end before one that is not finite."""
    scores, token_ids = (each.view(len(entries.rows), -1)[:, 1:] for each in unpack_candidates(candidates.amax(1)))
    for entry, row in drawing_entries(table, entries):
        length, count = int(table.length[row]), int(scores[entry, : table.drafts[row]].isfinite().cumprod(0).sum())
        table.token_ids[row, length : length + count], table.drafts[row] = token_ids[entry, :count], count


def look_up_drafts(table: RowTable, entries: Entries, lengths: range, most: int) -> None:
    """Draft what followed the row's last tokens before: the longest match in `lengths`, and of those the latest."""
    for _, row in drawing_entries(table, entries):
        length = int(table.length[row])
        tokens = table.token_ids[row, :length]
        for size in reversed(range(lengths.start, min(lengths.stop, length))):
            matches = (tokens[:-1].unfold(0, size, 1) == tokens[-size:]).all(1).nonzero()
            if len(matches):
                source, count = int(matches[-1]) + size, min(most, int(table.max_length[row]) - 1 - length)
                for place in range(count):  # One by one, since a short cycle goes on into its own drafts.
                    table.token_ids[row, length + place] = table.token_ids[row, source + place]
                table.drafts[row] = count
                break


def look_up_suffixes(table: RowTable, entries: Entries, replies: Replies, depth: int, factor: float, most: int) -> None:
    """As `look_up_drafts`, with the replies as if they preceded the row. A match of n gives n * factor drafts."""
    ring = replies.tokens.roll(-int(replies.oldest))
    for _, row in drawing_entries(table, entries):
        length, in_scope = (
            int(table.length[row]),
            (replies.scopes == replies.row_scopes[row]).roll(-int(replies.oldest)),
        )
        text = torch.cat([ring.new_full((1,), -1), ring[in_scope], table.token_ids[row, :length]])
        sources, size = (text >= 0).nonzero()[:, 0], 0
        while size < min(depth, length) and len(longer := sources[text[sources - size - 1] == text[-size - 1]]):
            sources, size = longer, size + 1
        count = min(most, int(size * factor), int(table.max_length[row]) - 1 - length)
        following = text[int(sources[-1]) :][:most].tolist() * most  # A short cycle goes on into its own drafts.
        drafts = ring.new_tensor([*takewhile(lambda token: token >= 0, following[:count])])
        table.token_ids[row, length : length + len(drafts)], table.drafts[row] = drafts, len(drafts)


def _lay_out(
    table: RowTable, rows: Tensor, positions: Tensor, live: Tensor, ids_ahead: int, block_size: int
) -> tuple[Tensor, Tensor, Tensor]:
    positions = positions * live
    slots = table.tables[:, rows, positions // block_size] * block_size + positions % block_size
    token_ids = table.token_ids[rows, positions + ids_ahead] * live
    return token_ids.flatten(), positions.flatten(), torch.where(live, slots, -1).flatten(1)
