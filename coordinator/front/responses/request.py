"""The body of /v1/responses. It is read in two steps, between which an earlier conversation may be fetched."""

import pickle
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Annotated, ClassVar, Literal

from pydantic import Field

from shardline.coordinator.front.chat_prompt import read_chat_prompt
from shardline.coordinator.front.fields import JsonObject, RequestModel, by_type, invalid, must_be, up_to
from shardline.coordinator.front.json_text import to_json
from shardline.coordinator.front.limits import MAX_TOOLS
from shardline.coordinator.front.openai.logprobs import Json
from shardline.coordinator.front.openai.request import IGNORED, UNSUPPORTED, ModelField, open_body, unknown_fields
from shardline.coordinator.front.output_format import FormatFields
from shardline.coordinator.front.request import GenerationOptions, GenerationRequest, read_request
from shardline.coordinator.front.responses.items import Input, MessageItem, pack, unpack
from shardline.coordinator.front.responses.tools import AnyTool, Function, HostedTool, ToolChoice, as_chat_tools
from shardline.coordinator.front.text.reply_options import Effort
from shardline.errors import InvalidRequestError

_Label = Annotated[str, Field(max_length=512)]
_Included = Annotated[str, Field(max_length=64)]


class PlainTextFormat(RequestModel):
    type: Annotated[Literal["text", "json_object"], must_be("'text', 'json_object' or 'json_schema'")]


class SchemaTextFormat(RequestModel):
    type: Literal["json_schema"]
    name: str = "response"
    json_schema: JsonObject = Field(alias="schema")
    strict: bool | None = None


class TextOptions(RequestModel):
    format: Annotated[
        PlainTextFormat | SchemaTextFormat, by_type({"json_schema": SchemaTextFormat}, PlainTextFormat)
    ] = PlainTextFormat(type="text")


class ReasoningOptions(RequestModel):
    effort: Effort | None = None


class ResponsesFields(ModelField):
    unsupported: ClassVar = UNSUPPORTED | {
        "background": (False,),
        "conversation": (),
        "prompt": (),
        "context_management": ([],),
        # A response has one choice, and has no place for what the others return.
        "n": (1,),
        "top_logprobs": (0,),
        "logprobs": (),
        "prompt_logprobs": (),
        "echo": (False,),
        "detokenize": (True,),
    }

    input: Input = Field(default_factory=list)
    instructions: str | None = None
    previous_response_id: _Label | None = None
    tools: Annotated[list[AnyTool], up_to(MAX_TOOLS)] = Field(default_factory=list)
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()
    reasoning: ReasoningOptions = ReasoningOptions()
    max_output_tokens: int | None = Field(None, ge=1)
    store: bool = True
    metadata: Annotated[dict[_Label, _Label], up_to(16)] = Field(default_factory=dict)
    prompt_cache_key: _Label | None = None
    stream: bool = False
    include: Annotated[list[_Included], up_to(64)] = Field(default_factory=list)
    chat_template_kwargs: JsonObject = Field(default_factory=dict)


_NOT_ECHOED = {"model", "input", "tools", "stream", "include", "chat_template_kwargs"}
ECHOED = [name for name in ResponsesFields.model_fields if name not in _NOT_ECHOED]
RESPONSES_MODELS = (ResponsesFields, GenerationOptions, FormatFields)
_KNOWN = IGNORED.union(ResponsesFields.unsupported, *(model.model_fields for model in RESPONSES_MODELS))
_KNOWN |= {"truncation", "max_tool_calls", "stream_options", "client_metadata"}


@dataclass(frozen=True, slots=True)
class ResponseForm:
    """What the writing of a response needs of its request."""

    echo: str  # The JSON of the fields that a response repeats.
    functions: dict[str, Function]
    stream: bool
    store: bool


