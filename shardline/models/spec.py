"""A model's shape, read from `config.json` without transformers or torch."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from shardline.checkpoint.config_fields import Fields
from shardline.checkpoint.formats.fp8 import QUANTISE_WHILE_LOADING, Fp8Spec, check_quantization_files, parse_fp8_spec
from shardline.checkpoint.headers import INDEX_FILE, SINGLE_FILE
from shardline.errors import ConfigError
from shardline.files import read_json_object
from shardline.models.mla import LatentSpec, parse_indexer, parse_latent
from shardline.models.moe import (
    MixtureSpec,
    parse_deepseek_v2_mixture,
    parse_pangu_mixture,
    parse_qwen3_mixture,
    parse_sigmoid_mixture,
)
from shardline.models.rope import RopeSpec, parse_rope, rope_overrides, rope_settings, turning_width, whole_head_gain

PANGU = "pangu_pro_moe_v2"  # Our name: its checkpoints share a `model_type` with an older, different model.
ARCHITECTURES = {
    "llama": "LlamaForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
    "qwen3_moe": "Qwen3MoeForCausalLM",
    "glm4_moe": "Glm4MoeForCausalLM",
    "glm4_moe_lite": "Glm4MoeLiteForCausalLM",
    "glm_moe_dsa": "GlmMoeDsaForCausalLM",
    "deepseek_v2": "DeepseekV2ForCausalLM",
    "deepseek_v3": "DeepseekV3ForCausalLM",
    "deepseek_v32": "DeepseekV32ForCausalLM",
    PANGU: "PanguProMoEV2ForCausalLM",
}
DTYPE_BYTES = {"bfloat16": 2, "float16": 2, "float32": 4}
_SPARSE = ("glm_moe_dsa", "deepseek_v32")
_LATENT = ("glm4_moe_lite", "deepseek_v2", "deepseek_v3", *_SPARSE)
_SIGMOID_MIXTURES = ("glm4_moe", "glm4_moe_lite", "deepseek_v3", *_SPARSE)
_DRAFTING = (*_SIGMOID_MIXTURES, PANGU)
_MIXTURES = dict.fromkeys(_SIGMOID_MIXTURES, parse_sigmoid_mixture) | {
    "qwen3_moe": parse_qwen3_mixture,
    "deepseek_v2": parse_deepseek_v2_mixture,
    PANGU: parse_pangu_mixture,
}
_OTHER_MODEL_TYPES = {"deepseek_v3": "kimi_k2", PANGU: "PanguProMoE"}
# transformers' values for keys that a config leaves out, where they differ by family.
_DEEPSEEK_V3_DEFAULTS = {"first_k_dense_replace": 3, "routed_scaling_factor": 2.5, "n_group": 8, "topk_group": 4}
_DEFAULTS: dict[str, Mapping[str, Any]] = {
    "glm4_moe_lite": {"routed_scaling_factor": 1.8},
    "glm_moe_dsa": {"first_k_dense_replace": 3, "routed_scaling_factor": 2.5},
    "deepseek_v2": {"first_k_dense_replace": 0, "n_shared_experts": 2},
    "deepseek_v3": _DEEPSEEK_V3_DEFAULTS,
    "deepseek_v32": _DEEPSEEK_V3_DEFAULTS,
}


@dataclass(frozen=True)
class ModelSpec:
    architecture: str
    layers: int
    hidden: int
    intermediate: int
    heads: int
    kv_heads: int  # 1 with latent attention, whose heads all read the same rows.
    head_dim: int  # Of queries and keys.
    value_dim: int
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
    latent: LatentSpec | None
    sinks: int  # Learned keys that every query attends to.
    sink_values: bool  # Or else their values are zeros.
    sandwich_norms: bool  # A block's output is normed before it joins the residual stream.
    draft_layers: int  # Stored after the others, for multi-token prediction.
    draft_chains_normed: bool  # A draft step passes its state to the next after its last norm, or else before.
    fp8: Fp8Spec | None

    @property
    def is_pangu(self) -> bool:
        return self.architecture == ARCHITECTURES[PANGU]

    @property
    def indexed_layers(self) -> int:
        return sum(bool(self.latent and self.latent.indexer_at(layer)) for layer in range(self.layers))

    @property
    def attention_weights(self) -> int:
        """How many there are in all layers."""
        latent, hidden = self.latent, self.hidden
        if not latent:
            return self.layers * (self.heads + self.kv_heads) * (self.head_dim + self.value_dim) * hidden
        head = (latent.query_rank or hidden) * self.head_dim + latent.rank * latent.plain
        head += (latent.rank + hidden) * self.value_dim
        weights = self.layers * ((latent.query_rank + latent.row_width) * hidden + self.heads * head)
        if indexer := latent.indexer:
            each = (indexer.width + indexer.heads) * hidden + indexer.heads * indexer.width * latent.query_rank
            weights += self.indexed_layers * each
        return weights

    def has_experts_at(self, layer: int) -> bool:
        """A draft head always has them."""
        return self.mixture is not None and (layer in self.mixture.layers or layer >= self.layers)


class _Heads(NamedTuple):
    kv_heads: int
    key_width: int
    value_width: int
    turning: int
    interleaved: bool
    latent: LatentSpec | None = None


def load_model_spec(folder: Path, overrides: Mapping[str, Any], quantization: str | None = None) -> ModelSpec:
    path = folder / "config.json"
    where = f"{path} (with --hf-overrides)" if overrides else str(path)
    stored = read_json_object(path)
    if "architectures" in overrides:  # The user has chosen the family.
        stored.pop("model_type", None)
    rope = rope_overrides(Fields(stored, str(path)), Fields(overrides, "--hf-overrides"))
    spec = parse_model_spec(_merged(stored, overrides) | rope, where)
    check_quantization_files(folder, spec.fp8)
    return replace(spec, fp8=QUANTISE_WHILE_LOADING) if quantization and not spec.fp8 else spec


def parse_model_spec(config: Mapping[str, Any], where: str = "config.json") -> ModelSpec:
    family = _family(Fields(config, where))
    fields = Fields({**_DEFAULTS.get(family, {}), **config}, where)
    _refuse_unsupported(fields, family)
    layers, max_context = fields.get("num_hidden_layers", int), fields.get("max_position_embeddings", int)
    rope_fields = rope_settings(fields, where)
    if family == PANGU:  # Its makers' code ignores any scaling.
        rope_fields.values.pop("rope_type", None)
    rope = parse_rope(rope_fields, max_context)
    if rope.kind == "yarn":
        max_context = max(max_context, int(rope.original_context * rope.factor))
    heads = _heads(fields, rope_fields, family, layers, where)
    is_glm4 = family == "glm4_moe"
    attention_bias = family != "qwen2" and fields.get("attention_bias", bool, False)
    dtype_key = fields.spelling("dtype", "torch_dtype")
    dtype = fields.get(dtype_key, str, "bfloat16")
    if dtype not in DTYPE_BYTES:
        raise fields.refuse(dtype_key, f"supported are {', '.join(DTYPE_BYTES)}")
    mixture = _MIXTURES[family](fields, layers) if family in _MIXTURES else None
    return ModelSpec(
        architecture=ARCHITECTURES[family],
        layers=layers,
        hidden=fields.get("hidden_size", int),
        intermediate=fields.get("intermediate_size", int),
        heads=fields.get("num_attention_heads", int),
        kv_heads=heads.kv_heads,
        head_dim=heads.key_width,
        value_dim=heads.value_width,
        vocab=fields.get("vocab_size", int),
        max_context=max_context,
        norm_eps=fields.get("rms_norm_eps", float, 1e-5 if family.startswith(("glm", PANGU)) else 1e-6),
        rope=replace(rope, share=heads.turning / heads.key_width, interleaved=heads.interleaved),
        qkv_bias=family == "qwen2" or attention_bias,
        output_bias=attention_bias and not is_glm4,
        mlp_bias=family == "llama" and fields.get("mlp_bias", bool, False),
        qk_norm=fields.get("use_qk_norm", bool, False) if is_glm4 else family.startswith("qwen3"),
        tied_embeddings=fields.get("tie_word_embeddings", bool, False),
        dtype=dtype,
        eos_token_ids=parse_token_ids(config.get("eos_token_id"), f"'eos_token_id' in {where}"),
        mixture=mixture if mixture and mixture.layers else None,
        latent=heads.latent,
        sinks=fields.count("param_sink_number", 0) if family == PANGU else 0,
        sink_values=family == PANGU and fields.get("param_sink_with_value", bool, False),
        sandwich_norms=family == PANGU and fields.get("sandwich_norm", bool, False),
        draft_layers=fields.count("num_nextn_predict_layers", 1) if family in _DRAFTING else 0,
        draft_chains_normed=not family.startswith("glm4"),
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
    named, model_type = fields.values.get("architectures"), fields.values.get("model_type")
    for family, architecture in ARCHITECTURES.items():
        if named in ([architecture], architecture) or (not named and model_type == family):
            if model_type not in (None, family, _OTHER_MODEL_TYPES.get(family)):  # transformers goes by this one.
                raise fields.refuse(
                    "model_type",
                    f"that disagrees with 'architectures', {architecture}. If the latter is right, pass "
                    f"""--hf-overrides '{{"model_type": "{family}"}}'""",
                )
            return family
    key = "architectures" if named else "model_type"
    raise fields.refuse(key, f"supported architectures are {', '.join(ARCHITECTURES.values())}")


def _refuse_unsupported(fields: Fields, family: str) -> None:
    for key in ("attention_bias", "qkv_bias", "mlp_bias") if family in (*_LATENT, PANGU) else ():
        if fields.get(key, bool, False):
            raise fields.refuse(key, "biases are not supported in this architecture")
    if fields.get("hidden_act", str, "silu") not in ("silu", "swish"):
        raise fields.refuse("hidden_act", "only 'silu' is supported")
    fields.require(is_causal=True)
    if family in ("deepseek_v2", *_SPARSE):
        fields.require(rope_interleave=True)  # transformers has no other layout for them.
    if fields.values.get("per_layer_config"):
        raise fields.refuse("per_layer_config", "settings for single layers are not supported")
    if fields.values.get("transformers_weights", SINGLE_FILE) not in (SINGLE_FILE, INDEX_FILE):
        raise fields.refuse("transformers_weights", f"rename that file to {SINGLE_FILE} or {INDEX_FILE}")
    if isinstance(fields.values.get("quantization"), dict):
        raise fields.refuse("quantization", "MLX's formats are not supported. Use the model's FP8 or bf16 release")
    layer_types = fields.values.get("layer_types")
    has_windows = isinstance(layer_types, list) and "sliding_attention" in layer_types
    if has_windows or fields.get("use_sliding_window", bool, False):
        raise fields.refuse(
            "layer_types" if has_windows else "use_sliding_window",
            "sliding windows are not supported. To attend to the whole context, "
            """pass --hf-overrides '{"use_sliding_window": false, "layer_types": null}'""",
        )


def _heads(fields: Fields, rope: Fields, family: str, layers: int, where: str) -> _Heads:
    def turning(width: int) -> int:
        if width % 2:
            raise ConfigError(f"{where} gives heads of {width} dimensions; rope needs an even number.")
        return turning_width(rope, width, partial=family == "glm4_moe")

    if family in _LATENT:
        indexer = parse_indexer(fields, layers, interleaved=family == "glm_moe_dsa") if family in _SPARSE else None
        latent = parse_latent(fields, whole_head_gain(rope), indexer)
        widths = (latent.plain + latent.turning, fields.get("v_head_dim", int), turning(latent.turning))
        return _Heads(1, *widths, fields.get("rope_interleave", bool, True), latent)
    heads = fields.get("num_attention_heads", int)
    kv_heads = fields.get("num_key_value_heads", int, heads)
    if heads % kv_heads:
        raise fields.refuse("num_key_value_heads", f"it must divide num_attention_heads ({heads})")
    if family == PANGU:
        rope.values.pop("partial_rotary_factor", None)  # `qk_rope_dim` says the same.
        plain, turned = fields.get("qk_nope_dim", int), turning(fields.get("qk_rope_dim", int))
        return _Heads(kv_heads, plain + turned, fields.get("v_channels", int), turned, interleaved=True)
    width = fields.get("head_dim", int, 128 if family == "qwen3" else fields.get("hidden_size", int) // heads)
    return _Heads(kv_heads, width, width, turning(width), interleaved=False)
