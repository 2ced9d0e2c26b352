"""A reply's text, sorted into reasoning, content and tool calls."""

from collections.abc import Iterable
from dataclasses import dataclass, field


@dataclass(slots=True)
class CallDelta:
    index: int
    name: str | None = None  # Only in a call's first delta.
    arguments: str = ""  # They become valid JSON only once the call is whole.
    withdrawn: bool = False  # The call broke or was cut off after it began; its text is in the content instead.


@dataclass(slots=True)
class Parsed:
    reasoning: str = ""
    content: str = ""
    calls: list[CallDelta] = field(default_factory=list)  # At most one for each index.


def join(parts: Iterable[Parsed]) -> Parsed:
    """The whole reply: one entry for each call, without those that were withdrawn."""
    parts = list(parts)
    calls: dict[int, list[CallDelta]] = {}
    for part in parts:
        for delta in part.calls:
            calls.setdefault(delta.index, []).append(delta)
    kept = [deltas for deltas in calls.values() if not deltas[-1].withdrawn]
    return Parsed(
        "".join(part.reasoning for part in parts),
        "".join(part.content for part in parts),
        [CallDelta(i, deltas[0].name, "".join(delta.arguments for delta in deltas)) for i, deltas in enumerate(kept)],
    )
