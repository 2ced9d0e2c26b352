"""The public gRPC service, with standard health and reflection."""

import asyncio
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from functools import partial
from typing import Any

import grpc
from google.protobuf.message import Message
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from shardline.contracts.rpc import (
    FIELD_TRAILER,
    MAX_REQUEST_BYTES,
    REQUEST_ID_HEADER,
    RETRY_AFTER_TRAILER,
    STATUS_OF_ERROR,
)
from shardline.coordinator.front import limits
from shardline.coordinator.front.call import Call
from shardline.coordinator.front.grpc.messages import (
    option_fields,
    parse_message,
    read_ids,
    read_prompt,
    write_response,
)
from shardline.coordinator.front.grpc.pooling import read_embed, read_score, write_pooled
from shardline.coordinator.front.grpc.resume import resume_jobs
from shardline.coordinator.front.pooling.answer import pool, prepare
from shardline.coordinator.front.reply import Reply
from shardline.coordinator.front.request import GenerationRequest, read_request
from shardline.coordinator.front.service import BYTES_PER_LOGPROB, Backend, Service
from shardline.errors import AuthenticationError, DeadlineExceededError, InvalidRequestError, RateLimitError
from shardline.v1 import inference_pb2 as pb

Context = grpc.aio.ServicerContext  # Generic only in its type stubs, so it is subscripted in quotes.
_Method = Callable[[Service, Call, "Context[Any, Any]"], Awaitable[None]]

_SERVICE_NAME = pb.DESCRIPTOR.services_by_name["Inference"].full_name
_PROBES = ("/grpc.health.v1.Health/Check", "/grpc.health.v1.Health/Watch")  # The only methods that need no key.
_HEALTH_POLL_SECONDS = 0.2
_INLINE_ID_BYTES = 32 * 1024  # Checking so many token ids takes less time than a trip to a thread and back.
_MAX_DETAILS = 600  # Characters. Escaped, they must fit in gRPC's 8 KiB of trailers.
_BURST_CALLS, _BURST_SECONDS = 2**16, 3600


def create_server(service: Service) -> grpc.aio.Server:
    server = grpc.aio.server(
        interceptors=[_KeyCheck(service)] if service.keys.tenants else [],
        options=[
            ("grpc.so_reuseport", 1),  # The fronts share the port.
            ("grpc.max_receive_message_length", MAX_REQUEST_BYTES),
            # By default gRPC cancels calls once 1000 await Python, or one has for 30 s. Our queue is to decide that.
            ("grpc.server.max_pending_requests", _BURST_CALLS),
            ("grpc.server.max_pending_requests_hard_limit", _BURST_CALLS),
            ("grpc.server_max_unrequested_time_in_server", _BURST_SECONDS),
            ("grpc.http2.max_ping_strikes", 0),  # By default a client that pings while it is queued is cut off.
            *_connection_age(service.settings.drain_delay),
        ],
    )
    methods: dict[str, _Method] = {
        "Generate": _generate,
        "Embed": partial(_pool, read_embed),
        "Score": partial(_pool, read_score),
        "Tokenize": partial(_answer_aside, _tokenize),
        "Detokenize": partial(_answer_aside, _detokenize),
        "ModelInfo": _model_info,
    }
    handlers = {name: _handler(service, name, method) for name, method in methods.items()}
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(_SERVICE_NAME, handlers)])
    health_pb2_grpc.add_HealthServicer_to_server(_Health(service), server)
    names = [_SERVICE_NAME, health_pb2.DESCRIPTOR.services_by_name["Health"].full_name, reflection.SERVICE_NAME]
    reflection.enable_server_reflection(names, server)
    return server


def _connection_age(drain_delay: float) -> list[tuple[str, int]]:
    """A client stays on its connection, whatever a load balancer decides. So it is told to open a new one regularly.

    Open calls go on. Stopping the server would tell it too, but would cancel the calls that are on their way.
    """
    return [("grpc.max_connection_age_ms", int(max(1, drain_delay / 2) * 1000))] if drain_delay else []


