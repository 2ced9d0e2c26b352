"""What parsers and grammars need to know of JSON schemas. A tool's schema may be malformed, and must do no harm."""

import json
import operator
from collections.abc import Mapping
from typing import Any, NoReturn
from urllib.parse import unquote

Schema = Mapping[str, Any]

TYPE_NAMES = {
    type(None): "null",
    bool: "boolean",
    int: "integer",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
}
# References may form a cycle, so the work of following them is bounded.
_STEP_WORK = 256
_MAX_WORK = 1024 * _STEP_WORK


class UnsupportedSchemaError(ValueError):
    """Says why, in words that can follow the name of the request's field."""


def load_json(text: str) -> Any:
    """Raises ValueError for all that is not JSON, such as NaN."""
    try:
        return json.loads(text, parse_constant=_refuse)
    except RecursionError:
        raise ValueError("nested too deeply") from None


def _refuse(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is not JSON")


def branches(schema: Any, root: Schema) -> list[Schema]:
    """The alternatives that a schema allows, with references followed and at most one `type` in each."""
    found: list[Schema] = []
    pending = [schema]
    work = 0
    while pending:
        node = pending.pop()
        if not isinstance(node, Mapping):
            found += [] if node is False else [{}]
        elif (split := _split(node, root)) is None:
            found.append(node)
        else:
            rest = {key: value for key, value in node.items() if key != split[0]}
            for part in reversed(split[1]):
                pending.append(_merged(rest, part) if isinstance(part, Mapping) else part)
                work += _weight(pending[-1])
                if work > _MAX_WORK:
                    return [schema]
    return found


def _weight(node: Any) -> int:
    """The entries that merging copied, and a fixed cost."""
    copied = (node, node.get("properties"), node.get("required")) if isinstance(node, dict) else ()
    return _STEP_WORK + sum(len(part) for part in copied if isinstance(part, dict | list))


def _merged(outer: Schema, inner: Schema) -> Schema:
    merged = {**outer, **inner}
    for keyword, kind, combine in (("properties", dict, operator.or_), ("required", list, operator.add)):
        if isinstance(outer.get(keyword), kind) and isinstance(inner.get(keyword), kind):
            merged[keyword] = combine(outer[keyword], inner[keyword])
    return merged


def _split(node: Schema, root: Schema) -> tuple[str, list[Any]] | None:
    """A keyword that offers alternatives, and those alternatives."""
    if isinstance(reference := node.get("$ref"), str) and (target := resolve(reference, root)) is not None:
        return "$ref", [target]
    for keyword in ("anyOf", "oneOf", "allOf"):
        if isinstance(parts := node.get(keyword), list) and (keyword != "allOf" or len(parts) == 1):
            return keyword, parts
    if isinstance(names := node.get("type"), list):
        return "type", [{"type": name} for name in names if isinstance(name, str)]
    return None


def resolve(reference: str, root: Schema) -> Any:
    """What a reference such as "#/$defs/name" points to, or None."""
    start, *steps = unquote(reference).split("/")
    target: Any = root if start == "#" else None
    for step in steps:
        if isinstance(target, list) and step.isdecimal() and len(step) < 10 and int(step) < len(target):
            target = target[int(step)]
        else:
            target = target.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(target, Mapping) else None
    return target


def listed_values(branch: Schema) -> list[Any] | None:
    values = [branch["const"]] if "const" in branch else branch.get("enum")
    if not isinstance(values, list):
        return None
    return [value for value in values if "type" not in branch or branch["type"] in types_of_value(value)]


def types_of(alternatives: list[Schema]) -> set[str]:
    types: set[str] = set()
    for branch in alternatives:
        if (values := listed_values(branch)) is not None:
            types.update(TYPE_NAMES[type(value)] for value in values)
        else:
            types.update([branch["type"]] if isinstance(branch.get("type"), str) else TYPE_NAMES.values())
    return types


def types_of_value(value: Any) -> tuple[str, ...]:
    return ("integer", "number") if type(value) is int else (TYPE_NAMES[type(value)],)
