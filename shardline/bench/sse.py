"""Server-sent events, from bytes that may be split anywhere."""

import codecs
from typing import NamedTuple


class Event(NamedTuple):
    name: str
    data: str


class EventParser:
    def __init__(self) -> None:
        self._partial_line = b""
        self._after_cr = False
        self._name = b""
        self._data: list[bytes] = []

    def feed(self, piece: bytes) -> list[Event]:
        """The events that this piece completes."""
        # A CR ends its line at once, since waiting for a possible LF would time the event late.
        rest = piece.removeprefix(b"\n") if self._after_cr else piece
        self._after_cr = piece.endswith(b"\r")
        text = (self._partial_line + rest).replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        *lines, self._partial_line = text.split(b"\n")
        events = []
        for line in lines:
            field, _, value = line.removeprefix(codecs.BOM_UTF8).partition(b":")
            if field == b"data":
                self._data.append(value.removeprefix(b" "))
            elif field == b"event":
                self._name = value.strip()
            elif not line:
                if data := b"\n".join(self._data):
                    events.append(Event(self._name.decode(errors="replace"), data.decode(errors="replace")))
                self._name, self._data = b"", []
        return events

    def finish(self) -> list[Event]:
        """The last event, if the server ended its line but left out the blank one after it."""
        return [] if self._partial_line else self.feed(b"\r")
