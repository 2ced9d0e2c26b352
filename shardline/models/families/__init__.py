"""From `config.json` to a ModelSpec. Each other file here is found by itself, and lists its `FAMILIES`."""

import logging
import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from functools import cache
from importlib import import_module
from itertools import chain
from pathlib import Path
from pkgutil import iter_modules
from typing import Any

from shardline.checkpoint.config_fields import Fields, parse_token_ids
from shardline.checkpoint.headers import INDEX_FILE, SINGLE_FILE
from shardline.checkpoint.image_processor import read_image_processor
from shardline.checkpoint.quantization import apply_quantization_flag, read_quantization
from shardline.config.pooling import AUTO_POOLING, PoolingFlags
from shardline.config.settings import Settings
from shardline.errors import ConfigError
from shardline.models.encoder import Encoder
from shardline.models.pooler import SCORE_MODULE, Pooler, pooling_architectures, read_pooler
from shardline.models.recurrent import Recurrent
from shardline.models.rope import rope_overrides
from shardline.models.spec import DTYPE_BYTES, Family, ModelSpec
from shardline.system.files import read_json_object

log = logging.getLogger(__name__)

DFLASH_MODEL_TYPE = "qwen3"  # A DFlash draft model has these layers, whatever its target and its config say.
_MOST_LAYERS = 4096
_VIDEO_OPTIONS = ("fps", "num_frames", "do_sample_frames")  # Video is refused, so they change nothing.
_LOGIT_CAP = "final_logit_softcapping"
# What a multimodal config may say of its text model outside `text_config`.
_OUTER_KEYS = (
    *("architectures", "model_type", "dtype", "torch_dtype", "tie_word_embeddings", "transformers_weights"),
    *("quantization_config", "compression_config", "quantization"),
)


@cache
def all_families() -> list[Family]:
    return [family for file in iter_modules(__path__) for family in import_module(f"{__name__}.{file.name}").FAMILIES]


def load_model_spec(
    folder: Path, overrides: Mapping[str, Any], quantization: str | None = None, pooling: PoolingFlags = AUTO_POOLING
) -> ModelSpec:
    path = folder / "config.json"
    where = f"{path} (with --hf-overrides)" if overrides else str(path)
    stored = _text_model(read_json_object(path), str(path))
    if "text_config" in overrides:  # Keys apply to the text model, in this object or beside it.
        beside = {key: value for key, value in overrides.items() if key != "text_config"}
        inner = Fields(overrides, "--hf-overrides").section("text_config")
        overrides = _merged(beside, _renamed(inner.values | dict.fromkeys(inner.nulls)))
    if "architectures" in overrides:  # The user has chosen the family.
        stored.pop("model_type", None)
    rope = rope_overrides(Fields(stored, str(path)), Fields(overrides, "--hf-overrides"))
    spec = parse_model_spec(_merged(stored, overrides) | rope, where, folder, pooling)
    return replace(spec, quantization=apply_quantization_flag(quantization, spec.quantization))


def spec_for(folder: Path, settings: Settings) -> ModelSpec:
    return load_model_spec(folder, settings.hf_overrides, settings.quantization, settings.pooling)


