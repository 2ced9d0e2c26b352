"""Sending rows to the OpenAI routes, and telling a row's own failure from the server's."""

import asyncio
import json
import logging
import random
import reprlib
import socket
import time
from dataclasses import dataclass, field
from typing import Any, Self

import aiohttp

from shardline.batch.answers import is_answer
from shardline.batch.rows import COMPLETIONS, EMBEDDINGS, RERANK, SCORE, Outcome, Request
from shardline.errors import ConfigError, UnavailableError
from shardline.system import background
from shardline.system.http_client import parse_url

log = logging.getLogger(__name__)

_TRY_LATER = (408, 429, 502, 503, 504)
_ROWS_FAULT = (400, 413, 422)
_SERVER_ERROR_TRIES = 3
_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 5.0
_PING_SECONDS = 10.0
_ADDED_TOKENS = 4  # More than any tokenizer puts around a prompt.
_PROBES: dict[str, dict[str, Any]] = {
    COMPLETIONS: {"prompt": [0], "max_tokens": 1},
    EMBEDDINGS: {"input": [0]},
    RERANK: {"query": "a", "documents": ["a"]},
    SCORE: {"text_1": "a", "text_2": "a"},
}


@dataclass(frozen=True)
class Server:
    url: str
    model: str
    concurrency: int
    patience_seconds: float  # For a server that does not answer, or answers only that it is unavailable.
    api_key: str | None = field(default=None, repr=False)


@dataclass(frozen=True)
class Models:
    """What /v1/models says."""

    contexts: dict[str, int | None]  # By served name.
    # Likewise. An adapter has its own. Other servers, and earlier releases, give none.
    fingerprints: dict[str, str | None] = field(default_factory=dict)

    def joint_fingerprint(self, model: str, others: list[str]) -> str | None:
        """That of the job's model, then any others that its rows ask for."""
        own = self.fingerprints.get(model)
        return own and "+".join([own, *sorted({*filter(None, map(self.fingerprints.get, others))} - {own})])


def base_url(endpoint: str) -> str:
    url = parse_url(endpoint if "://" in endpoint else f"http://{endpoint}", "--endpoint")
    return str(url.with_path(url.path.rstrip("/").removesuffix("/v1"))).rstrip("/")


def _keepalive_socket(address: tuple[Any, ...]) -> socket.socket:
    """A socket with TCP keep-alive: `Sender.watch` cannot notice one lost host behind a load balancer."""
    made = socket.socket(*address[:3])
    made.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name in ("TCP_KEEPIDLE", "TCP_KEEPINTVL"):
        if hasattr(socket, name):  # macOS lacks the first.
            made.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), int(_PING_SECONDS))
    return made


