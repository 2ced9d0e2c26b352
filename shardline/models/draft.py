"""A draft model in a checkpoint of its own: DFlash or EAGLE-3. Both read the target model's residual stream."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from shardline.checkpoint.config_fields import Fields
from shardline.checkpoint.quantization import apply_quantization_flag
from shardline.checkpoint.tensors import Linear, Plain, Tensors
from shardline.config.settings import Settings
from shardline.errors import ConfigError
from shardline.models.attention import Attention
from shardline.models.families import DFLASH_MODEL_TYPE, parse_model_spec
from shardline.models.mlp import Mlp
from shardline.models.sharding import split
from shardline.models.spec import ModelSpec, Norms
from shardline.models.sublayer import Scope
from shardline.system.files import read_json_object

_METHODS = {
    "DFlashDraftModel": "dflash",
    **dict.fromkeys(("LlamaForCausalLMEagle3", "Eagle3LlamaForCausalLM", "Eagle3Qwen3ForCausalLM"), "eagle3"),
}
_SPECULATORS_LAYER = "transformer_layer_config"  # Where the `speculators` library keeps the layers' config.


@dataclass(frozen=True)
class DraftSpec:
    folder: Path
    model: ModelSpec  # Its own layers. The hidden size and the vocabulary are the target's.
    taps: tuple[int, ...]  # The target's layers whose inputs it reads. One past the last stands for that one's output.
    vocab: int  # Of its output head. If that is smaller than the target's, `d2t` maps its ids.
    stores_embedding: bool  # As such releases do. The stored tensors decide, where they are at hand.
    mask_token: int | None = None  # Only DFlash has one.
    causal_windows: bool = True  # DFlash: a sliding-window layer sees no later token of the block.
    # EAGLE-3's, named as in its config.
    norm_before_residual: bool = False
    norm_before_fc: bool = False
    fc_norm: bool = False
    norm_output: bool = False

    @property
    def is_dflash(self) -> bool:
        return self.mask_token is not None

    def layer_scope(self, root: Scope, index: int) -> Scope:
        return root.within("midlayer" if root.first_stored("midlayer.hidden_norm.weight") else f"layers.{index}")

    def tensors(self, root: Scope) -> Tensors:
        """Those around its layers. Ranks split the inputs of `fc`, and the rows of the head."""
        shard, features = root.shard, len(self.taps) * root.hidden
        fc = root.row_parallel("fc", features, split(features, shard.ranks, finest=shard.unit)[shard.rank])
        hidden_norm = (root if self.is_dflash else self.layer_scope(root, 0)).norm("hidden_norm")
        tensors: Tensors = {"fc": Linear(fc.matrices, quantisable=False), "hidden_norm": hidden_norm}
        tensors["norm"] = root.norm("norm")
        if self.norm_before_fc:
            tensors["input_norm"] = root.norm("input_norm", features)
        for index in range(self.fc_norm * len(self.taps)):
            tensors[f"fc_norm.{index}"] = root.norm(f"fc_norm.{index}")
        stored = root.inventory.stored
        if "embed_tokens.weight" in stored if stored else self.stores_embedding:
            tensors["embedding"] = Plain({"embed_tokens.weight": (root.vocab, shard.vocab)}, (root.hidden,), 1.0)
        head = root.column_parallel({"lm_head": (self.vocab, split(self.vocab, shard.ranks)[shard.rank])})
        if self.vocab < root.vocab or (root.inventory.holds(head.matrices[0][0]) if stored else not self.is_dflash):
            tensors["head"] = head._replace(quantisable=False)
        return tensors

    def kv_projection(self, root: Scope, index: int) -> Linear:
        """A layer's QKV projection without the queries, for the positions that only fill its cache."""
        qkv = self.model.layers[index].mixer.tensors(self.layer_scope(root, index))["qkv"]
        assert isinstance(qkv, Linear)
        bias = qkv.bias and qkv.bias._replace(sources=dict(list(qkv.bias.sources.items())[1:]))
        return Linear([qkv.matrices[0][1:]], bias=bias)


def with_draft(target: ModelSpec, settings: Settings, folder: Path | None = None) -> ModelSpec:
    """Add the draft model that the settings name, if any. Give its `folder` if they name it on the Hub."""
    speculation = settings.speculation
    if not (speculation and speculation.model):
        return target
    folder = folder or Path(speculation.model)
    values = read_json_object(folder / "config.json")
    config = Fields(values, str(folder / "config.json"))
    if (method := _method(config)) != speculation.method:
        raise ConfigError(
            f"--speculative-config has the method {speculation.method}, but {speculation.model} is a checkpoint "
            f"for {method}. Set the method to that."
        )
    inner = config.section(_SPECULATORS_LAYER) if _SPECULATORS_LAYER in config.values else config
    for each, key in ((inner, "hidden_size"), (config, "target_hidden_size")):
        if each.get(key, int, target.hidden) != target.hidden:
            raise _mismatch(each, key, target.hidden)
    if inner.get("vocab_size", int) != target.vocab:
        raise _mismatch(inner, "vocab_size", target.vocab)
    if (vocab := config.get("draft_vocab_size", int, target.vocab)) > target.vocab:
        raise config.refuse("draft_vocab_size", f"it must be at most 'vocab_size', {target.vocab}")
    model = _read_layers(values | inner.values, inner, folder, method)
    model = replace(model, quantization=apply_quantization_flag(speculation.quantization, model.quantization))
    draft = DraftSpec(folder, model, (), vocab, stores_embedding=inner is not config)
    if method == "dflash":
        return replace(target, draft=_read_dflash(draft, config, target, speculation.drafts))
    return replace(target, draft=_read_eagle3(draft, config, target))


