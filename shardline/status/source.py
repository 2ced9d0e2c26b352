"""Fetching a server's /status."""

import json
import ssl
from contextlib import closing, suppress
from http.client import HTTPConnection, HTTPException, HTTPSConnection
from typing import Any
from urllib.parse import urlsplit

from shardline.errors import AuthenticationError, ConfigError, UnavailableError
from shardline.system.keys import KEY_VARIABLE, client_key
from shardline.system.tls import read_certificates

Snapshot = dict[str, Any]

_TIMEOUT_SECONDS = 10


class StatusSource:
    """It uses no proxy and follows no redirect, so the key goes only where the user said."""

    def __init__(self, url: str, api_key: str | None, ca_file: str | None) -> None:
        self._url = url if "://" in url else f"{'https' if ca_file else 'http'}://{url}"
        try:
            parts = urlsplit(self._url)
            if parts.scheme not in ("http", "https") or not parts.hostname or "@" in url or "?" in url:
                raise ValueError
            self._host, self._port = parts.hostname, parts.port or (443 if parts.scheme == "https" else 80)
        except ValueError:
            # Not quoted back, since it may hold a password.
            raise ConfigError("--url must be an HTTP address, like http://127.0.0.1:8000, with no password.") from None
        self._path = parts.path.rstrip("/").removesuffix("/v1").removesuffix("/status") + "/status"
        key = client_key(api_key)
        self._headers = {"Authorization": f"Bearer {key}"} if key else {}
        self._tls = None
        if parts.scheme == "https":
            authorities = read_certificates(ca_file, "--ca-file").decode() if ca_file else None
            self._tls = ssl.create_default_context(cadata=authorities)
        elif ca_file:
            raise ConfigError("--ca-file is for TLS, so --url must start with https://.")

    def fetch(self) -> Snapshot:
        """Raises ShardlineError."""
        try:
            code, body = self._get()
        except ssl.SSLCertVerificationError as error:
            raise UnavailableError(
                f"The certificate of {self._url} is not trusted ({error.verify_message.rstrip('.')}). "
                "Pass its authority as --ca-file, and use a host name that it lists."
            ) from None
        except (OSError, HTTPException, UnicodeError) as error:
            raise UnavailableError(
                f"No answer from {self._url} ({getattr(error, 'strerror', None) or type(error).__name__}). "
                "Check that the server runs, and that --url is the http:// or https:// address that it printed."
            ) from None
        if code == 401:
            problem = "refused the API key" if self._headers else "needs an API key"
            raise AuthenticationError(f"{self._url} {problem}. Pass --api-key, or set {KEY_VARIABLE}.")
        with suppress(ValueError):
            if code == 200 and isinstance(snapshot := json.loads(body), dict) and "gangs" in snapshot:
                return snapshot
        raise UnavailableError(f"{self._url} gave no Shardline status (HTTP {code}). Check --url.")

    def _get(self) -> tuple[int, bytes]:
        if self._tls:
            connection: HTTPConnection = HTTPSConnection(
                self._host, self._port, timeout=_TIMEOUT_SECONDS, context=self._tls
            )
        else:
            connection = HTTPConnection(self._host, self._port, timeout=_TIMEOUT_SECONDS)
        with closing(connection):
            connection.request("GET", self._path, headers=self._headers)
            response = connection.getresponse()
            return response.status, response.read()
