"""Reads Gemma 4's arguments, which nest as JSON does but have bare keys and a token in place of quotes."""

import json
import re

from shardline.coordinator.front.parsing.scanner import Mismatch, Reading, Scanner, loaded
from shardline.coordinator.front.text.schemas import load_json

BARE_KEY = re.compile(r'[^\n:,{}<"]*')
_BARE_VALUE = re.compile(r"[^\n,{}\[\]<]*")
_MAX_DEPTH = 64  # Each token passes through a generator for every level.


def read_nested(scanner: Scanner, quote: str, depth: int = 0) -> Reading[str]:
    """One value, as JSON."""
    yield from scanner.skip_space()
    if string := (yield from _string(scanner, quote)):
        return string
    if not (opening := (yield from scanner.take("{", "["))):
        return _scalar((yield from _bare(scanner, _BARE_VALUE)))
    if depth == _MAX_DEPTH:
        raise Mismatch
    closing = "}" if opening == "{" else "]"
    entries: list[str] = []
    members: dict[str, str] = {}
    yield from scanner.skip_space()
    while not (yield from scanner.take(closing)):
        key = (yield from _key(scanner, quote)) if opening == "{" else ""
        value = yield from read_nested(scanner, quote, depth + 1)
        if key and members.setdefault(key, value) != value:
            raise Mismatch
        entries.append(key + value)
        yield from scanner.skip_space()
        if not (yield from scanner.take(",")) and not (yield from scanner.peek(closing)):
            raise Mismatch
        yield from scanner.skip_space()
    return opening + ", ".join(entries) + closing


def _key(scanner: Scanner, quote: str) -> Reading[str]:
    key = (yield from _string(scanner, quote)) or _quoted((yield from _bare(scanner, BARE_KEY)))
    yield from scanner.expect(":")
    return f"{key}: "


def _string(scanner: Scanner, quote: str) -> Reading[str]:
    """A string between `quote`s or in JSON's own, or "" if none comes next."""
    if (yield from scanner.peek('"')):
        return _quoted(loaded((yield from scanner.json_value()), str))
    if not (yield from scanner.take(quote)):
        return ""
    pieces: list[str] = []
    yield from scanner.until((quote,), pieces.append)
    yield from scanner.expect(quote)
    return _quoted("".join(pieces))


def _bare(scanner: Scanner, characters: re.Pattern[str]) -> Reading[str]:
    pieces: list[str] = []
    yield from scanner.run(characters, pieces.append)
    if not (text := "".join(pieces).strip()):
        raise Mismatch
    return text


def _scalar(text: str) -> str:
    """The model sometimes leaves a string bare."""
    try:
        load_json(text)
    except ValueError:
        return _quoted(text)
    return text


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
