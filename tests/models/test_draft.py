"""Reading a draft model's config, and planning its memory."""

import json
from pathlib import Path

import pytest

from shardline.config.settings import Settings
from shardline.errors import ConfigError
from shardline.models.draft import with_draft
from shardline.models.families import load_model_spec
from shardline.planning.cards import parse_gpus
from shardline.planning.memory import Layout
from tests.checkpoints import save_random_checkpoint
from tests.draft_models import drafting, save_draft
from tests.models.test_costs import assert_as_the_worker

CONFIGS = Path(__file__).resolve().parents[3] / "shared" / "configs"
released = pytest.mark.skipif(not (CONFIGS / "Qwen3-8B-DFlash").exists(), reason="needs the released configs")


def read(target: Path, config: dict):
    return with_draft(load_model_spec(target, {}), Settings("", speculative_config=config))


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return save_random_checkpoint(tmp_path_factory.mktemp("target"), "qwen3")


@released
@pytest.mark.parametrize(
    ("model", "draft", "taps", "windows", "gigabytes"),
    [
        ("Qwen3-8B", "Qwen3-8B-DFlash", (2, 10, 18, 26, 34), [None] * 5, 2.18),
        ("Qwen3-8B", "Qwen3-8B-EAGLE3", (2, 18, 33), [None], 0.83),
        ("Qwen3.6-27B", "Qwen3.6-27B-DFlash", (2, 17, 32, 47, 62), [2048] * 4 + [None], 3.57),
    ],
)
def test_released_draft_models(model, draft, taps, windows, gigabytes):
    config = drafting(CONFIGS / draft, 3)
    spec = read(CONFIGS / model, config)
    assert spec.draft.taps == taps and [layer.mixer.window for layer in spec.draft.model.layers] == windows
    drafted, plain = (
        Layout(Settings("", speculative_config=each), read(CONFIGS / model, each), parse_gpus("H100")[0])
        for each in (config, {})
    )
    assert round((drafted.ranks[0].weights - plain.ranks[0].weights) / 1e9, 2) == gigabytes
    assert drafted.ranks[0].kv_per_token > plain.ranks[0].kv_per_token
    assert_as_the_worker(spec, tensor_parallel_size=3, every=2, speculative_config=config)


@pytest.mark.parametrize("method", ["dflash", "eagle3"])
@pytest.mark.parametrize("options", [{}, {"speculators": True, "vocab": 300}])
def test_plan_counts_the_stored_tensors(target, tmp_path, method, options):
    config = drafting(save_draft(tmp_path, target, method, **options), 3, method)
    assert_as_the_worker(read(target, config), target, tensor_parallel_size=3, speculative_config=config)


@pytest.mark.parametrize(
    ("method", "changes", "message"),
    [
        ("dflash", {"architectures": ["LlamaForCausalLMEagle3"]}, "is a checkpoint for eagle3"),
        ("dflash", {"architectures": ["Qwen3ForCausalLM"]}, "supported draft models are DFlashDraftModel"),
        ("dflash", {"speculators_model_type": "dspark"}, "supported are 'dflash' and 'eagle3'"),
        ("dflash", {"hidden_size": 64}, "'hidden_size' .* is 64; the target model has 96"),
        ("dflash", {"num_target_layers": 36}, "the target model has 2"),
        ("dflash", {"block_size": 3}, "It must be at most 2"),
        ("dflash", {"dflash_config": {"target_layer_ids": [2], "mask_token_id": 1}}, "the target's 2 layers"),
        ("dflash", {"dflash_config": {"target_layer_ids": [0], "mask_token_id": 1000}}, "a token id below 1000"),
        ("dflash", {"dflash_config": {"target_layer_ids": [0], "sample_from_anchor": True}}, "sample_from_anchor"),
        ("eagle3", {"vocab_size": 999}, "the target model has 1000"),
        ("eagle3", {"draft_vocab_size": 1001}, "at most 'vocab_size'"),
        ("eagle3", {"num_hidden_layers": 2}, "gives 2 layers"),
        ("eagle3", {"eagle_config": {"use_aux_hidden_state": False}}, "use_aux_hidden_state"),
        ("eagle3", {"model_type": "mixtral", "num_local_experts": 4, "num_experts_per_tok": 2}, "like Llama's"),
    ],
)
def test_a_draft_model_that_cannot_serve_the_target_is_refused(target, tmp_path, method, changes, message):
    file = save_draft(tmp_path, target, method) / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))
    with pytest.raises(ConfigError, match=message):
        read(target, drafting(tmp_path, 3, method))
