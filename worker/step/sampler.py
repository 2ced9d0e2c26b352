"""From hidden states to sampled tokens and logprobs, with the vocabulary split over the ranks."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from shardline.kernels.layouts import Entries, RowTable
from shardline.v1.worker_pb2 import Scoring
from shardline.worker.layers.context import BuildContext
from shardline.worker.layers.embedding import Head
from shardline.worker.step.row_state import RowState

SCORED_AT_ONCE = 128  # Prompt tokens whose logits are held together: a whole step's would take gigabytes.


class SampleShape(NamedTuple):
    entries: int
    whole_vocabulary: bool  # Filters and logprobs need all logits; otherwise ranks exchange one candidate a row.
    width: int = 1


class Sampler:
    def __init__(self, build: BuildContext, head: Head, state: RowState) -> None:
        self._ops, self._group, self._head, self._state = build.ops, build.group, head, state
        self._first_id = build.shard.vocab.start
        self._vocab_widths = [len(shard.vocab) for shard in build.spec.shards(build.group.size)]

    def sample(self, hidden: Tensor, shape: SampleShape, forced_chance: float | None = None) -> tuple[Tensor, ...]:
        """Append the drawn tokens to their rows. Returns them and, with the whole vocabulary, `top_logprobs`."""
        ops, table, entries = self._ops, self._state.table, self._state.entries(shape.entries)
        candidates, logits = self.draw(self._head.logits(hidden), table, entries, shape.whole_vocabulary)
        drawn = ops.commit_tokens(candidates, table, entries, forced_chance)
        return (drawn, *ops.top_logprobs(logits, drawn, table, entries)) if shape.whole_vocabulary else (drawn,)

    def draw(
        self, logits: Tensor, table: RowTable, entries: Entries, whole_vocabulary: bool, place: int = 0
    ) -> tuple[Tensor, Tensor]:
        """From this rank's logits to all ranks' candidates, and the logits that they came from."""
        ops, group = self._ops, self._group
        if whole_vocabulary:
            logits = group.gather_columns(logits, self._vocab_widths)
            return ops.draw_candidates(logits, 0, table, entries, True, place), logits
        candidates = ops.draw_candidates(logits, self._first_id, table, entries, False, place)
        if group.size > 1:
            candidates = group.gather_columns(candidates.amax(1, keepdim=True), [1] * group.size)
        return candidates, logits

    def prompt_logprobs(self, hidden: Tensor, runs: Sequence[Scoring]) -> tuple[Tensor, Tensor]:
        """hidden: [tokens, hidden], of the whole step. Returns what `top_logprobs` does, for the runs end to end."""
        targets = [np.frombuffer(run.next_tokens, np.int32) for run in runs]
        counts = [len(each) for each in targets]
        places = [np.arange(run.first, run.first + count) for run, count in zip(runs, counts, strict=True)]
        top_counts = np.repeat([run.alternatives for run in runs], counts)
        columns = (np.concatenate(places), np.concatenate(targets), top_counts, np.arange(len(top_counts)))
        # Uploaded one by one, since kernels are compiled for aligned pointers.
        place, target, alternatives, index = (self._state.upload(column.astype(np.int32)) for column in columns)
        # To the op, each token is a row of its own that has just drawn the next.
        table, parts = self._state.table._replace(logprobs=alternatives), []
        for part in (slice(first, first + SCORED_AT_ONCE) for first in range(0, len(index), SCORED_AT_ONCE)):
            logits = self._head.logits(hidden.index_select(0, place[part]))
            logits = self._group.gather_columns(logits, self._vocab_widths)
            parts.append(self._ops.top_logprobs(logits, target[part], table, Entries(index[part], index[part])))
            del logits
        ids, logprobs = zip(*parts, strict=True)
        return torch.cat(ids), torch.cat(logprobs)
