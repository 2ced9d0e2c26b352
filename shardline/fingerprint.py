"""Telling checkpoints apart in milliseconds, however large they are."""

import hashlib
import json
from pathlib import Path

from shardline.checkpoint import weight_files
from shardline.errors import ConfigError
from shardline.files import read_json_object

_SAMPLES = 256
_LEAST_SAMPLES_A_FILE = 8
_SAMPLE_BYTES = 4096


def config_digest(folder: Path) -> str:
    """Of the content, not of its formatting or line endings."""
    content = json.dumps(read_json_object(folder / "config.json"), sort_keys=True)
    return hashlib.sha256(content.encode()).hexdigest()


def weights_digest(folder: Path) -> str:
    """Of each file's size and of samples from all over it: a fine-tune has the same headers as its base."""
    digest, files = hashlib.sha256(), weight_files(folder)
    samples = max(_LEAST_SAMPLES_A_FILE, _SAMPLES // len(files))
    for file in files:
        try:
            size = file.stat().st_size
            digest.update(str(size).encode())
            with file.open("rb", buffering=0) as raw:
                for sample in range(samples):
                    raw.seek(max(0, size - _SAMPLE_BYTES) * sample // (samples - 1))
                    digest.update(raw.read(_SAMPLE_BYTES))
        except OSError as error:
            raise ConfigError(f"Cannot read the weight file {file}: {error.strerror}. Download it again.") from error
    return digest.hexdigest()
