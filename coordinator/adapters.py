"""The LoRA adapters that are served: checked against the model, and known by their contents."""

import asyncio
import logging
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import NamedTuple

from shardline.checkpoint.hub import fetch_adapter, is_folder
from shardline.checkpoint.peft import MERGE_ADVICE, PeftAdapter, adapter_digest
from shardline.config.lora import MAX_LORA_RANK
from shardline.config.settings import Settings
from shardline.contracts.sampling import Adapter
from shardline.errors import ConfigError, InvalidRequestError
from shardline.models.lora import RANK_BLOCK, Adaptable, is_costly, is_targeted, kind_of
from shardline.models.spec import ModelSpec
from shardline.system import background

log = logging.getLogger(__name__)

_MOST_DEFAULT_SLOTS, _SLOTS_FOR_UPDATES, _MOST_DEFAULT_HOST_PLACES = 8, 4, 32

_Serve = Callable[[Mapping[str, Adapter]], None]


class _Read(NamedTuple):
    adapter: Adapter
    rank: int
    kinds: dict[str, str]  # What it targets, each with one of its tensors' names.


class AdapterRegistry:
    """Its `settings` have every default filled in, from the adapters of --lora-modules. Raises ConfigError."""

    def __init__(self, settings: Settings, spec: ModelSpec) -> None:
        self._adaptable, updates = Adaptable(spec), settings.allow_runtime_lora_updating
        found = [self._read(name, source) for name, source in settings.adapter_sources.items()]
        kinds = {kind for each in found for kind in each.kinds}
        kinds |= {kind for kind in self._adaptable.kinds if updates and not is_costly(kind)}
        if "all-linear" in settings.lora_target_modules:  # PEFT's word.
            settings = replace(settings, lora_target_modules=sorted(self._adaptable.kinds))
        for target in settings.lora_target_modules:
            if not any(is_targeted(kind, frozenset([target])) for kind in self._adaptable.kinds):
                known = ", ".join(sorted(self._adaptable.kinds))
                raise ConfigError(f"--lora-target-modules has '{target}'; this model has {known}.")
        slots = min(_MOST_DEFAULT_SLOTS, max(len(found), _SLOTS_FOR_UPDATES * updates))
        self.slots = slots = settings.max_loras or min(slots, settings.max_cpu_loras or slots)
        host_places = max(slots, min(_MOST_DEFAULT_HOST_PLACES, len(found) + 2 * slots * updates))
        self.settings = replace(
            settings,
            max_loras=slots,
            max_cpu_loras=settings.max_cpu_loras or host_places,
            max_lora_rank=settings.max_lora_rank or max([RANK_BLOCK, *(each.rank for each in found)]),
            lora_target_modules=settings.lora_target_modules or sorted(kinds),
        )
        self.served: Mapping[str, Adapter] = {each.adapter.name: self._check_room(each) for each in found}

    def describe(self) -> str:
        """A line for the log."""
        rank, targets = self.settings.max_lora_rank, ", ".join(self.settings.lora_target_modules)
        return f"LoRA adapters: {len(self.served)}. Slots: {self.slots}, of rank {rank}, for {targets}"

    async def load(self, serve: _Serve, name: str, source: str, replaces: bool) -> None:
        """Requests that have begun with an adapter of the same name go on with that one."""
        try:
            adapter = self._check_room(await asyncio.wrap_future(background.start(lambda: self._read(name, source))))
        except ConfigError as error:
            raise InvalidRequestError(str(error), "lora_path") from error
        if name in self.settings.model_names:
            raise InvalidRequestError(f"'lora_name' is '{name}', which is the base model's name.", "lora_name")
        if name in self.served and not replaces:
            message = f"The adapter '{name}' has already been loaded. To replace it, set 'load_inplace' to true."
            raise InvalidRequestError(message, "lora_name")
        self.served = {**self.served, name: adapter}
        serve(self.served)
        log.info("Serving the adapter %r from %r.", name, adapter.source)

    def unload(self, serve: _Serve, name: str) -> bool:
        """Returns whether it was served. Its requests go on."""
        if name not in self.served:
            return False
        self.served = {other: adapter for other, adapter in self.served.items() if other != name}
        serve(self.served)
        log.info("The adapter %r is no longer served.", name)
        return True

    def _read(self, name: str, source: str) -> _Read:
        try:
            folder = fetch_adapter(source)
            matched = self._adaptable.match(adapter := PeftAdapter(folder))
        except ConfigError:
            raise
        except Exception as error:  # It would end the front that asked.
            raise ConfigError(f"Cannot read the adapter {source!r}: {str(error).rstrip('.')}.") from error
        if (rank := max(factors.rank for factors in matched.values())) > MAX_LORA_RANK:
            raise ConfigError(f"The adapter in {folder} has rank {rank}; the limit is {MAX_LORA_RANK}.")
        if skipped := len(adapter.pairs) - len(matched):
            log.info("Skipping %d modules of the adapter %r: their tower is not served, or unchanged.", skipped, name)
        place = (str(folder), "") if is_folder(source) else (source, folder.name)
        kinds = {kind_of(module): factors.name for module, factors in matched.items()}
        return _Read(Adapter(name, *place, adapter_digest(folder)), rank, kinds)

    def _check_room(self, read: _Read) -> Adapter:
        name, most, targets = read.adapter.name, self.settings.max_lora_rank or 0, self.settings.lora_target_modules
        if read.rank > most:
            raise ConfigError(
                f"The adapter '{name}' has rank {read.rank}, and the slots hold {most}. "
                f"Start the server with --max-lora-rank {read.rank}."
            )
        if missing := sorted(kind for kind in read.kinds if not is_targeted(kind, frozenset(targets))):
            raise ConfigError(
                f"The tensor {read.kinds[missing[0]]} of the adapter '{name}' would go unused: the slots have no room "
                f"for it. Start the server with --lora-target-modules {' '.join([*targets, *missing])}."
            )
        return read.adapter


def complete_settings(settings: Settings, spec: ModelSpec) -> tuple[Settings, AdapterRegistry | None]:
    """The settings that workers get. They have --max-loras only if they need slots."""
    if settings.lora_modules or (settings.enable_lora and settings.allow_runtime_lora_updating):
        if spec.pooler:
            raise ConfigError(f"--lora-modules and --enable-lora cannot be used with a pooling model. {MERGE_ADVICE}")
        return (registry := AdapterRegistry(settings, spec)).settings, registry
    if settings.enable_lora:
        log.warning("--enable-lora has no effect without --lora-modules or --allow-runtime-lora-updating.")
    return replace(settings, max_loras=None, max_cpu_loras=None, max_lora_rank=None, lora_target_modules=[]), None
