"""The drafter for each method."""

from shardline.config.speculation import Speculation
from shardline.worker.layers.cache_pool import CachePool
from shardline.worker.layers.context import BuildContext
from shardline.worker.layers.decoder import Decoder
from shardline.worker.layers.draft import DFlash
from shardline.worker.speculation import Drafter
from shardline.worker.speculation.dflash import DFlashDrafter
from shardline.worker.speculation.mtp import MtpDrafter
from shardline.worker.speculation.ngram import NgramDrafter
from shardline.worker.speculation.suffix import SuffixDrafter
from shardline.worker.step.row_state import RowState
from shardline.worker.step.sampler import Sampler


def new_drafter(
    config: Speculation, model: Decoder, build: BuildContext, state: RowState, sampler: Sampler, pool: CachePool,
    step_tokens: int,
) -> Drafter:  # fmt: skip
    """No pass has more than `step_tokens`, padding included."""
    if model.draft_model:
        model.draft_model.taps.allocate(step_tokens)
    head = model.draft or model.draft_model
    if isinstance(head, DFlash):
        return DFlashDrafter(head, config, state, sampler, pool)
    if head:
        hidden = model.embedding.weight.new_zeros(step_tokens, build.spec.hidden)
        return MtpDrafter(head, config, state, sampler, pool, hidden)
    if config.method == "suffix":
        return SuffixDrafter(build, config, state, sampler)
    assert config.method == "ngram", "the spec lacks its draft model"
    return NgramDrafter(build, config, state, sampler)
