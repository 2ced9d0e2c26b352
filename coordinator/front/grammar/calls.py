"""The grammar of one tool's call, in each syntax's own format."""

import json
from collections.abc import Mapping
from typing import Any

from shardline.coordinator.front.grammar.lark import ANY_TEXT, Lark, quoted, regex, without
from shardline.coordinator.front.grammar.normalise import normalised, rebased, with_local_references
from shardline.coordinator.front.text.reply_options import Tool
from shardline.coordinator.front.text.schemas import Schema, UnsupportedSchemaError, branches, listed_values, types_of
from shardline.coordinator.front.text.syntaxes import Pairs, ToolSyntax

_ROOT = "#/$defs/parameters"
_COMBINING = {"$ref", "allOf", "anyOf", "oneOf"}
_CONDITIONS = {"allOf", "not", "if", "$ref"}
_OBJECT_RULES = {"patternProperties", "propertyNames", "minProperties", "maxProperties", "dependentRequired"}
_OBJECT_RULES |= {"dependentSchemas", "dependencies", "enum", "const", *_CONDITIONS}
_DATE = (
    r"[1-9]\d{3}-((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
    r"|[1-9]\d(0[48]|[2468][048]|[13579][26])-02-29"
)
_TIME = r"([01]\d|2[0-3]):[0-5]\d:[0-5]\d(\.\d{1,9})?(Z|[+-]([01]\d|2[0-3]):[0-5]\d)"
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"({_DATE})T{_TIME}",
    "uuid": r"[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
    "email": r"[\w+-]+(\.[\w+-]+)*@[a-zA-Z0-9]+([.-][a-zA-Z0-9]+)*\.[a-zA-Z]{2,}",
}


def call_grammar(lark: Lark, syntax: ToolSyntax, tool: Tool) -> str:
    parameters = _closed(normalised(tool.parameters, tool.strict))
    if syntax.envelope:  # Written out, so that the schema stays a root and its references keep their meaning.
        # Its lexemes are JSON's own, or the lexer would have to choose between a call and an answer in JSON.
        key, name, envelope = (quoted(quoted(text)) for text in ("name", tool.name, syntax.envelope))
        return f'"{{" {key} /: ?/ {name} /, ?/ {envelope} /: ?/ {lark.json(parameters, tool.strict)} "}}"'
    if syntax.pairs is None:
        arguments = lark.json(parameters, tool.strict)
    else:
        arguments = _PairGrammar(lark, syntax.pairs, with_local_references(parameters), tool.strict).arguments()
    head = lark.literal(syntax.before_name + tool.name + syntax.after_name)
    return f"{head} {arguments} {lark.literal(syntax.end)}"


def _closed(parameters: Schema | None) -> Schema:
    """A function takes no arguments but those that it lists, unless its schema says so."""
    schema = {"type": "object", **(parameters or {"properties": {}})}
    properties, required = schema.get("properties"), schema.get("required", [])
    if isinstance(properties, Mapping) and isinstance(required, list) and not _COMBINING & schema.keys():
        unlisted: Schema = {key: {} for key in required if isinstance(key, str) and key not in properties}
        return {"additionalProperties": False, **schema, "properties": {**properties, **unlisted}}
    return schema


class _PairGrammar:
    """llguidance knows schemas only as JSON, so the top level, and strings without quotes, are spelled out here."""

    def __init__(self, lark: Lark, pairs: Pairs, root: Schema, strict: bool) -> None:
        self._lark, self._pairs, self._root, self._strict = lark, pairs, root, strict
        self._end = pairs.padding + pairs.after_value

    def arguments(self) -> str:
        options = [self._object(branch) for branch in branches(self._root, self._root)]
        if not options:
            raise UnsupportedSchemaError("no arguments can satisfy it")
        return self._lark.either(option or '""' for option in options) if any(options) else ""

    def _object(self, schema: Schema) -> str:
        self._refuse(_OBJECT_RULES & schema.keys())
        properties, required = schema.get("properties", {}), schema.get("required", [])
        if not isinstance(properties, Mapping) or not isinstance(required, list):
            raise UnsupportedSchemaError("'properties' must be an object, and 'required' a list")
        needed = dict.fromkeys(key for key in required if isinstance(key, str))
        parts = []
        for key in {**properties, **needed}:
            if value := self._value(properties.get(key, {})):
                pair = f"{self._lark.literal(self._pairs.before_key + key + self._pairs.after_key)} {value}"
                parts.append(pair if key in needed else f"({pair})?")
            elif key in needed:
                raise UnsupportedSchemaError(f"no value can satisfy {key!r}")
        if value := self._value(schema.get("additionalProperties", "properties" not in schema)):
            name = r"/[\w.-]{1,64}/" + "".join(f" & ~{quoted(key)}" for key in {**properties, **needed})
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
                strings.append(self._string(branch))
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

    def _string(self, schema: Schema) -> str:
        self._refuse(_CONDITIONS & schema.keys())
        least, most = schema.get("minLength", 0), schema.get("maxLength")
        pattern, form = schema.get("pattern"), schema.get("format")
        if type(least) is not int or type(most) not in (int, type(None)) or not isinstance(pattern, str | None):
            raise UnsupportedSchemaError("'minLength' and 'maxLength' must be integers, and 'pattern' a string")
        parts = [f"/(?s:.{{{least},{'' if most is None else most}}})/" if least or most is not None else ANY_TEXT]
        if pattern:  # Unless it is anchored, it may match anywhere in the string.
            ends = pattern.endswith("$") and not pattern.endswith("\\$")
            core = regex((pattern[:-1] if ends else pattern).removeprefix("^"))
            parts.append(f"({'' if pattern[0] == '^' else ANY_TEXT} {core} {'' if ends else ANY_TEXT})")
        if isinstance(form, str) and form in _FORMATS:
            parts.append(regex(_FORMATS[form]))
        elif form is not None:
            self._refuse({f"format: {form}"})
        return " & ".join(parts)

    def _refuse(self, keywords: set[str]) -> None:
        if keywords and self._strict:
            raise UnsupportedSchemaError(f"{min(keywords)!r} cannot be enforced in this model's syntax for calls")
