"""A model's chat format: its template, and its syntaxes for reasoning and tool calls."""

import logging
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

from shardline.config.settings import Settings
from shardline.config.syntax_names import HARMONY, OFF, REASONING_PARSERS, TOOL_PARSERS
from shardline.coordinator.front.grammar.builder import Grammars, GrammarSource
from shardline.coordinator.front.parsing.harmony import HarmonyParser
from shardline.coordinator.front.parsing.parser import ReplyForm, ReplyParser
from shardline.coordinator.front.text import harmony
from shardline.coordinator.front.text.control_tokens import ChatText
from shardline.coordinator.front.text.history import Message, with_call_ids
from shardline.coordinator.front.text.reply_options import NO_TOOLS, OutputFormat, ToolUse
from shardline.coordinator.front.text.syntaxes import (
    REASONING_SYNTAXES,
    THINK_TAGS,
    TOOL_SYNTAXES,
    guess_reasoning_syntax,
    guess_tool_syntax,
)
from shardline.coordinator.front.text.template import ChatTemplate
from shardline.coordinator.front.text.tokenizer import Tokenizer
from shardline.errors import InvalidRequestError
from shardline.models.spec import ModelSpec

log = logging.getLogger(__name__)

_FORCE_A_CALL = "or set 'tool_choice' to 'required' or to one tool"


@dataclass(frozen=True, slots=True)
class ReplyPlan:
    grammar: GrammarSource | None = None
    new_parser: Callable[[], ReplyParser] | None = None  # None if all of the reply is content.
    marker_ids: frozenset[int] = frozenset()  # Special tokens that the detokenizer must hand to the parser.


_PLAIN = ReplyPlan()


