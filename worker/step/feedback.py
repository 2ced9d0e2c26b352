"""What sampling has done to a step's rows, as one tensor that the last pipeline stage sends to the others."""

import torch
from torch import Tensor

from shardline.kernels.layouts import RowTable

_PROGRESS = 4  # The first fields of RowTable: length, computed, frozen and drafts.


class Feedback:
    """A message has a column for each entry: its row, the row's progress, then its latest tokens and its drafts."""

    def __init__(self, table: RowTable, width: int) -> None:
        """`width` is the most tokens that a row can draw in one pass."""
        stride = int(table.computed.storage_offset() - table.length.storage_offset())
        self._progress = table.length.as_strided((_PROGRESS, len(table.length)), (stride, 1))
        assert self._progress[-1].data_ptr() == table.drafts.data_ptr()
        self._token_ids = table.token_ids
        self._window = torch.arange(-width, width - 1, device=table.length.device)[:, None]

    def empty(self, entries: int) -> Tensor:
        return self._token_ids.new_empty(1 + _PROGRESS + len(self._window), entries)

    def read(self, rows: Tensor) -> Tensor:
        progress = self._progress.index_select(1, rows)
        return torch.cat([rows[None], progress, self._token_ids[rows, self._positions(progress)]])

    def write(self, message: Tensor, applies: Tensor | None = None) -> None:
        """applies: [entries], bool. By default the message applies to all of its rows."""
        rows, progress, tokens = message[0].long(), message[1 : 1 + _PROGRESS], message[1 + _PROGRESS :]
        positions = self._positions(progress)
        if applies is not None:
            progress = torch.where(applies, progress, self._progress.index_select(1, rows))
            tokens = torch.where(applies, tokens, self._token_ids[rows, positions])
        self._progress.index_copy_(1, rows, progress)
        self._token_ids[rows, positions] = tokens

    def _positions(self, progress: Tensor) -> Tensor:
        return (progress[0] + self._window).clamp_(0, self._token_ids.shape[1] - 1)
