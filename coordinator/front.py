"""The server's two public ports, from before the model loads until after the engine stops."""

import asyncio
import logging
import resource
from contextlib import suppress
from pathlib import Path
from typing import Self

import grpc
from aiohttp import web

from shardline.coordinator.api.grpc_server import create_server
from shardline.coordinator.api.http_server import create_runner
from shardline.coordinator.api.served_model import ServedModel
from shardline.coordinator.api.service import Service
from shardline.coordinator.interface import TokenEngine
from shardline.coordinator.ports import address, listen
from shardline.errors import ConfigError
from shardline.model_spec import ModelSpec
from shardline.settings import Settings

log = logging.getLogger(__name__)

_GRACE_SECONDS = 1.0
_BACKLOG = 4096
_SPARE_FILES = 256  # For our own files, health checks and the clients that are being refused.


class Front:
    """Call bind, load, start and stop in that order. Until start, every request is told to try later."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._service = Service(settings.served_model_name or [settings.model])
        self._model: ServedModel | None = None
        self._grpc: grpc.aio.Server = create_server(self._service)
        self._http = create_runner(self._service, _GRACE_SECONDS)
        self.model_name = self._service.model_names[0]
        self.http_url = ""
        self.grpc_address = ""

    @classmethod
    async def bind(cls, settings: Settings) -> Self:
        """Take both ports and keep them. Raises ConfigError."""
        if settings.port == settings.grpc_port != 0:
            raise ConfigError(f"--port and --grpc-port are both {settings.port}; they must differ.")
        _allow_connections(settings.max_num_seqs + settings.max_queued_requests)
        front = cls(settings)
        listener = listen(settings.host, settings.port, "--port")
        host, port = listener.getsockname()[:2]
        try:
            grpc_port = front._bind_grpc(host, settings.grpc_port)
        except ConfigError:
            listener.close()
            raise
        front.http_url, front.grpc_address = f"http://{address(host, port)}", address(host, grpc_port)
        await front._grpc.start()
        await front._http.setup()
        await web.SockSite(front._http, listener, backlog=_BACKLOG).start()
        return front

    def load(self, folder: Path, spec: ModelSpec) -> None:
        """Read the tokenizer, chat template and generation config. Blocks; raises ConfigError."""
        self._model = ServedModel.load(folder, spec, self._settings)

    async def start(self, engine: TokenEngine) -> None:
        assert self._model is not None, "load() comes first"
        self._service.start(self._model, engine)

    async def stop(self) -> None:
        """Close the ports. Open streams get a moment to deliver their last tokens or their error."""
        self._service.stop()
        await asyncio.gather(self._grpc.stop(_GRACE_SECONDS), self._http.cleanup())

    def _bind_grpc(self, host: str, port: int) -> int:
        # gRPC reports a busy port with a page of log and no cause, so try a plain socket first.
        listen(host, port, "--grpc-port").close()
        try:
            return self._grpc.add_insecure_port(address(host, port))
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
