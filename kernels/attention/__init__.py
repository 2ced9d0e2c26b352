"""RoPE, the KV cache write, and paged attention (MHA and GQA)."""

from typing import TYPE_CHECKING, NamedTuple, Self

from shardline.kernels.dispatch import Implementation, Op, first_over_limit, triton_op
from shardline.kernels.platform import Platform

if TYPE_CHECKING:
    from torch import Tensor

    from shardline.kernels.layouts import Batch, KVCache

LEAST_SHARED_TOKENS = 1024  # Reading a shorter prefix once saves less than merging its entries' results costs.


class AttentionShape(NamedTuple):
    itemsize: int  # Of the model's dtype.
    key_dim: int
    value_dim: int
    group: int  # Query heads for each KV head.
    block_size: int
    fp8_cache: bool = False
    sinks: bool = False  # Learned keys.
    sink_logits: bool = False
    window: bool = False
    gated: bool = False
    many_drafts: bool = False  # The pass verifies them, each as an entry of its own.

    @classmethod
    def of(cls, q: "Tensor", batch: "Batch", cache: "KVCache", scale: float) -> Self:
        _, kv_heads, block_size, value_dim = cache.values.shape
        fp8_cache, sinks = cache.keys.itemsize == 1, cache.sink_keys is not None
        key_dim = cache.keys.shape[3]
        many_drafts = batch.width > 6 and not batch.max_chunks
        options = (fp8_cache, sinks, cache.sink_logits is not None, bool(cache.window), q.shape[2] > key_dim)
        return cls(q.itemsize, key_dim, value_dim, q.shape[1] // kv_heads, block_size, *options, many_drafts)


def _verifies(shape: AttentionShape, platform: Platform) -> bool:
    """A window bounds what each draft reads again."""
    return shape.many_drafts and not (shape.window or shape.sinks)


def _sm90_decodes(shape: AttentionShape, platform: Platform) -> bool:
    plain_pages = shape.itemsize == 2 and not shape.sinks and shape.block_size >= 64
    heads_fit = shape.key_dim == shape.value_dim and shape.key_dim in (64, 128, 256) and shape.group <= 16
    return platform.runs_sm90 and plain_pages and heads_fit


def _lacks_sm90_decode(shape: AttentionShape, platform: Platform) -> bool:
    """Drafts have been timed with decode.cu, and not yet with verify.py."""
    return not _sm90_decodes(shape, platform)


def _sm90_supports(shape: AttentionShape, platform: Platform) -> bool:
    is_plain = shape.key_dim == 128 and not (shape.sink_logits or shape.window or shape.gated)
    return is_plain and _sm90_decodes(shape, platform)


ROPE_AND_CACHE = triton_op("attention.rope", "rope_and_cache")
GROUP_BY_PREFIX = triton_op("attention.prefixes", "group_by_prefix")
PAGED_ATTENTION = Op[AttentionShape](
    "paged_attention",
    (
        Implementation("Triton verification", "attention.verify:paged_attention", _verifies, _lacks_sm90_decode),
        Implementation("CUDA", "attention.paged_sm90:paged_attention", _sm90_supports),
        Implementation("CUDA decode, Triton prefill", "attention.paged_sm90:with_triton_prefill", _sm90_decodes),
        Implementation("Triton", "attention.paged:paged_attention"),
    ),
    lambda shape: first_over_limit(head_dim=(max(shape.key_dim, shape.value_dim), 512)),
)
