"""How a model that embeds or scores its input, and generates nothing, gets its result from the last hidden states."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, cast

from shardline.checkpoint.config_fields import Fields
from shardline.checkpoint.modules import Modules, read_modules
from shardline.checkpoint.tensors import Linear
from shardline.config.pooling import PoolingFlags, PoolingMode
from shardline.errors import ConfigError
from shardline.models.sublayer import Scope

ANSWERS_KEY = "classifier_from_token"  # vLLM's.
SCORE_MODULE = "score"

_CLASSIFIER, _HEADLESS = "ForSequenceClassification", "Model"
_RERANKER_OVERRIDES = f'{{"{ANSWERS_KEY}": ["no", "yes"], "is_original_qwen3_reranker": true}}'
_ACTIVATIONS = {"Sigmoid": True, "Identity": False}


@dataclass(frozen=True)
class Pooler:
    task: Literal["embed", "score"]
    mode: PoolingMode
    activates: bool  # An embedding is scaled to length 1, and a score goes through a sigmoid.
    # A language model's score is the logit of the last of these tokens, less that of any other. Workers get ids.
    answers: tuple[int | str, ...] = ()
    has_qwen_prompt: bool = False  # It was trained on the prompt of Qwen3-Reranker, which its files may lack.
    lower_case: bool = False
    max_length: int | None = None

    def head(self, root: Scope, lm_head: str) -> Linear:
        """A decoder's logits for a score. Every rank holds them all."""
        ids = [each if isinstance(each, int) else 0 for each in self.answers]
        parts = [root.projection(lm_head, root.hidden, root.vocab, range(each, each + 1)) for each in ids]
        return Linear([parts or [root.projection(SCORE_MODULE, root.hidden, 1)]], quantisable=False, dequantised=True)


def pooling_architectures(architecture: str) -> list[str]:
    """The names of a language model's classes that have another head, or none."""
    stem = architecture.removesuffix("ForCausalLM")
    return [] if stem == architecture else [stem + _CLASSIFIER, stem + _HEADLESS]


def read_pooler(config: Fields, is_encoder: bool, folder: Path | None, flags: PoolingFlags) -> Pooler | None:
    """None for a model that generates."""
    named = config.values.get("architectures") or ""
    name = named if isinstance(named, str) else named[0]
    classifies = name.endswith(_CLASSIFIER)
    can_generate = not (is_encoder or classifies or name.endswith(_HEADLESS))
    if flags.runner == "generate" and not can_generate:
        raise config.refuse("architectures", "such a model cannot generate. Leave out --runner generate")
    if can_generate and (flags.runner == "generate" or (flags.runner, flags.convert) == ("auto", "none")):
        return None
    modules = read_modules(folder)
    answers = () if is_encoder else _read_answers(config) or modules.answers
    if flags.convert == "classify" or (flags.convert != "embed" and not modules.mode and (classifies or answers)):
        _check_head(config, classifies, answers)
        activates = _has_sigmoid(config, modules) if flags.activates is None else flags.activates
        mode = _choose_mode(flags.mode, is_encoder)
        qwen = config.get("is_original_qwen3_reranker", bool, False)
        pooler = Pooler("score", mode, activates, answers, qwen)
    elif not can_generate or modules.mode or flags.runner == "pooling" or flags.convert == "embed":
        activates = modules.normalises if flags.activates is None else flags.activates
        pooler = Pooler("embed", _choose_mode(flags.mode or modules.mode, is_encoder), activates)
    else:
        return None
    return replace(pooler, lower_case=modules.lower_case, max_length=flags.max_length or modules.max_length)


def _choose_mode(given: str | None, is_encoder: bool) -> PoolingMode:
    supported = ("cls", "mean", "last") if is_encoder else ("last",)
    if given is not None and given not in supported:
        kind = "an encoder" if is_encoder else "a causal model"
        raise ConfigError(
            f"The model's pooling is {given}, but that of {kind} can only be {' or '.join(supported)}. Use another "
            f"""model, or if that is right for this one, pass --pooler-config '{{"pooling_type": "{supported[0]}"}}'."""
        )
    return cast(PoolingMode, given or supported[0])


def _read_answers(config: Fields) -> tuple[int | str, ...]:
    answers = config.values.get(ANSWERS_KEY, [])
    if not isinstance(answers, list) or len(answers) > 2 or not all(type(each) in (int, str) for each in answers):
        raise config.refuse(ANSWERS_KEY, 'it must list one token, or two such as ["no", "yes"]')
    if answers:
        config.require(method="from_2_way_softmax" if len(answers) == 2 else "no_post_processing")
    return tuple(answers)


def _check_head(config: Fields, classifies: bool, answers: tuple[int | str, ...]) -> None:
    if not (classifies or answers):
        raise ConfigError(
            f"{config.where} describes no head that gives scores. To embed, leave out --convert. "
            f"For Qwen3-Reranker, pass --hf-overrides '{_RERANKER_OVERRIDES}'."
        )
    vocab = config.get("vocab_size", int)
    if unknown := [each for each in answers if isinstance(each, int) and not 0 <= each < vocab]:
        raise ConfigError(f"The score is the logit of token {unknown[0]}, but the model's ids end at {vocab - 1}.")
    labels = len(config.section("id2label").values) or config.get("num_labels", int, 2)
    if not answers and labels != 1:
        raise config.refuse("architectures", f"it has {labels} labels, and only a reranker's one score is served")


def _has_sigmoid(config: Fields, modules: Modules) -> bool:
    """As in sentence-transformers, unless vLLM's key has made the model a reranker."""
    named = (
        (None if ANSWERS_KEY in config.values else modules.activation)
        or config.section("sentence_transformers").values.get("activation_fn")
        or config.values.get("sbert_ce_default_activation_function", "Sigmoid")
    )
    if (name := str(named).rpartition(".")[2]) not in _ACTIVATIONS:
        raise ConfigError(
            f"The model's scores go through {named}; supported are Sigmoid and Identity. "
            """For its logits, pass --pooler-config '{"use_activation": false}'."""
        )
    return _ACTIVATIONS[name]
