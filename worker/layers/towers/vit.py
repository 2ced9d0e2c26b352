"""What vision transformers share. Frames of any sizes are encoded together, as one flat run of patches."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from shardline.kernels.formats import DenseMatrix
from shardline.models.towers import Size, Tower
from shardline.worker.layers.context import BuildContext

Held = dict[str, Any]  # What Weights.declare returns.


class Patches(NamedTuple):
    """The patches of each token are together, row by row, and so are a frame's tokens."""

    values: Tensor  # [patches, 3, side, side], normalised, in the model's dtype.
    places: Tensor  # [patches, 2]: each one's row and column in its frame.
    starts: Tensor  # [frames + 1]
    grids: list[Size]  # Each frame's rows and columns of patches.


class Vit:
    def __init__(self, build: BuildContext, tower: Tower) -> None:
        root = build.spec.scope(build.shard, build.weights.inventory)
        self._ops, self._group, self._root = build.ops, build.group, root
        self._heads = build.shard.heads(tower.heads, tower.heads)[0]
        self._head_dim, self._merged = tower.head_dim, tower.merge**2
        self._held = build.weights.declare(tower.tensors(root))
        self._layers = [build.weights.declare(tower.layer_tensors(root, index)) for index in range(tower.layers)]

    def _run_layer(self, x: Tensor, held: Held, patches: Patches, cos_sin: Tensor | None = None) -> Tensor:
        """The usual layer, with LayerNorms and a plain MLP. It overwrites x."""
        qkv = self._split_heads(linear(layer_norm(x, held, "pre_attention"), held["qkv"]))
        x += self._attend(qkv, held, patches, cos_sin, self._head_dim**-0.5)
        del qkv
        inner = torch.ops.aten.gelu_(linear(layer_norm(x, held, "pre_mlp"), held["up"]), approximate="tanh")
        return x.add_(self._group.sum_any(linear(inner, held["down"])))

    def _split_heads(self, qkv: Tensor) -> Tensor:
        return qkv.view(len(qkv), 3, len(self._heads), self._head_dim)

    def _attend(self, qkv: Tensor, held: Held, patches: Patches, cos_sin: Tensor | None, scale: float) -> Tensor:
        """Up to the all-reduce of the output projection."""
        x = qkv[:, 0]
        if self._heads:
            if cos_sin is not None:
                self._ops.rotate_patches(qkv, cos_sin)
            x = self._ops.packed_attention(qkv, patches.starts, scale)
        return self._group.sum_any(linear(x.flatten(1), held["output"]))

    def _angles(self, places: Tensor, theta: float) -> Tensor:
        """[patches, 2, head_dim / 4]: each axis has a quarter of a head's dimensions in frequencies."""
        pairs = self._head_dim // 4
        return places[..., None] * (1 / theta ** (torch.arange(pairs, device=places.device) / pairs))


def linear(x: Tensor, matrix: DenseMatrix) -> Tensor:
    """Steps here have thousands of rows, where cuBLAS is as fast as our GEMMs and needs no tuning."""
    return F.linear(x, matrix.values, matrix.bias)


def layer_norm(x: Tensor, held: Held, role: str) -> Tensor:
    return F.layer_norm(x, x.shape[-1:], held[role].weight, held[f"{role}_bias"], held[role].eps)


def in_token_order(grid: Tensor, merge: int) -> Tensor:
    """[rows, columns, ...] of patches to [patches, ...], in the order of Patches."""
    rows, columns, *rest = grid.shape
    return grid.reshape(rows // merge, merge, columns // merge, merge, *rest).transpose(1, 2).flatten(0, 3)
