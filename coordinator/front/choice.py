"""One of a reply's choices: an engine's tokens, turned into text, reasoning and tool calls."""

import secrets
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from shardline.coordinator.engine.interface import TokenChunk, TokenLogprobs
from shardline.coordinator.engine.streams import RequestStream
from shardline.coordinator.front.metrics import Counts
from shardline.coordinator.front.parsing import parsed
from shardline.coordinator.front.served_model import Job
from shardline.coordinator.front.text.detokenizer import Detokenizer


@dataclass(slots=True)
class Delta:
    index: int  # Of the choice.
    token_ids: list[int]
    logprobs: list[TokenLogprobs] | None
    finish_reason: Literal["stop", "length", "tool_calls"] | None
    # In a choice's first delta: one for each token of its prompt after the first.
    prompt_logprobs: list[TokenLogprobs] | None = None
    text: str = ""  # It may lag the tokens, and holds the stop string or token only on request.
    reasoning: str = ""
    calls: Sequence[parsed.ToolCall] = ()
    pooled: bytes = b""

    @property
    def logprob_count(self) -> int:
        """Alternatives included."""
        lists = (self.logprobs, self.prompt_logprobs)
        return sum(len(entries) * (1 + len(entries[0].top)) for entries in lists if entries)


def new_call_id() -> str:
    return f"call_{secrets.token_hex(12)}"


def join(deltas: Sequence[Delta]) -> Delta:
    """All of one choice's deltas as one."""
    first = deltas[0]
    whole = Delta(first.index, [], None if first.logprobs is None else [], deltas[-1].finish_reason)
    for delta in deltas:
        whole.token_ids += delta.token_ids
        if whole.logprobs is not None:
            whole.logprobs += delta.logprobs or ()
    whole.prompt_logprobs = first.prompt_logprobs
    parts = parsed.join(parsed.Parsed(delta.reasoning, delta.text, list(delta.calls)) for delta in deltas)
    whole.reasoning, whole.text, whole.calls = parts.reasoning, parts.content, parts.calls
    return whole


class Choice:
    def __init__(self, index: int, job: Job, stream: RequestStream, metrics: Counts, submitted_at: float) -> None:
        self.job = job
        self.completion_tokens = 0
        self.cached_tokens = self.seed = 0
        self.outcome = "abort"
        self.scheduled_at = self.first_token_at = self.last_token_at = 0.0
        self._first_chunk_tokens = 0
        self._index = index
        self._stream = stream
        self._metrics = metrics
        self.submitted_at = submitted_at

    @property
    def unread(self) -> int:
        return self._stream.unread

    def close(self) -> None:
        """Aborts the engine's request if it is unfinished."""
        self._stream.close()
        metrics = self._metrics
        metrics.add(self.outcome)
        metrics.request_seconds.observe(time.monotonic() - self.submitted_at)
        metrics.prompt_lengths.observe(len(self.job.prompt))
        metrics.reply_lengths.observe(self.completion_tokens)
        if later_tokens := self.completion_tokens - self._first_chunk_tokens:
            seconds = self.last_token_at - self.first_token_at
            metrics.decode_seconds.observe(seconds)
            metrics.mean_gap_seconds.observe(seconds / later_tokens)

    async def read(self) -> Delta:
        """Wait for more. Not to be called again after a delta with a finish reason."""
        try:
            chunk = await self._stream.read()
        except Exception:
            self.outcome = "error"
            raise
        delta = Delta(self._index, chunk.token_ids, chunk.logprobs, chunk.finish_reason, chunk.prompt_logprobs)
        if self.job.drops_token:
            delta.token_ids, delta.logprobs, delta.finish_reason = [], delta.logprobs and [], "length"
            if chunk.pooled:
                delta.pooled, delta.finish_reason = chunk.pooled, "stop"
        elif self.job.detokenizer is not None:
            self._add_text(delta, self.job.detokenizer)
        self._count(chunk, len(delta.token_ids))
        if delta.finish_reason is not None:
            self.outcome = "length" if delta.finish_reason == "length" else "stop"
            self._stream.close()  # After a stop string the engine must not wait for the client to read.
        return delta

    def _count(self, chunk: TokenChunk, tokens: int) -> None:
        now, metrics = time.monotonic(), self._metrics
        if self.completion_tokens:
            metrics.gap_seconds.observe(now - self.last_token_at, tokens)
        else:
            self.cached_tokens, self.first_token_at, self._first_chunk_tokens = chunk.cached_tokens, now, tokens
            metrics.add("prompt_tokens", len(self.job.prompt))
            metrics.queue_seconds.observe(chunk.scheduled_at - self.submitted_at)
            self.seed = chunk.seed
            metrics.prefill_seconds.observe(now - chunk.scheduled_at)
            metrics.first_token_seconds.observe(now - self.submitted_at)
            self.scheduled_at = chunk.scheduled_at
        self.last_token_at = now
        self.completion_tokens += tokens
        metrics.add("generated_tokens", tokens)

    def _add_text(self, delta: Delta, detokenizer: Detokenizer) -> None:
        """Also drops the tokens that the engine drew past a stop string."""
        texts = []
        drops_last = delta.finish_reason == "stop" and not detokenizer.keeps_stop
        for token_id in delta.token_ids[:-1] if drops_last else delta.token_ids:
            texts.append(detokenizer.push(token_id))
            if detokenizer.stopped:
                delta.token_ids = delta.token_ids[: len(texts)]
                delta.logprobs = delta.logprobs and delta.logprobs[: len(texts)]
                delta.finish_reason = "stop"
                break
        tail = None if delta.finish_reason is None else detokenizer.finish()
        if (parser := self.job.parser) is None:
            delta.text = "".join(texts) + (tail or "")
            return
        parts = parser.feed(texts, tail, cut_off=delta.finish_reason == "length" or detokenizer.stopped)
        delta.text, delta.calls = parts.content, parts.calls
        if self.job.include_reasoning:
            delta.reasoning = parts.reasoning
        if delta.finish_reason == "stop" and parser.called:
            delta.finish_reason = "tool_calls"
