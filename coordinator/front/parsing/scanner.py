"""Reading a text that is still arriving.

Each reading method is a generator that yields when it needs more text, so a parser is written as if it had all of it.
No result depends on where the text was cut, and no more than a marker's length is ever looked at twice.
"""

import re
from collections.abc import Callable, Generator
from functools import cache
from typing import Any, TypeVar

from shardline.coordinator.front.text.schemas import load_json

T = TypeVar("T")
Reading = Generator[None, None, T]
Sink = Callable[[str], object]

_SPACE = re.compile(r"\s*")
_IN_STRING = re.compile(r'[^"\\]*')
_BETWEEN_STRINGS = re.compile(r"[-+.,:0-9A-Za-z \t\r\n]*")
_SCALAR = re.compile(r"[-+.0-9A-Za-z]*")


class Mismatch(Exception):
    """The text is not what was expected, or has ended."""


class Scanner:
    def __init__(self) -> None:
        self.ended = False
        self.record: list[str] | None = None  # While this is a list, all that is read is added to it.
        self._text = ""
        self._at = 0

    def add(self, text: str) -> None:
        self._text, self._at = self._text[self._at :] + text, 0

    def unread(self, text: str) -> None:
        """Put back the end of what was read."""
        if len(text) <= self._at:
            self._at -= len(text)
        else:
            self._text, self._at = text + self._text[self._at :], 0

    @property
    def remaining(self) -> int:
        return len(self._text) - self._at

    def peek(self, *markers: str) -> Reading[str]:
        """The marker that comes next, or "". None of them may begin another."""
        while True:
            for marker in markers:
                if self._text.startswith(marker, self._at):
                    return marker
            if self.ended or not any(map(self._may_become, markers)):
                return ""
            yield

    def take(self, *markers: str) -> Reading[str]:
        marker = yield from self.peek(*markers)
        return self._read(self._at + len(marker))

    def expect(self, markers: str) -> Reading[None]:
        """Read each word of `markers`, with any whitespace before it."""
        for word in words(markers):
            yield from self.skip_space()
            if not (yield from self.take(word)):
                raise Mismatch

    def skip(self, markers: str) -> Reading[None]:
        """Read as much of `markers` as is there, even if the text ends inside one, and the whitespace after."""
        for word in words(markers):
            yield from self.skip_space()
            if not (yield from self.take(word)) and self._may_become(word):
                self._read(len(self._text))
        yield from self.skip_space()

    def skip_space(self) -> Reading[None]:
        yield from self.run(_SPACE, len)

    def run(self, characters: re.Pattern[str], sink: Sink) -> Reading[None]:
        """Read for as long as the pattern, a repeated class of characters, matches."""
        while True:
            found = characters.match(self._text, self._at)
            assert found
            sink(self._read(found.end()))
            if self.ended or self._at < len(self._text):
                return
            yield

    def until(self, markers: tuple[str, ...], sink: Sink) -> Reading[str]:
        """Read up to the first of the markers and return it, unread; or read to the end and return ""."""
        search = _finder(markers).search
        while True:
            found = search(self._text, self._at)
            marker = found[1] if found else None
            sink(self._read(found.start() if found and (marker or not self.ended) else len(self._text)))
            if marker or self.ended:
                return marker or ""
            yield

    def json_value(self) -> Reading[str]:
        """Read what has the outline of a JSON value."""
        pieces: list[str] = []
        if not (yield from self.peek("{", "[", '"')):
            yield from self.run(_SCALAR, pieces.append)
            return "".join(pieces)
        depth, quoted = 0, False
        while mark := (yield from self.take('"', "\\") if quoted else self.take(*'"{}[]')):
            quoted ^= mark == '"'
            depth += (mark in "{[") - (mark in "}]")
            if not depth and not quoted:
                return "".join(pieces) + mark
            pieces.append(mark + (yield from self.take('"', "\\")) if mark == "\\" else mark)
            yield from self.run(_IN_STRING if quoted else _BETWEEN_STRINGS, pieces.append)
        raise Mismatch

    def _may_become(self, marker: str) -> bool:
        return self.remaining < len(marker) and marker.startswith(self._text[self._at :])

    def _read(self, end: int) -> str:
        text, self._at = self._text[self._at : end], end
        if self.record is not None:
            self.record.append(text)
        return text


def loaded(text: str, kind: type) -> Any:
    """The JSON value, which must be of this kind."""
    try:
        value = load_json(text)
        if isinstance(value, str):
            value.encode()  # An escape can spell a lone surrogate, which no response could carry.
    except ValueError:
        raise Mismatch from None
    if not isinstance(value, kind):
        raise Mismatch
    return value


@cache
def words(markers: str) -> tuple[str, ...]:
    """The parts between which whitespace may stand: tags, and what is not broken by whitespace already."""
    return tuple(markers.replace("<", " <").replace(">", "> ").replace("][", "] [").split())


@cache
def _finder(markers: tuple[str, ...]) -> re.Pattern[str]:
    """Matches a marker, as group 1, or the start of one at the end of the text."""
    if not markers:
        return re.compile("((?!))")
    starts = {marker[:length] for marker in markers for length in range(1, len(marker))}
    firsts = re.escape("".join({marker[0] for marker in markers}))
    whole, begun = ("|".join(map(re.escape, texts)) for texts in (markers, starts))
    return re.compile(rf"(?=[{firsts}])(?:({whole})|(?:{begun})\Z)")
