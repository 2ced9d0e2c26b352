"""What schema generators write that llguidance would refuse, although a reply can do without it."""

import re
from collections.abc import Mapping
from typing import Any

_HOLD_VALUES = ("const", "enum", "default", "examples")
_HOLD_NAMES = ("properties", "patternProperties", "dependentSchemas", "$defs", "definitions")
_EMPTY_RULES = (("propertyNames", {"type": "string"}), ("uniqueItems", False))  # Zod's records have the first.
_BEYOND_REGULAR = re.compile(r"\(\?<?[=!]|\\[1-9]")  # Look-around and back-references.


def tidied(node: Any, strict: bool) -> Any:
    """A schema without the keywords that say nothing and, unless `strict`, the patterns that cannot be enforced."""
    if isinstance(node, list):
        return [tidied(item, strict) for item in node]
    if not isinstance(node, Mapping):
        return node
    kept = {}
    for keyword, value in node.items():
        if (value is None and keyword != "const") or (keyword, value) in _EMPTY_RULES:
            continue
        if keyword in _HOLD_NAMES and isinstance(value, Mapping):
            kept[keyword] = {name: tidied(schema, strict) for name, schema in value.items()}
        elif strict or keyword != "pattern" or not (isinstance(value, str) and _BEYOND_REGULAR.search(value)):
            kept[keyword] = value if keyword in _HOLD_VALUES else tidied(value, strict)
    return kept
