"""Tensor-parallel layers. Each declares its own slices of the checkpoint and reduces its own output.

A block takes the last block's output and the residual stream, and adds the two itself, inside its norm.
"""

from dataclasses import dataclass

from torch import Tensor

from shardline.kernels.layouts import Batch, KVCache, Norm, Rope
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


class ColumnLinear:
    """Norms the residual stream, then computes this rank's outputs of several projections as one."""

    def __init__(
        self, rank: Rank, norm: str, parts: dict[str, tuple[int, range]], bias: bool, gated: bool
    ) -> None:
        """`parts` gives each projection's full width and the outputs held here."""
        hidden = rank.spec.hidden
        self._ops, self._gated = rank.ops, gated
        self._norm = rank.norm(norm, hidden)
        self._weight = rank.weights.rows({f"{name}.weight": part for name, part in parts.items()}, hidden)
        self._bias = (
            rank.weights.rows({f"{name}.bias": part for name, part in parts.items()}) if bias else None
        )

    def __call__(self, x: Tensor, residual: Tensor | None) -> tuple[Tensor, Tensor]:
        return self._ops.norm_linear(x, residual, self._norm, self._weight, self._bias, self._gated)


class RowLinear:
    """Projects this rank's inputs back to the hidden size, and sums over the ranks."""

    def __init__(self, rank: Rank, name: str, inputs: int, held: range, bias: bool) -> None:
        self._ops, self._group = rank.ops, rank.group
        self._weight = rank.weights.columns(f"{name}.weight", (rank.spec.hidden, inputs), held)
        whole_bias = rank.weights.whole(f"{name}.bias", rank.spec.hidden) if bias else None
        self._bias = whole_bias if rank.group.rank == 0 else None  # The sum must hold it once.

    def __call__(self, x: Tensor) -> Tensor:
        return self._group.all_reduce(self._ops.linear(x, self._weight, self._bias))


class Attention:
    def __init__(self, rank: Rank, name: str, norm: str, rope: Rope) -> None:
        spec, width = rank.spec, rank.spec.head_dim
        queries = (spec.heads * width, _times(rank.shard.heads, width))
        keys = (spec.kv_heads * width, _times(rank.shard.kv_heads, width))
        parts = {f"{name}.q_proj": queries, f"{name}.k_proj": keys, f"{name}.v_proj": keys}
        self._ops, self._rope = rank.ops, rope
        self._kv_heads, self._width = len(rank.shard.kv_heads), width
        self._qkv = ColumnLinear(rank, norm, parts, spec.qkv_bias, gated=False)
        self._q_norm = rank.norm(f"{name}.q_norm", width) if spec.qk_norm else None
        self._k_norm = rank.norm(f"{name}.k_norm", width) if spec.qk_norm else None
        self._output = RowLinear(rank, f"{name}.o_proj", *queries, spec.output_bias)

    def cache_shapes(self, block_size: int) -> list[tuple[int, int, int]]:
        """One block of each of KVCache's tensors."""
        return [(self._kv_heads, block_size, self._width)] * 2

    def __call__(
        self, x: Tensor, residual: Tensor | None, batch: Batch, cache: KVCache
    ) -> tuple[Tensor, Tensor]:
        x, residual = self._qkv(x, residual)
        if self._kv_heads:
            q = self._ops.rope_and_cache(x, batch, cache, self._rope, self._q_norm, self._k_norm)
            x = self._ops.paged_attention(q, batch, cache, self._width**-0.5).flatten(1)
        return self._output(x), residual


class GatedMLP:
    def __init__(self, rank: Rank, name: str, norm: str) -> None:
        width, bias = (rank.spec.intermediate, rank.shard.intermediate), rank.spec.mlp_bias
        parts = {f"{name}.gate_proj": width, f"{name}.up_proj": width}
        self._gate_up = ColumnLinear(rank, norm, parts, bias, gated=True)
        self._down = RowLinear(rank, f"{name}.down_proj", *width, bias)

    def __call__(self, x: Tensor, residual: Tensor | None) -> tuple[Tensor, Tensor]:
        x, residual = self._gate_up(x, residual)
        return self._down(x), residual


class Embedding:
    def __init__(self, rank: Rank, name: str) -> None:
        self._ops, self._group, self._first_id = rank.ops, rank.group, rank.shard.vocab.start
        self.weight = rank.weights.rows(
            {f"{name}.weight": (rank.spec.vocab, rank.shard.vocab)}, rank.spec.hidden
        )

    def __call__(self, token_ids: Tensor) -> Tensor:
        return self._group.all_reduce(self._ops.embed(token_ids, self.weight, self._first_id))


class Head:
    def __init__(self, rank: Rank, name: str, norm: str, tied: Embedding | None) -> None:
        spec = rank.spec
        self._ops = rank.ops
        self._norm = rank.norm(norm, spec.hidden)
        if tied:
            self._weight = tied.weight
            rank.weights.skip(f"{name}.weight")
        else:
            self._weight = rank.weights.rows({f"{name}.weight": (spec.vocab, rank.shard.vocab)}, spec.hidden)

    def normalise(self, x: Tensor, residual: Tensor | None) -> Tensor:
        return self._ops.add_rms_norm(x, residual, self._norm)[0]

    def logits(self, hidden: Tensor) -> Tensor:
        """For this rank's run of the vocabulary."""
        return self._ops.linear(hidden, self._weight, None)


def _times(heads: range, width: int) -> range:
    return range(heads.start * width, heads.stop * width)
