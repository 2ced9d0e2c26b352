"""Running steps as one pipeline stage: the residual stream goes down the stages, and the draws come round again.

Every stage has a row table, but only the last samples. The others apply a step's feedback when a later step awaits it,
and run other rows' steps meanwhile. Each passes the feedback on ahead of that later step's stream.
"""

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from queue import Empty
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from shardline.contracts.sampling import NO_TOKEN
from shardline.kernels.layouts import Entries
from shardline.v1.worker_pb2 import Scoring, Step, Transfer
from shardline.worker.collectives.ring import Ring
from shardline.worker.layers.boundary import Boundary
from shardline.worker.layers.context import BuildContext
from shardline.worker.layers.decoder import Decoder
from shardline.worker.step.feedback import Feedback
from shardline.worker.step.graphs import Graphed
from shardline.worker.step.results import PendingResult
from shardline.worker.step.row_state import Ints
from shardline.worker.step.runner import Runner
from shardline.worker.step.sampler import Sampler, SampleShape

_IDLE_SECONDS = 1.0
_Message = TypeVar("_Message")


@dataclass
class _Unsettled:
    """A step whose feedback is still to be applied."""

    number: int
    rows: Ints
    applies: NDArray[np.bool_]  # Not to an entry that ended inside its prompt, or whose row has been replaced since.
    speculates: bool
    message: Tensor | None = None