class Dialect:
    """Its methods may be slow, and may be called from any thread."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        template: ChatTemplate | None,
        spec: ModelSpec,
        eos_token_ids: Collection[int],
        settings: Settings,
    ) -> None:
        self._template = template
        self._tool_template = template and (template.for_tools or template)
        source = self._tool_template.source if self._tool_template else ""
        tools, reasoning = settings.tool_call_parser, settings.reasoning_parser
        self.tool_parser = _tool_parser(tools, guess_tool_syntax(source) or spec.tool_syntax)
        self.reasoning_parser = REASONING_PARSERS[reasoning] if reasoning else guess_reasoning_syntax(source) or OFF
        self._tools_by_flag = bool(tools)
        self._hides_barred_tools = settings.exclude_tools_when_tool_choice_none
        self._harmony = HARMONY in (self.tool_parser, self.reasoning_parser)
        # A grammar can make any model write a call, so one with no syntax of its own borrows the commonest.
        self._syntax = harmony.CALLS if self._harmony else TOOL_SYNTAXES.get(self.tool_parser, TOOL_SYNTAXES["hermes"])
        self._reasoning = markers = REASONING_SYNTAXES.get(self.reasoning_parser, THINK_TAGS)
        # If the template never opens the reasoning, only the flag can say that every reply starts inside it.
        self._starts_open = bool(reasoning and markers.always and markers.start not in source)
        in_calls = _tokens_in(harmony.MARKERS if self._harmony else self._syntax.markers, tokenizer)
        in_reasoning = in_calls if self._harmony else _tokens_in((markers.start, markers.end), tokenizer)
        self._special_in_calls, self._special_in_reasoning = (
            {text: token for text, token in tokens.items() if token in tokenizer.special_ids}
            for tokens in (in_calls, in_reasoning)
        )
        self.grammars = Grammars(tokenizer.definition, spec.vocab, eos_token_ids, in_calls | in_reasoning)
        if self._tool_template is None:
            log.info("This model has no chat template, so it answers only plain prompts. Chats need --chat-template.")
        else:
            log.info("Tool call parser: %s. Reasoning parser: %s.", self.tool_parser, self.reasoning_parser)
            if tools and self.tool_parser != OFF and not self._tool_template.prints_tools:
                log.warning(
                    "The chat template never prints 'tools', so the model knows only those that the messages "
                    "describe. Give one that does with --chat-template."
                )

    def render(
        self,
        messages: Sequence[Message],
        variables: Mapping[str, Any],
        tool_use: ToolUse = NO_TOOLS,
        continue_final_message: bool = False,
    ) -> ChatText:
        tools = [tool.definition for tool in tool_use.tools] if self._shows(tool_use) else []
        template = self._tool_template if tools else self._template
        if template is None:
            raise InvalidRequestError(
                "This model has no chat template. Send a plain prompt, or serve it with --chat-template.", "messages"
            )
        if tool_use.allowed:
            self._check_tools(tool_use, template)
        if self._syntax.call_id:
            messages = with_call_ids(messages, self._syntax.call_id)
        return template.render(messages, variables, tools, continue_final_message)

    def plan(
        self,
        chat: str | None,
        tool_use: ToolUse = NO_TOOLS,
        output_format: OutputFormat | None = None,
        skip_special_tokens: bool = True,
        continued: str = "",
    ) -> ReplyPlan:
        """`chat` is what `render` returned, or None for a plain prompt, whose reply is not parsed.

        `continued` is the final message's content, if the reply continues it.
        """
        reasoning = "none" if chat is None else self._reasoning_state(chat, continued)
        calls = chat is not None and tool_use.allowed
        barred = self._syntax.triggers if chat is not None and self._must_bar_calls(tool_use) else ()
        form = ReplyForm(reasoning, self._reasoning, barred=barred, harmony=self._harmony and chat is not None)
        if reasoning == "none" and not calls:
            return ReplyPlan(GrammarSource.of(form, output_format)) if barred or output_format else _PLAIN
        special = {} if reasoning == "none" else self._special_in_reasoning
        if calls:
            form, special = replace(form, syntax=self._syntax, tool_use=tool_use), special | self._special_in_calls
        if special and skip_special_tokens:
            form = replace(form, hidden=tuple(special))
        constrained = barred or (
            calls and (tool_use.choice == "required" or any(tool.strict for tool in tool_use.tools))
        )
        grammar = GrammarSource.of(form, output_format) if constrained or output_format else None
        parser = HarmonyParser if self._harmony else ReplyParser
        return ReplyPlan(grammar, partial(parser, form), frozenset(special.values()))

    def _shows(self, tool_use: ToolUse) -> bool:
        return tool_use.allowed or (bool(tool_use.tools) and not self._hides_barred_tools)

    def _must_bar_calls(self, tool_use: ToolUse) -> bool:
        """A model that sees tools may call one, whatever the request says."""
        if tool_use.allowed or not self._shows(tool_use) or self.tool_parser == OFF:
            return False
        return self._tool_template is not None and self._tool_template.prints_tools

    def _reasoning_state(self, chat: str, continued: str) -> Literal["none", "optional", "open"]:
        """Only the prompt's end counts: markers further up may be a user's text."""
        if self._harmony:
            return "none" if continued or chat.endswith(harmony.MESSAGE) else "optional"
        if self.reasoning_parser == OFF:
            return "none"
        start, end = self._reasoning.start, self._reasoning.end
        if continued.strip():
            return "open" if continued.rfind(start) > continued.rfind(end) else "none"
        chat = chat.rstrip()
        if chat.endswith(end):
            return "none"
        return "open" if self._starts_open or chat.endswith(start) else "optional"

    def _check_tools(self, tool_use: ToolUse, template: ChatTemplate) -> None:
        for index, tool in enumerate(tool_use.tools):
            field, barred = f"tools[{index}].function.name", self._syntax.name_pattern.sub("", tool.name)
            if barred:
                raise InvalidRequestError(f"'{field}' holds {barred[0]!r}, which this model's calls cannot.", field)
            if not tool.name or tool.name != tool.name.strip():
                raise InvalidRequestError(f"'{field}' must not be empty, or have a space at either end.", field)
        if tool_use.choice != "auto":
            return
        if not self._tools_by_flag and not template.prints_tools:
            raise InvalidRequestError(
                "This model's chat template never prints 'tools', so the model cannot choose among them. "
                f"Serve it with a --chat-template that does, {_FORCE_A_CALL}.",
                "tools",
            )
        if self.tool_parser == OFF:
            raise InvalidRequestError(
                f"This server has no parser for the model's calls. Start it with --tool-call-parser, {_FORCE_A_CALL}.",
                "tool_choice",
            )


def _tool_parser(flag: str | None, own: str | None) -> str:
    if not flag:
        return own or OFF
    name = TOOL_PARSERS[flag]
    return own if own in TOOL_SYNTAXES and TOOL_SYNTAXES[own].older_form_of == name else name


def _tokens_in(markers: Sequence[str], tokenizer: Tokenizer) -> dict[str, int]:
    spelled = " ".join(markers)
    return {text: token for text, token in tokenizer.added_tokens.items() if text in spelled}
