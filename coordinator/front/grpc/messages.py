"""Between gRPC's messages and ours. Fields get the names that they have over HTTP, so one reader validates both."""

from array import array
from base64 import b64encode
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any, TypeVar

import numpy as np
from google.protobuf.internal.containers import RepeatedCompositeFieldContainer
from google.protobuf.message import DecodeError, Message

from shardline.coordinator.engine.interface import TokenLogprobs
from shardline.coordinator.front.chat_prompt import image_part, read_chat_prompt
from shardline.coordinator.front.choice import Delta, new_call_id
from shardline.coordinator.front.json_text import parse_json
from shardline.coordinator.front.limits import MAX_LISTED_INTEGERS, MAX_OTHER_VALUES
from shardline.coordinator.front.reply import Reply
from shardline.coordinator.front.request import Prompt, TextPrompt
from shardline.errors import InvalidRequestError
from shardline.v1 import inference_pb2 as pb

_Message = TypeVar("_Message", bound=Message)

_VARINT, _LENGTH_DELIMITED, _FIXED_SIZES = 0, 2, {1: 8, 5: 4}  # Protobuf's wire types.
_FINISH_REASONS = {
    "stop": pb.FINISH_REASON_STOP,
    "length": pb.FINISH_REASON_LENGTH,
    "tool_calls": pb.FINISH_REASON_TOOL_CALLS,
}


def parse_message(kind: type[_Message], data: bytes) -> _Message:
    """Counts the values first: 16 MiB can hold 8 million messages, which protobuf would parse without a pause."""
    try:
        if len(data) > MAX_OTHER_VALUES and any(
            islice(_values(kind.DESCRIPTOR, memoryview(data)), MAX_OTHER_VALUES, None)
        ):
            raise InvalidRequestError(
                f"The request has over {MAX_OTHER_VALUES} values besides token ids. Send less at once."
            )
        return kind.FromString(data)
    except (DecodeError, IndexError):
        raise InvalidRequestError(f"The request is not a valid {kind.DESCRIPTOR.name}.") from None


def _values(descriptor: Any, data: memoryview) -> Iterator[bool]:
    """Yields once for each field on the wire, at any depth. No request's message holds its own type."""
    position = 0
    while position < len(data):
        yield True
        tag, position = _varint(data, position)
        size = _FIXED_SIZES.get(wire_type := tag & 7, 0)
        if wire_type == _VARINT:
            position = _varint(data, position)[1]
        elif wire_type == _LENGTH_DELIMITED:
            size, position = _varint(data, position)
            if (field := descriptor.fields_by_number.get(tag >> 3 & 2**29 - 1)) and field.message_type:
                yield from _values(field.message_type, data[position : position + size])
        position += size


def _varint(data: memoryview, position: int) -> tuple[int, int]:
    value = 0
    for index in range(10):
        value |= (data[position + index] & 127) << 7 * index
        if data[position + index] < 128:
            return value, position + index + 1
    raise DecodeError


def read_prompt(prompt: pb.Prompt) -> Prompt:
    add_special_tokens = prompt.add_special_tokens if prompt.HasField("add_special_tokens") else None
    match prompt.WhichOneof("kind"):
        case "token_ids":
            return read_ids("prompt", prompt.token_ids.ids)
        case "text":
            return TextPrompt(prompt.text, add_special_tokens is not False)
        case "chat":
            return read_chat_prompt(_chat_values(prompt.chat) | {"add_special_tokens": add_special_tokens})
    raise InvalidRequestError("'prompt' is missing; it must hold text, token_ids or chat.", "prompt")


def read_ids(field: str, token_ids: Sequence[int]) -> "array[int]":
    if (count := len(token_ids)) > MAX_LISTED_INTEGERS:
        raise InvalidRequestError(f"'{field}' has {count} tokens; the limit is {MAX_LISTED_INTEGERS}.", field)
    return array("I", np.asarray(token_ids, np.uint32).tobytes())  # With no Python object for each.


