"""Suffix lookup: the drafts are what followed a row's last tokens before, in that row or in an earlier reply."""

from collections import deque

import numpy as np
import torch
from torch import Tensor

from shardline.config.speculation import REPLY_TOKENS, Speculation
from shardline.kernels.drafts.reference import Replies
from shardline.v1.worker_pb2 import Reply, Step
from shardline.worker.layers.context import BuildContext
from shardline.worker.speculation import Drafter, PrepareBatch
from shardline.worker.step.row_state import RowState
from shardline.worker.step.sampler import Sampler, SampleShape


class SuffixDrafter(Drafter):
    def __init__(self, build: BuildContext, config: Speculation, state: RowState, sampler: Sampler) -> None:
        self._ops, self._config, self._state, self._sampler = build.ops, config, state, sampler
        self._size, new = REPLY_TOKENS if config.most_replies else 1, state.table.length.new_zeros
        scopes, row_scopes = (new(size, dtype=torch.int64) for size in (self._size, len(state.table.length)))
        self._replies = Replies(new(self._size) - 1, scopes, row_scopes, new(1))
        # Counted in all tokens ever stored: where each reply that is kept starts, and where the next will.
        self._starts, self._end = deque[int](), 0

    def apply(self, step: Step) -> None:
        if step.new_rows:
            pairs = self._state.upload(np.array([(new.row, new.scope) for new in step.new_rows], np.int64))
            self._replies.row_scopes.index_copy_(0, pairs[:, 0], pairs[:, 1])
        for reply in step.replies:
            self._store(reply)

    def propose(self, hidden: Tensor, shape: SampleShape, prepare_batch: PrepareBatch) -> tuple[Tensor, ...]:
        outputs, entries, config = self._sampler.sample(hidden, shape), self._state.entries(shape.entries), self._config
        limits = (config.lookup[-1], config.spec_factor, config.drafts)
        self._ops.look_up_suffixes(self._state.table, entries, self._replies, *limits)
        return outputs

    def _store(self, reply: Reply) -> None:
        tokens, replies = np.append(np.frombuffer(reply.tokens, np.int32), np.int32(-1))[-self._size :], self._replies
        first, self._end = self._end, self._end + len(tokens)
        self._starts.append(first)
        runs = self._runs(first, self._end)
        parts = self._state.upload(tokens).split_with_sizes([run.stop - run.start for run in runs])
        for run, part in zip(runs, parts, strict=True):
            replies.tokens[run], replies.scopes[run] = part, reply.scope
        replies.oldest.fill_(self._end % self._size)
        while len(self._starts) > self._config.most_replies:
            for run in self._runs(max(self._starts.popleft(), self._end - self._size), self._starts[0]):
                replies.tokens[run] = -1

    def _runs(self, start: int, stop: int) -> list[slice]:
        """Where those tokens lie in the ring."""
        first = start % self._size
        end = first + stop - start
        return [run for run in (slice(first, min(end, self._size)), slice(0, end - self._size)) if run.stop > run.start]
