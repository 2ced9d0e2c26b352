"""`shardline chat` over HTTP, with the standard library alone, since the client's package has no aiohttp."""

import json
import ssl
from collections.abc import Iterator
from contextlib import closing, contextmanager
from http.client import HTTPConnection, HTTPException, HTTPResponse, HTTPSConnection
from typing import Any, NamedTuple
from urllib.parse import quote, urlsplit

from shardline.errors import ConfigError, GenerationError, InvalidRequestError, UnavailableError
from shardline.system.keys import client_key
from shardline.system.tls import read_certificates


class Chunk(NamedTuple):
    text: str
    reasoning: str
    finish_reason: str | None


class HttpChat:
    def __init__(self, url: str, api_key: str | None, tls: bool, ca_file: str | None) -> None:
        """Raises ValueError or ConfigError."""
        parts = urlsplit(url)
        if not parts.hostname or parts.username or parts.password or parts.query:
            raise ConfigError("The URL must be like http://127.0.0.1:8000, with no password or query.")
        if (tls or ca_file) and parts.scheme != "https":
            raise ConfigError("--tls and --ca-file are for TLS, but the URL starts with http://; use https://.")
        authorities = read_certificates(ca_file, "--ca-file").decode() if ca_file else None
        self._tls = ssl.create_default_context(cadata=authorities) if parts.scheme == "https" else None
        self._url, self._host, self._port = url, parts.hostname, parts.port or (443 if self._tls else 80)
        self._base = quote(parts.path.rstrip("/").removesuffix("/v1"), safe="/%")
        key = client_key(api_key)
        self._headers = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {key}"} if key else {})
        self._model = ""

    def model_name(self, timeout: float) -> str:
        with self._request("/v1/models", None, timeout) as response:
            self._model = str(json.load(response)["data"][0]["id"])
        return self._model

    def stream_chat(self, messages: list[dict[str, str]], **options: Any) -> "closing[Any]":
        return closing(self._chunks({"model": self._model, "messages": messages, "stream": True, **options}))

    def _chunks(self, body: dict[str, Any]) -> Any:
        with self._request("/v1/chat/completions", json.dumps(body).encode(), None) as response:
            for data in (line[5:].strip() for line in response if line.startswith(b"data:")):
                if data == b"[DONE]":
                    return
                if "error" in (event := json.loads(data)):
                    raise GenerationError(event["error"]["message"])
                for choice in event["choices"]:
                    delta = choice["delta"]
                    yield Chunk(delta.get("content") or "", delta.get("reasoning") or "", choice["finish_reason"])
        raise UnavailableError(f"{self._url} broke off its reply.")

    @contextmanager
    def _request(self, route: str, body: bytes | None, timeout: float | None) -> Iterator[HTTPResponse]:
        """Leaving it disconnects, which aborts the request."""
        try:
            with closing(self._connect(timeout)) as connection:
                connection.request("POST" if body else "GET", self._base + route, body, self._headers)
                with connection.getresponse() as response:
                    if response.status != 200:
                        error = json.load(response)["error"]
                        if response.status == 400:
                            raise InvalidRequestError(error["message"], error.get("param"))
                        raise (UnavailableError if response.status == 503 else GenerationError)(error["message"])
                    yield response
        except OSError as error:
            raise UnavailableError(f"Cannot reach {self._url} ({error}).") from None
        except (HTTPException, json.JSONDecodeError, UnicodeError, LookupError, TypeError):
            raise UnavailableError(f"{self._url} does not answer as an OpenAI server does.") from None

    def _connect(self, timeout: float | None) -> HTTPConnection:
        if self._tls:
            return HTTPSConnection(self._host, self._port, timeout=timeout, context=self._tls)
        return HTTPConnection(self._host, self._port, timeout=timeout)
