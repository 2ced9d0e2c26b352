"""openPangu matches the plain forward pass of tests/pangu.py."""

import pytest

from tests.checkpoints import PANGU, edit_tensors, save_random_checkpoint
from tests.e2e.reference import LOGPROB_TOLERANCE
from tests.fp8_checkpoints import BLOCKS, save_fp8_checkpoint
from tests.worker.threaded_gang import ThreadedGang, assert_shardings_match, expected_logprobs


def test_one_to_eight_ranks_match_whole_and_in_chunks(tmp_path):
    folder = save_random_checkpoint(tmp_path, PANGU)
    shardings = [*((ranks, None) for ranks in range(1, 9)), (2, "linear"), (4, "round_robin")]
    gang = assert_shardings_match(folder, folder, shardings)[0]
    for chunk in (1, 19):
        assert (gang.logprobs(chunk=chunk) - gang.logprobs()).abs().max() <= LOGPROB_TOLERANCE
    cache = gang.models[0].attentions[0].new_cache(1, 1)
    assert (cache.keys.numel(), cache.values.numel()) == (2 * 48, 2 * 24)


@pytest.mark.parametrize("flag", ["sandwich_norm", "param_sink_with_value", "router_enable_expert_bias"])
def test_each_flag_may_be_off(tmp_path, flag):
    folder = save_random_checkpoint(tmp_path, PANGU, **{flag: False})
    assert_shardings_match(folder, folder, [(2, None)])


def test_the_routers_bias_may_be_stored_under_the_gate(tmp_path):
    folder = save_random_checkpoint(tmp_path, PANGU, num_hidden_layers=2)
    expected, name = expected_logprobs(folder), "model.layers.1.mlp.{}e_score_correction_bias"
    edit_tensors(folder, lambda tensors: tensors.update({name.format("gate."): tensors.pop(name.format(""))}))
    assert (ThreadedGang(folder).logprobs() - expected).abs().max() <= LOGPROB_TOLERANCE


def test_an_fp8_checkpoint_matches_its_dequantised_weights(tmp_path):
    saved = save_fp8_checkpoint(tmp_path, BLOCKS, PANGU, num_hidden_layers=2)
    assert_shardings_match(saved.folder, saved.dequantised, [(1, None), (4, "linear")])
