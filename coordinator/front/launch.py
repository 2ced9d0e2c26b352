"""What the coordinator sets up for its fronts and keeps across their restarts: the public ports and the counters."""

import logging
import os
import resource
import socket
import tempfile
import time
from contextlib import ExitStack, suppress
from dataclasses import dataclass

from shardline.config.settings import Settings
from shardline.config.tenants import read_tenants
from shardline.config.traces import check_traces_endpoint
from shardline.coordinator.front.access import ApiKeys
from shardline.errors import ConfigError
from shardline.system.ports import address, is_loopback, listen
from shardline.system.tls import KeyPair, read_key_pair

log = logging.getLogger(__name__)

BACKLOG = 4096
COUNTS_BYTES = 16384  # Each front's page of the file.
_SPARE_FILES = 256  # For our own files, health checks and the clients that are being refused.


@dataclass(frozen=True)
class Launch:
    settings: Settings
    keys: ApiKeys
    key_pair: KeyPair | None
    host: str  # Numeric.
    http_url: str
    grpc_address: str
    # A listening socket for each front. The kernel spreads connections over them, and holds those of a dead front.
    http_fds: list[int]
    counts_fd: int  # A file with each front's `Counts`.
    started_at: float  # On time.time().


def check_flags(settings: Settings) -> tuple[ApiKeys, KeyPair | None]:
    """Those that need no model. Returns what it has to read."""
    if settings.port == settings.grpc_port != 0:
        raise ConfigError(f"--port and --grpc-port are both {settings.port}; they must differ.")
    if settings.otlp_traces_endpoint:
        check_traces_endpoint(settings.otlp_traces_endpoint)
    return ApiKeys(read_tenants(settings.api_key, settings.api_key_file)), read_certificate(settings)


def read_certificate(settings: Settings) -> KeyPair | None:
    if settings.ssl_certfile is None:
        if settings.ssl_keyfile is not None:
            raise ConfigError("--ssl-keyfile needs --ssl-certfile.")
        return None
    return read_key_pair(settings.ssl_certfile, settings.ssl_keyfile, "--ssl-certfile", "--ssl-keyfile")


def prepare_launch(settings: Settings, cleanup: ExitStack) -> Launch:
    """Takes both ports until `cleanup` closes. Raises ConfigError."""
    keys, key_pair = check_flags(settings)
    _allow_connections(settings.max_num_seqs + settings.max_queued_requests)
    fronts = settings.api_server_count or min(settings.data_parallel_size, 4)
    listeners = _share(listen(settings.host, settings.port, "--port"), fronts)
    for listener in listeners:
        cleanup.enter_context(listener).listen(BACKLOG)
    host, port = listeners[0].getsockname()[:2]
    # gRPC cannot adopt a socket, so each front binds its own. This one only keeps other programs off the port.
    reserved = cleanup.enter_context(_share(listen(host, settings.grpc_port, "--grpc-port"), 1)[0])
    reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 0)
    counts = cleanup.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
    os.ftruncate(counts.fileno(), fronts * COUNTS_BYTES)
    if not keys.tenants and not is_loopback(host):
        log.warning("Anyone who can reach this machine may use the server. To require a key, pass --api-key.")
    http_url = f"{'https' if key_pair else 'http'}://{address(host, port)}"
    grpc_address, http_fds = address(host, reserved.getsockname()[1]), [each.fileno() for each in listeners]
    return Launch(settings, keys, key_pair, host, http_url, grpc_address, http_fds, counts.fileno(), time.time())


def _share(taken: socket.socket, count: int) -> list[socket.socket]:
    """Swap a socket from `listen` for several that are bound to its address with SO_REUSEPORT, and not yet listening.

    `listen` comes first because it fails on a port in use, which SO_REUSEPORT would silently share.
    """
    with taken:
        bound, sockets = taken.getsockname(), [socket.socket(taken.family) for _ in range(count)]
    for each in sockets:
        each.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        each.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        if bound[0] == "::":
            each.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
        each.bind(bound)
    return sockets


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
