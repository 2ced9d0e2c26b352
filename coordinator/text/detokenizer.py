"""Drawn tokens to text, one at a time, never giving out what might have to be taken back."""

import codecs
from bisect import bisect_left
from collections.abc import Sequence

from shardline.coordinator.text.tokenizer import Tokenizer


class StopStrings:
    """Cuts a text before the first stop string to be completed, however the text is split up."""

    def __init__(self, stops: Sequence[str]) -> None:
        self.found = False
        self._stops = sorted(stops)
        self._held = ""  # The longest end of the text so far that could still grow into a stop string.

    def feed(self, new_text: str, may_stop: bool = True) -> str:
        """Return the text that is now safe to send."""
        text, seen = self._held + new_text, len(self._held)
        if may_stop:
            starts = ((text.find(stop, max(0, seen - len(stop) + 1)), stop) for stop in self._stops)
            if matches := [(start + len(stop), start) for start, stop in starts if start >= 0]:
                self.found, self._held = True, ""
                return text[: min(matches)[1]]
        safe = next((start for start in range(len(text)) if self._begins_a_stop(text[start:])), len(text))
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held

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
    ) -> None:
        """Stop strings that are completed within the first `min_tokens` tokens are ordinary text.

        A skipped token in `marker_ids` is given out all the same, for a parser, but stop strings do not see it.
        """
        self._marker_ids = marker_ids
        self._token_bytes = tokenizer.token_bytes
        self._skipped = tokenizer.special_ids if skip_special_tokens else frozenset()
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._stops = StopStrings(stops) if stops else None
        self._unstoppable_tokens = min_tokens

    @property
    def stopped(self) -> bool:
        """Whether a stop string has ended the text. No more tokens may be pushed."""
        return self._stops is not None and self._stops.found

    def push(self, token_id: int) -> str:
        self._unstoppable_tokens -= 1
        if token_id in self._skipped:
            return self._marker(token_id) if token_id in self._marker_ids else ""
        text = self._utf8.decode(self._token_bytes(token_id))
        return text if self._stops is None else self._stops.feed(text, self._unstoppable_tokens < 0)

    def finish(self) -> str:
        """Give up what was held back. A character that was cut short becomes U+FFFD."""
        if self.stopped:
            return ""
        return (self._stops.flush() if self._stops else "") + self._utf8.decode(b"", final=True)

    def _marker(self, token_id: int) -> str:
        return self.finish() + self._token_bytes(token_id).decode()
