"""Everything that decides a job's results. A run may resume another only if all of it is the same."""

import hashlib
import os
from pathlib import Path
from typing import Any

from shardline.batch.options import Options
from shardline.errors import ConfigError
from shardline.files import read_text
from shardline.hub import locate
from shardline.model_spec import load_model_spec
from shardline.settings import Settings

# The others, such as -tp, change only the speed and the rounding, so a job may resume on other hardware.
_DECIDING_SETTINGS = (
    "served_model_name",
    "hf_overrides",
    "load_format",
    "dtype",
    "quantization",
    "kv_cache_dtype",
    "skip_tokenizer_init",
    "max_model_len",
)
_MODEL_FILES = (".safetensors", ".json", ".jinja")
_SAMPLES, _SAMPLE_BYTES = 64, 2**14


def job_identity(options: Options, input_digest: str) -> dict[str, Any]:
    """Keyed by what an error calls each thing. Raises ConfigError for a model that cannot be served."""
    settings = options.settings
    identity: dict[str, Any] = {
        "model": settings.model if options.endpoint else _model_name(settings.model),
        "input": f"sha256:{input_digest}",
        "--max-tokens": options.max_tokens,
        "--temperature": options.temperature,
        "server": "--endpoint" if options.endpoint else "its own",
    }
    if options.endpoint is None:
        defaults = Settings(settings.model)
        identity["checkpoint"] = _checkpoint(settings)
        for name in _DECIDING_SETTINGS:
            if getattr(settings, name) != getattr(defaults, name):
                identity[f"--{name.replace('_', '-')}"] = getattr(settings, name)
        if (template := settings.chat_template) is not None:
            text = read_text(Path(template)) if os.path.isfile(template) else template
            identity["--chat-template"] = f"sha256:{hashlib.sha256(text.encode(errors='replace')).hexdigest()}"
    return identity


def _model_name(model: str) -> str:
    """A folder is known by its contents, however its path is spelt."""
    return "a local folder" if Path(model).expanduser().is_dir() else model


def _checkpoint(settings: Settings) -> str:
    source = locate(settings.model, settings.revision)
    load_model_spec(source.folder, settings.hf_overrides, settings.quantization)
    if source.repo is not None:
        return source.folder.name  # The commit.
    digest = hashlib.sha256()
    for path in sorted(source.folder.iterdir()):
        if path.suffix in _MODEL_FILES and not path.name.startswith("."):
            try:
                digest.update(os.fsencode(path.name) + _sample(path))
            except OSError as error:
                raise ConfigError(f"Cannot read {path}: {error.strerror}.") from error
    return f"sha256:{digest.hexdigest()}"


def _sample(path: Path) -> bytes:
    """All of a small file. Of weights, which would take minutes to hash, pieces from end to end."""
    size = path.stat().st_size
    with path.open("rb") as file:
        starts = range(0, size, max(_SAMPLE_BYTES, size // _SAMPLES))
        return str(size).encode() + b"".join(os.pread(file.fileno(), _SAMPLE_BYTES, start) for start in starts)
