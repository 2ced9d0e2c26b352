"""Reading a chat: its messages, its tools, and its variables for the template."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, get_args

from pydantic import AliasChoices, BeforeValidator, Field, TypeAdapter

from shardline.coordinator.engine.interface import Image
from shardline.coordinator.front.fields import (
    FREE_FORM,
    JsonObject,
    RequestModel,
    Validate,
    brief,
    invalid,
    must_be,
    up_to,
)
from shardline.coordinator.front.limits import MAX_ARGUMENT_MARKS, MAX_MESSAGES, MAX_TOOL_CALLS, MAX_TOOLS
from shardline.coordinator.front.text.image_marks import image_mark
from shardline.coordinator.front.text.reply_options import NO_TOOLS, Effort, Tool, ToolUse
from shardline.errors import InvalidRequestError

_ReasoningType = Literal["thinking", "reasoning", "reasoning_text", "redacted_thinking"]
_REASONING_TYPES = get_args(_ReasoningType)
_CONTENT = "a string or a list of parts"


class ImageSource(NamedTuple):
    url: str
    note: str = ""  # Stands for it if the model reads only text. Without one, such a model refuses it.


class Picture(NamedTuple):
    """An image that has been read."""

    text: str  # Replaces the template's placeholder. Its control tokens are marked.
    frames: tuple[Image, ...]

    @property
    def size_bytes(self) -> int:
        return sum(len(frame.pixels) for frame in self.frames)

    def without_pixels(self) -> "Picture":
        return self._replace(frames=tuple(replace(frame, pixels=b"") for frame in self.frames))


@dataclass(frozen=True, slots=True)
class ChatPrompt:
    messages: list[dict[str, Any]]
    template_variables: dict[str, Any]
    add_special_tokens: bool
    tool_use: ToolUse
    continue_final_message: bool
    # Those that the messages' marks refer to: first as they were sent, and then as they have been read.
    image_sources: tuple[ImageSource, ...] = ()
    pictures: tuple[Picture, ...] = ()


class TextPart(RequestModel):
    type: Annotated[
        Literal["text", "input_text", "output_text"],
        must_be("'text' or 'image_url': video, audio and files are not supported"),
    ]
    text: str


class ImageUrl(RequestModel):
    url: str


class ImagePart(RequestModel):
    type: Literal["image_url", "input_image"]
    image_url: Annotated[str | ImageUrl, must_be("a URL, or an object with a 'url'")]
    text_fallback: str = ""  # ImageSource.note, which the other APIs give to an image in a tool's result.

    @property
    def url(self) -> str:
        return self.image_url if isinstance(self.image_url, str) else self.image_url.url


def image_part(url: str, in_result_as: str | None = None) -> dict[str, str]:
    """For the other APIs. `in_result_as` is the client's type for it, if it comes with a tool's result."""
    note = UnreadablePart(type=in_result_as).text if in_result_as else ""
    return {"type": "image_url", "image_url": url, "text_fallback": note}


class RefusalPart(RequestModel):
    type: Literal["refusal"]
    text: str = Field(alias="refusal")


class UnreadablePart(RequestModel):
    """Such as a screenshot. An agent cannot take back a tool's result, so a refusal would end its session."""

    type: str = Field(max_length=100)

    @property
    def text(self) -> str:
        return f"[A block of type {self.type} was left out: this model reads only text.]"


class ReasoningText(RequestModel):
    text: str


class ReasoningPart(RequestModel):
    """Clients differ on the field, and on whether it holds text or parts. Encrypted reasoning has no text."""

    type: _ReasoningType
    thinking: Annotated[str | Annotated[list[ReasoningText], Field(fail_fast=True)], must_be(_CONTENT)] = Field(
        "", validation_alias=AliasChoices("thinking", "reasoning", "text", "content", "summary")
    )

    @property
    def text(self) -> str:
        return self.thinking if isinstance(self.thinking, str) else "\n".join(part.text for part in self.thinking)


