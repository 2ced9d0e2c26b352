"""An OpenAI-style server whose quirks and faults a test chooses."""

import contextlib
import json

from aiohttp import web

from shardline.bench.endpoint import Target


def target(url, **changes):
    defaults = {"model": None, "api_key": None, "ca_file": None, "input_len": 20, "output_len": 4, "timeout": 60}
    return Target(url, **defaults | changes)


def event(value):
    return f"data: {value if isinstance(value, str) else json.dumps(value)}\r\n\r\n".encode()


def refusal(status, message="no"):
    return web.json_response({"error": {"message": message}}, status=status)


async def stream(request, *pieces):
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
    await response.prepare(request)
    for piece in pieces:
        await response.write(piece)
    return response


class ScriptedServer:
    """`script(number, request)` sees each accepted request, the warm-up being 0, and may answer in its place."""

    def __init__(self, routes=("completions", "chat/completions"), rejects=(), key=None, models=("first", "second")):
        self.routes, self.rejects, self.key, self.models = routes, rejects, key, models
        self.script = None
        self.bodies = []

    @contextlib.asynccontextmanager
    async def running(self, tls=None):
        app = web.Application()
        app.router.add_route("*", "/v1/{route:.*}", self._handle)
        runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.1)
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", 0, ssl_context=tls, backlog=1024).start()
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{runner.addresses[0][1]}"
        try:
            yield self
        finally:
            await runner.cleanup()

    async def _handle(self, request):
        route = request.match_info["route"]
        if self.key and request.headers.get("Authorization") != f"Bearer {self.key}":
            return refusal(401)
        if route == "models" and self.models:
            return web.json_response({"data": [{"id": name} for name in self.models]})
        if route not in self.routes:
            return refusal(404)
        body = await request.json()
        if any(f'"{field}"' in json.dumps(body) for field in self.rejects):
            return refusal(422, "Extra inputs are not permitted")
        self.bodies.append(body)
        if self.script and (answer := await self.script(len(self.bodies) - 1, request)) is not None:
            return answer
        return await stream(request, *self._reply(body))

    def _reply(self, body):
        """Two tokens a chunk."""
        chat = "messages" in body
        tokens = body.get("max_tokens") or body["max_completion_tokens"]
        prompt = body["messages"][0]["content"] if chat else body["prompt"]
        options = body.get("stream_options", {})
        yield b": keep-alive\r\n\r\n"
        if chat:
            yield event({"choices": [{"delta": {"role": "assistant", "content": ""}}]})
        for count in range(2, tokens + 1, 2):
            usage = {"prompt_tokens": len(prompt.split()) + 1, "completion_tokens": count}
            choice = {"delta": {"content": "é b"}} if chat else {"text": "é b"}
            choice["finish_reason"] = "length" if count == tokens else None
            yield event({"choices": [choice], "usage": usage if options.get("continuous_usage_stats") else None})
        if options.get("include_usage"):
            yield event({"choices": [], "usage": usage})
        yield event("[DONE]")
