"""The bytes of weights on a rank. This follows the worker's layers and the loader, and a test holds it to them."""

import math
import re
from collections import Counter
from collections.abc import Mapping
from fnmatch import translate
from typing import Any, NamedTuple

from shardline.checkpoint.config_fields import Fields
from shardline.checkpoint.formats.fp8 import FINEST_BLOCK_COLUMNS, WHOLE
from shardline.models.mla import IndexerSpec, LatentSpec
from shardline.models.sharding import Shard, head_rows, joined_rows, split, split_width
from shardline.models.spec import ModelSpec

_COARSEST_BLOCK = 128
_MLPS = ("mlp", "mlp.experts.0", "mlp.shared_experts")  # The first expert stands for all.
_PROJECTIONS = [f"self_attn.{kind}_proj" for kind in (*"qkvo", "qkv", "q_a", "q_b")]
_PROJECTIONS += [f"self_attn.{name}" for name in ("kv_a_proj_with_mqa", "indexer.wk", "indexer.wq_b")]
_PROJECTIONS += [f"{mlp}.{kind}_proj" for mlp in _MLPS for kind in ("gate", "up", "down")]

Unconverted = Mapping[int, frozenset[str]]  # By layer, the projections that an FP8 checkpoint keeps in 16 bits.


class _Piece(NamedTuple):
    name: str
    rows: range
    columns: range


def find_unconverted(config: Mapping[str, Any], spec: ModelSpec) -> dict[int, frozenset[str]]:
    fields = Fields(config, "config.json")
    section = fields.section(fields.spelling("quantization_config", "compression_config"))
    names, patterns = set(), []
    for key in ("modules_to_not_convert", "ignored_layers", "ignore"):
        listed = section.values.get(key) or []
        if not isinstance(listed, list) or not all(isinstance(entry, str) for entry in listed):
            raise section.refuse(key, "it must be a list of module names")
        names |= set(listed)
        try:
            patterns += [re.compile(entry[3:]) for entry in listed if entry.startswith("re:")]
        except re.error as error:
            raise section.refuse(key, f"one of its patterns is broken ({error})") from error
        patterns += [re.compile(translate(entry)) for entry in listed if "*" in entry]

    def is_listed(name: str) -> bool:
        parts = name.split(".")  # By whole parts: mlp.gate is not mlp.gate_proj.
        runs = (".".join(parts[start:stop]) for stop in range(len(parts) + 1) for start in range(stop))
        return not names.isdisjoint(runs) or any(pattern.match(name) for pattern in patterns)

    return {
        layer: frozenset(name for name in _PROJECTIONS if is_listed(f"model.layers.{layer}.{name}"))
        for layer in range(spec.layers + spec.draft_layers if names else 0)
    }


def weight_bytes(
    spec: ModelSpec, shard: Shard, rank: int, ranks: int, value_bytes: int, unconverted: Unconverted, drafts: bool
) -> int:
    """A draft head's own copies of the embedding and the head are left out."""
    latent = spec.latent
    kinds = Counter(
        (spec.has_experts_at(layer), latent.indexer_at(layer) if latent else None, unconverted.get(layer, frozenset()))
        for layer in range(spec.layers + drafts)
    )
    vectors = len(shard.vocab) * (1 if spec.tied_embeddings else 2) + 1
    vectors += (spec.layers + drafts) * (4 if spec.sandwich_norms else 2)
    vectors += drafts * (len(split(2 * spec.hidden, ranks)[rank]) + 3)
    total = vectors * spec.hidden * value_bytes
    for (has_experts, indexer, wide), count in kinds.items():
        layer = _Layer(spec, shard, value_bytes, wide)
        attention = layer.mla_attention(latent, indexer) if latent else layer.attention()
        feed_forward = layer.mixture(rank, ranks) if has_experts else layer.mlp("mlp", shard.intermediate)
        total += count * (attention + feed_forward)
    return total


