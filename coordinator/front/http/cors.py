"""Which web pages may call the HTTP API: the server's own origin, and those of --allowed-origins."""

import re
from collections.abc import Collection

from aiohttp import hdrs, web
from aiohttp.typedefs import Handler

from shardline.config.settings import Settings
from shardline.contracts.rpc import REQUEST_ID_HEADER
from shardline.coordinator.front.fields import brief
from shardline.errors import InvalidRequestError

_PREFLIGHT_SECONDS = 600
_LOOPBACK_NAME = re.compile(r"([a-z0-9.-]+\.)?localhost\.?|127(\.[0-9]{1,3}){3}|0\.0\.0\.0|\[::1?\]|")


class ForeignPageError(InvalidRequestError):
    """A server with no key was called on behalf of another site."""


def check_page(request: web.Request, settings: Settings, on_loopback: bool) -> None:
    """For a server with no key, which any page that its user opens could otherwise call.

    A browser sends a text/plain POST with no preflight, so Origin is checked. A site can also point its own name at
    loopback (DNS rebinding), so Host is.
    """
    origins = settings.allowed_origins
    if "*" in origins:
        return
    host, origin = request.headers.get(hdrs.HOST, "").lower(), request.headers.get(hdrs.ORIGIN, "").lower()
    if origin and origin not in (*origins, f"http://{host}", f"https://{host}"):
        raise ForeignPageError(f"Pages from {brief(origin)} may not call this server. Add it to --allowed-origins.")
    name = _name_in(host)
    if on_loopback and not _LOOPBACK_NAME.fullmatch(name) and name not in map(_name_in, (settings.host, *origins)):
        raise ForeignPageError(
            f"The Host header is {brief(host)}, but this server is on loopback and has no key. Call it as localhost. "
            "Behind a proxy, set --api-key, or add the proxy's URL to --allowed-origins."
        )


def _name_in(address: str) -> str:
    return re.sub(r"^[a-z0-9+.-]+://|:[0-9]+$", "", address.lower())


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
        response.headers[hdrs.ACCESS_CONTROL_ALLOW_METHODS] = "GET, POST, DELETE"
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
