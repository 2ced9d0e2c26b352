"""The port at which ranks join and peers ask, and the coordinator's end of each rank's stream."""

import asyncio
import hmac
import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, Protocol
from urllib.parse import unquote

import grpc

from shardline.config.settings import Settings
from shardline.contracts import worker as contract
from shardline.errors import ConfigError
from shardline.system import ports
from shardline.system.grpc_tls import RenewableCredentials
from shardline.system.reloading import watch
from shardline.system.tls import KeyPair
from shardline.v1 import worker_pb2_grpc
from shardline.v1.worker_pb2 import (
    CoordinatorMessage,
    Dismiss,
    FoundResponse,
    Hello,
    Prepared,
    ResponseQuery,
    Welcome,
    WorkerMessage,
)

_Stream = grpc.aio.ServicerContext[WorkerMessage, CoordinatorMessage]
_HELLO_SECONDS = 300  # A rank that is importing torch from a cold disk holds the GIL for minutes.
_LARGEST_MESSAGE_BYTES = 256 * 2**20  # A profiler's trace.
_MAX_DETAILS = 600  # Characters. Escaped, they must fit in gRPC's 8 KiB of trailers.


class Listener(Protocol):
    def hear(self, member: "Member", message: WorkerMessage) -> None: ...

    def part(self, member: "Member") -> None:
        """Its stream has ended."""


class Member:
    """A rank that has joined. Its `listener` is the lobby, and then its gang."""

    listener: Listener

    def __init__(self, hello: Hello) -> None:
        self.hello = hello
        self.prepared: Prepared | None = None
        self.heard_at = 0.0  # By the lobby.
        self.pong_at: float | None = -math.inf  # None while a Ping is unanswered.
        self.outbox: asyncio.Queue[CoordinatorMessage | str | None] = asyncio.Queue()  # A refusal or None ends it.

    def send(self, message: CoordinatorMessage) -> None:
        self.outbox.put_nowait(message)

    def dismiss(self) -> None:
        """It exits, and its supervisor starts another."""
        self.send(CoordinatorMessage(dismiss=Dismiss()))
        self.hang_up()

    def hang_up(self) -> None:
        """It keeps its weights, if it has any, and joins again."""
        self.outbox.put_nowait(None)

    def refuse(self, reason: str) -> None:
        """It exits for good."""
        self.outbox.put_nowait(reason)


