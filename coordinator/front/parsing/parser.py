"""The state machine that sorts a reply's text into reasoning, content and tool calls."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from typing import Literal

from shardline.coordinator.front.parsing.call_reader import CallReader
from shardline.coordinator.front.parsing.parsed import Parsed, ToolCall
from shardline.coordinator.front.parsing.scanner import Mismatch, Reading, Scanner, words
from shardline.coordinator.front.text.reply_options import NO_TOOLS, ToolUse
from shardline.coordinator.front.text.syntaxes import MAX_GAP, THINK_TAGS, ReasoningSyntax, ToolSyntax


@dataclass(frozen=True, slots=True)
class ReplyForm:
    """What one reply may hold."""

    reasoning: Literal["none", "optional", "open"] = "none"  # "open": the reply starts inside it.
    reasoning_syntax: ReasoningSyntax = THINK_TAGS
    syntax: ToolSyntax | None = None  # None if no tool may be called.
    tool_use: ToolUse = NO_TOOLS
    hidden: tuple[str, ...] = ()  # Special tokens that are here only in case they are part of a marker.
    barred: tuple[str, ...] = ()  # Markers that a grammar must keep out of the reply.
    harmony: bool = False


class ReplyParser:
    """A call is given only once it is whole: clients repair partial JSON, and would run a fragment.

    A call inside the reasoning is a draft. It is held, with all that follows it, until the reasoning's end marker makes
    it reasoning or the reply's end makes it count.
    """

    def __init__(self, form: ReplyForm) -> None:
        self.reasoning_tokens = 0  # The markers' tokens count too.
        self._form = form
        self._scanner = Scanner()
        self._reader = form.syntax and CallReader(self._scanner, form.syntax, form.tool_use.tools)
        self._tokens = 0
        self._thinking = self._cut_off = self._broke = False
        self._token_lengths: list[int] = []  # Of the tokens that came while thinking.
        self._reasoning: list[str] = []
        self._content: list[str] = []
        self._calls: list[ToolCall] = []
        self._call_count = 0
        self._ids: set[str] = set()
        self._draft: list[str] = []  # What is held, as it was written.
        self._tokens_before_draft = 0
        self._machine = self._reply()

    def __reduce__(self) -> tuple[object, ...]:
        """A generator cannot be pickled, so a parser travels as a new one, before it is fed."""
        return type(self), (self._form,)

    @property
    def called(self) -> bool:
        """Whether the reply holds calls, and none that broke."""
        return self._call_count > 0 and not self._thinking and not self._broke

    def feed(self, texts: Iterable[str], tail: str | None = None, cut_off: bool = False) -> Parsed:
        """`texts` has one entry for each token. `tail` ends the reply: it is what the detokenizer held back.

        `cut_off` says that a limit or a stop string ended it, not the model.
        """
        for text in texts:
            self._tokens += 1
            if self._thinking:
                self._token_lengths.append(len(text))
            self._scanner.add(text)
            next(self._machine)
        if tail is not None:
            self._scanner.add(tail)
            self._scanner.ended, self._cut_off = True, cut_off
            next(self._machine, None)
        parsed = Parsed("".join(self._reasoning))
        self._reasoning.clear()
        if self._thinking:
            self.reasoning_tokens = self._tokens
        else:
            parsed.content, parsed.calls = "".join(self._content), self._calls
            self._content, self._calls = [], []
        return parsed

    def _reply(self) -> Reading[None]:
        if self._form.reasoning != "none":
            yield from self._think()
        yield from self._read_until((), self._form.syntax)

    def _think(self) -> Reading[None]:
        scanner, form, markers = self._scanner, self._form, self._form.reasoning_syntax
        self._thinking = form.reasoning == "open"
        if (yield from scanner.take(*_with_gaps(markers.start))):
            self._thinking = True
            yield from self._skip_gap()
        if not self._thinking:
            return
        end = yield from self._read_until(_with_gaps(markers.end), form.syntax)
        yield from scanner.take(end)
        self._thinking = False
        interrupted = self._cut_off and (not markers.ended_by_call or "".join(self._content).strip())
        if self._draft and not end and not interrupted:
            self.reasoning_tokens = self._tokens_before_draft
            return
        self.reasoning_tokens = self._tokens_read()
        self._reasoning += self._draft
        self._draft, self._content, self._calls, self._call_count = [], [], [], 0
        self._ids.clear()
        self._broke = False
        yield from self._skip_gap()

    def _tokens_read(self) -> int:
        """A broken draft may have taken in tokens past the end marker, which were then put back."""
        remaining, count = self._scanner.remaining, self._tokens
        while self._token_lengths and 0 < remaining >= self._token_lengths[-1]:
            remaining, count = remaining - self._token_lengths.pop(), count - 1
        self._token_lengths.clear()
        return count

    def _skip_gap(self) -> Reading[None]:
        for _ in range(MAX_GAP):
            yield from self._scanner.take("\n")

    def _read_until(self, ends: tuple[str, ...], syntax: ToolSyntax | None) -> Reading[str]:
        """Read text and calls up to one of `ends` and return it, unread; or read to the end and return ""."""
        scanner, hidden = self._scanner, self._form.hidden
        if syntax and syntax.bare and not self._thinking and (yield from scanner.peek(*_with_gaps("{"))):
            yield from self._tool_calls(syntax)
        # Nothing shows where an unquoted value ends once its call has broken. What looks like a later call may be
        # quoted inside it, so the rest is text.
        while syntax:
            triggers, strays = _with_gaps(*syntax.triggers), syntax.argument_markers
            marker = yield from scanner.until(ends + triggers + strays + hidden, self._add_text)
            if marker in triggers:
                broke = yield from self._tool_calls(syntax)
                if broke and strays and not (yield from scanner.peek(*_with_gaps(*syntax.boundaries))):
                    break
            elif not marker or marker in ends + strays:
                break
            else:
                yield from scanner.take(marker)
        while (marker := (yield from scanner.until(ends + hidden, self._add_text))) and marker not in ends:
            yield from scanner.take(marker)
        return marker

    def _tool_calls(self, syntax: ToolSyntax) -> Reading[bool]:
        """Read calls for as long as they follow each other. A broken one becomes text: returns whether there is one."""
        assert self._reader
        scanner, broken = self._scanner, ""
        start = words(syntax.before_name)[0] if syntax.before_name else "{"
        if not self._draft:
            self._tokens_before_draft = self._tokens
        written: list[str] = []
        scanner.record, whole = written, 0  # So many of the pieces belong to whole calls.
        try:
            yield from scanner.skip(syntax.opening)
            while not whole or (yield from scanner.peek(start)):
                self._add_call(*(yield from self._reader.read()))
                yield from scanner.skip((syntax.end if syntax.escapes_strings else "") + " " + syntax.between)
                whole = len(written)
            yield from scanner.skip(syntax.closing)
        except Mismatch:
            broken = "".join(written[whole:])
            del written[whole:]
        scanner.record = None
        if self._thinking and broken:
            broken = self._unread_end(broken, broken.partition(self._form.reasoning_syntax.end)[0])
        if self._thinking and written:
            text = "".join(written)
            self._draft.append(self._visible(text if broken else self._unread_end(text, text)))
        self._add_text(self._visible(broken))
        broke = bool(broken) and self._reader.named
        self._broke |= broke
        return broke

    def _add_call(self, name: str, arguments: str, call_id: str = "") -> None:
        if self._form.tool_use.parallel or not self._call_count:
            # Clients match results by id, so one that the model repeats is left for the server to replace.
            self._calls.append(ToolCall(self._call_count, name, arguments, "" if call_id in self._ids else call_id))
            self._ids.add(call_id)
            self._call_count += 1

    def _unread_end(self, text: str, kept: str) -> str:
        """Put back all of `text` after `kept`, and any newlines that may belong to the end marker. Returns the rest."""
        for _ in range(MAX_GAP):
            kept = kept.removesuffix("\n")
        self._scanner.unread(text[len(kept) :])
        return kept

    def _add_text(self, text: str) -> None:
        if not self._thinking:
            self._content.append(text)
        elif self._draft:
            self._draft.append(text)
            if text := text if self._content else text.lstrip():  # As after any call, whitespace is dropped.
                self._content.append(text)
        else:
            self._reasoning.append(text)

    def _visible(self, text: str) -> str:
        for token in self._form.hidden:
            text = text.replace(token, "")
        return text


@cache
def _with_gaps(*markers: str) -> tuple[str, ...]:
    return tuple("\n" * count + marker for marker in markers for count in range(MAX_GAP + 1))
