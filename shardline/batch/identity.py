"""Everything that decides a job's results. A run may resume another only if all of it is the same."""

import hashlib
import os
from pathlib import Path
from typing import Any

from shardline.batch.options import Options
from shardline.files import read_text
from shardline.fingerprint import batch_record_digest, config_digest
from shardline.hub import locate
from shardline.model_spec import load_model_spec
from shardline.settings import Settings, flag_of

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
    "default_chat_template_kwargs",
    "generation_config",
    "override_generation_config",
    "seed",
    "tool_call_parser",
    "reasoning_parser",
    "exclude_tools_when_tool_choice_none",
)
_TEXT_FILES = ("generation_config.json", "tokenizer.json", "tokenizer_config.json", "chat_template.jinja")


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
                identity[flag_of(name)] = getattr(settings, name)
        if (template := settings.chat_template) is not None:
            text = read_text(Path(template)) if os.path.isfile(template) else template
            identity["--chat-template"] = _digest(text)
        if (folder := settings.generation_config) not in ("auto", "vllm"):
            identity["--generation-config"] = _digest(read_text(Path(folder, "generation_config.json")))
    return identity


def _digest(text: str) -> str:
    return f"sha256:{hashlib.sha256(text.encode(errors='replace')).hexdigest()}"


def _model_name(model: str) -> str:
    """A folder is known by its contents, however its path is spelt."""
    return "a local folder" if Path(model).expanduser().is_dir() else model


def _checkpoint(settings: Settings) -> str:
    source = locate(settings.model, settings.revision)
    load_model_spec(source.folder, settings.hf_overrides, settings.quantization)
    if source.repo is not None:
        return source.folder.name  # The commit.
    digest = hashlib.sha256(config_digest(source.folder).encode())
    for name in _TEXT_FILES:
        if (source.folder / name).exists():
            digest.update(read_text(source.folder / name).encode())
    if settings.load_format != "dummy" and any(source.folder.glob("*.safetensors")):  # Only the workers need them.
        digest.update(batch_record_digest(source.folder).encode())
    return f"sha256:{digest.hexdigest()}"
