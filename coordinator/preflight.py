"""What is refused before any weights download. `serve`, `coordinator` and `plan` all check it here."""

import logging
from dataclasses import replace
from pathlib import Path

from shardline.checkpoint.headers import StoredTensor, read_headers, refuse_adapter, weight_files
from shardline.checkpoint.hub import ModelSource, locate
from shardline.config.flags import flag_of
from shardline.config.settings import Settings
from shardline.coordinator.cluster.capacity import check_context
from shardline.coordinator.front.served_model import ServedModel
from shardline.coordinator.front.text.template import load_chat_template
from shardline.errors import ConfigError
from shardline.models.context_parallel import cache_ranks
from shardline.models.defaults import context_length
from shardline.models.draft import with_draft
from shardline.models.families import spec_for, with_tower
from shardline.models.moe import Moe
from shardline.models.spec import ModelSpec
from shardline.models.stages import check_stages

log = logging.getLogger(__name__)

_NOT_FOR_POOLING: tuple[str, ...] = ("speculative_config",)
_NOT_FOR_ENCODERS = ("pipeline_parallel_size", "kv_events_config")
_VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "tekken.json", "tiktoken.model")


def check_model(settings: Settings) -> tuple[ModelSource, ModelSpec]:
    """From its config and the names of its files."""
    source = locate(settings.model, settings.revision)
    spec = spec_for(source.folder, settings)
    spec = with_tower(spec, source.folder, settings, tuple if settings.load_format == "dummy" else source.tensor_names)
    check_context(settings, spec)
    cache_ranks(settings, spec)
    if spec.pooler:
        _check_pooling(settings, spec)
    if settings.cpu_offload_gb and not spec.has(Moe):
        raise ConfigError(
            "--cpu-offload-gb offloads experts, and this model has none. Leave it out: `shardline plan` says what fits."
        )
    check_stages(spec, settings.pipeline_parallel_size)
    if speculation := settings.speculation:
        speculation.check_model(spec.architecture, len(spec.draft_layers))
        if speculation.model:
            spec = with_draft(spec, settings, locate(speculation.model, speculation.revision).folder)
    if settings.load_format != "dummy":
        refuse_adapter(settings.model, _file_names(source))
        if source.repo is None:
            _name_unread_weights(source.folder)
    return source, spec


def fetch_draft(settings: Settings, own_workers: bool) -> Settings:
    """Download the draft model, unless the workers are elsewhere. Returns settings that name just those files."""
    if not ((speculation := settings.speculation) and speculation.model):
        return settings
    source = locate(speculation.model, speculation.revision)
    source.download(weights=settings.load_format != "dummy" and own_workers, tokenizer=False)
    pinned = {"model": str(source.folder), "revision": None}
    if source.repo is not None and not own_workers:
        pinned = {"model": source.repo, "revision": source.folder.name}
    return replace(settings, speculative_config=settings.speculative_config | {"method": speculation.method} | pinned)


def check_present_files(settings: Settings, source: ModelSource, spec: ModelSpec) -> dict[str, StoredTensor]:
    """For `plan`, which needs only a config: read what else is at hand, as `serve` does. Returns the stored tensors."""
    folder, names = source.folder, _file_names(source)
    if not settings.skip_tokenizer_init and names.isdisjoint(_VOCABULARY_FILES):
        load_chat_template(folder, settings.chat_template, {})
        settings = replace(settings, skip_tokenizer_init=True, chat_template=None)
    source.download(weights=False, tokenizer=not settings.skip_tokenizer_init)
    ServedModel.load(folder, spec, settings)
    if settings.load_format == "dummy":
        return {}
    if not any(name.endswith(".safetensors") for name in names):
        if any(name.startswith("pytorch_model") for name in names):
            weight_files(folder)  # It refuses pickles.
        return {}
    return read_headers(folder) if source.repo is None or _is_downloaded(folder) else {}


def _check_pooling(settings: Settings, spec: ModelSpec) -> None:
    for name in _NOT_FOR_POOLING + (_NOT_FOR_ENCODERS if spec.encoder else ()):
        if getattr(settings, name) != getattr(Settings(settings.model), name):
            kind = "an encoder" if name in _NOT_FOR_ENCODERS else "a pooling model"
            raise ConfigError(f"{flag_of(name)} cannot be used with {kind}, as {settings.model} is. Leave it out.")
    if spec.encoder and spec.quantization:
        raise ConfigError("An encoder cannot be quantised. Serve its 16-bit or 32-bit weights, without --quantization.")
    step_tokens, context = settings.max_num_batched_tokens, context_length(settings, spec)
    if spec.encoder and step_tokens and step_tokens < context:
        raise ConfigError(
            f"--max-num-batched-tokens is {step_tokens}, but an encoder reads a whole input in one step. "
            f"Pass at least {context}, or lower --max-model-len."
        )


def _file_names(source: ModelSource) -> set[str]:
    return set(source.remote_files) or {file.name for file in source.folder.iterdir()}


def _is_downloaded(folder: Path) -> bool:
    return any(folder.glob("*.safetensors")) and all(file.exists() for file in weight_files(folder))


def _name_unread_weights(folder: Path) -> None:
    """transformers passes over them too, but one may be what the user meant to serve."""
    stored = {file for file in folder.glob("*.safetensors") if not file.name.startswith(".")}
    if stored and (unread := sorted(stored.difference(used := weight_files(folder)))):
        log.warning("The weights are read from %s, and not from %s.", _listed(used), _listed(unread))


def _listed(files: list[Path]) -> str:
    return files[0].name + (f" and {len(files) - 1} more" if files[1:] else "")
