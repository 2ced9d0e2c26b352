"""Running an encoder's steps. Each holds whole prompts, so nothing lasts from one step to the next."""

import numpy as np
import torch
from torch import Tensor

from shardline.models.spec import ModelSpec
from shardline.v1.worker_pb2 import Step
from shardline.worker.layers.encoder import EncoderModel, PackedBatch
from shardline.worker.step.graphs import Graphed, bucket_for, token_buckets
from shardline.worker.step.pooling import placeholders
from shardline.worker.step.results import PendingResult
from shardline.worker.step.row_state import Ints


class EncoderRunner:
    def __init__(self, model: EncoderModel, spec: ModelSpec, rows: int, step_tokens: int, device: torch.device) -> None:
        assert spec.encoder
        self._model, self._pad_id, self._width = model, spec.encoder.pad_id, spec.pooled_width
        self._rows, self._step_tokens = min(rows, step_tokens), step_tokens
        # The starts, and then each token's id, position and type, so that a step is one copy.
        self._inputs = torch.zeros(self._rows + 1 + 3 * step_tokens, dtype=torch.int32, device=device)
        self._forward, self._buckets = Graphed(self._run_model), list[int]()

    def run(self, step: Step) -> PendingResult:
        prompts = [np.frombuffer(new.tokens, np.int32) for new in step.new_rows]
        assert 4 * len(prompts) == len(step.rows), "an encoder's prompts cannot be chunked"
        result = PendingResult(step, len(prompts), False, self._inputs.is_cuda, self._width)
        packed = torch.from_numpy(self._pack(prompts, [new.second_segment for new in step.new_rows]))
        self._inputs[: len(packed)].copy_(packed.pin_memory() if self._inputs.is_cuda else packed, non_blocking=True)
        tokens = sum(map(len, prompts))
        result.record(0, self._forward(bucket_for(tokens, self._buckets) or tokens))
        result.close(None)
        return result

    def warm_up(self) -> None:
        """On padding, and at every size that is captured, since BLAS loads other kernels for each."""
        for tokens in token_buckets(self._step_tokens)[::-1]:
            self._run_model(tokens)

    def capture_graphs(self) -> int:
        """Returns how many. From now on steps are padded to their sizes."""
        self._buckets = token_buckets(self._step_tokens)
        self._forward.capture(self._buckets[::-1], torch.cuda.graph_pool_handle())
        return len(self._buckets)

    def _pack(self, prompts: list[Ints], second_segments: list[int]) -> Ints:
        token_ids, lengths = np.concatenate(prompts), np.array([len(prompt) for prompt in prompts])
        starts = np.full(self._rows + 1, len(token_ids))
        firsts = starts[: len(prompts)] = lengths.cumsum() - lengths
        positions = np.arange(len(token_ids)) - firsts.repeat(lengths)
        types = positions >= np.where(second_segments, second_segments, lengths).repeat(lengths)
        if self._pad_id is not None:
            is_real = token_ids != self._pad_id
            counted = is_real.cumsum()
            positions = self._pad_id + is_real * (counted - (counted - is_real)[firsts].repeat(lengths))
        return np.concatenate([starts, np.stack([token_ids, positions, types], 1).ravel()], dtype=np.int32)

    def _run_model(self, tokens: int) -> tuple[Tensor, Tensor]:
        token_ids, positions, types = self._inputs[self._rows + 1 :][: 3 * tokens].view(tokens, 3).unbind(1)
        starts = self._inputs[: min(tokens, self._rows) + 1]
        pooled = self._model.forward(PackedBatch(token_ids, positions, types, starts))
        return placeholders(pooled), pooled
