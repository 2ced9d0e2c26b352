"""A torch profiler trace of the step loop, taken while it serves."""

import gzip
import tempfile
import time
from pathlib import Path

import torch
from torch.profiler import ProfilerActivity

from shardline.v1.worker_pb2 import Trace

_MOST_PASSES = 200  # Writing the trace stalls the gang, for longer the more it holds.


class Tracing:
    """Starts when it is made. Use it on the thread that runs the steps."""

    def __init__(self, seconds: float, device: torch.device) -> None:
        self.passes = 0
        self._profiler = torch.profiler.profile(
            activities=[ProfilerActivity.CPU, *([ProfilerActivity.CUDA] if device.type == "cuda" else [])]
        )
        self._error = ""
        try:
            self._profiler.start()
        except RuntimeError as error:
            self._error = str(error)
        self._deadline = time.monotonic() + seconds

    @property
    def seconds_left(self) -> float:
        return 0 if self._error or self.passes >= _MOST_PASSES else max(0, self._deadline - time.monotonic())

    def finish(self) -> Trace:
        """Stop and export. A failure is reported in the trace, and does not end the gang."""
        if self._error:
            return Trace(error=self._error)
        try:
            self._profiler.stop()
            with tempfile.TemporaryDirectory() as folder:
                file = Path(folder, "trace.json")
                self._profiler.export_chrome_trace(str(file))
                return Trace(content=gzip.compress(file.read_bytes(), compresslevel=1))
        except (OSError, RuntimeError) as error:
            return Trace(error=str(error))
