"""A reply's text, sorted into reasoning, content and tool calls."""

from collections.abc import Iterable
from dataclasses import dataclass, field


@dataclass(frozen=True, slots=True)
class ToolCall:
    index: int  # Among the reply's calls.
    name: str
    arguments: str  # A JSON object.
    id: str = ""  # If the model gave it one.


@dataclass(slots=True)
class Parsed:
    reasoning: str = ""
    content: str = ""
    calls: list[ToolCall] = field(default_factory=list)


def join(parts: Iterable[Parsed]) -> Parsed:
    parts = list(parts)
    return Parsed(
        "".join(part.reasoning for part in parts),
        "".join(part.content for part in parts),
        [call for part in parts for call in part.calls],
    )
