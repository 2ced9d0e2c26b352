"""A rank's stream to its coordinator. When the stream ends so does the process, unless it has weights to keep."""

import faulthandler
import json
import os
import re
import signal
import threading
import time
from collections import deque
from collections.abc import Callable
from queue import SimpleQueue
from typing import NoReturn

import grpc

from shardline.contracts import worker as contract
from shardline.system import ports
from shardline.v1.worker_pb2 import (
    CoordinatorMessage,
    Heartbeat,
    Hello,
    Holding,
    Leave,
    Peer,
    Pong,
    Step,
    WorkerMessage,
)
from shardline.v1.worker_pb2_grpc import GangStub
from shardline.worker.failures import PeerError, describe_failure
from shardline.worker.process.catch_up import Exchange, missed_steps
from shardline.worker.process.peer_watch import watch_peer

_LAST_WORDS_SECONDS = 5.0
_RETRY_SECONDS = 0.5
_KEEPALIVE_SECONDS = 2.0
# Longer than the ranks can differ in noticing that the coordinator has gone; shorter than an all-reduce waits.
_CATCH_UP_SECONDS = 20.0
_PEER_SHARE = 0.6  # Of --worker-timeout, so that a cut link is named before the step is taken for stuck.
_KEPT_STEPS = 8  # More than a coordinator has in flight.
_NOTE_CHARACTERS = 600  # Escaped, it must fit in the 4 KiB that a pipe writes whole.
_REFUSALS = (grpc.StatusCode.UNAUTHENTICATED, grpc.StatusCode.FAILED_PRECONDITION)


class CoordinatorLink:
    def __init__(self, options: contract.RankOptions, slot: int) -> None:
        self.options, self.slot = options, slot
        self.progress: Callable[[], int] = lambda: 0
        self.profiling = False
        self._finished_step_id, self._busy_seconds = 0, 0.0
        self._recent_steps: deque[Step] = deque(maxlen=_KEPT_STEPS)
        self._holding: Holding | None = None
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
        """Dropped while there is no stream."""
        if self._joined.is_set():
            self._outbox.put(message)

    def receive(self, timeout: float | None = None) -> CoordinatorMessage:
        """Raises queue.Empty after the timeout."""
        return self._inbox.get(timeout=timeout)

    def finish_step(self, step_id: int, busy_seconds: float) -> None:
        self._busy_seconds += busy_seconds
        self._finished_step_id = step_id

    def hold(self, holding: Holding, exchange: Exchange) -> None:
        """From now on, the rank is worth keeping while its coordinator is away."""
        self._holding, self._exchange = holding, exchange
        self.tell("holding")
        self.note("The model is loaded.")

    def leave_on_sigterm(self) -> None:
        """From a thread of its own: a handler needs the main thread, which sleeps on if another takes the signal."""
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
        self.send(WorkerMessage(leave=Leave()))
        if is_loading:  # There is nothing to drain. The coordinator ends the stream sooner.
            time.sleep(_LAST_WORDS_SECONDS)
            os._exit(0)

    def note(self, text: str) -> None:
        """For the supervisor's log."""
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
            self._fail(error)

    def _fail(self, error: Exception) -> NoReturn:
        failure = describe_failure(error)
        if self._holding is None and not self._joined.wait(_LAST_WORDS_SECONDS):
            self._refuse(failure.message)  # The machine is at fault, and no coordinator is there to say so.
        self._failure = self._failure or failure.message
        if self._joined.is_set():
            self.send(WorkerMessage(failure=failure))
            time.sleep(_LAST_WORDS_SECONDS)  # The coordinator ends the stream sooner.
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
        """Returns why it ended."""
        options = self.options
        hello = Hello(name=options.name, supervisor=options.supervisor, label=options.label, holding=self._holding)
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
                self._timeout = message.welcome.timeout_seconds
                self._joined.set()
                if self._holding is None:
                    self.note(f"Joined the coordinator at {self.options.coordinator}.")
            case "ping":
                self.send(WorkerMessage(pong=Pong()))
            case "peer":
                self.spawn(lambda: self._watch(message.peer))
            case "resume":
                self._exit_after(None)
                self.note("Rejoined the coordinator, with the weights still loaded.")
            case "dismiss":
                self._exit()
            case _:
                self._inbox.put(message)

    def _watch(self, peer: Peer) -> None:
        try:
            watch_peer(peer.address, _PEER_SHARE * min(self._timeout, 86400))
        except OSError as error:
            # Without the port, which differs at each attempt: the same cause is logged once.
            raise PeerError(
                f"It cannot reach the worker {peer.name} at {ports.host_of(peer.address)} "
                f"({error.strerror or 'no answer'}). A gang's hosts must reach each other on every TCP port. "
                "To choose another network, pass --advertise-address."
            ) from error

    def _catch_up(self) -> None:
        for step in missed_steps(self._recent_steps, self._exchange):
            self._handle(CoordinatorMessage(step=step))
        while self._recent_steps and self._finished_step_id < self._recent_steps[-1].id:
            time.sleep(0.01)
        self._recent_steps.clear()
        self._finished_step_id, self._busy_seconds = 0, 0.0

    def _exit_after(self, seconds: float | None, reason: str = "") -> None:
        """Replaces the last such order."""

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
            beat = Heartbeat(
                finished_step_id=self._finished_step_id, busy_seconds=self._busy_seconds, progress=self.progress()
            )
            self.send(WorkerMessage(heartbeat=beat))
            if self._holding and not self.options.belongs_to_serve:
                # Far from its coordinator, a rank that is stuck holding the GIL can only be ended from C.
                patience = 3 * min(self._timeout, 86400) + self.profiling * contract.PROFILING_SECONDS
                faulthandler.dump_traceback_later(patience, exit=True)


def _restore_sigterm() -> None:
    """A forked child's signal must not be taken for its parent's."""
    signal.set_wakeup_fd(-1)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)


def _open_channel(options: contract.RankOptions) -> grpc.Channel:
    settings = [
        ("grpc.max_receive_message_length", -1),
        ("grpc.enable_http_proxy", 0),
        ("grpc.use_local_subchannel_pool", 1),
    ]
    if not options.belongs_to_serve:  # Those die with it, and must sit out its Ctrl-Z.
        settings += contract.keepalive_options(_KEEPALIVE_SECONDS, contract.HANG_UP_SECONDS)
    if tls := contract.read_mutual_tls(*options.mtls_files):
        credentials = grpc.ssl_channel_credentials(tls.authority, tls.key, tls.certificate)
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
