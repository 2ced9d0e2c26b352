"""A server of OpenAI's routes that answers each prompt with its own text, and fails as it is told to."""

import asyncio
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from aiohttp import web

MODEL = "echo"


def refusal(status: int, message: str = "No.") -> web.Response:
    return web.json_response({"error": {"message": message, "code": None}}, status=status)


class FakeServer:
    """`before(text)` may wait, or return a response to give in place of the answer."""

    def __init__(self, api_key=None):
        self.api_key = api_key
        self.url = ""
        self.fingerprint = "fp_1"
        self.tokenizes = True
        self.asked = []  # Each body, as it arrives.
        self.answered = []  # Each text, as it is answered.
        self.in_flight = self.most_in_flight = 0

    async def before(self, text):
        return None

    async def models(self, request):
        card = {"id": MODEL, "max_model_len": 100, "system_fingerprint": self.fingerprint}
        return self._check_key(request) or web.json_response({"data": [card]})

    async def tokenize(self, request):
        count = len((await request.json())["prompt"].split())
        return web.json_response({"count": count, "max_model_len": 100}) if self.tokenizes else refusal(404)

    async def generate(self, request):
        body = await request.json()
        self.asked.append(body)
        chat = request.path.endswith("/chat/completions")
        text = body["messages"][-1]["content"] if chat else body["prompt"]
        self.in_flight += 1
        self.most_in_flight = max(self.most_in_flight, self.in_flight)
        try:
            if (response := self._check_key(request) or await self.before(text)) is not None:
                return response
        finally:
            self.in_flight -= 1
        self.answered.append(text)
        choice = {"message": {"role": "assistant", "content": text}} if chat else {"text": text}
        usage = {"prompt_tokens": 2, "completion_tokens": 3, "total_tokens": 5}
        choice["finish_reason"] = "length" if text == "long" else "stop"
        reply = {"id": "cmpl-1", "choices": [choice], "usage": usage, "system_fingerprint": self.fingerprint}
        return web.json_response(reply)

    def _check_key(self, request):
        if self.api_key and request.headers.get("Authorization") != f"Bearer {self.api_key}":
            return refusal(401)
        return None


@contextmanager
def fake_server(**options) -> Iterator[FakeServer]:
    server = FakeServer(**options)
    app = web.Application()
    app.router.add_get("/v1/models", server.models)
    app.router.add_post("/tokenize", server.tokenize)
    app.router.add_post("/v1/completions", server.generate)
    app.router.add_post("/v1/chat/completions", server.generate)
    runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=0.1)
    loop = asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()

    async def start():
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", 0, backlog=2048).start()

    asyncio.run_coroutine_threadsafe(start(), loop).result()
    server.url = f"http://127.0.0.1:{runner.addresses[0][1]}"
    try:
        yield server
    finally:
        asyncio.run_coroutine_threadsafe(runner.cleanup(), loop).result()
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()
