"""Running steps: apply the changes, run the model, sample, draft. Only grammars wait for the GPU."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from shardline.config.settings import Settings
from shardline.kernels.layouts import Batch, Prompts, RowTable
from shardline.kernels.matmul.shapes import GEMV_TOKENS, SMALL_M_TOKENS
from shardline.models.attention import Attention
from shardline.models.defaults import LEAST_GRAPH_TOKENS
from shardline.v1.worker_pb2 import Step
from shardline.worker.layers.cache_pool import CachePool
from shardline.worker.layers.context import BuildContext
from shardline.worker.layers.decoder import Decoder
from shardline.worker.lora.slots import AdapterSlots
from shardline.worker.speculation import Drafter
from shardline.worker.speculation.methods import new_drafter
from shardline.worker.step.graphs import Graphed, bucket_for
from shardline.worker.step.masks import Masks
from shardline.worker.step.matchers import Matchers
from shardline.worker.step.pooling import LastTokenPooler
from shardline.worker.step.results import PendingResult
from shardline.worker.step.row_state import Ints, RowState
from shardline.worker.step.sampler import Sampler, SampleShape

if TYPE_CHECKING:
    from shardline.worker.step.images import ImageEmbeddings


class ForwardShape(NamedTuple):
    tokens: int
    entries: int
    max_chunks: int  # 0 for pure decode.
    prompts: Prompts | None = None  # Only in eager steps.
    width: int = 1  # Above 1, the step speculates, and each entry has this many of the tokens.
    eager: bool = False  # Tells it from a graph's shape of the same sizes.
    adapted: bool = False  # A token has a LoRA adapter.


class Runner:
    """A pass is `forward`, `sample` and perhaps `fill_draft_cache`. Each runs eagerly until warmup.py captures it."""

    def __init__(
        self, model: Decoder, build: BuildContext, settings: Settings, context: int, max_step_tokens: int,
        cores: int = 1, max_graph_tokens: int = LEAST_GRAPH_TOKENS,
    ) -> None:  # fmt: skip
        """`cores` are this rank's share of the host's."""
        embeddings, rows, speculation = model.embedding.weight, settings.max_num_seqs, settings.speculation
        self._model, self._ops = model, build.ops
        self.context, self.max_step_tokens, self.max_entries = context, max_step_tokens, min(rows, max_step_tokens)
        self.max_graph_tokens = min(max_step_tokens, max_graph_tokens)
        self.width = speculation.width if speculation else 1
        self.max_speculating = speculation.most_rows(rows, max_step_tokens) if speculation else 0
        most_draws = max(self.max_entries, self.max_speculating * self.width)
        self.pool = CachePool(model, build, context, settings.block_size, self.max_speculating * self.width)
        sizes, groups = (rows, context, settings.block_size, build.spec.vocab), self.pool.layout.groups
        self._reads_prefixes_once = (
            build.ops.reads_prefixes_once and build.spec.has(Attention) and not groups.windows[0]
        )
        self._state = RowState(*sizes, embeddings.device, most_draws, groups)
        # The head's inputs: all that passes from a forward graph to a sampling graph.
        self.hidden = embeddings.new_zeros(most_draws, build.spec.hidden)
        self.matchers = Matchers(threads=max(1, cores * 3 // 4))  # The coordinator may be on this host too.
        self._masks = Masks(self._state.table, self.width, self.matchers)
        self.adapters: AdapterSlots | None = None
        if settings.max_loras:
            self.adapters = AdapterSlots(build, settings, _aligned(max_step_tokens), self._state.upload)
        self.sampler = Sampler(build, model.head, self._state)
        pooler, self._pooled_width = build.spec.pooler, build.spec.pooled_width
        self.pooler = LastTokenPooler(pooler, model.head, self._state) if pooler else None
        self.drafter: Drafter | None = None
        if speculation and build.shard.stage.is_last:
            parts = (self._state, self.sampler, self.pool)
            self.drafter = new_drafter(speculation, model, build, *parts, _aligned(max_step_tokens))
        self.fills_draft_cache = bool(self.drafter and self.drafter.fills_cache)
        self._needs_all_tokens = bool(self.drafter and self.drafter.needs_all_tokens)
        self.forward, self.sample = Graphed(self.run_forward), Graphed(self._run_sample)
        self.fill_draft_cache = Graphed(self._run_fill_draft_cache)
        self.images = _image_embeddings(build, model) if build.spec.tower else None
        self.add_images: Callable[[Batch], Batch] | None = None  # Set during a step with images, which runs eagerly.
        # The sizes that steps are padded to. There are none without graphs.
        self.row_buckets: list[int] = []
        self.token_buckets: list[int] = []
        self.speculating_buckets: list[int] = []
        self.allocate_cache(1)

    @property
    def state(self) -> RowState:
        return self._state

    def allocate_cache(self, blocks: int) -> None:
        self.pool.allocate(blocks)

    def copy_blocks(self, pairs: bytes) -> None:
        self.pool.copy(self._state.upload(np.frombuffer(pairs, np.int32).reshape(-1, 2).copy()))

    def run(self, step: Step) -> PendingResult:
        rows = np.frombuffer(step.rows, np.int32)
        counts = np.frombuffer(step.token_counts, np.int32) if step.token_counts else np.ones_like(rows)
        width, buckets = (self.width, self.speculating_buckets) if step.speculate else (1, self.row_buckets)
        self._state.apply(step, rows, counts, width)
        if self.drafter:
            self.drafter.apply(step)
        if step.copies:
            self.copy_blocks(step.copies)
        logprobs = bool(self._state.wants_logprobs[rows].any())
        result = PendingResult(step, len(rows) * width, logprobs, self.hidden.is_cuda, self._pooled_width)
        entries = bucket_for(len(rows), buckets) or len(rows)
        forward = self._chunked_shape(rows, counts) if step.token_counts else decode_shape(entries, width)
        if self.images and step.HasField("images"):
            self.add_images, forward = self.images.run(step.images), self._eager_shape(rows, counts)
        is_adapted = self.adapters and self.adapters.apply(step, rows, counts * width)
        model_shape = forward._replace(adapted=True) if is_adapted else forward
        sample = SampleShape(entries, bool(self._state.wants_whole_vocabulary[rows].any()), width)
        is_constrained = self._masks.apply(step, rows)
        for repeat in range(step.repeat):
            if is_constrained:
                self._masks.read_rows()
            if step.scorings:  # Eagerly, since a graph keeps only each entry's last hidden state.
                result.record_scores(self.sampler.prompt_logprobs(self._run_model(model_shape), step.scorings))
            else:
                self.forward(model_shape)
            if is_constrained:
                result.grammar_failures |= self._masks.fill(rows, width)
            result.record(repeat, self.sample(sample))
            if self.fills_draft_cache and width == 1:
                self.fill_draft_cache(forward)
        self.add_images = None
        result.close(self._model.expert_usage)
        return result

    def padded_chunks(self, tokens: int) -> ForwardShape:
        """The shape of the graph for steps with prompt chunks, at one of the token buckets."""
        # Each chunk that is allowed for adds idle programs to the prefill kernel's grid.
        chunks = max(16, min(tokens // 4, self.max_entries) if self.pooler else tokens // 128)
        return ForwardShape(tokens, min(tokens, self.max_entries), chunks)

    def with_adapters(self, shape: ForwardShape) -> list[ForwardShape]:
        """A forward pass's shapes, the larger first. A step without adapters has kernels and graphs of its own."""
        return [shape._replace(adapted=True), shape] if self.adapters else [shape]

    def run_forward(self, shape: ForwardShape, all_tokens: bool = False) -> None:
        all_tokens |= shape.adapted
        self._run_model(shape, all_tokens or self._needs_all_tokens or shape.tokens <= SMALL_M_TOKENS)

    def _chunked_shape(self, rows: Ints, counts: Ints) -> ForwardShape:
        """The shape of a step with prompt chunks, padded to a graph's if there is one."""
        tokens, chunks = int(counts.sum()), int((counts > 1).sum())
        padded = bucket_for(tokens, self.token_buckets)
        if padded and chunks <= (shape := self.padded_chunks(padded)).max_chunks:
            return shape
        return self._eager_shape(rows, counts)

    def _eager_shape(self, rows: Ints, counts: Ints) -> ForwardShape:
        chunks = int((counts > 1).sum())
        prompts = self._state.prompts(rows, counts) if chunks else None
        return ForwardShape(int(counts.sum()), len(rows), chunks, prompts, eager=True)

    def _prepare_batch(self, shape: ForwardShape, table: RowTable) -> Batch:
        entries, block_size = self._state.entries(shape.entries), self._state.block_size
        if shape.width > 1:
            return self._ops.prepare_verification(table, entries, shape.width, block_size, self._model.verifies_singly)
        batch = self._ops.prepare_batch(table, entries, _aligned(shape.tokens), block_size, shape.max_chunks)
        return (self.add_images(batch) if self.add_images else batch)._replace(prompts=shape.prompts)

    def _run_model(self, shape: ForwardShape, all_tokens: bool = True) -> Tensor:
        """Keeps the hidden states that the sampler needs. Returns those alone, or those of `all_tokens`."""
        batch = self._prepare_batch(shape, self._state.table)
        if self.adapters and shape.adapted:
            batch = batch._replace(lora=self.adapters.batch(len(batch.token_ids)))
        if self._reads_prefixes_once and (shape.entries > GEMV_TOKENS or shape.width > 1):
            batch = batch._replace(prefixes=self._ops.group_by_prefix(batch, self._state.block_size))
        lasts = (batch.entries.starts[1:] - 1).clamp_(min=0) if shape.max_chunks else None
        if lasts is not None and not all_tokens:
            batch = batch._replace(logits_indices=F.pad(lasts, (0, _aligned(len(lasts)) - len(lasts))))
        caches, tables = self.pool.caches[: len(self._model.attentions)], self.pool.layout.tables
        hidden = self._model.forward(self._model.embedding(batch.token_ids), batch, caches, tables)
        if all_tokens and lasts is not None:
            torch.index_select(hidden, 0, lasts, out=self.hidden[: shape.entries])
        else:
            self.hidden[: shape.entries * shape.width] = hidden[: shape.entries * shape.width]
        if self.drafter:
            self.drafter.tap(hidden, batch)
        return hidden

    def _run_fill_draft_cache(self, shape: ForwardShape) -> None:
        if self.drafter:
            self.drafter.fill_cache(partial(self._prepare_batch, shape))

    def _run_sample(self, shape: SampleShape) -> tuple[Tensor, ...]:
        hidden = self.hidden[: shape.entries * shape.width]
        if self.pooler:
            return self.pooler.pool(hidden)
        if self.drafter is None or shape.width == 1:
            return self.sampler.sample(hidden, shape)
        verified = decode_shape(shape.entries, shape.width)
        outputs = self.drafter.propose(hidden, shape, partial(self._prepare_batch, verified))
        self.pool.replay(self._state.table, self._state.entries(shape.entries), outputs[0].view(-1, shape.width))
        return outputs


def _image_embeddings(build: BuildContext, model: Decoder) -> "ImageEmbeddings":
    from shardline.worker.step.images import ImageEmbeddings  # Only for a model that takes images.

    return ImageEmbeddings(build, model.tower)


def decode_shape(rows: int, width: int = 1) -> ForwardShape:
    return ForwardShape(rows * width, rows, 0, width=width)


def _aligned(tokens: int) -> int:
    """cuBLAS's FP8 GEMM, which takes the large steps, needs a multiple of 4."""
    return tokens if tokens < 256 else -(-tokens // 4) * 4
