"""The logprobs of a prompt's own tokens."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from shardline.contracts.sampling import NO_TOKEN
from shardline.kernels.layouts import Entries
from shardline.kernels.ops import Ops
from shardline.v1.worker_pb2 import Scoring
from shardline.worker.step.row_state import RowState

_SLAB = 128  # Tokens whose logits are held at once: for a whole step they would take gigabytes.


class PromptScorer:
    def __init__(self, ops: Ops, state: RowState, whole_logits: Callable[[Tensor], Tensor]) -> None:
        self._ops, self._state, self._whole_logits = ops, state, whole_logits

    def score(self, hidden: Tensor, runs: Sequence[Scoring]) -> tuple[Tensor, Tensor]:
        """hidden: [tokens, hidden], of the whole step. Returns what `top_logprobs` does, for the runs end to end."""
        targets = [np.frombuffer(run.next_tokens, np.int32) for run in runs]
        counts = [len(each) for each in targets]
        places = [np.arange(run.first, run.first + count) for run, count in zip(runs, counts, strict=True)]
        wanted = np.repeat([run.alternatives for run in runs], counts)
        columns = (np.concatenate(places), np.concatenate(targets), wanted, np.arange(len(wanted)))
        # Uploaded one by one, since kernels are compiled for aligned pointers.
        place, target, alternatives, index = (self._state.upload(column.astype(np.int32)) for column in columns)
        # To the op, each token is a row of its own that has just drawn the next.
        table, slabs = self._state.table._replace(logprobs=alternatives), []
        for slab in (slice(first, first + _SLAB) for first in range(0, len(wanted), _SLAB)):
            logits = self._whole_logits(hidden.index_select(0, place[slab]))
            slabs.append(self._ops.top_logprobs(logits, target[slab], table, Entries(index[slab], index[slab])))
            del logits
        ids, logprobs = zip(*slabs, strict=True)
        return torch.cat(ids), torch.cat(logprobs)

    def rehearse(self, hidden: Tensor) -> None:
        padding = np.full(min(len(hidden), _SLAB), NO_TOKEN, np.int32)
        self.score(hidden, [Scoring(next_tokens=padding.tobytes())])
