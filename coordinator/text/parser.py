"""The state machine that sorts a reply's text into reasoning, content and tool calls."""

from collections.abc import Iterable

from shardline.coordinator.text.parsed import Parsed


class ReplyParser:
    def __init__(self) -> None:
        self.reasoning_tokens = 0
        self.called = False  # After the last feed: the reply holds calls, and all of them are whole.

    def feed(self, texts: Iterable[str], tail: str | None = None) -> Parsed:
        """`texts` has one entry for each token. `tail` ends the reply: it is what the detokenizer held back."""
        return Parsed(content="".join(texts) + (tail or ""))
