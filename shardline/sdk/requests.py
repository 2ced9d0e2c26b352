"""From the SDK's arguments to gRPC messages. The server checks the values; this checks only their types."""

import json
import reprlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypedDict, TypeVar

from google.protobuf.message import Message

from shardline.contracts.rpc import MAX_REQUEST_BYTES
from shardline.errors import InvalidRequestError
from shardline.v1 import inference_pb2 as pb

Messages = Sequence[Mapping[str, Any]]
Tools = Sequence[Mapping[str, Any]]

_Request = TypeVar("_Request", bound=Message)


class Options(TypedDict, total=False):
    """The keyword arguments of every call that generates. None is the same as leaving one out."""

    model: str | None  # The name of a LoRA adapter.
    max_tokens: int | None
    min_tokens: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    repetition_penalty: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    logit_bias: Mapping[int, float] | None
    seed: int | None
    stop: str | Sequence[str] | None
    stop_token_ids: Sequence[int] | None
    ignore_eos: bool | None
    logprobs: int | None
    skip_special_tokens: bool | None
    detokenize: bool | None
    n: int | None
    prompt_logprobs: int | None
    priority: int | None
    cache_salt: str | None
    structured_outputs: Mapping[str, Any] | None  # {"json": schema}, {"regex": pattern} or {"choice": strings}.
    add_special_tokens: bool | None
    timeout: float | None  # Seconds for the whole reply.
    request_id: str | None  # Names the request in the server's log.


class ChatOptions(Options, total=False):
    """The keyword arguments of `chat` and `stream_chat`. `tools` and `tool_choice` have OpenAI's shapes."""

    chat_template_kwargs: Mapping[str, Any] | None
    tools: Tools | None
    tool_choice: str | Mapping[str, Any] | None
    parallel_tool_calls: bool | None
    continue_final_message: bool | None


class TokenizeOptions(TypedDict, total=False):
    """The keyword arguments of `tokenize`, which mean the same as in ChatOptions."""

    add_special_tokens: bool | None
    chat_template_kwargs: Mapping[str, Any] | None
    tools: Tools | None
    continue_final_message: bool | None
    timeout: float | None


def plain_prompt(prompt: str | Sequence[int]) -> pb.Prompt:
    with blaming("prompt", prompt):
        if isinstance(prompt, str):
            return pb.Prompt(text=prompt)
        if isinstance(prompt, bytes | bytearray):  # These would pass for token ids.
            raise TypeError("decode it to a string")
        return pb.Prompt(token_ids={"ids": list(prompt)})  # Built in place: a message would be copied.


def chat_prompt(messages: Messages, options: Mapping[str, Any]) -> pb.Prompt:
    with blaming("messages", messages):
        if not all(isinstance(message, Mapping) for message in messages):
            raise TypeError('it must be a list such as [{"role": "user", "content": "Hello"}]')
        prompt = pb.Prompt(chat=pb.Chat(messages=[_message(message) for message in messages]))
    chat = prompt.chat
    for name, value in options.items():
        if value is None or name in Options.__annotations__ or name not in ChatOptions.__annotations__:
            continue
        with blaming(name, value):
            if name == "chat_template_kwargs":
                chat.template_kwargs_json = json.dumps(dict(value))
            elif name == "tools":
                chat.tools_json = json.dumps(value)
            elif name == "tool_choice" and isinstance(value, Mapping):
                chat.tool_name = _function_of(value)["name"]
            else:
                setattr(chat, name, value)
    return prompt


def _message(message: Mapping[str, Any]) -> pb.ChatMessage:
    values = {name: value for name, value in message.items() if value is not None and name != "annotations"}
    if isinstance(parts := values.get("content"), list):
        given = list(map(_part, parts))
        if all(part.HasField("text") for part in given):
            values["content"] = "\n".join(part.text for part in given)
        else:
            values |= {"content": "", "parts": given}
    if "reasoning_content" in values:
        values["reasoning"] = values.pop("reasoning_content")
    calls = []
    for call in values.pop("tool_calls", ()):
        function = _function_of(call)
        arguments = function.get("arguments") or ""
        text = arguments if isinstance(arguments, str) else json.dumps(arguments)
        calls.append(pb.ToolCall(id=call.get("id"), name=function["name"], arguments=text))
    return pb.ChatMessage(**values, tool_calls=calls)


