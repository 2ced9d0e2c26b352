"""Anthropic's routes."""

from aiohttp import web

from shardline.contracts.rpc import REQUEST_ID_HEADER
from shardline.coordinator.front.anthropic.errors import is_anthropic_route
from shardline.coordinator.front.anthropic.request import CountTokensRequest, read_messages_request, read_prompt
from shardline.coordinator.front.anthropic.response import MessageWriter
from shardline.coordinator.front.http.adapter import answer_aside, generate, send_events
from shardline.coordinator.front.http.writer import send_json
from shardline.coordinator.front.openai.logprobs import Json
from shardline.coordinator.front.openai.request import UnknownFieldLog
from shardline.coordinator.front.service import Backend, Service


class AnthropicRoutes:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._unknown_fields = UnknownFieldLog()
        self._hosted_tools = UnknownFieldLog("Leaving out tools of type %s, which only Anthropic's models know.")

    async def messages(self, http: web.Request) -> web.StreamResponse:
        context = self._service.backend().context
        _, options, reply = await generate(http, self._service, read_messages_request)
        with reply:
            self._unknown_fields.note(options.unknown_fields)
            self._hosted_tools.note(options.hosted_tools)
            del options.unknown_fields[:], options.hosted_tools[:]  # These may be large, and the reply long.
            writer = MessageWriter(options, reply, context)
            if options.stream:
                return await send_events(http, reply, writer)
            (delta,) = await reply.read_all()
        system = {"system_fingerprint": self._service.fingerprint(reply.adapter)}
        return await send_json(http, self._service, len(delta.token_ids), lambda: writer.whole(delta) | system)

    async def count_tokens(self, http: web.Request) -> web.StreamResponse:
        return await answer_aside(http, self._service, _count_tokens)


async def add_request_id(http: web.Request, response: web.StreamResponse) -> None:
    """Under the name that Anthropic's clients read."""
    if is_anthropic_route(http.path) and REQUEST_ID_HEADER in response.headers:
        response.headers["request-id"] = response.headers[REQUEST_ID_HEADER]


def _count_tokens(values: Json, backend: Backend) -> Json:
    prompt = read_prompt(CountTokensRequest.read(values))
    return {"input_tokens": len(backend.model.token_ids(prompt, backend.context))}
