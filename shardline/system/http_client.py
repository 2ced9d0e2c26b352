"""The HTTP client of `status` and `bench`. It uses no proxy and follows no redirect, so a key goes only to its URL."""

import asyncio
import ssl
from contextlib import suppress
from pathlib import Path
from typing import Self

import aiohttp
from yarl import URL

from shardline.errors import ConfigError, UnavailableError
from shardline.system.keys import KEY_VARIABLE
from shardline.system.tls import read_certificates

_GET_SECONDS = 10


def parse_url(text: str, flag: str) -> URL:
    """The error does not quote `text`, which may hold a password."""
    with suppress(ValueError):
        url = URL(text.strip())
        has_host = url.raw_host and url.raw_host.encode("idna") and url.port  # The resolver raises where `encode` does.
        has_extras = url.user or url.password or url.query_string or url.fragment
        if url.scheme in ("http", "https") and has_host and not has_extras:
            return url
    raise ConfigError(f"{flag} must be an HTTP address, such as http://127.0.0.1:8000, with no password or query.")


class HttpClient:
    """Use it in `async with`."""

    def __init__(self, base_url: str, api_key: str | None, ca_file: Path | str | None = None) -> None:
        if ca_file and not base_url.startswith("https:"):
            raise ConfigError("--ca-file is for TLS, but --url starts with http://; use https://.")
        self.base_url, self._api_key = base_url, api_key
        authorities = read_certificates(ca_file, "--ca-file").decode() if ca_file else None
        self._tls = ssl.create_default_context(cadata=authorities) if authorities else True

    async def __aenter__(self) -> Self:
        key = self._api_key
        self.session = aiohttp.ClientSession(
            # A limit would make requests queue. Idle connections close before uvicorn's 5 s, so none is reused dying.
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=2, ssl=self._tls),
            headers={"Accept-Encoding": "identity"} | ({"Authorization": f"Bearer {key}"} if key else {}),
            cookie_jar=aiohttp.DummyCookieJar(),  # A balancer's cookie would pin every request to one replica.
            timeout=aiohttp.ClientTimeout(),
        )
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.session.close()

    async def get(self, route: str) -> tuple[aiohttp.ClientResponse, str]:
        """The response and its body. Raises ShardlineError if there is none, or if the key is refused."""
        url = self.base_url + route
        try:
            async with asyncio.timeout(_GET_SECONDS), self.session.get(url, allow_redirects=False) as response:
                self.check_key(response.status)
                return response, (await response.read()).decode(errors="replace")
        except aiohttp.ClientConnectorCertificateError as error:
            raise ConfigError(
                f"The certificate of {url} is not trusted ({error.certificate_error}). "
                "Pass its authority as --ca-file, and use a host name that it lists."
            ) from error
        except (aiohttp.ClientError, OSError) as error:
            garbled = isinstance(error, aiohttp.ClientResponseError)  # As by a gRPC port.
            cause = "the answer is not HTTP/1" if garbled else str(error) or f"no answer in {_GET_SECONDS} s"
            raise UnavailableError(
                f"Cannot reach {url} ({cause}). "
                "Check that the server is up, that this is its HTTP port, and whether it takes http:// or https://."
            ) from error

    def check_key(self, status: int | None) -> None:
        if status in (401, 403):
            problem = "refused the API key" if self._api_key else "needs an API key"
            if status == 403 and self._api_key:
                problem += ", whose role may not allow this"
            raise ConfigError(f"{self.base_url} {problem} (HTTP {status}). Pass --api-key, or set {KEY_VARIABLE}.")
