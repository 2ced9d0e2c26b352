"""The grammar of one tool's call, in each syntax's own format."""

import json
from collections.abc import Mapping
from typing import Any

from shardline.coordinator.front.grammar.keywords import members, unescaped_string, unlisted_key
from shardline.coordinator.front.grammar.lark import Lark, quoted, without
from shardline.coordinator.front.grammar.nested_arguments import NestedGrammar
from shardline.coordinator.front.grammar.normalise import normalised, rebased, with_local_references
from shardline.coordinator.front.text.reply_options import Tool
from shardline.coordinator.front.text.schemas import Schema, UnsupportedSchemaError, branches, listed_values, types_of
from shardline.coordinator.front.text.syntaxes import Pairs, ToolSyntax

_ROOT = "#/$defs/parameters"
_COMBINING = {"$ref", "allOf", "anyOf", "oneOf"}


def call_grammar(lark: Lark, syntax: ToolSyntax, tool: Tool) -> str:
    parameters = arguments_schema(tool)
    if syntax.envelope:  # Written out, so that the schema stays a root and its references keep their meaning.
        # Its lexemes are JSON's own, or the lexer would have to choose between a call and an answer in JSON.
        key, name, envelope = (quoted(quoted(text)) for text in ("name", tool.name, syntax.envelope))
        return f'"{{" {key} /: ?/ {name} /, ?/ {envelope} /: ?/ {lark.json(parameters, tool.strict)} "}}"'
    if syntax.pairs:
        arguments = _PairGrammar(lark, syntax.pairs, with_local_references(parameters), tool.strict).arguments()
    elif syntax.quote:
        arguments = NestedGrammar(lark, syntax.quote, with_local_references(parameters), tool.strict).arguments()
    else:
        arguments = lark.json(parameters, tool.strict)
    if syntax.namespace:
        name = lark.literal(f"{syntax.before_name}{syntax.namespace}{tool.name}:")
        head = f"{name} /[0-9]{{1,6}}/ {lark.literal(syntax.after_name)}"
    else:
        head = lark.literal(syntax.before_name + tool.name + syntax.after_name)
    return f"{head} {arguments} {lark.literal(syntax.end)}"


def arguments_schema(tool: Tool) -> Schema:
    """A function takes no arguments but those that it lists, unless its schema says so."""
    schema = {"type": "object", **(normalised(tool.parameters, tool.strict) or {"properties": {}})}
    properties, required = schema.get("properties"), schema.get("required", [])
    if isinstance(properties, Mapping) and isinstance(required, list) and not _COMBINING & schema.keys():
        unlisted: Schema = {key: {} for key in required if isinstance(key, str) and key not in properties}
        return {"additionalProperties": False, **schema, "properties": {**properties, **unlisted}}
    return schema


class _PairGrammar:
    """The top level, and strings without quotes, are spelled out here. Other values are JSON."""

    def __init__(self, lark: Lark, pairs: Pairs, root: Schema, strict: bool) -> None:
        self._lark, self._pairs, self._root, self._strict = lark, pairs, root, strict
        self._end = pairs.padding + pairs.after_value

    def arguments(self) -> str:
        options = [self._object(branch) for branch in branches(self._root, self._root)]
        if not options:
            raise UnsupportedSchemaError("no arguments can satisfy it")
        return self._lark.either(option or '""' for option in options) if any(options) else ""

    def _object(self, schema: Schema) -> str:
        listed, needed, others = members(schema, self._strict)
        parts = []
        for key, member in listed.items():
            if value := self._value(member):
                pair = f"{self._lark.literal(self._pairs.before_key + key + self._pairs.after_key)} {value}"
                parts.append(pair if key in needed else f"({pair})?")
            elif key in needed:
                raise UnsupportedSchemaError(f"no value can satisfy {key!r}")
        if value := self._value(others):
            name = unlisted_key(listed)
            head = self._lark.literal(self._pairs.before_key)
            parts.append(f"({head} {self._lark.literal(self._pairs.after_key, after=name)} {value})*")
        return " ".join(parts)

    def _value(self, schema: Any) -> str:
        """A value and what ends it, or "" if there can be none."""
        lark, pairs = self._lark, self._pairs
        alternatives = branches(schema, self._root)
        strings, others = [], []
        for branch in alternatives:
            if (values := listed_values(branch)) is not None:
                strings += [quoted(value) for value in values if isinstance(value, str)]
                others += [self._spellings(value) for value in values if not isinstance(value, str)]
                continue
            kind = branch.get("type")
            if kind in ("string", None):
                strings.append(unescaped_string(branch, self._strict))
            if kind in ("boolean", "null"):
                others += map(self._spellings, (True, False) if kind == "boolean" else (None,))
            elif kind != "string":
                others.append(self._json(branch))
        options = []
        if strings:
            text = without(" | ".join(strings), [pairs.after_value.strip(), *pairs.not_in_values])
            if not any(pairs.kinds) and types_of(alternatives) & {"object", "array"}:
                text += r" & ~/(?s:\s*[\[{].*)/"  # The parser would read it as JSON, so it must follow its schema.
            options.append(f"{lark.literal(pairs.kinds[0] + pairs.padding)} {lark.literal(self._end, after=text)}")
        if others:
            start, end = lark.literal(pairs.kinds[1] + pairs.padding), lark.literal(self._end)
            options.append(f"{start} {lark.either(others)} {end}")
        return lark.either(options) if options else ""

    def _spellings(self, value: Any) -> str:
        in_python = self._pairs.python_literals and isinstance(value, bool | None)
        return quoted(json.dumps(value, ensure_ascii=False)) + (f' | "{value}"' if in_python else "")

    def _json(self, branch: Schema) -> str:
        schema = rebased(branch, _ROOT)
        if schema != branch:
            schema["$defs"] = {"parameters": rebased(self._root, _ROOT)}
        return self._lark.json(schema, self._strict)
