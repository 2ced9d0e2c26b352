"""Sorts a reply in harmony by its messages' headers, which gpt-oss often writes out of order or leaves unfinished."""

import re
from functools import partial

from shardline.coordinator.front.parsing.call_reader import LIKELY_NAME
from shardline.coordinator.front.parsing.parser import ReplyForm, ReplyParser
from shardline.coordinator.front.parsing.scanner import Mismatch, Reading, loaded
from shardline.coordinator.front.text.harmony import CALL, CHANNEL, END, MARKERS, MESSAGE, NAMESPACE, RETURN, START

_HEADER_STARTS = (START, CHANNEL, MESSAGE, " to=", f"assistant{CHANNEL}")
_ENDS = (END, CALL, RETURN)
_RECIPIENT = re.compile(r"(?:\bto= ?|(?=functions\.))([^\s<{]+)")
_CHANNEL = re.compile(r"<\|channel\|>\s*(analysis|commentary|final)")
# As much of a text as can be a header, for when no <|message|> ends it.
_HEADER = re.compile(r"(?:\s*(?:<\|\w+\|>\s*(?:assistant|analysis|commentary|final|json)?|to=[^\s<{]+(?: json)?))*\s*")


class HarmonyParser(ReplyParser):
    """The analysis channel is reasoning, a message with a recipient is a call, and all else is content."""

    def __init__(self, form: ReplyForm) -> None:
        super().__init__(form)
        self._counted = 0  # Tokens that are known to be reasoning or not.
        self._begun: set[bool] = set()  # Which of reasoning (True) and content (False) have text yet.
        self._gap = ""  # Goes between the texts of two messages.

    def _reply(self) -> Reading[None]:
        scanner = self._scanner
        while scanner.remaining or not scanner.ended:
            header = (yield from self._header()) if (yield from scanner.peek(*_HEADER_STARTS)) else ""
            channels = _CHANNEL.findall(header)
            is_reasoning = channels[-1:] == ["analysis"]
            self._gap = "\n" if header and is_reasoning in self._begun else ""
            recipient = _RECIPIENT.search(header)
            if recipient and recipient[1] != "assistant" and self._form.syntax:
                is_reasoning = yield from self._call(header, recipient[1], is_reasoning)
            yield from self._body(is_reasoning)

    def _header(self) -> Reading[str]:
        pieces: list[str] = []
        if (yield from self._scanner.until((MESSAGE, *_ENDS), pieces.append)) == MESSAGE:
            return "".join(pieces) + (yield from self._scanner.take(MESSAGE))
        text = "".join(pieces)
        found = _HEADER.match(text)
        assert found
        rest = text[found.end() :]
        if found[0] and self._cut_off and " " not in rest:
            return ""  # It ends inside one of the header's words.
        if not found[0] or START in rest or CHANNEL in rest:  # To read the rest again could take quadratic time.
            self._add(False, self._visible(rest))
            return ""
        self._scanner.unread(rest)
        return found[0]

    def _call(self, header: str, recipient: str, on_analysis: bool) -> Reading[bool]:
        """A broken call becomes text. Returns whether the rest of the message is reasoning."""
        scanner, name = self._scanner, recipient.removeprefix(NAMESPACE)
        offered = any(tool.name == name for tool in self._form.tool_use.tools)
        if on_analysis and name == recipient and not offered:
            return True  # The model's built-in browser and Python, which no client runs.
        written = [header]
        scanner.record = written
        try:
            yield from scanner.skip_space()
            arguments = yield from scanner.json_value()
            loaded(arguments, dict)
            yield from scanner.skip_space()
            if not (offered or LIKELY_NAME.fullmatch(name)) or (yield from scanner.peek(",")):
                raise Mismatch
            self._add_call(name, arguments)
        except Mismatch:
            self._broke = True
            self._add(False, self._visible("".join(written)))
        scanner.record = None
        return False

    def _body(self, is_reasoning: bool) -> Reading[None]:
        """The next header ends it too."""
        scanner = self._scanner
        while marker := (yield from scanner.until(MARKERS, partial(self._add, is_reasoning))):
            if marker in (START, CHANNEL) or (yield from scanner.take(marker)) in _ENDS:
                break
        self._add(is_reasoning, "")

    def _add(self, is_reasoning: bool, text: str) -> None:
        if text:
            (self._reasoning if is_reasoning else self._content).append(self._gap + text)
            self._gap = ""
            self._begun.add(is_reasoning)
        if is_reasoning:
            self.reasoning_tokens += self._tokens - self._counted
        self._counted = self._tokens
