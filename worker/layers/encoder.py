"""A rank's encoder. Ranks split its heads and its MLPs."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from shardline.kernels.ops import Ops
from shardline.models.encoder import EncoderAttention
from shardline.models.sharding import Shard
from shardline.models.spec import ModelSpec
from shardline.worker.collectives import Group
from shardline.worker.loading.weights import Weights


class PackedBatch(NamedTuple):
    """Whole sequences, end to end, and then padding."""

    token_ids: Tensor  # [tokens], as are the next two.
    positions: Tensor
    token_types: Tensor
    starts: Tensor  # [sequences + 1]: sequence i owns tokens starts[i] to starts[i + 1].


class EncoderModel:
    def __init__(self, spec: ModelSpec, shard: Shard, group: Group, ops: Ops, weights: Weights) -> None:
        mixer, inventory = spec.layers[0].mixer, weights.inventory
        assert spec.encoder and spec.pooler and isinstance(mixer, EncoderAttention)
        self._ops, self._group, self._mode, self._head_dim = ops, group, spec.pooler.mode, mixer.head_dim
        root = spec.scope(shard, inventory)
        body = spec.encoder.body(root)
        self._outer = weights.declare(spec.tensors(root))
        self._layers = [
            [weights.declare(each.tensors(body.within(f"encoder.layer.{index}"))) for each in (layer.mixer, layer.ffn)]
            for index, layer in enumerate(spec.layers)
        ]
        inventory.skip(f"{body.prefix}embeddings.position_ids", f"{body.prefix}embeddings.token_type_ids")
        for module in (*spec.skipped, f"{body.prefix}pooler", "classifier"):
            inventory.skip_module(module)

    def forward(self, batch: PackedBatch) -> Tensor:
        """[sequences, width] in float32: embeddings, or the logits of scores."""
        outer = self._outer
        places = F.embedding(batch.positions, outer["position"]) + F.embedding(batch.token_types, outer["token_type"])
        x = self._ops.add_layer_norm(
            F.embedding(batch.token_ids, outer["word"]), places, outer["norm"], outer["norm_bias"]
        )
        for attention, mlp in self._layers:
            x = self._add_output(attention, self._attend(_linear(x, attention["first"]), batch.starts), x)
            x = self._add_output(mlp, F.gelu(_linear(x, mlp["first"])), x)
        pooled = self._ops.pool_tokens(x, batch.starts, self._mode)
        if "classifier" not in outer:
            return pooled
        pooled = torch.tanh(F.linear(pooled, outer["dense"], outer["dense_bias"]))
        return F.linear(pooled, outer["classifier"], outer["classifier_bias"])

    def _attend(self, qkv: Tensor, starts: Tensor) -> Tensor:
        if not qkv.shape[1]:  # This rank has no heads.
            return qkv
        by_head = qkv.view(len(qkv), 3, -1, self._head_dim)
        return self._ops.packed_attention(by_head, starts, self._head_dim**-0.5).flatten(1)

    def _add_output(self, sublayer: dict[str, Any], x: Tensor, residual: Tensor) -> Tensor:
        output = self._group.all_reduce(_linear(x, sublayer["second"]), None, None)[0]
        return self._ops.add_layer_norm(output, residual, sublayer["norm"], sublayer["norm_bias"])


def _linear(x: Tensor, matrix: Any) -> Tensor:
    """BLAS adds the bias in its epilogue, and has nothing to compile."""
    return F.linear(x, matrix.values, matrix.bias)
