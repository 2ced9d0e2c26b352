import pytest

from shardline.checkpoint.headers import read_headers
from tests.checkpoints import edit_config, save_random_checkpoint
from tests.worker.threaded_gang import assert_shardings_match


@pytest.mark.parametrize(
    ("fused", "tensor"), [(False, "block_sparse_moe.experts.4.w3.weight"), (True, "mlp.experts.gate_up_proj")]
)
def test_mixtral_matches_transformers_in_both_layouts(tmp_path, fused, tensor):
    save_random_checkpoint(tmp_path, "mixtral", num_local_experts=5, fused_experts=fused, sliding_window=11)
    edit_config(tmp_path, rope_parameters=None)  # Its default theta is not Llama's.
    assert f"model.layers.1.{tensor}" in read_headers(tmp_path)
    assert_shardings_match(tmp_path, tmp_path, [(1, None), (3, None), (2, "linear")])