def with_tower(
    spec: ModelSpec, folder: Path, settings: Settings, tensor_names: Callable[[], Collection[str]] = tuple
) -> ModelSpec:
    """The spec with its vision tower, if the model has one that is supported and the settings let images in.

    `tensor_names` lists the checkpoint's, or none if they are unknown. Many fine-tunes keep only the tower's config.
    """
    read = next((family.tower for family in all_families() if family.architecture == spec.architecture), None)
    if read is None or spec.pooler or not settings.image_limit:
        return spec
    config = Fields(_merged(read_json_object(path := folder / "config.json"), settings.hf_overrides), str(path))
    if "vision_config" not in config.values:
        return spec
    given = {key: value for key, value in settings.mm_processor_kwargs.items() if key not in _VIDEO_OPTIONS}
    where = f"the image processor's config{' (with --mm-processor-kwargs)' * bool(given)}"
    try:
        tower = read(config, Fields(_merged(read_image_processor(folder), given), where))
    except ConfigError as error:
        if given:
            raise
        log.warning("Images are refused, and only text is served: %s", error)
        return spec
    stored = {name.removeprefix("model.").partition(".")[0] for name in tensor_names()}
    if stored and (absent := [module for module in tower.modules if module not in stored]):
        log.warning("Images are refused, and only text is served: the checkpoint has no '%s' tensors.", absent[0])
        return spec
    if unknown := given.keys() - tower.options:
        raise ConfigError(f"--mm-processor-kwargs has '{min(unknown)}'; this model takes {', '.join(tower.options)}.")
    if tower.bidirectional and (settings.max_num_batched_tokens or math.inf) < tower.most_tokens:
        raise ConfigError(
            f"--max-num-batched-tokens is {settings.max_num_batched_tokens}, but a step must hold a whole image. "
            f"Use at least {tower.most_tokens}, or pass --language-model-only."
        )
    skipped = tuple(module for module in spec.skipped if module.removeprefix("model.") not in tower.modules)
    return replace(spec, tower=tower, skipped=skipped)


def parse_model_spec(
    values: Mapping[str, Any],
    where: str = "config.json",
    folder: Path | None = None,
    pooling: PoolingFlags = AUTO_POOLING,
) -> ModelSpec:
    values = _text_model(values, where)
    family = _find_family(Fields(values, where))
    config = Fields({**family.defaults, **values}, where)
    _refuse_unsupported(Fields({key: value for key, value in values.items() if key not in family.special_keys}, where))
    drafts = config.count(family.mtp.count_key, 1) if family.mtp else 0
    if config.layers + drafts > _MOST_LAYERS:
        key = family.mtp.count_key if family.mtp and drafts >= config.layers else "num_hidden_layers"
        raise config.refuse(key, f"a model may have at most {_MOST_LAYERS} layers")
    layers = tuple(family.layer(config, index) for index in range(config.layers + drafts))
    ropes = [layer.mixer.rope for layer in layers if not isinstance(layer.mixer, Recurrent)]
    context = max([config.get("max_position_embeddings", int), *(rope.extended_context for rope in ropes)])
    dtype_key = config.spelling("dtype", "torch_dtype")
    if (dtype := config.get(dtype_key, str, "bfloat16")) not in DTYPE_BYTES:
        raise config.refuse(dtype_key, f"supported are {', '.join(DTYPE_BYTES)}")
    quantization = read_quantization(config, folder)
    if quantization and quantization.method == "mxfp4" and not family.has_mxfp4_blocks:
        raise ConfigError(
            f"'quant_method' in {where} is 'mxfp4', a layout of experts that {family.architecture} does not have. "
            "Use a release in compressed-tensors' MXFP4, or in another format."
        )
    spec = ModelSpec(
        architecture=family.architecture,
        layers=layers[: config.layers],
        draft_layers=layers[config.layers :],
        hidden=config.get("hidden_size", int),
        vocab=config.get("vocab_size", int),
        max_context=context,
        norm_eps=config.get("rms_norm_eps", float, family.defaults.get("rms_norm_eps", 1e-6)),
        tied_embeddings=config.get("tie_word_embeddings", bool, False),
        dtype=dtype,
        eos_token_ids=parse_token_ids(values.get("eos_token_id"), f"'eos_token_id' in {where}"),
        quantization=quantization,
        embedding_scale=config.get("hidden_size", int) ** 0.5 if family.scales_embedding else 1.0,
        logit_cap=config.get(_LOGIT_CAP, float) if _LOGIT_CAP in config.values.keys() & family.special_keys else None,
        names=family.names,
        overflows_float16=family.overflows_float16,
        skipped=(*family.skipped, *(f"model.{module}" for module in family.skipped)),
        zero_centred_norms=family.zero_centred_norms,
        mtp=family.mtp,
        tool_syntax=family.tool_syntax,
    )
    pooler = read_pooler(config, family.encoder is not None, folder, pooling)
    return _pooled(spec, pooler, family.encoder(config) if family.encoder else None, config) if pooler else spec


