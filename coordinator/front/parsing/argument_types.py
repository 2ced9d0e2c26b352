"""Gives unquoted arguments the types that their tool's schema asks for. The schema may be malformed or cyclic."""

import json
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cached_property, partial
from itertools import islice
from typing import Any

from shardline.coordinator.front.text.schemas import TYPE_NAMES, Schema, load_json, resolve, types_of_value

Types = frozenset[str]
Rule = Callable[[Schema, Schema], Types | None]  # What a node says by itself, given the base of its references.

_ANY = frozenset(TYPE_NAMES.values())
_STRING = frozenset({"string"})
_NOTHING: Types = frozenset()
_SYNONYMS = {"number": ("number", "integer"), "str": ("string",)}
_PYTHON_LITERALS = {"True": "true", "False": "false", "None": "null"}
_PATTERN_PREFIX = re.compile(r"\^([\w-]{1,64})(?![?*{])")
# This runs on the event loop, so the schema nodes visited are bounded by the length of the call.
_STEPS_PER_CALL, _STEPS_PER_ARGUMENT = 4096, 64
_ENTRIES_PER_STEP = 8
_MAX_DEPTH = 256


def typed_arguments(
    texts: Mapping[str, str], is_string: Mapping[str, bool], parameters: Schema | None, python_literals: bool
) -> str:
    """The arguments as a JSON object. `is_string` has those whose type the call itself states."""
    resolver, members = _Resolver(parameters or {}, texts), []
    for key, text in texts.items():
        types = (_STRING if is_string[key] else _NOTHING) if key in is_string else resolver.types(key)
        members.append(f"{json.dumps(key, ensure_ascii=False)}: {_typed_json(text, types, python_literals)}")
    return f"{{{', '.join(members)}}}"


def _typed_json(text: str, types: Types, python_literals: bool) -> str:
    """The value stays a string if it is not JSON, or if only a string fits `types`."""
    literal = text.strip()
    if python_literals or "string" not in types:
        literal = _PYTHON_LITERALS.get(literal, literal)
    if types != _STRING:
        with suppress(ValueError):
            value = load_json(literal)
            if "string" not in types or (not isinstance(value, str) and types.intersection(types_of_value(value))):
                return literal
    return json.dumps(text, ensure_ascii=False)


