"""Limits on what reaches llguidance, which recurses through a schema: a stack overflow there ends the process."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from shardline.coordinator.text.schemas import UnsupportedSchemaError, resolve

MAX_DEPTH = 64
MAX_DEPTH_THROUGH_REFERENCES = 256  # A level takes about 5 KB, and a thread's stack may have only 2 MB.
MAX_REFERENCES = 512
MAX_PROPERTIES = 5000  # Compiling takes time by their square.


def check_limits(source: Any) -> None:
    """`source` is a schema, a regex or a list of choices."""
    objects = [node for _, node in _objects(source)]
    properties = sum(max(_size(node.get("properties")), _size(node.get("required"))) for node in objects)
    if properties > MAX_PROPERTIES:
        raise UnsupportedSchemaError(f"it has {properties} properties, and the limit is {MAX_PROPERTIES}")
    if references := _references(source):
        if len(references) > MAX_REFERENCES:
            raise UnsupportedSchemaError(f"it refers to {len(references)} parts, and the limit is {MAX_REFERENCES}")
        scoped = any("$id" in node for node in objects[1:])  # This changes what a reference means.
        if _depth_through(source, references, scoped) > MAX_DEPTH_THROUGH_REFERENCES:
            raise UnsupportedSchemaError(f"its references nest more than {MAX_DEPTH_THROUGH_REFERENCES} levels deep")
    try:
        json.dumps(source, ensure_ascii=False, allow_nan=False).encode()
    except ValueError:
        raise UnsupportedSchemaError("it holds NaN, infinity or a lone surrogate") from None


def _objects(source: Any) -> Iterator[tuple[int, Mapping[str, Any]]]:
    """Each JSON object and its depth, outermost first."""
    level = [source]
    for depth in range(1, MAX_DEPTH + 1):
        objects = [node for node in level if isinstance(node, Mapping)]
        yield from ((depth, node) for node in objects)
        level = [item for node in level if isinstance(node, list) for item in node]
        level += [value for node in objects for value in node.values()]
        if not level:
            return
    raise UnsupportedSchemaError(f"it is nested more than {MAX_DEPTH} levels deep")


def _references(source: Any) -> dict[str, int]:
    """Each reference, and the depth of its deepest use."""
    return {node["$ref"]: depth for depth, node in _objects(source) if isinstance(node.get("$ref"), str)}


def _depth_through(root: Any, references: Mapping[str, int], scoped: bool) -> int:
    """A bound on the depth of a walk that follows each reference once. What cannot be resolved may lead anywhere."""
    uses: dict[str, Mapping[str, int]] = {}
    for name in references:
        target = None if scoped else resolve(name, root)
        uses[name] = references if target is None else _references(target)
    reach = {name: {name, *used} for name, used in uses.items()}
    for middle, onward in reach.items():
        for reached in reach.values():
            if middle in reached:
                reached |= onward
    depths: dict[str, int] = {}
    for name in sorted(reach, key=lambda name: len(reach[name])):
        cycle = {other for other in reach[name] if name in reach[other]}
        below = max((depths[other] for other in reach[name] - cycle), default=0)
        depths[name] = below + sum(max(uses[other].values(), default=0) for other in cycle)
    return max(depths.values())


def _size(value: Any) -> int:
    return len(value) if isinstance(value, Mapping | list) else 0
