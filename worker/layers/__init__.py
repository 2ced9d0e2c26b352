"""Tensor-parallel layers. Each declares its own slices of the checkpoint.

A layer's output is this rank's part of a sum. The next layer completes it, so that the all-reduce, the residual add
and the norm can be one kernel.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from shardline.checkpoint.inventory import Part, projection
from shardline.kernels.formats import Matrix
from shardline.kernels.layouts import Batch, Cache, Entries, KVCache, Norm, Output, Rope
from shardline.kernels.ops import Ops
from shardline.models.sharding import Shard, head_rows
from shardline.models.spec import ModelSpec
from shardline.worker.collectives import Group
from shardline.worker.loading.weights import Weights


@dataclass(frozen=True)
class Rank:
    """What layers are built from."""

    spec: ModelSpec
    shard: Shard
    group: Group
    ops: Ops
    weights: Weights
    fp8_cache: bool = False
    drafts: bool = False  # Build the checkpoint's multi-token-prediction head too.

    @property
    def dummy_output_gain(self) -> float:
        """Of a block's last projection, small enough that all blocks together do not drown the embedding.

        Attention averages tokens, so with larger ones they all drift to one direction and choose the same experts.
        """
        return float((2 * self.spec.layers) ** -0.5)

    @property
    def block_output(self) -> Output:
        """The form of a block's output. An all-reduce takes whole outputs, and a post-norm precedes the add."""
        if self.group.size > 1:
            return Output.WHOLE
        return Output.PARTIALS if self.spec.sandwich_norms else Output.RESIDUAL

    def norm(self, name: str, width: int, eps: float | None = None, dummy_deviation: float = 0) -> Norm:
        gain = self.weights.whole(f"{name}.weight", width, dummy_deviation=dummy_deviation)
        return Norm(gain, eps or self.spec.norm_eps)


Stream = tuple[Tensor, Tensor | None]  # A block's output, and the residual that it has yet to be added to.


class AttentionBlock(Protocol):
    def new_cache(self, blocks: int, block_size: int) -> Cache: ...

    def __call__(self, x: Tensor, residual: Tensor | None, batch: Batch, cache: Cache) -> Stream:
        """Caches all tokens, and returns the batch's `wanted` ones if it names any."""


FeedForward = Callable[[Tensor, Tensor | None, Batch], Stream]


class BlockEntry:
    """Where a block takes over from the last: the sum over ranks, the residual add and the norm.

    A `closing` norm is the last block's, and comes between the sum and the add.
    """

    def __init__(self, rank: Rank, norm: str, closing: str | None = None, dummy_deviation: float = 0) -> None:
        self._ops, self._group = rank.ops, rank.group
        self._norm = rank.norm(norm, rank.spec.hidden, dummy_deviation=dummy_deviation)
        # A closing norm undoes `dummy_output_gain`, and magnifies what all tokens have in common.
        self._closing = BlockEntry(rank, closing, dummy_deviation=rank.dummy_output_gain**2) if closing else None

    def __call__(self, x: Tensor, residual: Tensor | None) -> tuple[Tensor, Tensor | None, Norm | None]:
        """Returns the first arguments of the block's op, which does what is left to do."""
        if self._closing:
            return self._closing.complete(x, None)[0], residual, self._norm
        return self._group.all_reduce(x, residual, self._norm)

    def complete(self, x: Tensor, residual: Tensor | None) -> tuple[Tensor, Tensor]:
        """Leaves nothing to do. Returns (normed, summed)."""
        x, residual, norm = self(x, residual)
        if norm:
            return self._ops.add_rms_norm(x, residual, norm)
        assert residual is not None
        return x, residual


class CacheFormat:
    """The dtype of a layer's pages, and for FP8 the checkpoint's scale of each of `kinds`: "k" and perhaps "v"."""

    def __init__(self, rank: Rank, name: str, kinds: str) -> None:
        weights = rank.weights
        self._dtype, self._device = torch.float8_e4m3fn if rank.fp8_cache else weights.dtype, weights.device
        self._scales = []
        for kind in "kv":
            spellings = (f"{kind}_scale", f"{kind}_proj.{kind}_scale", f"{kind}_proj.output_scale", "kv_scale")
            names = [f"{name}.{spelling}" for spelling in spellings]
            weights.inventory.skip(*names, f"{name}.q_scale", f"{name}.prob_scale")
            if rank.fp8_cache and kind in kinds:
                self._scales.append(weights.scale(*names))

    @property
    def scales(self) -> list[float]:
        return [scale.value for scale in self._scales]

    def pages(self, *shape: int) -> Tensor:
        return torch.empty(shape, dtype=self._dtype, device=self._device)


