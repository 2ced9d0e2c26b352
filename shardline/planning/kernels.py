"""The kernels that a worker would choose. Matmuls are left out: warm-up resolves each shape and size on its own."""

from shardline.kernels import attention, elementwise, matmul, mla, moe, rows, sampling
from shardline.kernels.dispatch import Dispatcher
from shardline.kernels.platform import Platform
from shardline.planning.memory import Layout


def predict_kernels(layout: Layout) -> dict[str, str]:
    """Each op's implementation, with the reason if that is the reference."""
    spec, card, settings = layout.spec, layout.card, layout.settings
    platform = Platform(card.vendor, card.name, card.capability)
    dispatcher = Dispatcher(platform, force_reference=settings.kernels == "reference")
    itemsize, fp8_cache = 4 if layout.dtype == "float32" else 2, settings.kv_cache_dtype != "auto"
    for op in (*rows.OPS, elementwise.EMBED, elementwise.ADD_RMS_NORM, *matmul.PLAIN_OPS, *matmul.NORMED_OPS):
        dispatcher.resolve(op, spec.hidden)
    if latent := spec.latent:
        shape = mla.MlaShape(itemsize, latent.rank, latent.turning, latent.plain, spec.value_dim, fp8_cache)
        if not dispatcher.resolve(mla.MLA_ATTENTION, shape).reason:
            dispatcher.resolve(mla.MLA_ABSORBED, shape)
            if not latent.indexer:
                dispatcher.resolve(mla.MLA_EXPANDED, shape)
        if indexer := latent.indexer:
            sizes = (indexer.heads, indexer.width, indexer.top_k, settings.max_model_len or spec.max_context)
            dispatcher.resolve(mla.DSA_TOPK, mla.IndexerShape(itemsize, *sizes))
    else:
        heads = (spec.head_dim, spec.value_dim, spec.heads // spec.kv_heads)
        paged = attention.AttentionShape(itemsize, *heads, settings.block_size, fp8_cache, bool(spec.sinks))
        dispatcher.resolve(attention.ROPE_AND_CACHE, None)
        dispatcher.resolve(attention.PAGED_ATTENTION, paged)
    for op in (*([moe.FUSED_MOE] if spec.mixture else []), *sampling.OPS):
        dispatcher.resolve(op, spec.hidden)
    labels = dispatcher.labels()
    if spec.fp8 and not platform.has_fp8 and not dispatcher.reference_reason:
        labels["matmul"] = f"Triton W8A16 ({card.name} has no FP8 tensor cores)"
    return labels