def _part(part: object) -> pb.ContentPart:
    match part:
        case {"type": "text", "text": str(text)}:
            return pb.ContentPart(text=text)
        case {"type": "image", "image": bytes(image)}:
            return pb.ContentPart(image=image)
        case {"type": "image_url", "image_url": str(url) | {"url": str(url)}}:
            return pb.ContentPart(image_url=url)
    raise TypeError(
        'each part of a content must be as in {"type": "text", "text": "..."}, {"type": "image", "image": b"..."} '
        'or {"type": "image_url", "image_url": {"url": "..."}}: video and audio are not supported'
    )


def _function_of(holder: object) -> Mapping[str, Any]:
    function = holder.get("function") if isinstance(holder, Mapping) else None
    if not isinstance(function, Mapping) or "name" not in function:
        raise TypeError('a tool is named as in {"type": "function", "function": {"name": "..."}}')
    return function


def generate_request(prompt: pb.Prompt, options: Options) -> pb.GenerateRequest:
    request = pb.GenerateRequest()
    request.prompt.CopyFrom(prompt)  # The constructor would encode and parse it.
    for name, value in given_options(options, ChatOptions if prompt.HasField("chat") else Options):
        with blaming(name, value):
            if name == "add_special_tokens":
                request.prompt.add_special_tokens = value
            elif name == "structured_outputs":
                request.options.structured_outputs.CopyFrom(_structured_outputs(**value))
            elif name in pb.GenerateOptions.DESCRIPTOR.fields_by_name:
                given: Any = [value] if name == "stop" and isinstance(value, str) else value
                request.options.MergeFrom(pb.GenerateOptions(**{name: given}))
    return within_limit(request)


def _structured_outputs(**given: Any) -> pb.StructuredOutputs:
    if isinstance(given.get("json"), Mapping):
        given["json"] = json.dumps(given["json"])
    if isinstance(given.get("choice"), str):  # It would pass for a list of its letters.
        raise TypeError("its choice must be a list of strings")
    return pb.StructuredOutputs(**given)


def tokenize_request(prompt: str | Messages, options: TokenizeOptions) -> pb.TokenizeRequest:
    given = dict(given_options(options, TokenizeOptions))
    message = plain_prompt(prompt) if isinstance(prompt, str) else chat_prompt(prompt, given)
    if (name := "add_special_tokens") in given:
        with blaming(name, given[name]):
            message.add_special_tokens = given[name]
    return within_limit(pb.TokenizeRequest(prompt=message))


def detokenize_request(token_ids: Sequence[int]) -> pb.DetokenizeRequest:
    with blaming("token_ids", token_ids):
        return within_limit(pb.DetokenizeRequest(token_ids=list(token_ids)))


def given_options(options: Mapping[str, Any], known: type) -> list[tuple[str, Any]]:
    """The options that are not None. `known` is the TypedDict that they must belong to."""
    if unknown := [name for name in options if name not in known.__annotations__]:
        raise TypeError(f"Unknown option {unknown[0]!r}; the options are {', '.join(known.__annotations__)}.")
    return [(name, value) for name, value in options.items() if value is not None]


def within_limit(request: _Request, field: str = "prompt") -> _Request:
    # gRPC would refuse it with the status that also means "the queue is full", which invites retries.
    if (size := request.ByteSize()) > MAX_REQUEST_BYTES:
        raise InvalidRequestError(f"The request has {size} bytes; the limit is {MAX_REQUEST_BYTES}.", field)
    return request


@contextmanager
def blaming(name: str, value: object) -> Iterator[None]:
    """Turn a type error into an InvalidRequestError that names the argument, as protobuf's errors do not."""
    try:
        yield
    except (TypeError, ValueError, OverflowError) as error:
        raise InvalidRequestError(f"'{name}' cannot be {reprlib.repr(value)}: {error}", name) from None
