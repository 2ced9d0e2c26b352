"""A rank's stream to its coordinator. When the stream ends so does the process, unless it has weights to keep."""

import faulthandler
import json
import os
import re
import signal
import socket
import sys
import threading
import time
from base64 import b64decode, b64encode
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from queue import SimpleQueue
from typing import Any, NoReturn

import grpc

from shardline.config.values import MAX_STAGES
from shardline.contracts import worker as contract
from shardline.system import ports
from shardline.v1 import worker_pb2 as pb
from shardline.v1.worker_pb2 import CoordinatorMessage, WorkerMessage
from shardline.v1.worker_pb2_grpc import GangStub
from shardline.worker.failures import PeerError, describe_failure

_LINGER_SECONDS = 5.0  # For a last message to reach the coordinator.
_RETRY_SECONDS = 0.5
_KEEPALIVE_SECONDS = 2.0
# Longer than the ranks can differ in noticing that the coordinator has gone; shorter than an all-reduce waits.
_CATCH_UP_SECONDS = 20.0
_PEER_SHARE = 0.6  # Of --worker-timeout, so that a cut link is named before the step is taken for stuck.
_KEPT_STEPS = 8 + MAX_STAGES  # More than a coordinator has in flight.
_NOTE_CHARACTERS = 600  # Escaped, it must fit in the 4 KiB that a pipe writes whole.
_REFUSALS = (grpc.StatusCode.UNAUTHENTICATED, grpc.StatusCode.FAILED_PRECONDITION)

Exchange = Callable[[object], list[Any]]  # Gives every rank's value, once all have called it.


