"""What a request gets when it does not say: from the model's generation config, and from the flags over that."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Self, TypeVar

from pydantic import Field

from shardline.checkpoint.config_fields import parse_token_ids
from shardline.config.settings import Settings
from shardline.coordinator.front.fields import FREE_FORM, RequestModel
from shardline.coordinator.front.request import Distribution
from shardline.errors import ConfigError, InvalidRequestError
from shardline.system.files import read_json_object

_FILE = "generation_config.json"
_Model = TypeVar("_Model", bound=RequestModel)


class _GenerationConfig(Distribution):
    max_new_tokens: int | None = Field(None, ge=1)


_SET_BY_REQUESTS = {"messages", "tools", "chat_template", "add_generation_prompt", "continue_final_message"}


class _TemplateVariables(RequestModel, extra="allow"):
    __pydantic_extra__: dict[str, Annotated[Any, FREE_FORM]]


@dataclass(frozen=True)
class Defaults:
    distribution: Mapping[str, float]
    longest_reply: int | None  # Holds even for a request that asks for more.
    eos_token_ids: frozenset[int]
    template_variables: Mapping[str, Any]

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
        given = {} if choice == "vllm" else configs[chosen]
        # A checkpoint's own max_new_tokens is a default for transformers, which nobody meant as a limit.
        config = _read(_GenerationConfig, given | {"max_new_tokens": None} if choice == "auto" else given, chosen)
        override = _read(_GenerationConfig, settings.override_generation_config, "--override-generation-config")
        variables = {name: value for name, value in settings.default_chat_template_kwargs.items() if value is not None}
        for name in sorted(variables.keys() & _SET_BY_REQUESTS):
            raise ConfigError(f"In --default-chat-template-kwargs, '{name}' is each request's to set. Leave it out.")
        _read(_TemplateVariables, variables, "--default-chat-template-kwargs")
        longest = override.max_new_tokens or config.max_new_tokens
        return cls(config.distribution | override.distribution, longest, eos, variables)


def _read(model: type[_Model], values: Mapping[str, Any], source: object) -> _Model:
    try:
        return model.read(values)
    except InvalidRequestError as error:
        raise ConfigError(f"In {source}, {error}") from error
