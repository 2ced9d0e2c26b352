"""The families with latent attention match transformers. The 48 tokens are four times the sparse ones' top-k."""

import pytest
import torch

from tests.checkpoints import TINY_LATENTS, edit_config, edit_tensors, save_random_checkpoint
from tests.e2e.reference import LOGPROB_TOLERANCE
from tests.fp8_checkpoints import BLOCKS, WHILE_LOADING, save_fp8_checkpoint
from tests.worker.threaded_gang import ThreadedGang, assert_shardings_match, expected_logprobs

SHARDINGS = [(1, None), (2, None), (2, "linear"), (4, None), (4, "round_robin")]
CHECKPOINTS = {family: (family, {}) for family in TINY_LATENTS} | {
    "shared-selections": ("glm_moe_dsa", {"num_hidden_layers": 4, "indexer_types": ["full", "shared"] * 2}),
    "large-norm-eps": ("glm4_moe_lite", {"rms_norm_eps": 0.1}),
    "half-split-rope": ("deepseek_v3", {"rope_interleave": False}),
    "fewer-heads-than-ranks": ("glm_moe_dsa", {"num_attention_heads": 3, "num_key_value_heads": 3}),
}


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_every_sharding_matches_transformers_whole_and_in_chunks(tmp_path, name):
    family, config = CHECKPOINTS[name]
    folder = save_random_checkpoint(tmp_path, family, **config)
    gang = assert_shardings_match(folder, folder, SHARDINGS)[0]
    for chunk in (1, 19):
        assert (gang.logprobs(chunk=chunk) - gang.logprobs()).abs().max() <= LOGPROB_TOLERANCE


def test_sparse_attention_is_dense_only_up_to_its_top_k(tmp_path):
    folder = save_random_checkpoint(tmp_path, "glm_moe_dsa")
    sparse = ThreadedGang(folder).logprobs()
    edit_config(folder, index_topk=512)
    differences = (ThreadedGang(folder).logprobs() - sparse).abs().amax(1)
    assert differences[:12].max() <= LOGPROB_TOLERANCE < differences[12:].min()


def test_layers_that_are_told_to_share_a_choice_leave_their_stored_indexers(tmp_path):
    folder = save_random_checkpoint(tmp_path, "glm_moe_dsa")
    edit_config(folder, indexer_types=["full", "shared", "full"])
    assert (ThreadedGang(folder).logprobs() - expected_logprobs(folder)).abs().max() <= LOGPROB_TOLERANCE


@pytest.mark.parametrize(
    ("name", "family", "config"),
    [
        (BLOCKS, "glm_moe_dsa", {}),
        (WHILE_LOADING, "deepseek_v2", {"q_lora_rank": None}),
        pytest.param(BLOCKS, "deepseek_v32", {}, marks=pytest.mark.full),
        pytest.param("compressed-tensors-channel-dynamic", "glm4_moe_lite", {}, marks=pytest.mark.full),
        pytest.param("fp8-tensor-static", "deepseek_v3", {}, marks=pytest.mark.full),
    ],
)
def test_fp8_checkpoints_match_their_dequantised_weights(tmp_path, name, family, config):
    if name == WHILE_LOADING:  # kv_b_proj would only be dequantised again, so it is left as it is.
        config = config | {"quantised": r"((?<!kv_b)_proj|_with_mqa)\.weight$"}
    saved = save_fp8_checkpoint(tmp_path, name, family, **config)
    assert_shardings_match(saved.folder, saved.dequantised, [(1, None), (3, "linear")], quantization=saved.quantization)


def test_fp8_projections_keep_whole_blocks_and_the_format_of_their_scales(tmp_path):
    folder = save_fp8_checkpoint(tmp_path, BLOCKS, "deepseek_v32", num_hidden_layers=1).folder
    for scale_format, rounds in ((None, False), ("ue8m0", True)):
        fp8 = {"quant_method": "fp8", "weight_block_size": [128, 128], "scale_fmt": scale_format}
        edit_config(folder, quantization_config=fp8)
        attention = ThreadedGang(folder).models[0].attentions[0]
        for matrix in (attention._down, attention._q_up, attention._output):
            assert (matrix.block_rows, matrix.block_columns, matrix.power_of_two_scales) == (128, 128, rounds)


def test_the_fp8_cache_holds_one_byte_a_value_and_takes_the_stored_scale(tmp_path):
    folder = save_random_checkpoint(tmp_path, "deepseek_v3", num_hidden_layers=1)
    expected = expected_logprobs(folder)
    errors = []
    for scale in (0.05, 1e-4):  # The second clips nearly every value.
        scales = {"model.layers.0.self_attn.k_scale": torch.tensor(scale)}
        edit_tensors(folder, lambda tensors, scales=scales: tensors.update(scales))
        gang = ThreadedGang(folder, 2, fp8_cache=True)
        errors.append((gang.logprobs() - expected).abs().mean())
        cache = gang.models[1].attentions[0].new_cache(1, 1)
        assert (cache.rows.nbytes, cache.scale) == (48 + 16, pytest.approx(scale))
    assert LOGPROB_TOLERANCE < errors[0] < 2**-4 < errors[1]  # FP8 rounds a value by up to 2^-4 of it.
