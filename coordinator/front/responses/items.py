"""A response's items, as the messages of a chat."""

import json
from collections.abc import Iterable
from typing import Annotated, Any, Literal

from pydantic import Field, TypeAdapter

from shardline.coordinator.front.chat_prompt import (
    ImagePart,
    ReasoningText,
    RefusalPart,
    TextPart,
    UnreadablePart,
    image_part,
)
from shardline.coordinator.front.fields import RequestModel, Validate, by_type, must_be, text_or_list, up_to
from shardline.coordinator.front.json_text import to_json
from shardline.coordinator.front.limits import MAX_MESSAGES
from shardline.coordinator.front.openai.logprobs import Json
from shardline.coordinator.front.responses.tools import CUSTOM_ARGUMENT, ToolName

_Content = text_or_list(
    Annotated[
        TextPart | ImagePart | RefusalPart, by_type({"refusal": RefusalPart, "input_image": ImagePart}, TextPart)
    ],
    "a list of parts",
)
_TEXT_TYPES = dict.fromkeys(("text", "input_text", "output_text"), TextPart)


def _choose_output(part: Any) -> Validate:
    """An image without a URL is one of OpenAI's files."""
    kind = str(part.get("type")) if isinstance(part, dict) else ""
    is_image = kind == "input_image" and part.get("image_url")
    return (ImagePart if is_image else _TEXT_TYPES.get(kind, UnreadablePart)).model_validate


def _parts(content: Any, is_output: bool = False) -> list[str | dict[str, str]]:
    if isinstance(content, str):
        return [content]
    return [
        image_part(part.url, part.type if is_output else None) if isinstance(part, ImagePart) else part.text
        for part in content
    ]


_Output = text_or_list(
    Annotated[TextPart | ImagePart | UnreadablePart, must_be("an object", _choose_output)], "a list of parts"
)
_Thoughts = Annotated[list[ReasoningText], Field(fail_fast=True)]


class MessageItem(RequestModel):
    type: Annotated[
        Literal["message"],
        must_be("that of a message, reasoning, or a function or custom tool's call or output. Send such items in full"),
    ] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: _Content  # type: ignore[valid-type]

    def message(self) -> Json:
        return {"role": self.role, "content": _parts(self.content)}


class ReasoningItem(RequestModel):
    """Some clients keep only the summary. Encrypted reasoning is another provider's, and has no text."""

    type: Literal["reasoning"]
    content: _Thoughts = Field(default_factory=list)
    summary: _Thoughts = Field(default_factory=list)

    def message(self) -> Json:
        thoughts = [{"type": "reasoning", "text": part.text} for part in self.content or self.summary]
        return {"role": "assistant", "content": thoughts}


class _CallItem(ToolName):
    call_id: str

    def _calling(self, arguments: str) -> Json:
        call = {"id": self.call_id, "function": {"name": self.full_name, "arguments": arguments}}
        return {"role": "assistant", "content": [], "tool_calls": [call]}


class FunctionCallItem(_CallItem):
    type: Literal["function_call"]
    arguments: str = ""

    def message(self) -> Json:
        return self._calling(self.arguments)


class CustomCallItem(_CallItem):
    type: Literal["custom_tool_call"]
    input: str = ""

    def message(self) -> Json:
        return self._calling(json.dumps({CUSTOM_ARGUMENT: self.input}, ensure_ascii=False))


class CallOutputItem(RequestModel):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str
    output: _Output = ""  # type: ignore[valid-type]

    def message(self) -> Json:
        return {"role": "tool", "tool_call_id": self.call_id, "content": _parts(self.output, is_output=True)}


_KINDS: dict[str, type[RequestModel]] = {
    "reasoning": ReasoningItem,
    "function_call": FunctionCallItem,
    "custom_tool_call": CustomCallItem,
    "function_call_output": CallOutputItem,
    "custom_tool_call_output": CallOutputItem,
}
Item = Annotated[
    MessageItem | ReasoningItem | FunctionCallItem | CustomCallItem | CallOutputItem, by_type(_KINDS, MessageItem)
]
_Items = Annotated[list[Item], up_to(MAX_MESSAGES)]
ITEMS = TypeAdapter[list[Item]](_Items, config=RequestModel.model_config)
Input = Annotated[
    str | _Items,
    must_be("a string or a list of items", lambda items: ITEMS.validate_python if type(items) is list else None),
]


def pack(items: Iterable[Item]) -> bytes:
    """A line of a conversation, to which later turns are appended without reading it."""
    return f"{to_json([item.message() for item in items])}\n".encode()


def unpack(conversation: bytes) -> list[Json]:
    """The reasoning, text and calls of an assistant's turn are several items, but one message."""
    messages: list[Json] = []
    for message in (message for line in conversation.splitlines() for message in json.loads(line)):
        if messages and _continues(messages[-1], message):
            messages[-1]["content"] += message["content"]
            messages[-1].setdefault("tool_calls", []).extend(message.get("tool_calls", ()))
        elif message["role"] != "assistant" or message["content"] or "tool_calls" in message:
            messages.append(message)
    return messages


def _continues(last: Json, message: Json) -> bool:
    if not last["role"] == message["role"] == "assistant":
        return False
    parts: list[Any] = last["content"]
    has_answered = bool(parts) and isinstance(parts[-1], str) and not last.get("tool_calls")
    return not (has_answered and message["content"])
