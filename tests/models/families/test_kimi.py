import json
import shutil

import pytest
from safetensors import safe_open

from tests.checkpoints import edit_config, edit_tensors
from tests.multimodal import save_multimodal_checkpoint
from tests.w4_checkpoints import FORMATS, MOE_SHAPE, quantise
from tests.worker.threaded_gang import assert_shardings_match

ONE_GROUP = {"n_group": 1, "topk_group": 1, "n_shared_experts": 1}


@pytest.mark.parametrize(
    ("fused", "prefix"),
    [(False, "language_model.model"), pytest.param(True, "model.language_model", marks=pytest.mark.full)],
)
def test_kimi_matches_transformers(tmp_path, fused, prefix):
    save_multimodal_checkpoint(tmp_path, "kimi_k25", "deepseek_v3", fused, **ONE_GROUP)
    assert f"{prefix}.norm.weight" in safe_open(tmp_path / "model.safetensors", "pt").keys()  # noqa: SIM118
    assert_shardings_match(tmp_path, tmp_path, [(1, None), (2, "linear"), (3, None), (4, "round_robin")])


def test_as_released_only_routed_experts_have_4_bits(tmp_path):
    shape = MOE_SHAPE | ONE_GROUP | {"head_dim": 16}
    plain = save_multimodal_checkpoint(tmp_path / "plain", "kimi_k25", "deepseek_v3", **shape)
    packed, stored = shutil.copytree(plain, tmp_path / "packed"), {}
    edit_tensors(plain, lambda tensors: stored.update(quantise(tensors, "int4", r"\.experts\.")))
    edit_tensors(packed, lambda tensors: (tensors.clear(), tensors.update(stored)))
    text = json.loads((packed / "config.json").read_text())["text_config"]
    edit_config(packed, text_config=text | {"model_type": "kimi_k2", "quantization_config": FORMATS["int4"].config})
    assert_shardings_match(packed, plain, [(1, None), (3, "linear")])
