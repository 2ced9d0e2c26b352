"""The server's two public ports, from before the model loads until after the engine stops."""

import asyncio
import logging
import resource
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Self

import grpc
from aiohttp import web

from shardline.config.settings import Settings
from shardline.coordinator.engine.interface import TokenEngine
from shardline.coordinator.front.grpc.server import create_server
from shardline.coordinator.front.http.server import create_runner
from shardline.coordinator.front.served_model import ServedModel
from shardline.coordinator.front.service import Service
from shardline.coordinator.preflight import check_flags
from shardline.errors import ConfigError
from shardline.models.spec import ModelSpec
from shardline.system.ports import address, is_loopback, listen
from shardline.system.tls import KeyPair
from shardline.v1.worker_pb2 import Vocabulary

log = logging.getLogger(__name__)

_GRACE_SECONDS = 1.0
_IDLE_POLL_SECONDS = 0.02
_BACKLOG = 4096
_SPARE_FILES = 256  # For our own files, health checks and the clients that are being refused.


class Front:
    """Call bind, load, start and stop in that order. Until start, every request is told to try later."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._service = Service(settings)
        self._model: ServedModel | None = None
        self._grpc: grpc.aio.Server = create_server(self._service)
        self._http = create_runner(self._service, _GRACE_SECONDS)
        self.model_name = self._service.model_names[0]
        self.http_url = ""
        self.grpc_address = ""

    @classmethod
    async def bind(cls, settings: Settings) -> Self:
        """Take both ports and keep them. Raises ConfigError."""
        key_pair = check_flags(settings)
        _allow_connections(settings.max_num_seqs + settings.max_queued_requests)
        front = cls(settings)
        listener = listen(settings.host, settings.port, "--port")
        host, port = listener.getsockname()[:2]
        try:
            grpc_port = front._bind_grpc(host, settings.grpc_port, key_pair)
        except ConfigError:
            listener.close()
            raise
        scheme, tls = ("https", key_pair.server_context()) if key_pair else ("http", None)
        front.http_url, front.grpc_address = f"{scheme}://{address(host, port)}", address(host, grpc_port)
        front._service.on_loopback = is_loopback(host)
        await front._grpc.start()
        await front._http.setup()
        await web.SockSite(front._http, listener, backlog=_BACKLOG, ssl_context=tls).start()
        if not settings.api_key and not is_loopback(host):
            log.warning("Anyone who can reach this machine may use the server. To require a key, pass --api-key.")
        return front

    def load(self, folder: Path, spec: ModelSpec) -> None:
        """Read the tokenizer, chat template and generation config. Blocks; raises ConfigError."""
        self._model = ServedModel.load(folder, spec, self._settings)

    def vocabulary(self) -> Vocabulary:
        """What workers need of the tokenizer to follow a grammar."""
        model = self._model
        assert model is not None and model.tokenizer is not None, "no request has a grammar without one"
        definition = model.tokenizer.definition()
        return Vocabulary(tokenizer_json=definition, size=model.spec.vocab, eos_token_ids=model.eos_token_ids)

    async def start(self, engine: TokenEngine, fingerprint: Callable[[], str | None] = lambda: None) -> None:
        assert self._model is not None, "load() comes first"
        self._service.fingerprint = fingerprint
        self._service.start(self._model, engine)

    async def idle(self) -> None:
        """Return once no request is being prepared, generated or delivered."""
        while self._service.open_calls or self._has_unsent_bytes():
            await asyncio.sleep(_IDLE_POLL_SECONDS)

    async def stop(self) -> None:
        """Close the ports. Open streams get a moment to deliver their last tokens or their error."""
        self._service.stop()
        await asyncio.gather(self._grpc.stop(_GRACE_SECONDS), self._http.cleanup())

    def _has_unsent_bytes(self) -> bool:
        """A route returns once its reply is in the connection's buffer, where a slow client may leave it."""
        connections = self._http.server.connections if self._http.server else []
        return any(connection.transport and connection.transport.get_write_buffer_size() for connection in connections)

    def _bind_grpc(self, host: str, port: int, key_pair: KeyPair | None) -> int:
        # gRPC reports a busy port with a page of log and no cause, so try a plain socket first.
        listen(host, port, "--grpc-port").close()
        try:
            if key_pair is None:
                return self._grpc.add_insecure_port(address(host, port))
            credentials = grpc.ssl_server_credentials([(key_pair.key, key_pair.certificate)])
            return self._grpc.add_secure_port(address(host, port), credentials)
        except RuntimeError as error:
            raise ConfigError(f"Cannot listen on port {port}. Choose another with --grpc-port.") from error


def _allow_connections(requests: int) -> None:
    """Each HTTP request holds a socket. At the usual limit of 1,024, clients are cut off before the queue fills."""
    needed = requests + _SPARE_FILES
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft == resource.RLIM_INFINITY:
        return
    for wanted in (needed, hard):  # Some systems refuse their own hard limit.
        if wanted > soft:
            with suppress(ValueError, OSError):
                resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
                soft = wanted
    if soft < needed:
        log.warning(
            "This process may open only %d files, so HTTP clients will be cut off before the queue is full. "
            "Raise `ulimit -n` to %d, or lower --max-queued-requests.",
            soft,
            needed,
        )
