"""N-gram speculation (prompt lookup): the drafts are what followed a row's last tokens earlier in that row."""

from torch import Tensor

from shardline.config.speculation import Speculation
from shardline.worker.layers.context import BuildContext
from shardline.worker.speculation import Drafter, PrepareBatch
from shardline.worker.step.row_state import RowState
from shardline.worker.step.sampler import Sampler, SampleShape


class NgramDrafter(Drafter):
    def __init__(self, build: BuildContext, config: Speculation, state: RowState, sampler: Sampler) -> None:
        self._ops, self._config, self._state, self._sampler = build.ops, config, state, sampler

    def propose(self, hidden: Tensor, shape: SampleShape, prepare_batch: PrepareBatch) -> tuple[Tensor, ...]:
        outputs, entries = self._sampler.sample(hidden, shape), self._state.entries(shape.entries)
        self._ops.look_up_drafts(self._state.table, entries, self._config.lookup, self._config.drafts)
        return outputs
