"""From the SDK's arguments to gRPC messages. The server checks the values; this checks only their types."""

import json
import reprlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypedDict, TypeVar

from shardline.errors import InvalidRequestError
from shardline.rpc_contract import MAX_REQUEST_BYTES
from shardline.v1 import inference_pb2 as pb

Messages = Sequence[Mapping[str, str]]

_Request = TypeVar("_Request", pb.GenerateRequest, pb.TokenizeRequest)


class Options(TypedDict, total=False):
    """The keyword arguments of every call that generates. None is the same as leaving one out."""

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
    add_special_tokens: bool | None
    timeout: float | None  # Seconds for the whole reply.
    request_id: str | None  # Names the request in the server's log.


def plain_prompt(prompt: str | Sequence[int]) -> pb.Prompt:
    with _blaming("prompt", prompt):
        if isinstance(prompt, str):
            return pb.Prompt(text=prompt)
        if isinstance(prompt, bytes | bytearray):  # These would pass for token ids.
            raise TypeError("decode it to a string")
        return pb.Prompt(token_ids={"ids": list(prompt)})  # Built in place: a message would be copied.


def chat_prompt(messages: Messages, template_kwargs: Mapping[str, Any] | None) -> pb.Prompt:
    with _blaming("chat_template_kwargs", template_kwargs):
        kwargs_json = json.dumps(dict(template_kwargs)) if template_kwargs else ""
    with _blaming("messages", messages):
        if not all(isinstance(message, Mapping) for message in messages):
            raise TypeError('it must be a list such as [{"role": "user", "content": "Hello"}]')
        chat = pb.Chat(messages=[pb.ChatMessage(**m) for m in messages], template_kwargs_json=kwargs_json)
        return pb.Prompt(chat=chat)


def generate_request(prompt: pb.Prompt, options: Options) -> pb.GenerateRequest:
    request = pb.GenerateRequest(prompt=prompt)
    values: dict[str, Any] = dict(options)
    for name, value in values.items():
        if name not in Options.__annotations__:
            raise TypeError(f"Unknown option {name!r}; the options are {', '.join(Options.__annotations__)}.")
        if value is None or name in ("timeout", "request_id"):
            continue
        with _blaming(name, value):
            if name == "add_special_tokens":
                request.prompt.add_special_tokens = value
            else:
                given: Any = [value] if name == "stop" and isinstance(value, str) else value
                request.options.MergeFrom(pb.GenerateOptions(**{name: given}))
    return _within_limit(request)


def tokenize_request(
    prompt: str | Messages, add_special_tokens: bool | None, template_kwargs: Mapping[str, Any] | None
) -> pb.TokenizeRequest:
    message = plain_prompt(prompt) if isinstance(prompt, str) else chat_prompt(prompt, template_kwargs)
    if add_special_tokens is not None:
        message.add_special_tokens = add_special_tokens
    return _within_limit(pb.TokenizeRequest(prompt=message))


def _within_limit(request: _Request) -> _Request:
    # gRPC would refuse it with the status that also means "the queue is full", which invites retries.
    if (size := request.ByteSize()) > MAX_REQUEST_BYTES:
        raise InvalidRequestError(f"The request has {size} bytes; the limit is {MAX_REQUEST_BYTES}.", "prompt")
    return request


@contextmanager
def _blaming(name: str, value: object) -> Iterator[None]:
    """protobuf's own errors do not say which argument was wrong."""
    try:
        yield
    except (TypeError, ValueError, OverflowError) as error:
        raise InvalidRequestError(f"'{name}' cannot be {reprlib.repr(value)}: {error}", name) from None
