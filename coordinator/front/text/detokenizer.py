"""Drawn tokens to text, one at a time, never giving out what might have to be taken back."""

import codecs
from bisect import bisect_left
from collections.abc import Sequence

from shardline.coordinator.front.text.tokenizer import Tokenizer

# SentencePiece's decoders mark each byte of a broken character, where Python marks the character once.
codecs.register_error("shardline.replace_each_byte", lambda error: ("\ufffd", error.start + 1))


class StopStrings:
    """Cuts a text at the first stop string to be completed, however the text is split up."""

    def __init__(self, stops: Sequence[str], keeps_stop: bool = False) -> None:
        self.found = ""
        self._keeps_stop = keeps_stop
        self._stops = sorted(stops)
        self._held = ""  # The longest end of the text so far that could still grow into a stop string.
        self._hidden: set[int] = set()  # Positions in the held text that are matched but never sent.

    def mentions(self, text: str) -> bool:
        return any(text in stop for stop in self._stops)

    def feed(self, new_text: str, may_stop: bool = True, hidden: bool = False) -> str:
        """Return the text that is now safe to send."""
        seen = len(self._held)
        self._held = text = self._held + new_text
        if hidden:
            self._hidden.update(range(seen, len(text)))
        if may_stop:
            starts = ((text.find(stop, max(0, seen - len(stop) + 1)), stop) for stop in self._stops)
            if matches := [(start + len(stop), start) for start, stop in starts if start >= 0]:
                end, start = min(matches)
                self.found, self._held = text[start:end], text[: end if self._keeps_stop else start]
                return self.flush()
        safe = next((start for start in range(len(text)) if self._begins_a_stop(text[start:])), len(text))
        return self._release(safe)

    def flush(self) -> str:
        return self._release(len(self._held))

    def _release(self, count: int) -> str:
        text, self._held = self._held[:count], self._held[count:]
        if self._hidden:
            text = "".join(character for index, character in enumerate(text) if index not in self._hidden)
            self._hidden = {index - count for index in self._hidden if index >= count}
        return text

    def _begins_a_stop(self, text: str) -> bool:
        index = bisect_left(self._stops, text)
        return index < len(self._stops) and self._stops[index].startswith(text)


class Detokenizer:
    def __init__(
        self,
        tokenizer: Tokenizer,
        stops: Sequence[str],
        *,
        skip_special_tokens: bool,
        min_tokens: int = 0,
        marker_ids: frozenset[int] = frozenset(),
        starts_text: bool = False,
        keeps_stop: bool = False,
    ) -> None:
        """Stop strings that are completed within the first `min_tokens` tokens are ordinary text.

        A skipped token in `marker_ids` is given out all the same, for a parser. Only the stop strings that spell out
        a skipped token see it. `starts_text` says that the tokens continue no earlier text.
        """
        self.starts_text = self._at_start = starts_text
        self.keeps_stop = keeps_stop  # Whether the stop string or token is part of the text.
        self._first_token_bytes = tokenizer.first_token_bytes
        self._marker_ids = marker_ids
        self._token_bytes = tokenizer.token_bytes
        self._skipped = tokenizer.special_ids if skip_special_tokens else frozenset()
        errors = "shardline.replace_each_byte" if tokenizer.has_byte_fallback else "replace"
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors)
        self._stops = StopStrings(stops, keeps_stop) if stops else None
        self._unstoppable_tokens = min_tokens

    @property
    def stopped(self) -> bool:
        """Whether a stop string has ended the text. No more tokens may be pushed."""
        return self._stops is not None and self._stops.found != ""

    @property
    def stop_string(self) -> str:
        """The one that has ended the text, if any."""
        return self._stops.found if self._stops else ""

    def push(self, token_id: int) -> str:
        self._unstoppable_tokens -= 1
        if token_id in self._skipped:
            return self._push_skipped(token_id)
        if self._at_start:
            piece = self._first_token_bytes(token_id)
            self._at_start = not self._token_bytes(token_id)
        else:
            piece = self._token_bytes(token_id)
        text = self._utf8.decode(piece)
        return text if self._stops is None else self._stops.feed(text, self._unstoppable_tokens < 0)

    def finish(self) -> str:
        """Give up what was held back. A character that was cut short becomes U+FFFD."""
        if self.stopped:
            return ""
        return (self._stops.flush() if self._stops else "") + self._utf8.decode(b"", final=True)

    def _push_skipped(self, token_id: int) -> str:
        text, is_marker = self._token_bytes(token_id).decode(), token_id in self._marker_ids
        if self._stops is not None and self._stops.mentions(text):
            return self._stops.feed(text, self._unstoppable_tokens < 0, hidden=not is_marker)
        return self.finish() + text if is_marker else ""
