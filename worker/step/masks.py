"""Grammars in the step loop: the host fills a pass's token masks while the GPU runs its forward graph.

A mask depends on the token drawn in the pass before, so a step with a constrained row is the one place where the
loop waits for the GPU. It waits with the next forward pass already queued.
"""

import numpy as np
import torch
from torch import Tensor

from shardline.kernels.layouts import RowTable
from shardline.v1.worker_pb2 import Step
from shardline.worker.step.matchers import MaskQuery, Matchers
from shardline.worker.step.row_state import Ints


class Masks:
    """For each pass of a step with a constrained row: `read_rows`, launch the forward pass, `fill`, then sample."""

    def __init__(self, table: RowTable, width: int, matchers: Matchers) -> None:
        """`width` is the most tokens that a row can draw in one pass."""
        self._matchers, self._table, self._width = matchers, table, width
        rows, device = len(table.length), table.length.device
        self._is_constrained = np.zeros(rows, dtype=bool)
        self._followed = [0] * rows  # How much of each row its matcher has seen, prompt included.
        self._window = torch.arange(-width, width - 1, device=device)  # A row's latest tokens, then its drafts.
        self._on_gpu = device.type == "cuda"
        self._rows = torch.empty(rows, 3 + len(self._window), dtype=torch.int32, pin_memory=self._on_gpu)
        self._masks: Tensor | None = None
        if self._on_gpu:
            self._rows_are_read, self._uploads = torch.Event(), torch.cuda.Stream()  # type: ignore[no-untyped-call]
            self.read_rows()  # torch loads its kernels at their first use.

    def apply(self, step: Step, rows: Ints) -> bool:
        """Start the matchers of new rows. Returns whether the step has a constrained row."""
        if not self._matchers:
            return False
        for new in step.new_rows:
            self._is_constrained[new.row] = new.HasField("matcher")
            if new.HasField("matcher"):
                tokens = np.frombuffer(new.tokens, np.int32)
                self._matchers.start(new.row, new.matcher, tokens[new.prompt_length :].tolist())
                self._followed[new.row] = len(tokens)
        return bool(self._is_constrained[rows].any())

    def read_rows(self) -> None:
        """Queue a copy to the host of each row's latest tokens and drafts, as the coming pass will find them."""
        table = self._table
        positions = (table.length[:, None] + self._window).clamp_(0, table.token_ids.shape[1] - 1)
        columns = [table.length[:, None], table.frozen[:, None], table.drafts[:, None]]
        self._rows.copy_(torch.cat([*columns, table.token_ids.gather(1, positions)], 1), non_blocking=True)
        if self._on_gpu:
            self._rows_are_read.record()

    def fill(self, rows: Ints, places: int) -> dict[int, str]:
        """Fill `places` masks for each constrained entry. Returns why rows have failed."""
        entries = np.flatnonzero(self._is_constrained[rows])
        constrained = rows[entries]
        if self._masks is None:
            shape = (len(self._table.masks), self._matchers.words)
            self._masks = torch.zeros(shape, dtype=torch.int32, pin_memory=self._on_gpu)
        if self._on_gpu:
            self._rows_are_read.synchronize()  # The last sampler has then finished with both copies of the masks.
        queries: list[MaskQuery] = []
        followed, end = self._followed, self._width
        states = self._rows.numpy()[constrained].tolist()
        for entry, row, (length, frozen, drafts, *window) in zip(
            entries.tolist(), constrained.tolist(), states, strict=True
        ):
            if not frozen:
                drawn, followed[row] = window[end - length + followed[row] : end], length
                queries.append((row, entry * places, drawn, window[end : end + drafts] if places > 1 else []))
        failures = self._matchers.fill(queries, self._masks.numpy())
        used = slice(int(entries[0]) * places, (int(entries[-1]) + 1) * places)
        self._upload(self._masks[used, : self._table.masks.shape[1]], self._table.masks[used])
        return failures

    def _upload(self, source: Tensor, target: Tensor) -> None:
        if not self._on_gpu:
            target.copy_(source)
            return
        with torch.cuda.stream(self._uploads):  # Beside the forward pass: 256 masks can be 5 MB.
            target.copy_(source, non_blocking=True)
        torch.cuda.current_stream().wait_stream(self._uploads)
