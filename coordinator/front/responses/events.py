"""A reply as a response: the events that build it, and the whole that they add up to."""

import json
import secrets
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from itertools import count

from shardline.coordinator.front.choice import Delta, new_call_id
from shardline.coordinator.front.http.adapter import EventWriter
from shardline.coordinator.front.http.errors import describe
from shardline.coordinator.front.json_text import to_json
from shardline.coordinator.front.openai.logprobs import Json
from shardline.coordinator.front.parsing.parsed import ToolCall
from shardline.coordinator.front.reply import Reply
from shardline.coordinator.front.responses.request import ResponseForm

# For each kind of item that is streamed as text: the prefix of its id, its other fields, its part's and its events'.
_TEXT_ITEMS: dict[str, tuple[str, Json, Json, Json]] = {
    "reasoning": ("rs", {"summary": []}, {"type": "reasoning_text"}, {}),
    "message": ("msg", {"role": "assistant"}, {"type": "output_text", "annotations": []}, {"logprobs": []}),
}
_FAILURE_CODES = {400: "invalid_prompt", 429: "rate_limit_exceeded"}


def _new_id(prefix: str) -> str:
    return f"{prefix}_{secrets.token_hex(16)}"


class ResponseEvents(EventWriter):
    """Calls come last, so that the items' order does not depend on how the tokens were chunked."""

    def __init__(
        self,
        form: ResponseForm,
        reply: Reply,
        fingerprint: str | None,
        keep: Callable[[str, bytes, list[Json]], Awaitable[None]],
    ) -> None:
        """`keep` takes the id, body and output of the finished response, before the client can know of its end."""
        self.body = b""  # Once it has finished.
        self._form, self._reply, self._keep = form, reply, keep
        self._id = _new_id("resp")
        self._fixed = {"id": self._id, "object": "response", "created_at": int(time.time())}
        self._fixed["system_fingerprint"] = fingerprint
        self._numbers = count()
        self._output: list[Json] = []  # Finished items.
        self._open: Json | None = None
        self._texts: list[str] = []  # Of the open item.
        self._calls: list[ToolCall] = []

    def opening(self) -> list[Json]:
        return [_event(kind, response=self._response("in_progress")) for kind in ("created", "in_progress")]

    async def events(self, delta: Delta) -> list[Json]:
        events = []
        for kind, text in (("reasoning", delta.reasoning), ("message", delta.text)):
            if text:
                events += self._write(kind, text)
        self._calls += delta.calls
        return events + await self._finish(delta.finish_reason == "length") if delta.finish_reason else events

    def keep_alive(self) -> list[Json]:
        return [_event("in_progress", response=self._response("in_progress"))]

    def failure(self, error: Exception, message: str) -> list[Json]:
        """The `openai` client raises on the first event, and Codex reads the second."""
        status, body = describe(error, message)
        details = {"code": _FAILURE_CODES.get(status, "server_error"), "message": message}
        failed = _event("failed", response=self._response("failed", error=details))
        return [{**body["error"], **body, "type": "error"}, failed]

    def encode(self, event: Json) -> str:
        """The request's tools and instructions may be long, so they are encoded only once."""
        event["sequence_number"] = next(self._numbers)
        if (response := event.pop("response", None)) is None:
            return to_json(event)
        return f'{to_json(event)[:-1]},"response":{response}}}'

    def _response(self, status: str, **more: object) -> str:
        unset = dict.fromkeys(("error", "incomplete_details", "usage", "completed_at"))
        own = {**self._fixed, "status": status, "output": self._output, **unset, **more}
        return f"{to_json(own)[:-1]},{self._form.echo[1:]}"

    async def _finish(self, is_cut_off: bool) -> list[Json]:
        status, reply = "incomplete" if is_cut_off else "completed", self._reply
        has_answer = self._calls or any(item and item["type"] == "message" for item in (*self._output, self._open))
        events = [] if has_answer or is_cut_off else self._write("message", "")
        events += self._close(status)
        for call in self._calls:
            events += self._call(call)
        usage = {
            "input_tokens": reply.prompt_tokens,
            "input_tokens_details": {"cached_tokens": reply.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": reply.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": reply.reasoning_tokens},
            "total_tokens": reply.prompt_tokens + reply.completion_tokens,
        }
        if is_cut_off:
            response = self._response(status, usage=usage, incomplete_details={"reason": "max_output_tokens"})
        else:
            response = self._response(status, usage=usage, completed_at=int(time.time()))
        self.body = response.encode()
        if self._form.store:
            await self._keep(self._id, self.body, self._output)
        return [*events, _event(status, response=response)]

    def _write(self, kind: str, text: str) -> list[Json]:
        prefix, fields, part, extras = _TEXT_ITEMS[kind]
        events = []
        if self._open is None or self._open["type"] != kind:
            events = self._close("completed")
            self._open = {"id": _new_id(prefix), "type": kind, "status": "in_progress", **fields, "content": []}
            events.append(_event("output_item.added", output_index=len(self._output), item=self._open))
            events.append(self._in_part(self._open, "content_part.added", part={**part, "text": ""}))
        self._texts.append(text)
        return [*events, self._in_part(self._open, f"{part['type']}.delta", delta=text, **extras)]

    def _close(self, status: str) -> list[Json]:
        if (item := self._open) is None:
            return []
        *_, part, extras = _TEXT_ITEMS[item["type"]]
        part = {**part, "text": "".join(self._texts)}
        self._open, self._texts = None, []
        return [
            self._in_part(item, f"{part['type']}.done", text=part["text"], **extras),
            self._in_part(item, "content_part.done", part=part),
            self._done({**item, "status": status, "content": [part]}),
        ]

    def _call(self, call: ToolCall) -> list[Json]:
        function = self._form.functions.get(call.name)  # The model may have made the name up.
        if function and function.is_custom:
            prefix, kind, key, text = "ctc", "custom_tool_call", "input", _custom_input(call.arguments)
        else:
            prefix, kind, key, text = "fc", "function_call", "arguments", call.arguments
        item = {"id": _new_id(prefix), "type": kind, "call_id": call.id or new_call_id(), "name": call.name}
        if function and function.namespace:
            item |= {"name": function.name, "namespace": function.namespace}
        place = {"item_id": item["id"], "output_index": len(self._output)}
        begun = {**item, "status": "in_progress", key: ""}
        return [
            _event("output_item.added", output_index=len(self._output), item=begun),
            _event(f"{kind}_{key}.delta", **place, delta=text),
            _event(f"{kind}_{key}.done", **place, **{key: text, "name": item["name"]}),
            self._done({**item, "status": "completed", key: text}),
        ]

    def _in_part(self, item: Json, kind: str, **fields: object) -> Json:
        return _event(kind, item_id=item["id"], output_index=len(self._output), content_index=0, **fields)

    def _done(self, item: Json) -> Json:
        self._output.append(item)
        return _event("output_item.done", output_index=len(self._output) - 1, item=item)


def overflow_stream(message: str) -> str:
    """A whole stream, for a prompt that does not fit the context."""
    error = {"code": "context_length_exceeded", "message": message}
    response = {"id": _new_id("resp"), "object": "response", "status": "failed", "output": [], "error": error}
    return f"event: response.failed\ndata: {to_json(_event('failed', sequence_number=0, response=response))}\n\n"


def _event(kind: str, **fields: object) -> Json:
    return {"type": f"response.{kind}", **fields}


def _custom_input(arguments: str) -> str:
    """With no grammar, the model may misname the one string, or write something else. The tool then sees all of it."""
    with suppress(ValueError, RecursionError):
        [text] = json.loads(arguments).values()
        if isinstance(text, str):
            return text.encode().decode()  # An escape can spell a lone surrogate.
    return arguments
