"""The tower of Qwen3-VL and of Qwen3.5 onwards."""

import torch
import torch.nn.functional as F
from torch import Tensor

from shardline.models.towers import Size
from shardline.models.towers.qwen import QwenTower
from shardline.worker.layers.context import BuildContext
from shardline.worker.layers.towers.vit import Patches, Vit, in_token_order, layer_norm, linear


class QwenEncoder(Vit):
    def __init__(self, build: BuildContext, tower: QwenTower) -> None:
        super().__init__(build, tower)
        self._tower = tower
        build.weights.after_loading(self._cut_biases)

    def __call__(self, patches: Patches) -> Tensor:
        tower, held = self._tower, self._held
        repeated = patches.values[:, :, None].expand(-1, -1, tower.time_steps, -1, -1)
        x = F.linear(repeated.flatten(1), held["patches"].flatten(1), held["patches_bias"])
        x += torch.cat([self._positions(grid) for grid in patches.grids])
        angles = self._angles(patches.places, tower.theta).flatten(1)
        cos_sin = torch.stack([angles.cos(), angles.sin()], 1)[:, None]
        outputs = x.new_empty(len(x) // self._merged, tower.outputs, self._root.hidden)
        for index, layer in enumerate(self._layers):
            x = self._run_layer(x, layer, patches, cos_sin)
            if index in tower.deepstack:
                merger = 1 + tower.deepstack.index(index)
                outputs[:, merger] = self._merge(x, merger)
        outputs[:, 0] = self._merge(x, 0)
        return outputs

    def _positions(self, grid: Size) -> Tensor:
        table, side = self._held["positions"], self._tower.table_side
        square = table.float().view(1, side, side, -1).permute(0, 3, 1, 2)
        stretched = F.interpolate(square, grid, mode="bilinear", align_corners=True).to(table.dtype)
        return in_token_order(stretched[0].permute(1, 2, 0), self._tower.merge)

    def _merge(self, x: Tensor, merger: int) -> Tensor:
        """The last merger norms each patch, and DeepStack's norm a token's patches together."""
        held, tokens = self._held, len(x) // self._merged
        normed = layer_norm(x.view(tokens, -1) if merger else x, held, f"{merger}.norm")
        return linear(F.gelu(linear(normed.view(tokens, -1), held[f"{merger}.up"])), held[f"{merger}.down"])

    def _cut_biases(self) -> None:
        for layer in self._layers:
            by_head = layer["whole_qkv_bias"].view(3, self._tower.heads, -1)
            layer["qkv"] = layer["qkv"]._replace(bias=by_head[:, self._heads.start : self._heads.stop].flatten())
