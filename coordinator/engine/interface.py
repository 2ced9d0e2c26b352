"""What passes between a front and the engine: token ids in, token ids out, and the engine's state."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from shardline.contracts.sampling import Adapter, Sampling

FinishReason = Literal["stop", "length"]
# starting: no gang has served yet. recovering: none serves now, and requests wait for one.
# vacant: all have left, and none has come back in time. draining: it or its last gang is about to exit.
Phase = Literal["starting", "serving", "recovering", "vacant", "draining", "stopped"]


@dataclass(frozen=True, slots=True)
class TokenLogprobs:
    logprob: float  # Of the drawn token under the model's own distribution, before any sampling option.
    # The alternatives, likeliest first. As arrays they take a seventh of the memory that pairs would.
    top_ids: Sequence[int] = ()
    top_logprobs: Sequence[float] = ()

    @property
    def top(self) -> list[tuple[int, float]]:
        return list(zip(self.top_ids, self.top_logprobs, strict=True))


@dataclass(slots=True)
class TokenChunk:
    """The tokens that were waiting for one reader: at least one, and at most some hundreds."""

    token_ids: list[int]
    logprobs: list[TokenLogprobs] | None  # One a token, if asked for.
    finish_reason: FinishReason | None  # On "stop", the last token is the stop token.
    cached_tokens: int  # Prompt tokens that the prefix cache supplied.
    scheduled_at: float  # When the request first got a row, on time.monotonic().
    # In the first chunk, if asked for: one for each token of the prompt after its first.
    prompt_logprobs: list[TokenLogprobs] | None = None
    seed: int = 0  # The one in use, which --seed may have replaced.
    pooled: bytes = b""  # A pooling model's result, in float32. Its one token is then a placeholder.


@dataclass(frozen=True, slots=True)
class Image:
    """A frame that the tower sees alone, and its run of a prompt's tokens. A client's image may make several."""

    start: int
    tokens: int
    columns: int  # Of tokens.
    positions: int  # How far it advances RoPE. Under M-RoPE, less than its tokens.
    bidirectional: bool  # Its tokens attend to each other, so no prompt chunk may end inside it.
    height: int
    width: int
    digest: bytes
    pixels: bytes = field(repr=False)  # As in worker.proto.

    @property
    def end(self) -> int:
        return self.start + self.tokens


@dataclass(frozen=True, slots=True)
class Submission:
    """A client's validated request."""

    choices: Sequence[tuple[Sequence[int], Sampling]]  # Each with its prompt.
    client: int = 0  # Its tenant's number. Clients share the engine fairly, and share no cached prefix.
    request_id: str = ""  # For the log.
    cache_salt: bytes = b""  # A client's requests share cached prefixes only if this is the same.
    is_seeded: bool = True  # By its client. If not, --seed replaces its random seeds.
    is_streamed: bool = False
    tenant: str | None = None  # Its name, unless the server has no keys.
    weight: float = 1.0
    prompt_tokens: int = 0  # As in `usage`, where a prompt counts once.
    images: tuple[Image, ...] = ()  # Those of a chat, which is all choices' prompt.


@dataclass(slots=True)
class EngineStats:
    running: int = 0
    waiting: int = 0
    kv_usage: float = 0  # The fraction of blocks that running requests hold.
    # Totals since the start:
    preemptions: int = 0
    prefix_query_tokens: int = 0
    prefix_hit_tokens: int = 0
    host_hit_tokens: int = 0  # Those of them that were loaded from the host KV cache.
    host_stored_bytes: int = 0
    host_loaded_bytes: int = 0
    steps: int = 0
    busy_seconds: float = 0
    experts_chosen: int = 0  # Distinct ones in each routing, summed.
    expert_routings: int = 0  # Passes through a layer of experts.
    draft_tokens: int = 0  # Proposed by speculation.
    accepted_draft_tokens: int = 0
    gang_restarts: int = 0  # Gangs lost.
    resumed_requests: int = 0  # Requests that moved on from a lost or drained gang.


@dataclass(frozen=True, slots=True)
class RankStatus:
    worker: str  # The name of the `shardline worker` that runs it: text from another process.
    device: str  # Such as "NVIDIA H100 80GB HBM3"; empty until it has loaded.
    # Totals since the gang was formed:
    steps: int
    busy_seconds: float


@dataclass(frozen=True, slots=True)
class GangStatus:
    index: int  # The lowest that was free when it formed, so that metric labels stay few.
    state: Literal["loading", "serving", "draining"]
    ranks: list[RankStatus]
    loaded_fraction: float = 1.0
    running: int = 0
    waiting: int = 0
    kv_usage: float = 0.0
    kv_tokens: int = 0
    host_kv_tokens: int = 0  # Of the host KV cache, as far as it has been pinned.
    host_kv_usage: float = 0.0  # The fraction of that which holds blocks.


@dataclass(frozen=True, slots=True)
class ClusterStatus:
    gangs: list[GangStatus]
    idle_ranks: int  # They have joined, and wait for enough others to make a gang.
    last_failure: str | None  # Why the latest lost gang was lost.


class EngineState(NamedTuple):
    """What fronts need for every request, and so are told whenever it changes."""

    phase: Phase = "starting"
    # Why new requests are refused, or None while they are taken: when serving and recovering.
    refusal: str | None = "The server is still loading the model, or waiting for workers. Try again shortly."
    max_model_len: int = 0  # The most tokens in a request, prompt and output together. It follows the gangs.
    replicas: int = 0
    queue_is_full: bool = False  # A hint: some clients may still have room.
    fingerprint: str | None = None
    adapters: Mapping[str, Adapter] = {}  # By name.
