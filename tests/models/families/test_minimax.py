import json

import pytest

from tests.checkpoints import save_random_checkpoint
from tests.e2e.reference import assert_serves_like_transformers
from tests.e2e.test_on_gpu import ON_GPU
from tests.worker.threaded_gang import assert_shardings_match


def test_minimax_matches_transformers(tmp_path):
    """With 3 and 4 ranks, some share a KV head, whose keys the norm must count once. With 7, one has no heads."""
    path = save_random_checkpoint(tmp_path, "minimax_m2") / "config.json"
    released = json.loads(path.read_text()) | {"rope_parameters": None, "partial_rotary_factor": None}
    path.write_text(json.dumps({key: value for key, value in released.items() if value is not None}))
    shardings = [(1, None), (2, "linear"), (3, None), (4, "round_robin"), (7, None)]
    gang = assert_shardings_match(tmp_path, tmp_path, shardings)[0]
    assert gang.models[0].attentions[0]._rope.cos_sin.shape[-1] == 16


def test_fused_experts(tmp_path):
    save_random_checkpoint(tmp_path, "minimax_m2", fused_experts=True)
    assert_shardings_match(tmp_path, tmp_path, [(2, None)])


@pytest.mark.full
@pytest.mark.parametrize("flags", [(3, "--enable-expert-parallel"), (2, "--disable-custom-all-reduce")])
def test_ranks_in_processes_share_their_sums_of_squares(tmp_path, flags):
    assert_serves_like_transformers(save_random_checkpoint(tmp_path, "minimax_m2"), "-tp", *flags)


@pytest.mark.gpu
def test_on_a_gpu(tmp_path):
    assert_serves_like_transformers(save_random_checkpoint(tmp_path, "minimax_m2"), *ON_GPU)
