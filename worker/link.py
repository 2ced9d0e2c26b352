"""A worker's one stream to its coordinator. When the stream ends, so does the process."""

import os
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from queue import SimpleQueue
from typing import NoReturn

import grpc

from shardline.errors import ShardlineError
from shardline.v1.worker_pb2 import CoordinatorMessage, Failure, Heartbeat, WorkerMessage
from shardline.v1.worker_pb2_grpc import GangStub

_HEARTBEAT_SECONDS = 1.0
_LAST_WORDS_SECONDS = 5.0


class PeerError(Exception):
    """Another rank is gone or stuck, so this rank's failure is not the root cause."""


class Link:
    def __init__(self, coordinator: str, first: WorkerMessage) -> None:
        self.finished_step_id = 0
        self._outbox: SimpleQueue[WorkerMessage] = SimpleQueue()
        self._inbox: SimpleQueue[CoordinatorMessage] = SimpleQueue()
        os.environ["GRPC_ENABLE_FORK_SUPPORT"] = "0"  # Probes are forked but use no gRPC, whose handlers would log.
        options = [("grpc.max_receive_message_length", -1), ("grpc.enable_http_proxy", 0)]
        self._channel = grpc.insecure_channel(coordinator, options)
        self.send(first)
        self.spawn(self._listen)
        self.spawn(self._beat)

    def send(self, message: WorkerMessage) -> None:
        self._outbox.put(message)

    def receive(self) -> CoordinatorMessage:
        return self._inbox.get()

    def spawn(self, work: Callable[[], None]) -> None:
        threading.Thread(target=self.guard, args=(work,), daemon=True).start()

    def guard(self, work: Callable[[], None]) -> None:
        """Run `work`. A failure goes to the coordinator, which reports it once for all ranks."""
        try:
            work()
        except Exception as error:
            self._fail(error)

    def _fail(self, error: Exception) -> NoReturn:
        if isinstance(error, ShardlineError | PeerError):
            failure = Failure(message=str(error), secondary=isinstance(error, PeerError))
        else:
            headline = f"{type(error).__name__}: {error}".splitlines()[0]
            failure = Failure(message=headline, traceback=traceback.format_exc())
        self.send(WorkerMessage(failure=failure))
        time.sleep(_LAST_WORDS_SECONDS)  # The coordinator closes the stream sooner.
        os._exit(1)

    def _listen(self) -> None:
        with suppress(grpc.RpcError):
            for message in GangStub(self._channel).Join(iter(self._outbox.get, None)):  # type: ignore[no-untyped-call]
                self._inbox.put(message)
        # No clean-up: the main thread may be stuck in a collective, and the kernel frees all that we hold.
        os._exit(0)

    def _beat(self) -> None:
        while True:
            time.sleep(_HEARTBEAT_SECONDS)
            self.send(WorkerMessage(heartbeat=Heartbeat(finished_step_id=self.finished_step_id)))
