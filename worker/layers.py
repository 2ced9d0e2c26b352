"""Tensor-parallel layers. Each declares its own slices of the checkpoint.

A layer's output is this rank's part of a sum. The next layer completes it, so that the all-reduce, the residual add
and the norm can be one kernel.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from shardline.kernels.layouts import Batch, KVCache, Matrix, Norm, Rope
from shardline.kernels.ops import Ops
from shardline.model_spec import ModelSpec
from shardline.sharding import Shard
from shardline.worker.collectives import Group
from shardline.worker.loading.inventory import Part
from shardline.worker.weights import Weights


@dataclass(frozen=True)
class Rank:
    """What layers are built from."""

    spec: ModelSpec
    shard: Shard
    group: Group
    ops: Ops
    weights: Weights
    fp8_cache: bool = False

    @property
    def dummy_output_gain(self) -> float:
        """Of a block's last projection, small enough that all blocks together do not drown the embedding.

        Attention averages tokens, so with larger ones they all drift to one direction and choose the same experts.
        """
        return float((2 * self.spec.layers) ** -0.5)

    def norm(self, name: str, width: int) -> Norm:
        return Norm(self.weights.whole(f"{name}.weight", width, dummy_deviation=0), self.spec.norm_eps)


class BlockEntry:
    """Where a block takes over from the last: the sum over ranks, the residual add and the norm."""

    def __init__(self, rank: Rank, norm: str) -> None:
        self._group, self._norm = rank.group, rank.norm(norm, rank.spec.hidden)

    def __call__(self, x: Tensor, residual: Tensor | None) -> tuple[Tensor, Tensor | None, Norm | None]:
        return self._group.all_reduce(x, residual, self._norm)


def split_outputs(rank: Rank, parts: dict[str, tuple[int, range]], bias: bool) -> Matrix:
    """Several projections of the hidden state as one. `parts` gives each one's width and the outputs held here."""
    hidden, weights = rank.spec.hidden, rank.weights
    matrix = weights.matrix(
        [Part(f"{name}.weight", (outputs, hidden), held, range(hidden)) for name, (outputs, held) in parts.items()]
    )
    biases = {f"{name}.bias": part for name, part in parts.items()}
    return matrix._replace(bias=weights.rows(biases) if bias else None)


def split_inputs(rank: Rank, name: str, inputs: int, held: range, bias: bool) -> Matrix:
    """This rank's share of a projection back to the hidden size."""
    hidden, weights = rank.spec.hidden, rank.weights
    matrix = weights.matrix([Part(f"{name}.weight", (hidden, inputs), range(hidden), held)], rank.dummy_output_gain)
    whole_bias = weights.whole(f"{name}.bias", hidden) if bias else None
    return matrix._replace(bias=whole_bias if rank.group.rank == 0 else None)  # The sum must hold the bias once.


def mlp_matrices(rank: Rank, name: str, width: int, held: range) -> tuple[Matrix, Matrix]:
    """Gate and up; down."""
    parts, bias = {f"{name}.gate_proj": (width, held), f"{name}.up_proj": (width, held)}, rank.spec.mlp_bias
    return split_outputs(rank, parts, bias), split_inputs(rank, f"{name}.down_proj", width, held, bias)