def _pooled(spec: ModelSpec, pooler: Pooler, encoder: Encoder | None, config: Fields) -> ModelSpec:
    if encoder:
        # Most are stored in float32, which has no tensor cores. They were trained to run in float16.
        dtype = "bfloat16" if config.values.get(config.spelling("dtype", "torch_dtype")) == "bfloat16" else "float16"
        spec = replace(spec, encoder=encoder, max_context=encoder.max_context, norm_eps=encoder.norm_eps, dtype=dtype)
    unread = [spec.names.head] * (not pooler.answers) + [SCORE_MODULE] * (pooler.task == "embed")
    context = min(spec.max_context, pooler.max_length or spec.max_context)
    return replace(spec, pooler=pooler, max_context=context, skipped=(*spec.skipped, *unread))


def _text_model(values: Mapping[str, Any], where: str) -> dict[str, Any]:
    """Flatten a multimodal config. The outer architecture selects the family, which can read `text_model_type`."""
    outer = Fields(values, where)
    if "text_config" not in outer.values:
        return dict(values)
    inner = outer.section("text_config")
    flat = _renamed(values["text_config"]) | {key: outer.values[key] for key in _OUTER_KEYS if key in outer.values}
    if inner.values.get("tie_word_embeddings"):  # transformers 4 goes by this one. A stored head is used either way.
        flat["tie_word_embeddings"] = inner.values["tie_word_embeddings"]
    ends = (
        parse_token_ids(each.values.get("eos_token_id"), f"'eos_token_id' in {each.where}") for each in (outer, inner)
    )
    return flat | {"eos_token_id": list(dict.fromkeys(chain(*ends)))}


def _renamed(text: Mapping[str, Any]) -> dict[str, Any]:
    return {f"text_{key}" if key in ("architectures", "model_type") else key: value for key, value in text.items()}


def _merged(base: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    merged = dict(base)
    for key, value in overrides.items():
        both_objects = isinstance(value, dict) and isinstance(merged.get(key), dict)
        merged[key] = _merged(merged[key], value) if both_objects else value
    return merged


def _find_family(config: Fields) -> Family:
    named, model_type = config.values.get("architectures"), config.values.get("model_type")
    for family in all_families():
        spellings = (family.architecture, *family.aliases, *pooling_architectures(family.architecture))
        is_named = any(named in ([each], each) for each in spellings)
        if is_named or (not named and model_type == family.model_types[0]):
            if model_type not in (None, *family.model_types):  # transformers goes by this one.
                raise config.refuse(
                    "model_type",
                    f"that disagrees with 'architectures', {family.architecture}. If the latter is right, pass "
                    f"""--hf-overrides '{{"model_type": "{family.model_types[0]}"}}'""",
                )
            return family
    supported = ", ".join(family.architecture for family in all_families())
    raise config.refuse("architectures" if named else "model_type", f"supported architectures are {supported}")


def _refuse_unsupported(config: Fields) -> None:
    if config.get("hidden_act", str, "silu") not in ("silu", "swish"):
        raise config.refuse("hidden_act", "only 'silu' is supported")
    config.require(is_causal=True)
    if config.values.get("per_layer_config"):
        raise config.refuse("per_layer_config", "settings for single layers are not supported")
    if config.values.get("transformers_weights", SINGLE_FILE) not in (SINGLE_FILE, INDEX_FILE):
        raise config.refuse("transformers_weights", f"rename that file to {SINGLE_FILE} or {INDEX_FILE}")
    if isinstance(config.values.get("quantization"), dict):
        raise config.refuse("quantization", "MLX's formats are not supported. Use the model's FP8 or bf16 release")
    layer_types = config.values.get("layer_types")
    has_windows = isinstance(layer_types, list) and "sliding_attention" in layer_types
    if has_windows or config.get("use_sliding_window", bool, False):
        raise config.refuse(
            "layer_types" if has_windows else "use_sliding_window",
            "this architecture has no sliding windows. To attend to the whole context, "
            """pass --hf-overrides '{"use_sliding_window": false, "layer_types": null}'""",
        )
