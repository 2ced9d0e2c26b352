"""What a request gets when it does not say: from the model's generation config, and from the flags over that."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from random import Random, SystemRandom
from typing import Any, Self

from shardline.checkpoint.config_fields import parse_token_ids
from shardline.config.settings import Settings
from shardline.coordinator.front.fields import Fields, check_tree
from shardline.coordinator.front.request import read_distribution
from shardline.errors import ConfigError, InvalidRequestError
from shardline.system.files import read_json_object

_FILE = "generation_config.json"
_SET_BY_REQUESTS = ("messages", "tools", "chat_template", "add_generation_prompt", "continue_final_message")


@dataclass(frozen=True)
class Defaults:
    distribution: Mapping[str, float]
    longest_reply: int | None  # Holds even for a request that asks for more.
    eos_token_ids: frozenset[int]
    template_variables: Mapping[str, Any]
    seeds: Random

    @classmethod
    def load(cls, folder: Path, settings: Settings) -> Self:
        own, choice = folder / _FILE, settings.generation_config
        chosen = own if choice in ("auto", "vllm") else Path(choice, _FILE)
        configs = {own: read_json_object(own) if own.exists() else {}}
        if chosen != own:
            configs[chosen] = read_json_object(chosen)
        eos = frozenset(
            token_id
            for path, config in configs.items()
            for token_id in parse_token_ids(config.get("eos_token_id"), f"'eos_token_id' in {path}")
        )
        with _blaming(chosen):
            fields = Fields({} if choice == "vllm" else configs[chosen])
            distribution = read_distribution(fields)
            # A checkpoint's own figure is a default for transformers, which nobody meant as a limit.
            longest = None if choice == "auto" else fields.integer("max_new_tokens", 1)
        with _blaming("--override-generation-config"):
            fields = Fields(settings.override_generation_config)
            distribution |= read_distribution(fields)
            longest = fields.integer("max_new_tokens", 1) or longest
        variables = Fields(settings.default_chat_template_kwargs).unread
        with _blaming("--default-chat-template-kwargs"):
            for name, value in variables.items():
                if name in _SET_BY_REQUESTS:
                    raise InvalidRequestError(f"'{name}' is each request's to set. Leave it out.")
                check_tree(name, value)
        seeds = SystemRandom() if settings.seed is None else Random(settings.seed)
        return cls(distribution, longest, eos, variables, seeds)


@contextmanager
def _blaming(source: object) -> Iterator[None]:
    try:
        yield
    except InvalidRequestError as error:
        raise ConfigError(f"In {source}, {error}") from error
