"""Saving the residual stream at a few layers, for a draft model."""

import torch
from torch import Tensor

from shardline.kernels.layouts import Norm
from shardline.worker.layers.context import BuildContext
from shardline.worker.layers.residual import AllReduceAddNorm, HiddenStates


class Taps:
    def __init__(self, build: BuildContext) -> None:
        spec, weights = build.spec, build.weights
        self._layers, self._hidden = spec.draft.taps if spec.draft else (), spec.hidden
        self.reads_output = len(spec.layers) in self._layers  # The last layer must then compute every token.
        # The inputs of the tapped layers in the last pass, side by side: [tokens or more, taps * hidden].
        self.features = torch.empty(0, len(self._layers) * spec.hidden, dtype=weights.dtype, device=weights.device)

    def allocate(self, tokens: int) -> None:
        self.features = self.features.new_zeros(tokens, self.features.shape[1])

    def at(self, layer: int, norm: AllReduceAddNorm) -> AllReduceAddNorm:
        """What stands for the first norm of a layer, or after the last for the model's final norm."""
        starts = [place * self._hidden for place, each in enumerate(self._layers) if each == layer]
        return _TappedNorm(norm, self, starts) if starts else norm


class _TappedNorm(AllReduceAddNorm):
    """It copies the stream at once, since the layer may add to it in place."""

    def __init__(self, norm: AllReduceAddNorm, taps: Taps, starts: list[int]) -> None:
        self._inner, self._taps, self._starts = norm, taps, starts

    def __call__(self, states: HiddenStates) -> tuple[Tensor, Tensor | None, Norm | None]:
        normed, stream = self._inner.complete(states)
        for start in self._starts:
            self._taps.features[: len(stream), start : start + stream.shape[1]] = stream
        return normed, stream, None
