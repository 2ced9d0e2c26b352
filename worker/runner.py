"""Running steps: apply the changes, run the model, sample. Nothing here waits for the GPU."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from shardline.kernels.layouts import Cache, Prompts
from shardline.kernels.tiles import TOKEN_BUCKETS
from shardline.settings import Settings
from shardline.sharding import plan_shards
from shardline.v1.worker_pb2 import Step
from shardline.worker.graphs import Graphed, bucket_for, row_buckets, token_buckets
from shardline.worker.layers import Rank
from shardline.worker.models.llama import Llama
from shardline.worker.results import PendingResult
from shardline.worker.row_state import RowState

_CHUNKS_IN_A_GRAPH = 16  # Each one allowed for adds idle programs to the prefill kernel's grid.


class ForwardShape(NamedTuple):
    tokens: int
    entries: int
    max_chunks: int  # 0 for pure decode.
    prompts: Prompts | None = None  # Only in eager steps.


class SampleShape(NamedTuple):
    entries: int
    whole_vocabulary: bool  # Filters and logprobs need all logits; otherwise ranks exchange one candidate a row.


class Runner:
    def __init__(self, model: Llama, rank: Rank, settings: Settings, context: int, max_step_tokens: int) -> None:
        embeddings = model.embedding.weight
        self._model, self._ops, self._group = model, rank.ops, rank.group
        self._block_size, self._max_step_tokens, self._context = settings.block_size, max_step_tokens, context
        self._max_entries = min(settings.max_num_seqs, max_step_tokens)
        self._first_id = rank.shard.vocab.start
        self._vocab_widths = [len(shard.vocab) for shard in plan_shards(rank.spec, rank.group.size)]
        self._state = RowState(settings.max_num_seqs, context, settings.block_size, rank.spec.vocab, embeddings.device)
        # The head's inputs: all that passes from a forward graph to a sampling graph.
        self._hidden = embeddings.new_zeros(self._max_entries, rank.spec.hidden)
        self._forward, self._sample = Graphed(self._run_forward), Graphed(self._run_sample)
        self._may_graph = not settings.enforce_eager and settings.kernels == "auto"
        self._row_buckets: list[int] = []
        self._token_buckets: list[int] = []
        self._caches: list[Cache] = []
        self.allocate_cache(1)

    @property
    def block_bytes(self) -> int:
        return sum(math.prod(pages.shape[1:]) * pages.element_size() for cache in self._caches for pages in cache[:2])

    @property
    def rehearsals(self) -> list[Callable[[], None]]:
        """One for each pool of scratch memory: that of eager steps, and that of the graphs."""
        return [self.rehearse, self._rehearse_graphs] if self._may_graph else [self.rehearse]

    def allocate_cache(self, blocks: int) -> None:
        self._caches = [attention.new_cache(blocks, self._block_size) for attention in self._model.attentions]

    def run(self, step: Step) -> PendingResult:
        rows = np.frombuffer(step.rows, np.int32)
        counts = np.frombuffer(step.token_counts, np.int32) if step.token_counts else np.ones_like(rows)
        self._state.apply(step, rows, counts)
        result = PendingResult(step, len(rows), bool(self._state.wants_logprobs[rows].any()), self._hidden.is_cuda)
        tokens, chunks = int(counts.sum()), int((counts > 1).sum())
        forward = self._padded_shape(tokens, len(rows), chunks) or ForwardShape(
            tokens, len(rows), chunks, self._state.prompts(rows, counts) if chunks else None
        )
        sample = SampleShape(
            bucket_for(len(rows), self._row_buckets) or len(rows),
            bool(self._state.wants_whole_vocabulary[rows].any()),
        )
        for repeat in range(step.repeat):
            self._forward(forward)
            result.record(repeat, self._sample(sample))
        result.close(self._model.expert_usage)
        return result

    def rehearse(self) -> None:
        """Launch every kernel that a step can, on padding alone, largest first. Only before the first step."""
        # A few tokens may take another all-reduce than their bucket's largest, and so other kernels after it.
        smaller = [tokens for tokens in sorted({*TOKEN_BUCKETS, 2}, reverse=True) if tokens < self._max_step_tokens]
        for tokens in (self._max_step_tokens, *smaller):
            shape = ForwardShape(tokens, min(self._max_entries, tokens), int(tokens > 1))
            for prompts in self._rehearsed_prompts(shape):
                self._forward(shape._replace(prompts=prompts))
            self._forward(shape)
            for whole_vocabulary in (True, False):
                self._sample(SampleShape(shape.entries, whole_vocabulary))

    def capture_graphs(self) -> int:
        self._row_buckets = row_buckets(self._max_entries)
        self._token_buckets = token_buckets(self._max_step_tokens)
        pool = torch.cuda.graph_pool_handle()
        self._sample.capture((SampleShape(n, whole) for n in self._row_buckets[::-1] for whole in (True, False)), pool)
        self._forward.capture(map(self._chunked_shape, self._token_buckets[::-1]), pool)
        self._forward.capture((ForwardShape(rows, rows, 0) for rows in self._row_buckets[::-1]), pool)
        return len(self._sample) + len(self._forward)

    def _rehearse_graphs(self) -> None:
        """The largest graph of each kind, eagerly and in the order of capture. The others fit in their memory."""
        rows, tokens = self._max_entries, token_buckets(self._max_step_tokens)[-1]
        self._sample(SampleShape(rows, whole_vocabulary=True))
        self._forward(self._chunked_shape(tokens))
        self._forward(ForwardShape(rows, rows, 0))

    def _rehearsed_prompts(self, shape: ForwardShape) -> list[Prompts]:
        if not shape.max_chunks:
            return []
        before = int(shape.entries > 1 and shape.tokens > 2)  # A row that decodes.
        contexts = (self._context, 0) if shape.tokens == self._max_step_tokens else (0,)
        return [Prompts(before, before, shape.tokens + context) for context in contexts]

    def _padded_shape(self, tokens: int, entries: int, chunks: int) -> ForwardShape | None:
        """That of the graph which holds such a step, if there is one."""
        if chunks == 0 and (padded := bucket_for(entries, self._row_buckets)):
            return ForwardShape(padded, padded, 0)
        if chunks <= _CHUNKS_IN_A_GRAPH and (padded := bucket_for(tokens, self._token_buckets)):
            return self._chunked_shape(padded)
        return None

    def _chunked_shape(self, tokens: int) -> ForwardShape:
        return ForwardShape(tokens, min(tokens, self._max_entries), _CHUNKS_IN_A_GRAPH)

    def _run_forward(self, shape: ForwardShape) -> None:
        entries = self._state.entries(shape.entries)
        # cuBLAS's FP8 product, which takes the large steps, needs a multiple of 4.
        tokens = shape.tokens if shape.tokens < 256 else -(-shape.tokens // 4) * 4
        batch = self._ops.prepare_batch(self._state.table, entries, tokens, self._block_size, shape.max_chunks)
        batch = batch._replace(prompts=shape.prompts)
        hidden = self._model.forward(self._model.embedding(batch.token_ids), batch, self._caches)
        if shape.max_chunks:
            torch.index_select(hidden, 0, (entries.starts[1:] - 1).clamp_(min=0), out=self._hidden[: shape.entries])
        else:
            self._hidden[: shape.entries] = hidden[: shape.entries]

    def _run_sample(self, shape: SampleShape) -> tuple[Tensor, ...]:
        """Returns the drawn tokens and, with the whole vocabulary, logprob ids and logprobs."""
        ops, group = self._ops, self._group
        table, entries = self._state.table, self._state.entries(shape.entries)
        logits = self._model.head.logits(self._hidden[: shape.entries])
        if shape.whole_vocabulary:
            logits = group.gather_columns(logits, self._vocab_widths)
            drawn = ops.commit_tokens(ops.draw_candidates(logits, 0, table, entries, True), table, entries)
            return drawn, *ops.top_logprobs(logits, drawn, table, entries)
        candidates = ops.draw_candidates(logits, self._first_id, table, entries, False)
        if group.size > 1:
            candidates = group.gather_columns(candidates.amax(1, keepdim=True), [1] * group.size)
        return (ops.commit_tokens(candidates, table, entries),)
