import pytest
import torch
from safetensors.torch import save_file

from shardline.models.families import load_model_spec
from tests.checkpoints import save_random_checkpoint
from tests.worker.threaded_gang import TOKENS, assert_shardings_match


@pytest.mark.parametrize(("window", "context"), [(None, 512), (4096, 512), (len(TOKENS), len(TOKENS))])
def test_mistral_matches_transformers_up_to_its_window(tmp_path, window, context):
    save_random_checkpoint(tmp_path, "mistral", sliding_window=window, max_shard_size="500KB")
    # Releases hold a second copy under Mistral's own names, which the index does not list.
    save_file({"layers.0.attention.wq.weight": torch.ones(384, 96)}, tmp_path / "consolidated.safetensors")
    assert load_model_spec(tmp_path, {}).max_context == context
    assert_shardings_match(tmp_path, tmp_path, [(1, None), (3, None)])
