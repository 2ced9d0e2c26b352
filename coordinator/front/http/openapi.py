"""The OpenAPI document, generated from the models that read requests and from those here, which describe replies."""

from collections.abc import Sequence
from functools import lru_cache
from types import GenericAlias
from typing import Any, Literal

from pydantic import create_model
from pydantic.json_schema import GenerateJsonSchema, models_json_schema

from shardline.coordinator.front.anthropic import request as anthropic
from shardline.coordinator.front.chat_prompt import ChatFields
from shardline.coordinator.front.http.lora_routes import LoadAdapterRequest, UnloadAdapterRequest
from shardline.coordinator.front.http.operator_routes import ProfileQuery
from shardline.coordinator.front.openai import request
from shardline.coordinator.front.pooling.request import EmbeddingRequest, RerankRequest, ScoreRequest
from shardline.coordinator.front.pooling.routes import RERANK_PATHS, SCORE_PATHS
from shardline.coordinator.front.responses.request import ECHOED, RESPONSES_MODELS, ResponsesFields
from shardline.system.process import installed_version

Schema = dict[str, Any]

_REFERENCE = "#/components/schemas/{model}"


class _NullMeansAbsent(GenerateJsonSchema):
    def default_schema(self, schema: Any) -> Schema:
        given = super().default_schema(schema)
        if {"type": "null"} in given.get("anyOf", ()):
            return given
        default = {"default": given.pop("default")} if "default" in given else {}
        return {"anyOf": [given, {"type": "null"}], **default}


def _model(title: str, required: Schema, /, **optional: Any) -> Any:
    fields: Schema = {name: (kind, None) for name, kind in optional.items()}
    return create_model(title, **required, **fields)


def _list(model: Any) -> Any:
    return GenericAlias(list, model)


def _response_model() -> Any:
    status = Literal["in_progress", "completed", "incomplete", "failed"]
    part = _model("OutputPart", {"type": Literal["output_text", "reasoning_text"], "text": str}, annotations=list[Any])
    kinds = Literal["message", "reasoning", "function_call", "custom_tool_call"]
    texts = dict.fromkeys(("role", "call_id", "name", "namespace", "arguments", "input"), str)
    about_item = {"id": str, "type": kinds, "status": status}
    item = _model("OutputItem", about_item, content=_list(part), summary=list[Any], **texts)
    counts: Schema = dict.fromkeys(("input_tokens", "output_tokens", "total_tokens"), int)
    counts["input_tokens_details"] = _model("InputTokensDetails", {"cached_tokens": int, "cache_write_tokens": int})
    counts["output_tokens_details"] = _model("OutputTokensDetails", {"reasoning_tokens": int})
    own = {"id": str, "object": Literal["response"], "created_at": int, "status": status, "output": _list(item)}
    return _model(
        "Response",
        own | {"model": str},
        usage=_model("ResponseUsage", counts),
        error=_model("ResponseError", {"code": str, "message": str}),
        incomplete_details=_model("IncompleteDetails", {"reason": Literal["max_output_tokens"]}),
        completed_at=int,
        system_fingerprint=str,
        **dict.fromkeys((*ECHOED, "tools", "temperature", "top_p"), Any),  # As the request had them.
    )


def _reply_models() -> list[Any]:
    """Replies are written as plain dicts, for speed. A test holds them to these."""

    def reply(title: str, kind: Any, body: Schema, logprobs: Any, in_choice: Schema, beside_choices: Schema) -> Any:
        optional = {"finish_reason": Literal["stop", "length", "tool_calls"], "token_ids": list[int], **in_choice}
        choice = _model(f"{title}Choice", {"index": int, **body}, logprobs=logprobs, **optional)
        required = {"id": str, "object": kind, "created": int, "model": str, "choices": _list(choice)}
        return _model(title, required, usage=usage, system_fingerprint=str, **beside_choices)

    counts: Schema = dict.fromkeys(("prompt_tokens", "completion_tokens", "total_tokens"), int)
    counts["prompt_tokens_details"] = _model("PromptTokensDetails", {"cached_tokens": int})
    counts["completion_tokens_details"] = _model("CompletionTokensDetails", {"reasoning_tokens": int})
    usage = _model("Usage", counts)
    ranked: Any = GenericAlias(dict, (str, _model("PromptLogprob", {"logprob": float, "decoded_token": str}, rank=int)))
    about_prompt = {"prompt_token_ids": list[int], "prompt_logprobs": _list(ranked | None)}
    token = {"token": str, "logprob": float, "bytes": list[int] | None}
    chat_token = _model("TokenLogprob", {**token, "top_logprobs": _list(_model("TopLogprob", token))})
    chat_logprobs = _model("ChatLogprobs", {"content": _list(chat_token)}, refusal=str)
    by_token = {"tokens": list[str], "token_logprobs": list[float | None], "text_offset": list[int]}
    text_logprobs = _model("CompletionLogprobs", {**by_token, "top_logprobs": list[dict[str, float] | None]})
    call = {"id": str, "type": Literal["function"], "function": _model("Function", {"name": str, "arguments": str})}
    texts = dict.fromkeys(("content", "reasoning", "reasoning_content", "refusal"), str)
    message = _model("ReplyMessage", {"role": Literal["assistant"]}, tool_calls=_list(_model("Call", call)), **texts)
    call_delta = _model("CallDelta", {"index": int, **call})
    delta = _model("Delta", {}, role=Literal["assistant"], tool_calls=_list(call_delta), **texts)
    about_model = {"id": str, "object": Literal["model"], "created": int, "owned_by": str, "max_model_len": int}
    card = _model("Model", about_model, system_fingerprint=str, parent=str)
    return [
        reply("Chat", Literal["chat.completion"], {"message": message}, chat_logprobs, {}, about_prompt),
        reply("ChatChunk", Literal["chat.completion.chunk"], {"delta": delta}, chat_logprobs, {}, about_prompt),
        reply("Completion", Literal["text_completion"], {"text": str}, text_logprobs, about_prompt, {}),
        _response_model(),
        _model("Deleted", {"id": str, "object": Literal["response"], "deleted": bool}),
        _model("Tokens", {"count": int, "max_model_len": int, "tokens": list[int]}, token_strs=list[str]),
        _model("Text", {"prompt": str}),
        _model("Models", {"object": Literal["list"], "data": _list(card)}),
        _model("Version", {"version": str}),
        _model("Probe", {"status": Literal["ok"]}),
        _model("Error", {"error": _model("ErrorDetails", {"message": str, "type": str}, param=str, code=str)}),
    ]


