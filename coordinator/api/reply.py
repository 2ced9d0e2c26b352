"""The one output path: every API streams a Reply's deltas, or joins them."""

import time
from dataclasses import dataclass
from typing import Self

from shardline.coordinator.api.metrics import Metrics
from shardline.coordinator.api.served_model import Job
from shardline.coordinator.interface import FinishReason, TokenLogprobs, TokenStream
from shardline.coordinator.text.detokenizer import Detokenizer
from shardline.errors import ShardlineError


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
        self._detokenizer = job.detokenizer
        self._stream = stream
        self._metrics = metrics
        self._outcome = "abort"
        self._submitted_at = time.monotonic()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._stream.close()
        self._metrics.record_end(self._outcome, time.monotonic() - self._submitted_at)

    async def read(self) -> Delta:
        """Wait for more. Not to be called again after a delta with a finish reason."""
        try:
            chunk = await self._stream.read()
        except ShardlineError:
            self._outcome = "error"
            raise
        delta = Delta("", chunk.token_ids, chunk.logprobs, chunk.finish_reason)
        if self._detokenizer is not None:
            _add_text(delta, self._detokenizer)
        if not self.completion_tokens:
            self.cached_tokens = chunk.cached_tokens
            self._metrics.record_first_token(self.prompt_tokens, time.monotonic() - self._submitted_at)
        self.completion_tokens += len(delta.token_ids)
        self._metrics.generated_tokens += len(delta.token_ids)
        if delta.finish_reason is not None:
            self._outcome = delta.finish_reason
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
