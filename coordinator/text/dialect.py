"""How one model speaks: its template, and its syntaxes for reasoning and tool calls."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from shardline.coordinator.text.parser import ReplyParser
from shardline.coordinator.text.template import ChatTemplate
from shardline.coordinator.text.tokenizer import Tokenizer
from shardline.coordinator.text.wishes import NO_TOOLS, OutputFormat, ToolUse
from shardline.errors import InvalidRequestError
from shardline.model_spec import ModelSpec
from shardline.settings import Settings


@dataclass(frozen=True, slots=True)
class ReplyPlan:
    grammar: str | None = None
    new_parser: Callable[[], ReplyParser] | None = None  # None if all of the reply is content.
    marker_ids: frozenset[int] = frozenset()  # Special tokens that the detokenizer must hand to the parser.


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

    def render(
        self,
        messages: Sequence[Mapping[str, Any]],
        variables: Mapping[str, Any],
        tool_use: ToolUse = NO_TOOLS,
        continue_final_message: bool = False,
    ) -> str:
        if self._template is None:
            raise InvalidRequestError(
                "This model has no chat template. Send a plain prompt, or serve it with --chat-template.", "messages"
            )
        return self._template.render(messages, variables)

    def plan(
        self,
        chat: str | None,
        tool_use: ToolUse = NO_TOOLS,
        output_format: OutputFormat | None = None,
        skip_special_tokens: bool = True,
    ) -> ReplyPlan:
        """`chat` is what `render` returned, or None for a plain prompt, whose reply is not parsed."""
        return ReplyPlan()
