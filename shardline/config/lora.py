"""The values of --lora-modules and its neighbours."""

import os
import re

from shardline.config.values import parse_object
from shardline.errors import ConfigError

MAX_LORAS, MAX_LORA_RANK = 256, 512
ADAPTER_NAME = r"[^\s\x00-\x1f,=]{1,200}"  # Gateways read a list of names with commas.
NAME_RULE = "up to 200 characters, without spaces, commas or ="

_EXAMPLE = '{"name": "sql", "path": "adapters/sql"}'


def parse_lora_modules(flag: str, texts: list[str]) -> list[str]:
    """Each becomes NAME=PATH. vLLM also takes a JSON object."""
    modules = []
    for text in filter(None, texts):
        if text.lstrip().startswith("{"):
            given = parse_object(flag, text, _EXAMPLE)
            name, path = given.get("name"), given.get("path")
            if not (isinstance(name, str) and isinstance(path, str)) or "=" in name:
                raise ConfigError(f"{flag} has '{text}'; it needs a name and a path, as in '{_EXAMPLE}'.")
            text = f"{name}={path}"
        modules.append(text)
    return modules


def adapter_sources(modules: list[str], model_names: list[str]) -> dict[str, str]:
    """Each adapter's folder or Hub name, by the name that it is served under."""
    sources: dict[str, str] = {}
    for module in modules:
        name, _, source = module.partition("=")
        if not (name and source):
            raise ConfigError(f"--lora-modules has '{module}'; each must be NAME=PATH, such as sql=adapters/sql.")
        if not re.fullmatch(ADAPTER_NAME, name):
            raise ConfigError(f"--lora-modules has the name {name!r}; a name has {NAME_RULE}.")
        if name in sources or name in model_names:
            raise ConfigError(f"--lora-modules has the name '{name}', which is already taken. Choose another.")
        sources[name] = source
    return sources


def updating_from_environment() -> bool:
    return os.environ.get("VLLM_ALLOW_RUNTIME_LORA_UPDATING", "").strip().lower() in ("1", "true")