class Attention:
    def __init__(self, rank: Rank, name: str, norm: str, rope: Rope) -> None:
        spec, width = rank.spec, rank.spec.head_dim
        queries = (spec.heads * width, _times(rank.shard.heads, width))
        keys = (spec.kv_heads * width, _times(rank.shard.kv_heads, width))
        parts = {f"{name}.q_proj": queries, f"{name}.k_proj": keys, f"{name}.v_proj": keys}
        self._ops, self._rope = rank.ops, rope
        self._kv_heads, self._width = len(rank.shard.kv_heads), width
        self._entry = BlockEntry(rank, norm)
        self._qkv = split_outputs(rank, parts, spec.qkv_bias)
        self._q_norm = rank.norm(f"{name}.q_norm", width) if spec.qk_norm else None
        self._k_norm = rank.norm(f"{name}.k_norm", width) if spec.qk_norm else None
        self._output = split_inputs(rank, f"{name}.o_proj", *queries, spec.output_bias)
        self._cache_dtype = torch.float8_e4m3fn if rank.fp8_cache else rank.weights.dtype
        self._device = rank.weights.device
        self._cache_scales = []
        for kind in "kv":
            spellings = (f"{kind}_scale", f"{kind}_proj.{kind}_scale", f"{kind}_proj.output_scale", "kv_scale")
            names = [f"{name}.{spelling}" for spelling in spellings]
            rank.weights.inventory.skip(*names, f"{name}.q_scale", f"{name}.prob_scale")
            if rank.fp8_cache:
                self._cache_scales.append(rank.weights.scale(*names))

    def new_cache(self, blocks: int, block_size: int) -> KVCache:
        shape = (blocks, self._kv_heads, block_size, self._width)
        keys, values = (torch.empty(shape, dtype=self._cache_dtype, device=self._device) for _ in "kv")
        return KVCache(keys, values, *(scale.value for scale in self._cache_scales))

    def __call__(self, x: Tensor, residual: Tensor | None, batch: Batch, cache: KVCache) -> tuple[Tensor, Tensor]:
        x, residual = self._ops.norm_linear(*self._entry(x, residual), self._qkv)
        if self._kv_heads:
            q = self._ops.rope_and_cache(x, batch, cache, self._rope, self._q_norm, self._k_norm)
            x = self._ops.paged_attention(q, batch, cache, self._width**-0.5).flatten(1)
        return self._ops.linear(x, self._output), residual


class GatedMLP:
    def __init__(self, rank: Rank, name: str, norm: str) -> None:
        self._ops, self._entry = rank.ops, BlockEntry(rank, norm)
        self._matrices = mlp_matrices(rank, name, rank.spec.intermediate, rank.shard.intermediate)

    def __call__(self, x: Tensor, residual: Tensor | None, batch: Batch) -> tuple[Tensor, Tensor]:
        return self._ops.gated_mlp(*self._entry(x, residual), *self._matrices)


class Embedding:
    def __init__(self, rank: Rank, name: str) -> None:
        self._ops, self._first_id = rank.ops, rank.shard.vocab.start
        spec = rank.spec
        self.weight = rank.weights.rows(
            {f"{name}.weight": (spec.vocab, rank.shard.vocab)},
            spec.hidden,
            dummy_deviation=spec.hidden**-0.5
            if spec.tied_embeddings
            else 1.0,  # As the head, it must give mild logits.
        )

    def __call__(self, token_ids: Tensor) -> Tensor:
        return self._ops.embed(token_ids, self.weight, self._first_id)


class Head:
    def __init__(self, rank: Rank, name: str, norm: str, tied: Embedding | None) -> None:
        spec = rank.spec
        self._ops, self._entry = rank.ops, BlockEntry(rank, norm)
        if tied:
            self._matrix = Matrix(tied.weight)
            rank.weights.inventory.skip_module(name)
        else:
            part = Part(f"{name}.weight", (spec.vocab, spec.hidden), rank.shard.vocab, range(spec.hidden))
            self._matrix = rank.weights.matrix([part], quantisable=False)

    def normalise(self, x: Tensor, residual: Tensor | None) -> Tensor:
        x, residual, norm = self._entry(x, residual)
        return x if norm is None else self._ops.add_rms_norm(x, residual, norm)[0]

    def logits(self, hidden: Tensor) -> Tensor:
        """For this rank's run of the vocabulary."""
        return self._ops.linear(hidden, self._matrix)


def _times(heads: range, width: int) -> range:
    return range(heads.start * width, heads.stop * width)