def _method(config: Fields) -> str:
    if "speculators_model_type" in config.values:
        if (method := config.get("speculators_model_type", str)) not in _METHODS.values():
            raise config.refuse("speculators_model_type", "supported are 'dflash' and 'eagle3'")
        return method
    for name, method in _METHODS.items():
        if config.values.get("architectures") == [name]:
            return method
    raise config.refuse("architectures", f"supported draft models are {', '.join(_METHODS)}")


def _read_layers(values: dict[str, Any], config: Fields, folder: Path, method: str) -> ModelSpec:
    values = values | {"architectures": None}  # The model type then selects the family.
    if method == "dflash":
        values |= {"model_type": DFLASH_MODEL_TYPE} | (
            {"use_sliding_window": True} if values.get("layer_types") else {}
        )
    model = parse_model_spec(values, config.where, folder)
    for mixer, ffn, norms, _ in model.layers:
        if not (isinstance(mixer, Attention) and isinstance(ffn, Mlp) and norms == Norms()) or mixer.fused_qkv:
            raise config.refuse("model_type", "a draft model's layers must be like Llama's")
    return model


def _read_dflash(draft: DraftSpec, config: Fields, target: ModelSpec, drafts: int) -> DraftSpec:
    layers = len(target.layers)
    if config.get("num_target_layers", int, layers) != layers:
        raise _mismatch(config, "num_target_layers", layers)
    if "dflash_config" in config.values:
        own = config.section("dflash_config")
        taps, causal = _read_taps(own, "target_layer_ids", target, 1), own.get("causal", bool, True)
    else:
        own, taps = config, _read_taps(config, "aux_hidden_state_layer_ids", target)
        causal = not config.get("sliding_window_non_causal", bool, True)
    own.require(sample_from_anchor=False, use_aux_hidden_state=True)
    if drafts >= (block := config.get("block_size", int, own.values.get("block_size"))):
        raise ConfigError(
            f"In --speculative-config, num_speculative_tokens is {drafts}, but this draft model's blocks hold "
            f"{block} tokens, of which one is known. It must be at most {block - 1}."
        )
    if type(mask_token := own.values.get("mask_token_id")) is not int or not 0 <= mask_token < target.vocab:
        raise own.refuse("mask_token_id", f"it must be a token id below {target.vocab}")
    return replace(draft, taps=taps, mask_token=mask_token, causal_windows=causal)


def _read_eagle3(draft: DraftSpec, config: Fields, target: ModelSpec) -> DraftSpec:
    if len(draft.model.layers) != 1:
        raise ConfigError(f"{config.where} gives {len(draft.model.layers)} layers. Use an EAGLE-3 model with one.")
    own = Fields(config.values | config.section("eagle_config").values, config.where)
    own.require(use_aux_hidden_state=True)
    key, layers = "eagle_aux_hidden_state_layer_ids", len(target.layers)
    taps = _read_taps(Fields({key: own.values.get(key) or [2, layers // 2, layers - 3]}, own.where), key, target)
    (layer,) = draft.model.layers
    assert isinstance(layer.mixer, Attention)
    layer = layer._replace(mixer=replace(layer.mixer, inputs=2 * target.hidden))  # An embedding beside a state.
    return replace(
        draft,
        model=replace(draft.model, layers=(layer,)),
        taps=taps,
        norm_before_residual=own.get("norm_before_residual", bool, _SPECULATORS_LAYER in config.values),
        norm_before_fc=own.get("norm_before_fc", bool, False),
        fc_norm=own.get("fc_norm", bool, False),
        norm_output=own.get("norm_output", bool, False),
    )


def _read_taps(config: Fields, key: str, target: ModelSpec, shift: int = 0) -> tuple[int, ...]:
    """`shift` is 1 where the config names the layers whose outputs are read."""
    taps, layers = tuple(index + shift for index in config.counts(key)), len(target.layers)
    if not taps or max(taps) > layers:
        raise config.refuse(key, f"it must list some of the target's {layers} layers. Use a draft model made for it")
    return taps


def _mismatch(config: Fields, key: str, expected: int) -> ConfigError:
    return config.refuse(key, f"the target model has {expected}. Use a draft model that was trained for it")
