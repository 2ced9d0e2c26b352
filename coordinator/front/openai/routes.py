"""OpenAI's routes, and vLLM's for tokenising."""

from contextlib import suppress
from functools import partial

from aiohttp import web

from shardline.coordinator.front.call import CURRENT_CALL
from shardline.coordinator.front.chat_prompt import read_chat_prompt
from shardline.coordinator.front.choice import Delta
from shardline.coordinator.front.http.adapter import answer_aside, begin_stream, generate
from shardline.coordinator.front.http.errors import describe
from shardline.coordinator.front.http.openapi import document
from shardline.coordinator.front.http.writer import send_json, write
from shardline.coordinator.front.json_text import to_json
from shardline.coordinator.front.openai.logprobs import Json, LogprobShapes
from shardline.coordinator.front.openai.request import (
    DetokenizeRequest,
    OpenAIRequest,
    ReplyFields,
    TokenizeChat,
    TokenizeFields,
    TokenizeText,
    UnknownFieldLog,
    check_model,
    read_openai_request,
)
from shardline.coordinator.front.openai.response import ChatWriter, CompletionWriter, ResponseWriter
from shardline.coordinator.front.reply import Reply
from shardline.coordinator.front.request import GenerationRequest, TextPrompt
from shardline.coordinator.front.service import BYTES_PER_LOGPROB, Backend, Service


class OpenAIRoutes:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._unknown_fields = UnknownFieldLog()

    async def chat_completions(self, http: web.Request) -> web.StreamResponse:
        return await self._generate(http, chat=True)

    async def completions(self, http: web.Request) -> web.StreamResponse:
        return await self._generate(http, chat=False)

    async def tokenize(self, http: web.Request) -> web.StreamResponse:
        return await answer_aside(http, self._service, _tokenize)

    async def detokenize(self, http: web.Request) -> web.StreamResponse:
        return await answer_aside(http, self._service, _detokenize)

    async def models(self, http: web.Request) -> web.Response:
        cards = [self._model_card(name) for name in self._service.model_names]
        return web.json_response({"object": "list", "data": cards})

    async def model(self, http: web.Request) -> web.Response:
        check_model(http.match_info["name"], self._service.model_names)
        return web.json_response(self._model_card(http.match_info["name"]))

    async def openapi(self, http: web.Request) -> web.Response:
        return web.json_response(document(self._service.model_names))

    def _model_card(self, name: str) -> Json:
        adapter = self._service.adapter_named(name)
        return {
            "id": name,
            "object": "model",
            "created": int(self._service.started_at),
            "owned_by": "shardline",
            "max_model_len": self._service.backend().context,
            "system_fingerprint": self._service.fingerprint(adapter),
            **({"parent": self._service.model_names[0]} if adapter else {}),
        }

    async def _generate(self, http: web.Request, chat: bool) -> web.StreamResponse:
        call, service = CURRENT_CALL.get(), self._service
        tokenizer = service.backend().model.tokenizer
        generation, (model, reply_fields, unknown_fields), reply = await generate(http, service, partial(_read, chat))
        self._unknown_fields.note(unknown_fields)
        del unknown_fields  # These may be large, and the reply long.
        request = OpenAIRequest(generation, model, reply_fields, [])
        with reply:
            format = (ChatWriter if chat else CompletionWriter)(request, reply, tokenizer, call.request_id)
            if request.reply.stream:
                return await self._stream(http, reply, format, request.reply.stream_options.include_usage)
            deltas = await reply.read_all()
        system = {"system_fingerprint": service.fingerprint(reply.adapter)}
        size_bytes = sum(map(format.weigh, deltas)) * BYTES_PER_LOGPROB
        return await send_json(http, service, size_bytes, lambda: format.whole(deltas) | system)

    async def _stream(
        self, http: web.Request, reply: Reply, format: ResponseWriter, include_usage: bool
    ) -> web.StreamResponse:
        call = CURRENT_CALL.get()
        response, delta = await begin_stream(http, reply)
        with suppress(ConnectionError):  # The client has gone, so there is nobody to tell.
            try:
                delta = delta or await reply.read()
                if opening := format.opening_chunks():
                    await write(http, response, _events(*map(to_json, opening)))
                while reply.unfinished:
                    if (payload := format.text_chunk(delta)) is None:
                        payload = await self._chunk(format, delta)
                    if payload:
                        await write(http, response, f"data: {payload}\n\n".encode())
                    delta = await reply.read()
                last = [await self._chunk(format, delta)]
                if include_usage:
                    last.append(to_json(format.usage_chunk()))
            except ConnectionError:
                raise
            except Exception as error:  # The status has been sent, so the error goes as an event.
                last = [to_json(describe(error, call.explain(error))[1])]
            await write(http, response, _events(*last, "[DONE]"), last=True)
        return response

    async def _chunk(self, format: ResponseWriter, delta: Delta) -> str:
        return await self._service.write_json(format.weigh(delta), partial(format.chunk, delta))


def _events(*payloads: str) -> bytes:
    return "".join(f"data: {payload}\n\n" for payload in payloads).encode()


def _read(chat: bool, body: bytes, names: list[str]) -> tuple[GenerationRequest, tuple[str, ReplyFields, list[str]]]:
    request = read_openai_request(body, chat, names)
    return request.generation, (request.model, request.reply, request.unknown_fields)


def _tokenize(values: Json, backend: Backend) -> Json:
    given: TokenizeFields = (TokenizeText if values.get("messages") is None else TokenizeChat).read(values)
    prompt = (
        TextPrompt(given.prompt, given.add_special_tokens)
        if isinstance(given, TokenizeText)
        else read_chat_prompt(values)
    )
    token_ids = backend.model.token_ids(prompt, backend.context)
    names = map(LogprobShapes(backend.model.tokenizer).name, token_ids) if given.return_token_strs else None
    return {"count": len(token_ids), "max_model_len": backend.context, "tokens": token_ids, "token_strs": names}


def _detokenize(values: Json, backend: Backend) -> Json:
    return {"prompt": backend.model.text_of(DetokenizeRequest.read(values).tokens, "tokens")}
