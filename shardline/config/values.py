"""From the text of one flag to its value."""

import json
import logging
import os
import re
from collections.abc import Callable
from decimal import Decimal
from functools import partial
from pathlib import Path
from typing import Any

from shardline.errors import ConfigError

log = logging.getLogger(__name__)

WORKER_PORT = 50052
MAX_STAGES = 32

_SUFFIXES = {"": 1, "k": 10**3, "m": 10**6, "K": 2**10, "M": 2**20}
_GENERATION_KEYS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty", "max_new_tokens")


def parse_object(flag: str, text: str, example: str = '{"key": "value"}') -> dict[str, Any]:
    try:
        values = json.loads(text or "{}")
    except json.JSONDecodeError as error:
        raise ConfigError(
            f"{flag} is not valid JSON ({error.msg} at column {error.colno}); "
            f"it must be an object, such as '{example}'."
        ) from error
    except (ValueError, RecursionError):  # Too long a number, or too deep.
        values = None
    if not isinstance(values, dict):
        raise ConfigError(f"{flag} must be a JSON object, such as '{example}'.")
    return values


def object_like(example: str) -> Callable[[str, str], dict[str, Any]]:
    return partial(parse_object, example=example)


def parse_folder(flag: str, text: str) -> str | None:
    """Absolute, since a batch job's coordinator starts elsewhere."""
    return str(Path(os.path.expanduser(text)).absolute()) if text else None


def parse_token_count(flag: str, text: str) -> int:
    match = re.fullmatch(r"(\d+(?:\.\d+)?)([kKmM]?)", text.strip())
    count = Decimal(match[1]) * _SUFFIXES[match[2]] if match else None
    # A bare 32.000 is probably thirty-two thousand.
    if match is None or count is None or count != int(count) or ("." in text and not match[2]):
        raise ConfigError(f"{flag} is '{text}'; it must be a whole number of tokens, such as 8192 or 32k.")
    return int(count)


def parse_bytes(flag: str, text: str) -> int:
    if not (match := re.fullmatch(r"(\d{1,7}(?:\.\d+)?) *([gt])(i?)b?", text.strip().lower())):
        raise ConfigError(f"{flag} is '{text}'; it must be a size with its unit, such as 512GiB or 1TB.")
    return int(Decimal(match[1]) * (1024 if match[3] else 1000) ** (3 + (match[2] == "t")))


def parse_generation_config(flag: str, text: str) -> str:
    if text in ("auto", "vllm"):
        return text
    folder = os.path.abspath(os.path.expanduser(text))
    if not os.path.isfile(os.path.join(folder, "generation_config.json")):
        raise ConfigError(f"{flag} is '{text}'; it must be auto, vllm, or a folder with a generation_config.json.")
    return folder


def parse_generation_overrides(flag: str, text: str) -> dict[str, Any]:
    given = parse_object(flag, text, '{"temperature": 0.6}')
    if unused := [key for key in given if key not in _GENERATION_KEYS]:
        log.warning("As in vLLM, %s ignores %s. It sets only %s.", flag, ", ".join(unused), ", ".join(_GENERATION_KEYS))
    return {key: value for key, value in given.items() if key in _GENERATION_KEYS}


def parse_address(flag: str, text: str) -> str:
    """Of a worker port."""
    match = re.fullmatch(r"(?:grpc://)?([\w.-]+|\[[0-9a-fA-F:.]+\])(?::(\d{1,5}))?/?", text.strip())
    if match is None or not 0 < int(match[2] or WORKER_PORT) < 2**16:
        raise ConfigError(f"{flag} is '{text}'; it must be HOST:PORT, such as 10.0.0.1:{WORKER_PORT}.")
    return f"{match[1]}:{match[2] or WORKER_PORT}"


def parse_addresses(flag: str, texts: list[str]) -> list[str]:
    return [parse_address(flag, each) for text in texts for each in text.split(",")]


def parse_origins(flag: str, texts: list[str]) -> list[str]:
    """vLLM takes them as one JSON list."""
    origins = []
    for text in texts:
        for origin in filter(None, re.split(r"""[\s,"']+""", text.strip().removeprefix("[").removesuffix("]"))):
            if origin != "*" and not re.fullmatch(r"[a-z][a-z0-9+.-]*://[\w.:\[\]-]+/?", origin, re.ASCII | re.I):
                raise ConfigError(
                    f"{flag} has '{origin}'; each must be * or an origin, such as https://chat.example.com."
                )
            origins.append(origin.lower().rstrip("/"))
    return origins