class _Layer:
    def __init__(self, spec: ModelSpec, shard: Shard, value_bytes: int, wide: frozenset[str]) -> None:
        self._spec, self._shard, self._value_bytes, self._wide = spec, shard, value_bytes, wide

    def attention(self) -> int:
        spec, shard, every = self._spec, self._shard, range(self._spec.hidden)
        parts = [head_rows(spec.heads, shard.heads, spec.head_dim)]
        parts += [head_rows(spec.kv_heads, shard.kv_heads, width) for width in (spec.head_dim, spec.value_dim)]
        qkv = [_Piece(f"self_attn.{kind}_proj", rows, every) for kind, (_, rows) in zip("qkv", parts, strict=True)]
        vectors = spec.qkv_bias * sum(len(rows) for _, rows in parts) + spec.output_bias * spec.hidden
        vectors += spec.qk_norm * 2 * spec.head_dim
        if spec.is_pangu:
            qkv = [_Piece("self_attn.qkv_proj", rows, every) for rows in joined_rows(parts)]
            vectors += spec.head_dim + spec.sinks * spec.kv_heads * (spec.head_dim + spec.sink_values * spec.value_dim)
        return self._matrix(qkv) + self._output() + vectors * self._value_bytes

    def mla_attention(self, latent: LatentSpec, indexer: IndexerSpec | None) -> int:
        spec, every, inner = self._spec, range(self._spec.hidden), range(latent.query_rank)
        queries = head_rows(spec.heads, self._shard.heads, spec.head_dim)[1]
        first, second = [_Piece("self_attn.q_proj", queries, every)], []
        wide = latent.query_rank + latent.rank * (1 + len(self._shard.heads) * (latent.plain + spec.value_dim))
        if inner:
            first, second = [_Piece("self_attn.q_a_proj", inner, every)], [_Piece("self_attn.q_b_proj", queries, inner)]
        if indexer:
            first.append(_Piece("self_attn.indexer.wk", range(indexer.width), every))
            second.append(_Piece("self_attn.indexer.wq_b", range(indexer.heads * indexer.width), inner))
            wide += 2 * indexer.width + indexer.heads * spec.hidden
        first.append(_Piece("self_attn.kv_a_proj_with_mqa", range(latent.row_width), every))
        projections = self._matrix(first, padded=True) + (self._matrix(second) if second else 0)
        return projections + self._output() + wide * self._value_bytes

    def _output(self) -> int:
        held = head_rows(self._spec.heads, self._shard.heads, self._spec.value_dim)[1]
        return self._matrix([_Piece("self_attn.o_proj", range(self._spec.hidden), held)])

    def mlp(self, name: str, held: range) -> int:
        biases = self._spec.mlp_bias * (2 * len(held) + self._spec.hidden) * self._value_bytes
        return sum(map(self._matrix, self._mlp_pieces(name, held))) + biases

    def mixture(self, rank: int, ranks: int) -> int:
        mixture, shard = self._spec.mixture, self._shard.experts
        assert mixture
        _, routed_name, shared_name = _MLPS
        total = mixture.routed * (self._spec.hidden * self._value_bytes + mixture.biased * 4)
        experts = [self._mlp_pieces(routed_name, shard.width)] * len(shard.routed)
        if mixture.shared and self._formats(shared_name) != self._formats(routed_name):
            total += self.mlp(shared_name, split_width(self._spec, mixture.shared * mixture.width, ranks)[rank])
        else:
            for first in range(0, mixture.shared * mixture.width, mixture.width):
                experts += [self._mlp_pieces(shared_name, range(first + shard.width.start, first + shard.width.stop))]
        for stack in zip(*experts, strict=True):
            total += self._matrix([piece for pieces in stack for piece in pieces], stacked=True)
        return total

    def _formats(self, mlp: str) -> list[bool]:
        return [piece.name in self._wide for pieces in self._mlp_pieces(mlp, range(0)) for piece in pieces]

    def _mlp_pieces(self, name: str, held: range) -> tuple[list[_Piece], list[_Piece]]:
        every = range(self._spec.hidden)
        gate_up = [_Piece(f"{name}.{half}_proj", held, every) for half in ("gate", "up")]
        return gate_up, [_Piece(f"{name}.down_proj", every, held)]

    def _matrix(self, pieces: list[_Piece], stacked: bool = False, padded: bool = False) -> int:
        """The pieces' rows as one matrix. It is FP8 if all are, and if their scales can be cut where they are."""
        rows, columns = sum(len(piece.rows) for piece in pieces), len(pieces[0].columns)
        wide_bytes, distinct = rows * columns * self._value_bytes, set(pieces)
        if not self._spec.fp8 or not wide_bytes or any(piece.name in self._wide for piece in distinct):
            return wide_bytes
        scheme = self._spec.fp8.schemes[0]
        edges = (
            edge for piece in (pieces[:-1] if padded else distinct) for edge in (piece.rows.start, len(piece.rows))
        )
        block_rows = math.gcd(_COARSEST_BLOCK, scheme.block_rows or 1, *edges)
        rows += -rows % block_rows
        scales = rows // block_rows
        if scheme.block_columns != WHOLE:
            block = math.gcd(_COARSEST_BLOCK, scheme.block_columns, *(piece.columns.start for piece in distinct))
            if block < FINEST_BLOCK_COLUMNS:
                return wide_bytes
            if stacked and math.gcd(block, columns) >= FINEST_BLOCK_COLUMNS:
                block = math.gcd(block, columns)
            scales *= -(-columns // block)
        return rows * columns + 4 * scales
