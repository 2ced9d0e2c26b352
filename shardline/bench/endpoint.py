"""A client for any OpenAI-compatible server, which first finds out what that server accepts."""

import asyncio
import contextlib
import errno
import json
import random
from dataclasses import dataclass, replace
from pathlib import Path
from time import perf_counter
from typing import Any

import aiohttp

from shardline.bench.exchange import Exchange, error_message, plain_line
from shardline.bench.sse import EventParser
from shardline.errors import ConfigError, UnavailableError
from shardline.system.http_client import HttpClient, parse_url

_CHAT, _COMPLETIONS = "chat/completions", "completions"
_NO_SUCH_ROUTE = (404, 405, 501)
_REJECTED = (400, 422)
_OUT_OF_SOCKETS = (errno.EMFILE, errno.ENFILE, errno.EADDRNOTAVAIL)
# So common that a tokenizer has one token for each, with the space before it.
WORDS = (  # noqa: SIM905  # A list would take a line for each.
    "the of and to in is that for it as with on be at by this from or an are not but have all one they we you can will"
    " time year day way man world life hand part child eye place work week case point home water room book word side"
    " house night city name line end game car road tree food door light good new first last long great old big high"
    " small make know take see come think look want give use find tell ask feel try call keep run move live play turn"
).split()


@dataclass(frozen=True)
class Dialect:
    """The route and fields of a request. Servers differ in which they accept."""

    route: str
    token_ids: bool = False
    limit_field: str = "max_tokens"
    ignore_eos: bool = True
    stream_options: tuple[str, ...] = ("include_usage", "continuous_usage_stats")

    def simplifications(self) -> list["Dialect"]:
        """This dialect, then fallbacks that drop the optional fields which a server may reject."""
        return [
            replace(self, stream_options=self.stream_options[:kept], ignore_eos=ignore_eos)
            for kept in (2, 1, 0)
            for ignore_eos in (True, False)
        ]


_DIALECTS = (
    Dialect(_COMPLETIONS),
    Dialect(_CHAT),
    Dialect(_CHAT, limit_field="max_completion_tokens"),
    Dialect(_COMPLETIONS, token_ids=True),  # For a server that has no tokenizer.
)


@dataclass(frozen=True)
class Target:
    """The server, and what each request asks of it."""

    url: str
    model: str | None
    api_key: str | None
    ca_file: Path | None
    input_len: int
    output_len: int
    timeout: float