class PipelineStage:
    """Make it before the warm-up, which like graph capture runs the stage alone, on the boundaries' buffers."""

    def __init__(self, runner: Runner, model: Decoder, build: BuildContext, ring: Ring) -> None:
        stage, table = build.shard.stage, runner.state.table
        self._runner, self._ring, self._stage = runner, ring, stage
        self._feeds_last = ring.stage == ring.stages - 2
        self._feedback, self._unsettled = Feedback(table, runner.width), deque[_Unsettled]()
        self._unread = np.zeros(len(table.length), np.int64)  # Each row's given tokens that no step has computed yet.
        self._steps = 0  # Unlike their ids, this count outlives a coordinator.
        self._earlier_steps = 0  # Those of earlier coordinators.
        self._inbox: list[Tensor] = []
        self._outbox: list[tuple[Tensor, Tensor]] = []  # Each with a copy to send from, while the next step fills it.
        self._records: Tensor | None = None
        tokens = runner.max_step_tokens + 3  # Large steps are padded to a multiple of 4.
        if not stage.is_first:
            model.inlet = Boundary(build, model.taps, stage.start, tokens)
            self._inbox = model.inlet.buffers
        if stage.stop is not None:
            model.taps.allocate(tokens)
            model.outlet = Boundary(build, model.taps, stage.stop, tokens)
            self._outbox = [(each, torch.empty_like(each)) for each in model.outlet.buffers]
            runner.sampler = _NoSampler(build, model.head, runner.state)
            runner.sample = _NoGraphs(self._warm_up_feedback)
            if (records := runner.pool.records).numel():  # Kept by row, since other passes run before the replay.
                self._records = records.new_zeros(len(records), len(table.length), runner.width, records.shape[2])
        else:
            self._feedback.read(runner.state.entries(1).rows)  # torch loads its kernels at their first use.

    def run(self, step: Step) -> PendingResult:
        assert step.repeat == 1
        runner, ring = self._runner, self._ring
        self._steps += 1
        self._earlier_steps = self._steps - step.id
        self._settle_through(awaited := self._earlier_steps + step.awaited_step_id)
        rows = np.frombuffer(step.rows, np.int32)
        counts = np.frombuffer(step.token_counts, np.int32) if step.token_counts else np.ones_like(rows)
        draws, tokens = self._note_rows(step, rows, counts), int(counts.sum()) * (runner.width if step.speculate else 1)
        for buffer in self._inbox:
            ring.receive(buffer[:tokens])
        result, entries = runner.run(step), runner.state.entries(len(rows))
        if self._stage.is_last:
            ring.finish_sends(awaited)
            if draws.any():
                ring.send(self._feedback.read(entries.rows), self._steps)
            return result
        ring.finish_sends(self._steps - 1)
        for buffer, copy in self._outbox:
            ring.send(copy[:tokens].copy_(buffer[:tokens]), self._steps)
        if not draws.all():  # A prompt's next chunk need not wait for the last stage.
            runner.state.table.computed.index_add_(0, entries.rows, entries.starts.diff())
        if draws.any():
            self._unsettled.append(_Unsettled(self._steps, rows, draws, step.speculate))
        if step.speculate and self._records is not None:
            self._records[:, entries.rows] = torch.unflatten(runner.pool.records[:, :tokens], 1, (-1, runner.width))
        return result

    def replay(self, transfer: Transfer) -> bool:
        """Launch the writes of recurrent states that the transfer's steps still owe. Returns whether any can."""
        if replays := bool(self._runner.pool.layout.groups.state_blocks) and self._runner.width > 1:
            self._settle_through(self._earlier_steps + transfer.after_step)
        return replays

    def draining(self, receive: Callable[[float | None], _Message]) -> Callable[[float | None], _Message]:
        """Wraps the wait for the coordinator, so that the last stage's sends end even if no step awaits them."""

        def receive_or_drain(timeout: float | None) -> _Message:
            for unsettled in self._unsettled if self._stage.is_first and timeout is None else ():
                if unsettled.message is None:
                    with suppress(Empty):
                        return receive(_IDLE_SECONDS)
                    self._receive_feedback(unsettled)
            return receive(timeout)

        return receive_or_drain

    def _note_rows(self, step: Step, rows: Ints, counts: Ints) -> NDArray[np.bool_]:
        """Returns which entries reach the end of their rows' tokens."""
        for new in step.new_rows:
            self._unread[new.row] = len(new.tokens) // 4 - new.computed
            for unsettled in self._unsettled:
                unsettled.applies &= unsettled.rows != new.row
        self._unread[rows] -= counts
        return self._unread[rows] <= 0

    def _receive_feedback(self, unsettled: _Unsettled) -> Tensor:
        if unsettled.message is None:
            unsettled.message = self._ring.receive(self._feedback.empty(len(unsettled.rows)))
        return unsettled.message

    def _settle_through(self, number: int) -> None:
        while self._unsettled and self._unsettled[0].number <= number:
            self._settle(self._unsettled.popleft())

    def _settle(self, unsettled: _Unsettled) -> None:
        message = self._receive_feedback(unsettled)
        if not self._feeds_last:
            self._ring.send(message, self._steps)
        applies = None if unsettled.applies.all() else self._runner.state.upload(unsettled.applies)
        self._apply(message, applies, unsettled.speculates)

    def _apply(self, message: Tensor, applies: Tensor | None, speculates: bool) -> None:
        if self._records is None or not speculates:
            self._feedback.write(message, applies)
            return
        table, pool, width, rows = self._runner.state.table, self._runner.pool, self._runner.width, message[0]
        before = table.length[rows]
        self._feedback.write(message, applies)
        gained, places = table.length[rows] - before, torch.arange(width, device=rows.device)
        pool.records[:, : len(rows) * width] = self._records[:, rows].flatten(1, 2)
        pool.replay(table, Entries(rows, rows), torch.where(places < gained[:, None], 0, NO_TOKEN).int())

    def _warm_up_feedback(self, shape: SampleShape) -> tuple[Tensor, ...]:
        """Takes the place of sampling. Before the first step, it runs what feedback will, on padding."""
        if not self._steps:
            entries = self._runner.state.entries(shape.entries)
            message = self._feedback.read(entries.rows)
            self._apply(message, torch.zeros_like(entries.rows, dtype=torch.bool), shape.width > 1)
        return ()


class _NoGraphs(Graphed[SampleShape, tuple[Tensor, ...]]):
    def capture(self, keys: Iterable[SampleShape], pool: Any) -> None:
        pass


class _NoSampler(Sampler):
    def prompt_logprobs(self, hidden: Tensor, runs: Sequence[Scoring]) -> tuple[Tensor, Tensor]:
        return hidden.new_empty(0, dtype=torch.int32), hidden.new_empty(0, dtype=torch.float32)