def split_outputs(rank: Rank, parts: dict[str, tuple[int, range]], bias: bool) -> Matrix:
    """Several projections of the hidden state as one. `parts` gives each one's width and the outputs held here."""
    matrix = rank.weights.matrix([projection(name, rank.spec.hidden, *part) for name, part in parts.items()])
    biases = {f"{name}.bias": part for name, part in parts.items()}
    return matrix._replace(bias=rank.weights.rows(biases) if bias else None)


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


def keep_wanted(batch: Batch, x: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
    if batch.logits_indices is None:
        return x, residual
    return x.index_select(0, batch.logits_indices), residual.index_select(0, batch.logits_indices)


def _as_decodes(batch: Batch) -> Batch:
    """Each entry attends with its last token alone."""
    rows, starts = batch.entries
    one_each = torch.arange(len(starts), dtype=starts.dtype, device=starts.device)
    return batch._replace(entries=Entries(rows, one_each), max_chunks=0)


class Attention:
    _sinks: tuple[Tensor | None, Tensor | None] = (None, None)

    def __init__(self, rank: Rank, name: str, entry: BlockEntry, rope: Rope) -> None:
        spec, shard, width = rank.spec, rank.shard, rank.spec.head_dim
        self._ops, self._entry, self._rope, self._format = rank.ops, entry, rope, CacheFormat(rank, name, "kv")
        self._kv_heads, self._widths, self._scale = len(shard.kv_heads), (width, spec.value_dim), width**-0.5
        keys_and_values = (head_rows(spec.kv_heads, shard.kv_heads, each) for each in self._widths)
        self._qkv = self._projections(rank, name, [head_rows(spec.heads, shard.heads, width), *keys_and_values])
        self._block_output = rank.block_output
        self._q_norm = rank.norm(f"{name}.q_norm", width) if spec.qk_norm else None
        self._k_norm = rank.norm(f"{name}.k_norm", width) if spec.qk_norm else None
        mixed = head_rows(spec.heads, shard.heads, spec.value_dim)
        self._output = split_inputs(rank, f"{name}.o_proj", *mixed, spec.output_bias)

    def new_cache(self, blocks: int, block_size: int) -> KVCache:
        keys, values = (self._format.pages(blocks, self._kv_heads, block_size, width) for width in self._widths)
        key_scale, value_scale = self._format.scales or (1.0, 1.0)
        return KVCache(keys, values, key_scale, value_scale, *self._sinks)

    def __call__(self, x: Tensor, residual: Tensor | None, batch: Batch, cache: Cache) -> Stream:
        assert isinstance(cache, KVCache)
        x, residual = self._ops.norm_linear(*self._entry(x, residual), self._qkv, Output.PARTIALS)
        if self._kv_heads:
            x = self._ops.rope_and_cache(x, batch, cache, self._rope, self._q_norm, self._k_norm)
        if batch.logits_indices is not None:
            # In this order: decoding reads the batch and older keys early, which is safe after a plain launch.
            batch = _as_decodes(batch)
            x, residual = keep_wanted(batch, x, residual)
        if self._kv_heads:
            x = self._ops.paged_attention(x, batch, cache, self._scale).flatten(1)
        return self._ops.output_projection(x, residual, self._output, self._block_output)

    def _projections(self, rank: Rank, name: str, parts: list[tuple[int, range]]) -> Matrix:
        named = {f"{name}.{kind}_proj": part for kind, part in zip("qkv", parts, strict=True)}
        return split_outputs(rank, named, rank.spec.qkv_bias)


class GatedMLP:
    def __init__(self, rank: Rank, name: str, entry: BlockEntry) -> None:
        self._ops, self._entry, self._output = rank.ops, entry, rank.block_output
        self._matrices = mlp_matrices(rank, name, rank.spec.intermediate, rank.shard.intermediate)

    def __call__(self, x: Tensor, residual: Tensor | None, batch: Batch) -> Stream:
        return self._ops.gated_mlp(*self._entry(x, residual), *self._matrices, output=self._output)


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
    def __init__(self, rank: Rank, name: str, entry: BlockEntry, shared: Matrix | None) -> None:
        """A `shared` matrix takes the place of the stored one."""
        self._ops, self.entry = rank.ops, entry
        if shared:
            self.matrix = shared
        else:
            part = projection(name, rank.spec.hidden, rank.spec.vocab, rank.shard.vocab)
            self.matrix = rank.weights.matrix([part], quantisable=False)

    def normalise(self, x: Tensor, residual: Tensor | None) -> Tensor:
        return self.entry.complete(x, residual)[0]

    def logits(self, hidden: Tensor) -> Tensor:
        """For this rank's run of the vocabulary."""
        return self._ops.linear(hidden, self.matrix)
