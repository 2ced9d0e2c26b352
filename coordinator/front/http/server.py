"""The HTTP server: its routes, and what surrounds every one."""

import asyncio
import logging
from functools import partial

from aiohttp import web
from aiohttp.typedefs import Handler, Middleware

from shardline.contracts.rpc import REQUEST_ID_HEADER
from shardline.coordinator.front.anthropic.routes import AnthropicRoutes, add_request_id
from shardline.coordinator.front.call import CURRENT_CALL
from shardline.coordinator.front.http.cors import allow_origins, check_page
from shardline.coordinator.front.http.errors import ShortProtocolErrors, error_response
from shardline.coordinator.front.http.lora_routes import LoraRoutes
from shardline.coordinator.front.http.operator_routes import OperatorRoutes
from shardline.coordinator.front.metrics import CLIENT_CLOSED
from shardline.coordinator.front.openai.routes import OpenAIRoutes
from shardline.coordinator.front.pooling.routes import pooling_routes
from shardline.coordinator.front.responses.routes import ResponsesRoutes
from shardline.coordinator.front.service import Service

log = logging.getLogger(__name__)

_PROBES = ("/health", "/ready")  # The only routes that need no key.
_ROUTINE = ("/metrics", "/status")
_UNKNOWN = "unknown"  # In place of a path with no route, which is the client's text.


def create_runner(service: Service, grace_seconds: float) -> web.AppRunner:
    routes, operator = OpenAIRoutes(service), OperatorRoutes(service)
    responses = ResponsesRoutes(service)
    anthropic = AnthropicRoutes(service)
    lora = LoraRoutes(service)
    app = web.Application(middlewares=[_around_routes(service)])
    allow_origins(app, service.settings.allowed_origins)
    app.on_response_prepare.append(add_request_id)
    if service.settings.drain_delay:
        app.on_response_prepare.append(partial(_close_if_draining, service))
    app.add_routes(
        [
            web.post("/v1/chat/completions", routes.chat_completions),
            web.post("/v1/completions", routes.completions),
            web.post("/v1/responses", responses.create),
            web.get("/v1/responses/{id}", responses.retrieve),
            web.delete("/v1/responses/{id}", responses.delete),
            web.post("/v1/messages", anthropic.messages),
            web.post("/v1/messages/count_tokens", anthropic.count_tokens),
            *pooling_routes(service),
            web.post("/tokenize", routes.tokenize),
            web.post("/detokenize", routes.detokenize),
            web.get("/v1/models", routes.models),
            web.get("/v1/models/{name:.+}", routes.model),
            web.post("/v1/load_lora_adapter", lora.load),
            web.post("/v1/unload_lora_adapter", lora.unload),
            web.get("/openapi.json", routes.openapi),
            web.get("/health", operator.health),
            web.get("/ready", operator.ready),
            web.get("/metrics", operator.metrics),
            web.get("/status", operator.status),
            web.get("/version", operator.version),
            web.post("/profile", operator.profile),
        ]
    )
    service.metrics.name_routes([_UNKNOWN, *(resource.canonical for resource in app.router.resources())])
    log.filters = [ShortProtocolErrors()]
    return web.AppRunner(
        app,
        logger=log,
        access_log=None,
        auto_decompress=False,
        handler_cancellation=True,  # A client that disconnects aborts its request.
        shutdown_timeout=grace_seconds / 2,  # aiohttp waits this long twice.
    )


async def _close_if_draining(service: Service, request: web.Request, response: web.StreamResponse) -> None:
    """The client's next request then opens a connection, which a load balancer leads elsewhere."""
    if service.phase == "draining":
        response.force_close()
        response.headers["Connection"] = "close"


def _around_routes(service: Service) -> Middleware:
    """Every request passes through this, whether or not it has a route, before any of its body is read."""

    @web.middleware
    async def middleware(request: web.Request, handler: Handler) -> web.StreamResponse:
        resource = request.match_info.route.resource
        route = resource.canonical if resource else _UNKNOWN
        with service.open_call(route, request.headers) as call:
            CURRENT_CALL.set(call)
            try:
                if route not in _PROBES:
                    headers = request.headers
                    service.authenticate(call, headers.get("Authorization", ""), headers.get("X-Api-Key", ""))
                    if not service.keys.tenants:
                        check_page(request, service.settings, service.on_loopback)
                response = await handler(request)
            except asyncio.CancelledError:
                service.metrics.count_response(route, CLIENT_CLOSED)
                raise
            except Exception as error:
                response = error_response(request, error, call)
            if not response.prepared:
                response.headers[REQUEST_ID_HEADER] = call.request_id
            call.status = response.status
            service.metrics.count_response(route, response.status)
            call.is_routine = route in _PROBES or (route in _ROUTINE and response.status == 200)
            return response

    return middleware
