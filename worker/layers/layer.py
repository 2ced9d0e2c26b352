"""One decoder layer: a mixer and an FFN, each behind its norm."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from shardline.kernels.layouts import Batch, Output, PostNorm
from shardline.models.attention import Attention
from shardline.models.gdn import GatedDeltaNet
from shardline.models.mla import Mla
from shardline.models.moe import Moe
from shardline.models.spec import LayerSpec
from shardline.models.sublayer import Scope
from shardline.worker.layers.attention import AttentionLayer
from shardline.worker.layers.context import BuildContext
from shardline.worker.layers.gdn import GdnLayer
from shardline.worker.layers.mla import MlaLayer
from shardline.worker.layers.mlp import MlpLayer
from shardline.worker.layers.moe import MoeLayer
from shardline.worker.layers.residual import AllReduceAddNorm, HiddenStates

Mixer = AttentionLayer | MlaLayer | GdnLayer
Ffn = Callable[[HiddenStates, Batch], HiddenStates]
_MIXERS: dict[Any, Callable[..., Mixer]] = {Attention: AttentionLayer, Mla: MlaLayer, GatedDeltaNet: GdnLayer}


def build_layer(
    build: BuildContext, spec: LayerSpec, scope: Scope, post_norm: PostNorm | None, expert_usage: Tensor | None,
    wrap_input: Callable[[AllReduceAddNorm], AllReduceAddNorm] = lambda norm: norm,
) -> tuple[Mixer, Ffn, PostNorm | None]:  # fmt: skip
    """`post_norm` is the previous layer's. This layer's own is returned, for whatever follows it to apply."""
    scope.inventory.skip(f"{scope.prefix}{spec.mixer.module}.rotary_emb.inv_freq")
    norms = build.weights.declare(spec.norm_tensors(scope))
    post_mixer = PostNorm(norms["post_mixer"]) if "post_mixer" in norms else None
    branches = (norms["post_mlp"], norms["post_experts"]) if "post_mlp" in norms else None
    post_ffn = PostNorm(norms["post_ffn"], norms.get("output_scale"), branches) if "post_ffn" in norms else None
    norm = wrap_input(AllReduceAddNorm(build, norms["pre_mixer"], post_norm))
    mixer = _MIXERS[type(spec.mixer)](build, spec.mixer, scope, norm, _output_form(build, post_mixer))
    norm = AllReduceAddNorm(build, norms["pre_ffn"], post_mixer)
    if isinstance(spec.ffn, Moe):
        assert expert_usage is not None
        return mixer, MoeLayer(build, spec.ffn, scope, norm, expert_usage, _output_form(build, post_ffn)), post_ffn
    return mixer, MlpLayer(build, spec.ffn, scope, norm, _output_form(build, post_ffn)), post_ffn


def _output_form(build: BuildContext, post_norm: PostNorm | None) -> Output:
    """A sublayer's output form: an all-reduce needs it whole, and a post-norm must precede the residual add."""
    if build.group.size > 1:
        return Output.WHOLE
    return Output.PARTIALS if post_norm else Output.RESIDUAL