class Sender:
    """Make and use it in one event loop. Any ShardlineError that it raises ends the job, and is no row's result."""

    def __init__(self, server: Server) -> None:
        self._server = server
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, socket_factory=_keepalive_socket),
            cookie_jar=aiohttp.DummyCookieJar(),  # A load balancer's cookie would send every row to one server.
            timeout=aiohttp.ClientTimeout(total=None, sock_connect=_PING_SECONDS),  # `watch` notices a silent server.
            headers={"Content-Type": "application/json"}
            | ({"Authorization": f"Bearer {server.api_key}"} if server.api_key else {}),
        )
        self._heard_at = self._answered_at = time.monotonic()
        self.trouble: str | None = None  # Why rows are being sent again.

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._session.close()

    async def models(self) -> Models:
        """Ask /v1/models. Waits for a server that is loading, but not for one that is gone."""
        deadline = time.monotonic() + self._server.patience_seconds
        while (answer := await self._ask("/v1/models"))[0] in _TRY_LATER and time.monotonic() < deadline:
            if self.trouble is None:
                self.trouble = _message(*answer)
                log.info("Waiting for %s: %s", self._server.url, self.trouble)
            await asyncio.sleep(0.5)
        status, body = answer
        if status is None:
            raise UnavailableError(f"Cannot reach {self._server.url}: {_message(*answer)} Check --endpoint.")
        if status != 200 or not isinstance(body.get("data"), list):
            raise self._refusal(status, body)
        cards = {card["id"]: card for card in body["data"]}
        contexts = {name: card.get("max_model_len") for name, card in cards.items()}
        return Models(contexts, {name: card.get("system_fingerprint") for name, card in cards.items()})

    async def send(self, request: Request, served: Models) -> Outcome:
        if request.model not in served.contexts:
            names = ", ".join(map(repr, served.contexts))
            message = f"The model {reprlib.repr(request.model)} is not served; use {names}."
            return Outcome(code="model_not_found", message=message)
        pause, server_errors, failing_since = _FIRST_PAUSE, 0, None
        while True:
            status, body = await self._generate(request, served.contexts[request.model])
            if status == 200 and is_answer(body):
                pinned = served.fingerprints.get(request.model)
                if pinned and body.get("system_fingerprint", pinned) != pinned:
                    raise ConfigError(
                        f"{self._server.url} now answers with another checkpoint or other settings than when the job "
                        "began. None of those answers is saved. Serve the model as it was, and run the job again."
                    )
                self._answered_at, self.trouble = time.monotonic(), None
                return Outcome(status, body)
            if status in _ROWS_FAULT and (status == 413 or "error" in body):
                return Outcome(status, body, "invalid_request", _message(status, body))
            if status == 500:
                if server_errors + 1 >= _SERVER_ERROR_TRIES:
                    return Outcome(status, body, "server_error", _message(status, body))
                # The last try comes after the probe, so a server that has only just recovered gets the row again.
                server_errors = server_errors + 1 if await self._serves_others(request.url) else 0
            elif status is not None and status not in _TRY_LATER:
                raise self._refusal(status, body)
            now = time.monotonic()
            if status == 429 or failing_since is None:  # A full queue is a server at work.
                failing_since = now
            if now - max(failing_since, self._answered_at) > self._server.patience_seconds:
                raise self._gave_up(_message(status, body))
            if status != 429:
                self.trouble = _message(status, body)
            await asyncio.sleep(pause * random.uniform(0.5, 1))
            pause = min(2 * pause, _LONGEST_PAUSE)

    async def watch(self) -> None:
        """A reply may take any time, so requests have no deadline. This raises once the server as a whole is silent."""
        patience = self._server.patience_seconds
        while True:
            await asyncio.sleep(min(_PING_SECONDS, patience / 2))
            if time.monotonic() - self._heard_at > min(_PING_SECONDS, patience / 2):
                status, body = await self._ask("/v1/models")
                if time.monotonic() - self._heard_at > patience:
                    raise self._gave_up(_message(status, body))

    async def _generate(self, request: Request, context: int | None) -> tuple[int | None, dict[str, Any]]:
        """An open-ended completion gets the rest of the context, as a chat does. The API can only be told a number."""
        if not request.open_ended or not context:
            return await self._ask(request.url, request.body)
        fields, longest = json.loads(request.body), 0
        for prompt in _prompts(fields.get("prompt")):
            length = len(prompt)
            if isinstance(prompt, str):
                asked = {name: fields[name] for name in ("model", "add_special_tokens") if name in fields}
                status, body = await self._ask("/tokenize", json.dumps(asked | {"prompt": prompt}).encode())
                if status is None or status in _TRY_LATER:
                    return status, body
                # A gateway may lack the route. No token is shorter than a byte.
                length = body.get("count") or len(prompt.encode(errors="replace")) + _ADDED_TOKENS
                context = body.get("max_model_len") or context
            longest = max(longest, length)
        if 0 < longest < context:  # Otherwise the server says what is wrong.
            fields["max_tokens"] = context - longest
        return await self._ask(request.url, json.dumps(fields, separators=(",", ":")).encode())

    async def _serves_others(self, url: str) -> bool:
        url = url if url in _PROBES else COMPLETIONS
        probe = json.dumps({"model": self._server.model, **_PROBES[url]}).encode()
        if serves := (await self._ask(url, probe))[0] == 200:
            self._answered_at = time.monotonic()
        return serves

    async def _ask(self, route: str, data: bytes | None = None) -> tuple[int | None, dict[str, Any]]:
        """The status is None if there was no reply. The body is always an object."""
        try:
            async with (
                asyncio.timeout(None if data else min(_PING_SECONDS, self._server.patience_seconds)),
                self._session.request(
                    "POST" if data else "GET", self._server.url + route, data=data, allow_redirects=False
                ) as reply,
            ):
                raw = await reply.read()
        except aiohttp.ClientResponseError:
            return None, {"message": "Its reply is not HTTP. Is that the gRPC port?"}
        except (aiohttp.ClientError, OSError) as error:
            return None, {"message": f"{str(error).rstrip('.') or 'It does not answer'}."}
        self._heard_at = time.monotonic()
        try:
            body = json.loads(raw)
        except ValueError:
            body = None
        return reply.status, body if isinstance(body, dict) else {}

    def _refusal(self, status: int, body: dict[str, Any]) -> ConfigError:
        if status in (401, 403):
            return ConfigError(f"{self._server.url} refused the API key. Give it in SHARDLINE_API_KEY or --api-key.")
        return ConfigError(f"{self._server.url} cannot serve this job: {_message(status, body)} Check --endpoint.")

    def _gave_up(self, reason: str) -> UnavailableError:
        seconds = self._server.patience_seconds
        return UnavailableError(f"{self._server.url} served nothing for {seconds:g} s (--recovery-timeout): {reason}")


def _prompts(prompt: object) -> list[str | list[Any]]:
    """`prompt` is a text, a list of token ids, or a list of either."""
    prompts = prompt if isinstance(prompt, list) and prompt and not isinstance(prompt[0], int) else [prompt]
    return [each for each in prompts if isinstance(each, str | list)]


def served_models(server: Server, max_tokens: int | None) -> Models:
    """Raises ShardlineError unless the server can do the job."""

    async def ask() -> Models:
        async with Sender(server) as sender:
            return await sender.models()

    served = background.start(lambda: asyncio.run(ask())).result()  # A notebook's own thread already has a loop.
    if server.model not in served.contexts:
        names = ", ".join(map(repr, served.contexts))
        raise ConfigError(f"{server.url} does not serve {server.model!r}. As the model, give one of {names}.")
    if max_tokens and (context := served.contexts[server.model]) and max_tokens >= context:
        raise ConfigError(f"--max-tokens is {max_tokens}; a prompt and its reply must fit {context} tokens together.")
    return served


def _message(status: int | None, body: dict[str, Any]) -> str:
    error = body.get("error", body)
    message = error.get("message") if isinstance(error, dict) else error
    return message if isinstance(message, str) else f"It answered HTTP {status}, and not as an OpenAI server does."