def _choose_part(part: Any) -> Validate | None:
    if not isinstance(part, dict):
        return None
    if (kind := part.get("type")) in _REASONING_TYPES:
        return lambda part: ReasoningPart.model_validate({name: value for name, value in part.items() if value})
    if kind in ("image_url", "input_image"):
        return ImagePart.model_validate
    return (RefusalPart if kind == "refusal" else TextPart).model_validate


_Part = Annotated[
    str | TextPart | ImagePart | RefusalPart | ReasoningPart, must_be("a string or an object", _choose_part)
]
_PARTS = TypeAdapter[list[_Part]](Annotated[list[_Part], Field(fail_fast=True)], config=RequestModel.model_config)


class FunctionName(RequestModel):
    name: str


class NamedTool(RequestModel):
    type: Literal["function"] = "function"
    function: FunctionName


class CalledFunction(FunctionName):
    arguments: Annotated[str | dict[Any, Any], must_be("a JSON object, or its text"), FREE_FORM] = ""


class EarlierCall(NamedTool):
    id: str = ""
    function: CalledFunction


class FunctionDefinition(FunctionName):
    description: str = ""
    parameters: dict[Any, Any] | None = None
    strict: bool = False


class ToolDefinition(NamedTool):
    function: FunctionDefinition


class AllowedTools(RequestModel):
    mode: Literal["auto", "required"]
    tools: Annotated[list[NamedTool], up_to(MAX_TOOLS)] = Field(default_factory=list)


class AllowedToolsChoice(RequestModel):
    type: Literal["allowed_tools"]
    allowed_tools: AllowedTools = Field(default_factory=dict, validate_default=True)


def _choose_tool_choice(choice: Any) -> Validate | None:
    if not isinstance(choice, dict):
        return None
    return (AllowedToolsChoice if choice.get("type") == "allowed_tools" else NamedTool).model_validate


def _without_withdrawn(calls: Any) -> Any:
    """A streamed message may come back with a call that was withdrawn, whose text is in its content."""
    if not isinstance(calls, list):
        return calls
    return [call for call in calls if not (isinstance(call, dict) and call.get("withdrawn") is True)]


class Message(RequestModel):
    unsupported = dict.fromkeys(("function_call", "audio"), ())

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[
        str | list[_Part] | None,
        must_be(_CONTENT, lambda content: _PARTS.validate_python if isinstance(content, list) else None),
    ] = None
    refusal: str = ""
    name: str = ""
    tool_call_id: str = ""
    reasoning: str = ""
    reasoning_content: str = ""
    tool_calls: Annotated[list[EarlierCall], up_to(MAX_TOOL_CALLS), BeforeValidator(_without_withdrawn)] = Field(
        default_factory=list
    )


class ChatFields(RequestModel):
    unsupported: ClassVar = {"mm_processor_kwargs": ({},)}

    messages: Annotated[list[Message], up_to(MAX_MESSAGES)] = Field(min_length=1)
    tools: Annotated[list[Annotated[ToolDefinition, FREE_FORM]], up_to(MAX_TOOLS)] = Field(default_factory=list)
    tool_choice: Annotated[
        Literal["none", "auto", "required"] | NamedTool | AllowedToolsChoice,
        must_be("'none', 'auto', 'required' or an object that names a tool", _choose_tool_choice),
    ] = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: Effort | None = None
    chat_template_kwargs: JsonObject = Field(default_factory=dict)
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    add_special_tokens: bool = False


def read_chat_prompt(values: Mapping[str, Any]) -> ChatPrompt:
    chat = ChatFields.read(values)
    # Arguments are JSON within a string, so the limit on a body's values has not seen theirs.
    texts = (call.function.arguments for message in chat.messages for call in message.tool_calls)
    if sum(text.count(mark) for text in texts if isinstance(text, str) for mark in ",[{") > MAX_ARGUMENT_MARKS:
        marks = f"over {MAX_ARGUMENT_MARKS} commas and opening brackets in their arguments"
        raise InvalidRequestError(f"The calls in 'messages' have {marks}. Leave out the oldest.", "messages")
    images: list[ImageSource] = []
    messages = [_for_template(index, message, images) for index, message in enumerate(chat.messages)]
    tool_use = _tool_use(chat, values.get("tools") or [])
    options = (chat.add_special_tokens, tool_use, chat.continue_final_message)
    return ChatPrompt(messages, _variables(chat), *options, tuple(images))


