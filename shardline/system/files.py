"""Reading the text files that people edit, however their editor saved them."""

import io
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal, Protocol, TextIO

from shardline.errors import ConfigError


class Readable(Protocol):
    def open(self, mode: Literal["rb"]) -> io.BufferedReader: ...


def cache_folder() -> Path:
    """Where measurements of this machine are kept between runs."""
    return Path(os.environ.get("SHARDLINE_CACHE_DIR") or os.path.expanduser("~/.cache/shardline"))


def open_text(path: Readable, errors: str = "strict") -> TextIO:
    """Open UTF-8, UTF-16 (PowerShell's default) or UTF-32, with any line endings."""
    raw = path.open("rb")
    # Unlike a statistical detector, json's never takes UTF-8 for a legacy code page.
    return io.TextIOWrapper(raw, json.detect_encoding(raw.peek(4)), errors)


@contextmanager
def reading(path: Readable, advice: str = "") -> Iterator[None]:
    """Turn an OSError into a ConfigError that names the file."""
    try:
        yield
    except OSError as error:
        raise ConfigError(f"Cannot read {error.filename or path}: {error.strerror or error}.{advice}") from error


def read_text(path: Path) -> str:
    try:
        with reading(path), open_text(path) as file:
            return file.read()
    except UnicodeDecodeError as error:
        raise ConfigError(f"{path} is not UTF-8 text (byte {error.start}); save it as UTF-8.") from error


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