class WorkerPort(worker_pb2_grpc.GangServicer, worker_pb2_grpc.ResponsesServicer):
    def __init__(
        self,
        settings: Settings,
        on_join: Callable[[Member], None],
        on_refusal: Callable[[str], None],
        on_bug: Callable[[Exception], None],
    ) -> None:
        self.answer_peer: Callable[[ResponseQuery], FoundResponse] = lambda query: FoundResponse()
        self._settings = settings
        self._on_join, self._on_refusal, self._on_bug = on_join, on_refusal, on_bug
        self._members: set[Member] = set()
        self._server: grpc.aio.Server | None = None
        self._watcher: asyncio.Task[None] | None = None

    async def open(self, own_workers: bool) -> str:
        """Returns the address. Raises ConfigError."""
        settings = self._settings
        files = settings.mtls_certfile, settings.mtls_keyfile, settings.mtls_ca_certs
        tls = contract.read_mutual_tls(*files)
        host_flag = "--worker-host" if settings.worker_host else "--host"
        # gRPC reports a busy port with a page of log and no cause, so try a plain socket first.
        with ports.listen(
            settings.worker_host or settings.host, settings.worker_port, "--worker-port", host_flag
        ) as trial:
            host = trial.getsockname()[0]
        if not settings.join_token and not ports.is_loopback(host):
            raise ConfigError(
                f"Workers would join at {host}, and they see every prompt, so they need a join token. Set "
                "SHARDLINE_JOIN_TOKEN to one secret here and for each worker, or pass --worker-host 127.0.0.1."
            )
        options = [
            ("grpc.max_receive_message_length", _LARGEST_MESSAGE_BYTES),
            ("grpc.so_reuseport", 0),
            ("grpc.http2.max_ping_strikes", 0),
            *(() if own_workers else contract.keepalive_options(settings.worker_timeout, settings.worker_timeout)),
        ]
        self._server = server = grpc.aio.server(options=options)
        worker_pb2_grpc.add_GangServicer_to_server(self, server)  # type: ignore[no-untyped-call]
        worker_pb2_grpc.add_ResponsesServicer_to_server(self, server)  # type: ignore[no-untyped-call]
        wanted = ports.address(host, settings.worker_port)
        try:
            if tls:
                port = server.add_secure_port(wanted, self._reloading_credentials(tls, files))
            else:
                port = server.add_insecure_port(wanted)
        except RuntimeError as error:
            raise ConfigError(f"Cannot listen on {wanted}. Choose another port with --worker-port.") from error
        await server.start()
        return ports.address(host, port)

    async def close(self) -> None:
        """Ranks that were neither dismissed nor refused keep their weights, and wait for the next coordinator."""
        if self._watcher:
            self._watcher.cancel()
        for member in self._members:
            member.hang_up()
        if self._server:
            await self._server.stop(grace=0.5)

    async def Join(self, request_iterator: object, context: _Stream) -> None:
        member = Member(await self._greet(context))
        member.send(CoordinatorMessage(welcome=Welcome(timeout_seconds=self._settings.worker_timeout)))
        self._members.add(member)
        self._on_join(member)
        reader = asyncio.create_task(self._read(member, context))
        try:
            while isinstance(message := await member.outbox.get(), CoordinatorMessage):
                await context.write(message)
        except (grpc.aio.BaseError, asyncio.InvalidStateError):
            await reader  # The rank is gone, but its last words may still be unread.
            return
        finally:
            reader.cancel()
            self._members.remove(member)
            member.listener.part(member)
        if message is not None:
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, message[:_MAX_DETAILS])

    async def Find(self, request: ResponseQuery, context: grpc.aio.ServicerContext[Any, Any]) -> FoundResponse:
        if not self._is_join_token(dict(context.invocation_metadata() or ()).get(contract.TOKEN_HEADER, b"")):
            await context.abort(grpc.StatusCode.UNAUTHENTICATED, "Give all coordinators the same SHARDLINE_JOIN_TOKEN.")
        return self.answer_peer(request)

    def _is_join_token(self, token: str | bytes) -> bool:
        expected = self._settings.join_token.encode(errors="surrogateescape")
        return isinstance(token, bytes) and hmac.compare_digest(token, expected)

    def _reloading_credentials(self, tls: contract.MutualTls, files: Sequence[str | None]) -> grpc.ServerCredentials:
        def read() -> contract.MutualTls:
            return contract.read_mutual_tls(*files) or tls

        def use(new: contract.MutualTls) -> None:
            renewable.renew(KeyPair(new.certificate, new.key), new.authority)

        renewable = RenewableCredentials(KeyPair(tls.certificate, tls.key), tls.authority)
        self._watcher = asyncio.create_task(watch("the worker port's certificates", files, tls, read, use))
        return renewable.credentials

    async def _greet(self, context: _Stream) -> Hello:
        headers = dict(context.invocation_metadata() or ())
        token = headers.get(contract.TOKEN_HEADER, b"")
        if not self._is_join_token(token):
            reason = (
                f"The join token is {'wrong' if token else 'missing'}. "
                "Give the coordinator and its workers the same SHARDLINE_JOIN_TOKEN."
            )
            await self._turn_away(context, grpc.StatusCode.UNAUTHENTICATED, reason)
        protocol = str(headers.get(contract.PROTOCOL_HEADER, "unknown"))
        if protocol != str(contract.PROTOCOL):
            reason = (
                f"The worker's protocol version is {protocol[:20]}, and the coordinator's is {contract.PROTOCOL}. "
                "Install the same release of Shardline on both."
            )
            await self._turn_away(context, grpc.StatusCode.FAILED_PRECONDITION, reason)
        first: object = None
        with suppress(TimeoutError):
            first = await asyncio.wait_for(context.read(), _HELLO_SECONDS)
        if not isinstance(first, WorkerMessage) or first.hello.slot >= first.hello.slots:
            await context.abort(grpc.StatusCode.ABORTED, "A stream must begin with a Hello.")
        return first.hello

    async def _turn_away(self, context: _Stream, status: grpc.StatusCode, reason: str) -> None:
        host = ports.host_of(unquote(context.peer()).partition(":")[2])
        self._on_refusal(f"Refused a worker at {host}: {reason}")
        await context.abort(status, reason)

    async def _read(self, member: Member, context: _Stream) -> None:
        try:
            while isinstance(message := await context.read(), WorkerMessage):
                member.listener.hear(member, message)
        except grpc.aio.BaseError:
            pass  # As good as the end of the stream.
        except Exception as error:
            self._on_bug(error)
        member.outbox.put_nowait(None)
