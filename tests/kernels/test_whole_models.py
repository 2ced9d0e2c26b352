"""Whole layers through the interpreted kernels, which thus get the views and paddings that layers really pass."""

import pytest

from tests.checkpoints import GEMMA4_MOE, PANGU, TINY_HYBRIDS, TINY_WINDOWED, save_random_checkpoint
from tests.e2e.reference import LOGPROB_TOLERANCE
from tests.kernels.cases import DEVICE
from tests.worker.threaded_gang import TOKENS, ThreadedGang, expected_logprobs

pytestmark = [pytest.mark.full, pytest.mark.skipif(DEVICE.type != "cpu", reason="real servers do this on a GPU")]


@pytest.mark.parametrize(
    "family", ["deepseek_v2", "deepseek_v32", PANGU, *TINY_WINDOWED, "qwen3_5_moe_text", "minimax_m2"]
)
def test_a_prompt_and_a_decode_match_the_reference(fused, tmp_path, family):
    shape = {"num_hidden_layers": 2} | (GEMMA4_MOE if family == "gemma4_text" else {})
    shape |= {"layer_types": ["sliding_attention", "full_attention"]} if family in TINY_WINDOWED else {}
    shape |= {"layer_types": ["linear_attention", "full_attention"]} if family in TINY_HYBRIDS else {}
    folder, tokens = save_random_checkpoint(tmp_path, family, **shape), TOKENS[:21]
    logprobs = ThreadedGang(folder, ops=fused).logprobs(tokens, chunk=20)
    assert (logprobs - expected_logprobs(folder, tokens)).abs().max() <= LOGPROB_TOLERANCE
