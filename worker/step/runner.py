"""Running steps: apply the changes, run the model, sample, draft. Only grammars wait for the GPU."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from shardline.config.defaults import LEAST_GRAPH_TOKENS, MOST_GRAPHED_FILTERS
from shardline.config.settings import Settings
from shardline.kernels.layouts import Batch, Cache, Entries, KVCache, Prompts, RowTable
from shardline.kernels.matmul.shapes import SMALL_M_TOKENS, TOKEN_BUCKETS
from shardline.v1.worker_pb2 import Step
from shardline.worker.layers.context import BuildContext
from shardline.worker.layers.decoder import Decoder
from shardline.worker.speculation.mtp import HeadDrafter
from shardline.worker.step.graphs import Graphed, bucket_for, row_buckets, token_buckets
from shardline.worker.step.masks import Masks
from shardline.worker.step.matchers import Matchers
from shardline.worker.step.results import PendingResult
from shardline.worker.step.row_state import Ints, RowState
from shardline.worker.step.scoring import PromptScorer


class ForwardShape(NamedTuple):
    tokens: int
    entries: int
    max_chunks: int  # 0 for pure decode.
    prompts: Prompts | None = None  # Only in eager steps.
    width: int = 1  # Above 1, the step speculates, and each entry has this many of the tokens.


class SampleShape(NamedTuple):
    entries: int
    whole_vocabulary: bool  # Filters and logprobs need all logits; otherwise ranks exchange one candidate a row.
    width: int = 1

    @property
    def has_graph(self) -> bool:
        """Drafting has too many launches to run eagerly."""
        return not self.whole_vocabulary or self.entries <= MOST_GRAPHED_FILTERS or self.width > 1


class Runner:
    def __init__(
        self, model: Decoder, build: BuildContext, settings: Settings, context: int, max_step_tokens: int,
        cores: int = 1, max_graph_tokens: int = LEAST_GRAPH_TOKENS,
    ) -> None:  # fmt: skip
        """`cores` are this rank's share of the host's."""
        embeddings, rows = model.embedding.weight, settings.max_num_seqs
        self._model, self._ops, self._group = model, build.ops, build.group
        self._block_size, self._max_step_tokens, self._context = settings.block_size, max_step_tokens, context
        self._max_entries = min(rows, max_step_tokens)
        self._max_graph_tokens = min(max_step_tokens, max_graph_tokens)
        self._first_id = build.shard.vocab.start
        self._vocab_widths = [len(shard.vocab) for shard in build.spec.shards(build.group.size)]
        self._speculation = speculation = settings.speculation
        self._width = speculation.width if speculation else 1
        self._max_speculating = speculation.most_rows(rows, max_step_tokens) if speculation else 0
        most_draws = max(self._max_entries, self._max_speculating * self._width)
        self._state = RowState(rows, context, settings.block_size, build.spec.vocab, embeddings.device, most_draws)
        # The head's inputs: all that passes from a forward graph to a sampling graph.
        self._hidden = embeddings.new_zeros(most_draws, build.spec.hidden)
        self.matchers = Matchers(threads=max(1, cores * 3 // 4))  # The coordinator may be on this host too.
        self._masks = Masks(self._state.table, self._width, self.matchers)
        self._scorer = PromptScorer(build.ops, self._state, self._whole_logits)
        self._drafter: HeadDrafter | None = None
        if speculation and speculation.has_head:
            assert model.draft is not None
            all_hidden = embeddings.new_zeros(_aligned(max_step_tokens), build.spec.hidden)
            self._drafter = HeadDrafter(model.draft, build.ops, self._state.table, settings.block_size, all_hidden)
        self._forward, self._sample = Graphed(self._run_forward), Graphed(self._run_sample)
        self._fill_draft_cache = Graphed(self._run_fill_draft_cache)
        self._may_graph = not settings.enforce_eager and settings.kernels == "auto"
        self._row_buckets: list[int] = []
        self._token_buckets: list[int] = []
        self._speculating_buckets: list[int] = []
        self._caches: list[Cache] = []
        self.allocate_cache(1)

    @property
    def block_bytes(self) -> int:
        caches = [*self._caches, self._drafter.cache] if self._drafter else self._caches
        return sum(math.prod(pages.shape[1:]) * pages.element_size() for cache in caches for pages in cache[:2])

    @property
    def graph_rehearsals(self) -> list[Callable[[], None]]:
        """Graphs keep scratch memory apart from that of eager steps."""
        return [self._rehearse_graphs] if self._may_graph else []

    def allocate_cache(self, blocks: int) -> None:
        self._caches = [attention.new_cache(blocks, self._block_size) for attention in self._model.attentions]
        if self._drafter:
            self._drafter.allocate_cache(blocks)

    def run(self, step: Step) -> PendingResult:
        rows = np.frombuffer(step.rows, np.int32)
        counts = np.frombuffer(step.token_counts, np.int32) if step.token_counts else np.ones_like(rows)
        width, buckets = (self._width, self._speculating_buckets) if step.speculate else (1, self._row_buckets)
        self._state.apply(step, rows, counts, width)
        logprobs = bool(self._state.wants_logprobs[rows].any())
        result = PendingResult(step, len(rows) * width, logprobs, self._hidden.is_cuda)
        entries = bucket_for(len(rows), buckets) or len(rows)
        forward = self._chunked_shape(rows, counts) if step.token_counts else _decode_shape(entries, width)
        sample = SampleShape(entries, bool(self._state.wants_whole_vocabulary[rows].any()), width)
        is_constrained = self._masks.apply(step, rows)
        for repeat in range(step.repeat):
            if is_constrained:
                self._masks.read_rows()
            if step.scorings:  # Eagerly, since a graph keeps only each entry's last hidden state.
                result.record_scores(self._scorer.score(self._run_model(forward, all_tokens=True), step.scorings))
            else:
                self._forward(forward)
            if is_constrained:
                result.grammar_failures |= self._masks.fill(rows, width)
            result.record(repeat, self._sample(sample))
            if self._drafter and width == 1:
                self._fill_draft_cache(forward)
        result.close(self._model.expert_usage)
        return result

    def rehearse(self) -> None:
        """Launch every kernel that a step can, on padding alone, largest first. Only before the first step."""
        # A few tokens may take another all-reduce than their bucket's largest, and so other kernels after it.
        sizes = TOKEN_BUCKETS[::-1]
        for tokens in (self._max_step_tokens, *(size for size in sizes if size < self._max_step_tokens)):
            shape = ForwardShape(tokens, min(self._max_entries, tokens), int(tokens > 1))
            for prompts in self._rehearsed_prompts(shape):
                self._rehearse_forward(shape._replace(prompts=prompts))
            self._rehearse_forward(shape, all_tokens=True)  # As for scoring: the last layer may be unlike the rest.
            self._rehearse_sampling(shape.entries, 1)
            self._scorer.rehearse(self._hidden.new_zeros(tokens, self._hidden.shape[1]))
        for rows in sorted({min(size, self._max_speculating) for size in (8, *sizes)} - {0}, reverse=True):
            self._forward(_decode_shape(rows, self._width))
            self._rehearse_sampling(rows, self._width)

    def capture_graphs(self) -> int:
        self._row_buckets = row_buckets(self._max_entries)
        self._token_buckets = token_buckets(self._max_graph_tokens)
        self._speculating_buckets = row_buckets(self._max_speculating) if self._max_speculating else []
        decodes = [_decode_shape(rows, 1) for rows in self._row_buckets[::-1]]
        verifications = [_decode_shape(rows, self._width) for rows in self._speculating_buckets[::-1]]
        plain = [*map(self._padded_chunks, self._token_buckets[::-1]), *decodes]
        samples = [
            SampleShape(each.entries, whole, each.width) for each in decodes + verifications for whole in (True, False)
        ]
        pool = torch.cuda.graph_pool_handle()
        self._sample.capture([shape for shape in samples if shape.has_graph], pool)
        self._forward.capture(plain + verifications, pool)
        self._fill_draft_cache.capture(plain if self._drafter else [], pool)
        return len(self._sample) + len(self._forward) + len(self._fill_draft_cache)

    def _rehearse_graphs(self) -> None:
        """The largest graph of each kind, eagerly and in the order of capture. The others fit in their memory."""
        rows = self._max_entries
        if rows > MOST_GRAPHED_FILTERS:
            self._sample(SampleShape(rows, whole_vocabulary=False))
        self._sample(SampleShape(min(rows, MOST_GRAPHED_FILTERS), whole_vocabulary=True))
        if self._max_speculating:
            self._sample(SampleShape(self._max_speculating, True, self._width))
        self._rehearse_forward(self._padded_chunks(self._max_graph_tokens))
        self._rehearse_forward(_decode_shape(rows, 1))
        if self._max_speculating:
            self._forward(_decode_shape(self._max_speculating, self._width))

    def _rehearse_forward(self, shape: ForwardShape, all_tokens: bool = False) -> None:
        self._run_forward(shape, all_tokens)
        if self._drafter:
            self._fill_draft_cache(shape)

    def _rehearse_sampling(self, entries: int, width: int) -> None:
        for whole_vocabulary in (True, False):
            self._sample(SampleShape(entries, whole_vocabulary, width))

    def _rehearsed_prompts(self, shape: ForwardShape) -> list[Prompts]:
        """Their kernels are the same at every size."""
        if not shape.max_chunks or shape.tokens < self._max_step_tokens:
            return []
        before = int(shape.entries > 1 and shape.tokens > 2)  # A row that decodes.
        return [Prompts(before, before, shape.tokens + context) for context in (self._context, 0)]

    def _chunked_shape(self, rows: Ints, counts: Ints) -> ForwardShape:
        """Padded to a graph's, if there is one."""
        tokens, chunks = int(counts.sum()), int((counts > 1).sum())
        padded = bucket_for(tokens, self._token_buckets)
        if padded and chunks <= (shape := self._padded_chunks(padded)).max_chunks:
            return shape
        return ForwardShape(tokens, len(rows), chunks, self._state.prompts(rows, counts) if chunks else None)

    def _padded_chunks(self, tokens: int) -> ForwardShape:
        # Each chunk that is allowed for adds idle programs to the prefill kernel's grid.
        return ForwardShape(tokens, min(tokens, self._max_entries), max(16, tokens // 128))

    def _lay_out(self, table: RowTable, shape: ForwardShape) -> Batch:
        entries = self._state.entries(shape.entries)
        if shape.width > 1:
            # For several tokens paged attention takes its prefill kernel, which does not split a long context.
            singly = isinstance(self._caches[0], KVCache)
            return self._ops.prepare_verification(table, entries, shape.width, self._block_size, singly)
        batch = self._ops.prepare_batch(table, entries, _aligned(shape.tokens), self._block_size, shape.max_chunks)
        return batch._replace(prompts=shape.prompts)

    def _run_forward(self, shape: ForwardShape, all_tokens: bool = False) -> None:
        self._run_model(shape, all_tokens or self._drafter is not None or shape.tokens <= SMALL_M_TOKENS)

    def _run_model(self, shape: ForwardShape, all_tokens: bool) -> Tensor:
        """Keeps the hidden states that the sampler needs. Returns those alone, or those of `all_tokens`."""
        batch = self._lay_out(self._state.table, shape)
        lasts = (batch.entries.starts[1:] - 1).clamp_(min=0) if shape.max_chunks else None
        if lasts is not None and not all_tokens:
            batch = batch._replace(logits_indices=F.pad(lasts, (0, _aligned(len(lasts)) - len(lasts))))
        hidden = self._model.forward(self._model.embedding(batch.token_ids), batch, self._caches)
        if all_tokens and lasts is not None:
            torch.index_select(hidden, 0, lasts, out=self._hidden[: shape.entries])
        else:
            self._hidden[: shape.entries * shape.width] = hidden[: shape.entries * shape.width]
        if self._drafter and shape.width == 1:
            self._drafter.keep(hidden)
        return hidden

    def _run_fill_draft_cache(self, shape: ForwardShape) -> None:
        assert self._drafter is not None
        self._drafter.fill_cache(self._lay_out(self._drafter.table_before, shape))

    def _run_sample(self, shape: SampleShape) -> tuple[Tensor, ...]:
        """Draw and, in a step that speculates, draft. Returns what `_commit` does."""
        table, entries = self._state.table, self._state.entries(shape.entries)
        hidden, whole = self._hidden[: shape.entries * shape.width], shape.whole_vocabulary
        if self._speculation is None or shape.width == 1:
            return self._commit(hidden, entries, whole)
        if self._drafter is None:
            outputs = self._commit(hidden, entries, whole)
            self._ops.look_up_drafts(table, entries, self._speculation.lookup, self._speculation.drafts)
            return outputs
        verified = self._lay_out(table, _decode_shape(shape.entries, shape.width))  # Before the rows move on.
        outputs = self._commit(hidden, entries, whole, self._speculation.forced_chance)
        drawn = outputs[0].view(shape.entries, shape.width)
        unmasked = self._masks.unconstrained_table  # No mask is known yet for what follows this pass's draws.
        self._drafter.propose(
            verified, hidden, drawn, entries, lambda logits, at: self._draw(logits, unmasked, entries, whole, at)[0]
        )
        return outputs

    def _commit(
        self, hidden: Tensor, entries: Entries, whole_vocabulary: bool, forced_chance: float | None = None
    ) -> tuple[Tensor, ...]:
        """Returns the drawn tokens and, with the whole vocabulary, logprob ids and logprobs."""
        ops, table = self._ops, self._state.table
        candidates, logits = self._draw(self._model.head.logits(hidden), table, entries, whole_vocabulary, 0)
        drawn = ops.commit_tokens(candidates, table, entries, forced_chance)
        return (drawn, *ops.top_logprobs(logits, drawn, table, entries)) if whole_vocabulary else (drawn,)

    def _whole_logits(self, hidden: Tensor) -> Tensor:
        return self._group.gather_columns(self._model.head.logits(hidden), self._vocab_widths)

    def _draw(
        self, logits: Tensor, table: RowTable, entries: Entries, whole_vocabulary: bool, place: int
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


def _decode_shape(rows: int, width: int) -> ForwardShape:
    return ForwardShape(rows * width, rows, 0, width=width)


def _aligned(tokens: int) -> int:
    """cuBLAS's FP8 GEMM, which takes the large steps, needs a multiple of 4."""
    return tokens if tokens < 256 else -(-tokens // 4) * 4
