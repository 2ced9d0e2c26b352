"""All that the blocking and the asyncio client have in common."""

import os
import re
import threading
from collections.abc import Sequence
from typing import Any, Generic, TypeVar, Unpack

import grpc

from shardline.contracts.rpc import FIELD_TRAILER, REQUEST_ID, REQUEST_ID_HEADER, RETRY_AFTER_TRAILER, STATUS_OF_ERROR
from shardline.errors import AuthenticationError, InvalidRequestError, QueueFullError, RateLimitError, ShardlineError
from shardline.sdk.requests import ChatOptions, Messages, Options, chat_prompt, generate_request, plain_prompt
from shardline.sdk.resuming import ResumableCall
from shardline.system.keys import KEY_VARIABLE, client_key
from shardline.system.tls import read_certificates
from shardline.v1 import inference_pb2 as pb
from shardline.v1.inference_pb2_grpc import InferenceStub

DEFAULT_ADDRESS = "127.0.0.1:50051"

CHANNEL_OPTIONS = (
    ("grpc.max_receive_message_length", -1),
    ("grpc.enable_http_proxy", 0),  # http_proxy is meant for the internet, not for one's own cluster.
    ("grpc.initial_reconnect_backoff_ms", 100),  # A load balancer's next choice may be alive.
    ("grpc.max_reconnect_backoff_ms", 1000),  # Notice a restarted server soon; the default is two minutes.
    # A frozen server or a lost machine closes no connection, so calls would wait for ever without pings.
    ("grpc.keepalive_time_ms", 30_000),
    ("grpc.keepalive_timeout_ms", 30_000),
    ("grpc.http2.ping_timeout_ms", 30_000),
    ("grpc.http2.max_pings_without_data", 0),
)
_LONGEST_TIMEOUT = 10**8  # Three years. gRPC takes a deadline that overflows for one that has passed.

_ERROR_OF_STATUS = {status: kind for kind, status in STATUS_OF_ERROR.items()}

_Stream = TypeVar("_Stream", bound="BaseStream")


def as_error(failure: Any, address: str) -> ShardlineError:
    """Translate a grpc.RpcError, of either flavour."""
    status, details = failure.code(), failure.details() or ""
    kind = _ERROR_OF_STATUS.get(status)
    trailers = dict(iter(failure.trailing_metadata() or ()))
    if kind is QueueFullError and (seconds := trailers.get(RETRY_AFTER_TRAILER, "")).isdecimal():
        return RateLimitError(details, int(seconds))
    if kind is InvalidRequestError:
        return InvalidRequestError(details, trailers.get(FIELD_TRAILER))
    if kind is AuthenticationError:
        return AuthenticationError(f"{address}: the API key is missing or wrong. Pass one, or set {KEY_VARIABLE}.")
    if status in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.DEADLINE_EXCEEDED):
        details = f"{address}: {details}"
    return kind(details) if kind else ShardlineError(f"{address}: {status.name}: {details}")


class BaseStream:
    def __init__(self, call: ResumableCall, address: str) -> None:
        self._call = call
        self._address = address
        self._cancelled = False

    def cancel(self) -> None:
        """Abort the request; iteration then ends without an error. Harmless once the reply has ended."""
        self._cancelled = True
        self._call.cancel()


class BaseClient(Generic[_Stream]):
    _stream_type: type[_Stream]

    def __init__(
        self,
        address: str = DEFAULT_ADDRESS,
        *,
        timeout: float | None = None,
        api_key: str | None = None,
        tls: bool = False,
        ca_file: str | os.PathLike[str] | None = None,
        resume_timeout: float = 30,
    ) -> None:
        """Connects on first use. `timeout` is the deadline, in seconds, of calls that give none.

        `api_key` defaults to SHARDLINE_API_KEY. `tls` trusts the public authorities; `ca_file` means TLS, and
        trusts only those in that PEM file. A reply that loses its server waits up to `resume_timeout` seconds for
        another, and goes on there; 0 turns that off.
        """
        if address.startswith(("http://", "https://")):
            raise ValueError(f"{address!r} is a URL; give the server's gRPC address, such as {DEFAULT_ADDRESS}.")
        self.address = address.removeprefix("grpc://")  # As the server prints it.
        self._default_timeout, self._resume_timeout = timeout, resume_timeout
        key = client_key(api_key)
        self._metadata: tuple[tuple[str, str], ...] = (("authorization", f"Bearer {key}"),) if key else ()
        authorities = None if ca_file is None else read_certificates(ca_file, "The CA file")
        self._credentials = grpc.ssl_channel_credentials(authorities) if tls or authorities else None
        self._lock = threading.Lock()
        self._channel: Any = None
        self._connected_stub: InferenceStub | None = None
        self._closed = False

    def stream(self, prompt: str | Sequence[int], **options: Unpack[Options]) -> _Stream:
        """Continue a text or a list of token ids, chunk by chunk."""
        return self._start(plain_prompt(prompt), options)

    def stream_chat(self, messages: Messages, **options: Unpack[ChatOptions]) -> _Stream:
        """Answer messages such as [{"role": "user", "content": "Hello"}], chunk by chunk."""
        return self._start(chat_prompt(messages, options), options)

    def _start(self, prompt: pb.Prompt, options: Options) -> _Stream:
        request = generate_request(prompt, options)
        metadata = self._metadata
        if (request_id := options.get("request_id")) is not None:
            if not (isinstance(request_id, str) and re.fullmatch(REQUEST_ID, request_id)):
                raise InvalidRequestError(f"'request_id' must be a string that matches {REQUEST_ID}.", "request_id")
            metadata = (*metadata, (REQUEST_ID_HEADER, request_id))

        def send(request: pb.GenerateRequest, timeout: float | None) -> Any:
            return self._stub.Generate(request, timeout=timeout, metadata=metadata)

        call = ResumableCall(send, request, self._timeout(options.get("timeout")), self._resume_timeout)
        return self._stream_type(call, self.address)

    def _timeout(self, given: float | None) -> float | None:
        seconds = self._default_timeout if given is None else given
        return None if seconds is None or seconds > _LONGEST_TIMEOUT else seconds

    @property
    def _stub(self) -> InferenceStub:
        # Not made in __init__: an asyncio channel belongs to the loop that is running when it is made.
        with self._lock:
            if self._closed:
                raise ShardlineError(f"{self.address}: this client is closed. Make a new one.")
            if self._connected_stub is None or self._channel_is_dead():
                self._channel = self._open_channel()
                self._connected_stub = InferenceStub(self._channel)  # type: ignore[no-untyped-call]
            return self._connected_stub

    def _retire(self) -> Any:
        """Refuse further calls. Returns the channel that is left to close, if any."""
        with self._lock:
            channel, self._channel, self._closed = self._channel, None, True
            return None if channel is None or self._channel_is_dead() else channel

    def _channel_is_dead(self) -> bool:
        return False

    def _open_channel(self, api: Any = grpc) -> Any:
        if self._credentials:
            return api.secure_channel(self.address, self._credentials, CHANNEL_OPTIONS)
        return api.insecure_channel(self.address, CHANNEL_OPTIONS)
