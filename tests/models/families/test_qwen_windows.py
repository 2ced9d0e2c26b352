import pytest

from shardline.models.families import load_model_spec
from tests.checkpoints import edit_config, save_random_checkpoint
from tests.worker.threaded_gang import assert_shardings_match


@pytest.mark.parametrize("family", ["qwen2", "qwen3"])
def test_later_layers_may_have_a_window(tmp_path, family):
    save_random_checkpoint(tmp_path, family, use_sliding_window=True, sliding_window=11, max_window_layers=1)
    assert_shardings_match(tmp_path, tmp_path, [(2, None)])
    edit_config(tmp_path, layer_types=None)  # As older releases are.
    assert [layer.mixer.window for layer in load_model_spec(tmp_path, {}).layers] == [None, 11]
    assert not load_model_spec(tmp_path, {"use_sliding_window": False}).layers[1].mixer.window
