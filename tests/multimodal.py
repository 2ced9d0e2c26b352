"""Random multimodal checkpoints, saved by transformers with their vision towers."""

import copy
import re
from functools import partial

import torch
from transformers import AutoConfig, AutoModelForImageTextToText

from tests.checkpoints import edit_tensors, randomise, tiny_shape

_QWEN_TOWER = {"depth": 1, "hidden_size": 16, "intermediate_size": 8, "num_heads": 1, "num_position_embeddings": 4}
_TOWER = {"num_hidden_layers": 1, "hidden_size": 16, "intermediate_size": 8, "num_attention_heads": 1}


def save_multimodal_checkpoint(folder, family, text_family, fused_experts=False, **config):
    """`config` overrides the text model's tiny shape. With `fused_experts`, tensors keep transformers' own names."""
    text = copy.deepcopy(tiny_shape(text_family) | config | {"model_type": text_family})
    tower = dict(_QWEN_TOWER if family.startswith("qwen") else _TOWER)
    tower |= {"out_hidden_size": text["hidden_size"]} if family.startswith("qwen") else {}
    outer = {"text_config": text, "vision_config": tower, "tie_word_embeddings": text["tie_word_embeddings"]}
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        model = randomise(AutoModelForImageTextToText.from_config(AutoConfig.for_model(family, **outer)))
        model.save_pretrained(folder, save_original_format=not fused_experts)
    if family == "kimi_k25":  # transformers gives its text layers the name that the releases use only in the tower.
        renamed = partial(re.sub, r"^(language_model\.model)\.blocks", r"\1.layers")
        edit_tensors(folder, lambda tensors: tensors.update({renamed(name): tensors.pop(name) for name in [*tensors]}))
    return folder
