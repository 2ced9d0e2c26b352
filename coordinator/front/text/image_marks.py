"""Images within a message's text, which thus stays a string while a chat is adapted to its template.

As with control tokens, the marks are lone surrogates, which no request may hold.
"""

import re
from collections.abc import Callable, Sequence
from typing import Any

from shardline.coordinator.front.text.history import Message

_MARK = re.compile("\ud802([0-9]+)\ud803")
_MARK_AS_PART = re.compile(f"\n?{_MARK.pattern}\n?")  # A message's parts were joined by newlines.


def image_mark(index: int) -> str:
    return f"\ud802{index}\ud803"


def with_images_as_text(messages: Sequence[Message], text_of: Callable[[int], str]) -> list[dict[str, Any]]:
    return [{**each, "content": _MARK.sub(lambda mark: text_of(int(mark[1])), each["content"])} for each in messages]


def images_in(messages: Sequence[Message]) -> list[int]:
    return [int(index) for message in messages for index in _MARK.findall(message.get("content") or "")]


def with_parts(message: Message, always: bool) -> Message:
    """Its content as the list of parts that templates take, if it has an image or `always`."""
    pieces = _MARK_AS_PART.split(message.get("content") or "")
    if len(pieces) == 1:
        return {**message, "content": [{"type": "text", "text": pieces[0]}]} if always else message
    parts = ({"type": "image"} if at % 2 else {"type": "text", "text": text} for at, text in enumerate(pieces) if text)
    return {**message, "content": list(parts)}