class _Resolver:
    """For one call: its other arguments decide which branch of a union applies."""

    def __init__(self, root: Schema, texts: Mapping[str, str]) -> None:
        self._root, self._texts = root, texts
        self._steps = _STEPS_PER_CALL
        self._seen: dict[tuple[Rule, int], Types | None] = {}
        self._values: dict[str, Any] = {}  # The arguments that can be read as JSON.
        for key, text in texts.items():
            with suppress(ValueError):
                self._values[key] = load_json(_PYTHON_LITERALS.get(text.strip(), text))

    def types(self, key: str) -> Types:
        """An argument that the schema does not describe is a string."""
        self._steps = max(self._steps, 0) + _STEPS_PER_ARGUMENT
        for rule in (self._listed, self._unlisted):
            if (types := self._walk(self._root, self._root, partial(rule, key), 0, picks=True)) is not None:
                return types
        return _STRING

    def _walk(self, node: Any, base: Schema, rule: Rule, depth: int, picks: bool = False) -> Types | None:
        """Apply `rule` through references and combinators, once to each node. None means that no node tells."""
        self._steps -= 1
        if not isinstance(node, Mapping):
            return _ANY if node is True and not picks else None
        if (seen := (rule, id(node))) in self._seen:
            return self._seen[seen]
        self._seen[seen] = None  # A cycle adds nothing.
        if isinstance(node.get("$id"), str) and not node["$id"].startswith("#"):
            base = node
        found = [rule(node, base)]
        for options, scope in self._subschemas(node, base, depth, picks) if depth < _MAX_DEPTH else ():
            answers = []
            for option in options:
                answers.append(self._walk(option, scope, rule, depth + 1, picks) if self._steps > 0 else None)
            if told := [types for types in answers if types is not None]:
                found.append(_NOTHING.union(*told))
        told = [types for types in found if types is not None]
        result = told[0].intersection(*told[1:]) if told else None
        if result is not None and node.get("nullable") is True and not picks:
            result |= {"null"}
        self._seen[seen] = result
        return result

    def _subschemas(self, node: Schema, base: Schema, depth: int, picks: bool) -> list[tuple[list[Any], Schema]]:
        """Lists of alternatives, each with its base. One of every list must hold.

        With `picks`, those that the call contradicts are left out, unless that leaves none.
        """

        def fits(option: Any) -> bool:
            return self._steps <= 0 or self._walk(option, base, self._fit, depth + 1) != _NOTHING

        groups = [([part], base) for part in self._entries(node.get("allOf"))]
        if isinstance(reference := node.get("$ref"), str) and self._steps > 0:
            self._steps -= len(reference) // 16
            address, _, pointer = reference.partition("#")
            scope = self._named.get(address.rpartition("/")[2], {}) if address else base
            groups.append(([self._named.get(reference) or resolve(f"#{pointer}", scope)], scope))
        for keyword in ("anyOf", "oneOf"):
            if options := self._entries(node.get(keyword)):
                groups.append(((picks and list(filter(fits, options))) or options, base))
        if picks and "if" in node:
            groups.append(([node.get("then" if fits(node["if"]) else "else")], base))
        return groups

    @cached_property
    def _named(self) -> dict[str, Schema]:
        """The root and its definitions, by the last segment of their `$id`, and by their `$anchor`."""
        nodes = [self._root]
        for keyword in ("$defs", "definitions"):
            nodes += [node for _, node in self._entries(self._root.get(keyword), dict)]
        return {
            prefix + name[-256:].removesuffix("#").rpartition("/")[2]: node
            for node in nodes
            for keyword, prefix in (("$id", ""), ("$anchor", "#"))
            if isinstance(node, Mapping) and isinstance(name := node.get(keyword), str)
        }

    def _listed(self, key: str, node: Schema, base: Schema) -> Types | None:
        properties = node.get("properties")
        return self._value(key, properties[key], base) if isinstance(properties, dict) and key in properties else None

    def _unlisted(self, key: str, node: Schema, base: Schema) -> Types | None:
        """A client's regex could take exponential time, so only its literal prefix is matched."""
        schemas = []
        for pattern, schema in self._entries(node.get("patternProperties"), dict):
            prefix = None if "|" in pattern else _PATTERN_PREFIX.match(pattern)
            if key.startswith(prefix[1] if prefix else ""):
                schemas.append(schema)
        schemas = schemas or [node.get("additionalProperties") or node.get("unevaluatedProperties")]
        told = [self._value(key, schema, base) for schema in schemas if schema]
        return _NOTHING.union(*told) if told else None

    def _value(self, key: str, schema: Any, base: Schema) -> Types:
        types = self._walk(schema, base, partial(self._stated, key), 0)
        return _ANY if types is None else types

    def _stated(self, key: str, node: Schema, base: Schema) -> Types:
        stated = node.get("type")
        names = [name.lower() for name in self._entries(stated) or [stated] if isinstance(name, str)]
        types = frozenset(each for name in names for each in _SYNONYMS.get(name, (name,))) or _ANY
        if (values := self._enum(node)) is not None:
            spelled = types_of_value(self._values[key]) if self._is_among(key, values) else ()
            types &= {*spelled, *(_STRING if str in map(type, values) else ())}
        return types

    def _fit(self, node: Schema, base: Schema) -> Types:
        """Nothing if the call lacks a required argument, or has one outside its `enum` or `const`."""
        if any(isinstance(key, str) and key not in self._texts for key in self._entries(node.get("required"))):
            return _NOTHING
        for key, schema in self._entries(node.get("properties"), dict):
            values = self._enum(schema) if key in self._texts else None
            if values is not None and self._texts[key] not in values and not self._is_among(key, values):
                return _NOTHING
        return _ANY

    def _enum(self, node: Any) -> list[Any] | None:
        if not isinstance(node, Mapping):
            return None
        return [node["const"]] if "const" in node else self._entries(node.get("enum")) or None

    def _is_among(self, key: str, values: list[Any]) -> bool:
        return key in self._values and self._values[key] in values

    def _entries(self, container: Any, kind: type[list[Any] | dict[str, Any]] = list) -> list[Any]:
        """A list's items or an object's members, as many as the steps left pay for."""
        if not isinstance(container, kind):
            return []
        limit = _ENTRIES_PER_STEP * max(self._steps, 1)
        entries = list(islice(container.items() if isinstance(container, dict) else container, limit))
        self._steps -= len(entries) // _ENTRIES_PER_STEP
        return entries
