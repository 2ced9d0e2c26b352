"""A multimodal checkpoint serves its text model."""

import json

import pytest
import torch

from shardline.errors import ConfigError
from shardline.models.families import load_model_spec
from tests.checkpoints import edit_tensors, save_random_checkpoint
from tests.configs import BLOCK_FP8, LLAMA
from tests.models.test_families import BY_TYPE, serve_only
from tests.worker.threaded_gang import ThreadedGang, expected_logprobs


def wrap(folder, text, **outer):
    config = {"architectures": ["LlamaForCausalLM"], "text_config": text | {"model_type": "inner"}} | outer
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.mark.parametrize(
    ("model", "head", "tower"),
    [
        ("model.language_model.", "lm_head.", "model.tower"),
        ("language_model.model.", "language_model.lm_head.", "tower"),
    ],
)
def test_the_text_model_is_found_and_only_named_towers_are_skipped(tmp_path, monkeypatch, model, head, tower):
    def nest(tensors):
        for name in list(tensors):
            tensors[name.replace("model.", model).replace("lm_head.", head)] = tensors.pop(name)
        tensors[f"{tower}.patches.weight"] = torch.ones(3, dtype=torch.int64)

    expected, size = (
        expected_logprobs(save_random_checkpoint(tmp_path, "llama")),
        ThreadedGang(tmp_path).weights[0].bytes,
    )
    edit_tensors(wrap(tmp_path, json.loads((tmp_path / "config.json").read_text())), nest)
    with pytest.raises(ConfigError, match=f"unexpected tensor {tower}"):
        ThreadedGang(tmp_path)
    serve_only(monkeypatch, BY_TYPE["llama"]._replace(skipped=("tower",)))
    gang = ThreadedGang(tmp_path)
    assert (gang.logprobs() - expected).abs().max() < 1e-4 and gang.weights[0].bytes == size


@pytest.mark.parametrize("inside", [False, True])
def test_settings_are_read_inside_the_text_config_or_beside_it(tmp_path, inside):
    settings = BLOCK_FP8 | {"dtype": "float16", "tie_word_embeddings": True}
    text, outer = (settings, {}) if inside else ({}, settings)
    spec = load_model_spec(wrap(tmp_path, LLAMA | text | {"eos_token_id": 7}, **outer, eos_token_id=[1, 7]), {})
    assert (spec.has_format("fp8"), spec.dtype, spec.tied_embeddings) == (True, "float16", True)
    assert spec.eos_token_ids == (1, 7)
    overrides = {"num_hidden_layers": 3, "rope_theta": 50, "quantization_config": None}
    spec = load_model_spec(tmp_path, {"text_config": overrides} if inside else overrides)
    assert (len(spec.layers), spec.layers[0].mixer.rope.theta, spec.quantization) == (3, 50, None)


def test_zero_centred_norms_keep_their_low_bits(tmp_path, monkeypatch):
    save_random_checkpoint(tmp_path, "llama", dtype=torch.bfloat16)
    edit_tensors(tmp_path, lambda tensors: tensors["model.norm.weight"].fill_(2**-12))
    serve_only(monkeypatch, BY_TYPE["llama"]._replace(zero_centred_norms=True))
    norm = ThreadedGang(tmp_path, dtype=torch.bfloat16).models[0].head.norm._norm
    assert norm.weight.tolist() == [1 + 2**-12] * 96
