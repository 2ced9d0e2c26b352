"""The ops that a worker calls, each bound to the version chosen for it."""

from functools import partial
from importlib import import_module
from typing import TYPE_CHECKING

from shardline.kernels.attention import reference as attention
from shardline.kernels.dispatch import Choice
from shardline.kernels.drafts import reference as drafts
from shardline.kernels.elementwise import reference as elementwise
from shardline.kernels.matmul import reference as dense
from shardline.kernels.mla import reference as latent
from shardline.kernels.moe import reference as experts
from shardline.kernels.rows import reference as rows
from shardline.kernels.sampling import reference as sampling

if TYPE_CHECKING:
    from shardline.kernels.runtime.launcher import Launcher


class Ops:
    """The references give the signatures; `Ops()` runs them."""

    prepare_batch = staticmethod(rows.prepare_batch)
    embed = staticmethod(elementwise.embed)
    add_rms_norm = staticmethod(elementwise.add_rms_norm)
    linear = staticmethod(dense.linear)
    norm_linear = staticmethod(dense.norm_linear)
    output_projection = staticmethod(dense.output_projection)
    gated_mlp = staticmethod(dense.gated_mlp)
    fused_moe = staticmethod(experts.fused_moe)
    rope_and_cache = staticmethod(attention.rope_and_cache)
    paged_attention = staticmethod(attention.paged_attention)
    mla_attention = staticmethod(latent.mla_attention)
    dsa_topk = staticmethod(latent.dsa_topk)
    draw_candidates = staticmethod(sampling.draw_candidates)
    commit_tokens = staticmethod(rows.commit_tokens)
    top_logprobs = staticmethod(sampling.top_logprobs)
    prepare_verification = staticmethod(drafts.prepare_verification)
    take_last_drawn = staticmethod(drafts.take_last_drawn)
    append_draft = staticmethod(drafts.append_draft)
    look_up_drafts = staticmethod(drafts.look_up_drafts)


def bind_ops(choices: dict[str, Choice], launcher: "Launcher") -> Ops:
    ops = Ops()
    for op, choice in choices.items():
        if choice.version.name != "reference" and hasattr(ops, op):
            function = getattr(import_module(f"shardline.kernels.{choice.version.module}"), op)
            setattr(ops, op, partial(function, launcher))
    return ops
