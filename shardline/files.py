"""Reading the text files that people edit, however their editor saved them."""

import codecs
import json
import os
from pathlib import Path
from typing import Any

from shardline.errors import ConfigError


def cache_folder() -> Path:
    """Where measurements of this machine are kept between runs."""
    return Path(os.environ.get("SHARDLINE_CACHE_DIR") or os.path.expanduser("~/.cache/shardline"))


def read_text(path: Path) -> str:
    """Read UTF-8, or UTF-16 with a byte-order mark (PowerShell's default), with any line endings."""
    try:
        raw = path.read_bytes()
        text = raw.decode("utf-16" if raw[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE) else "utf-8-sig")
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise ConfigError(f"{path} is not UTF-8 text (byte {error.start}); save it as UTF-8.") from error
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_json_object(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise ConfigError(
            f"{path} is not valid JSON: {error.msg} at line {error.lineno}, column {error.colno}. "
            "Correct it or download it again."
        ) from error
    if not isinstance(value, dict):
        raise ConfigError(f"{path} must hold a JSON object, not a {type(value).__name__}.")
    return value