def _pooling_reply_models() -> list[Any]:
    details = _model("PromptTokensDetails", {"cached_tokens": int})
    usage = _model("PoolingUsage", {"prompt_tokens": int, "total_tokens": int, "prompt_tokens_details": details})
    vector = _model("Embedding", {"object": Literal["embedding"], "index": int, "embedding": list[float] | str})
    score = _model("Score", {"object": Literal["score"], "index": int, "score": float})
    text = _model("RankedText", {"text": str})
    ranked = _model("RankedDocument", {"index": int, "relevance_score": float}, document=text)
    bodies: dict[str, Schema] = {
        "Embeddings": {"object": Literal["list"], "data": _list(vector)},
        "Scores": {"object": Literal["list"], "data": _list(score)},
        "Ranking": {"results": _list(ranked)},
    }
    common = {"id": str, "created": int, "model": str, "usage": usage}
    return [_model(title, common | body, system_fingerprint=str) for title, body in bodies.items()]


def _anthropic_reply_models() -> list[Any]:
    thinking = _model("ThinkingReplyBlock", {"type": Literal["thinking"], "thinking": str, "signature": str})
    counts = ("input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens", "output_tokens")
    details = _model("OutputTokensDetails", {"thinking_tokens": int})
    message = {
        "id": str,
        "type": Literal["message"],
        "role": Literal["assistant"],
        "model": str,
        "content": _list(thinking | anthropic.TextBlock | anthropic.ToolUseBlock),
        "stop_reason": Literal["end_turn", "tool_use", "stop_sequence", "max_tokens", "model_context_window_exceeded"],
        "usage": _model("MessageUsage", {**dict.fromkeys(counts, int), "output_tokens_details": details}),
    }
    error = _model("MessagesErrorDetails", {"type": str, "message": str})
    return [
        _model("MessagesReply", message, stop_sequence=str, system_fingerprint=str),
        _model("TokenCount", {"input_tokens": int}),
        _model("MessagesError", {"type": Literal["error"], "error": error, "request_id": str}),
    ]


@lru_cache(1)  # The names change as adapters are loaded.
def _schemas(model_names: tuple[str, ...]) -> Schema:
    bodies: dict[str, Any] = {
        "ChatRequest": request.CHAT_MODELS,
        "CompletionRequest": request.COMPLETION_MODELS,
        "ResponsesRequest": RESPONSES_MODELS,
        "MessagesRequest": anthropic.MessagesRequest,
        "CountTokensRequest": anthropic.CountTokensRequest,
        "EmbeddingsRequest": EmbeddingRequest,
        "RankingRequest": RerankRequest,
        "ScoresRequest": ScoreRequest,
        "TokenizeTextRequest": request.TokenizeText,
        "TokenizeChatRequest": (request.TokenizeChat, ChatFields),
        "DetokenizeRequest": request.DetokenizeRequest,
    }
    models = [create_model(name, __base__=bases) for name, bases in bodies.items()] + _reply_models()
    models += _anthropic_reply_models() + _pooling_reply_models() + [LoadAdapterRequest, UnloadAdapterRequest]
    schemas: Schema = models_json_schema(
        [(model, "validation") for model in models], ref_template=_REFERENCE, schema_generator=_NullMeansAbsent
    )[1]["$defs"]
    for name in bodies:
        schemas[name]["properties"]["model"] = {"anyOf": [_named("ModelName"), {"type": "null"}]}
    for name in ("ChatRequest", "CompletionRequest"):
        schemas[name]["properties"] |= {field: {"description": "Ignored."} for field in sorted(request.IGNORED)}
    del schemas["ChatRequest"]["properties"]["echo"]  # A chat refuses it.
    for field in ResponsesFields.unsupported:
        schemas["ResponsesRequest"]["properties"].pop(field, None)
    tokenize = {"anyOf": [_named("TokenizeTextRequest"), _named("TokenizeChatRequest")]}
    return schemas | {"ModelName": {"type": "string", "enum": list(model_names)}, "TokenizeRequest": tokenize}


