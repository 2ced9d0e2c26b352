"""How fast a checkpoint loads, against just reading its files: python scripts/bench_load.py FOLDER_WITH_CONFIG

It writes random weights of that config under TMPDIR, which must be on the disk that is to be measured.
"""

import argparse
import gc
import json
import math
import os
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import torch

from shardline.checkpoint.formats.w4 import W4
from shardline.checkpoint.headers import ITEM_BYTES
from shardline.checkpoint.inventory import Inventory
from shardline.config.settings import Settings
from shardline.kernels.ops import Ops
from shardline.models.families import load_model_spec
from shardline.models.spec import ModelSpec
from shardline.worker.assembly import assemble
from shardline.worker.collectives import Group
from shardline.worker.device import claim_device, describe_device
from shardline.worker.loading import uploader
from shardline.worker.loading.formats.w4 import W4Loader
from shardline.worker.loading.reader import TORCH_DTYPES, Reader
from shardline.worker.loading.weights import Weights

FILE_BYTES = 2 * 10**9
READ_BYTES = 8 * 2**20  # Not the loader's size: larger buffers read slower, which would flatter it.
PERIOD = 1_000_003  # Of the random values. A prime, so that a misplaced row shows.


class Listing(Inventory):
    """The dtype and shape of each tensor that a model asks for."""

    def __init__(self, spec: ModelSpec):
        super().__init__(None, spec.quantization)
        self.tensors, self.contents = {}, {}  # The latter has the bytes of those that cannot be random.

    def claim(self, name, *shapes, **_):
        self.tensors[name] = ("BF16", shapes[0])

    def claim_projection(self, part, quantisable=True):
        encoding = super().claim_projection(part, quantisable)
        if not encoding:
            self.tensors[part.name] = ("BF16", part.shape)
        elif isinstance(encoding.format, W4):
            del self.tensors[part.name]
            self._add_w4(part, encoding.scheme)
        else:
            self.tensors[part.name] = ("F8_E4M3", part.shape)
            self.tensors[f"{part.name}_scale_inv"] = ("F32", encoding.scheme.grid(part.shape))
            if encoding.scheme.activations == "static":
                self.tensors[part.sibling("input_scale")] = ("F32", ())
        self._encodings.pop(part.name)  # Or a second claim would not list it again.
        return encoding

    def _add_w4(self, part, scheme):
        layout, (outputs, inputs) = scheme.layout, part.shape
        roles = {"codes": (layout.codes, layout.code_dtype), "scales": (layout.scales, scheme.scale_dtype)}
        if scheme.zero_points or layout.inputs_first:
            roles["zeros"] = (layout.zeros, "I32")
        for role, (suffix, dtype) in roles.items():
            runs = scheme.slices(role, part.shape, range(outputs), range(inputs))
            self.tensors[part.sibling(suffix)] = (dtype, tuple(map(len, runs)))
        if layout.tensor_scale:
            self.tensors[part.sibling(layout.tensor_scale)] = ("F32", ())
        if layout.inputs_first and not scheme.zero_points:
            self.contents[part.sibling(layout.zeros)] = bytes([0x11 * (8 - layout.zero_offset)]) * 2**12
        if layout.zero_offset:
            self.tensors[part.sibling("g_idx")] = ("I32", (inputs,))
            self.contents[part.sibling("g_idx")] = (np.arange(inputs, dtype="i4") // (scheme.group or inputs)).tobytes()


def declare(spec: ModelSpec, device: torch.device, place: torch.device, inventory: Inventory) -> Weights:
    settings = Settings("", dtype="bfloat16", max_model_len=2)
    return assemble(settings, spec, 0, Group(), Ops(), describe_device(device), place, inventory)[1].weights


def write_checkpoint(folder: Path, tensors: dict, contents: dict) -> list[Path]:
    """Ordered as safetensors does it: a file has a run of names, sorted by the size of their dtypes."""
    noise = {
        name: (1 + 100 * torch.rand(PERIOD)).to(dtype).view(torch.uint8).numpy() for name, dtype in TORCH_DTYPES.items()
    }
    headers, end = [], FILE_BYTES
    for name, (dtype, shape) in sorted(tensors.items()):
        if end >= FILE_BYTES:
            headers, end = [*headers, {}], 0
        end += math.prod(shape) * ITEM_BYTES[dtype]
        headers[-1][name] = {"dtype": dtype, "shape": shape}

    def write(index: int, header: dict) -> Path:
        header, end = dict(sorted(header.items(), key=lambda item: -ITEM_BYTES[item[1]["dtype"]])), 0
        for entry in header.values():
            entry["data_offsets"] = (end, end := end + math.prod(entry["shape"]) * ITEM_BYTES[entry["dtype"]])
        text = json.dumps(header).encode()
        text += b" " * (-len(text) % 8)
        with (path := folder / f"{index}.safetensors").open("wb") as file:
            file.write(len(text).to_bytes(8, "little") + text)
            for name, entry in header.items():
                (start, end), block = entry["data_offsets"], contents.get(name, noise[entry["dtype"]])
                while start < end:
                    start += file.write(block[0 if name in contents else start % len(block) :][: end - start])
        return path

    with ThreadPoolExecutor(16) as threads:
        return list(threads.map(write, range(len(headers)), headers))


def read(files: list[Path], threads: int) -> None:
    """Each thread takes an equal run of every file, into one buffer."""

    def read_share(index: int) -> None:
        buffer = torch.empty(READ_BYTES, dtype=torch.uint8).numpy()
        for path in files:
            start, end = (path.stat().st_size * edge // threads for edge in (index, index + 1))
            with path.open("rb", buffering=0) as file:
                while start < end:
                    start += os.preadv(file.fileno(), [buffer[: end - start]], start)

    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(read_share, range(threads)))


def drop_from_cache(files: list[Path]) -> None:
    for path in files:
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def check(weights: Weights) -> None:
    """Compare some rows of every copied tensor with the mapped file, and of a 4-bit matrix's last projection."""
    reader = Reader(weights.inventory.stored)
    for loader in weights._loaders:
        if isinstance(loader, W4Loader):
            (part, encoding), matrix = loader._encoded.held[-1], loader.matrix
            held = (matrix.expert(-1) if matrix.values.ndim == 3 else matrix).dequantise(torch.float32)
            expected = loader.dequantise(reader, part._replace(rows=part.rows[-16:]), encoding, held.device)
            assert torch.allclose(held[-16:], expected, rtol=1e-6, atol=1e-6 * expected.abs().max())
            continue
        for target, source in loader.load(reader):
            rows = slice(None, None, max(1, (len(target) - 1) // 13))
            expected = source.tensor()[rows]
            assert torch.equal(target[rows].float().cpu(), expected.float()), "a loaded value is not the file's"
            target.view(torch.uint8).zero_()  # The next load may be given the same memory.


def load(weights: Weights) -> None:
    weights.load(lambda *_: None)
    if weights.device.type == "cuda":
        torch.cuda.synchronize()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--skip-cold", action="store_true", help="measure only with the files in the page cache")
    parser.add_argument("--layers", type=int, help="fewer than the model's, for a slow disk")
    parser.add_argument("--threads", type=int, nargs="+", default=[uploader.THREADS], help="for the loader")
    options = parser.parse_args()
    gc.disable()  # As while a worker starts.
    spec = load_model_spec(options.model, {"num_hidden_layers": options.layers} if options.layers else {})
    device, listing = claim_device("auto"), Listing(spec)
    declare(spec, device, torch.device("meta"), listing)
    with tempfile.TemporaryDirectory() as folder:
        began = time.perf_counter()
        files = write_checkpoint(Path(folder), listing.tensors, listing.contents)
        size = sum(file.stat().st_size for file in files)
        print(f"Wrote {size / 1e9:.1f} GB, {len(listing.tensors)} tensors, in {time.perf_counter() - began:.0f} s")

        def seconds(cold: bool, work: Callable, *arguments) -> float:
            if cold:
                drop_from_cache(files)
            before, start = psutil.Process().io_counters().read_bytes, time.perf_counter()
            work(*arguments)
            taken = time.perf_counter() - start
            from_disk = psutil.Process().io_counters().read_bytes - before
            assert not cold or from_disk > 0.9 * size, "the files stayed in memory: put TMPDIR on a disk"
            return taken

        def rate(taken: float) -> str:
            return f"{taken:.2f} s, {size / taken / 1e9:.1f} GB/s"

        for cache in ("warm",) if options.skip_cold else ("warm", "cold"):
            cold = cache == "cold"
            print(f"{cache}: reading on 1 thread {rate(alone := seconds(cold, read, files, 1))}", flush=True)
            for threads in options.threads:
                uploader.THREADS = threads
                together = min(seconds(cold, read, files, threads) for _ in range(1 if cold else 3))
                print(f"{cache}: reading on {threads} threads {rate(together)}", flush=True)
                for _ in range(1 if cold else 3):
                    began = time.perf_counter()
                    weights = declare(spec, device, device, Inventory(Path(folder), spec.quantization))
                    claiming = time.perf_counter() - began
                    taken, reading = seconds(cold, load, weights), min(alone, together)
                    print(
                        f"{cache}: loading onto {device} {rate(taken)}: {reading / taken:.0%} of reading, or "
                        f"{reading / (taken + claiming):.0%} with {claiming:.2f} s of headers and claims",
                        flush=True,
                    )
                    check(weights)
                    del weights
                    gc.collect()


if __name__ == "__main__":
    main()