def _for_template(index: int, message: Message, images: list[ImageSource]) -> dict[str, Any]:
    """Its images are added to `images`."""
    content, thoughts = message.content, list[str]()
    if isinstance(content, list):
        texts: list[str] = []
        for part in content:
            if isinstance(part, ImagePart):
                if message.role not in ("user", "tool"):
                    raise invalid(f"messages[{index}].role", message.role, "'user' or 'tool', since it has an image")
                texts.append(image_mark(len(images)))
                images.append(ImageSource(part.url, part.text_fallback))
            elif not isinstance(part, ReasoningPart):
                texts.append(part if isinstance(part, str) else part.text)
            elif part.thinking:  # Templates print only an assistant's reasoning.
                (thoughts if message.role == "assistant" else texts).append(part.text)
        content = "\n".join(texts)
    elif content is None and message.role not in ("assistant", "tool"):
        raise invalid(f"messages[{index}].content", content, _CONTENT)
    extras = {
        "name": message.name,
        "tool_call_id": message.tool_call_id,
        "reasoning_content": message.reasoning_content or message.reasoning or "\n".join(thoughts),
        "tool_calls": [_call_for_template(call) for call in message.tool_calls],
    }
    content = message.refusal if content is None else content
    return {"role": message.role, "content": content, **{name: value for name, value in extras.items() if value}}


def _call_for_template(call: EarlierCall) -> dict[str, Any]:
    function = {"name": call.function.name, "arguments": call.function.arguments or "{}"}
    return {"id": call.id, "type": "function", "function": function}


def _variables(chat: ChatFields) -> dict[str, Any]:
    given = {name: value for name, value in chat.chat_template_kwargs.items() if value is not None}
    for name in ("messages", "tools", "chat_template", "continue_final_message"):
        if given.get(name):
            raise InvalidRequestError(f"'chat_template_kwargs' may not set '{name}'.", "chat_template_kwargs")
    variables: dict[str, Any] = {"add_generation_prompt": chat.add_generation_prompt}
    if effort := chat.reasoning_effort:
        # Qwen's and GLM's templates know the second name, and DeepSeek's the third.
        variables |= {"reasoning_effort": effort, "enable_thinking": effort != "none", "thinking": effort != "none"}
    return variables | given


def _tool_use(chat: ChatFields, definitions: list[dict[str, Any]]) -> ToolUse:
    """`definitions` are the tools as they were sent, which is how the template prints them."""

    def find(where: str, named: NamedTool) -> Tool:
        if (name := named.function.name) not in tools:
            raise invalid(f"{where}.function.name", name, f"the name of one of 'tools': {brief(list(tools))}")
        return tools[name]

    tools: dict[str, Tool] = {}
    for index, function in enumerate(tool.function for tool in chat.tools):
        if function.name in tools:
            raise invalid(f"tools[{index}].function.name", function.name, "unlike the other tools' names")
        tools[function.name] = Tool(function.name, function.parameters, function.strict, definitions[index])
    choice = chat.tool_choice
    if isinstance(choice, NamedTool):
        return ToolUse(tuple(tools.values()), "required", find("tool_choice", choice).name, chat.parallel_tool_calls)
    if isinstance(choice, AllowedToolsChoice):
        entries = enumerate(choice.allowed_tools.tools)
        found = [find(f"tool_choice.allowed_tools.tools[{index}]", entry) for index, entry in entries]
        choice, tools = choice.allowed_tools.mode, {tool.name: tool for tool in found}
    if choice == "required" and not tools:
        raise InvalidRequestError("'tool_choice' requires a call, so 'tools' needs at least one tool.", "tool_choice")
    return ToolUse(tuple(tools.values()), choice, None, chat.parallel_tool_calls) if tools else NO_TOOLS
