"""The kernels that a worker would choose. Matmuls are left out: warm-up resolves each shape and size on its own."""

from shardline.kernels import (
    attention,
    elementwise,
    encoder,
    gdn,
    lora,
    matmul,
    mla,
    moe,
    offload,
    qk_norm,
    rows,
    sampling,
)
from shardline.kernels.dispatch import Dispatcher
from shardline.kernels.platform import Platform
from shardline.models.attention import Attention
from shardline.models.gdn import GatedDeltaNet
from shardline.models.lora import KV_UP, is_targeted
from shardline.models.mla import Mla
from shardline.models.moe import Moe
from shardline.planning.memory import Layout


def predict_kernels(layout: Layout) -> dict[str, str]:
    """Each op's implementation, with the reason if that is the reference."""
    spec, card, settings = layout.spec, layout.card, layout.settings
    platform = Platform(card.vendor, card.name, card.capability)
    dispatcher = Dispatcher(platform, force_reference=settings.kernels == "reference")
    itemsize, fp8_cache = 4 if layout.dtype == "float32" else 2, settings.kv_cache_dtype != "auto"
    if spec.encoder:
        head_dim = max(each.head_dim for each in spec.sublayers if isinstance(each, Attention))
        dispatcher.resolve(encoder.PACKED_ATTENTION, encoder.PackedShape(itemsize, head_dim))
        for op in encoder.BY_WIDTH:
            dispatcher.resolve(op, spec.hidden)
        return dispatcher.labels()
    for op in (*rows.OPS, elementwise.EMBED, elementwise.ADD_RMS_NORM, *matmul.PLAIN_OPS, *matmul.NORMED_OPS):
        dispatcher.resolve(op, spec.hidden)
    if spec.layers[0].norms.post_mixer:
        dispatcher.resolve(elementwise.SANDWICH_NORM, spec.hidden)
    if spec.tower:
        dispatcher.resolve(encoder.PACKED_ATTENTION, encoder.PackedShape(itemsize, spec.tower.head_dim))
    if spec.logit_cap:
        dispatcher.resolve(elementwise.SOFT_CAP, None)
    for each in spec.sublayers:
        if isinstance(each, Mla):
            shape = mla.MlaShape(itemsize, each.kv_rank, each.rope.dim, each.nope_dim, each.value_dim, fp8_cache)
            if not dispatcher.resolve(mla.MLA_ATTENTION, shape).reason:
                dispatcher.resolve(mla.MLA_ABSORBED, shape)
                if not each.top_k:
                    dispatcher.resolve(mla.MLA_EXPANDED, shape)
            is_adapted = is_targeted(KV_UP, frozenset(settings.lora_target_modules))
            for op in mla.SPLIT_MLA_OPS * (layout.cache_ranks > 1 or is_adapted):
                dispatcher.resolve(op, shape)
            if each.indexer:
                sizes = (each.indexer.heads, each.index_dim, each.top_k, layout.context)
                for op in (mla.DSA_TOPK, *mla.SPLIT_DSA_OPS * (layout.cache_ranks > 1)):
                    dispatcher.resolve(op, mla.IndexerShape(itemsize, *sizes))
        elif isinstance(each, GatedDeltaNet):
            sizes = (each.key_heads, each.value_heads, each.key_dim, each.value_dim)
            dispatcher.resolve(gdn.GATED_DELTA_NET, gdn.GdnShape(*sizes, each.taps))
        elif isinstance(each, Attention):
            heads = (each.head_dim, each.value_dim, each.heads // each.kv_heads)
            options = (fp8_cache, bool(each.sinks), bool(each.sink_logits), bool(each.window), each.gated)
            paged = attention.AttentionShape(itemsize, *heads, settings.block_size, *options)
            for op in (attention.ROPE_AND_CACHE, *qk_norm.OPS * each.norms_span_heads):
                dispatcher.resolve(op, None)
            dispatcher.resolve(attention.PAGED_ATTENTION, paged)
    for op in (*([moe.FUSED_MOE] if spec.has(Moe) else []), *(() if spec.pooler else sampling.OPS)):
        dispatcher.resolve(op, spec.hidden)
    if any(each.pools for each in layout.offloads):
        dispatcher.resolve(offload.FETCH_EXPERTS, None)
    for op in (lora.SHRINK, lora.EXPAND) if settings.max_loras else ():
        dispatcher.resolve(op, spec.hidden)
    labels = dispatcher.labels()
    if spec.has_format("fp8") and not platform.has_fp8 and not dispatcher.reference_reason:
        labels["matmul"] = f"Triton W8A16 ({card.name} has no FP8 tensor cores)"
    return labels
