"""What the SDK returns."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self

from shardline.errors import GenerationError
from shardline.v1 import inference_pb2 as pb

FinishReason = Literal["stop", "length", "tool_calls"]

_FINISH_REASONS: dict[int, FinishReason] = {
    pb.FINISH_REASON_STOP: "stop",
    pb.FINISH_REASON_LENGTH: "length",
    pb.FINISH_REASON_TOOL_CALLS: "tool_calls",
}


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
    reasoning_tokens: int = 0  # Those of the completion that were reasoning.


@dataclass(frozen=True, slots=True)
class ToolCall:
    """A whole call. One that is malformed or cut off comes as text instead."""

    id: str
    name: str
    arguments: str  # A JSON object.
    index: int = 0
    withdrawn: bool = False  # Never set.


@dataclass(slots=True)
class Chunk:
    """All that was generated for one reply since its last chunk. Only its final one has a finish reason and usage."""

    text: str
    token_ids: list[int]
    logprobs: list[Logprob] | None = None
    finish_reason: FinishReason | None = None
    usage: Usage | None = None
    reasoning: str = ""
    tool_calls: Sequence[ToolCall] = ()
    prompt_logprobs: list[Logprob] | None = None
    index: int = 0  # Which of the n replies.

    @classmethod
    def from_proto(cls, response: pb.GenerateResponse) -> Self:
        chunk = cls(response.text, list(response.token_ids), reasoning=response.reasoning, index=response.index)
        if response.logprobs:
            chunk.logprobs = _logprobs(response.logprobs)
        if response.prompt_logprobs:
            chunk.prompt_logprobs = _logprobs(response.prompt_logprobs)
        if response.tool_calls:
            chunk.tool_calls = [ToolCall(c.id, c.name, c.arguments, c.index) for c in response.tool_calls]
        if response.finish_reason:
            usage = response.usage
            chunk.finish_reason = _FINISH_REASONS.get(response.finish_reason, "stop")
            chunk.usage = Usage(
                usage.prompt_tokens, usage.completion_tokens, usage.cached_tokens, usage.reasoning_tokens
            )
        return chunk


@dataclass(frozen=True, slots=True)
class Generation:
    """A whole reply."""

    text: str  # Without the stop string or stop token.
    token_ids: list[int]  # Every token drawn, the stop token included.
    logprobs: list[Logprob] | None  # One a token, if asked for.
    finish_reason: FinishReason
    usage: Usage
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    prompt_logprobs: list[Logprob] | None = None  # One for each token of the prompt but the first, if asked for.
    _others: tuple[Self, ...] = field(default=(), repr=False)

    @property
    def choices(self) -> list[Self]:
        """All n replies, of which this is the first."""
        return [replace(self, _others=()), *self._others]

    @property
    def message(self) -> dict[str, Any]:
        """The reply as the next of a chat's messages."""
        calls = [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
            for call in self.tool_calls
        ]
        extras = {"reasoning": self.reasoning, "tool_calls": calls}
        return {"role": "assistant", "content": self.text, **{name: value for name, value in extras.items() if value}}

    @classmethod
    def from_chunks(cls, chunks: Sequence[Chunk]) -> Self:
        replies: dict[int, list[Chunk]] = {0: []}
        for chunk in chunks:
            replies.setdefault(chunk.index, []).append(chunk)
        first, *others = (cls._join(replies[index]) for index in sorted(replies))
        return replace(first, _others=tuple(others)) if others else first

    @classmethod
    def _join(cls, chunks: Sequence[Chunk]) -> Self:
        if not chunks or chunks[-1].finish_reason is None or chunks[-1].usage is None:
            raise GenerationError("The stream ended before the reply did.")
        return cls(
            "".join(chunk.text for chunk in chunks),
            [token_id for chunk in chunks for token_id in chunk.token_ids],
            [entry for chunk in chunks for entry in chunk.logprobs or ()] or None,
            chunks[-1].finish_reason,
            chunks[-1].usage,
            "".join(chunk.reasoning for chunk in chunks),
            [call for chunk in chunks for call in chunk.tool_calls],
            chunks[0].prompt_logprobs,
        )


def _logprobs(entries: Iterable[pb.TokenLogprob]) -> list[Logprob]:
    return [Logprob(at.token_id, at.logprob, {other.token_id: other.logprob for other in at.top}) for at in entries]


@dataclass(frozen=True, slots=True)
class ModelInfo:
    name: str
    architecture: str
    max_model_len: int  # The most tokens in a request, prompt and reply together.
    vocab_size: int
    eos_token_ids: list[int]
    has_tokenizer: bool
    has_chat_template: bool
    task: str = "generate"  # Or "embed" or "score".
    adapters: list[str] = field(default_factory=list)  # The names of its LoRA adapters.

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
            response.task or "generate",
            list(response.adapters),
        )
