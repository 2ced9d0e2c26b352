"""Gemma 4's tower, whose layers are like its text model's: RMSNorms before and after, Q, K and V norms, and GeGLU."""

import torch
import torch.nn.functional as F
from torch import Tensor

from shardline.kernels.layouts import Norm
from shardline.models.towers import held_inputs
from shardline.models.towers.gemma4 import Gemma4Tower
from shardline.worker.layers.context import BuildContext
from shardline.worker.layers.towers.vit import Held, Patches, Vit, linear


class Gemma4Encoder(Vit):
    def __init__(self, build: BuildContext, tower: Gemma4Tower) -> None:
        super().__init__(build, tower)
        self._tower = tower

    def __call__(self, patches: Patches) -> Tensor:
        tower, held, places = self._tower, self._held, patches.places.flip(1)  # Columns come first.
        x = F.linear(patches.values.permute(0, 2, 3, 1).flatten(1), held["patches"])
        x += held["positions"][0, places[:, 0]] + held["positions"][1, places[:, 1]]
        angles = self._angles(places, tower.theta)
        cos_sin = torch.stack([angles.cos(), angles.sin()], 2)
        for layer in self._layers:
            x = self._run_layer(x, layer, patches, cos_sin)
        pooled = x.view(-1, self._merged, tower.hidden).mean(1).float() * tower.hidden**0.5
        if tower.standardises:
            pooled = (pooled - held["std_bias"]) * held["std_scale"]
        normed = F.rms_norm(pooled, [tower.hidden], eps=tower.norm_eps).to(x.dtype)
        own = held_inputs(self._root, tower.hidden)
        return linear(normed[:, own.start : own.stop], held["projection"])[:, None]

    def _run_layer(self, x: Tensor, held: Held, patches: Patches, cos_sin: Tensor | None = None) -> Tensor:
        qkv = self._split_heads(linear(_norm(x, held["pre_attention"]), held["qkv"]))
        qkv = F.rms_norm(qkv, [self._head_dim], eps=self._tower.norm_eps)
        qkv[:, 0] *= held["q_norm"].weight
        qkv[:, 1] *= held["k_norm"].weight
        x += _norm(self._attend(qkv, held, patches, cos_sin, 1.0), held["post_attention"])
        del qkv
        gate, up = linear(_norm(x, held["pre_mlp"]), held["gate_up"]).tensor_split(2, 1)
        output = self._group.sum_any(linear(F.gelu(gate, approximate="tanh").mul_(up), held["down"]))
        return x.add_(_norm(output, held["post_mlp"]))


def _norm(x: Tensor, norm: Norm) -> Tensor:
    return F.rms_norm(x, [x.shape[-1]], norm.weight, norm.eps)
