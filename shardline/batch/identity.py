"""What decides a job's results and is known before its server starts. A resumed run must match all of it."""

import hashlib
from typing import Any

from shardline.batch.inputs import Survey
from shardline.batch.options import Options
from shardline.checkpoint.fingerprint import batch_record_digest, config_digest
from shardline.checkpoint.hub import fetch_adapter, is_folder, locate
from shardline.checkpoint.peft import adapter_digest
from shardline.config.flags import flag_of
from shardline.config.settings import Settings
from shardline.contracts.system_fingerprint import deciding_settings
from shardline.errors import ConfigError
from shardline.models.families import spec_for
from shardline.system.files import read_text

_TEXT_FILES = ("generation_config.json", "tokenizer.json", "tokenizer_config.json", "chat_template.jinja")


def job_identity(options: Options, input_digest: str, survey: Survey | None = None) -> dict[str, Any]:
    """The keys are the names that a mismatch is reported by. Raises ConfigError for a model that cannot be served."""
    settings = options.settings
    is_local = not options.endpoint and is_folder(settings.model)  # Known by its contents.
    identity: dict[str, Any] = {
        "model": "a local folder" if is_local else settings.model,
        "input": f"sha256:{input_digest}",
        "--max-tokens": options.max_tokens,
        "--temperature": options.temperature,
        "server": "--endpoint" if options.endpoint else "its own",
    }
    if options.endpoint is None:
        identity |= {"checkpoint": _checkpoint(settings, survey), **deciding_settings(settings)}
        for name in ("served_model_name", "max_model_len"):
            if value := getattr(settings, name):
                identity[flag_of(name)] = value
        for name, source in settings.adapter_sources.items():
            identity[f"--lora-modules {name}"] = f"sha256:{adapter_digest(fetch_adapter(source)).hex()}"
    return identity


def _checkpoint(settings: Settings, survey: Survey | None) -> str:
    source = locate(settings.model, settings.revision)
    spec = spec_for(source.folder, settings)
    if survey and spec.pooler and not survey.pooling_rows:
        raise ConfigError(f"{settings.model} is a pooling model. Give each row 'input', or 'query' and 'documents'.")
    if survey and not spec.pooler and not survey.generating_rows:
        raise ConfigError(f"{settings.model} generates text. Give each row 'prompt' or 'messages'.")
    if source.repo is not None:
        return source.folder.name  # The commit.
    digest = hashlib.sha256(config_digest(source.folder).encode())
    for name in _TEXT_FILES:
        if (source.folder / name).exists():
            digest.update(read_text(source.folder / name).encode())
    if settings.load_format != "dummy" and any(source.folder.glob("*.safetensors")):  # Only the workers need them.
        digest.update(batch_record_digest(source.folder).encode())
    return f"sha256:{digest.hexdigest()}"
