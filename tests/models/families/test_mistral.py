import pytest
import torch
from safetensors.torch import save_file

from shardline.models.families import load_model_spec
from tests.checkpoints import save_random_checkpoint
from tests.worker.threaded_gang import assert_shardings_match


@pytest.mark.parametrize("window", [None, 11])
def test_mistral_matches_transformers_with_and_without_a_window(tmp_path, window):
    save_random_checkpoint(tmp_path, "mistral", sliding_window=window, max_shard_size="500KB")
    # Releases hold a second copy under Mistral's own names, which the index does not list.
    save_file({"layers.0.attention.wq.weight": torch.ones(384, 96)}, tmp_path / "consolidated.safetensors")
    assert load_model_spec(tmp_path, {}).max_context == 512
    assert_shardings_match(tmp_path, tmp_path, [(1, None), (3, None)])
