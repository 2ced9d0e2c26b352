"""JSON of any size, read and written without stalling the event loop.

The C parser and encoder keep the GIL from start to end, so a thread is no help to them. Long texts go through the
standard library's Python parser, which gives it up, and are encoded a piece at a time.
"""

import json
import re
from collections.abc import Callable, Iterator
from itertools import islice
from json import decoder, scanner
from typing import Any

from shardline.coordinator.front.fields import brief
from shardline.coordinator.front.limits import MAX_LISTED_INTEGERS, MAX_OTHER_VALUES
from shardline.errors import InvalidRequestError

_LONG_TEXT = 256 * 1024  # A shorter one cannot reach either limit.
_SPACE = r"[ \t\n\r]*+"
_INTEGERS = re.compile(rf"(?:{_SPACE}(?:0|[1-9][0-9]{{0,9}}+){_SPACE},){{1,2048}}+")
_AFTER_SPACE = re.compile(rf"{_SPACE}(.?)", re.DOTALL)
_Scan = Callable[[str, int], tuple[Any, int]]  # From a text and a start to a value and its end.

_BATCH = 128  # Entries of a long list that are encoded at once.

# In what is to be encoded, an iterator stands for a list whose entries are made on demand.
to_json = json.JSONEncoder(separators=(",", ":"), check_circular=False, default=list).encode


def json_pieces(value: object) -> Iterator[str]:
    """The text of `to_json`, with no step that is long or holds much."""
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
        value = json.loads(text, cls=_LongTextDecoder if len(text) > _LONG_TEXT else None)
    except RecursionError:
        raise InvalidRequestError(f"{what} is nested too deeply.", field) from None
    except OverflowError as error:
        raise InvalidRequestError(f"{what} has over {error}. Send less at once.", field) from None
    except ValueError as error:
        raise InvalidRequestError(f"{what} is not valid JSON: {error}.", field) from None
    if not isinstance(value, dict):
        raise InvalidRequestError(f"{what} must be a JSON object, not {brief(value)}.", field)
    return value


class _LongTextDecoder(json.JSONDecoder):
    """Counts values as it goes, and hands token ids to the C parser a run at a time."""

    def __init__(self) -> None:
        super().__init__()
        self._integers = self._others = 0
        self.parse_array, self.parse_object = self._parse_array, self._parse_object
        self.scan_once = scanner.py_make_scanner(self)  # type: ignore[attr-defined]

    def _parse_object(self, place: tuple[str, int], strict: bool, scan: _Scan, *hooks: Any) -> Any:
        def scan_value(text: str, start: int) -> tuple[Any, int]:
            return self._scan_other(scan, text, start)

        return decoder.JSONObject(place, strict, scan_value, *hooks)  # type: ignore[attr-defined]

    def _parse_array(self, place: tuple[str, int], scan: _Scan) -> tuple[list[Any], int]:
        text, position = place
        values: list[Any] = []
        mark, start = _next_mark(text, position)
        while mark != "]":
            while run := _INTEGERS.match(text, position):
                integers = json.loads(f"[{run[0][:-1]}]")
                self._integers += len(integers)
                if self._integers > MAX_LISTED_INTEGERS:
                    raise OverflowError(f"{MAX_LISTED_INTEGERS} token ids")
                values += integers
                position = run.end()
            value, position = self._scan_other(scan, text, _next_mark(text, position)[1])
            values.append(value)
            mark, start = _next_mark(text, position)
            if mark not in (",", "]"):
                raise json.JSONDecodeError("Expecting ',' delimiter", text, start)
            position = start + 1
        return values, start + 1

    def _scan_other(self, scan: _Scan, text: str, start: int) -> tuple[Any, int]:
        self._others += 1
        if self._others > MAX_OTHER_VALUES:
            raise OverflowError(f"{MAX_OTHER_VALUES} values besides token ids")
        return scan(text, start)


def _next_mark(text: str, position: int) -> tuple[str, int]:
    """The next character that is not white space, and where it is."""
    match = _AFTER_SPACE.match(text, position)
    assert match is not None
    return match[1], match.start(1)
