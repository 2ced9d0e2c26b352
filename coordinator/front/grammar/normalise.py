"""Rewriting JSON schemas for llguidance: dropping keywords that it refuses needlessly, and moving references."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any
from urllib.parse import quote, urljoin

_BASE_URI = "https://schema.invalid/"  # Of a schema with no `$id`. Nothing is ever fetched.
_HOLD_VALUES = ("const", "enum", "default", "examples")
_HOLD_NAMES = ("properties", "patternProperties", "dependentSchemas", "$defs", "definitions")
_EMPTY_RULES = (
    ("propertyNames", {"type": "string"}),  # Zod's records have it.
    ("uniqueItems", False),
    *(("format", name) for name in ("path", "file-path", "directory-path", "password", "binary")),  # pydantic's.
)
_BEYOND_REGULAR = re.compile(r"\(\?<?[=!]|\\[1-9]")  # Look-around and back-references.
# pydantic's formats that llguidance lacks. A pattern may allow less than its format does, but never more.
_FORMAT_PATTERNS = {
    **{
        f"uuid{n}": f"^[0-9a-f]{{8}}-[0-9a-f]{{4}}-{n}[0-9a-f]{{3}}-[89ab][0-9a-f]{{3}}-[0-9a-f]{{12}}$"
        for n in "1345678"
    },
    "base64": "^([A-Za-z0-9+/]{4})*([A-Za-z0-9+/]{2}==|[A-Za-z0-9+/]{3}=)?$",
    "base64url": "^([A-Za-z0-9_-]{4})*([A-Za-z0-9_-]{2}==|[A-Za-z0-9_-]{3}=)?$",
}


def normalised(schema: Any, strict: bool) -> Any:
    """A copy without the keywords that say nothing and, unless `strict`, the patterns that cannot be enforced."""
    for node, _, _ in _subschemas(root := _copy(schema)):
        for keyword, value in list(node.items()):
            if (value is None and keyword != "const") or (keyword, value) in _EMPTY_RULES:
                del node[keyword]
        if isinstance(form := node.get("format"), str) and form in _FORMAT_PATTERNS and not node.get("pattern"):
            node["pattern"] = _FORMAT_PATTERNS[node.pop("format")]
        if strict and isinstance(node.get("anyOf"), list):
            node["anyOf"] = _without_decimal_strings(node["anyOf"])
        if not strict and _is_beyond_regular(node.get("pattern")):
            del node["pattern"]
    return root


def _is_beyond_regular(pattern: Any) -> bool:
    return isinstance(pattern, str) and bool(_BEYOND_REGULAR.search(pattern))


def _without_decimal_strings(options: list[Any]) -> list[Any]:
    """pydantic's Decimal is a number, or a string whose pattern looks ahead. The number is enough."""
    if not any(isinstance(option, Mapping) and option.get("type") == "number" for option in options):
        return options
    return [one for one in options if not (isinstance(one, Mapping) and _is_beyond_regular(one.get("pattern")))]


def with_local_references(schema: Any) -> Any:
    """A copy with no `$id`, whose references are JSON pointers from its root, so that it can be taken apart."""
    nodes = list(_subschemas(root := _copy(schema)))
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


def rebased(schema: Any, base: str) -> Any:
    """A copy whose references still hold once the schema's root has moved to `base`."""
    for node, _, _ in _subschemas(root := _copy(schema)):
        if isinstance(reference := node.get("$ref"), str) and reference.partition("/")[0] == "#":
            node["$ref"] = base + reference[1:]
    return root


def _copy(schema: Any) -> Any:
    return json.loads(json.dumps(schema))  # Unlike deepcopy, it gives each use of a shared part a copy of its own.


def _subschemas(node: Any, base: str = _BASE_URI, pointer: str = "#") -> Iterator[tuple[dict[str, Any], str, str]]:
    """Every subschema, with its base URI and JSON pointer. Each is yielded before its parts, and may be edited."""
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
