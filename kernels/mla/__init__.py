"""Multi-head latent attention (MLA), and the top-k indexer of DeepSeek sparse attention (DSA)."""

from typing import TYPE_CHECKING, NamedTuple, Self

from shardline.kernels.dispatch import Implementation, Op, first_over_limit, triton_op
from shardline.kernels.platform import Platform

if TYPE_CHECKING:
    from torch import Tensor

    from shardline.kernels.layouts import Batch, Indexer, MlaCache, MlaWeights


class MlaShape(NamedTuple):
    itemsize: int  # Of the model's dtype.
    rank: int  # kv_lora_rank
    rope_dim: int
    nope_dim: int
    value_dim: int
    fp8_cache: bool = False
    aligned: bool = True  # Each token's queries start on a multiple of 16 bytes.

    @classmethod
    def of(cls, q: "Tensor", kv: "Tensor", batch: "Batch", cache: "MlaCache", mla: "MlaWeights", *rest: object) -> Self:
        _, up_rows, rank = mla.up.shape
        dims = (rank, kv.shape[1] - rank, mla.nope_dim, up_rows - mla.nope_dim)
        return cls(q.itemsize, *dims, cache.rows.itemsize == 1, q.stride(0) % 8 == q.data_ptr() % 16 == 0)


class IndexerShape(NamedTuple):
    itemsize: int
    heads: int
    head_dim: int
    top_k: int
    context: int  # The most keys that a token can have.

    @classmethod
    def of(
        cls, q: "Tensor", key: "Tensor", weights: "Tensor", batch: "Batch", cache: "MlaCache", indexer: "Indexer",
        *rest: object,
    ) -> Self:  # fmt: skip
        _, block_size, head_dim = cache.index_keys.shape
        return cls(q.itemsize, weights.shape[1], head_dim, indexer.top_k, batch.blocks.shape[1] * block_size)


def _sm90_reads_rows(shape: MlaShape, platform: Platform) -> bool:
    return platform.runs_sm90 and shape.itemsize == 2 and (shape.rank, shape.rope_dim) == (512, 64)


def _sm90_expands(shape: MlaShape, platform: Platform) -> bool:
    has_tiles = shape.nope_dim in (128, 192) and shape.value_dim in (128, 256)
    return _sm90_reads_rows(shape, platform) and has_tiles and shape.aligned


def _sm90_selects(shape: IndexerShape, platform: Platform) -> bool:
    """The best score of every 16 keys must fit shared memory."""
    return platform.runs_sm90 and shape.itemsize == 2 and shape.context <= 860_160


MLA_ATTENTION = Op[MlaShape](
    "mla_attention",
    (Implementation("Triton", "mla.attention:mla_attention"),),
    lambda shape: first_over_limit(
        head_dim=(max(shape.nope_dim + shape.rope_dim, shape.value_dim), 256),
        kv_lora_rank=(shape.rank, 512),
        qk_rope_head_dim=(shape.rope_dim, 64),
    ),
)
# The attention kernels inside `mla_attention`. One Python function prepares for either implementation.
ABSORBED_SM90 = Implementation("CUDA", "mla.absorbed:attend_absorbed", _sm90_reads_rows)
MLA_ABSORBED = Op("mla_absorbed", (ABSORBED_SM90, Implementation("Triton", ABSORBED_SM90.entry_point)))
EXPANDED_SM90 = Implementation("CUDA", "mla.expanded:attend_expanded", _sm90_expands)
MLA_EXPANDED = Op("mla_expanded", (EXPANDED_SM90, Implementation("Triton", EXPANDED_SM90.entry_point)))

TOPK_SM90 = Implementation("CUDA", "mla.indexer:dsa_topk_sm90", _sm90_selects)
DSA_TOPK = Op[IndexerShape](
    "dsa_topk",
    (TOPK_SM90, Implementation("Triton", "mla.indexer:dsa_topk")),
    lambda shape: first_over_limit(
        index_n_heads=(shape.heads, 64), index_head_dim=(shape.head_dim, 128), index_topk=(shape.top_k, 2048)
    ),
)

# For a cache that ranks split by position. Each takes its shape first.
SPLIT_MLA_OPS = tuple(
    triton_op("mla.split", name, MLA_ATTENTION.over_limit)
    for name in ("mla_absorb", "mla_attend_part", "mla_join_parts")
)
SPLIT_DSA_OPS = tuple(
    triton_op("mla.split", name, DSA_TOPK.over_limit) for name in ("dsa_index", "dsa_candidates", "dsa_keep")
)
