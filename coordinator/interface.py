"""What the front doors see of the engine: token ids in, token ids out. Used on the event loop only."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

from shardline.sampling import Sampling

FinishReason = Literal["stop", "length"]


@dataclass(frozen=True, slots=True)
class TokenLogprobs:
    logprob: float  # Of the drawn token under the model's own distribution, before any sampling option.
    top: list[tuple[int, float]]  # (token id, logprob), likeliest first.


@dataclass(slots=True)
class TokenChunk:
    """All the tokens that were waiting for one reader: at least one."""

    token_ids: list[int]
    logprobs: list[TokenLogprobs] | None  # One a token, if asked for.
    finish_reason: FinishReason | None  # On "stop", the last token is the stop token.
    cached_tokens: int  # Prompt tokens that the prefix cache supplied.


class TokenStream(Protocol):
    async def read(self) -> TokenChunk:
        """Wait for more tokens. Not to be called again after a chunk with a finish reason.

        Raises GenerationError or UnavailableError, once the tokens before the failure have been read.
        """

    def close(self) -> None:
        """Abort the request if it is unfinished. Every stream must be closed; twice is harmless."""


@dataclass(frozen=True, slots=True)
class EngineStats:
    running: int
    waiting: int
    kv_usage: float  # The fraction of blocks that running requests hold.
    # Totals since the start:
    preemptions: int
    prefix_query_tokens: int
    prefix_hit_tokens: int
    steps: int
    busy_seconds: float
    experts_chosen: int = 0  # Distinct ones in each routing, summed.
    expert_routings: int = 0  # Passes through a layer of experts.


class TokenEngine(Protocol):
    @property
    def max_model_len(self) -> int:
        """The most tokens in a request, prompt and output together."""

    @property
    def failure(self) -> str | None:
        """Why the engine cannot serve, or None while it can."""

    def submit(self, prompt: Sequence[int], sampling: Sampling) -> TokenStream:
        """Queue a validated request. Raises QueueFullError or UnavailableError."""

    def stats(self) -> EngineStats: ...
