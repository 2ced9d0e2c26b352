"""The OpenAPI document. Tests hold it to the fields that the code reads and the replies that it writes."""

from collections.abc import Sequence
from typing import Any

from shardline.contracts.sampling import MAX_STOP_TOKENS, MAX_TOP_LOGPROBS
from shardline.coordinator.front import chat_prompt, limits
from shardline.coordinator.front.openai.request import IGNORED
from shardline.system.process import installed_version

Schema = dict[str, Any]

_TEXT: Schema = {"type": "string"}
_FLAG: Schema = {"type": "boolean"}
_OBJECT: Schema = {"type": "object"}
_NUMBER: Schema = {"type": "number"}
_NULL: Schema = {"type": "null"}


def _integer(least: int, most: int | None = None) -> Schema:
    return {"type": "integer", "minimum": least} | ({} if most is None else {"maximum": most})


def _number(least: float, most: float) -> Schema:
    return {"type": "number", "minimum": least, "maximum": most}


def _words(*words: str) -> Schema:
    return {"type": "string", "enum": list(words)}


def _list(items: Schema, **limits: int) -> Schema:
    return {"type": "array", "items": items, **limits}


def _map(values: Schema, **limits: Any) -> Schema:
    return {"type": "object", "additionalProperties": values, **limits}


def _either(*schemas: Schema) -> Schema:
    return {"anyOf": list(schemas)}


def _object(required: Schema, **optional: Schema) -> Schema:
    """An optional field may be null."""
    properties = required | {name: _either(schema, _NULL) for name, schema in optional.items()}
    return {"type": "object", "properties": properties, "required": list(required)}


def _named(name: str) -> Schema:
    return {"$ref": f"#/components/schemas/{name}"}


_COUNT = _integer(0)
_TOKEN_IDS = _list(_COUNT)
_ALTERNATIVES = _integer(0, MAX_TOP_LOGPROBS)
_MODEL = _named("ModelName")
_FUNCTION = _words("function")
_SCHEMA_OR_TEXT = _either(_OBJECT, _TEXT)
_CHOICES = _list(_TEXT, minItems=1, maxItems=limits.MAX_FORMAT_CHOICES)
_STOP = {**_TEXT, "maxLength": limits.MAX_STOP_LENGTH}
_NAMED_TOOL = _object({"function": _object({"name": _TEXT})}, type=_FUNCTION)
_ALLOWED_TOOLS = _object({"mode": _words("auto", "required")}, tools=_list(_NAMED_TOOL, maxItems=limits.MAX_TOOLS))

_CHAT_FIELDS = {
    "add_special_tokens": _FLAG,
    "add_generation_prompt": _FLAG,
    "continue_final_message": _FLAG,
    "chat_template_kwargs": _OBJECT,
    "reasoning_effort": _words(*chat_prompt.REASONING_EFFORTS),
    "tools": _list(_named("Tool"), maxItems=limits.MAX_TOOLS),
    "tool_choice": _either(
        _words("none", "auto", "required"),
        _NAMED_TOOL,
        _object({"type": _words("allowed_tools"), "allowed_tools": _ALLOWED_TOOLS}),
    ),
    "parallel_tool_calls": _FLAG,
}
_GENERATION_FIELDS = {
    "model": _MODEL,
    "n": _integer(1, limits.MAX_N),
    "best_of": _integer(1),
    "max_tokens": _COUNT,
    "max_completion_tokens": _COUNT,
    "min_tokens": _COUNT,
    "seed": _integer(-(2**63), 2**64 - 1),
    "temperature": _number(0, 1000),
    "top_k": _integer(-1),
    "top_p": _number(0, 1),
    "min_p": _number(0, 1),
    "repetition_penalty": _number(0.001, 1000),
    "presence_penalty": _number(-2, 2),
    "frequency_penalty": _number(-2, 2),
    "logit_bias": _map(
        _either(_number(-100, 100), _NULL),
        maxProperties=limits.MAX_LOGIT_BIASES,
        propertyNames={"pattern": "^[0-9]{1,10}$"},
    ),
    "stop": _either(_STOP, _list(_STOP, maxItems=limits.MAX_STOP_STRINGS)),
    "stop_token_ids": _list(_COUNT, maxItems=MAX_STOP_TOKENS),
    "ignore_eos": _FLAG,
    "prompt_logprobs": _ALTERNATIVES,
    "response_format": _object(
        {"type": _words("text", "json_object", "json_schema")}, json_schema=_object({"schema": _OBJECT})
    ),
    "structured_outputs": _object({}, json=_SCHEMA_OR_TEXT, regex=_TEXT, choice=_CHOICES, json_object=_FLAG),
    "guided_json": _SCHEMA_OR_TEXT,
    "guided_regex": _TEXT,
    "guided_choice": _CHOICES,
    "include_reasoning": _FLAG,
    "stream": _FLAG,
    "stream_options": _object({}, include_usage=_FLAG, continuous_usage_stats=_FLAG),
    "skip_special_tokens": _FLAG,
    "detokenize": _FLAG,
    "return_token_ids": _FLAG,
    "return_tokens_as_token_ids": _FLAG,
    "priority": _integer(-limits.MAX_PRIORITY - 1, limits.MAX_PRIORITY),
    "cache_salt": {**_TEXT, "maxLength": limits.MAX_CACHE_SALT_LENGTH},
    **{name: {"description": "Accepted and ignored."} for name in sorted(IGNORED)},
}
_MESSAGES = {"messages": _list(_named("Message"), minItems=1, maxItems=limits.MAX_MESSAGES)}
_PROMPT = _either(_TEXT, _list(_COUNT, minItems=1))
_PART = _either(
    _TEXT, *(_object({"type": _words(kind), name: _TEXT}) for kind, name in chat_prompt.TEXT_FIELD_OF_PART.items())
)
_EARLIER_CALL = _object(
    {"function": _object({"name": _TEXT}, arguments=_SCHEMA_OR_TEXT)}, id=_TEXT, type=_FUNCTION, withdrawn=_FLAG
)

