"""Telling a chat's control tokens from text that only spells them.

The control tokens in a template's own strings are put between two marks before it renders. The marks are lone
surrogates, which no request may hold, so whatever the template makes of a client's text, that text stays unmarked.
"""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, Self

from shardline.coordinator.front.text.syntaxes import REASONING_SYNTAXES, TOOL_SYNTAXES

_OPEN, _CLOSE = "\ud800", "\ud801"
_MARKED = re.compile(f"{_OPEN}([^{_OPEN}{_CLOSE}]+){_CLOSE}")

# What models write inside their own turns. Those named here are openPangu's.
_REASONING_MARKERS = " ".join(f"{s.start} {s.end}" for s in REASONING_SYNTAXES.values()) + " [unused16] [unused17]"
_CALL_MARKERS = " ".join(marker for s in TOOL_SYNTAXES.values() for marker in s.markers) + " [unused11] [unused12]"


class ChatText(str):
    """A rendered chat, which knows where its control tokens are."""

    _marked: str
    images: Sequence[int] = ()  # Which of the chat's images each of its placeholders stands for.

    @classmethod
    def from_marked(cls, marked: str) -> Self:
        text = cls(_unmarked(marked))
        text._marked = marked
        return text

    def count_token(self, token: str) -> int:
        return self._marked.count(f"{_OPEN}{token}{_CLOSE}")

    def replacing(self, token: str, marked: Sequence[str]) -> "ChatText":
        """With one of these texts in each place of a control token."""
        first, *rest = self._marked.split(f"{_OPEN}{token}{_CLOSE}")
        text = ChatText.from_marked(first + "".join(new + old for new, old in zip(marked, rest, strict=True)))
        text.images = self.images
        return text

    def pieces(self) -> list[str]:
        """Text and control tokens in turn, with text first and last."""
        return [_unmarked(piece) for piece in _MARKED.split(self._marked)]


class ControlTokens:
    def __init__(self, tokens: Collection[str]) -> None:
        self._tokens = sorted(tokens, key=len, reverse=True)
        self._of_calls = [token for token in self._tokens if token in _CALL_MARKERS]
        self._of_replies = self._of_calls + [token for token in self._tokens if token in _REASONING_MARKERS]

    def found_in(self, text: str) -> list[str]:
        """Those that are spelled out and not marked, longest first."""
        text = _MARKED.sub(_CLOSE, text)
        return [token for token in self._tokens if token in text]

    def mark(self, trusted: str) -> str:
        """For the strings of the template, the tokenizer and the operator."""
        found = self.found_in(trusted)
        return re.sub("|".join(map(re.escape, found)), f"{_OPEN}\\g<0>{_CLOSE}", trusted) if found else trusted

    def mark_reply(self, message: Mapping[str, Any]) -> Mapping[str, Any]:
        """An assistant's message keeps the markers of reasoning and calls. None of them starts or ends a turn."""
        allowed = {"content": self._of_replies, "reasoning_content": self._of_calls}
        return {**message, **{key: mark_all(message[key], allowed[key]) for key in allowed if message.get(key)}}


def mark_all(text: str, tokens: Iterable[str]) -> str:
    for token in tokens:
        text = text.replace(token, f"{_OPEN}{token}{_CLOSE}")
    return text


def break_up(value: Any, tokens: Collection[str]) -> Any:
    """A copy of JSON in whose strings `mark_all` finds none of `tokens`, even once the strings are joined."""
    starts = "|".join(re.escape(token[:end]) for token in tokens for end in range(1, len(token)))
    pattern = re.compile(f"{'|'.join(map(re.escape, tokens))}|(?:{starts})(?=\\s*\\Z)", re.IGNORECASE)

    def copy(node: Any) -> Any:
        if isinstance(node, str):
            return pattern.sub(lambda match: f"{match[0][0]}{_CLOSE}{match[0][1:]}", node)
        if isinstance(node, Mapping):
            return {copy(key): copy(item) for key, item in node.items()}
        return [copy(item) for item in node] if isinstance(node, list) else node

    return copy(value)


def _unmarked(text: str) -> str:
    return text.replace(_OPEN, "").replace(_CLOSE, "")
