"""What happened to one streamed request: when its tokens came, and how it ended."""

import json
from array import array
from dataclasses import dataclass, field
from typing import Any

from shardline.bench.sse import Event

_TEXT_FIELDS = ("content", "reasoning_content", "reasoning", "tool_calls")


@dataclass
class Exchange:
    """Times are in seconds on one clock."""

    scheduled: float
    sent: float
    ended: float | None = None  # None while it runs, and for good if the run is interrupted.
    arrivals: "array[float]" = field(default_factory=lambda: array("d"))  # Of the chunks that held output.
    first_chunk_tokens: int = 1  # Unless the server counts as it goes.
    input_tokens: int | None = None
    output_tokens: int | None = None
    finished: bool = False  # It has given a finish_reason.
    done: bool = False  # It has sent [DONE].
    status: int | None = None
    failure: str | None = None
    reason: str = ""

    def fail(self, kind: str, reason: str) -> None:
        """The first failure stands: an error event explains the cut that follows it."""
        if self.failure is None:
            self.failure, self.reason = kind, plain_line(" ".join(reason.split())[:400])

    def take(self, event: Event, now: float) -> None:
        if event.name == "error":
            self.fail("error_event", error_message(event.data))
        elif event.data.strip() == "[DONE]":
            self.done = True
        elif event.name != "ping":
            try:
                self._take_chunk(event.data, now)
            except (ValueError, TypeError, AttributeError, LookupError):
                self.fail("bad_reply", f"an event is not an OpenAI chunk: {event.data}")

    def _take_chunk(self, data: str, now: float) -> None:
        chunk = json.loads(data)
        if chunk.get("error") or chunk.get("object") == "error":
            self.fail("error_event", error_message(data))
            return
        counted_before = self.output_tokens or 0
        usage = chunk.get("usage") or {}
        if usage.get("completion_tokens"):
            self.output_tokens = int(usage["completion_tokens"])
        if usage.get("prompt_tokens"):
            self.input_tokens = int(usage["prompt_tokens"])
        if not chunk.get("choices") or self.finished:
            return
        choice = chunk["choices"][0]
        finish_reason = choice.get("finish_reason")
        if finish_reason in ("abort", "error"):
            self.fail("error_event", f"the reply ended with finish_reason '{finish_reason}'")
        self.finished = bool(finish_reason)
        new_tokens = (self.output_tokens or 0) - counted_before
        # A count that first appears at the end is the total, and says nothing of this chunk.
        counted = new_tokens > 0 and (counted_before > 0 or not self.arrivals)
        if counted and not self.arrivals:
            self.first_chunk_tokens = new_tokens
        if counted or _holds_output(choice) or (self.finished and not self.arrivals):
            self.arrivals.append(now)


def _holds_output(choice: dict[str, Any]) -> bool:
    delta = choice.get("delta") or {}
    return bool(choice.get("text") or choice.get("token_ids") or any(map(delta.get, _TEXT_FIELDS)))


def error_message(body: str) -> str:
    """The message in an error's body, wherever this server puts it."""
    try:
        found = json.loads(body)
    except ValueError:
        return body
    for key in ("error", "message", "detail"):
        if isinstance(found, dict) and found.get(key):
            found = found[key]
    return found if isinstance(found, str) else body


def plain_line(text: str) -> str:
    """A server's text, with nothing that a terminal would obey or XML would refuse."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
