"""Telling checkpoints apart without reading all of them."""

import hashlib
import json
import os
from collections import defaultdict
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from shardline.checkpoint.headers import StoredTensor, read_headers, weight_files
from shardline.checkpoint.modules import embedding_files
from shardline.system.files import read_json_object, read_text, reading

_SAMPLES = 1024  # Shared among the tensors, each of which gets at least one.
_SAMPLE_BYTES = 4096
_WIDEST_GAP_BYTES = 16 * 2**20
_WHOLE_BYTES = 64 * 1024  # Norms, biases and most scales are read whole.
_ADVICE = " Download it again."
_THREADS = 8  # On a cold disk, the time goes to waiting for each read.


def config_digest(folder: Path) -> str:
    """A hash of config.json that ignores its formatting, and of what else decides an embedding model's vectors."""
    content = json.dumps(read_json_object(folder / "config.json"), sort_keys=True)
    content += "".join("".join(read_text(file).split()) for file in embedding_files(folder))
    return hashlib.sha256(content.encode()).hexdigest()


def weights_digest(folder: Path, skipped: Iterable[str] = ()) -> str:
    """A hash of each tensor's name, dtype, shape and values, sampled if it is large. The same on any host.

    It leaves out the `skipped` modules, which are never loaded.
    """
    prefixes = tuple(f"{module}." for module in skipped)
    tensors = {name: tensor for name, tensor in read_headers(folder).items() if not name.startswith(prefixes)}
    samples = max(1, _SAMPLES // max(1, len(tensors)))
    files: defaultdict[Path, dict[str, StoredTensor]] = defaultdict(dict)
    for name, tensor in tensors.items():
        files[tensor.file][name] = tensor
    with ThreadPoolExecutor(_THREADS) as threads:
        digests = threads.map(lambda file: _tensor_digests(file, files[file], samples), files)
        return hashlib.sha256(b"".join(sorted(digest for each in digests for digest in each))).hexdigest()


def files_stamp(folder: Path) -> str:
    """A hash of the weight files' sizes and mtimes. On one host, it catches a write that the samples miss."""
    with reading(folder, _ADVICE):
        stats = [(file.name, (stat := file.stat()).st_size, stat.st_mtime_ns) for file in weight_files(folder)]
    return hashlib.sha256(repr(stats).encode()).hexdigest()


def batch_record_digest(folder: Path) -> str:
    """A hash of each file's size and evenly spaced samples. Stored batch records hold it, so it must not change."""
    digest, files = hashlib.sha256(), weight_files(folder)
    samples, length = max(8, 256 // len(files)), 4096
    for file in files:
        with reading(file, _ADVICE), file.open("rb", buffering=0) as raw:
            size = file.stat().st_size
            digest.update(str(size).encode())
            for sample in range(samples):
                digest.update(os.pread(raw.fileno(), length, max(0, size - length) * sample // (samples - 1)))
    return digest.hexdigest()


def _tensor_digests(file: Path, tensors: dict[str, StoredTensor], samples: int) -> list[bytes]:
    digests = []
    with reading(file, _ADVICE), file.open("rb", buffering=0) as raw:
        for name, tensor in tensors.items():
            digest = hashlib.sha256(repr((name, tensor.dtype, tensor.shape)).encode())
            for length, offset in _reads(tensor.span, samples):
                digest.update(os.pread(raw.fileno(), length, offset))
            digests.append(digest.digest())
    return digests


def _reads(span: range, samples: int) -> list[tuple[int, int]]:
    """Each read's length and offset. They start from the end, where an embedding has the rows of added tokens."""
    if len(span) <= max(_WHOLE_BYTES, samples * _SAMPLE_BYTES):
        return [(len(span), span.start)]
    room, samples = len(span) - _SAMPLE_BYTES, max(samples, 1 + len(span) // _WIDEST_GAP_BYTES)
    return [(_SAMPLE_BYTES, span.start + room - room * sample // max(1, samples - 1)) for sample in range(samples)]