@dataclass(frozen=True, slots=True)
class Turn:
    """What may be large is packed, so that it passes cheaply to and from the helper process."""

    form: ResponseForm
    previous_id: str | None
    conversation: bytes  # Only its own input.
    packed: bytes
    hosted_tools: set[str]
    unknown_fields: list[str]
    spellings: dict[str, str]  # The client's name for each field of the chat.

    def respell(self, error: InvalidRequestError) -> None:
        """Make an error about the chat name the field that the client sent."""
        field, spellings = error.field or "", dict(self.spellings)
        if match := re.fullmatch(r"tools\[(\d+)]\.function\.(.+)", field):
            function = list(self.form.functions.values())[int(match[1])]
            inner = "format" if function.is_custom and match[2] == "parameters" else match[2]
            spellings[field] = f"{function.field}.{inner}"
        elif field.startswith("messages"):
            spellings[field] = "input"
        message = str(error)
        for old, new in spellings.items():
            message = message.replace(f"'{old}'", f"'{new}'")
        error.args, error.field = (message,), spellings.get(field, error.field)


def read_turn(body: bytes, model_names: Sequence[str], _: object) -> Turn:
    values = open_body(body, model_names)
    given, options = ResponsesFields.read(values), GenerationOptions.read(values)
    if "message.output_text.logprobs" in given.include:
        raise InvalidRequestError("'include' asks for logprobs, which only /v1/chat/completions gives.", "include")
    if given.input == [] and not (given.previous_response_id or given.instructions):
        raise invalid("input", values.get("input"), "a string or a list of at least one item")
    items = [MessageItem(role="user", content=given.input)] if isinstance(given.input, str) else given.input
    tools = as_chat_tools(given.tools, given.tool_choice)
    # Dumped, and not copied from the body, whose unknown fields may nest too deeply to pickle.
    formats = FormatFields.read(values).model_dump(by_alias=True, exclude_unset=True)
    chat = options.model_dump(exclude_unset=True) | formats | tools.fields
    chat |= {"parallel_tool_calls": given.parallel_tool_calls, "reasoning_effort": given.reasoning.effort}
    chat |= {"chat_template_kwargs": given.chat_template_kwargs, "stream": given.stream}
    chat["model"] = given.model
    spellings = {}
    if given.max_output_tokens:
        chat["max_completion_tokens"] = given.max_output_tokens
        spellings["max_completion_tokens"] = "max_output_tokens"
    if (format := given.text.format).type != "text":
        if "response_format" in formats:
            raise invalid("response_format", values["response_format"], "left out, since 'text.format' is given")
        schema = format.json_schema if isinstance(format, SchemaTextFormat) else None
        chat["response_format"] = {"type": format.type, "json_schema": {"schema": schema}}
        spellings |= {"response_format": "text.format", "response_format.json_schema.schema": "text.format.schema"}
    echo = given.model_dump(by_alias=True, include=set(ECHOED)) | {
        "model": given.model or model_names[0],
        "tools": [tool.model_dump(exclude_none=True) for tool in given.tools if not isinstance(tool, HostedTool)],
        "temperature": options.temperature,
        "top_p": options.top_p,
    }
    return Turn(
        ResponseForm(to_json(echo), tools.functions, given.stream, given.store),
        given.previous_response_id,
        pack(items),
        pickle.dumps((chat, given.instructions, tools.enforced)),
        {tool.type[:100] for tool in given.tools if isinstance(tool, HostedTool)},
        unknown_fields(values, _KNOWN),
        spellings,
    )


def read_generation(packed: bytes, conversation: bytes) -> tuple[GenerationRequest, None]:
    chat: Json
    chat, instructions, enforced = pickle.loads(packed)
    messages = [{"role": "system", "content": instructions}] if instructions else []
    prompt = read_chat_prompt(chat | {"messages": [*messages, *unpack(conversation)]})
    tools = tuple(
        replace(tool, parameters=enforced[tool.name], strict=True) if tool.name in enforced else tool
        for tool in prompt.tool_use.tools
    )
    return read_request([replace(prompt, tool_use=replace(prompt.tool_use, tools=tools))], chat), None