_REQUESTS = {
    "Message": _object(
        {"role": _words(*chat_prompt.ROLES)},
        content=_either(_TEXT, _list(_PART)),
        tool_calls=_list(_EARLIER_CALL, maxItems=limits.MAX_TOOL_CALLS),
        **dict.fromkeys(("name", "tool_call_id", "reasoning", "reasoning_content", "refusal"), _TEXT),
    ),
    "Tool": _object(
        {"function": _object({"name": _TEXT}, description=_TEXT, parameters=_OBJECT, strict=_FLAG)}, type=_FUNCTION
    ),
    "ChatRequest": _object(_MESSAGES, logprobs=_FLAG, top_logprobs=_ALTERNATIVES, **_CHAT_FIELDS, **_GENERATION_FIELDS),
    "CompletionRequest": _object(
        {"prompt": _either(_PROMPT, _list(_PROMPT, minItems=1, maxItems=limits.MAX_CHOICES))},
        echo=_FLAG,
        logprobs=_ALTERNATIVES,
        add_special_tokens=_FLAG,
        **_GENERATION_FIELDS,
    ),
    "TokenizeRequest": _either(
        _object({"prompt": _TEXT}, model=_MODEL, add_special_tokens=_FLAG, return_token_strs=_FLAG),
        _object(_MESSAGES, model=_MODEL, return_token_strs=_FLAG, **_CHAT_FIELDS),
    ),
    "DetokenizeRequest": _object({"tokens": _TOKEN_IDS}, model=_MODEL),
}

_PROMPT_LOGPROB = _object({"logprob": _NUMBER, "decoded_token": _TEXT}, rank=_integer(1))
_ABOUT_PROMPT = {"prompt_token_ids": _TOKEN_IDS, "prompt_logprobs": _list(_either(_map(_PROMPT_LOGPROB), _NULL))}
_TOKEN = {"token": _TEXT, "logprob": _NUMBER, "bytes": _either(_list(_integer(0, 255)), _NULL)}
_CHAT_LOGPROBS = _object({"content": _list(_object({**_TOKEN, "top_logprobs": _list(_object(_TOKEN))}))}, refusal=_NULL)
_COMPLETION_LOGPROBS = {
    "tokens": _list(_TEXT),
    "token_logprobs": _list(_either(_NUMBER, _NULL)),
    "top_logprobs": _list(_either(_map(_NUMBER), _NULL)),
    "text_offset": _list(_COUNT),
}
_CALL = _object({"id": _TEXT, "type": _FUNCTION, "function": _object({"name": _TEXT, "arguments": _TEXT})})
_CALL_DELTA = _object(
    {"index": _COUNT, "id": _TEXT, "type": _FUNCTION, "function": _object({"name": _TEXT, "arguments": _TEXT})}
)
_SAID = {"content": _TEXT, "reasoning": _TEXT, "reasoning_content": _TEXT}


def _reply(kind: str, body: Schema, logprobs: Schema, in_choice: Schema, beside_choices: Schema) -> Schema:
    reason = _words("stop", "length", "tool_calls")
    choice = _object(
        {"index": _COUNT, **body}, finish_reason=reason, logprobs=logprobs, token_ids=_TOKEN_IDS, **in_choice
    )
    required = {"id": _TEXT, "object": _words(kind), "created": _COUNT, "model": _TEXT, "choices": _list(choice)}
    return _object(required, usage=_named("Usage"), system_fingerprint=_TEXT, **beside_choices)


