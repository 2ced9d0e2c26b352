"""Reads one tool call. Anything that leaves its name or arguments in doubt is a Mismatch."""

import re
from collections.abc import Iterable

from shardline.coordinator.front.parsing.argument_types import typed_arguments
from shardline.coordinator.front.parsing.nested_arguments import read_nested
from shardline.coordinator.front.parsing.scanner import Mismatch, Reading, Scanner, loaded, words
from shardline.coordinator.front.text.reply_options import Tool
from shardline.coordinator.front.text.syntaxes import Pairs, ToolSyntax

_KEY = re.compile(r'[^\n<>"]+')
_ID = re.compile(r"\w*")
_NUMBERED = re.compile(r"(.*?)(:\d+)?")
LIKELY_NAME = re.compile(r"\w[\w.:/-]{0,255}")
# Any other key beside the name may be a misplaced argument.
_ENVELOPE_KEYS = {"name": "name", "arguments": "arguments", "parameters": "arguments", "type": "type", "id": "id"}


class CallReader:
    def __init__(self, scanner: Scanner, syntax: ToolSyntax, tools: Iterable[Tool]) -> None:
        self._scanner, self._syntax = scanner, syntax
        self._schemas = {tool.name: tool.parameters for tool in tools}
        self.named = False  # The latest call got as far as its name, so it was no mere mention of a marker.

    def read(self) -> Reading[tuple[str, str, str]]:
        """The name, the arguments as a JSON object, and the id if the call has one."""
        self.named, call_id = False, ""
        if self._syntax.envelope:
            name, arguments = yield from self._envelope()
        else:
            name, call_id = yield from self._head()
            arguments = yield from self._arguments(name)
        if self._syntax.escapes_strings and (yield from self._scanner.peek(',"', ', "', ',\n"', ",\n ")):
            raise Mismatch  # The object closed early, and more arguments follow.
        return name, arguments, call_id

    def _head(self) -> Reading[tuple[str, str]]:
        """The name and the id."""
        scanner, syntax = self._scanner, self._syntax
        yield from scanner.expect(syntax.before_name)
        in_prose = yield from scanner.peek(" ")  # As in "between <tool_call> and </tool_call>".
        yield from scanner.skip_space()
        pieces: list[str] = []
        yield from scanner.run(syntax.name_pattern, pieces.append)
        name, call_id = "".join(pieces).strip(), ""
        if syntax.namespace and (found := _NUMBERED.fullmatch(name.removeprefix(syntax.namespace))):
            name, call_id = found[1], syntax.namespace + found[0] if found[2] else ""
        self._checked_name(name, must_be_offered=bool(in_prose))
        if syntax.before_id and (yield from scanner.take(syntax.before_id)):
            yield from scanner.run(_ID, len)
        yield from scanner.expect(syntax.after_name)
        yield from scanner.skip_space()
        return name, call_id

    def _arguments(self, name: str) -> Reading[str]:
        scanner, syntax = self._scanner, self._syntax
        if syntax.pairs:
            return (yield from self._pairs(syntax.pairs, name))
        if syntax.quote:
            arguments = yield from read_nested(scanner, syntax.quote)
            yield from scanner.expect(syntax.end)
        else:
            arguments = yield from scanner.json_value()
        loaded(arguments, dict)
        return arguments

    def _envelope(self) -> Reading[tuple[str, str]]:
        """{"name": ..., "arguments": ...}, in either order. The arguments may be JSON inside a string."""
        scanner, name = self._scanner, ""
        fields: dict[str, str] = {}
        yield from scanner.expect("{")
        while not fields or (yield from scanner.take(",")):
            yield from scanner.skip_space()
            key = _ENVELOPE_KEYS.get(loaded((yield from scanner.json_value()), str))
            if key is None or key in fields:
                raise Mismatch
            yield from scanner.expect(":")
            yield from scanner.skip_space()
            fields[key] = yield from scanner.json_value()
            if key == "name":
                # With no marker, only the name tells a call from an answer in JSON.
                name = self._checked_name(loaded(fields[key], str), must_be_offered=self._syntax.bare)
            yield from scanner.skip_space()
        yield from scanner.expect("}")
        if not name:
            raise Mismatch
        arguments = fields.get("arguments", "{}")
        if arguments.startswith('"'):
            arguments = loaded(arguments, str).strip()
        loaded(arguments, dict)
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
        if not _KEY.fullmatch(key) and not (isinstance(listed, dict) and key in listed):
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
        if name not in self._schemas and (must_be_offered or not LIKELY_NAME.fullmatch(name)):
            raise Mismatch
        self.named = True
        return name
