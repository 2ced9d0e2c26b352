"""BERT, and RoBERTa and XLM-RoBERTa, which differ from it in their positions and in the names of their heads."""

from shardline.checkpoint.config_fields import Fields
from shardline.models.encoder import Encoder, EncoderAttention, EncoderMlp
from shardline.models.rope import RopeSpec
from shardline.models.spec import Family, LayerSpec, Norms

_NO_ROPE = RopeSpec("default", theta=1, dim=0)
_DEFAULTS = {"max_position_embeddings": 512, "type_vocab_size": 2, "layer_norm_eps": 1e-12}
_HEADS = ("ForMaskedLM", "ForPreTraining", "ForSequenceClassification")


def _layer(config: Fields, index: int) -> LayerSpec:
    config.require(hidden_act="gelu", position_embedding_type="absolute", is_decoder=False, add_cross_attention=False)
    hidden, heads = config.get("hidden_size", int), config.get("num_attention_heads", int)
    if hidden % heads:
        raise config.refuse("num_attention_heads", f"it must divide hidden_size ({hidden})")
    attention = EncoderAttention(heads, heads, hidden // heads, hidden // heads, _NO_ROPE)
    return LayerSpec(attention, EncoderMlp(config.get("intermediate_size", int)), Norms("", ""))


def _sizes(config: Fields) -> tuple[int, int, float]:
    tables = config.get("max_position_embeddings", int), config.get("type_vocab_size", int)
    return *tables, config.get("layer_norm_eps", float)


def _bert(config: Fields) -> Encoder:
    return Encoder("bert", *_sizes(config), None, ("bert.pooler.dense", "classifier"))


def _roberta(config: Fields) -> Encoder:
    pad_id = config.count("pad_token_id", 1)
    return Encoder("roberta", *_sizes(config), pad_id, ("classifier.dense", "classifier.out_proj"))


FAMILIES = [
    Family(
        f"{stem}Model",
        (model_type,),
        _layer,
        _DEFAULTS,
        aliases=tuple(stem + head for head in _HEADS),
        skipped=("cls", "lm_head"),
        special_keys=("hidden_act",),
        encoder=encoder,
    )
    for stem, model_type, encoder in (
        ("Bert", "bert", _bert),
        ("Roberta", "roberta", _roberta),
        ("XLMRoberta", "xlm-roberta", _roberta),
    )
]
