"""Qwen3-VL: Qwen3 or Qwen3-MoE with M-RoPE, beside a tower with DeepStack."""

from dataclasses import dataclass, replace
from functools import partial

from shardline.checkpoint.config_fields import Fields
from shardline.checkpoint.tensors import Part
from shardline.models.attention import Attention
from shardline.models.families.qwen import qwen3_layer, qwen3_moe_layer
from shardline.models.moe import Moe
from shardline.models.rope import with_mrope
from shardline.models.spec import INNER_TEXT_MODEL, Family, LayerSpec
from shardline.models.sublayer import Scope
from shardline.models.towers.qwen import QwenTower, read_qwen_tower


@dataclass(frozen=True)
class _TransposedMoe(Moe):
    def routed_experts(self, scope: Scope) -> list[list[Part]]:
        """Releases store fused experts as [inputs, outputs]. As in transformers, only a shape tells."""
        return [[_as_stored(scope, part) for part in expert] for expert in super().routed_experts(scope)]


def _as_stored(scope: Scope, part: Part) -> Part:
    stored = scope.inventory.stored.get(part.name) if part.expert else None
    return part._replace(transposed=True) if stored and stored.shape != part.shape else part


def _with_mrope(config: Fields, layer: LayerSpec) -> LayerSpec:
    assert isinstance(layer.mixer, Attention)
    return layer._replace(mixer=replace(layer.mixer, rope=with_mrope(layer.mixer.rope, config, [24, 20, 20])))


def _dense(config: Fields, index: int) -> LayerSpec:
    return _with_mrope(config, qwen3_layer(config, index))


def _moe(config: Fields, index: int) -> LayerSpec:
    layer = _with_mrope(config, qwen3_moe_layer(config, index))
    if not isinstance(moe := layer.ffn, Moe):
        return layer
    return layer._replace(ffn=_TransposedMoe(moe.routed, moe.top_k, moe.width, renormalise=True))


_DENSE = Family(
    "Qwen3VLForConditionalGeneration", ("qwen3_vl",), _dense, {"head_dim": 128, "rope_theta": 5e5},
    names=INNER_TEXT_MODEL, skipped=QwenTower.modules, tool_syntax="hermes",
    tower=partial(read_qwen_tower, token_id=151655, deepstack=True),
)  # fmt: skip
FAMILIES = [
    _DENSE,
    _DENSE._replace(
        architecture="Qwen3VLMoeForConditionalGeneration", model_types=("qwen3_vl_moe",), layer=_moe,
        defaults={"rope_theta": 5e5},
    ),
]  # fmt: skip