def _named(name: str) -> Schema:
    return {"$ref": _REFERENCE.format(model=name)}


def _json(schema: Schema) -> Schema:
    return {"application/json": {"schema": schema}}


def _events(name: str) -> Schema:
    meaning = f"With 'stream': events whose data is a {name}, or at last an Error; then [DONE]."
    return {"text/event-stream": {"schema": {"description": meaning}}}


def _operation(summary: str, content: Schema, body: str | None = None, error: str = "Error", **more: Any) -> Schema:
    responses = {
        "200": {"description": summary, "content": content},
        "default": {"description": "An error.", "content": _json(_named(error))},
    }
    request_body = {"requestBody": {"required": True, "content": _json(_named(body))}} if body else {}
    return {"summary": summary, **request_body, "responses": responses, **more}


def document(model_names: Sequence[str]) -> Schema:
    name = {"name": "name", "in": "path", "required": True, "schema": _named("ModelName")}
    query = ProfileQuery.model_json_schema()["properties"]
    trace = [{"name": name, "in": "query", "schema": schema} for name, schema in query.items()]
    stored = [{"name": "id", "in": "path", "required": True, "schema": {"type": "string"}}]
    typed = {"text/event-stream": {"schema": {"description": "With 'stream': OpenAI's typed events."}}}
    message_events = {"text/event-stream": {"schema": {"description": "With 'stream': Anthropic's events."}}}
    posts = {
        "/v1/chat/completions": _operation(
            "A reply to a chat.", _json(_named("Chat")) | _events("ChatChunk"), "ChatRequest"
        ),
        "/v1/completions": _operation(
            "Continuations of prompts.", _json(_named("Completion")) | _events("Completion"), "CompletionRequest"
        ),
        "/v1/responses": _operation("A response to items.", _json(_named("Response")) | typed, "ResponsesRequest"),
        "/v1/messages": _operation(
            "Anthropic's Messages API.",
            _json(_named("MessagesReply")) | message_events,
            "MessagesRequest",
            "MessagesError",
        ),
        "/v1/messages/count_tokens": _operation(
            "The length of such a prompt.", _json(_named("TokenCount")), "CountTokensRequest", "MessagesError"
        ),
        "/v1/embeddings": _operation("Embeddings of texts.", _json(_named("Embeddings")), "EmbeddingsRequest"),
        **dict.fromkeys(RERANK_PATHS, _operation("Documents, best first.", _json(_named("Ranking")), "RankingRequest")),
        **dict.fromkeys(SCORE_PATHS, _operation("Scores of pairs of texts.", _json(_named("Scores")), "ScoresRequest")),
        "/tokenize": _operation("The token ids of a prompt or a chat.", _json(_named("Tokens")), "TokenizeRequest"),
        "/detokenize": _operation("The text of token ids.", _json(_named("Text")), "DetokenizeRequest"),
        "/v1/load_lora_adapter": _operation("The adapter is served.", {"text/plain": {}}, "LoadAdapterRequest"),
        "/v1/unload_lora_adapter": _operation("It no longer is.", {"text/plain": {}}, "UnloadAdapterRequest"),
        "/profile": _operation("A Chrome trace of one rank.", {"application/gzip": {}}, parameters=trace),
    }
    gets = {
        "/v1/models": _operation("The served names.", _json(_named("Models"))),
        "/v1/models/{name}": _operation("One served name.", _json(_named("Model")), parameters=[name]),
        "/v1/responses/{id}": _operation("A stored response.", _json(_named("Response")), parameters=stored),
        "/health": _operation("The server is alive.", _json(_named("Probe")), security=[]),
        "/ready": _operation("The server has a gang that serves.", _json(_named("Probe")), security=[]),
        "/metrics": _operation("Prometheus metrics.", {"text/plain": {"schema": {"type": "string"}}}),
        "/status": _operation("The server's gangs and load.", _json({"type": "object"})),
        "/version": _operation("The server's version.", _json(_named("Version"))),
        "/openapi.json": _operation("This document.", _json({"type": "object"})),
    }
    paths = {path: {"post": each} for path, each in posts.items()} | {p: {"get": e} for p, e in gets.items()}
    paths["/v1/responses/{id}"]["delete"] = _operation("It is deleted.", _json(_named("Deleted")), parameters=stored)
    return {
        "openapi": "3.1.0",
        "info": {"title": "Shardline", "version": installed_version("shardline") or "unknown"},
        "paths": paths,
        "security": [{"key": []}, {"anthropicKey": []}, {}],  # A key is needed only if the server has any.
        "components": {
            "schemas": _schemas(tuple(model_names)),
            "securitySchemes": {
                "key": {"type": "http", "scheme": "bearer"},
                "anthropicKey": {"type": "apiKey", "in": "header", "name": "x-api-key"},
            },
        },
    }
