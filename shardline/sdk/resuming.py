"""Making a Generate call again when its server has gone, from the last token that arrived."""

import time
from collections.abc import Callable, Iterator
from threading import Event
from typing import Any

import grpc

from shardline.contracts.rpc import REQUEST_ID_HEADER
from shardline.errors import UnavailableError
from shardline.v1 import inference_pb2 as pb

_BRIEF_SECONDS = 3.0  # Enough for a load balancer to find another replica. A wrong address still fails soon.
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.05, 1.0
_CUT_BY_A_PROXY = (grpc.StatusCode.INTERNAL, grpc.StatusCode.UNKNOWN)
_WORTH_WAITING = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.RESOURCE_EXHAUSTED)

Send = Callable[[pb.GenerateRequest, float | None], Any]  # Starts a call, of either flavour, with a timeout.


def _is_from_server(failure: Any) -> bool:
    return REQUEST_ID_HEADER in dict(iter(failure.trailing_metadata() or ()))


class ResumableCall:
    """Give every response of `call` to `note`. When it fails, wait for `pause_after` and then `resend`."""

    def __init__(self, send: Send, request: pb.GenerateRequest, timeout: float | None, resume_seconds: float) -> None:
        self._send, self._request, self._resume_seconds = send, request, resume_seconds
        self._deadline = None if timeout is None else time.monotonic() + timeout
        self._replies: dict[int, pb.ResumedReply] = {}
        self._fingerprint = ""
        self._loss: Any = None  # The first failure since the last response.
        self._give_up_at = self._pause = 0.0
        self.cancelled = Event()
        self.call = send(request, timeout)

    def cancel(self) -> None:
        self.cancelled.set()
        self.call.cancel()

    def note(self, response: pb.GenerateResponse) -> None:
        if self._loss is not None and self._replies and response.system_fingerprint != self._fingerprint:
            self.call.cancel()  # An older server ignores `resume`, and starts the reply again.
            raise UnavailableError("The reply was cut off, and the server that took over is too old to resume it.")
        self._loss = None
        if (reply := self._replies.get(response.index)) is None:
            reply = self._replies[response.index] = pb.ResumedReply(index=response.index, seed=response.seed)
            self._fingerprint = response.system_fingerprint
        reply.token_ids.extend(response.token_ids)
        reply.finished = bool(response.finish_reason)

    @property
    def is_complete(self) -> bool:
        """Whether every reply has ended, so that only the call's status is still to come."""
        return sum(reply.finished for reply in self._replies.values()) == max(1, self._request.options.n)

    def pause_after(self, failure: Any) -> float:
        """Seconds to wait before `resend`. Raises the grpc.RpcError that best explains why there is none."""
        status, now = failure.code(), time.monotonic()
        is_cut = not _is_from_server(failure) and status in (grpc.StatusCode.UNAVAILABLE, *_CUT_BY_A_PROXY)
        if self._loss is None:
            has_begun = bool(self._replies)
            is_lost = is_cut or (has_begun and status == grpc.StatusCode.UNAVAILABLE)
            if not is_lost or (has_begun and not self._fingerprint):
                raise failure
            patience = self._resume_seconds if has_begun and is_cut else min(self._resume_seconds, _BRIEF_SECONDS)
            self._loss, self._give_up_at, self._pause = failure, now + patience, _FIRST_PAUSE_SECONDS
        elif is_cut or status in _WORTH_WAITING:
            self._pause = min(2 * self._pause, _LONGEST_PAUSE_SECONDS)
        else:
            raise failure
        if now + self._pause > min(self._give_up_at, self._deadline or self._give_up_at):
            raise next(filter(_is_from_server, (self._loss, failure)), self._loss)
        return self._pause

    def resend(self) -> None:
        if self._replies:
            resume = pb.Resumption(system_fingerprint=self._fingerprint, replies=self._replies.values())
            self._request.resume.CopyFrom(resume)
        self.call = self._send(self._request, self._deadline and self._deadline - time.monotonic())
        if self.cancelled.is_set():  # By another thread, which may have seen only the last call.
            self.call.cancel()

    def responses(self) -> Iterator[pb.GenerateResponse]:
        """Those of a blocking call, and of its successors."""
        while True:
            try:
                for response in self.call:
                    self.note(response)
                    yield response
                return
            except grpc.RpcError as failure:
                if self.is_complete or self.cancelled.wait(self.pause_after(failure)):
                    return
            self.resend()
