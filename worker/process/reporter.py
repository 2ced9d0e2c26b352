"""The thread that sends each step's result to the coordinator."""

from collections.abc import Callable
from queue import SimpleQueue

import torch

from shardline.v1.worker_pb2 import WorkerMessage
from shardline.worker.process.link import CoordinatorLink
from shardline.worker.step.results import PendingResult


def report_results(
    pending: SimpleQueue[tuple[PendingResult, Callable[[], None]]],
    link: CoordinatorLink,
    device: torch.device,
    sends_tokens: bool,
) -> None:
    """Send each step's result once it is ready. Its check raises if one of its all-reduces timed out."""
    if device.type == "cuda":
        torch.cuda.set_device(device)  # A new thread starts on GPU 0, and would open a context there.
    while True:
        step, check_sums = pending.get()
        result = step.wait()
        check_sums()
        if sends_tokens:
            link.send(WorkerMessage(result=result))
        link.finish_step(result.step_id, result.busy_seconds)
