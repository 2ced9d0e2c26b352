"""One request as the scheduler knows it."""

import sys
from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from hashlib import sha256
from itertools import count
from typing import NamedTuple

from shardline.contracts.sampling import Sampling
from shardline.coordinator.engine.interface import FinishReason, Image, TokenLogprobs

NOT_RUNNING = sys.maxsize
ALL_SCORED = sys.maxsize
_arrivals = count()


class Losses(NamedTuple):
    """A count of the gangs lost while they ran a request, since that request last made real progress."""

    in_a_row: int = 0
    alone: int = 0  # Of those, how many ran nothing else.
    length: int = 0  # The request's tokens at the latest.


@dataclass(slots=True)
class Holding:
    """A request's blocks in one cache group."""

    blocks: list[int]
    # In runs of a block's positions:
    first: int = 0  # Where they start.
    published: int = 0  # Up to where they have been offered to the prefix cache.


class Request:
    """`tokens` holds only what results have confirmed, while `computed` runs ahead with the plan."""

    def __init__(
        self, prompt: Sequence[int], sampling: Sampling, cache_salt: bytes = b"", id: str = "", client: int = 0
    ) -> None:
        """Requests share prefix blocks only if their `client` and their `cache_salt` are the same."""
        self.id = id
        self.client = client
        self.weight = 1.0  # Of its client's share.
        self.is_streamed = False  # Whether its client sees the gaps between its tokens.
        self.sampling = sampling
        self.arrival = next(_arrivals)
        self.tokens = array("I", prompt)
        self.tokens.extend(sampling.resumed_tokens)
        self.prompt_length = len(prompt)
        self.images: tuple[Image, ...] = ()
        self.rope_shift = 0  # As in worker.proto.
        self.max_length = len(prompt) + sampling.max_tokens
        self.logprobs: list[TokenLogprobs] | None = None if sampling.logprobs is None else []
        self.prompt_logprobs: list[TokenLogprobs] | None = None if sampling.prompt_logprobs is None else []
        # The first position whose logits the prompt's logprobs still need.
        self.first_unscored = ALL_SCORED if sampling.prompt_logprobs is None or len(prompt) == 1 else 0
        self.finish_reason: FinishReason | None = None
        self.grammar_failure: str | None = None
        self.not_finite = False
        self.pooled = b""  # A pooling model's result.
        self.cached_tokens: int | None = None  # Prompt tokens that the cache supplied at first admission.
        self.scheduled_at = 0.0  # Of the first admission, on time.monotonic(). Only metrics read it.
        self.losses = Losses()
        # While it waits:
        self.passed = 0  # The later requests of its client that have started.
        self.load_id: int | None = None  # Of the transfer that is bringing its prefix from the host KV cache.
        self.loads = self.loaded_tokens = 0
        self.queued_in_step = 0
        self.queued_at = self.deadline = 0  # On the clock of prompt_order.py.

        # The serial of the plan that added the row. Results of earlier ones belong to a row that was dropped.
        self.added_in_step = NOT_RUNNING
        self.row = -1
        self.slice_end = 0  # The length from which it gives way to a client with nothing running.
        self.matcher: int | None = None  # Its slot in the scheduler's MatcherPool, kept through a preemption.
        self.adapter_slot: int | None = None  # Likewise, in its AdapterPool.
        self.holdings: dict[object, Holding] = {}  # By cache group.
        self.reserved = 0  # The positions for which every block table has blocks.
        self.computed = 0  # The positions with KV after the steps in flight, if these keep no draft and draw no stop.
        # The block edges from which later requests are likely to go on, so that a state or a window there is kept.
        self.resume_points: list[int] = []

        # Were prefixes shared between clients, one could tell from `cached_tokens` what another had sent.
        self.root_key = sha256(client.to_bytes(4, "big") + cache_salt).digest()
        self.is_salted = bool(cache_salt)
        if sampling.adapter:  # Its KV is its own, and a router that took it for the base model's would be misled.
            self.root_key, self.is_salted = sha256(b"lora" + sampling.adapter.digest + self.root_key).digest(), True
        self._block_keys: list[bytes] = []

    @property
    def ended(self) -> bool:
        return self.finish_reason is not None or self.not_finite or self.grammar_failure is not None

    @property
    def blocks(self) -> list[int]:
        return [block for held in self.holdings.values() for block in held.blocks]

    @property
    def longest_whole_run(self) -> int:
        """The most tokens that must be in one chunk."""
        return max((image.tokens for image in self.images if image.bidirectional), default=0) if self.images else 0

    def set_images(self, images: tuple[Image, ...]) -> None:
        self.images, self.rope_shift = images, sum(image.positions - image.tokens for image in images)

    def images_within(self, start: int, stop: int) -> Sequence[Image]:
        first = bisect_right(self.images, start, key=lambda image: image.end)
        return self.images[first : bisect_left(self.images, stop, key=lambda image: image.start)]

    def image_cut_at(self, end: int) -> Image | None:
        """The image that forbids a chunk to end there, if any."""
        return next((image for image in self.images_within(end, end) if image.bidirectional), None)

    def without_cut_image(self, start: int, tokens: int) -> int:
        """How many tokens a chunk keeps."""
        cut = self.image_cut_at(start + tokens)
        return max(0, cut.start - start) if cut else tokens

    def content(self, start: int, stop: int) -> bytes:
        """What tells a run of tokens from others after the same prefix. All images have the same token id."""
        content = self.tokens[start:stop].tobytes()
        for image in self.images_within(start, stop) if self.images else ():
            content += image.start.to_bytes(4) + image.digest
        return content

    def block_keys(self, start: int, stop: int, block_size: int, lookahead: int) -> Iterator[bytes]:
        """The keys of these full blocks, hashed on demand. Each covers all tokens up to `lookahead` past its end."""
        keys = self._block_keys
        yield from keys[start:stop]
        key = keys[-1] if keys else self.root_key
        for index in range(len(keys), stop):
            content = self.content(index * block_size, (index + 1) * block_size + lookahead)
            keys.append(key := sha256(key + content).digest())
            if index >= start:
                yield key


def queue_order(request: Request) -> tuple[int, int]:
    return request.sampling.priority, request.arrival
