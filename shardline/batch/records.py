"""What the readers of JSONL, CSV and Parquet have in common."""

import re
from typing import Any, NamedTuple

from shardline.batch.objects import Location
from shardline.batch.rows import CONTENT_FIELDS, POOLING_CONTENT, BadRow, field_name, known_fields
from shardline.errors import ConfigError

NO_CONTENT = "has no column named prompt, messages or body, nor input or query."

_UNDECODED = re.compile("[\udc80-\udcff]")


class AmbiguousRows(BadRow):
    """A bad row that may hide or corrupt other rows too, so a new job refuses the whole file."""


class Record(NamedTuple):
    line: int
    fields: dict[str, Any]  # By `field_name`.
    fault: BadRow | None = None
    last_line: int = 0  # Of a CSV row, which may have several.
    title_lines: int = 0  # Above the header of a CSV file.


def has_undecoded_bytes(text: str) -> bool:
    return not text.isascii() and _UNDECODED.search(text) is not None


def check_columns(path: Location | str, columns: list[str]) -> None:
    """Refuse a table that has no column of prompts, or a known column twice."""
    names = list(map(field_name, columns))
    if set(names).isdisjoint(CONTENT_FIELDS + POOLING_CONTENT):
        raise ConfigError(f"{path} {NO_CONTENT} Rename one of {columns}.")
    for name in known_fields(names):
        if names.count(name) > 1:
            raise ConfigError(f"{path} has two columns named {name}. Rename or remove one.")
