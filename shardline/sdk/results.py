"""What the SDK returns."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Self

from shardline.errors import GenerationError
from shardline.v1 import inference_pb2 as pb

FinishReason = Literal["stop", "length"]

_FINISH_REASONS: dict[int, FinishReason] = {pb.FINISH_REASON_STOP: "stop", pb.FINISH_REASON_LENGTH: "length"}


@dataclass(frozen=True, slots=True)
class Logprob:
    token_id: int
    logprob: float  # Under the model's own distribution, before any sampling option.
    top: dict[int, float]  # The likeliest token ids at this position and their logprobs, in order.


@dataclass(frozen=True, slots=True)
class Usage:
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int  # Prompt tokens that the prefix cache supplied.


@dataclass(slots=True)
class Chunk:
    """All that was generated since the last chunk. Only the final one has a finish reason and usage."""

    text: str
    token_ids: list[int]
    logprobs: list[Logprob] | None = None
    finish_reason: FinishReason | None = None
    usage: Usage | None = None

    @classmethod
    def from_proto(cls, response: pb.GenerateResponse) -> Self:
        chunk = cls(response.text, list(response.token_ids))
        if response.logprobs:
            chunk.logprobs = [
                Logprob(drawn.token_id, drawn.logprob, {other.token_id: other.logprob for other in drawn.top})
                for drawn in response.logprobs
            ]
        if response.finish_reason:
            usage = response.usage
            chunk.finish_reason = _FINISH_REASONS.get(response.finish_reason, "stop")
            chunk.usage = Usage(usage.prompt_tokens, usage.completion_tokens, usage.cached_tokens)
        return chunk


@dataclass(frozen=True, slots=True)
class Generation:
    """A whole reply."""

    text: str  # Without the stop string or stop token.
    token_ids: list[int]  # Every token drawn, the stop token included.
    logprobs: list[Logprob] | None  # One a token, if asked for.
    finish_reason: FinishReason
    usage: Usage

    @classmethod
    def from_chunks(cls, chunks: Sequence[Chunk]) -> Self:
        if not chunks or chunks[-1].finish_reason is None or chunks[-1].usage is None:
            raise GenerationError("The stream ended before the reply did.")
        return cls(
            "".join(chunk.text for chunk in chunks),
            [token_id for chunk in chunks for token_id in chunk.token_ids],
            [entry for chunk in chunks for entry in chunk.logprobs or ()] or None,
            chunks[-1].finish_reason,
            chunks[-1].usage,
        )


@dataclass(frozen=True, slots=True)
class ModelInfo:
    name: str
    architecture: str
    max_model_len: int  # The most tokens in a request, prompt and reply together.
    vocab_size: int
    eos_token_ids: list[int]
    has_tokenizer: bool
    has_chat_template: bool

    @classmethod
    def from_proto(cls, response: pb.ModelInfoResponse) -> Self:
        return cls(
            response.name,
            response.architecture,
            response.max_model_len,
            response.vocab_size,
            list(response.eos_token_ids),
            response.has_tokenizer,
            response.has_chat_template,
        )
