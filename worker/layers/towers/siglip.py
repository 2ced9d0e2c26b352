"""SigLIP, under SmolVLM's connector and under Gemma 3's."""

import torch.nn.functional as F
from torch import Tensor

from shardline.kernels.elementwise.reference import rms_norm
from shardline.models.towers import held_inputs
from shardline.models.towers.siglip import Siglip
from shardline.worker.layers.context import BuildContext
from shardline.worker.layers.towers.vit import Patches, Vit, layer_norm, linear


class _SiglipEncoder(Vit):
    def __init__(self, build: BuildContext, tower: Siglip) -> None:
        super().__init__(build, tower)
        self._side = tower.side // tower.patch

    def _encode(self, patches: Patches) -> Tensor:
        """[tokens, the patches of one, hidden]"""
        held, (row, column) = self._held, patches.places.unbind(1)
        x = F.linear(patches.values.flatten(1), held["patches"].flatten(1), held["patches_bias"])
        x += held["positions"][row * self._side + column]
        for layer in self._layers:
            x = self._run_layer(x, layer, patches)
        return layer_norm(x, held, "norm").view(-1, self._merged, x.shape[1])

    def _own_columns(self, x: Tensor) -> Tensor:
        held = held_inputs(self._root, x.shape[1])
        return x[:, held.start : held.stop]


class SmolVlmEncoder(_SiglipEncoder):
    def __call__(self, patches: Patches) -> Tensor:
        return linear(self._own_columns(self._encode(patches).flatten(1)), self._held["projection"])[:, None]


class Gemma3Encoder(_SiglipEncoder):
    def __call__(self, patches: Patches) -> Tensor:
        pooled = self._encode(patches).mean(1)
        normed = rms_norm(pooled, self._held["pooled_norm"]).to(pooled.dtype)
        embeddings: Tensor = self._own_columns(normed) @ self._held["projection"]
        return embeddings[:, None]
