"""Asking the coordinators of --peers for a response that one of them stored."""

import asyncio
import logging
import re
import socket
from collections.abc import Coroutine, Iterable
from functools import lru_cache
from typing import Any, Literal

import grpc

from shardline.config.settings import Settings
from shardline.config.tenants import Tenant
from shardline.contracts.worker import CHANNEL_OPTIONS, TOKEN_HEADER, MutualTls, read_mutual_tls
from shardline.coordinator.engine.response_store import Found, StoredResponse
from shardline.errors import ConfigError
from shardline.system import ports
from shardline.v1.worker_pb2 import ResponseQuery
from shardline.v1.worker_pb2_grpc import ResponsesStub

log = logging.getLogger(__name__)

Answer = Found | Literal["unanswered"]

_WAIT_SECONDS = 3.0  # For DNS, and again for the answers.
_RESPONSE_ID = re.compile(r"resp_[0-9a-f]{32}")


class Peers:
    """Nothing is copied, so a deletion holds everywhere. Nor is an address kept: replicas come and go."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._tls: MutualTls | None = None

    async def find(self, tenant: Tenant | None, response_id: str, delete: bool) -> Answer:
        if not _RESPONSE_ID.fullmatch(response_id):
            return "unknown"
        owner = tenant or Tenant("")
        query = ResponseQuery(id=response_id, tenant=owner.name, key_digests=owner.key_digests, delete=delete)
        return await _best(self._ask_all_at(peer, query) for peer in self._settings.peers)

    async def _ask_all_at(self, peer: str, query: ResponseQuery) -> Answer:
        host, port = ports.host_of(peer), int(peer.rpartition(":")[2])
        try:
            async with asyncio.timeout(_WAIT_SECONDS):
                await self._read_tls()
                found = await asyncio.get_running_loop().getaddrinfo(host, port, type=socket.SOCK_STREAM)
        except (OSError, ConfigError) as error:
            _warn_once(peer, str(error) or "Its name did not resolve in time.")
            return "unanswered"
        return await _best(self._ask(host, ports.address(str(entry[4][0]), port), query) for entry in found)

    async def _read_tls(self) -> None:
        files = self._settings.mtls_certfile, self._settings.mtls_keyfile, self._settings.mtls_ca_certs
        try:
            self._tls = await asyncio.to_thread(read_mutual_tls, *files)
        except ConfigError:
            if self._tls is None:  # Or the last good version stays in force.
                raise

    async def _ask(self, host: str, address: str, query: ResponseQuery) -> Answer:
        options = list(CHANNEL_OPTIONS)
        if tls := self._tls:
            options.append(("grpc.ssl_target_name_override", self._settings.mtls_server_name or host))
            credentials = grpc.ssl_channel_credentials(tls.authority, tls.key, tls.certificate)
            channel = grpc.aio.secure_channel(address, credentials, options)
        else:
            channel = grpc.aio.insecure_channel(address, options)
        metadata = [(TOKEN_HEADER, self._settings.join_token.encode(errors="surrogateescape"))]
        try:
            async with channel:
                stub = ResponsesStub(channel)  # type: ignore[no-untyped-call]
                found = await stub.Find(query, timeout=_WAIT_SECONDS, metadata=metadata)
        except grpc.aio.AioRpcError as error:
            _warn_once(address, error.details() or error.code().name)
            return "unanswered"
        if found.body:
            return StoredResponse(found.body, found.conversation)
        return "expired" if found.expired else "unknown"


async def _best(questions: Iterable[Coroutine[Any, Any, Answer]]) -> Answer:
    """Only one peer knows an id, so its answer does not wait for a silent other's."""
    tasks = [asyncio.create_task(question) for question in questions]
    best: Answer = "unknown"
    try:
        for task in asyncio.as_completed(tasks):
            if (answer := await task) == "unanswered":
                best = answer
            elif answer != "unknown":
                return answer
        return best
    finally:
        for task in tasks:
            task.cancel()


@lru_cache(maxsize=256)
def _warn_once(peer: str, cause: str) -> None:
    log.warning("Cannot ask the peer %s for stored responses. %s", peer, cause)
