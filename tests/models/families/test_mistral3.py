import pytest
from transformers import Mistral3Config

from shardline.errors import ConfigError
from shardline.models.families import load_model_spec, parse_model_spec
from tests.checkpoints import TINY_SHAPE, YARN_ROPE, edit_config, save_random_checkpoint
from tests.multimodal import save_multimodal_checkpoint
from tests.worker.threaded_gang import assert_shardings_match

# Queries grow twice within TOKENS.
MINISTRAL_ROPE = YARN_ROPE | {"original_max_position_embeddings": 20, "llama_4_scaling_beta": 0.1}


@pytest.mark.parametrize(
    "rope",
    [
        MINISTRAL_ROPE | {"mscale": 1.0, "mscale_all_dim": 1.0},
        MINISTRAL_ROPE | {"mscale": 1.0, "mscale_all_dim": 0.0, "beta_fast": 4.0, "llama_4_scaling_beta": 0},
    ],
    ids=["query scaling", "amplitude"],
)
def test_mistral_3_with_a_ministral_text_model(tmp_path, rope):
    save_multimodal_checkpoint(tmp_path, "mistral3", "ministral3", rope_parameters=rope, tie_word_embeddings=True)
    gangs = assert_shardings_match(tmp_path, tmp_path, [(1, None), (2, None), (3, None), (4, None)])
    assert (gangs[0].logprobs(chunk=7) - gangs[0].logprobs()).abs().max() < 1e-4


def test_mistral_3_with_a_mistral_text_model_and_no_other(tmp_path):
    save_multimodal_checkpoint(tmp_path, "mistral3", "mistral", sliding_window=None)
    assert_shardings_match(tmp_path, tmp_path, [(2, None)])
    with pytest.raises(ConfigError, match=r"mistral4.*must be mistral or ministral3"):
        load_model_spec(tmp_path, {"text_config": {"model_type": "mistral4"}})


@pytest.mark.parametrize("text", [{}, {"sliding_window": None}, {"model_type": "ministral3"}])
def test_mistral_3_has_the_default_window_of_its_text_model(text):
    text = TINY_SHAPE | {"model_type": "mistral"} | text
    spec = parse_model_spec({"model_type": "mistral3", "text_config": text})
    assert spec.layers[0].mixer.window == Mistral3Config(text_config=dict(text)).text_config.sliding_window


def test_ministral_3_has_its_own_default_rope(tmp_path):
    edit_config(save_random_checkpoint(tmp_path, "ministral3"), rope_parameters=None)
    assert_shardings_match(tmp_path, tmp_path, [(1, None)])


@pytest.mark.parametrize("named", [{}, {"architectures": ["MistralForCausalLM"], "model_type": "mistral"}])
def test_the_first_ministral_has_windows_in_some_layers(tmp_path, named):
    windows = {"sliding_window": 10, "layer_types": ["sliding_attention", "full_attention"]}
    edit_config(save_random_checkpoint(tmp_path, "ministral", **windows), **named)
    assert_shardings_match(tmp_path, tmp_path, [(2, None)])
