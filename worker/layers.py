"""Tensor-parallel layers. Each declares its own slices of the checkpoint.

A layer's output is this rank's part of a sum. The next layer completes it, so that the all-reduce, the residual add
and the norm can be one kernel.
"""

from dataclasses import dataclass

from torch import Tensor

from shardline.kernels.layouts import Batch, KVCache, Matrix, Norm, Rope
from shardline.kernels.ops import Ops
from shardline.model_spec import ModelSpec
from shardline.sharding import Shard
from shardline.worker.collectives import Group
from shardline.worker.weights import Weights


@dataclass(frozen=True)
class Rank:
    """What layers are built from."""

    spec: ModelSpec
    shard: Shard
    group: Group
    ops: Ops
    weights: Weights

    def norm(self, name: str, width: int) -> Norm:
        return Norm(self.weights.whole(f"{name}.weight", width, dummy_mean=1.0), self.spec.norm_eps)


class BlockEntry:
    """Where a block takes over from the last: the sum over ranks, the residual add and the norm."""

    def __init__(self, rank: Rank, norm: str) -> None:
        self._group, self._norm = rank.group, rank.norm(norm, rank.spec.hidden)

    def __call__(self, x: Tensor, residual: Tensor | None) -> tuple[Tensor, Tensor | None, Norm | None]:
        """The first arguments of a block's op. A lone rank leaves the norm to that op, which can fuse it."""
        if self._group.size == 1:
            return x, residual, self._norm
        return *self._group.reduce_add_norm(x, residual, self._norm), None


def split_outputs(rank: Rank, parts: dict[str, tuple[int, range]], bias: bool) -> Matrix:
    """Several projections of the hidden state as one. `parts` gives each one's width and the outputs held here."""
    weight = rank.weights.rows({f"{name}.weight": part for name, part in parts.items()}, rank.spec.hidden)
    return Matrix(weight, rank.weights.rows({f"{name}.bias": part for name, part in parts.items()}) if bias else None)


def split_inputs(rank: Rank, name: str, inputs: int, held: range, bias: bool) -> Matrix:
    """This rank's share of a projection back to the hidden size."""
    weight = rank.weights.columns(f"{name}.weight", (rank.spec.hidden, inputs), held)
    whole_bias = rank.weights.whole(f"{name}.bias", rank.spec.hidden) if bias else None
    return Matrix(weight, whole_bias if rank.group.rank == 0 else None)  # The sum must hold the bias once.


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

    def cache_shapes(self, block_size: int) -> list[tuple[int, int, int]]:
        """One block of each of KVCache's tensors."""
        return [(self._kv_heads, block_size, self._width)] * 2

    def __call__(
        self, x: Tensor, residual: Tensor | None, batch: Batch, cache: KVCache
    ) -> tuple[Tensor, Tensor]:
        x, residual = self._ops.norm_linear(*self._entry(x, residual), self._qkv)
        if self._kv_heads:
            q = self._ops.rope_and_cache(x, batch, cache, self._rope, self._q_norm, self._k_norm)
            x = self._ops.paged_attention(q, batch, cache, self._width**-0.5).flatten(1)
        return self._ops.linear(x, self._output), residual


class GatedMLP:
    def __init__(self, rank: Rank, name: str, norm: str) -> None:
        width, bias = (rank.spec.intermediate, rank.shard.intermediate), rank.spec.mlp_bias
        parts = {f"{name}.gate_proj": width, f"{name}.up_proj": width}
        self._ops, self._entry = rank.ops, BlockEntry(rank, norm)
        self._gate_up = split_outputs(rank, parts, bias)
        self._down = split_inputs(rank, f"{name}.down_proj", *width, bias)

    def __call__(self, x: Tensor, residual: Tensor | None) -> tuple[Tensor, Tensor]:
        return self._ops.gated_mlp(*self._entry(x, residual), self._gate_up, self._down)


class Embedding:
    def __init__(self, rank: Rank, name: str) -> None:
        self._ops, self._first_id = rank.ops, rank.shard.vocab.start
        self.weight = rank.weights.rows(
            {f"{name}.weight": (rank.spec.vocab, rank.shard.vocab)}, rank.spec.hidden
        )

    def __call__(self, token_ids: Tensor) -> Tensor:
        return self._ops.embed(token_ids, self.weight, self._first_id)


class Head:
    def __init__(self, rank: Rank, name: str, norm: str, tied: Embedding | None) -> None:
        spec = rank.spec
        self._ops, self._entry = rank.ops, BlockEntry(rank, norm)
        if tied:
            self._weight = tied.weight
            rank.weights.skip(f"{name}.weight")
        else:
            self._weight = rank.weights.rows({f"{name}.weight": (spec.vocab, rank.shard.vocab)}, spec.hidden)

    def normalise(self, x: Tensor, residual: Tensor | None) -> Tensor:
        x, residual, norm = self._entry(x, residual)
        return x if norm is None else self._ops.add_rms_norm(x, residual, norm)[0]

    def logits(self, hidden: Tensor) -> Tensor:
        """For this rank's run of the vocabulary."""
        return self._ops.linear(hidden, Matrix(self._weight))


def _times(heads: range, width: int) -> range:
    return range(heads.start * width, heads.stop * width)
