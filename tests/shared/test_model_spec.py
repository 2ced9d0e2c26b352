import json
import math

import pytest

from shardline.errors import ConfigError
from shardline.model_spec import RopeSpec, load_model_spec, parse_model_spec
from tests.configs import LLAMA


def test_families_differ_in_biases_norms_and_default_head_size():
    specs = [
        parse_model_spec(LLAMA | {"architectures": None, "model_type": family})
        for family in ("llama", "qwen2", "qwen3")
    ]
    assert [(spec.qkv_bias, spec.qk_norm, spec.head_dim) for spec in specs] == [
        (False, False, 64),
        (True, False, 64),
        (False, True, 128),
    ]


@pytest.mark.parametrize(("written", "ids"), [(None, ()), (0, (0,)), ([1, 2], (1, 2))])
def test_eos_is_absent_one_id_or_several(written, ids):
    assert parse_model_spec(LLAMA | {"eos_token_id": written}).eos_token_ids == ids


def test_old_and_new_spellings_of_rope_agree():
    old = {"rope_theta": 1e6, "rope_scaling": {"type": "linear", "factor": 2}}
    new = {"rope_parameters": {"rope_type": "linear", "rope_theta": 1e6, "factor": 2.0}}
    assert parse_model_spec(LLAMA | old).rope == parse_model_spec(LLAMA | new).rope == RopeSpec("linear", 1e6, 2)


def test_an_override_adds_yarn_and_extends_the_context(tmp_path):
    config = LLAMA | {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    spec = load_model_spec(tmp_path, {"rope_parameters": {"rope_type": "yarn", "factor": 4}})
    assert (spec.max_context, spec.rope.theta) == (32768, 1e6)
    assert spec.rope.amplitude == pytest.approx(1 + 0.1 * math.log(4))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"architectures": ["GPT2LMHeadModel"]}, "GPT2LMHeadModel.*supported architectures are Llama"),
        ({"rope_scaling": {"rope_type": "longrope"}}, "longrope.*supported are default"),
        ({"rope_scaling": {"rope_type": "yarn"}}, "no 'factor'"),
        ({"hidden_size": None}, "no 'hidden_size'"),
        ({"hidden_size": "576"}, "'hidden_size'.*whole number"),
        ({"num_hidden_layers": 0}, "'num_hidden_layers'.*positive"),
        ({"num_key_value_heads": 2}, "must divide"),
        ({"tie_word_embeddings": "false"}, "true or false"),
        ({"use_sliding_window": True}, "--hf-overrides"),
        ({"hidden_act": "gelu"}, "only 'silu'"),
        ({"eos_token_id": "</s>"}, "token id"),
    ],
)
def test_what_cannot_be_served_is_refused_by_name(change, message):
    with pytest.raises(ConfigError, match=message):
        parse_model_spec(LLAMA | change)
