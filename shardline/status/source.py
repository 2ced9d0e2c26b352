"""Fetching a server's /status."""

import asyncio
import json
from contextlib import suppress
from typing import Any

from shardline.errors import UnavailableError
from shardline.system.http_client import HttpClient, parse_url
from shardline.system.keys import client_key

Snapshot = dict[str, Any]


class StatusSource(HttpClient):
    def __init__(self, url: str, api_key: str | None, ca_file: str | None) -> None:
        base = parse_url(url if "://" in url else f"{'https' if ca_file else 'http'}://{url}", "--url")
        base = base.with_path(base.path.rstrip("/").removesuffix("/v1").removesuffix("/status"))
        super().__init__(str(base).rstrip("/"), client_key(api_key), ca_file)

    def fetch(self) -> Snapshot:
        """Raises ShardlineError."""
        return asyncio.run(self._fetch())

    async def _fetch(self) -> Snapshot:
        async with self:
            response, body = await self.get("/status")
        with suppress(ValueError):
            if response.status == 200 and isinstance(snapshot := json.loads(body), dict) and "gangs" in snapshot:
                return snapshot
        raise UnavailableError(f"{self.base_url} gave no Shardline status (HTTP {response.status}). Check --url.")
