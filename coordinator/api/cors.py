"""--allowed-origins: which other sites' pages a browser lets call the HTTP API."""

from collections.abc import Collection

from aiohttp import hdrs, web
from aiohttp.typedefs import Handler

from shardline.rpc_contract import REQUEST_ID_HEADER

_PREFLIGHT_SECONDS = 600


def allow_origins(app: web.Application, origins: Collection[str]) -> None:
    if not origins:
        return

    def is_allowed(request: web.Request) -> bool:
        origin = request.headers.get(hdrs.ORIGIN, "")
        return _is_plain(origin) and ("*" in origins or origin.lower() in origins)

    @web.middleware
    async def answer_preflight(request: web.Request, handler: Handler) -> web.StreamResponse:
        """A browser sends no key with its question, so this comes before the check of keys."""
        is_preflight = request.method == hdrs.METH_OPTIONS and hdrs.ACCESS_CONTROL_REQUEST_METHOD in request.headers
        if not (is_preflight and is_allowed(request)):
            return await handler(request)
        response = web.Response(status=204)
        response.headers[hdrs.ACCESS_CONTROL_ALLOW_METHODS] = "GET, POST"
        response.headers[hdrs.ACCESS_CONTROL_MAX_AGE] = str(_PREFLIGHT_SECONDS)
        # A * would not cover Authorization.
        if _is_plain(wanted := request.headers.get(hdrs.ACCESS_CONTROL_REQUEST_HEADERS, "")):
            response.headers[hdrs.ACCESS_CONTROL_ALLOW_HEADERS] = wanted
        return response

    async def mark(request: web.Request, response: web.StreamResponse) -> None:
        response.headers.add(hdrs.VARY, hdrs.ORIGIN)
        if is_allowed(request):
            response.headers[hdrs.ACCESS_CONTROL_ALLOW_ORIGIN] = "*" if "*" in origins else request.headers[hdrs.ORIGIN]
            response.headers[hdrs.ACCESS_CONTROL_EXPOSE_HEADERS] = f"{REQUEST_ID_HEADER}, {hdrs.RETRY_AFTER}"

    app.middlewares.insert(0, answer_preflight)
    app.on_response_prepare.append(mark)


def _is_plain(header: str) -> bool:
    return bool(header) and header.isascii() and header.isprintable()
