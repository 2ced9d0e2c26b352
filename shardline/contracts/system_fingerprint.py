"""What decides a server's answers besides the request, and its digest: OpenAI's `system_fingerprint`."""

import hashlib
import json
import os
from pathlib import Path
from typing import Any

from shardline.checkpoint.fingerprint import config_digest
from shardline.checkpoint.hub import ModelSource
from shardline.config.flags import flag_of
from shardline.config.settings import Settings
from shardline.system.files import read_text

# The others, such as -tp, change only the speed and the rounding, so a batch job may resume on other hardware.
_DECIDING_SETTINGS = (
    "hf_overrides",
    "convert",
    "pooler_config",
    "load_format",
    "dtype",
    "quantization",
    "kv_cache_dtype",
    "skip_tokenizer_init",
    "default_chat_template_kwargs",
    "generation_config",
    "override_generation_config",
    "seed",
    "tool_call_parser",
    "reasoning_parser",
    "exclude_tools_when_tool_choice_none",
    "mm_processor_kwargs",
)
_TEXT_FILES = (
    *("generation_config.json", "tokenizer*", "vocab.json", "merges.txt", "*_tokens.json", "special_tokens_map.json"),
    *("chat_template.*", "additional_chat_templates/*.jinja", "*processor_config.json"),
)


def deciding_settings(settings: Settings) -> dict[str, Any]:
    """Those that are not at their defaults, by flag. A file is known by its contents."""
    defaults = Settings(settings.model)
    changed = [name for name in _DECIDING_SETTINGS if getattr(settings, name) != getattr(defaults, name)]
    values = {flag_of(name): getattr(settings, name) for name in changed}
    if (template := settings.chat_template) is not None:
        values["--chat-template"] = _digest(read_text(Path(template)) if os.path.isfile(template) else template)
    if (folder := settings.generation_config) not in ("auto", "vllm"):
        values["--generation-config"] = _digest(read_text(Path(folder, "generation_config.json")))
    return values


def setup_digest(settings: Settings, source: ModelSource) -> str:
    """Of everything but the weights, which a coordinator may learn only from its first worker."""
    folder = source.folder
    texts = [folder.name]  # The commit. Which of its files are in the cache differs between hosts.
    if source.repo is None:
        files = sorted(file for name in _TEXT_FILES for file in folder.glob(name) if os.access(file, os.R_OK))
        texts = [hashlib.sha256(file.read_bytes()).hexdigest() for file in files if file.is_file()]
    return _digest(json.dumps([config_digest(folder), texts, deciding_settings(settings)], sort_keys=True))


def system_fingerprint(setup: str, weights_digest: str | None) -> str:
    """Batch records store it, so a change to what it covers needs a new version of them."""
    return f"fp_{hashlib.sha256(f'{setup}{weights_digest}'.encode()).hexdigest()[:16]}"


def adapter_fingerprint(base: str, digest: bytes) -> str:
    return system_fingerprint(base, digest.hex())


def _digest(text: str) -> str:
    return f"sha256:{hashlib.sha256(text.encode(errors='replace')).hexdigest()}"
