"""Copying slices of a checkpoint to the device, a piece at a time, through a few pinned buffers."""

import math
import mmap
import os
import sys
import threading
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from ctypes import c_size_t, c_uint64, c_void_p
from io import FileIO
from itertools import cycle
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from shardline.errors import ConfigError
from shardline.worker.cuda_driver import call_driver
from shardline.worker.loading.reader import Slice

Copy = tuple[Tensor, Slice]  # The target and its source. Their shapes are the same, but perhaps not their dtypes.

THREADS = 8
PIECE_BYTES = 96 * 2**20  # A thread's task. Reading one takes far longer than Python's work on it.
BUFFER_BYTES = 6 * 2**20  # Larger ones fall out of the CPU's cache and fill slowly. With smaller, Python is the limit.


class Uploader:
    """The targets are filled once the `with` block has ended. After an error, none can be trusted."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._threads = device, ThreadPoolExecutor(THREADS)
        self._lanes: dict[int, _Lane] = {}

    def __enter__(self) -> "Uploader":
        self._wait_for_device()  # Queued work may still use the memory that the targets were given.
        return self

    def __exit__(self, *_: object) -> None:
        self._threads.shutdown(cancel_futures=True)
        self._wait_for_device()
        for lane in self._lanes.values():
            lane.close()

    def start(self, copies: list[Copy]) -> list[Future[None]]:
        """The caller must wait for each result."""
        return [self._threads.submit(self._copy, *piece) for copy in copies for piece in _cut(*copy, PIECE_BYTES)]

    def _copy(self, target: Tensor, source: Slice) -> None:
        if (thread := threading.get_ident()) not in self._lanes:
            self._lanes[thread] = _Lane(self._device)
        self._lanes[thread].copy(target, source)

    def _wait_for_device(self) -> None:
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)


class _Lane:
    """One thread's stream and two buffers: it fills one while the GPU empties the other."""

    def __init__(self, device: torch.device) -> None:
        self._stream, self._pinned = None, None
        if device.type == "cuda":
            torch.cuda.set_device(device)  # A new thread starts on GPU 0, and would open a context there.
            self._stream, self._pinned = torch.cuda.Stream(), _pin(2 * BUFFER_BYTES)  # type: ignore[no-untyped-call]
            torch.cuda.set_stream(self._stream)
        buffers = (np.empty(2 * BUFFER_BYTES, np.uint8) if self._pinned is None else self._pinned).reshape(2, -1)
        self._turns = cycle([(buffer.data, buffer.ctypes.data) for buffer in buffers])
        self._file: FileIO | None = None  # Its own, since Linux reads ahead for each open file.

    def copy(self, target: Tensor, source: Slice) -> None:
        assert target.shape == source.values.shape, "a raw copy would read on into the next tensor"
        same_bytes = source.values.flags.c_contiguous and target.is_contiguous() and target.dtype == source.torch_dtype
        if same_bytes and self._stream is not None and not torch.version.hip:
            self._copy_bytes(target, source, c_void_p(self._stream.cuda_stream))
        else:
            for part in _cut(target, source, BUFFER_BYTES):
                self._copy_values(*part)

    def _copy_bytes(self, target: Tensor, source: Slice, stream: c_void_p) -> None:
        """Not through torch, whose calls hold the interpreter for long once a read has emptied the core's cache."""
        first, total, offset = target.data_ptr(), target.nbytes, source.offset
        for start in range(0, total, BUFFER_BYTES):
            size, (buffer, address) = min(BUFFER_BYTES, total - start), next(self._turns)
            self._read(source.file, offset + start, buffer[:size])
            self._wait_for_other_buffer()
            copy = c_uint64(first + start), c_void_p(address), c_size_t(size)
            call_driver("cuMemcpyHtoDAsync_v2", *copy, stream, keep_interpreter=True)

    def _copy_values(self, target: Tensor, source: Slice) -> None:
        buffer, _ = next(self._turns)
        staged = np.ndarray(source.values.shape, source.values.dtype, buffer)
        if source.values.flags.c_contiguous:
            self._read(source.file, source.offset, buffer[: staged.nbytes])
        else:
            np.copyto(staged, source.values)
        self._wait_for_other_buffer()
        target.copy_(source._replace(values=staged).tensor(), non_blocking=True)

    def _wait_for_other_buffer(self) -> None:
        """It is filled next. Asking first keeps the interpreter, which waiting gives away."""
        if self._stream is not None and not self._stream.query():
            self._stream.synchronize()

    def close(self) -> None:
        """Once the device has emptied the buffers."""
        self._close_file()
        if self._pinned is not None:
            _call_cuda("cudaHostUnregister", self._pinned.ctypes.data)

    def _close_file(self) -> None:
        if self._file:
            self._file.close()
        self._file = None

    def _read(self, file: Path, offset: int, unfilled: memoryview) -> None:
        """Unlike reading a slice's mapped values, this takes no page faults."""
        try:
            if not self._file or self._file.name != file:
                self._close_file()
                self._file = FileIO(file)
            while unfilled:
                if not (count := os.preadv(self._file.fileno(), [unfilled], offset)):
                    raise ConfigError(f"{file} was cut short while it was being read. Download it again.")
                unfilled, offset = unfilled[count:], offset + count
        except OSError as error:
            raise ConfigError(f"Cannot read {file}: {error.strerror}.") from error


def _pin(size: int) -> NDArray[np.uint8]:
    """torch's pinned memory takes twice as long to get, and stays pinned after the load."""
    mapping = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    if sys.platform == "linux":
        with suppress(OSError):  # A kernel without huge pages is only slower.
            mapping.madvise(mmap.MADV_HUGEPAGE)
    memory = np.frombuffer(mapping, np.uint8)
    memory[:: mmap.PAGESIZE] = 0  # Or the driver would take the page faults, under its lock.
    _call_cuda("cudaHostRegister", memory.ctypes.data, size, 0)
    return memory


def _call_cuda(function: str, *arguments: int) -> None:
    torch.cuda.check_error(getattr(torch.cuda.cudart(), function)(*arguments))  # type: ignore[no-untyped-call]


def _cut(target: Tensor, source: Slice, most_bytes: int) -> Iterator[Copy]:
    """Into runs of rows, or of one row's values if that is too long."""
    values = source.values
    row_bytes = math.prod(values.shape[1:]) * values.itemsize
    if values.nbytes <= most_bytes:
        yield from [(target, source)] if values.size else []
    elif row_bytes > most_bytes:
        for row_target, row in zip(target, values, strict=True):
            yield from _cut(row_target, source._replace(values=row), most_bytes)
    else:
        rows = most_bytes // row_bytes
        for index, piece in enumerate(torch.split(target, rows)):
            yield piece, source._replace(values=values[index * rows : (index + 1) * rows])
