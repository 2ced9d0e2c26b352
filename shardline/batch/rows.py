"""One row: from a user's fields to a request, and from its outcome to OpenAI's batch result."""

import json
import re
import reprlib
import unicodedata
from collections.abc import Collection, Mapping, Set
from contextlib import suppress
from typing import Any, NamedTuple

from shardline.contracts.rpc import MAX_REQUEST_BYTES

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
EMBEDDINGS, RERANK, SCORE = POOLING_ROUTES = ("/v1/embeddings", "/v1/rerank", "/v1/score")
_ROUTES = (CHAT, COMPLETIONS, RESPONSES, MESSAGES, *POOLING_ROUTES)
ID_FIELDS = ("custom_id", "id")
CONTENT_FIELDS = ("prompt", "messages", "body")
_WHOLE_NUMBERS = ("max_tokens", "max_completion_tokens", "min_tokens", "n", "seed", "top_k", "top_logprobs")
_FRACTIONS = ("temperature", "top_p", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty")
_TEXTS = ("stop", "guided_regex", "cache_salt", "suffix", "chat_template", "guided_grammar", "structural_tag")
_OPTIONS_IN_VERSION_1 = frozenset(
    (
        *_WHOLE_NUMBERS,
        *_FRACTIONS,
        *("stop", "stop_token_ids", "ignore_eos", "logit_bias", "logprobs", "return_token_ids", "detokenize"),
        *("skip_special_tokens", "add_special_tokens", "add_generation_prompt", "chat_template_kwargs"),
        *("continue_final_message", "response_format", "tools", "tool_choice", "parallel_tool_calls"),
        *("structured_outputs", "guided_json", "guided_regex", "guided_choice", "reasoning_effort"),
        *("echo", "prompt_logprobs"),
    )
)
# What a row may set beside `prompt` or `messages`: every field that the API honours or refuses. The server judges them.
OPTIONS = _OPTIONS_IN_VERSION_1 | {
    *("best_of", "cache_salt", "include_reasoning", "return_tokens_as_token_ids", "use_beam_search", "length_penalty"),
    *("suffix", "prompt_embeds", "truncate_prompt_tokens", "functions", "function_call", "web_search_options"),
    *("structural_tag", "guided_grammar", "guided_whitespace_pattern", "moderation", "allowed_token_ids", "bad_words"),
    *("logits_processors", "modalities", "audio", "verbosity", "chat_template", "documents"),
    "include_stop_str_in_output",
}
_THOUSANDS_SPACE = re.compile(r"(?<=\d)[ '](?=\d{3}\b)")
_LIST_OF_TEXTS = re.compile(r"\s*\[\s*['\"\u2018\u201c].*\]\s*", re.DOTALL)
_STREAMING = ("stream", "stream_options")
KNOWN_FIELDS = OPTIONS | {*ID_FIELDS, *CONTENT_FIELDS, "url", "method"}
# These count only where no CONTENT_FIELDS are, so that a table of prompts may have such columns too.
POOLING_CONTENT = ("input", "query")
_POOLING_OPTIONS = frozenset(
    (
        *("dimensions", "encoding_format", "top_n", "return_documents", "truncate_prompt_tokens", "use_activation"),
        *("add_special_tokens", "chat_template_kwargs"),
    )
)
_POOLING_FIELDS = _POOLING_OPTIONS | {*POOLING_CONTENT, "documents", "instruction", "cache_salt"}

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
    open_ended: bool = False  # A completion with no `max_tokens`, which the API would cut at 16 tokens.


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
    return "_".join(written.lstrip("\ufeff").lower().replace("-", " ").split())


def known_fields(names: Collection[str]) -> Set[str]:
    """The fields that are read of a row or a table that has these."""
    return KNOWN_FIELDS if any(name in names for name in CONTENT_FIELDS) else _POOLING_FIELDS | {*ID_FIELDS}


def read_id(fields: Mapping[str, Any]) -> str | None:
    value = next((fields[name] for name in ID_FIELDS if not _absent(fields.get(name)) and fields[name] != ""), None)
    if isinstance(value, float) and value.is_integer():  # pandas stores a column of integers with gaps as floats.
        value = int(value)
    if isinstance(value, list | dict | bool | bytes):
        raise BadRow(f"The id is {reprlib.repr(value)}; it must be a string or a number.")
    return None if value is None else str(value)


def read_request(
    fields: Mapping[str, Any], defaults: Mapping[str, Any], version_1: bool = False, has_adapters: bool = False
) -> Request:
    """`defaults` has the model's name, and any options for rows that do not set them.

    A job with a `version_1` record goes on as it began: fewer fields are sent, and the API's `max_tokens` stands.
    Only in one that `has_adapters` does a plain row's `model` count: data sets often have a column of that name.
    """
    fields = {name: value for name, value in fields.items() if not _absent(value)}
    is_openai_form = "body" in fields and fields.get("url") in _ROUTES
    if ("prompt" in fields or "messages" in fields) and not is_openai_form:
        sent = _OPTIONS_IN_VERSION_1 if version_1 else OPTIONS
        body = {name: value for name, value in fields.items() if name in sent or name in ("prompt", "messages")}
        if has_adapters and fields.get("model"):
            body["model"] = fields["model"]
        if isinstance(body.get("messages"), str):
            body["messages"] = _parse_cell("messages", body["messages"])
        url = None
    elif "body" in fields:
        beside = {name: value for name, value in fields.items() if name in OPTIONS and not version_1}
        body, url = beside | _read_body(fields), fields.get("url")
    elif "input" in fields or "query" in fields:
        body, url = _read_pooling(fields), EMBEDDINGS if "input" in fields else RERANK
    else:
        raise BadRow("The row needs 'prompt', 'messages', 'input', 'query' and 'documents', or 'url' and 'body'.")
    if url is None:
        if "prompt" in body and "messages" in body:
            raise BadRow("The row has both 'prompt' and 'messages'. Keep one.")
        url = CHAT if "messages" in body else COMPLETIONS
    if url not in _ROUTES:
        raise BadRow(f"'url' is {reprlib.repr(url)}; it must be one of {', '.join(_ROUTES)}.", "invalid_url")
    options, defaults = (
        (_POOLING_OPTIONS, {"model": defaults["model"]}) if url in POOLING_ROUTES else (OPTIONS, defaults)
    )
    body = {name: _read_option(name, value) if name in options else value for name, value in body.items()}
    body = {**defaults, **{name: value for name, value in body.items() if not _absent(value)}}
    if url == MESSAGES:
        body.setdefault("max_tokens", 2**31 - 1)  # Required, and shrinks to fit the context.
    elif url == RESPONSES:
        body.setdefault("store", False)  # Or a job would push other clients' responses out of the store.
        if "max_tokens" in body:
            body.setdefault("max_output_tokens", body.pop("max_tokens"))
    if not isinstance(body["model"], str):
        raise BadRow(f"'model' is {reprlib.repr(body['model'])}; it must be a string.")
    try:
        encoded = _to_json(body).encode()
    except (TypeError, ValueError, RecursionError) as error:
        raise BadRow(f"The row cannot be sent as JSON: {error}.") from None
    if len(encoded) > MAX_REQUEST_BYTES:  # A server may just hang up on it, which would look like an outage.
        raise BadRow(f"The request has {len(encoded):,} bytes; the limit is {MAX_REQUEST_BYTES:,}.")
    open_ended = url == COMPLETIONS and body.keys().isdisjoint(("max_tokens", "max_completion_tokens"))
    return Request(url, encoded, body["model"], open_ended and not version_1)


def _read_pooling(fields: Mapping[str, Any]) -> dict[str, Any]:
    if "input" in fields and "query" in fields:
        raise BadRow("The row has both 'input' and 'query'. Keep one.")
    body = {name: value for name, value in fields.items() if name in _POOLING_FIELDS}
    # A cell holds one document, or a JSON list of them.
    if isinstance(cell := body.get("documents"), str) and isinstance(listed := parse_json_or_keep(cell), list):
        body["documents"] = listed
    elif isinstance(cell, str) and _LIST_OF_TEXTS.fullmatch(cell):
        raise BadRow("""'documents' looks like a list, but is not JSON. Write it like ["a", "b"].""", "invalid_json")
    return body


def _read_option(name: str, value: Any) -> Any:
    """Spreadsheets export every value as text. What is still text afterwards is left for the server to judge."""
    if not isinstance(value, str):
        return value
    if name in _TEXTS:
        return value or None
    if not (text := value.strip()):
        return None
    if name in _WHOLE_NUMBERS or name in _FRACTIONS:
        plain = _THOUSANDS_SPACE.sub("", unicodedata.normalize("NFKC", text))
        if name in _WHOLE_NUMBERS and re.fullmatch(r"\d{1,3}[.,]\d{3}", plain):
            raise BadRow(f"'{name}' is {text!r}, which may or may not be thousands. Write it in digits alone.")
        for number in (int, float):
            with suppress(ValueError):
                return number(plain.replace(",", ".").replace("\N{MINUS SIGN}", "-"))
    return parse_json_or_keep(text.lower() if text.lower() in ("true", "false") else text)


def parse_json_or_keep(text: str) -> Any:
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    return text


def _read_body(fields: Mapping[str, Any]) -> dict[str, Any]:
    if str(fields.get("method", "POST")).strip().upper() != "POST":
        raise BadRow(f"'method' is {reprlib.repr(fields['method'])}; it must be POST.")
    body = _parse_cell("body", fields["body"]) if isinstance(fields["body"], str) else fields["body"]
    if not isinstance(body, dict):
        raise BadRow(f"'body' is {reprlib.repr(body)}; it must be an object.")
    # A whole reply is the joined stream, so dropping these changes no result.
    return {name: value for name, value in body.items() if value is not None and name not in _STREAMING}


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
