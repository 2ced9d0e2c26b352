"""What schema generators write that llguidance would refuse, although a reply can do without it."""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from copy import deepcopy
from typing import Any
from urllib.parse import quote, urljoin

from shardline.coordinator.front.text.schemas import Schema

_HOLD_VALUES = ("const", "enum", "default", "examples")
_HOLD_NAMES = ("properties", "patternProperties", "dependentSchemas", "$defs", "definitions")
_EMPTY_RULES = (("propertyNames", {"type": "string"}), ("uniqueItems", False))  # Zod's records have the first.
_BEYOND_REGULAR = re.compile(r"\(\?<?[=!]|\\[1-9]")  # Look-around and back-references.
# pydantic's formats that any string has.
_EMPTY_FORMATS = ("path", "file-path", "directory-path", "password", "binary")
# pydantic's formats that llguidance lacks. A pattern may allow less than its format does, but never more.
_FORMAT_PATTERNS = {
    **{
        f"uuid{n}": f"^[0-9a-f]{{8}}-[0-9a-f]{{4}}-{n}[0-9a-f]{{3}}-[89ab][0-9a-f]{{3}}-[0-9a-f]{{12}}$"
        for n in "1345678"
    },
    "base64": "^([A-Za-z0-9+/]{4})*([A-Za-z0-9+/]{2}==|[A-Za-z0-9+/]{3}=)?$",
    "base64url": "^([A-Za-z0-9_-]{4})*([A-Za-z0-9_-]{2}==|[A-Za-z0-9_-]{3}=)?$",
}


def tidied(node: Any, strict: bool) -> Any:
    """A schema without the keywords that say nothing and, unless `strict`, the patterns that cannot be enforced."""
    if isinstance(node, list):
        return [tidied(item, strict) for item in node]
    if not isinstance(node, Mapping):
        return node
    kept: dict[str, Any] = {}
    for keyword, value in node.items():
        if (value is None and keyword != "const") or (keyword, value) in _EMPTY_RULES:
            continue
        if keyword == "format" and value in _EMPTY_FORMATS:
            continue
        if keyword == "format" and isinstance(value, str) and value in _FORMAT_PATTERNS and not node.get("pattern"):
            kept["pattern"] = _FORMAT_PATTERNS[value]
        elif keyword == "anyOf" and strict and isinstance(value, list):
            kept[keyword] = tidied(_without_decimal_strings(value), strict)
        elif keyword in _HOLD_NAMES and isinstance(value, Mapping):
            kept[keyword] = {name: tidied(schema, strict) for name, schema in value.items()}
        elif strict or keyword != "pattern" or not _is_beyond_regular(value):
            kept[keyword] = value if keyword in _HOLD_VALUES else tidied(value, strict)
    return kept


def _is_beyond_regular(pattern: Any) -> bool:
    return isinstance(pattern, str) and bool(_BEYOND_REGULAR.search(pattern))


def _without_decimal_strings(options: list[Any]) -> list[Any]:
    """pydantic's Decimal is a number, or a string whose pattern looks ahead. The number is enough."""
    if not any(isinstance(option, Mapping) and option.get("type") == "number" for option in options):
        return options
    return [one for one in options if not (isinstance(one, Mapping) and _is_beyond_regular(one.get("pattern")))]


def with_local_references(schema: Schema) -> Schema:
    """A copy with no `$id`, whose references are JSON pointers from its root, so that it can be taken apart."""
    root = deepcopy(schema)
    nodes = list(_subschemas(root, "https://schema.invalid/", "#"))
    pointers: dict[str, str] = {}
    for node, base, pointer in nodes:
        pointers.setdefault(base, pointer)
        node.pop("$id", None)
        if isinstance(anchor := node.pop("$anchor", None), str):
            pointers[f"{base}#{anchor}"] = pointer
    for node, base, _ in nodes:
        if isinstance(reference := node.get("$ref"), str):
            address, _, fragment = reference.partition("#")
            address = _joined(base, address)
            if fragment[:1] in ("", "/") and address in pointers:
                node["$ref"] = pointers[address] + fragment
            else:
                node["$ref"] = pointers.get(f"{address}#{fragment}", reference)
    return root


def _subschemas(node: Any, base: str, pointer: str) -> Iterator[tuple[dict[str, Any], str, str]]:
    """Each with its base URI and its JSON pointer, outermost first."""
    if isinstance(node, list):
        for index, item in enumerate(node):
            yield from _subschemas(item, base, f"{pointer}/{index}")
    elif isinstance(node, dict):
        if isinstance(node.get("$id"), str):
            base = _joined(base, node["$id"].partition("#")[0])
        yield node, base, pointer
        for keyword, value in node.items():
            if keyword in _HOLD_NAMES and isinstance(value, dict):
                for name, part in value.items():
                    step = quote(name.replace("~", "~0").replace("/", "~1"))
                    yield from _subschemas(part, base, f"{pointer}/{keyword}/{step}")
            elif keyword not in _HOLD_VALUES:
                yield from _subschemas(value, base, f"{pointer}/{keyword}")


def _joined(base: str, address: str) -> str:
    with suppress(ValueError):
        return urljoin(base, address)
    return address
