"""Anthropic's request bodies, translated into a chat."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal, Union, get_args

from pydantic import Field

from shardline.coordinator.front import limits
from shardline.coordinator.front.chat_prompt import ChatPrompt, UnreadablePart, image_part, read_chat_prompt
from shardline.coordinator.front.fields import (
    JsonObject,
    RequestModel,
    Validate,
    brief,
    by_type,
    invalid,
    must_be,
    text_or_list,
    texts_of,
    up_to,
)
from shardline.coordinator.front.openai.logprobs import Json
from shardline.coordinator.front.openai.request import ModelField, open_body, unknown_fields
from shardline.coordinator.front.request import Distribution, GenerationRequest, read_request

# Claude Code starts its system prompt with such a line, and changes it with each request.
_BILLING_HEADER = "x-anthropic-billing-header"
_REMINDER = "<system-reminder>"  # Starts the notes that it adds to a user's message.

IGNORED = {"metadata", "cache_control", "context_management", "service_tier", "speed", "inference_geo", "diagnostics"}


def _content(*blocks: type[RequestModel], other: type[RequestModel] | None = None) -> Any:
    """A string, or a list of blocks that are told apart by their type."""
    by_type = {kind: block for block in blocks for kind in get_args(block.model_fields["type"].annotation)}

    def choose(block: Any) -> Validate | None:
        if not isinstance(block, dict):
            return None
        if (model := by_type.get(str(block.get("type")), other)) is None:
            kinds = ", ".join(map(repr, by_type))
            raise ValueError(f"is {brief(block.get('type'))}; this server reads only {kinds} here.", "type")
        if other and model in (DocumentBlock, ImageBlock) and isinstance(source := block.get("source"), dict):
            model = model if source.get("type") in (("base64", "url") if model is ImageBlock else ("text",)) else other
        return model.model_validate

    members: Any = (*blocks, other) if other else blocks
    block: Any = Annotated[Union[members], must_be("an object", choose)]  # noqa: UP007 (made at run time)
    return text_or_list(block, "a list of blocks")


class TextBlock(RequestModel):
    type: Literal["text"]
    text: str


class PlainTextSource(RequestModel):
    type: Annotated[Literal["text"], must_be("'text': PDFs and files are not supported")]
    data: str


class DocumentBlock(RequestModel):
    type: Literal["document"]
    source: PlainTextSource
    title: str = ""
    context: str = ""

    @property
    def text(self) -> str:
        return "\n".join(filter(None, (self.title, self.context, self.source.data)))


class Base64Source(RequestModel):
    type: Annotated[Literal["base64"], must_be("'base64' or 'url': files are not supported")]
    data: str


class UrlSource(RequestModel):
    type: Literal["url"]
    url: str


class ImageBlock(RequestModel):
    type: Literal["image"]
    source: Annotated[Base64Source | UrlSource, by_type({"url": UrlSource}, Base64Source)]

    @property
    def url(self) -> str:
        return self.source.url if isinstance(self.source, UrlSource) else f"data:;base64,{self.source.data}"


def _parts(blocks: Any, with_result: bool) -> list[Any]:
    """Text stays a string."""
    if isinstance(blocks, str):
        return [blocks]
    kind = "image" if with_result else None
    return [image_part(block.url, kind) if isinstance(block, ImageBlock) else block.text for block in blocks]


class ToolReferenceBlock(RequestModel):
    type: Literal["tool_reference"]
    text: str = Field(alias="tool_name")


class SearchResultBlock(RequestModel):
    type: Literal["search_result"]
    title: str = ""
    source: str = ""
    content: Annotated[list[TextBlock], Field(fail_fast=True)]

    @property
    def text(self) -> str:
        return "\n".join(filter(None, (self.title, self.source, *texts_of(self.content))))


class ThinkingBlock(RequestModel):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""


class ToolUseBlock(RequestModel):
    type: Literal["tool_use"]
    id: str
    name: str
    input: JsonObject = Field(default_factory=dict)


_Text = _content(TextBlock)
_Result = _content(TextBlock, DocumentBlock, ImageBlock, SearchResultBlock, ToolReferenceBlock, other=UnreadablePart)


class ToolResultBlock(RequestModel):
    type: Literal["tool_result"]
    tool_use_id: str
    content: _Result = ""  # type: ignore[valid-type]
    is_error: bool = False

    @property
    def parts(self) -> list[Any]:
        """No template has a field for a failure, and the content alone may not tell of it."""
        parts = _parts(self.content, with_result=True) or [""]
        text, rest = (parts[0], parts[1:]) if isinstance(parts[0], str) else ("", parts)
        return [f"Error: {text}", *rest] if self.is_error and text[:5].lower() != "error" else parts


_PROSE = (TextBlock, DocumentBlock, SearchResultBlock)
_Content = _content(*_PROSE, ImageBlock, ThinkingBlock, ToolUseBlock, ToolResultBlock)
_BesideResults = _content(*_PROSE, ImageBlock, ThinkingBlock, ToolUseBlock, ToolResultBlock, other=UnreadablePart)


class InputMessage(RequestModel):
    role: Literal["user", "assistant", "system"]
    content: _Content  # type: ignore[valid-type]


class ResultsMessage(InputMessage):
    """Claude Code sends a PDF that a tool has read beside the result, and not inside it."""

    content: _BesideResults  # type: ignore[valid-type]


def _choose_message(message: Any) -> Validate:
    blocks = message.get("content") if isinstance(message, dict) else None
    has_results = isinstance(blocks, list) and any(isinstance(b, dict) and "tool_use_id" in b for b in blocks)
    return (ResultsMessage if has_results else InputMessage).model_validate


_Message = Annotated[InputMessage | ResultsMessage, must_be("an object", _choose_message)]


class InputTool(RequestModel):
    type: str = "custom"  # Any other is one of Anthropic's own tools, whose schema only its models know.
    name: str = ""
    description: str = ""
    input_schema: JsonObject | None = None
    strict: bool = False


class ToolChoice(RequestModel):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool = False


class Thinking(RequestModel):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]


class SchemaFormat(RequestModel):
    type: Literal["json_schema"]
    json_schema: JsonObject = Field(alias="schema")


class OutputConfig(RequestModel):
    effort: Literal["low", "medium", "high", "xhigh", "max"] | None = None
    format: SchemaFormat | None = None


class CountTokensRequest(ModelField):
    """All that shapes the prompt."""

    unsupported: ClassVar = {"mcp_servers": ([],), "container": ()}

    messages: Annotated[list[_Message], up_to(limits.MAX_MESSAGES)] = Field(min_length=1)
    system: _Text = ""  # type: ignore[valid-type]
    tools: Annotated[list[InputTool], up_to(limits.MAX_TOOLS)] = Field(default_factory=list)
    tool_choice: ToolChoice = ToolChoice(type="auto")
    thinking: Thinking | None = None
    output_config: OutputConfig = OutputConfig()
    chat_template_kwargs: JsonObject = Field(default_factory=dict)


class MessagesRequest(CountTokensRequest, Distribution):
    max_tokens: int = Field(ge=0)
    stop_sequences: Annotated[
        list[Annotated[str, Field(max_length=limits.MAX_STOP_LENGTH)]], up_to(limits.MAX_STOP_STRINGS)
    ] = Field(default_factory=list)
    stream: bool = False
    output_format: SchemaFormat | None = None  # The older place of output_config.format.
    seed: int = -1
    priority: int = 0
    cache_salt: str = ""


_KNOWN = IGNORED.union(MessagesRequest.model_fields, MessagesRequest.unsupported)


@dataclass(frozen=True, slots=True)
class ReplyOptions:
    model: str
    stream: bool
    max_tokens: int
    unknown_fields: list[str]  # For the log, as are the next.
    hosted_tools: list[str]


def read_messages_request(body: bytes, model_names: Sequence[str]) -> tuple[GenerationRequest, ReplyOptions]:
    values = open_body(body, model_names)
    given = MessagesRequest.read(values)
    options: Json = {"stop": given.stop_sequences, "stream": given.stream, **given.distribution}
    options |= {"seed": given.seed, "priority": given.priority, "cache_salt": given.cache_salt}
    options["model"] = given.model
    if format := given.output_config.format or given.output_format:
        options["response_format"] = {"type": "json_schema", "json_schema": {"schema": format.json_schema}}
    # Agents ask for the same large max_tokens however full the context is, so it shrinks to fit, as at Anthropic.
    generation = read_request([read_prompt(given)], options, given.max_tokens)
    if not given.max_tokens:  # Only fills the prefix cache.
        generation = generation.model_copy(update={"max_tokens": 0})
    left_out = unknown_fields(values, _KNOWN), [tool.type for tool in given.tools if tool.type != "custom"]
    return generation, ReplyOptions(given.model or model_names[0], given.stream, given.max_tokens, *left_out)


def read_prompt(given: CountTokensRequest) -> ChatPrompt:
    messages = list(_system(given.system))
    for index, message in enumerate(given.messages):
        messages += _chat_messages(index, message)
    if not messages:
        raise invalid("messages", [], "more than empty system messages")
    last = messages[-1]
    chat: Json = {
        "messages": messages,
        "continue_final_message": last["role"] == "assistant" and bool(last["content"]) and not last["tool_calls"],
        "reasoning_effort": given.output_config.effort,
        "chat_template_kwargs": given.chat_template_kwargs,
    }
    if len(messages) > 1 and last["role"] == "assistant" and not (last["content"] or last["tool_calls"]):
        messages.pop()  # An empty prefill.
    if given.thinking and given.thinking.type == "disabled":
        chat["reasoning_effort"] = "none"
    elif given.thinking:
        chat["chat_template_kwargs"] = {"enable_thinking": True, "thinking": True, **given.chat_template_kwargs}
    return read_chat_prompt(chat | _tools(given.tools, given.tool_choice))


def _system(content: Any) -> Iterator[Json]:
    texts = (text.partition("\n")[2] if text.startswith(_BILLING_HEADER) else text for text in texts_of(content))
    if joined := "\n".join(filter(None, texts)):
        yield {"role": "system", "content": joined}


def _chat_messages(index: int, message: InputMessage) -> Iterator[Json]:
    role, content = message.role, message.content
    blocks: list[Any] = [TextBlock(type="text", text=content)] if isinstance(content, str) else content
    for place, block in enumerate(blocks):
        owner = "user" if isinstance(block, ToolResultBlock | ImageBlock) else "assistant"
        if not isinstance(block, (*_PROSE, UnreadablePart)) and role != owner:
            raise invalid(f"messages[{index}].role", role, f"{owner!r}, since content[{place}] is a {block.type} block")
    texts: list[Any] = [block for block in blocks if isinstance(block, (*_PROSE, ImageBlock, UnreadablePart))]
    if role == "system":
        yield from _system(texts)
    elif role == "user":
        results = [block for block in blocks if isinstance(block, ToolResultBlock)]
        answers: list[Json] = [{"role": "tool", "tool_call_id": r.tool_use_id, "content": r.parts} for r in results]
        parts = _parts(texts, with_result=bool(results))
        if results and all(isinstance(part, str) and part.lstrip().startswith(_REMINDER) for part in parts):
            # At a new user turn, templates drop all earlier reasoning, and with it the cached prefix.
            answers[-1]["content"], parts = [*answers[-1]["content"], *(f"\n{part}" for part in parts)], []
        yield from answers
        if parts or not results:
            yield {"role": "user", "content": parts}
    else:
        thoughts = [block.thinking for block in blocks if isinstance(block, ThinkingBlock) and block.thinking]
        uses = (block for block in blocks if isinstance(block, ToolUseBlock))
        calls = [{"id": use.id, "function": {"name": use.name, "arguments": use.input}} for use in uses]
        yield {
            "role": role,
            "content": "\n".join(texts_of(texts)),
            "reasoning": "\n".join(thoughts),
            "tool_calls": calls,
        }


def _tools(tools: list[InputTool], choice: ToolChoice) -> Json:
    """Each is printed as a chat's would be, whatever the order of its keys and wherever its cache_control is."""
    functions = []
    for tool in tools:
        if tool.type == "custom":
            optional = {"description": tool.description, "parameters": tool.input_schema, "strict": tool.strict}
            functions.append({"name": tool.name, **{key: value for key, value in optional.items() if value}})
        elif choice.type == "tool" and choice.name == tool.name:
            requirement = f"a tool of your own: this server cannot run {brief(tool.type)}"
            raise invalid("tool_choice.name", choice.name, requirement)
    chosen = {"any": "required", "tool": {"function": {"name": choice.name}}}.get(choice.type, choice.type)
    return {
        "tools": [{"type": "function", "function": function} for function in functions],
        "tool_choice": chosen,
        "parallel_tool_calls": not choice.disable_parallel_tool_use,
    }
