"""OpenTelemetry spans. They are made once a call has ended, from its times, so tracing costs a token nothing."""

import asyncio
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from shardline.config.traces import traces_protocol
from shardline.coordinator.front.call import Call
from shardline.coordinator.front.reply import Reply
from shardline.system import background

_FLUSH_SECONDS = 1.0
_OPERATIONS = {"/v1/completions": "text_completion", "Generate": "generate_content"}  # The other routes are chats.
_FAULTS = (500, 503, "INTERNAL", "UNAVAILABLE", "DEADLINE_EXCEEDED")  # A client's mistake is no error of a server span.


class Tracer:
    """The SDK exports from its own thread, and drops spans once its queue is full."""

    def __init__(self, endpoint: str, model_name: str) -> None:
        resource = Resource.create({"service.name": "shardline"}).merge(OTELResourceDetector().detect())
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(_exporter(endpoint)))
        self._tracer = self._provider.get_tracer("shardline")
        self._model_name = model_name

    def record(self, call: Call, headers: Mapping[str, str]) -> str:
        """Returns the trace's id."""
        now = time.monotonic()
        epoch_ns = time.time_ns() - int(now * 1e9)
        name, attributes = call.route, _call_attributes(call)
        if call.reply:
            operation = _OPERATIONS.get(call.route, "chat")
            name = f"{operation} {self._model_name}"
            attributes |= _reply_attributes(call.reply) | {
                "gen_ai.operation.name": operation,
                "gen_ai.provider.name": "shardline",
                "gen_ai.request.model": self._model_name,
            }
        caller = TraceContextTextMapPropagator().extract(headers, Context())
        began = epoch_ns + int(call.arrived_at * 1e9)
        span = self._tracer.start_span(name, caller, trace.SpanKind.SERVER, attributes, start_time=began)
        if call.status in _FAULTS or (call.reply and call.reply.outcome == "error"):
            span.set_status(trace.StatusCode.ERROR)
        if call.reply and span.is_recording():
            parent = trace.set_span_in_context(span)
            for phase, start, end in _phases(call.reply, now):
                child = self._tracer.start_span(phase, parent, start_time=epoch_ns + int(start * 1e9))
                child.end(epoch_ns + int(end * 1e9))
        span.end(epoch_ns + int(now * 1e9))
        return trace.format_trace_id(span.get_span_context().trace_id)

    async def close(self) -> None:
        """Send the last spans, unless the collector is slow."""
        with suppress(TimeoutError):
            await asyncio.wait_for(asyncio.wrap_future(background.start(self._provider.shutdown)), _FLUSH_SECONDS)


def _exporter(endpoint: str) -> SpanExporter:
    if traces_protocol(endpoint) == "grpc":
        from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as over_grpc

        return over_grpc.OTLPSpanExporter(endpoint, insecure=not endpoint.startswith("https://"))
    from opentelemetry.exporter.otlp.proto.http import trace_exporter as over_http

    return over_http.OTLPSpanExporter(endpoint)


def _call_attributes(call: Call) -> dict[str, Any]:
    if call.route.startswith("/") or isinstance(call.status, int):
        attributes: dict[str, Any] = {"http.route": call.route}
        attributes["http.response.status_code"] = call.status if isinstance(call.status, int) else None
    else:
        attributes = {"rpc.method": call.route, "rpc.response.status_code": call.status.upper()}
    attributes["error.type"] = call.failure.get("error")
    attributes["shardline.request_id"] = call.request_id
    attributes["shardline.tenant"] = call.tenant and call.tenant.name
    return {name: value for name, value in attributes.items() if value is not None}


def _reply_attributes(reply: Reply) -> dict[str, Any]:
    sampling = reply.choices[0].job.sampling
    return {
        "gen_ai.request.choice.count": len(reply.choices),
        "gen_ai.request.max_tokens": sampling.max_tokens,
        "gen_ai.request.temperature": sampling.temperature,
        "gen_ai.request.top_p": sampling.top_p,
        "gen_ai.response.finish_reasons": [choice.outcome for choice in reply.choices],
        "gen_ai.usage.input_tokens": reply.prompt_tokens,
        "gen_ai.usage.cache_read.input_tokens": reply.cached_tokens,
        "gen_ai.usage.output_tokens": reply.completion_tokens,
    }


def _phases(reply: Reply, now: float) -> list[tuple[str, float, float]]:
    """The engine says when a request left the queue only with its first token."""
    started = [choice for choice in reply.choices if choice.first_token_at]
    submitted_at = reply.choices[0].submitted_at
    if not started:
        return [("queue", submitted_at, now)]
    scheduled_at = min(choice.scheduled_at for choice in started)
    return [
        ("queue", submitted_at, scheduled_at),
        ("prefill", scheduled_at, reply.first_token_at),
        ("decode", reply.first_token_at, max(choice.last_token_at for choice in started)),
    ]