class CoordinatorLink:
    def __init__(self, options: contract.RankOptions, slot: int) -> None:
        self.options, self.slot = options, slot
        self.progress: Callable[[], int] = lambda: 0
        self.host_blocks: Callable[[], int] = lambda: 0
        self.profiling = False
        self._finished_step_id, self._busy_seconds = 0, 0.0
        self._recent_steps: deque[pb.Step] = deque(maxlen=_KEPT_STEPS)
        self._holding: pb.Holding | None = None
        self._exchange: Exchange = lambda value: [value]
        self._outbox: SimpleQueue[WorkerMessage | None] = SimpleQueue()
        self._inbox: SimpleQueue[CoordinatorMessage] = SimpleQueue()
        self._joined = threading.Event()
        self._leaving = False
        self._timeout = 0.0
        self._exit_timer: threading.Timer | None = None
        self._last_note = self._failure = ""
        self.spawn(self._stay_connected)
        self.spawn(self._beat)

    def send(self, message: WorkerMessage) -> None:
        """Queue a message for the coordinator. It is dropped while there is no stream."""
        if self._joined.is_set():
            self._outbox.put(message)

    def receive(self, timeout: float | None = None) -> CoordinatorMessage:
        """Raises queue.Empty after the timeout."""
        return self._inbox.get(timeout=timeout)

    def finish_step(self, step_id: int, busy_seconds: float) -> None:
        self._busy_seconds += busy_seconds
        self._finished_step_id = step_id

    def hold(self, holding: pb.Holding, exchange: Exchange) -> None:
        """Note that the model is loaded: from now on, the rank outlives its stream for the grace period."""
        self._holding, self._exchange = holding, exchange
        self.tell("holding")
        self.note("The model is loaded.")

    def leave_on_sigterm(self) -> None:
        """Drain on SIGTERM. In a thread: a handler needs the main one, which sleeps on if another takes the signal."""
        signals, writer = os.pipe()
        os.set_blocking(writer, False)
        signal.set_wakeup_fd(writer)
        signal.signal(signal.SIGTERM, lambda *_: None)
        os.register_at_fork(after_in_child=_restore_sigterm)

        def listen() -> None:
            while True:
                if signal.SIGTERM in os.read(signals, 64):
                    self._leave()

        self.spawn(listen)

    def _leave(self) -> None:
        self._leaving = True
        if not self._joined.is_set():
            os._exit(0)
        is_loading = self._holding is None
        self.send(WorkerMessage(leave=pb.Leave()))
        if is_loading:  # There is nothing to drain. The coordinator ends the stream sooner.
            time.sleep(_LINGER_SECONDS)
            os._exit(0)

    def note(self, text: str) -> None:
        """Write a line to the supervisor's log, unless it repeats the last."""
        if text != self._last_note:
            self._last_note = text
            self.tell("note", text)

    def spawn(self, work: Callable[[], None]) -> None:
        threading.Thread(target=self.guard, args=(work,), daemon=True).start()

    def guard(self, work: Callable[[], None]) -> None:
        """Run `work`. A failure goes to the coordinator, which reports it once for all ranks."""
        try:
            work()
        except Exception as error:
            self._fail(describe_failure(error))

    def _fail(self, failure: pb.Failure) -> NoReturn:
        if self._holding is None and not self._joined.wait(_LINGER_SECONDS):
            self._refuse(failure.message)  # The machine is at fault, and no coordinator is there to say so.
        self._failure = self._failure or failure.message
        if self._joined.is_set():
            self.send(WorkerMessage(failure=failure))
            time.sleep(_LINGER_SECONDS)  # The coordinator ends the stream sooner.
        self._exit(1)

    def _exit(self, status: int = 0) -> NoReturn:
        """No clean-up: the main thread may be stuck, and the kernel frees all that we hold."""
        if self._failure:  # Not before now, since a refusal would have repeated it.
            self.note(self._failure)
        os._exit(status)

    def _refuse(self, reason: str) -> NoReturn:
        self.tell("refused", reason)
        os._exit(0)

    def tell(self, event: contract.Event, text: str = "") -> None:
        line = json.dumps([self.slot, event, text[:_NOTE_CHARACTERS]], ensure_ascii=False)
        try:
            os.write(self.options.events_fd, f"{line}\n".encode(errors="replace"))
        except BrokenPipeError:  # The supervisor died before this process could ask to die with it.
            os._exit(0)
        except OSError:
            pass  # A simulated rank has none.

    def _stay_connected(self) -> None:
        address, grace = self.options.coordinator, self.options.grace_seconds
        while True:
            problem = self._run_stream()
            if not self._joined.is_set():
                self.note(f"Waiting for the coordinator at {address} ({problem}).")
                time.sleep(_RETRY_SECONDS)
                continue
            self._joined.clear()
            if self._holding is None or self._leaving or self._failure or not grace:
                self._exit()
            if self._exit_timer is None:  # Otherwise it has not run a step since the last time.
                self.note(f"The coordinator has gone. The weights are kept for {grace:g} s.")
                self._exit_after(_CATCH_UP_SECONDS, "The gang's other ranks are out of reach. Starting again.")
                self._catch_up()
                self._exit_after(grace, "The coordinator has not come back in time. The weights are freed.")

    def _run_stream(self) -> str:
        """Connect, and handle messages until the stream ends. Returns why it did."""
        options = self.options
        hello = pb.Hello(name=options.name, supervisor=options.supervisor, label=options.label, holding=self._holding)
        hello.slot, hello.slots, hello.pid = self.slot, options.slots, os.getpid()
        outbox: SimpleQueue[WorkerMessage | None] = SimpleQueue()
        self._outbox = outbox
        outbox.put(WorkerMessage(hello=hello))
        metadata = (
            (contract.PROTOCOL_HEADER, str(contract.PROTOCOL)),
            (contract.TOKEN_HEADER, options.join_token.encode(errors="surrogateescape")),
        )
        try:
            # A new channel looks the name up again, and has no back-off to sit out.
            with _open_channel(options) as channel:
                stub = GangStub(channel)  # type: ignore[no-untyped-call]
                for message in stub.Join(iter(outbox.get, None), metadata=metadata):
                    self._handle(message)
        except grpc.RpcError as error:
            details = error.details() or ""
            wants_api_key = error.code() == grpc.StatusCode.UNAUTHENTICATED and "join token" not in details
            if error.code() == grpc.StatusCode.UNIMPLEMENTED or wants_api_key:
                self._refuse(f"No workers join at {options.coordinator}. Give the coordinator's --worker-port.")
            if error.code() in _REFUSALS:
                self._refuse(details)
            if re.search("CERTIFICATE_VERIFY_FAILED|Hostname Verification|not in peer certificate", details):
                self._refuse(
                    f"The certificate of {options.coordinator} is not signed by --mtls-ca-certs, has expired, "
                    "or is for another name."
                )
            return _short_reason(details)
        finally:
            outbox.put(None)
        return "it is stopping"

    def _handle(self, message: CoordinatorMessage) -> None:
        match message.WhichOneof("kind"):
            case "step":
                self._recent_steps.append(message.step)
                self._inbox.put(message)
            case "welcome":
                self._timeout = min(message.welcome.timeout_seconds, 86400)
                self._joined.set()
                if self._holding is None:
                    self.note(f"Joined the coordinator at {self.options.coordinator}.")
            case "ping":
                self.send(WorkerMessage(pong=pb.Pong()))
            case "peer":
                self.spawn(lambda: self._watch_peer(message.peer))
            case "resume":
                self._exit_after(None)
                self.note("Rejoined the coordinator, with the weights still loaded.")
                self._inbox.put(message)
            case "dismiss":
                self._exit()
            case _:
                self._inbox.put(message)

    def _watch_peer(self, peer: pb.Peer) -> None:
        """Fail if the network to another worker of the gang is cut. Its exit is the coordinator's business.

        The collectives cannot tell: they wait half an hour for a rank that is slow to load. So each rank keeps an idle
        connection to each other worker, which TCP keep-alive tests however busy the processes are.
        """
        host, seconds = ports.host_of(peer.address), _PEER_SHARE * self._timeout
        try:
            with socket.create_connection((host, int(peer.address.rsplit(":", 1)[1])), seconds) as connection:
                connection.settimeout(None)
                connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
                if sys.platform == "linux":
                    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 1)
                    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 1)
                    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, int(seconds * 1000))
                with suppress(ConnectionResetError):
                    connection.recv(1)
        except OSError as error:
            # Without the port, which differs at each attempt: the same cause is logged once.
            raise PeerError(
                f"It cannot reach the worker {peer.name} at {host} "
                f"({error.strerror or 'no answer'}). A gang's hosts must reach each other on every TCP port. "
                "To choose another network, pass --advertise-address."
            ) from error

    def _catch_up(self) -> None:
        """Run the steps that only other ranks got before the coordinator died: they wait in them for this one."""
        latest = self._recent_steps[-1].id if self._recent_steps else 0
        slowest = min(self._exchange(latest))
        offer = [b64encode(step.SerializeToString()).decode() for step in self._recent_steps if step.id > slowest]
        for text in max(self._exchange(offer), key=len):
            if (step := pb.Step.FromString(b64decode(text))).id > latest:
                self._handle(CoordinatorMessage(step=step))
        while self._recent_steps and self._finished_step_id < self._recent_steps[-1].id:
            time.sleep(0.01)
        self._recent_steps.clear()
        self._finished_step_id, self._busy_seconds = 0, 0.0

    def _exit_after(self, seconds: float | None, reason: str = "") -> None:
        """Set the exit timer, in place of any earlier one. None only cancels it."""

        def give_up() -> None:
            self.note(reason)
            self._exit()

        if self._exit_timer:
            self._exit_timer.cancel()
        self._exit_timer = None if seconds is None else threading.Timer(min(seconds, threading.TIMEOUT_MAX), give_up)
        if self._exit_timer:
            self._exit_timer.start()

    def _beat(self) -> None:
        while True:
            time.sleep(contract.HEARTBEAT_SECONDS)
            beat = pb.Heartbeat(
                finished_step_id=self._finished_step_id, busy_seconds=self._busy_seconds, progress=self.progress()
            )
            beat.host_blocks = self.host_blocks()
            self.send(WorkerMessage(heartbeat=beat))
            if self._holding and not self.options.belongs_to_serve:
                # Far from its coordinator, a rank that is stuck holding the GIL can only be ended from C.
                patience = 3 * self._timeout + self.profiling * contract.PROFILING_SECONDS
                faulthandler.dump_traceback_later(patience, exit=True)