class Endpoint(HttpClient):
    """Use it in `async with`, and call `negotiate` before `send`."""

    def __init__(self, target: Target) -> None:
        base_url, self._only_route = split_url(target.url)
        super().__init__(base_url, target.api_key, target.ca_file)
        self.model = target.model or ""
        self.dialect = _DIALECTS[0]
        self._target = target
        self._sends_done = False
        self._random = random.Random()  # Unseeded, or a second run would find its prompts in the prefix cache.

    async def negotiate(self) -> None:
        """Settle the model and the dialect. The one request that succeeds is also the warm-up."""
        await self._choose_model()
        refusals: dict[Dialect, Exchange] = {}
        for preferred in _DIALECTS:
            if self._only_route not in (None, preferred.route):
                continue
            for self.dialect in preferred.simplifications():
                trial = Exchange(perf_counter(), perf_counter())
                await self.send(trial)
                if trial.failure is None:
                    self._sends_done = trial.done
                    return
                self.check_key(trial.status)
                refusals[preferred] = trial
                if trial.status in _NO_SUCH_ROUTE:
                    break
                if trial.status not in _REJECTED and trial.failure != "error_event":
                    raise UnavailableError(f"A first request to {self.base_url} failed: {trial.reason}")
        # The plainest request to a route that exists has the refusal that is most to the point.
        refusal = min(refusals.values(), key=lambda trial: trial.status in _NO_SUCH_ROUTE)
        suspects = "--url and MODEL" if refusal.status in _NO_SUCH_ROUTE else "--input-len and --output-len"
        raise ConfigError(f"{self.base_url} refused a first request ({refusal.reason}). Check {suspects}.")

    async def _choose_model(self) -> None:
        names = await self._list_models()
        if not self.model and not names:
            raise ConfigError(f"{self.base_url}/models lists no model. Check --url, or name the MODEL.")
        if self.model and names and self.model not in names:
            served = ", ".join(names[:10]) + (", ..." if len(names) > 10 else "")
            raise ConfigError(plain_line(f"{self.base_url} does not serve '{self.model}'; it has {served}."))
        self.model = self.model or names[0]

    async def _list_models(self) -> list[str]:
        url, (response, body) = f"{self.base_url}/models", await self.get("/models")
        if response.status >= 500 and response.status not in _NO_SUCH_ROUTE:
            cause = plain_line(error_message(body)[:400])
            raise UnavailableError(f"{url} answered HTTP {response.status} ({cause}). Wait until the server is ready.")
        if moved := response.headers.get("Location"):
            raise ConfigError(f"{url} redirects to {plain_line(moved)}; give --url the server's final address.")
        try:
            return [str(model["id"]) for model in json.loads(body)["data"]]
        except (ValueError, TypeError, LookupError):
            return []

    async def send(self, exchange: Exchange) -> None:
        """Make one request with a fresh prompt, and record in `exchange` what comes of it."""
        url = f"{self.base_url}/{self.dialect.route}"
        try:
            async with (
                asyncio.timeout(self._target.timeout),
                self.session.post(url, json=self._body(), allow_redirects=False) as response,
            ):
                exchange.status = response.status
                if response.status == 200:
                    await self._read_stream(response, exchange)
                else:
                    await _read_refusal(response, exchange)
        except TimeoutError:
            exchange.fail("timeout", f"no whole reply within the --timeout of {self._target.timeout:g} s")
        except (aiohttp.ClientError, OSError) as error:
            kind = "client_limit" if getattr(error, "errno", None) in _OUT_OF_SOCKETS else "connection"
            exchange.fail("cut_short" if exchange.status else kind, str(error) or type(error).__name__)
        exchange.ended = exchange.ended or perf_counter()

    async def _read_stream(self, response: aiohttp.ClientResponse, exchange: Exchange) -> None:
        parser = EventParser()
        while not (exchange.done or exchange.failure):
            piece = await response.content.readany()
            now = perf_counter()
            for event in parser.feed(piece) if piece else parser.finish():
                exchange.take(event, now)
            if not piece:
                break
        exchange.ended = perf_counter()
        if not exchange.arrivals and response.content_type != "text/event-stream":
            exchange.fail("bad_reply", f"the reply is {response.content_type}, not a stream of events")
        elif not exchange.finished or (self._sends_done and not exchange.done):
            exchange.fail("cut_short", f"the stream ended with no {'[DONE]' if exchange.finished else 'finish_reason'}")
        if not exchange.failure and not response.content.at_eof():
            with contextlib.suppress(aiohttp.ClientError, OSError):
                async with asyncio.timeout(1):  # A connection is reused only if its reply was read to the end.
                    await response.content.read()

    def _body(self) -> dict[str, Any]:
        dialect, length = self.dialect, self._target.input_len
        body: dict[str, Any] = {"model": self.model, "stream": True, dialect.limit_field: self._target.output_len}
        if dialect.token_ids:
            body["prompt"] = self._random.choices(range(10, 250), k=length)  # In any vocabulary.
        else:
            text = " " + " ".join(self._random.choices(WORDS, k=length))
            body |= {"messages": [{"role": "user", "content": text}]} if dialect.route == _CHAT else {"prompt": text}
        if dialect.ignore_eos:
            body["ignore_eos"] = True
        if dialect.stream_options:
            body["stream_options"] = dict.fromkeys(dialect.stream_options, True)
        return body


async def _read_refusal(response: aiohttp.ClientResponse, exchange: Exchange) -> None:
    message = response.reason or ""
    try:
        message = error_message((await response.read()).decode(errors="replace")) or message
    finally:  # The status stands even if its body is lost.
        exchange.fail(f"http_{response.status}", f"HTTP {response.status}: {message}")


def split_url(text: str) -> tuple[str, str | None]:
    """The API's base, and the route if the URL names one."""
    url = parse_url(text, "--url")
    base = str(url).rstrip("/")
    for route in (_CHAT, _COMPLETIONS):
        if url.path.rstrip("/").endswith(f"/{route}"):
            return base.removesuffix(f"/{route}"), route
    return base if url.path.rstrip("/").endswith("/v1") else f"{base}/v1", None
