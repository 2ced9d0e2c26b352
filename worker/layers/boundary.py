"""What crosses a cut between pipeline stages, in buffers that graphs can hold."""

import torch
from torch import Tensor

from shardline.models.sharding import split
from shardline.models.stages import shared_top_k, taps_before
from shardline.worker.layers.context import BuildContext
from shardline.worker.layers.residual import HiddenStates
from shardline.worker.layers.taps import Taps


class Boundary:
    """Each rank passes on only its share of the residual stream's columns.

    With zeros around it, that share is a partial sum like the embedding's, and the next stage's first all-reduce joins
    the shares.
    """

    def __init__(self, build: BuildContext, taps: Taps, cut: int, tokens: int) -> None:
        """`cut` is the first layer after it, and `tokens` the most in a step."""
        shard, device = build.shard, build.weights.device
        columns = split(build.spec.hidden, shard.ranks, 8)[shard.rank]
        self._columns = slice(columns.start, columns.stop)
        self._stream = torch.zeros(tokens, len(columns), dtype=build.weights.dtype, device=device)
        top_k = shared_top_k(build.spec, cut)
        self._top_k_slots = torch.zeros(tokens, top_k, dtype=torch.int32, device=device) if top_k else None
        self._taps, hidden = taps, build.spec.hidden
        self._features = [
            (slice(place * hidden, (place + 1) * hidden), self._stream.new_zeros(tokens, hidden))
            for place in taps_before(build.spec, cut)
        ]
        buffers = (self._stream, self._top_k_slots, *(buffer for _, buffer in self._features))
        self.buffers = [each for each in buffers if each is not None]  # Each [tokens, any].

    def write(self, stream: Tensor, states: HiddenStates) -> None:
        self._stream[: len(stream)] = stream[:, self._columns]
        if self._top_k_slots is not None and states.top_k_slots is not None:
            self._top_k_slots[: len(stream)] = states.top_k_slots
        for columns, buffer in self._features:
            buffer[: len(stream)] = self._taps.features[: len(stream), columns]

    def read(self, x: Tensor) -> HiddenStates:
        """Overwrites x, [tokens, hidden]."""
        for columns, buffer in self._features:
            self._taps.features[: len(x), columns] = buffer[: len(x)]
        # Not a copy: a programmatic dependent launch may follow, and that needs a kernel.
        x.zero_()[:, self._columns].add_(self._stream[: len(x)])
        return HiddenStates(x, None, None if self._top_k_slots is None else self._top_k_slots[: len(x)])
