"""A reply in Anthropic's shapes."""

import json
import math
import secrets

from shardline.coordinator.front.anthropic.errors import describe_for_anthropic
from shardline.coordinator.front.anthropic.request import ReplyOptions
from shardline.coordinator.front.call import CURRENT_CALL
from shardline.coordinator.front.choice import Delta
from shardline.coordinator.front.http.adapter import EventWriter
from shardline.coordinator.front.http.errors import describe
from shardline.coordinator.front.openai.logprobs import Json
from shardline.coordinator.front.parsing.parsed import ToolCall
from shardline.coordinator.front.reply import Reply

_SIGNATURE = "unsigned"  # Some clients send back only the thinking that has one.


class MessageWriter(EventWriter):
    """Formats one reply, whole or as events. Both have thinking, then text, then calls."""

    def __init__(self, options: ReplyOptions, reply: Reply, context: int) -> None:
        self._options, self._reply, self._context = options, reply, context
        self._request_id = CURRENT_CALL.get().request_id
        self._index = 0  # Of the open block, or else of the next.
        self._open: str | None = None  # Its type.
        self._calls: list[ToolCall] = []  # Held to the end, since text may follow a call.

    def whole(self, delta: Delta) -> Json:
        content: list[Json] = []
        if delta.reasoning:
            content.append({"type": "thinking", "thinking": delta.reasoning, "signature": _SIGNATURE})
        if delta.text:
            content.append({"type": "text", "text": delta.text})
        content += (_tool_use(call, json.loads(call.arguments, parse_float=_finite)) for call in delta.calls)
        return self._message(content) | self._ending(delta)

    def opening(self) -> list[Json]:
        return [{"type": "message_start", "message": self._message([])}]

    async def events(self, delta: Delta) -> list[Json]:
        events: list[Json] = []
        for kind, text in (("thinking", delta.reasoning), ("text", delta.text)):
            if text:
                if self._open != kind:
                    events += self._start({"type": kind, kind: ""} | ({"signature": ""} if kind == "thinking" else {}))
                events.append(self._delta(f"{kind}_delta", kind, text))
        self._calls += delta.calls
        if delta.finish_reason is not None:
            for call in self._calls:
                events += [
                    *self._start(_tool_use(call, {})),
                    self._delta("input_json_delta", "partial_json", call.arguments),
                ]
            ending = {"type": "message_delta", "delta": self._ending(delta), "usage": self._usage()}
            events += [*self._stop(), ending, {"type": "message_stop"}]
        return events

    def keep_alive(self) -> list[Json]:
        return [{"type": "ping"}]

    def failure(self, error: Exception, message: str) -> list[Json]:
        return [describe_for_anthropic(*describe(error, message), self._request_id)]

    def _start(self, block: Json) -> list[Json]:
        events = self._stop()
        self._open = block["type"]
        return [*events, {"type": "content_block_start", "index": self._index, "content_block": block}]

    def _delta(self, kind: str, field: str, text: str) -> Json:
        return {"type": "content_block_delta", "index": self._index, "delta": {"type": kind, field: text}}

    def _stop(self) -> list[Json]:
        if self._open is None:
            return []
        events = [self._delta("signature_delta", "signature", _SIGNATURE)] if self._open == "thinking" else []
        events.append({"type": "content_block_stop", "index": self._index})
        self._index, self._open = self._index + 1, None
        return events

    def _message(self, content: list[Json]) -> Json:
        identity = {"id": f"msg_{self._request_id}", "type": "message", "role": "assistant"}
        unfinished = {"stop_reason": None, "stop_sequence": None}
        return {**identity, "model": self._options.model, "content": content, **unfinished, "usage": self._usage()}

    def _ending(self, delta: Delta) -> Json:
        reply, detokenizer = self._reply, self._reply.choices[0].job.detokenizer
        if delta.finish_reason == "stop" and detokenizer and detokenizer.stop_string:
            return {"stop_reason": "stop_sequence", "stop_sequence": detokenizer.stop_string}
        reason = {"stop": "end_turn", "tool_calls": "tool_use"}.get(str(delta.finish_reason), "max_tokens")
        room = self._context - reply.prompt_tokens
        if reason == "max_tokens" and room == reply.completion_tokens < self._options.max_tokens:
            reason = "model_context_window_exceeded"
        return {"stop_reason": reason, "stop_sequence": None}

    def _usage(self) -> Json:
        """The three counts of input add up to the prompt."""
        reply = self._reply
        return {
            "input_tokens": reply.prompt_tokens - reply.cached_tokens,
            "cache_read_input_tokens": reply.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": reply.completion_tokens,
            "output_tokens_details": {"thinking_tokens": reply.reasoning_tokens},
        }


def _tool_use(call: ToolCall, arguments: Json) -> Json:
    """Not the model's own id, which may break the pattern that clients check, or repeat in a later turn."""
    return {"type": "tool_use", "id": f"toolu_{secrets.token_hex(12)}", "name": call.name, "input": arguments}


def _finite(text: str) -> float | str:
    """1e999 would be written back as Infinity, which is not JSON."""
    return number if math.isfinite(number := float(text)) else text
