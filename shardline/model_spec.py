"""A model's shape, read from `config.json` without transformers or torch."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from shardline.config_fields import Fields
from shardline.errors import ConfigError
from shardline.files import read_json_object
from shardline.fp8_spec import QUANTISE_WHILE_LOADING, Fp8Spec, parse_fp8_spec
from shardline.mixture_spec import MixtureSpec, parse_glm4_mixture, parse_qwen3_mixture

ARCHITECTURES = {
    "llama": "LlamaForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
    "qwen3_moe": "Qwen3MoeForCausalLM",
    "glm4_moe": "Glm4MoeForCausalLM",
}
ROPE_TYPES = ("default", "linear", "llama3", "yarn")
DTYPE_BYTES = {"bfloat16": 2, "float16": 2, "float32": 4}
_MIXTURES = {"qwen3_moe": parse_qwen3_mixture, "glm4_moe": parse_glm4_mixture}


@dataclass(frozen=True)
class RopeSpec:
    kind: str  # One of ROPE_TYPES.
    theta: float
    factor: float = 1.0
    original_context: int = 0
    # The band of frequencies that is blended, in turns per original context.
    slow_turns: float = 0.0
    fast_turns: float = 0.0
    truncate: bool = True  # YaRN: round that band outwards to whole dimensions.
    amplitude: float = 1.0  # Multiplies cos and sin.
    share: float = 1.0  # Of a head's dimensions, from the first, that turn.


@dataclass(frozen=True)
class ModelSpec:
    architecture: str
    layers: int
    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    head_dim: int
    vocab: int
    max_context: int
    norm_eps: float
    rope: RopeSpec
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool
    qk_norm: bool
    tied_embeddings: bool
    dtype: str  # The checkpoint's; a key of DTYPE_BYTES.
    eos_token_ids: tuple[int, ...]  # From config.json alone; generation_config.json may add more.
    mixture: MixtureSpec | None
    draft_layers: int  # Stored after the others, for multi-token prediction.
    fp8: Fp8Spec | None


def load_model_spec(folder: Path, overrides: Mapping[str, Any], quantization: str | None = None) -> ModelSpec:
    path = folder / "config.json"
    where = f"{path} (with --hf-overrides)" if overrides else str(path)
    spec = parse_model_spec(_merged(read_json_object(path), overrides), where)
    return replace(spec, fp8=QUANTISE_WHILE_LOADING) if quantization and not spec.fp8 else spec


def parse_model_spec(config: Mapping[str, Any], where: str = "config.json") -> ModelSpec:
    fields = Fields(config, where)
    family = _family(fields)
    _refuse_unsupported(fields)
    hidden, heads = fields.get("hidden_size", int), fields.get("num_attention_heads", int)
    kv_heads = fields.get("num_key_value_heads", int, heads)
    if heads % kv_heads:
        raise fields.refuse("num_key_value_heads", f"it must divide num_attention_heads ({heads})")
    head_dim = fields.get("head_dim", int, 128 if family == "qwen3" else hidden // heads)
    if head_dim % 2:
        raise ConfigError(f"{where} gives heads of {head_dim} dimensions; rope needs an even number.")
    max_context = fields.get("max_position_embeddings", int)
    is_glm = family == "glm4_moe"
    rope = _rope(fields, max_context, head_dim, is_glm, where)
    if rope.kind == "yarn":
        max_context = max(max_context, int(rope.original_context * rope.factor))
    attention_bias = family != "qwen2" and fields.get("attention_bias", bool, False)
    dtype_key = fields.spelling("dtype", "torch_dtype")
    dtype = fields.get(dtype_key, str, "bfloat16")
    if dtype not in DTYPE_BYTES:
        raise fields.refuse(dtype_key, f"supported are {', '.join(DTYPE_BYTES)}")
    layers = fields.get("num_hidden_layers", int)
    mixture = _MIXTURES[family](fields, layers) if family in _MIXTURES else None
    return ModelSpec(
        architecture=ARCHITECTURES[family],
        layers=layers,
        hidden=hidden,
        intermediate=fields.get("intermediate_size", int),
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        vocab=fields.get("vocab_size", int),
        max_context=max_context,
        norm_eps=fields.get("rms_norm_eps", float, 1e-5 if is_glm else 1e-6),
        rope=rope,
        qkv_bias=family == "qwen2" or attention_bias,
        output_bias=attention_bias and not is_glm,
        mlp_bias=family == "llama" and fields.get("mlp_bias", bool, False),
        qk_norm=fields.get("use_qk_norm", bool, False) if is_glm else family.startswith("qwen3"),
        tied_embeddings=fields.get("tie_word_embeddings", bool, False),
        dtype=dtype,
        eos_token_ids=parse_token_ids(config.get("eos_token_id"), f"'eos_token_id' in {where}"),
        mixture=mixture if mixture and mixture.layers else None,
        draft_layers=fields.count("num_nextn_predict_layers", 1) if is_glm else 0,
        fp8=parse_fp8_spec(fields),
    )


def parse_token_ids(value: Any, what: str) -> tuple[int, ...]:
    """Configs give special tokens as null, one id or a list."""
    ids = [] if value is None else value if isinstance(value, list) else [value]
    if not all(type(token) is int and token >= 0 for token in ids):
        raise ConfigError(f"{what} is {value!r}; it must be a token id or a list of them.")
    return tuple(ids)


def _merged(base: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    merged = dict(base)
    for key, value in overrides.items():
        both_objects = isinstance(value, dict) and isinstance(merged.get(key), dict)
        merged[key] = _merged(merged[key], value) if both_objects else value
    return merged


def _family(fields: Fields) -> str:
    named = fields.values.get("architectures")
    for family, architecture in ARCHITECTURES.items():
        if named in ([architecture], architecture) or (not named and fields.values.get("model_type") == family):
            return family
    key = "architectures" if named else "model_type"
    raise fields.refuse(key, f"supported architectures are {', '.join(ARCHITECTURES.values())}")


def _refuse_unsupported(fields: Fields) -> None:
    if fields.get("hidden_act", str, "silu") not in ("silu", "swish"):
        raise fields.refuse("hidden_act", "only 'silu' is supported")
    if fields.get("use_sliding_window", bool, False):
        raise fields.refuse(
            "use_sliding_window",
            "sliding windows are not supported. To attend to the whole context, "
            """pass --hf-overrides '{"use_sliding_window": false}'""",
        )


def _rope(fields: Fields, max_context: int, head_dim: int, partial: bool, where: str) -> RopeSpec:
    # transformers 4 wrote rope_theta and rope_scaling; 5 writes rope_parameters. Overrides may mix them.
    values = {key: fields.values.get(key) for key in ("rope_theta", "partial_rotary_factor")}
    for key in ("rope_parameters", "rope_scaling"):
        section = fields.section(key).values
        if "type" in section:
            values["rope_type"] = section["type"]
        values |= section
    if "rope_theta" in fields.values:
        values["rope_theta"] = fields.values["rope_theta"]
    rope = Fields(values, f"the rope settings of {where}")
    share = rope.get("partial_rotary_factor", float, 0.5 if partial else 1.0)
    if share != 1 and not partial:
        raise rope.refuse("partial_rotary_factor", "this architecture rotates whole heads, so it must be 1")
    if int(head_dim * share) not in range(2, head_dim + 1, 2):
        raise rope.refuse("partial_rotary_factor", f"it must select an even number of a head's {head_dim} dimensions")
    return replace(_scaled_rope(rope, max_context), share=share)


def _scaled_rope(rope: Fields, max_context: int) -> RopeSpec:
    kind, theta = rope.get("rope_type", str, "default"), rope.get("rope_theta", float, 10000.0)
    if kind not in ROPE_TYPES:
        raise rope.refuse("rope_type", f"supported are {', '.join(ROPE_TYPES)}")
    if kind == "default":
        return RopeSpec(kind, theta)
    factor = rope.get("factor", float)
    original = rope.get("original_max_position_embeddings", int, max_context)
    if kind == "linear":
        return RopeSpec(kind, theta, factor)
    if kind == "llama3":
        slow, fast = rope.get("low_freq_factor", float), rope.get("high_freq_factor", float)
        if fast <= slow:
            raise rope.refuse("high_freq_factor", f"it must exceed low_freq_factor ({slow})")
        return RopeSpec(kind, theta, factor, original, slow, fast)

    def gain(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    amplitude = gain(1)
    if rope.values.get("mscale") and rope.values.get("mscale_all_dim"):
        amplitude = gain(rope.get("mscale", float)) / gain(rope.get("mscale_all_dim", float))
    return RopeSpec(
        kind,
        theta,
        factor,
        original,
        slow_turns=rope.get("beta_slow", float, 1.0),
        fast_turns=rope.get("beta_fast", float, 32.0),
        truncate=rope.get("truncate", bool, True),
        amplitude=rope.get("attention_factor", float, amplitude),
    )
