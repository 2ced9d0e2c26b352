"""Whatever the pieces, the device ends up with what safetensors reads from the file."""

import ctypes
import os
import time

import pytest
import torch
from safetensors.torch import load_file, save_file

from shardline.checkpoint.formats import Quantization
from shardline.checkpoint.formats.fp8 import Fp8, Scheme
from shardline.checkpoint.headers import read_headers
from shardline.checkpoint.inventory import Inventory
from shardline.checkpoint.tensors import Linear, Part, Plain
from shardline.errors import ConfigError
from shardline.worker.loading import uploader
from shardline.worker.loading.reader import Reader
from shardline.worker.loading.weights import Weights

DTYPES = {"same": torch.bfloat16, "wider": torch.float32, "other": torch.float16, "fp8": torch.float8_e4m3fn}


@pytest.mark.parametrize(
    ("device", "shape", "buffer_bytes"),
    [
        ("cpu", (256, 384), 1000),  # Less than some rows.
        ("cpu", (256, 384), 10_000),
        ("cpu", (256, 384), uploader.BUFFER_BYTES),
        pytest.param("cuda:0", (2048, 3072), 100_000, marks=pytest.mark.gpu),
        pytest.param("cuda:0", (2048, 3072), uploader.BUFFER_BYTES, marks=pytest.mark.gpu),
    ],
)
@pytest.mark.parametrize("transposed", [False, True])
def test_slices_of_every_kind_equal_the_files(tmp_path, monkeypatch, device, shape, buffer_bytes, transposed):
    monkeypatch.setattr(uploader, "BUFFER_BYTES", buffer_bytes)
    monkeypatch.setattr(uploader, "PIECE_BYTES", buffer_bytes * 5 // 2)
    (rows, columns), generator = shape, torch.Generator().manual_seed(0)
    scales = torch.rand(2, rows // 128, columns // 128, generator=generator)
    for name, dtype in DTYPES.items():
        tensors = {name: torch.randn(2, *shape, generator=generator).to(dtype)}
        tensors |= {"fp8_scale": scales} if name == "fp8" else {}
        tensors = {key: each.mT.contiguous() if transposed else each for key, each in tensors.items()}
        save_file(tensors, tmp_path / f"{name}.safetensors")
    inventory = Inventory(tmp_path, Quantization((Fp8((Scheme(128, 128, "dynamic"),)),)))
    weights, loaded, progress = Weights(torch.device(device), torch.bfloat16, inventory), [], []
    every_row, every_column = range(rows), range(columns)
    cuts = [(every_row, every_column), (every_row[128:], every_column), (every_row, every_column[128:256])]
    for name in DTYPES:
        for held in (*cuts, (range(0), every_column)):
            experts = [[Part(name, (2, *shape), *held, (expert,), transposed)] for expert in range(2)]
            loaded.append((name, held, weights.declare({name: Linear(experts, [1, 0])})[name].values))
    weights.load(lambda *both: progress.append(both))
    for name, (held_rows, held_columns), values in loaded:
        stored = load_file(tmp_path / f"{name}.safetensors")[name].to(device).to(values.dtype).float().flip(0)
        stored = stored.mT if transposed else stored
        expected = stored[:, held_rows.start : held_rows.stop, held_columns.start : held_columns.stop]
        assert torch.equal(values.float(), expected), (name, held_rows, held_columns)
    assert progress == sorted(progress) and progress[-1] == (weights.bytes, weights.bytes)


def copy_out(file, target, meanwhile=lambda: None):
    source = Reader(read_headers(file.parent)).slice("tensor", range(len(target)))
    meanwhile()
    with uploader.Uploader(target.device) as copier:
        for piece in copier.start([(target, source)]):
            piece.result()


@pytest.fixture
def file(tmp_path):
    save_file({"tensor": torch.arange(5000.0)}, tmp_path / "model.safetensors")
    return tmp_path / "model.safetensors"


def test_a_strided_targets_neighbours_are_left_alone(file):
    pairs = torch.full((5000, 2), -1.0)
    copy_out(file, pairs[:, 0])
    assert torch.equal(pairs[:, 0], torch.arange(5000.0)) and (pairs[:, 1] == -1).all()


def test_a_target_longer_than_its_source_is_refused(file):
    with pytest.raises(AssertionError, match="next tensor"):
        copy_out(file, torch.zeros(5001))


class LazyStream:
    """Copies nothing until it is waited for."""

    cuda_stream = 1

    def __init__(self):
        self.queued = []

    def call_driver(self, function, target, source, size, stream, **_):
        assert (function, stream.value) == ("cuMemcpyHtoDAsync_v2", self.cuda_stream)
        self.queued.append((target.value, source.value, size.value))

    def query(self):
        return not self.queued

    def synchronize(self):
        while self.queued:
            ctypes.memmove(*self.queued.pop(0))


@pytest.mark.skipif(torch.version.hip is not None, reason="ROCm's copies go through torch")
def test_a_buffer_is_not_refilled_while_its_copy_is_queued(file, monkeypatch):
    monkeypatch.setattr(uploader, "BUFFER_BYTES", 4096)
    lane, source = (
        uploader._Lane(torch.device("cpu")),
        Reader(read_headers(file.parent)).slice("tensor", range(7, 5000)),
    )
    lane._stream = stream = LazyStream()
    monkeypatch.setattr(uploader, "call_driver", stream.call_driver)
    before, converted, after = torch.zeros(4995), torch.zeros(4993, dtype=torch.float64), torch.zeros(4995)
    for target in (before[1:-1], converted, after[1:-1]):
        for batch in uploader._batch([(target, source)]):
            lane.copy(batch)
    assert stream.queued
    stream.synchronize()
    lane.close()
    assert converted.tolist() == list(range(7, 5000))
    assert before.tolist() == after.tolist() == [0, *range(7, 5000), 0]


@pytest.mark.gpu
@pytest.mark.parametrize("step", [1, 2], ids=["bytes", "values"])
def test_a_buffer_is_not_refilled_before_a_slow_gpu_has_emptied_it(file, monkeypatch, step):
    preadv, target = os.preadv, torch.zeros(5000 * step, device="cuda:0")[::step]
    monkeypatch.setattr(uploader, "BUFFER_BYTES", 4096)
    monkeypatch.setattr(os, "preadv", lambda *args: torch.cuda._sleep(10**8) or preadv(*args))  # In the lane's stream.
    copy_out(file, target)
    assert torch.equal(target.cpu(), torch.arange(5000.0))


def test_a_read_that_returns_early_is_continued(file, monkeypatch):
    preadv, target = os.preadv, torch.zeros(5000)
    monkeypatch.setattr(os, "preadv", lambda descriptor, views, offset: preadv(descriptor, [views[0][:999]], offset))
    copy_out(file, target)
    assert torch.equal(target, torch.arange(5000.0))


@pytest.mark.parametrize(
    ("harm", "message"), [(lambda file: os.truncate(file, 9000), "was cut short"), (os.remove, "Cannot read")]
)
def test_a_file_that_changes_during_the_load_is_named(file, harm, message):
    with pytest.raises(ConfigError, match=message) as caught:
        copy_out(file, torch.zeros(5000), lambda: harm(file))
    assert str(file) in str(caught.value)


def test_an_error_ends_the_load_before_the_rest_is_prepared(tmp_path, monkeypatch):
    tensors = {f"tensor{index}": torch.zeros(4) for index in range(200)}
    save_file(tensors, tmp_path / "model.safetensors")
    weights, prepared = Weights(torch.device("cpu"), torch.float32, Inventory(tmp_path)), []
    weights.declare({name: Plain({name: (4, range(4))}) for name in tensors})
    start = uploader.Uploader.start
    monkeypatch.setattr(uploader.Uploader, "start", lambda *args: prepared.append(time.sleep(0.02)) or start(*args))
    monkeypatch.setattr(os, "preadv", lambda *_: 0)
    with pytest.raises(ConfigError, match="was cut short"):
        weights.load(lambda *_: None)
    assert len(prepared) < len(tensors)
