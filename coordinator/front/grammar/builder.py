"""One checked llguidance grammar for a whole reply: free reasoning, then a format or calls of tools."""

import hashlib
import math
import pickle
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Self

from shardline.contracts.grammar_tokens import build_grammar_tokenizer, new_matcher
from shardline.coordinator.front.grammar.calls import call_grammar
from shardline.coordinator.front.grammar.client_lark import as_lark, lexeme_parts, regex_parts
from shardline.coordinator.front.grammar.harmony import harmony_reply
from shardline.coordinator.front.grammar.lark import ANY_TEXT, Lark, quoted, regex, without
from shardline.coordinator.front.grammar.normalise import normalised
from shardline.coordinator.front.parsing.parser import ReplyForm
from shardline.coordinator.front.text.reply_options import (
    ChoiceFormat,
    GrammarFormat,
    JsonFormat,
    OutputFormat,
    RegexFormat,
    ToolUse,
)
from shardline.coordinator.front.text.schemas import UnsupportedSchemaError
from shardline.coordinator.front.text.syntaxes import MAX_GAP, ToolSyntax
from shardline.errors import InvalidRequestError

if TYPE_CHECKING:
    from llguidance import LLTokenizer

MAX_GRAMMAR_LENGTH = 1_000_000
# llguidance looks at its fuel only between derivatives, and one derivative costs the square of the regex's parts that
# can match nothing. That can come in mid-reply, where the check cannot see it. At this limit it takes about 60 ms.
MAX_REGEX_PARTS = 2048

_GAP = f"/\\n{{0,{MAX_GAP}}}/"


@dataclass(frozen=True, slots=True)
class GrammarSource:
    """All that a request's grammar is built from, packed for the process that builds it."""

    packed: bytes
    digest: bytes
    field: str  # The request's field to blame, if no narrower one can be.

    @classmethod
    def of(cls, form: ReplyForm, output_format: OutputFormat | None) -> Self:
        tools = tuple(replace(tool, definition={}) for tool in form.tool_use.tools)
        packed = pickle.dumps((replace(form, tool_use=replace(form.tool_use, tools=tools)), output_format))
        return cls(packed, hashlib.sha256(packed).digest(), output_format.field if output_format else "tools")


class Grammars:
    """A client's grammar can take any time or memory here, or crash the process. The server uses GrammarPool."""

    def __init__(self, definition: bytes, vocab: int, eos_ids: Collection[int], markers: Mapping[str, int]) -> None:
        """`definition` is a tokenizer.json, and `markers` has its added tokens that the model's syntaxes use."""
        self._definition, self._vocab, self._eos_token_ids = definition, vocab, eos_ids
        self._marker_tokens = markers
        self._tokens: LLTokenizer | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_tokens": None}

    def tokens(self) -> "LLTokenizer":
        if self._tokens is None:
            self._tokens = build_grammar_tokenizer(self._definition.decode(), self._vocab, self._eos_token_ids)
        return self._tokens

    def build(self, source: GrammarSource) -> str:
        """Raises InvalidRequestError."""
        form: ReplyForm
        form, output_format = pickle.loads(source.packed)
        tools = {
            f"tools[{index}].function.parameters": tool
            for index, tool in enumerate(form.tool_use.tools if form.syntax else ())
            if form.tool_use.named in (None, tool.name)
        }
        form = replace(form, tool_use=replace(form.tool_use, tools=tuple(tools.values())))
        grammar, fault = self._attempt(form, output_format)
        if not fault:
            return grammar
        if output_format and (alone := self._attempt(ReplyForm(), output_format)[1] if tools else fault):
            raise unusable(output_format.field, alone)
        for field, tool in tools.items():
            if alone := self._attempt(replace(form, tool_use=ToolUse((tool,), "required")), None)[1]:
                raise unusable(field, alone)
        raise unusable("tools", fault)

    def _attempt(self, form: ReplyForm, output_format: OutputFormat | None) -> tuple[str, str]:
        """The grammar, and what is wrong with it."""
        patterns = {*_patterns(output_format), *_patterns([tool.parameters for tool in form.tool_use.tools])}
        is_special = self.tokens().is_special_token
        lark = Lark({text: token for text, token in self._marker_tokens.items() if is_special(token)})
        try:
            lexemes = lexeme_parts(as_lark(output_format.grammar)) if isinstance(output_format, GrammarFormat) else ()
            if (parts := round(math.hypot(*map(regex_parts, patterns), *lexemes))) > MAX_REGEX_PARTS:
                return "", f"its regexes have {parts} groups and quantifiers, and the limit is {MAX_REGEX_PARTS}"
            grammar = lark.finish(_reply(lark, form, output_format))
        except UnsupportedSchemaError as error:
            return "", str(error)
        if len(grammar) > MAX_GRAMMAR_LENGTH:
            return "", f"its grammar has {len(grammar)} characters, and the limit is {MAX_GRAMMAR_LENGTH}"
        return grammar, self._compile(grammar)

    def _compile(self, grammar: str) -> str:
        matcher = new_matcher(self.tokens(), grammar)
        matcher.compute_bitmask()
        return _brief(matcher.get_error())


