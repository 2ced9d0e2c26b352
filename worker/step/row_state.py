"""The row table on the device, and how a step's changes reach it."""

import math

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from shardline.config.cache_groups import CacheGroups
from shardline.contracts.sampling import BANNED, MAX_BAD_WORD_TOKENS, MAX_BAD_WORDS, MAX_STOP_TOKENS
from shardline.kernels.layouts import Entries, Prompts, RowTable
from shardline.v1.worker_pb2 import NewRow, Step

_INTEGERS = RowTable._fields[: RowTable._fields.index("temperature")]
_FLOATS = RowTable._fields[len(_INTEGERS) : RowTable._fields.index("stop_ids")]  # Named as in NewRow.

_PLAIN = CacheGroups()

Ints = NDArray[np.int32]


class RowState:
    """All but the largest tables are views of one arena, so that a step is one upload and one scatter."""

    def __init__(
        self, rows: int, context: int, block_size: int, vocab: int, device: torch.device, most_entries: int = 0,
        groups: CacheGroups = _PLAIN,
    ) -> None:  # fmt: skip
        tables, columns = len(groups.windows), -(-context // block_size)
        if tables > 1:
            columns = -(-columns // 16) * 16  # So that all tables are aligned alike.
        shapes: dict[str, tuple[int, ...]] = dict.fromkeys((*_INTEGERS, *_FLOATS, "rows"), (rows,))
        shapes |= {
            "starts": (rows + 1,),
            "stop_ids": (rows, MAX_STOP_TOKENS),
            "token_ids": (rows, context),
            "tables": (tables, max(rows, most_entries), columns),
            "state_blocks": (rows, groups.state_blocks),
            "snapshot_blocks": (rows, groups.state_blocks),
        }
        self.block_size, self._offsets, size = block_size, {}, 0
        for name, shape in shapes.items():
            self._offsets[name] = size
            size += -(-math.prod(shape) // 4) * 4  # Kernels are compiled for pointers aligned to 16 bytes.
        self._arena = torch.zeros(size, dtype=torch.int32, device=device)
        views = {
            name: self._arena[self._offsets[name] :][: math.prod(shape)].view(shape) for name, shape in shapes.items()
        }
        views |= {name: views[name].view(torch.float32) for name in _FLOATS}
        self._entries = Entries(views.pop("rows"), views.pop("starts"))
        self.table = RowTable(
            **views,
            blocks=views["tables"][0],
            seen=torch.empty(rows, vocab, dtype=torch.int32, device=device),
            bias=torch.empty(rows, vocab, dtype=torch.float32, device=device),
            bad_words=torch.empty(rows, MAX_BAD_WORDS, MAX_BAD_WORD_TOKENS, dtype=torch.int32, device=device),
            masks=torch.empty(max(rows, most_entries), -(-vocab // 32), dtype=torch.int32, device=device),
        )
        self._scalar_offsets = np.array([self._offsets[name] for name in (*_INTEGERS, *_FLOATS)])
        self._listed = (b"", b"")
        if device.type == "cuda":
            self._warm_uploads()
        # The host's copy of what decides which sampler a step needs.
        self.wants_logprobs = np.zeros(rows, dtype=bool)
        self.wants_whole_vocabulary = np.zeros(rows, dtype=bool)
        self._computed = np.zeros(rows, np.int64)  # After the current step: an upper bound, exact inside a prompt.

    def entries(self, count: int) -> Entries:
        """The current step's entries, padded to `count`."""
        return Entries(self._entries.rows[:count], self._entries.starts[: count + 1])

    def prompts(self, rows: Ints, counts: Ints) -> Prompts:
        """Where the current step's prompt chunks start. It must have one."""
        first = int((counts > 1).argmax())
        return Prompts(first, first, int(self._computed[rows[first:]].sum()))

    def apply(self, step: Step, rows: Ints, counts: Ints, width: int = 1) -> None:
        snapshots_at = {snapshot.row: snapshot.tokens for snapshot in step.snapshots}
        changes = [change for new in step.new_rows for change in self._add_row(new, snapshots_at.pop(new.row, 0))]
        changes += [self._run("snapshot_at", row, np.array([at], np.int32)) for row, at in snapshots_at.items()]
        changes += [self._state_run("snapshot_blocks", snapshot.row, snapshot.blocks) for snapshot in step.snapshots]
        self._computed[rows] += counts if step.token_counts else step.repeat * width
        if step.new_blocks:
            row, index, block = np.frombuffer(step.new_blocks, np.int32).reshape(-1, 3).T
            tables = self.table.tables
            column, table = np.divmod(index.astype(np.int64), len(tables))
            changes.append(
                (self._offsets["tables"] + (table * tables.shape[1] + row) * tables.shape[2] + column, block)
            )
        if self._listed != (step.rows, step.token_counts):
            self._listed = (step.rows, step.token_counts)
            padded = np.zeros((2, len(self._entries.rows)), np.int32)
            padded[:, : len(rows)] = rows, counts
            changes += [
                self._run("rows", 0, padded[0]),
                self._run("starts", 1, padded[1].cumsum(dtype=np.int32)),
            ]
        if changes:
            where = np.concatenate([where for where, _ in changes], dtype=np.int64)
            packed = self.upload(np.concatenate([where.view(np.int32), *(values for _, values in changes)]))
            self._arena.index_copy_(0, packed[: 2 * len(where)].view(torch.int64), packed[2 * len(where) :])

    def _add_row(self, new: NewRow, snapshot_at: int) -> list[tuple[NDArray[np.int64], Ints]]:
        tokens = np.frombuffer(new.tokens, np.int32)
        penalised = new.repetition_penalty != 1 or new.presence_penalty or new.frequency_penalty
        adjusted = bool(penalised or new.logit_bias or new.allowed_token_ids or new.bad_words)
        bad_word_count = self._fill_adjustments(new, tokens) if adjusted else 0
        filtered = new.temperature > 0 and (new.top_k > 0 or new.top_p < 1 or new.min_p > 0)
        self._computed[new.row] = new.computed
        self.wants_logprobs[new.row] = new.HasField("logprobs")
        self.wants_whole_vocabulary[new.row] = filtered or new.HasField("logprobs")
        integers = {
            "length": len(tokens),
            "computed": new.computed,
            "frozen": 0,
            "drafts": 0,
            "min_length": new.min_length,
            "max_length": new.max_length,
            "seed_low": new.seed & 0xFFFFFFFF,
            "seed_high": new.seed >> 32,
            "top_k": new.top_k,
            "logprobs": new.logprobs if new.HasField("logprobs") else -1,
            "adjusted": adjusted,
            "constrained": new.HasField("matcher"),
            "stop_count": len(new.stop_token_ids),
            "prompt_length": new.prompt_length,
            "rope_shift": new.rope_shift,
            "bad_word_count": bad_word_count,
            "snapshot_at": snapshot_at,
        }
        scalars = [
            np.array([integers[name] for name in _INTEGERS], np.int64).astype(np.int32),
            np.array([getattr(new, name) for name in _FLOATS], np.float32).view(np.int32),
        ]
        return [
            (self._scalar_offsets + new.row, np.concatenate(scalars)),
            self._run("stop_ids", new.row * MAX_STOP_TOKENS, np.array(new.stop_token_ids, np.int32)),
            self._run("token_ids", new.row * self.table.token_ids.shape[1], tokens),
            self._state_run("state_blocks", new.row, new.state_blocks),
        ]

    def _fill_adjustments(self, new: NewRow, tokens: Ints) -> int:
        """Returns the row's `bad_word_count`."""
        vocab = self.table.seen.shape[1]
        seen = 2 * np.bincount(tokens[new.prompt_length :], minlength=vocab).astype(np.int32)
        seen[tokens[: new.prompt_length]] |= 1
        bias = np.zeros(vocab, np.float32)
        for token, value in new.logit_bias.items():
            bias[token] = value
        if new.allowed_token_ids:
            bias[np.bincount(np.frombuffer(new.allowed_token_ids, np.int32), minlength=vocab) == 0] = BANNED
        words = [np.frombuffer(word, np.int32) for word in new.bad_words]
        bias[[word[0] for word in words if len(word) == 1]] = BANNED
        if words := [word for word in words if len(word) > 1]:
            padded = np.full((len(words), MAX_BAD_WORD_TOKENS), -1, np.int32)
            for slot, word in zip(padded, words, strict=True):
                slot[: len(word)] = word[::-1]
            self.table.bad_words[new.row, : len(words)] = self.upload(padded)
        self.table.seen[new.row] = self.upload(seen)
        self.table.bias[new.row] = self.upload(bias)
        return len(words)

    def _warm_uploads(self) -> None:
        """Pinning a new size of buffer and loading the scatter take milliseconds, which no request should pay."""
        for size in (2**power for power in range(18) for _ in range(2)):
            zeros = self.upload(np.zeros(size, np.int32))
            self._arena.index_copy_(0, zeros.long(), zeros)

    def _run(self, name: str, first: int, values: Ints) -> tuple[NDArray[np.int64], Ints]:
        return np.arange(len(values)) + (self._offsets[name] + first), values

    def _state_run(self, name: str, row: int, blocks: bytes) -> tuple[NDArray[np.int64], Ints]:
        return self._run(name, row * self.table.state_blocks.shape[1], np.frombuffer(blocks, np.int32))

    def upload(self, array: ArrayLike) -> Tensor:
        """Copy to the device through pinned memory, so that the host does not wait for the steps already queued."""
        host = torch.from_numpy(array)
        return host.pin_memory().to(self._arena.device, non_blocking=True) if self._arena.is_cuda else host