class _KeyCheck(grpc.aio.ServerInterceptor):
    """Stands before every method, known or not, and refuses a call before its message is read."""

    def __init__(self, service: Service) -> None:
        self._service = service

    async def intercept_service(
        self, continuation: Callable[[grpc.HandlerCallDetails], Awaitable[Any]], details: grpc.HandlerCallDetails
    ) -> Any:
        handler = await continuation(details)
        try:
            if details.method not in _PROBES:
                self._service.keys.identify(details.method, _header(details.invocation_metadata, "authorization"))
        except AuthenticationError:
            route = details.method.rpartition("/")[2] if handler else "unknown"  # An unknown name is the client's text.
            return _handler(self._service, route, None)  # It checks the key too, and so aborts.
        return handler


def _handler(service: Service, route: str, method: _Method | None) -> "grpc.RpcMethodHandler[Any, Any]":
    """Checks the key, calls `method`, and turns an error into the call's status.

    On the wire, a unary call is a stream of one message. As a stream of bytes, a request is parsed off the event loop
    and then let go, and writes can have a deadline.
    """

    async def handle(requests: object, context: "Context[Any, Any]") -> None:
        metadata = context.invocation_metadata()
        with service.open_call(route, {key: value for key, value in metadata or () if isinstance(value, str)}) as call:
            # As a trailer the id goes out with the status; initial metadata would cost a write of its own.
            trailers = [(REQUEST_ID_HEADER, call.request_id)]
            context.set_trailing_metadata(tuple(trailers))
            try:
                service.authenticate(call, _header(metadata, "authorization"))
                assert method is not None
                await method(service, call, context)
                call.status = "OK"
            except grpc.aio.BaseError:  # A write failed because the client has gone.
                raise asyncio.CancelledError from None
            except Exception as error:
                statuses = (status for kind, status in STATUS_OF_ERROR.items() if isinstance(error, kind))
                status = next(statuses, grpc.StatusCode.INTERNAL)
                if isinstance(error, InvalidRequestError) and error.field:
                    trailers.append((FIELD_TRAILER, error.field))
                if isinstance(error, RateLimitError):
                    trailers.append((RETRY_AFTER_TRAILER, str(error.retry_after)))
                call.status = status.name
                await context.abort(status, call.explain(error)[:_MAX_DETAILS], tuple(trailers))

    return grpc.stream_stream_rpc_method_handler(handle)


async def _generate(service: Service, call: Call, context: "Context[Any, Any]") -> None:
    reply, indices = await _submit(service, call, await _read(context))
    unannounced = set(range(len(indices)))
    with reply:
        while reply.unfinished:
            delta = await reply.read()  # Its logprobs can run to megabytes, in the backlog of a slow reader.
            size_bytes = delta.logprob_count * BYTES_PER_LOGPROB
            response = await service.run_aside(size_bytes, partial(write_response, reply, delta))
            response.index = indices[delta.index]
            if delta.index in unannounced:
                unannounced.remove(delta.index)
                response.seed = reply.choices[delta.index].seed
                response.system_fingerprint = service.fingerprint(reply.adapter) or ""
            del delta
            if reply.unfinished:
                await _write(context, response)
    await _write(context, response)  # Outside the block, so that a slow reader holds no row.


async def _submit(service: Service, call: Call, data: bytes) -> tuple[Reply, list[int]]:
    """Also returns each choice's index among the n replies, since a resumed call omits the finished ones."""
    async with service.preparing() as hold:
        hold(size := len(data))
        is_cheap = size <= _INLINE_ID_BYTES and parse_message(pb.GenerateRequest, data).prompt.HasField("token_ids")
        generation, resume, jobs = await service.prepare(0 if is_cheap else size, partial(_read_generate, data))
        unfinished = dict(enumerate(jobs))
        if resume:
            served = service.fingerprint(jobs[0].sampling.adapter), service.backend().model.spec.vocab
            replay = partial(resume_jobs, pb.Resumption.FromString(resume), jobs, *served)
            unfinished = await service.run_aside(len(resume), replay)
    call.log_prompts(generation.prompts)
    return await service.submit(generation, list(unfinished.values()), call), list(unfinished)