def _restore_sigterm() -> None:
    """A forked child's signal must not be taken for its parent's."""
    signal.set_wakeup_fd(-1)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)


def _open_channel(options: contract.RankOptions) -> grpc.Channel:
    settings = list(contract.CHANNEL_OPTIONS)
    if not options.belongs_to_serve:  # Those die with it, and must sit out its Ctrl-Z.
        settings += contract.keepalive_options(_KEEPALIVE_SECONDS, contract.HANG_UP_SECONDS)
    if tls := contract.read_mutual_tls(*options.mtls_files):
        credentials = grpc.ssl_channel_credentials(tls.authority, tls.key, tls.certificate)
        if options.mtls_server_name:
            settings.append(("grpc.ssl_target_name_override", options.mtls_server_name))
        return grpc.secure_channel(options.coordinator, credentials, settings)
    return grpc.insecure_channel(options.coordinator, settings)


def _short_reason(details: str) -> str:
    """gRPC's own text is long, and differs from one attempt to the next."""
    for pattern, reason in (
        ("refused", "connection refused"),
        ("DNS|resolv", "its name does not resolve"),
        ("unreachable|No route|[Tt]ime", "it is out of reach"),
        ("HTTP/?1|http1", "that is an HTTP port, not its --worker-port"),
    ):
        if re.search(pattern, details):
            return reason
    return "it hangs up; if that goes on, check the --mtls flags on both sides"
