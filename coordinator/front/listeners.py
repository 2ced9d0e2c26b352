"""One front's HTTP and gRPC servers, from before the model loads until after the engine stops."""

import asyncio
import os
import socket
import ssl

import grpc
from aiohttp import web

from shardline.coordinator.front.grpc.server import create_server
from shardline.coordinator.front.http.server import create_runner
from shardline.coordinator.front.launch import BACKLOG, Launch
from shardline.coordinator.front.service import Service
from shardline.errors import ConfigError
from shardline.system.grpc_tls import RenewableCredentials
from shardline.system.tls import KeyPair

_GRACE_SECONDS = 1.0
_IDLE_POLL_SECONDS = 0.02


class _Tls:
    """Each new connection, to either port, gets the latest certificate."""

    def __init__(self, pair: KeyPair) -> None:
        self.grpc = RenewableCredentials(pair)
        self.http = self._latest = pair.server_context()
        self.http.sni_callback = self._switch_context  # OpenSSL calls it even if the client names no server.

    def renew(self, pair: KeyPair) -> None:
        self.grpc.renew(pair)
        self._latest = pair.server_context()

    def _switch_context(self, connection: ssl.SSLSocket | ssl.SSLObject, name: str | None, first: object) -> None:
        connection.context = self._latest


class Front:
    """Until its `service` is started, every request is told to try later."""

    def __init__(self, launch: Launch, index: int) -> None:
        self.service = Service(launch, index)
        self.http_url, self.grpc_address = launch.http_url, launch.grpc_address
        self._http_fd = launch.http_fds[index]
        self._tls = _Tls(launch.key_pair) if launch.key_pair else None
        self._grpc: grpc.aio.Server = create_server(self.service)
        self._http = create_runner(self.service, _GRACE_SECONDS)

    async def listen(self) -> None:
        """Raises ConfigError."""
        try:
            if self._tls is None:
                self._grpc.add_insecure_port(self.grpc_address)
            else:
                self._grpc.add_secure_port(self.grpc_address, self._tls.grpc.credentials)
        except RuntimeError as error:
            raise ConfigError(f"Cannot listen on {self.grpc_address}. Choose another port with --grpc-port.") from error
        await self._grpc.start()
        await self._http.setup()
        listener, tls = socket.socket(fileno=os.dup(self._http_fd)), self._tls.http if self._tls else None
        await web.SockSite(self._http, listener, backlog=BACKLOG, ssl_context=tls).start()

    def use_certificate(self, pair: KeyPair) -> None:
        assert self._tls is not None
        self._tls.renew(pair)

    async def idle(self) -> None:
        """Return once no request is being prepared, generated or delivered."""
        while self.service.open_calls or self._has_unsent_bytes():
            await asyncio.sleep(_IDLE_POLL_SECONDS)

    async def stop(self) -> None:
        """Stop listening. Open streams get a moment to deliver their last tokens or their error."""
        self.service.stop()
        await asyncio.gather(self._grpc.stop(_GRACE_SECONDS), self._http.cleanup())
        if self.service.tracer:
            await self.service.tracer.close()

    def _has_unsent_bytes(self) -> bool:
        """A route returns once its reply is in the connection's buffer, where a slow client may leave it."""
        connections = self._http.server.connections if self._http.server else []
        return any(connection.transport and connection.transport.get_write_buffer_size() for connection in connections)