async def _pool(read: Callable[[bytes], Any], service: Service, call: Call, context: "Context[Any, Any]") -> None:
    data = await _read(context)
    async with service.preparing() as hold:
        hold(len(data))
        prepared = await prepare(service, len(data), partial(read, data))
    pooled = await pool(service, call, prepared)
    await _write(context, await service.run_aside(pooled.values.size // 8, partial(write_pooled, pooled)))


async def _answer_aside(
    answer: Callable[[bytes, Backend], bytes], service: Service, call: Call, context: "Context[Any, Any]"
) -> None:
    data = await _read(context)
    async with service.preparing(for_queue=False) as hold:
        hold(len(data))
        response = await service.answer_aside(len(data), partial(answer, data))
        hold(len(response))  # Until it has been read.
        await _write(context, response)


async def _model_info(service: Service, call: Call, context: "Context[Any, Any]") -> None:
    backend = service.backend()
    info = pb.ModelInfoResponse(
        name=service.model_names[0],
        architecture=backend.model.spec.architecture,
        max_model_len=backend.context,
        vocab_size=backend.model.spec.vocab,
        eos_token_ids=sorted(backend.model.eos_token_ids),
        has_tokenizer=backend.model.tokenizer is not None,
        has_chat_template=backend.model.template is not None,
        adapters=list(service.adapters),
        task=backend.model.spec.task,
    )
    await _write(context, info)


def _read_generate(data: bytes) -> tuple[GenerationRequest, bytes]:
    """Also returns `resume`, as bytes since it may have to be pickled."""
    request = parse_message(pb.GenerateRequest, data)
    fields, resume = option_fields(request.options), request.resume.SerializeToString()
    if resume:
        fields.setdefault("seed", secrets.randbits(64))  # Or --seed would replace the resumed replies' own.
    return read_request([read_prompt(request.prompt)], fields | {"stream": True}), resume


def _tokenize(data: bytes, backend: Backend) -> bytes:
    prompt = read_prompt(parse_message(pb.TokenizeRequest, data).prompt)
    return pb.TokenizeResponse(token_ids=backend.model.token_ids(prompt, backend.context)).SerializeToString()


def _detokenize(data: bytes, backend: Backend) -> bytes:
    token_ids = read_ids("token_ids", parse_message(pb.DetokenizeRequest, data).token_ids)
    return pb.DetokenizeResponse(text=backend.model.text_of(token_ids, "token_ids")).SerializeToString()


async def _read(context: "Context[Any, Any]") -> bytes:
    try:
        async with asyncio.timeout(limits.BODY_SECONDS):
            data = await context.read()
    except TimeoutError:
        raise DeadlineExceededError(f"The request did not arrive within {limits.BODY_SECONDS} seconds.") from None
    if not isinstance(data, bytes):
        raise InvalidRequestError("The call ended before its request had been sent.")
    return data


async def _write(context: "Context[Any, Any]", response: Message | bytes) -> None:
    try:
        async with asyncio.timeout(limits.WRITE_SECONDS):
            await context.write(response if isinstance(response, bytes) else response.SerializeToString())
    except TimeoutError:
        raise DeadlineExceededError(f"The reply was not read for {limits.WRITE_SECONDS} seconds.") from None


class _Health(health_pb2_grpc.HealthServicer):
    """Asks the service each time, so that a failed engine needs to tell nobody."""

    def __init__(self, service: Service) -> None:
        self._service = service

    async def Check(
        self, request: health_pb2.HealthCheckRequest, context: "Context[Any, Any]"
    ) -> health_pb2.HealthCheckResponse:
        response = self._status(request.service)
        if response.status == response.SERVICE_UNKNOWN:
            await context.abort(grpc.StatusCode.NOT_FOUND, f"The only service here is {_SERVICE_NAME}.")
        return response

    async def Watch(
        self, request: health_pb2.HealthCheckRequest, context: "Context[Any, Any]"
    ) -> AsyncIterator[health_pb2.HealthCheckResponse]:
        sent = None
        while True:
            if (response := self._status(request.service)) != sent:
                yield (sent := response)
            await asyncio.sleep(_HEALTH_POLL_SECONDS)

    def _status(self, name: str) -> health_pb2.HealthCheckResponse:
        if name not in ("", _SERVICE_NAME):
            return health_pb2.HealthCheckResponse(status="SERVICE_UNKNOWN")
        serving = self._service.phase == "serving"
        return health_pb2.HealthCheckResponse(status="SERVING" if serving else "NOT_SERVING")


def _header(metadata: Iterable[Any] | None, name: str) -> str:
    return next((value for key, value in metadata or () if key == name), "")
