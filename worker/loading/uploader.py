"""Copying slices of a checkpoint to the device, a batch at a time, through a few pinned buffers."""

import os
import threading
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from ctypes import c_size_t, c_uint64, c_void_p, memmove
from dataclasses import dataclass, field
from io import FileIO
from itertools import cycle
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from shardline.checkpoint.headers import ITEM_BYTES
from shardline.errors import ConfigError
from shardline.worker.cuda_driver import call_driver
from shardline.worker.loading.reader import Slice
from shardline.worker.pinning import map_memory, pin, unpin

Copy = tuple[Tensor, Slice]  # The target and its source. Their shapes are the same, but perhaps not their dtypes.

THREADS = 8
PIECE_BYTES = 96 * 2**20  # A thread's task. Reading one takes far longer than Python's work on it.
BUFFER_BYTES = 6 * 2**20  # Larger ones fall out of the CPU's cache and fill slowly. With smaller, Python is the limit.
_GAP_BYTES = 2**16  # Reading this much between two slices costs less than a second call.


@dataclass
class _Batch:
    """The copies that share one buffer. An MoE's tensors are small, and each call lets other threads in."""

    copies: list[tuple[Tensor, Slice, int]] = field(default_factory=list)  # With the source's place in the buffer.
    reads: list[tuple[Path, int, int, int]] = field(default_factory=list)  # A file, an offset, a place and its end.


class Uploader:
    """After an error, no target can be trusted."""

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
        """The targets are filled once the caller has waited for each result."""
        batches, count = list(_batch(copies)), PIECE_BYTES // BUFFER_BYTES
        return [self._threads.submit(self._copy, batches[at : at + count]) for at in range(0, len(batches), count)]

    def _copy(self, batches: list[_Batch]) -> None:
        if (thread := threading.get_ident()) not in self._lanes:
            self._lanes[thread] = _Lane(self._device)
        for batch in batches:
            self._lanes[thread].copy(batch)
        self._lanes[thread].wait()

    def _wait_for_device(self) -> None:
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)


class _Lane:
    """One thread's stream and two buffers: it fills one while the GPU empties the other."""

    def __init__(self, device: torch.device) -> None:
        self._stream, self._pinned = None, None
        if device.type == "cuda":
            torch.cuda.set_device(device)  # A new thread starts on GPU 0, and would open a context there.
            self._stream, self._pinned = torch.cuda.Stream(), pin(map_memory(2 * BUFFER_BYTES))  # type: ignore[no-untyped-call]
            torch.cuda.set_stream(self._stream)
        buffers = (np.empty(2 * BUFFER_BYTES, np.uint8) if self._pinned is None else self._pinned).reshape(2, -1)
        self._turns = cycle([(buffer, buffer.ctypes.data) for buffer in buffers])
        self._file: FileIO | None = None  # Its own, since Linux reads ahead for each open file.

    def copy(self, batch: _Batch) -> None:
        buffer, address = next(self._turns)
        for file, offset, start, end in batch.reads:
            self._read(file, offset, buffer.data[start:end])
        for _, source, at in batch.copies:
            if source.strides:
                np.copyto(source._replace(content=buffer, offset=at, strides=None).values, source.values)
        self.wait()  # For the other buffer, which is filled next.
        stream = None if self._stream is None else c_void_p(self._stream.cuda_stream)
        for target, source, at in batch.copies:
            if target.dtype != source.torch_dtype or not target.is_contiguous() or torch.version.hip:
                target.copy_(source._replace(content=buffer, offset=at, strides=None).tensor(), non_blocking=True)
            elif stream is None:
                memmove(target.data_ptr(), address + at, source.nbytes)
            else:  # Not through torch, whose calls hold the interpreter for long once a read has emptied the cache.
                copy = c_uint64(target.data_ptr()), c_void_p(address + at), c_size_t(source.nbytes)
                call_driver("cuMemcpyHtoDAsync_v2", *copy, stream, keep_interpreter=True)

    def wait(self) -> None:
        """Until its copies have arrived. Asking first keeps the interpreter, which waiting gives away."""
        if self._stream is not None and not self._stream.query():
            self._stream.synchronize()

    def close(self) -> None:
        """Once the device has emptied the buffers."""
        self._close_file()
        if self._pinned is not None:
            unpin(self._pinned)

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


def _batch(copies: list[Copy]) -> Iterator[_Batch]:
    """In the files' order, so that neighbours are read together."""
    pieces: list[Copy] = []
    for copy in copies:
        assert copy[0].shape == copy[1].shape, "a raw copy would run on into the next tensor"
        if (strides := copy[1].strides) and len(strides) == 2 and strides[0] < strides[1]:
            copy = copy[0].T, _as_stored(copy[1])  # The device transposes far faster than the host.
        pieces += [copy] if 0 < copy[1].nbytes <= BUFFER_BYTES else _cut(*copy)
    pieces.sort(key=lambda copy: (id(copy[1].file), copy[1].offset))
    batch, used, read_file, read_end = _Batch(), 0, None, 0
    for target, source in pieces:
        file, _, offset, dtype, _, size, strides = source
        gap = offset - read_end
        joins = file is read_file and not strides and 0 <= gap <= _GAP_BYTES and (used + gap) % ITEM_BYTES[dtype] == 0
        at = used + (gap if joins else -used % 16)
        if at + size > BUFFER_BYTES:
            yield batch
            batch, at, joins = _Batch(), 0, False
        used, read_file, read_end = at + size, None if strides else file, offset + size
        batch.copies.append((target, source, at))
        if joins:
            batch.reads[-1] = (*batch.reads[-1][:3], used)
        elif not strides:
            batch.reads.append((file, offset, at, used))
    if batch.copies:
        yield batch


def _as_stored(transposed: Slice) -> Slice:
    values = transposed.values.T
    return transposed._replace(shape=values.shape, strides=None if values.flags.c_contiguous else values.strides)


def _cut(target: Tensor, source: Slice) -> Iterator[Copy]:
    """Into runs of rows that fit a buffer, or of one row's values if that is too long."""
    if source.nbytes <= BUFFER_BYTES:
        yield from [(target, source)] if source.nbytes else []
    elif rows := BUFFER_BYTES // (source.nbytes // len(target)):
        for index, piece in enumerate(torch.split(target, rows)):
            yield piece, source.cut(slice(index * rows, (index + 1) * rows))
    else:
        for index, row in enumerate(target):
            yield from _cut(row, source.cut(index))
