"""JSON of any size. Long texts are read in the helper process, and written in a thread, a piece at a time."""

import json
import re
from collections.abc import Iterator
from itertools import islice
from typing import Any

import numpy as np
import pydantic_core

from shardline.coordinator.front.fields import brief
from shardline.coordinator.front.limits import MAX_LISTED_INTEGERS, MAX_OTHER_VALUES
from shardline.errors import InvalidRequestError

_LONG_TEXT = 256 * 1024  # A shorter one cannot reach either limit.
_STRING = re.compile(r'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)
_LISTED_INTEGERS = re.compile(r"(?<=[\[,])(?:[0-9]{1,10}+,)++")

_BATCH = 128  # Entries of a long list that are encoded at once.

# In what is to be encoded, an iterator stands for a list whose entries are made on demand.
to_json = json.JSONEncoder(separators=(",", ":"), check_circular=False, default=list).encode


def json_pieces(value: object) -> Iterator[str]:
    """The text of `to_json`, with no step that holds the GIL for long."""
    if isinstance(value, dict) and value:
        for index, (name, part) in enumerate(value.items()):
            yield f"{',' if index else '{'}{to_json(name)}:"
            yield from json_pieces(part)
        yield "}"
    elif isinstance(value, list) and value and isinstance(value[0], dict):
        for index, part in enumerate(value):
            yield "," if index else "["
            yield from json_pieces(part)
        yield "]"
    elif isinstance(value, np.ndarray):  # Of finite numbers, which this writes ten times as fast as `json` does.
        yield pydantic_core.to_json(value.tolist()).decode()
    elif isinstance(value, list | Iterator):
        entries, separator = iter(value), ""
        yield "["
        while batch := list(islice(entries, _BATCH)):
            yield separator + to_json(batch)[1:-1]
            separator = ","
        yield "]"
    else:
        yield to_json(value)


def take_bytes(pieces: Iterator[str], least: int) -> bytes:
    """Fewer than `least` only at the end."""
    taken = bytearray()
    while len(taken) < least and (piece := next(pieces, None)) is not None:
        taken += piece.encode()
    return bytes(taken)


def parse_json(text: str | bytes, what: str, field: str | None = None) -> dict[str, Any]:
    try:
        if len(text) > _LONG_TEXT and _may_exceed_limits(text):
            _count_values(text if isinstance(text, str) else text.decode(json.detect_encoding(text), "replace"))
        value = json.loads(text)
    except RecursionError:
        raise InvalidRequestError(f"{what} is nested too deeply.", field) from None
    except OverflowError as error:
        raise InvalidRequestError(f"{what} has over {error}. Send less at once.", field) from None
    except ValueError as error:
        raise InvalidRequestError(f"{what} is not valid JSON: {error}.", field) from None
    if not isinstance(value, dict):
        raise InvalidRequestError(f"{what} must be a JSON object, not {brief(value)}.", field)
    return value


def _may_exceed_limits(text: str | bytes) -> bool:
    """A bound that counts marks inside strings too. It spares a body with an image the far slower exact count."""
    codes = np.frombuffer(text.encode(errors="replace") if isinstance(text, str) else text, np.uint8)
    return sum(int(np.count_nonzero(codes == mark)) for mark in b",[{") > min(MAX_OTHER_VALUES, MAX_LISTED_INTEGERS)


def _count_values(text: str) -> None:
    """Before parsing, which would make 16 MiB of empty lists into 400 MB of objects. Raises OverflowError."""
    marks = _STRING.sub('"', text).translate(dict.fromkeys(b" \t\n\r"))
    others = _LISTED_INTEGERS.sub("", marks)
    if marks.count(",") - others.count(",") > MAX_LISTED_INTEGERS:
        raise OverflowError(f"{MAX_LISTED_INTEGERS} token ids")
    if sum(map(others.count, ",[{")) - others.count("[]") - others.count("{}") > MAX_OTHER_VALUES:
        raise OverflowError(f"{MAX_OTHER_VALUES} values besides token ids")
