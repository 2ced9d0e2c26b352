"""The one output path: every API streams a Reply's deltas, or joins them."""

import time
from dataclasses import dataclass
from typing import Self

from shardline.coordinator.api.metrics import Metrics
from shardline.coordinator.api.served_model import Job
from shardline.coordinator.interface import FinishReason, TokenLogprobs, TokenStream
from shardline.coordinator.text.detokenizer import Detokenizer


@dataclass(slots=True)
class Delta:
    text: str  # It may lag the tokens, and never holds a stop string or the stop token.
    token_ids: list[int]
    logprobs: list[TokenLogprobs] | None
    finish_reason: FinishReason | None


class Reply:
    """Use it in a `with` block: leaving the block aborts the request if it is unfinished."""

    def __init__(self, job: Job, stream: TokenStream, metrics: Metrics) -> None:
        self.prompt_tokens = len(job.prompt)
        self.completion_tokens = 0
        self.cached_tokens = 0
        self.outcome = "abort"
        self.first_token_at = self._last_token_at = 0.0
        self._first_chunk_tokens = 0
        self._detokenizer = job.detokenizer
        self._stream = stream
        self._metrics = metrics
        self._submitted_at = time.monotonic()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._stream.close()
        metrics = self._metrics
        metrics.outcomes[self.outcome] += 1
        metrics.request_seconds.observe(time.monotonic() - self._submitted_at)
        metrics.prompt_lengths.observe(self.prompt_tokens)
        metrics.reply_lengths.observe(self.completion_tokens)
        if later_tokens := self.completion_tokens - self._first_chunk_tokens:
            seconds = self._last_token_at - self.first_token_at
            metrics.decode_seconds.observe(seconds)
            metrics.mean_gap_seconds.observe(seconds / later_tokens)

    async def read(self) -> Delta:
        """Wait for more. Not to be called again after a delta with a finish reason."""
        try:
            chunk = await self._stream.read()
        except Exception:
            self.outcome = "error"
            raise
        delta = Delta("", chunk.token_ids, chunk.logprobs, chunk.finish_reason)
        if self._detokenizer is not None:
            _add_text(delta, self._detokenizer)
        now, count, metrics = time.monotonic(), len(delta.token_ids), self._metrics
        if self.completion_tokens:
            metrics.gap_seconds.observe(now - self._last_token_at, count)
        else:
            self.cached_tokens, self.first_token_at, self._first_chunk_tokens = chunk.cached_tokens, now, count
            metrics.prompt_tokens += self.prompt_tokens
            metrics.queue_seconds.observe(chunk.scheduled_at - self._submitted_at)
            metrics.prefill_seconds.observe(now - chunk.scheduled_at)
            metrics.first_token_seconds.observe(now - self._submitted_at)
        self._last_token_at = now
        self.completion_tokens += count
        metrics.generated_tokens += count
        if delta.finish_reason is not None:
            self.outcome = delta.finish_reason
            self._stream.close()  # After a stop string the engine must not wait for the client to read.
        return delta

    async def read_all(self) -> Delta:
        whole = await self.read()
        texts = [whole.text]
        whole.token_ids = list(whole.token_ids)
        whole.logprobs = None if whole.logprobs is None else list(whole.logprobs)
        while whole.finish_reason is None:
            delta = await self.read()
            texts.append(delta.text)
            whole.token_ids += delta.token_ids
            if whole.logprobs is not None:
                whole.logprobs += delta.logprobs or ()
            whole.finish_reason = delta.finish_reason
        whole.text = "".join(texts)
        return whole


def _add_text(delta: Delta, detokenizer: Detokenizer) -> None:
    """Fill in the text, and drop the tokens that the engine drew past a stop string."""
    spoken = delta.token_ids[:-1] if delta.finish_reason == "stop" else delta.token_ids
    texts = []
    for count, token_id in enumerate(spoken, 1):
        texts.append(detokenizer.push(token_id))
        if detokenizer.stopped:
            delta.token_ids = delta.token_ids[:count]
            delta.logprobs = delta.logprobs and delta.logprobs[:count]
            delta.finish_reason = "stop"
            break
    if delta.finish_reason is not None:
        texts.append(detokenizer.finish())
    delta.text = "".join(texts)
