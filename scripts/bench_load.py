"""How fast a checkpoint loads, against just reading its files: python scripts/bench_load.py FOLDER_WITH_CONFIG

It writes random weights of that config under TMPDIR, which must be on the disk that is to be measured.
"""

import argparse
import json
import math
import os
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import torch

from shardline.checkpoint.inventory import Inventory
from shardline.config.settings import Settings
from shardline.kernels.ops import Ops
from shardline.models.families import load_model_spec
from shardline.models.spec import ModelSpec
from shardline.worker.assembly import assemble
from shardline.worker.collectives import Group
from shardline.worker.device import claim_device, describe_device
from shardline.worker.loading import uploader
from shardline.worker.loading.reader import Reader
from shardline.worker.loading.weights import Weights

FILE_BYTES = 2 * 10**9
READ_BYTES = 8 * 2**20  # Not the loader's size: larger buffers read slower, which would flatter it.
PERIOD = 1_000_003  # Of the random values. A prime, so that a misplaced row shows.
DTYPES = {"BF16": torch.bfloat16, "F8_E4M3": torch.float8_e4m3fn, "F32": torch.float32}


class Listing(Inventory):
    """The dtype and shape of each tensor that a model asks for."""

    def __init__(self, spec: ModelSpec):
        super().__init__(None, spec.quantization)
        self.tensors = {}

    def claim(self, name, *shapes, **_):
        self.tensors[name] = ("BF16", shapes[0])

    def claim_projection(self, part, quantisable=True):
        encoding = super().claim_projection(part, quantisable)
        self.tensors[part.name] = ("F8_E4M3" if encoding else "BF16", part.shape)
        if encoding:
            self.tensors[f"{part.name}_scale_inv"] = ("F32", encoding.scheme.grid(part.shape))
        return encoding


def declare(spec: ModelSpec, device: torch.device, place: torch.device, inventory: Inventory) -> Weights:
    settings = Settings("", dtype="bfloat16", max_model_len=2)
    return assemble(settings, spec, 0, Group(), Ops(), describe_device(device), place, inventory)[1].weights


def write_checkpoint(folder: Path, tensors: dict) -> list[Path]:
    noise = {name: torch.randn(PERIOD).to(dtype).view(torch.uint8).numpy() for name, dtype in DTYPES.items()}
    headers, end = [], FILE_BYTES
    for name, (dtype, shape) in sorted(tensors.items()):
        if end >= FILE_BYTES:
            headers, end = [*headers, {}], 0
        start, end = end, end + math.prod(shape) * DTYPES[dtype].itemsize
        headers[-1][name] = {"dtype": dtype, "shape": shape, "data_offsets": (start, end)}

    def write(index: int, header: dict) -> Path:
        text = json.dumps(header).encode()
        text += b" " * (-len(text) % 8)
        with (path := folder / f"{index}.safetensors").open("wb") as file:
            file.write(len(text).to_bytes(8, "little") + text)
            for entry in header.values():
                (start, end), block = entry["data_offsets"], noise[entry["dtype"]]
                while start < end:
                    start += file.write(block[start % len(block) :][: end - start])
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


def check_and_clear(weights: Weights, files: list[Path]) -> None:
    """Compare some rows of every tensor with the mapped file. Then clear it, for the next load to fill."""
    reader = Reader(files)
    for target, source in (copy for loader in weights._loaders for copy in loader.load(reader)):
        rows = slice(None, None, max(1, (len(target) - 1) // 13))
        expected = source._replace(values=source.values[rows].copy()).tensor()
        assert torch.equal(target[rows].float().cpu(), expected.float()), "a loaded value is not the file's"
        target.view(torch.uint8).zero_()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--skip-cold", action="store_true", help="measure only with the files in the page cache")
    parser.add_argument("--layers", type=int, help="fewer than the model's, for a slow disk")
    parser.add_argument("--threads", type=int, nargs="+", default=[uploader.THREADS], help="for the loader")
    options = parser.parse_args()
    spec = load_model_spec(options.model, {"num_hidden_layers": options.layers} if options.layers else {})
    device, listing = claim_device("auto"), Listing(spec)
    declare(spec, device, torch.device("meta"), listing)
    with tempfile.TemporaryDirectory() as folder:
        began = time.perf_counter()
        files = write_checkpoint(Path(folder), listing.tensors)
        size = sum(file.stat().st_size for file in files)
        print(f"Wrote {size / 1e9:.1f} GB, {len(listing.tensors)} tensors, in {time.perf_counter() - began:.0f} s")
        weights = declare(spec, device, device, Inventory(Path(folder), spec.quantization))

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
                for label in ("loading",) if cold else ("loading", "loading again", "loading again"):
                    taken = seconds(cold, weights.load, lambda *_: None)  # It ends by waiting for the device.
                    check_and_clear(weights, files)
                    share = min(alone, together) / taken
                    print(f"{cache}: {label} onto {device} {rate(taken)}: {share:.0%} of reading", flush=True)


if __name__ == "__main__":
    main()