_REPLIES = {
    "Usage": _object(
        {
            **dict.fromkeys(("prompt_tokens", "completion_tokens", "total_tokens"), _COUNT),
            "prompt_tokens_details": _object({"cached_tokens": _COUNT}),
            "completion_tokens_details": _object({"reasoning_tokens": _COUNT}),
        }
    ),
    "Chat": _reply(
        "chat.completion",
        {"message": _object({"role": _words("assistant")}, refusal=_NULL, tool_calls=_list(_CALL), **_SAID)},
        _CHAT_LOGPROBS,
        {},
        _ABOUT_PROMPT,
    ),
    "ChatChunk": _reply(
        "chat.completion.chunk",
        {"delta": _object({}, role=_words("assistant"), tool_calls=_list(_CALL_DELTA), **_SAID)},
        _CHAT_LOGPROBS,
        {},
        _ABOUT_PROMPT,
    ),
    "Completion": _reply("text_completion", {"text": _TEXT}, _object(_COMPLETION_LOGPROBS), _ABOUT_PROMPT, {}),
    "Tokens": _object({"count": _COUNT, "max_model_len": _COUNT, "tokens": _TOKEN_IDS}, token_strs=_list(_TEXT)),
    "Text": _object({"prompt": _TEXT}),
    "Model": _object(
        {"id": _TEXT, "object": _words("model"), "created": _COUNT, "owned_by": _TEXT, "max_model_len": _COUNT},
        system_fingerprint=_TEXT,
    ),
    "Models": _object({"object": _words("list"), "data": _list(_named("Model"))}),
    "Probe": _object({"status": _words("ok")}),
    "Error": _object({"error": _object({"message": _TEXT, "type": _TEXT}, param=_TEXT, code=_TEXT)}),
}


def _json(schema: Schema) -> Schema:
    return {"application/json": {"schema": schema}}


def _events(name: str) -> Schema:
    meaning = f"With 'stream': events whose data is a {name}, or at last an Error; then [DONE]."
    return {"text/event-stream": {"schema": {"description": meaning}}}


def _operation(summary: str, content: Schema, body: str | None = None, **more: Any) -> Schema:
    responses = {
        "200": {"description": summary, "content": content},
        "default": {"description": "An error.", "content": _json(_named("Error"))},
    }
    request_body = {"requestBody": {"required": True, "content": _json(_named(body))}} if body else {}
    return {"summary": summary, **request_body, "responses": responses, **more}


def document(model_names: Sequence[str]) -> Schema:
    name = {"name": "name", "in": "path", "required": True, "schema": _MODEL}
    query = {"seconds": _number(0.01, 10), "gang": _COUNT, "rank": _COUNT}
    trace = [{"name": name, "in": "query", "schema": schema} for name, schema in query.items()]
    posts = {
        "/v1/chat/completions": _operation(
            "A reply to a chat.", _json(_named("Chat")) | _events("ChatChunk"), "ChatRequest"
        ),
        "/v1/completions": _operation(
            "Continuations of prompts.", _json(_named("Completion")) | _events("Completion"), "CompletionRequest"
        ),
        "/tokenize": _operation("The token ids of a prompt or a chat.", _json(_named("Tokens")), "TokenizeRequest"),
        "/detokenize": _operation("The text of token ids.", _json(_named("Text")), "DetokenizeRequest"),
        "/profile": _operation("A Chrome trace of one rank.", {"application/gzip": {}}, parameters=trace),
    }
    gets = {
        "/v1/models": _operation("The served names.", _json(_named("Models"))),
        "/v1/models/{name}": _operation("One served name.", _json(_named("Model")), parameters=[name]),
        "/health": _operation("The server is alive.", _json(_named("Probe")), security=[]),
        "/ready": _operation("The server has a gang that serves.", _json(_named("Probe")), security=[]),
        "/metrics": _operation("Prometheus metrics.", {"text/plain": {"schema": _TEXT}}),
        "/status": _operation("The server's gangs and load.", _json(_OBJECT)),
        "/openapi.json": _operation("This document.", _json(_OBJECT)),
    }
    return {
        "openapi": "3.1.0",
        "info": {"title": "Shardline", "version": installed_version("shardline") or "unknown"},
        "security": [{"key": []}, {}],  # A key is needed only if the server has any.
        "paths": {path: {"post": each} for path, each in posts.items()} | {p: {"get": e} for p, e in gets.items()},
        "components": {
            "schemas": {"ModelName": _words(*model_names), **_REQUESTS, **_REPLIES},
            "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}},
        },
    }