def _chat_values(chat: pb.Chat) -> dict[str, Any]:
    values: dict[str, Any] = {
        "messages": [_message_values(message) for message in chat.messages],
        "tool_choice": chat.tool_choice or None,
        "parallel_tool_calls": chat.parallel_tool_calls if chat.HasField("parallel_tool_calls") else None,
        "continue_final_message": chat.continue_final_message,
    }
    if chat.tools_json:
        values["tools"] = parse_json(f'{{"tools":{chat.tools_json}}}', "'tools_json'", "tools").get("tools")
    if chat.HasField("tool_name"):
        values["tool_choice"] = {"function": {"name": chat.tool_name}}
    if kwargs := chat.template_kwargs_json:
        values["chat_template_kwargs"] = parse_json(kwargs, "'template_kwargs_json'", "template_kwargs_json")
    return values


def _message_values(message: pb.ChatMessage) -> dict[str, Any]:
    values = {field.name: value for field, value in message.ListFields()}
    calls = [{"id": c.id, "function": {"name": c.name, "arguments": c.arguments}} for c in message.tool_calls]
    content = [*filter(None, [message.content]), *map(_part, message.parts)] if message.parts else message.content
    return values | {"role": message.role, "content": content, "tool_calls": calls}


def _part(part: pb.ContentPart) -> str | dict[str, str]:
    match part.WhichOneof("kind"):
        case "image":
            return image_part(f"data:;base64,{b64encode(part.image).decode()}")
        case "image_url":
            return image_part(part.image_url)
    return part.text


def option_fields(options: pb.GenerateOptions) -> dict[str, Any]:
    values = {field.name: value for field, value in options.ListFields()}
    lists = {"stop": list(options.stop), "stop_token_ids": read_ids("stop_token_ids", options.stop_token_ids).tolist()}
    if options.HasField(name := "structured_outputs"):
        given = options.structured_outputs.ListFields()
        if not given:
            raise InvalidRequestError(f"'{name}' is empty; it must hold json, regex or at least one choice.", name)
        values[name] = {field.name: value if isinstance(value, str) else list(value) for field, value in given}
    return values | lists | {"logit_bias": {str(token_id): bias for token_id, bias in options.logit_bias.items()}}


def write_response(reply: Reply, delta: Delta) -> pb.GenerateResponse:
    response = pb.GenerateResponse(text=delta.text, token_ids=delta.token_ids)
    choice = reply.choices[delta.index]
    if delta.reasoning:
        response.reasoning = delta.reasoning
    for call in delta.calls:
        response.tool_calls.add(id=call.id or new_call_id(), name=call.name, arguments=call.arguments, index=call.index)
    if delta.logprobs:
        _add_logprobs(response.logprobs, delta.token_ids, delta.logprobs)
    if delta.prompt_logprobs:
        _add_logprobs(response.prompt_logprobs, choice.job.prompt[1:], delta.prompt_logprobs)
    if delta.finish_reason is not None:
        response.finish_reason = _FINISH_REASONS[delta.finish_reason]
        usage, parser = response.usage, choice.job.parser
        usage.prompt_tokens, usage.cached_tokens = len(choice.job.prompt), choice.cached_tokens
        usage.completion_tokens = len(choice.job.sampling.resumed_tokens) + choice.completion_tokens
        usage.reasoning_tokens = parser.reasoning_tokens if parser else 0
    return response


def _add_logprobs(
    target: RepeatedCompositeFieldContainer[pb.TokenLogprob], token_ids: Sequence[int], entries: list[TokenLogprobs]
) -> None:
    for token_id, entry in zip(token_ids, entries, strict=True):
        added = target.add(token_id=token_id, logprob=entry.logprob)
        for other_id, logprob in entry.top:
            added.top.add(token_id=other_id, logprob=logprob)
