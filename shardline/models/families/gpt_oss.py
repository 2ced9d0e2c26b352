"""gpt-oss: sliding windows on every other layer, sink logits, a bias on every projection, and a clamped SwiGLU."""

from dataclasses import dataclass, replace

from shardline.checkpoint.config_fields import Fields
from shardline.checkpoint.tensors import Part, Plain, Tensors
from shardline.models.attention import read_attention, read_window
from shardline.models.moe import Moe, read_top_k
from shardline.models.spec import Family, LayerSpec
from shardline.models.sublayer import Scope


@dataclass(frozen=True)
class _Moe(Moe):
    def tensors(self, scope: Scope) -> Tensors:
        """Gate and up rows alternate. MXFP4 experts are stored [outputs, inputs], and 16-bit ones transposed."""
        scope, shard = scope.within("mlp"), self.held(scope)
        name, routed, hidden, held = f"{scope.prefix}experts", self.routed, scope.hidden, shard.width
        gate, up = (range(2 * held.start + odd, 2 * held.stop, 2) for odd in (0, 1))
        gate_part = Part(f"{name}.gate_up_proj", (routed, 2 * self.width, hidden), gate, range(hidden), transposed=True)
        down_part = Part(f"{name}.down_proj", (routed, hidden, self.width), range(hidden), held, transposed=True)
        parts = (gate_part, gate_part._replace(rows=up), down_part)
        experts = range(1 if scope.uniform_experts else routed)
        stacks = self.stacks(scope, [[part._replace(expert=(expert,)) for part in parts] for expert in experts])
        # Of the ranks that share an expert, the first adds its down projection's bias.
        owned = shard.routed if 0 in held else range(0)
        biases = {
            "gate_up": Plain({f"{name}.gate_up_proj_bias": (routed, shard.routed)}, (2 * self.width,), runs=(gate, up)),
            "down": Plain({f"{name}.down_proj_bias": (routed, owned)}, (hidden,), dummy_deviation=1e-3),
        }
        return {
            "router": scope.replicated("router.weight", routed, hidden, dummy_deviation=hidden**-0.5),
            "router_logit_bias": scope.replicated("router.bias", routed, dummy_deviation=1e-3),
            **{role: stack._replace(bias=biases[role]) for role, stack in stacks.items()},
        }


def _layer(config: Fields, index: int) -> LayerSpec:
    config.require(swiglu_limit=7.0, swiglu_alpha=1.702)
    bias, window = config.get("attention_bias", bool, True), read_window(config, index, index % 2 == 0)
    attention = replace(read_attention(config), qkv_bias=bias, output_bias=bias, window=window, sink_logits="sinks")
    routed, width = (
        config.get(config.spelling("num_local_experts", "num_experts"), int),
        config.get("intermediate_size", int),
    )
    # A softmax over the chosen logits is the whole softmax, renormalised.
    moe = _Moe(routed, read_top_k(config, routed), width, renormalise=True, activation="clamped_swiglu")
    return LayerSpec(attention, moe)


_DEFAULTS = {
    "head_dim": 64,
    "num_key_value_heads": 8,
    "num_experts_per_tok": 4,
    "sliding_window": 128,
    "rms_norm_eps": 1e-5,
    "rope_theta": 150000.0,
    "rope_parameters": {
        "rope_type": "yarn",
        "factor": 32.0,
        "truncate": False,
        "original_max_position_embeddings": 4096,
    },
}
FAMILIES = [
    Family(
        "GptOssForCausalLM", ("gpt_oss",), _layer, _DEFAULTS,
        has_mxfp4_blocks=True, special_keys=("layer_types",), tool_syntax="harmony",
    ),
]  # fmt: skip
