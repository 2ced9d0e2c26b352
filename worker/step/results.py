"""Copying a step's tokens to the host, for a thread that may wait for the GPU."""

import time
from typing import Any

import torch
from torch import Tensor

from shardline.contracts.sampling import MAX_TOP_LOGPROBS
from shardline.v1.worker_pb2 import Step, StepResult


class PendingResult:
    """A step's outputs, on their way to pinned host memory."""

    def __init__(self, step: Step, draws: int, logprobs: bool, on_gpu: bool, pooled_width: int = 0) -> None:
        self._step_id, self._draws, self._on_gpu = step.id, draws, on_gpu
        shape = (step.repeat, draws)
        self._drawn = [torch.empty(shape, dtype=torch.int32, pin_memory=on_gpu)]
        for dtype in (torch.int32, torch.float32) if logprobs else ():
            self._drawn.append(torch.empty(*shape, 1 + MAX_TOP_LOGPROBS, dtype=dtype, pin_memory=on_gpu))
        self._names = ("tokens", "pooled") if pooled_width else ("tokens", "logprob_ids", "logprobs")
        if pooled_width:
            self._drawn.append(torch.empty(*shape, pooled_width, dtype=torch.float32, pin_memory=on_gpu))
        self._scores: list[Tensor] = []
        self.grammar_failures: dict[int, str] = {}
        self._expert_usage: Tensor | None = None
        self._start = self._end = self._mark()

    def record(self, repeat: int, outputs: tuple[Tensor, ...]) -> None:
        for buffer, output in zip(self._drawn, outputs, strict=False):
            buffer[repeat].copy_(output[: self._draws], non_blocking=True)

    def record_scores(self, outputs: tuple[Tensor, ...]) -> None:
        self._scores = [output.to("cpu", non_blocking=True) for output in outputs]

    def close(self, expert_usage: Tensor | None) -> None:
        if expert_usage is not None:
            self._expert_usage = torch.empty(2, dtype=torch.int64, pin_memory=self._on_gpu)
            self._expert_usage.copy_(expert_usage, non_blocking=True)
        self._end = self._mark()

    def wait(self) -> StepResult:
        if not self._on_gpu:
            seconds = self._end - self._start
        else:
            self._end.synchronize()
            seconds = self._start.elapsed_time(self._end) / 1000
        arrays = [
            *zip(self._names, self._drawn, strict=False),
            *zip(("prompt_logprob_ids", "prompt_logprobs"), self._scores, strict=False),
        ]
        packed = {name: buffer.numpy().tobytes() for name, buffer in arrays}
        chosen, routings = (0, 0) if self._expert_usage is None else self._expert_usage.tolist()
        return StepResult(
            step_id=self._step_id,
            busy_seconds=seconds,
            experts_chosen=chosen,
            expert_routings=routings,
            grammar_failures=self.grammar_failures,
            **packed,
        )

    def _mark(self) -> Any:
        """The time: a CUDA event, or on the CPU seconds."""
        if not self._on_gpu:
            return time.perf_counter()
        event = torch.Event(enable_timing=True)
        event.record()
        return event
