"""The grammar of Gemma 4's arguments, which nest as JSON does but have bare keys and a token in place of quotes."""

import json
from functools import partial
from typing import Any

from shardline.coordinator.front.grammar.keywords import CONDITIONS, members, refuse, unescaped_string, unlisted_key
from shardline.coordinator.front.grammar.lark import Lark, quoted, without
from shardline.coordinator.front.parsing.nested_arguments import BARE_KEY
from shardline.coordinator.front.text.schemas import Schema, UnsupportedSchemaError, branches, listed_values

_NUMBER_RULES = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
_ARRAY_RULES = {"uniqueItems", "contains", "unevaluatedItems"}
_ANY_TYPE = ("string", "number", "boolean", "null", "array", "object")


class NestedGrammar:
    """Keys come in alphabetical order, in which the template shows them to the model."""

    def __init__(self, lark: Lark, quote: str, root: Schema, strict: bool) -> None:
        self._lark, self._quote, self._root, self._strict = lark, quote, root, strict
        self._rules: dict[int, str] = {}  # By the id of a node of the schema, so that references can form a cycle.

    def arguments(self) -> str:
        if not (rule := self._value(self._root)):
            raise UnsupportedSchemaError("no arguments can satisfy it")
        return rule

    def _value(self, schema: Any) -> str:
        """A rule, or "" if there can be no value."""
        if id(schema) not in self._rules:
            if not (possible := [each for each in branches(schema, self._root) if listed_values(each) != []]):
                return ""
            self._lark.recursive_rule(partial(self._alternatives, schema, possible))
        return self._rules[id(schema)]

    def _alternatives(self, schema: Any, possible: list[Schema], name: str) -> str:
        self._rules[id(schema)] = name
        options: list[str] = []
        for branch in possible:
            if (values := listed_values(branch)) is not None:
                options += map(self._constant, values)
                continue
            refuse({"anyOf", "oneOf", *CONDITIONS} & branch.keys(), self._strict)
            kinds = [branch["type"]] if "type" in branch else ["object"] if "properties" in branch else _ANY_TYPE
            options += (self._typed(kind, branch) for kind in kinds)
        return " | ".join(options)

    def _typed(self, kind: Any, schema: Schema) -> str:
        if kind == "string":
            return self._string(without(unescaped_string(schema, self._strict), [self._quote]))
        if kind in ("object", "array"):
            return self._object(schema) if kind == "object" else self._array(schema)
        return self._lark.json({"type": kind} | {k: schema[k] for k in _NUMBER_RULES if k in schema}, self._strict)

    def _string(self, text: str) -> str:
        return f"{self._lark.literal(self._quote)} {self._lark.literal(self._quote, after=text)}"

    def _key(self, key: str) -> str:
        is_bare = key and key == key.strip() and BARE_KEY.fullmatch(key)
        return quoted(f"{key}:") if is_bare else f'{self._string(quoted(key))} ":"'

    def _constant(self, value: Any) -> str:
        if isinstance(value, dict):
            entries = (f"{self._key(key)} {self._constant(value[key])}" for key in sorted(value, key=str.lower))
            return '"{" ' + ' "," '.join(entries) + ' "}"'
        if isinstance(value, list):
            return '"[" ' + ' "," '.join(map(self._constant, value)) + ' "]"'
        return self._string(quoted(value)) if isinstance(value, str) else quoted(json.dumps(value))

    def _object(self, schema: Schema) -> str:
        """Built from the last key back. `first` is the members from here on, and `later` the same after a comma."""
        lark = self._lark
        listed, needed, others = members(schema, self._strict)
        first = later = '""'
        if value := self._value(others):
            pair = f"{lark.literal(':', after=unlisted_key(listed))} {value}"
            later = lark.rule(f'("," {pair})*')
            first = lark.rule(f"({pair} {later})?")
        for key in sorted(listed, key=str.lower, reverse=True):
            if value := self._value(listed[key]):
                onwards = lark.rule(f"{self._key(key)} {value} {later}")
                first = onwards if key in needed else lark.either([onwards, first])
                later = lark.rule(f'"," {onwards}' if key in needed else f'"," {onwards} | {later}')
            elif key in needed:
                raise UnsupportedSchemaError(f"no value can satisfy {key!r}")
        return f'"{{" {first} "}}"'

    def _array(self, schema: Schema) -> str:
        refuse({rule for rule in _ARRAY_RULES if schema.get(rule)}, self._strict)
        least, most, fixed = schema.get("minItems", 0), schema.get("maxItems"), schema.get("prefixItems", [])
        if type(least) is not int or type(most) not in (int, type(None)) or not isinstance(fixed, list):
            raise UnsupportedSchemaError("'minItems' and 'maxItems' must be integers, and 'prefixItems' a list")
        items, rest = [self._value(item) for item in fixed[:most]], self._value(schema.get("items", True))
        most = most if rest else len(items)
        if not all(items) or (most is not None and most < max(least, 0)):
            raise UnsupportedSchemaError("no array can satisfy it")
        if most == 0:
            return '"[" "]"'
        start = items or [rest]
        body = ' "," '.join(start)
        if most is None or most > len(start):
            body += f' ("," {rest}){{{max(0, least - len(start))},{"" if most is None else most - len(start)}}}'
        return f'"[" ({body}){"" if least > 0 else "?"} "]"'
