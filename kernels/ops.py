"""The ops that a worker calls."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from torch import Tensor

from shardline.kernels import (
    attention,
    drafts,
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
    vision,
)
from shardline.kernels.attention import reference as attention_reference
from shardline.kernels.dispatch import REFERENCE, Op
from shardline.kernels.drafts import reference as drafts_reference
from shardline.kernels.elementwise import reference as elementwise_reference
from shardline.kernels.encoder import reference as encoder_reference
from shardline.kernels.gdn import reference as gdn_reference
from shardline.kernels.lora import reference as lora_reference
from shardline.kernels.matmul import reference as matmul_reference
from shardline.kernels.mla import reference as mla_reference
from shardline.kernels.mla import split_reference
from shardline.kernels.moe import reference as moe_reference
from shardline.kernels.offload import reference as offload_reference
from shardline.kernels.qk_norm import reference as qk_norm_reference
from shardline.kernels.rows import reference as rows_reference
from shardline.kernels.sampling import reference as sampling_reference
from shardline.kernels.vision import reference as vision_reference

if TYPE_CHECKING:
    from shardline.kernels.runtime.launcher import Launcher


class Ops:
    """`Ops()` runs the torch references, which give the signatures. `Ops(launcher)` dispatches to kernels."""

    prepare_batch = staticmethod(rows_reference.prepare_batch)
    commit_tokens = staticmethod(rows_reference.commit_tokens)
    copy_blocks = staticmethod(rows_reference.copy_blocks)
    embed = staticmethod(elementwise_reference.embed)
    add_rms_norm = staticmethod(elementwise_reference.add_rms_norm)
    sandwich_norm = staticmethod(elementwise_reference.sandwich_norm)
    soft_cap = staticmethod(elementwise_reference.soft_cap)
    linear = staticmethod(matmul_reference.linear)
    norm_linear = staticmethod(matmul_reference.norm_linear)
    output_projection = staticmethod(matmul_reference.output_projection)
    gated_mlp = staticmethod(matmul_reference.gated_mlp)
    fused_moe = staticmethod(moe_reference.fused_moe)
    fetch_experts = staticmethod(offload_reference.fetch_experts)
    lora_shrink = staticmethod(lora_reference.lora_shrink)
    lora_expand = staticmethod(lora_reference.lora_expand)
    lora_moe = staticmethod(lora_reference.lora_moe)
    rope_and_cache = staticmethod(attention_reference.rope_and_cache)
    group_by_prefix = staticmethod(attention_reference.group_by_prefix)
    qk_squares = staticmethod(qk_norm_reference.qk_squares)
    qk_norm = staticmethod(qk_norm_reference.qk_norm)
    paged_attention = staticmethod(attention_reference.paged_attention)
    mla_attention = staticmethod(mla_reference.mla_attention)
    dsa_topk = staticmethod(mla_reference.dsa_topk)
    mla_absorb = staticmethod(split_reference.mla_absorb)
    mla_attend_part = staticmethod(split_reference.mla_attend_part)
    mla_join_parts = staticmethod(split_reference.mla_join_parts)
    dsa_index = staticmethod(split_reference.dsa_index)
    dsa_candidates = staticmethod(split_reference.dsa_candidates)
    dsa_keep = staticmethod(split_reference.dsa_keep)
    gated_delta_net = staticmethod(gdn_reference.gated_delta_net)
    replay_gdn = staticmethod(gdn_reference.replay_gdn)
    add_layer_norm = staticmethod(encoder_reference.add_layer_norm)
    packed_attention = staticmethod(encoder_reference.packed_attention)
    pool_tokens = staticmethod(encoder_reference.pool_tokens)
    rotate_patches = staticmethod(vision_reference.rotate_patches)
    attend_within_images = staticmethod(vision_reference.attend_within_images)
    draw_candidates = staticmethod(sampling_reference.draw_candidates)
    top_logprobs = staticmethod(sampling_reference.top_logprobs)
    prepare_verification = staticmethod(drafts_reference.prepare_verification)
    take_last_drawn = staticmethod(drafts_reference.take_last_drawn)
    append_draft = staticmethod(drafts_reference.append_draft)
    mask_drafts = staticmethod(drafts_reference.mask_drafts)
    unmask_drafts = staticmethod(drafts_reference.unmask_drafts)
    look_up_drafts = staticmethod(drafts_reference.look_up_drafts)
    look_up_suffixes = staticmethod(drafts_reference.look_up_suffixes)

    def __init__(self, gpu: "Launcher | None" = None) -> None:
        self.reads_prefixes_once = gpu is not None and gpu.platform.runs_sm90  # Only decode.cu takes Batch.prefixes.
        if gpu is not None:
            for op, shape_of in _SHAPES.items():
                setattr(self, op.name, _dispatched(gpu, op, shape_of, getattr(Ops, op.name)))


def _hidden_size(x: Tensor, *rest: object) -> int:
    return x.shape[-1]


# How each op's shape is read from its arguments.
_SHAPES: dict[Op[Any], Callable[..., Any]] = {
    **dict.fromkeys(
        (*rows.OPS, *sampling.OPS, *drafts.OPS, elementwise.EMBED, *matmul.PLAIN_OPS, attention.ROPE_AND_CACHE),
        lambda *args: None,
    ),
    **dict.fromkeys((elementwise.ADD_RMS_NORM, *matmul.NORMED_OPS, moe.FUSED_MOE), _hidden_size),
    **dict.fromkeys(encoder.BY_WIDTH, _hidden_size),
    encoder.PACKED_ATTENTION: lambda qkv, *rest: encoder.PackedShape(qkv.itemsize, qkv.shape[-1]),
    **dict.fromkeys(vision.OPS, _hidden_size),
    lora.SHRINK: lambda x, residual, norm, *rest: x.shape[-1] if norm else 0,
    lora.EXPAND: lambda *args: None,
    lora.MOE: _hidden_size,
    elementwise.SANDWICH_NORM: _hidden_size,
    elementwise.SOFT_CAP: lambda *args: None,
    offload.FETCH_EXPERTS: lambda *args: None,
    attention.GROUP_BY_PREFIX: lambda *args: None,
    attention.PAGED_ATTENTION: attention.AttentionShape.of,
    **dict.fromkeys(qk_norm.OPS, lambda *args: None),
    mla.MLA_ATTENTION: mla.MlaShape.of,
    mla.DSA_TOPK: mla.IndexerShape.of,
    **dict.fromkeys((*mla.SPLIT_MLA_OPS, *mla.SPLIT_DSA_OPS), lambda shape, *rest: shape),
    **dict.fromkeys((gdn.GATED_DELTA_NET, gdn.REPLAY_GDN), lambda shape, *rest: shape),
}


def _dispatched(
    gpu: "Launcher", op: Op[Any], shape_of: Callable[..., Any], reference: Callable[..., Any]
) -> Callable[..., Any]:
    def run(*args: Any, **options: Any) -> Any:
        implementation = gpu.dispatcher.resolve(op, shape_of(*args)).implementation
        if implementation is REFERENCE:
            return reference(*args, **options)
        return implementation.function(gpu, *args, **options)

    return run
