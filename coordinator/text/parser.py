"""The state machine that sorts a reply's text into reasoning, content and tool calls."""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from typing import Any, Literal

from shardline.coordinator.text.parsed import CallDelta, Parsed
from shardline.coordinator.text.scanner import Mismatch, Reading, Scanner, words
from shardline.coordinator.text.schemas import argument_types, load_json, typed_json
from shardline.coordinator.text.syntaxes import END_THINK, MAX_GAP, THINK, Pairs, ToolSyntax
from shardline.coordinator.text.wishes import NO_TOOLS, ToolUse

NAME = re.compile(r'[^\n<>"]*')  # What every syntax can hold.
_LIKELY_NAME = re.compile(r"[\w.:/-]{1,256}")


@dataclass(frozen=True, slots=True)
class ReplyForm:
    """What one reply may hold."""

    reasoning: Literal["none", "optional", "open"] = "none"  # "open": the reply starts inside it.
    call_ends_reasoning: bool = False
    syntax: ToolSyntax | None = None  # None if no tool may be called.
    tool_use: ToolUse = NO_TOOLS
    hidden: tuple[str, ...] = ()  # Special tokens that are here only in case they are part of a marker.
    barred: tuple[str, ...] = ()  # Markers that a grammar must keep out of the reply.


class ReplyParser:
    """A call is streamed while it is written, all but its last brace. If it then breaks, it is withdrawn."""

    def __init__(self, form: ReplyForm) -> None:
        self.reasoning_tokens = 0  # The markers' tokens count too.
        self._form = form
        self._tools = {tool.name: tool for tool in form.tool_use.tools}
        self._scanner = Scanner()
        self._tokens = 0
        self._thinking = False
        self._reasoning: list[str] = []
        self._content: list[str] = []
        self._calls: dict[int, tuple[CallDelta, list[str]]] = {}  # With the pieces of their arguments.
        self._name = ""  # Of the call that is being read.
        self._announced = False
        self._whole_calls = self._withdrawn_calls = 0
        self._machine = self._reply()

    @property
    def called(self) -> bool:
        """Whether the reply holds calls, and the client has seen none that is not whole."""
        return self._whole_calls > 0 and not self._withdrawn_calls

    def feed(self, texts: Iterable[str], tail: str | None = None) -> Parsed:
        """`texts` has one entry for each token. `tail` ends the reply: it is what the detokenizer held back."""
        for text in texts:
            self._tokens += 1
            self._scanner.add(text)
            next(self._machine)
        if tail is not None:
            self._scanner.add(tail)
            self._scanner.ended = True
            next(self._machine, None)
        if self._thinking:
            self.reasoning_tokens = self._tokens
        parsed = Parsed("".join(self._reasoning), "".join(self._content))
        for delta, pieces in self._calls.values():
            delta.arguments = "".join(pieces)
            parsed.calls.append(delta)
        self._reasoning.clear()
        self._content.clear()
        self._calls.clear()
        return parsed

    def _reply(self) -> Reading[None]:
        scanner, form, syntax = self._scanner, self._form, self._form.syntax
        triggers = _with_gaps(*syntax.triggers) if syntax else ()
        dropped = form.hidden
        if form.reasoning != "none" and not (yield from self._think(triggers if form.call_ends_reasoning else ())):
            dropped += (END_THINK,)  # It may still come, after the call.
        if syntax and syntax.bare and (yield from scanner.peek(*_with_gaps("{"))):
            yield from self._tool_calls(syntax)
        while marker := (yield from scanner.until(triggers + dropped, self._content.append)):
            if syntax and marker in triggers:
                yield from self._tool_calls(syntax)
            else:
                yield from scanner.take(marker)
                if marker == END_THINK and marker not in form.hidden:
                    dropped = form.hidden

    def _think(self, triggers: tuple[str, ...]) -> Reading[bool]:
        """Read the reasoning, if there is any. Returns False if a call ended it."""
        scanner, hidden = self._scanner, self._form.hidden
        self._thinking = self._form.reasoning == "open"
        if (yield from scanner.take(*_with_gaps(THINK))):
            self._thinking = True
            yield from self._skip_gap()
        if not self._thinking:
            return True
        ends = _with_gaps(END_THINK) + triggers
        while (marker := (yield from scanner.until(ends + hidden, self._reasoning.append))) and marker not in ends:
            yield from scanner.take(marker)
        self._thinking, self.reasoning_tokens = False, self._tokens
        if marker in triggers:
            return False
        yield from scanner.take(marker)
        yield from self._skip_gap()
        return True

    def _skip_gap(self) -> Reading[None]:
        for _ in range(MAX_GAP):
            yield from self._scanner.take("\n")

    def _tool_calls(self, syntax: ToolSyntax) -> Reading[None]:
        """Read calls for as long as they follow each other. What was read of a broken one becomes content."""
        scanner = self._scanner
        start = words(syntax.before_name)[0] if syntax.before_name else "{"
        written: list[str] = []
        scanner.record = written
        try:
            yield from scanner.skip(syntax.opening)
            while True:
                yield from self._envelope(syntax) if syntax.envelope else self._named_call(syntax)
                self._send("}")
                self._whole_calls += 1
                self._announced = False
                yield from scanner.skip(("" if syntax.pairs else syntax.end) + " " + syntax.between)
                written.clear()
                if not (yield from scanner.peek(start)):
                    break
            yield from scanner.skip(syntax.closing)
        except Mismatch:
            if self._announced:
                self._delta()[0].withdrawn = True
                self._withdrawn_calls += 1
                self._announced = False
            text = "".join(written)
            for token in self._form.hidden:
                text = text.replace(token, "")
            self._content.append(text)
        scanner.record = None

    def _envelope(self, syntax: ToolSyntax) -> Reading[None]:
        """{"name": ..., "arguments": ...}. The arguments stream if they are an object that comes after the name."""
        scanner = self._scanner
        name, arguments, streamed = None, "{}", False
        yield from scanner.expect("{")
        while True:
            yield from scanner.skip_space()
            key = _load((yield from scanner.json_value()), str)
            yield from scanner.expect(":")
            yield from scanner.skip_space()
            if key == "name" and name is None:
                name = _load((yield from scanner.json_value()), str)
                # With no marker, only the name tells a call from an answer in JSON.
                self._begin(name, must_be_offered=syntax.bare)
            elif key not in ("arguments", "parameters") or streamed:
                yield from scanner.json_value()
            elif name is not None and (yield from scanner.peek("{")):
                streamed = True
                _load((yield from scanner.json_value(self._send)), dict)
            else:
                arguments = yield from scanner.json_value()
            yield from scanner.skip_space()
            if not (yield from scanner.take(",")):
                break
        yield from scanner.expect("}")
        if name is None:
            raise Mismatch
        if not streamed:
            arguments = _load(arguments, str).strip() if arguments.startswith('"') else arguments
            _load(arguments, dict)
            self._send(arguments[:-1])

    def _named_call(self, syntax: ToolSyntax) -> Reading[None]:
        scanner = self._scanner
        yield from scanner.expect(syntax.before_name)
        yield from scanner.skip_space()
        name: list[str] = []
        yield from scanner.run(NAME, name.append)
        self._begin("".join(name).strip())
        yield from scanner.expect(syntax.after_name)
        yield from scanner.skip_space()
        if syntax.pairs is None:
            if not (yield from scanner.peek("{")):
                raise Mismatch
            _load((yield from scanner.json_value(self._send)), dict)
            return
        separator = "{"
        while (yield from scanner.peek(words(syntax.pairs.before_key)[0])):
            yield from self._pair(syntax.pairs, separator)
            yield from scanner.skip_space()
            separator = ", "
        yield from scanner.expect(syntax.end)
        if separator == "{":
            self._send("{")

    def _pair(self, pairs: Pairs, separator: str) -> Reading[None]:
        scanner = self._scanner
        pieces: list[str] = []
        yield from scanner.expect(pairs.before_key)
        yield from scanner.until((words(pairs.after_key)[0], "\n"), pieces.append)
        yield from scanner.expect(pairs.after_key)
        key, tool = "".join(pieces).strip(), self._tools.get(self._name)
        if not any(pairs.kinds):
            types = argument_types(tool.parameters if tool else None, key)
        elif kind := (yield from scanner.take(*pairs.kinds)):
            types = {"string"} if kind == pairs.kinds[0] else set()
        else:
            raise Mismatch
        self._send(f"{separator}{json.dumps(key, ensure_ascii=False)}: ")
        yield from scanner.take(pairs.padding)
        ends = (pairs.padding + pairs.after_value.strip(), pairs.after_value.strip())
        if types == {"string"}:
            self._send('"')
            yield from scanner.until(ends, lambda text: self._send(json.dumps(text, ensure_ascii=False)[1:-1]))
            yield from scanner.expect(pairs.after_value)
            self._send('"')
        else:
            pieces.clear()
            yield from scanner.until(ends, pieces.append)
            yield from scanner.expect(pairs.after_value)
            self._send(typed_json("".join(pieces), types, pairs.python_literals))

    def _begin(self, name: str, must_be_offered: bool = False) -> None:
        """A name that was not offered still makes a call, so that the client can tell the model so."""
        if name not in self._tools and (must_be_offered or not _LIKELY_NAME.fullmatch(name)):
            raise Mismatch
        self._name = name

    def _send(self, arguments: str) -> None:
        if arguments and (self._form.tool_use.parallel or not self._whole_calls):
            delta, pieces = self._delta()
            if not self._announced:
                delta.name, self._announced = self._name, True
            pieces.append(arguments)

    def _delta(self) -> tuple[CallDelta, list[str]]:
        index = self._whole_calls + self._withdrawn_calls
        return self._calls.get(index) or self._calls.setdefault(index, (CallDelta(index), []))


@cache
def _with_gaps(*markers: str) -> tuple[str, ...]:
    return tuple("\n" * count + marker for marker in markers for count in range(MAX_GAP + 1))


def _load(text: str, kind: type) -> Any:
    try:
        value = load_json(text)
        if isinstance(value, str):
            value.encode()  # An escape can spell a lone surrogate, which no response could carry.
    except ValueError:
        raise Mismatch from None
    if not isinstance(value, kind):
        raise Mismatch
    return value
