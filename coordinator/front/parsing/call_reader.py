"""Reads one tool call. Anything that leaves its name or arguments in doubt is a Mismatch."""

import re
from collections.abc import Iterable
from typing import Any

from shardline.coordinator.front.parsing.argument_types import typed_arguments
from shardline.coordinator.front.parsing.scanner import Mismatch, Reading, Scanner, words
from shardline.coordinator.front.text.reply_options import Tool
from shardline.coordinator.front.text.schemas import load_json
from shardline.coordinator.front.text.syntaxes import Pairs, ToolSyntax

NAME = re.compile(r'[^\n<>"]*')  # What every syntax can hold.
_LIKELY_NAME = re.compile(r"\w[\w.:/-]{0,255}")
# Any other key beside the name may be a misplaced argument.
_ENVELOPE_KEYS = {"name": "name", "arguments": "arguments", "parameters": "arguments", "type": "type", "id": "id"}


class CallReader:
    def __init__(self, scanner: Scanner, syntax: ToolSyntax, tools: Iterable[Tool]) -> None:
        self._scanner, self._syntax = scanner, syntax
        self._schemas = {tool.name: tool.parameters for tool in tools}
        self.named = False  # The latest call got as far as its name, so it was no mere mention of a marker.

    def read(self) -> Reading[tuple[str, str]]:
        """The name, and the arguments as a JSON object."""
        self.named = False
        call = yield from self._envelope() if self._syntax.envelope else self._named_call()
        if not self._syntax.pairs and (yield from self._scanner.peek(',"', ', "', ',\n"', ",\n ")):
            raise Mismatch  # The object closed early, and more arguments follow.
        return call

    def _named_call(self) -> Reading[tuple[str, str]]:
        scanner, syntax = self._scanner, self._syntax
        yield from scanner.expect(syntax.before_name)
        in_prose = yield from scanner.peek(" ")  # As in "between <tool_call> and </tool_call>".
        yield from scanner.skip_space()
        pieces: list[str] = []
        yield from scanner.run(NAME, pieces.append)
        name = self._checked_name("".join(pieces).strip(), must_be_offered=bool(in_prose))
        yield from scanner.expect(syntax.after_name)
        yield from scanner.skip_space()
        if syntax.pairs:
            return name, (yield from self._pairs(syntax.pairs, name))
        arguments = yield from scanner.json_value()
        _load(arguments, dict)
        return name, arguments

    def _envelope(self) -> Reading[tuple[str, str]]:
        """{"name": ..., "arguments": ...}, in either order. The arguments may be JSON inside a string."""
        scanner, name = self._scanner, ""
        fields: dict[str, str] = {}
        yield from scanner.expect("{")
        while not fields or (yield from scanner.take(",")):
            yield from scanner.skip_space()
            key = _ENVELOPE_KEYS.get(_load((yield from scanner.json_value()), str))
            if key is None or key in fields:
                raise Mismatch
            yield from scanner.expect(":")
            yield from scanner.skip_space()
            fields[key] = yield from scanner.json_value()
            if key == "name":
                # With no marker, only the name tells a call from an answer in JSON.
                name = self._checked_name(_load(fields[key], str), must_be_offered=self._syntax.bare)
            yield from scanner.skip_space()
        yield from scanner.expect("}")
        if not name:
            raise Mismatch
        arguments = fields.get("arguments", "{}")
        if arguments.startswith('"'):
            arguments = _load(arguments, str).strip()
        _load(arguments, dict)
        return name, arguments

    def _pairs(self, pairs: Pairs, name: str) -> Reading[str]:
        scanner = self._scanner
        texts: dict[str, str] = {}
        is_string: dict[str, bool] = {}
        while (yield from scanner.peek(words(pairs.before_key)[0])):
            key = yield from self._key(pairs, name)
            if any(pairs.kinds):
                if not (kind := (yield from scanner.take(*pairs.kinds))):
                    raise Mismatch
                is_string[key] = kind == pairs.kinds[0]
            text = yield from self._value(pairs)
            if texts.setdefault(key, text) != text:
                raise Mismatch
            yield from scanner.skip_space()
        yield from scanner.expect(self._syntax.end)
        return typed_arguments(texts, is_string, self._schemas.get(name), pairs.python_literals)

    def _key(self, pairs: Pairs, name: str) -> Reading[str]:
        scanner = self._scanner
        pieces: list[str] = []
        yield from scanner.expect(pairs.before_key)
        if (yield from scanner.until((words(pairs.after_key)[0], "\n"), pieces.append)) == "\n":
            raise Mismatch
        key = "".join(pieces).strip()
        listed = (self._schemas.get(name) or {}).get("properties")
        if not (key and NAME.fullmatch(key)) and not (isinstance(listed, dict) and key in listed):
            raise Mismatch
        yield from scanner.expect(pairs.after_key)
        return key

    def _value(self, pairs: Pairs) -> Reading[str]:
        scanner, end = self._scanner, pairs.after_value.strip()
        pieces: list[str] = []
        if (yield from scanner.until((end, *pairs.not_in_values), pieces.append)) != end:
            raise Mismatch
        yield from scanner.take(end)
        return "".join(pieces).removeprefix(pairs.padding).removesuffix(pairs.padding)

    def _checked_name(self, name: str, must_be_offered: bool) -> str:
        """A name that was not offered still makes a call, so that the client can tell the model so."""
        if name not in self._schemas and (must_be_offered or not _LIKELY_NAME.fullmatch(name)):
            raise Mismatch
        self.named = True
        return name


def _load(text: str, kind: type) -> Any:
    try:
        value = load_json(text)
        if isinstance(value, str):
            value.encode()  # An escape can spell a lone surrogate, which no response could carry.
    except ValueError:
        raise Mismatch from None
    if not isinstance(value, kind):
        raise Mismatch
    return value
