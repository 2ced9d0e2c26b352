"""One checked llguidance grammar for a whole reply: free reasoning, then a format or calls of tools."""

import re
import threading
from collections.abc import Collection
from dataclasses import replace
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from shardline.coordinator.text.call_grammar import call_grammar
from shardline.coordinator.text.lark import ANY_TEXT, Lark, quoted, regex, without
from shardline.coordinator.text.parser import ReplyForm
from shardline.coordinator.text.schema_habits import tidied
from shardline.coordinator.text.schema_limits import check_limits
from shardline.coordinator.text.schemas import UnsupportedSchemaError
from shardline.coordinator.text.syntaxes import END_THINK, MAX_GAP, THINK, ToolSyntax
from shardline.coordinator.text.tokenizer import Tokenizer
from shardline.coordinator.text.wishes import ChoiceFormat, JsonFormat, OutputFormat, RegexFormat, ToolUse
from shardline.errors import InvalidRequestError
from shardline.grammar_tokens import build_grammar_tokenizer

if TYPE_CHECKING:
    from llguidance import LLTokenizer

MAX_GRAMMAR_LENGTH = 1_000_000

_GAP = f"/\\n{{0,{MAX_GAP}}}/"


class Grammars:
    """Slow, and safe to share between threads."""

    def __init__(self, tokenizer: Tokenizer, vocab: int, eos_token_ids: Collection[int], markers: str) -> None:
        """`markers` holds the text of every marker of the model's syntaxes."""
        self._tokenizer, self._vocab, self._eos_token_ids = tokenizer, vocab, eos_token_ids
        self._marker_tokens = {text: token for text, token in tokenizer.added_tokens.items() if text in markers}
        self._lock = threading.Lock()
        self._tokens: LLTokenizer | None = None
        self._fault = lru_cache(maxsize=64)(self._compile)

    def tokens(self) -> "LLTokenizer":
        with self._lock:
            if self._tokens is None:
                self._tokens = build_grammar_tokenizer(self._tokenizer.definition(), self._vocab, self._eos_token_ids)
            return self._tokens

    def build(self, form: ReplyForm, output_format: OutputFormat | None) -> str:
        tools = {
            f"tools[{index}].function.parameters": tool
            for index, tool in enumerate(form.tool_use.tools if form.syntax else ())
            if form.tool_use.named in (None, tool.name)
        }
        for field, tool in tools.items():
            _check_limits(tool.parameters, field)
        if output_format is not None:
            _check_limits(_source_of(output_format), output_format.field)
        form = replace(form, tool_use=replace(form.tool_use, tools=tuple(tools.values())))
        grammar, fault = self._attempt(form, output_format)
        if not fault:
            return grammar
        if output_format and (alone := self._attempt(ReplyForm(), output_format)[1] if tools else fault):
            raise _unusable(output_format.field, alone)
        for field, tool in tools.items():
            if alone := self._attempt(ReplyForm(syntax=form.syntax, tool_use=ToolUse((tool,), "required")), None)[1]:
                raise _unusable(field, alone)
        raise _unusable("tools", fault)

    def _attempt(self, form: ReplyForm, output_format: OutputFormat | None) -> tuple[str, str]:
        """The grammar, and what is wrong with it."""
        is_special = self.tokens().is_special_token
        lark = Lark({text: token for text, token in self._marker_tokens.items() if is_special(token)})
        try:
            grammar = lark.finish(_reply(lark, form, output_format))
        except UnsupportedSchemaError as error:
            return "", str(error)
        if len(grammar) > MAX_GRAMMAR_LENGTH:
            return "", f"its grammar has {len(grammar)} characters, and the limit is {MAX_GRAMMAR_LENGTH}"
        return grammar, self._fault(grammar)

    def _compile(self, grammar: str) -> str:
        from llguidance import LLMatcher, LLParserLimits

        # Both calls release the GIL, which validate_grammar does not.
        limits = LLParserLimits(precompute_large_lexemes=False, verbose_errors=False)
        matcher = LLMatcher(self.tokens(), grammar, log_level=0, limits=limits)
        matcher.compute_bitmask()
        return _brief(matcher.get_error())


def _reply(lark: Lark, form: ReplyForm, output_format: OutputFormat | None) -> str:
    syntax, answers = form.syntax, []
    triggers = syntax.triggers if syntax else form.barred
    text = without(ANY_TEXT, triggers) + (r" & ~/(?s:\n*\{.*)/" if syntax and syntax.bare else "")
    if form.reasoning == "optional":
        text += f" & ~({_GAP} {quoted(THINK)} {ANY_TEXT})"
    free = output_format is None and form.tool_use.choice == "auto"
    if syntax is not None:
        answers.append(_calls(lark, syntax, form.tool_use, before=text if free and not syntax.bare else _GAP))
    if free:
        answers.append(lark.lexeme(text))
    if output_format is not None and not (syntax and form.tool_use.choice == "required"):
        answers.append(_format(lark, output_format))
    answer = lark.either(answers)
    if form.reasoning == "none":
        return answer
    thought = without(ANY_TEXT, [END_THINK, *(triggers if form.call_ends_reasoning else ())])
    opening, rest = lark.literal(THINK, after=_GAP), f"{lark.literal(END_THINK, after=thought)} {lark.lexeme(_GAP)}"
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
            return lark.json(tidied(schema, strict=True))
        case RegexFormat(pattern):
            return lark.lexeme(regex(pattern))
        case ChoiceFormat(choices):
            if not choices:
                raise UnsupportedSchemaError("it offers no choice")
            return lark.lexeme(" | ".join(map(quoted, choices)))


def _source_of(output_format: OutputFormat) -> Any:
    if isinstance(output_format, JsonFormat):
        return output_format.schema
    return output_format.pattern if isinstance(output_format, RegexFormat) else output_format.choices


def _check_limits(source: Any, field: str) -> None:
    try:
        check_limits(source)
    except UnsupportedSchemaError as error:
        raise _unusable(field, str(error)) from None


def _brief(error: str) -> str:
    """llguidance's reason, without its listing of a grammar that the user never saw."""
    if error.startswith("NoExtension"):
        return "no text can satisfy it"
    if "Enable 'coerce_one_of'" in error:  # Its advice names an option that no request has.
        return "the parts of a 'oneOf' may overlap; use 'anyOf', or require a property that tells them apart"
    if in_regex := re.search(r"^error: (.*)", error, re.MULTILINE):
        return f"invalid regex: {in_regex[1][:300]}"
    reason = re.split(r"\n *\d+ \|", error, maxsplit=1)[0]
    reason = re.sub(r"^at \d+\(\d+\): |failed to compile JSON schema: |<non-verbose/>", "", reason)
    return " ".join(reason.split())[:300]


def _unusable(field: str, fault: str) -> InvalidRequestError:
    return InvalidRequestError(f"'{field}' cannot be enforced: {fault.rstrip('.')}. Correct or simplify it.", field)
