"""Mixtures of experts against transformers, in every way of sharding them."""

import json
from itertools import product

import pytest
import torch

from shardline.checkpoint.headers import read_headers
from shardline.errors import ConfigError
from tests.checkpoints import PANGU, TINY_FAMILIES, TINY_SHAPE, edit_tensors, save_random_checkpoint
from tests.configs import QWEN3_MOE
from tests.worker.threaded_gang import ThreadedGang, assert_shardings_match


@pytest.mark.parametrize("family", ["qwen3_moe", "glm4_moe"])
@pytest.mark.parametrize("fused", [False, True])
def test_every_sharding_matches(tmp_path, family, fused):
    save_random_checkpoint(tmp_path, family, fused_experts=fused)
    assert ("model.layers.2.mlp.experts.gate_up_proj" in read_headers(tmp_path)) == fused
    assert_shardings_match(tmp_path, tmp_path, [*product((1, 2, 3, 4), (None, "linear", "round_robin"))])


@pytest.mark.parametrize(
    ("family", "config", "ranks"),
    [
        ("qwen3_moe", {"num_experts": 72, "num_experts_per_tok": 8}, 5),
        ("qwen3_moe", {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 4}, 5),
        ("qwen3_moe", {"norm_topk_prob": False, "decoder_sparse_step": 2, "mlp_only_layers": []}, 2),
        ("glm4_moe", {"n_routed_experts": 3, "n_group": 1, "topk_group": 1, "num_experts_per_tok": 2}, 4),
        ("glm4_moe", {"first_k_dense_replace": 0, "attention_bias": False, "use_qk_norm": False}, 2),
    ],
    ids=["72-on-5", "a-rank-holds-none", "sparse-step", "a-rank-holds-only-shared", "plain-glm"],
)
def test_unusual_shapes_match(tmp_path, family, config, ranks):
    save_random_checkpoint(tmp_path, family, **config)
    assert_shardings_match(tmp_path, tmp_path, [(ranks, None), (ranks, "linear")])


def test_the_prediction_layer_is_skipped_and_nothing_beyond_it(tmp_path):
    save_random_checkpoint(tmp_path, "glm4_moe")
    edit_tensors(tmp_path, lambda tensors: tensors.update({"model.layers.3.enorm.weight": torch.ones(96)}))
    assert_shardings_match(tmp_path, tmp_path, [(1, None)])
    edit_tensors(tmp_path, lambda tensors: tensors.update({"model.layers.30.enorm.weight": torch.ones(96)}))
    with pytest.raises(ConfigError, match=r"unexpected tensor model\.layers\.30\.enorm"):
        ThreadedGang(tmp_path)


def test_the_routing_bias_stays_in_float32(tmp_path):
    save_random_checkpoint(tmp_path, "glm4_moe")
    narrow, wide = (ThreadedGang(tmp_path, dtype=dtype).models[0] for dtype in (torch.bfloat16, torch.float32))
    assert torch.equal(narrow.mlps[1]._experts.router.bias, wide.mlps[1]._experts.router.bias)


@pytest.mark.parametrize("quantization", [None, "fp8"])
@pytest.mark.full
def test_dummy_weights_spread_tokens_evenly_at_full_depth(tmp_path, quantization):
    narrowed = {"hidden_size": 256, "num_attention_heads": 4, "head_dim": 64, "moe_intermediate_size": 32}
    (tmp_path / "config.json").write_text(json.dumps(QWEN3_MOE | narrowed | {"vocab_size": 1000}))
    gang = ThreadedGang(tmp_path, quantization=quantization, dummy=True)
    assert gang.logprobs(torch.arange(16)).isfinite().all()
    chosen, routings = gang.models[0].expert_usage.tolist()
    assert routings == 48
    assert chosen / routings == pytest.approx(128 * (1 - (1 - 8 / 128) ** 16), rel=0.05)


@pytest.mark.parametrize("family", ["glm_moe_dsa", PANGU])
def test_dummy_weights_spread_tokens_under_latent_attention_and_sandwich_norms(tmp_path, family):
    experts = {
        "n_routed_experts": 64,
        "num_experts_per_tok": 4,
        "moe_intermediate_size": 32,
        "n_group": 1,
        "topk_group": 1,
    }
    deep = {"model_type": family, "num_hidden_layers": 47, "hidden_size": 256}
    (tmp_path / "config.json").write_text(json.dumps(TINY_SHAPE | TINY_FAMILIES[family] | experts | deep))
    gang = ThreadedGang(tmp_path, dummy=True)
    assert gang.logprobs(torch.arange(16)).isfinite().all()
    chosen, routings = gang.models[0].expert_usage.tolist()
    assert chosen / routings == pytest.approx(64 * (1 - (1 - 4 / 64) ** 16), rel=0.05)


def test_dummy_routers_agree_across_ranks(tmp_path):
    save_random_checkpoint(tmp_path, "glm4_moe")
    first, *others = (model.mlps[2]._experts.router for model in ThreadedGang(tmp_path, 3, dummy=True).models)
    assert all(torch.equal(first.weight, other.weight) and torch.equal(first.bias, other.bias) for other in others)
