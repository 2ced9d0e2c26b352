"""What an API key may look like, on either side. No error quotes one."""

import os
import re

from shardline.errors import ConfigError

KEY_VARIABLE = "SHARDLINE_API_KEY"


def clean_key(key: str, source: str) -> str:
    """Drop the space around a key: one that was read from a file ends in a newline. Raises ConfigError."""
    key = key.strip()
    if not re.fullmatch(r"[!-~]+", key):
        problem = "holds a character that no header can carry" if key else "is empty"
        raise ConfigError(f"{source} {problem}. Use ASCII with no spaces, such as `openssl rand -hex 32` prints.")
    return key


def client_key(given: str | None) -> str | None:
    """The key that a client sends: the one given, else the environment's first. An empty one means none."""
    if given is not None:
        return clean_key(given, "The API key") if given else None
    keys = os.environ.get(KEY_VARIABLE, "").split()
    return clean_key(keys[0], KEY_VARIABLE) if keys else None


def keys_from_environment() -> list[str]:
    for variable in (KEY_VARIABLE, "VLLM_API_KEY"):
        if text := os.environ.get(variable):
            if not text.split():  # Such as a secret made from an empty file: the server must not be left open.
                raise ConfigError(f"{variable} holds only white space. Put a key in it, or unset it.")
            return text.split()
    return []