def _reply(lark: Lark, form: ReplyForm, output_format: OutputFormat | None) -> str:
    is_required = form.syntax is not None and form.tool_use.choice == "required"
    formatted = None if output_format is None or is_required else _format(lark, output_format)
    if form.harmony:
        return harmony_reply(lark, form, formatted)
    syntax, markers, answers = form.syntax, form.reasoning_syntax, []
    triggers = syntax.triggers if syntax else form.barred
    text = without(ANY_TEXT, triggers) + (r" & ~/(?s:\n*\{.*)/" if syntax and syntax.bare else "")
    if form.reasoning == "optional":
        text += f" & ~({_GAP} {quoted(markers.start)} {ANY_TEXT})"
    free = output_format is None and form.tool_use.choice == "auto"
    if syntax is not None:
        answers.append(_calls(lark, syntax, form.tool_use, before=text if free and not syntax.bare else _GAP))
    if free:
        answers.append(lark.lexeme(text))
    if formatted is not None:
        answers.append(formatted)
    answer = lark.either(answers)
    if form.reasoning == "none":
        return answer
    thought = without(ANY_TEXT, [markers.end, *(triggers if markers.ended_by_call else ())])
    opening = lark.literal(markers.start, after=_GAP)
    rest = f"{lark.literal(markers.end, after=thought)} {lark.lexeme(_GAP)}"
    return f"({opening})? {rest} {answer}" if form.reasoning == "open" else f"({opening} {rest})? {answer}"


def _calls(lark: Lark, syntax: ToolSyntax, tool_use: ToolUse, before: str) -> str:
    call = lark.either(call_grammar(lark, syntax, tool) for tool in tool_use.tools)
    opening, closing = lark.literal(syntax.opening), lark.literal(syntax.closing)
    if syntax.bare:
        return f"({lark.literal(syntax.opening, after=before)})? {call}"
    if syntax.opening:
        first = f"{lark.literal(syntax.opening, after=before)} {call}"
    else:  # The marker is the call's own start, and must share a lexeme with the text before it.
        bodies = (call_grammar(lark, replace(syntax, before_name=""), tool) for tool in tool_use.tools)
        first = f"{lark.literal(syntax.before_name, after=before)} {lark.either(bodies)}"
    if tool_use.named or not tool_use.parallel:
        return f"{first} {closing}"
    between = lark.literal(syntax.between)
    if syntax.wraps_all:
        return f"{first} ({between} {call})* {closing}"
    return f"{first} {closing} ({between} {opening} {call} {closing})*"


def _format(lark: Lark, output_format: OutputFormat) -> str:
    match output_format:
        case JsonFormat(schema):
            return lark.json(normalised(schema, strict=True))
        case RegexFormat(pattern):
            return lark.lexeme(regex(pattern))
        case GrammarFormat(grammar):
            return lark.rule(f"%lark {{\n{as_lark(grammar)}\n}}")
        case ChoiceFormat(choices):
            if not choices:
                raise UnsupportedSchemaError("it offers no choice")
            return lark.lexeme(" | ".join(map(quoted, choices)))


def _patterns(node: Any) -> Iterator[str]:
    """The client's regexes, wherever in a schema they are, since a reference can point anywhere."""
    match node:
        case RegexFormat(pattern):
            yield pattern
        case JsonFormat(schema):
            yield from _patterns(schema)
        case list():
            for item in node:
                yield from _patterns(item)
        case dict():
            for keyword, value in node.items():
                if keyword == "pattern" and isinstance(value, str):
                    yield value
                elif keyword == "patternProperties" and isinstance(value, dict):
                    yield from value
                yield from _patterns(value)


def _brief(error: str) -> str:
    """llguidance's reason, without its listing of a grammar that the user never saw."""
    if error.startswith("NoExtension"):
        return "no text can satisfy it"
    if "Enable 'coerce_one_of'" in error:  # Its advice names an option that no request has.
        return "the parts of a 'oneOf' may overlap; use 'anyOf', or require a property that tells them apart"
    if in_regex := re.search(r"^error: (.*)", error, re.MULTILINE):
        where = "'pattern'" if "JSON schema" in error else "regex"
        return f"invalid {where}: {in_regex[1][:300]}"
    reason = re.split(r"\n *\d+ \|", error, maxsplit=1)[0]
    reason = re.sub(r"^at \d+\(\d+\): |failed to compile JSON schema: |<non-verbose/>", "", reason)
    return " ".join(reason.split())[:300]


def unusable(field: str, fault: str) -> InvalidRequestError:
    return InvalidRequestError(f"'{field}' cannot be enforced: {fault.rstrip('.')}. Correct or simplify it.", field)
