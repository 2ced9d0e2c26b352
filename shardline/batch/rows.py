"""One row: from a user's fields to a request, and from its outcome to OpenAI's batch result."""

import json
import reprlib
from collections.abc import Mapping
from typing import Any, NamedTuple

from shardline.rpc_contract import MAX_REQUEST_BYTES

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
ID_FIELDS = ("custom_id", "id")
CONTENT_FIELDS = ("prompt", "messages", "body")
WHOLE_NUMBER_OPTIONS = ("max_tokens", "max_completion_tokens", "min_tokens", "n", "seed", "top_k", "top_logprobs")
FRACTION_OPTIONS = ("temperature", "top_p", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty")
# What a row may set beside `prompt` or `messages`. The server judges the values, and refuses what it cannot honour.
OPTIONS = frozenset(
    (
        *WHOLE_NUMBER_OPTIONS,
        *FRACTION_OPTIONS,
        *("stop", "stop_token_ids", "ignore_eos", "logit_bias", "logprobs", "return_token_ids", "detokenize"),
        *("skip_special_tokens", "add_special_tokens", "add_generation_prompt", "chat_template_kwargs"),
        *("continue_final_message", "response_format", "tools", "tool_choice", "parallel_tool_calls"),
        *("structured_outputs", "guided_json", "guided_regex", "guided_choice", "reasoning_effort"),
        *("echo", "prompt_logprobs"),
    )
)
KNOWN_FIELDS = OPTIONS | {*ID_FIELDS, *CONTENT_FIELDS, "url", "method"}

SUCCESS_ENDING = b',"error":null}\n'

_to_json = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


class BadRow(Exception):
    def __init__(self, message: str, code: str = "invalid_row") -> None:
        super().__init__(message)
        self.code = code


class Request(NamedTuple):
    url: str
    body: bytes
    model: str


class Outcome(NamedTuple):
    """`status` and `body` are the server's, if the row got that far. `code` and `message` say why it failed."""

    status: int | None = None
    body: Any = None
    code: str | None = None
    message: str | None = None


class Row(NamedTuple):
    number: int  # From 1, over the whole input.
    file: str
    line: int  # In Parquet, the row's number in its file.
    custom_id: str | None
    work: Request | Outcome  # An Outcome if the row is too bad to send.


def field_name(written: str) -> str:
    """`Custom ID` is `custom_id`."""
    return "_".join(written.lower().replace("-", " ").split())


def read_id(fields: Mapping[str, Any]) -> str | None:
    value = next((fields[name] for name in ID_FIELDS if not _absent(fields.get(name)) and fields[name] != ""), None)
    if isinstance(value, float) and value.is_integer():  # pandas stores a column of integers with gaps as floats.
        value = int(value)
    if isinstance(value, list | dict | bool | bytes):
        raise BadRow(f"The id is {reprlib.repr(value)}; it must be a string or a number.")
    return None if value is None else str(value)


def read_request(fields: Mapping[str, Any], defaults: Mapping[str, Any]) -> Request:
    """`defaults` has the model's name, and any options for rows that do not set them."""
    fields = {name: value for name, value in fields.items() if not _absent(value)}
    is_openai_form = "body" in fields and fields.get("url") in (CHAT, COMPLETIONS)
    if ("prompt" in fields or "messages" in fields) and not is_openai_form:
        body = {name: value for name, value in fields.items() if name in OPTIONS or name in ("prompt", "messages")}
        if isinstance(body.get("messages"), str):
            body["messages"] = _parse_cell("messages", body["messages"])
        url = None
    elif "body" in fields:
        body, url = _read_body(fields), fields.get("url")
    else:
        raise BadRow("The row needs 'prompt', 'messages', or 'url' and 'body'.")
    if url is None:
        if "prompt" in body and "messages" in body:
            raise BadRow("The row has both 'prompt' and 'messages'. Keep one.")
        url = CHAT if "messages" in body else COMPLETIONS
    if url not in (CHAT, COMPLETIONS):
        raise BadRow(f"'url' is {reprlib.repr(url)}; it must be {CHAT} or {COMPLETIONS}.", "invalid_url")
    body = {**defaults, **body}
    if not isinstance(body["model"], str):
        raise BadRow(f"'model' is {reprlib.repr(body['model'])}; it must be a string.")
    try:
        encoded = _to_json(body).encode()
    except (TypeError, RecursionError) as error:
        raise BadRow(f"The row cannot be sent as JSON: {error}.") from None
    if len(encoded) > MAX_REQUEST_BYTES:  # A server may just hang up on it, which would look like an outage.
        raise BadRow(f"The request has {len(encoded):,} bytes; the limit is {MAX_REQUEST_BYTES:,}.")
    return Request(url, encoded, body["model"])


def _read_body(fields: Mapping[str, Any]) -> dict[str, Any]:
    if str(fields.get("method", "POST")).upper() != "POST":
        raise BadRow(f"'method' is {reprlib.repr(fields['method'])}; it must be POST.")
    body = _parse_cell("body", fields["body"]) if isinstance(fields["body"], str) else fields["body"]
    if not isinstance(body, dict):
        raise BadRow(f"'body' is {reprlib.repr(body)}; it must be an object.")
    # A whole reply is the joined stream, so dropping these changes no result.
    return {name: value for name, value in body.items() if value is not None and not name.startswith("stream")}


def _parse_cell(name: str, text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise BadRow(f"'{name}' is not valid JSON: {error}.", "invalid_json") from None


def _absent(value: object) -> bool:
    return value is None or value != value  # Tables mark a gap among floats with NaN.


def result_line(row: Row, outcome: Outcome) -> bytes:
    response = error = None
    if outcome.status is not None:
        request_id = outcome.body.get("id") or f"req_{row.number}"
        response = {"status_code": outcome.status, "request_id": request_id, "body": outcome.body}
    if outcome.code is not None:
        error = {"code": outcome.code, "message": outcome.message, "file": row.file, "line": row.line}
    result = {"id": f"batch_req_{row.number}", "custom_id": row.custom_id, "response": response, "error": error}
    return _to_json(result).encode() + b"\n"
