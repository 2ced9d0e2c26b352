"""What is refused of an adapter before any model loads, and the defaults that follow from those that are served."""

import json
import shutil

import pytest
import torch

from shardline.cli import run
from shardline.config.settings import Settings
from shardline.coordinator.adapters import complete_settings
from shardline.errors import ConfigError
from shardline.models.families import load_model_spec, with_tower
from tests.adapters import edit_adapter, save_adapter
from tests.checkpoints import save_random_checkpoint
from tests.images import save_image_model

Q = "base_model.model.model.layers.0.self_attn.q_proj"


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    root = tmp_path_factory.mktemp("lora")
    save_adapter(root / "lora", save_random_checkpoint(root / "base", "qwen3_moe"), r=24, target_modules=["q_proj"])
    return root


@pytest.fixture
def adapter(saved, tmp_path):
    return shutil.copytree(saved / "lora", tmp_path / "lora")


@pytest.fixture
def complete(saved, adapter):
    spec = load_model_spec(saved / "base", {})
    return lambda **flags: complete_settings(Settings("m", **{"lora_modules": [f"a={adapter}"]} | flags), spec)


def edit_config(adapter, **changes):
    path = adapter / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def pair(module, inputs=96, outputs=384):
    return {f"{module}.lora_A.weight": torch.ones(24, inputs), f"{module}.lora_B.weight": torch.ones(outputs, 24)}


def test_the_slots_fit_the_adapters(complete):
    settings, _ = complete()
    assert (settings.max_loras, settings.max_lora_rank, settings.lora_target_modules) == (1, 24, ["self_attn.q_proj"])
    settings, _ = complete(allow_runtime_lora_updating=True)
    assert settings.max_loras == 4 and "mlp.down_proj" in settings.lora_target_modules
    assert not {"experts", "mlp.gate"} & {*settings.lora_target_modules}
    settings, _ = complete(lora_target_modules=["all-linear"])
    assert {"experts", "mlp.gate", "self_attn.o_proj"} < {*settings.lora_target_modules}
    settings, registry = complete(lora_modules=[], max_loras=4, allow_runtime_lora_updating=True)
    assert registry is None and settings.for_workers() == Settings("m").for_workers()


def test_an_adapter_is_known_by_its_weights_and_its_config(complete, adapter):
    digests = {complete()[1].served["a"].digest}
    edit_config(adapter, lora_alpha=3)
    digests.add(complete()[1].served["a"].digest)
    edit_adapter(adapter, lambda tensors: tensors | pair(Q))
    assert len(digests | {complete()[1].served["a"].digest}) == 3


@pytest.mark.parametrize(
    ("more", "message"),
    [
        (pair("base_model.model.lm_head", 96, 1000), r"lm_head\.lora_A\.weight of .* would go unused"),
        ({"base_model.model.model.embed_tokens.lora_embedding_A": torch.ones(24, 1000)}, "lora_embedding_A of"),
        (pair(Q.replace("layers.0", "layers.3")), r"layers\.3\.self_attn\.q_proj\.lora_A"),
        (pair(Q.replace("model.layers", "model.vision_tower.encoder.layers")), "vision_tower.* would go unused"),
        (pair(Q.replace("model.layers", "model.language_model.layers")), "for the same weights"),
        (pair(Q.replace("self_attn.q_proj", "mlp.experts.10.up_proj"), 96, 72), r"experts\.10\.up_proj.* unused"),
        (pair(Q.replace("self_attn.q_proj", "mlp.experts.up_proj"), 96, 72), r"experts\.up_proj.* unused"),
        (pair(Q.replace("self_attn.q_proj", "mlp.experts"), 144, 96), r"experts\.lora_A.* needs \[240, 72\]"),
        (pair(Q, 100), r"\[24, 100\] and \[384, 24\], but with rank 24 this model needs \[24, 96\]"),
        ({f"{Q.replace('q_', 'k_')}.lora_A.weight": torch.ones(24, 96)}, r"k_proj\.lora_B\.weight is missing"),
        ({f"{Q}.lora_A.weight": torch.ones(24, 96, dtype=torch.int32)}, "it is I32"),
    ],
)
def test_a_tensor_without_a_place_is_refused_by_name(complete, adapter, more, message):
    edit_adapter(adapter, lambda tensors: tensors | more)
    with pytest.raises(ConfigError, match=message):
        complete()


@pytest.mark.parametrize(
    "change",
    [
        {"peft_type": "IA3"},
        {"use_dora": True},
        {"modules_to_save": ["lm_head"]},
        {"bias": "all"},
        {"alora_invocation_tokens": [1]},
        {"init_lora_weights": "pissa_niter_4"},
        {"lora_alpha": "high"},
        {"alpha_pattern": {"(": 3}},
    ],
    ids=str,
)
def test_a_variant_is_refused_by_its_key(complete, adapter, change):
    edit_config(adapter, **change)
    with pytest.raises(ConfigError, match=f"'{next(iter(change))}' (in|of) "):
        complete()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"max_lora_rank": 16}, "--max-lora-rank 24"),
        ({"lora_target_modules": ["w1"]}, r"q_proj\.lora_A.* --lora-target-modules w1 self_attn\.q_proj"),
        ({"lora_target_modules": ["qproj"]}, "'qproj'; this model has experts, mlp.down_proj"),
        ({"max_loras": 3, "max_cpu_loras": 2}, "at least --max-loras"),
        ({"lora_modules": ["adapters/sql"]}, "NAME=PATH"),
        ({"lora_modules": ["m=a"]}, "already taken"),
        ({"lora_modules": ["a,b=c"]}, "without spaces, commas"),
        ({"lora_modules": ["a=~adapters/sql"]}, "'~adapters/sql' is neither a folder nor a Hub name"),
        ({"lora_modules": ["a=/no/such/folder"]}, "neither a folder nor a Hub name"),
    ],
)
def test_flags_that_cannot_work_name_the_fix(complete, flags, message):
    with pytest.raises(ConfigError, match=message):
        complete(**flags)


def test_pickled_and_truncated_weights_are_refused(complete, adapter):
    weights = adapter / "adapter_model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-9])
    with pytest.raises(ConfigError, match="truncated"):
        complete()
    weights.rename(adapter / "adapter_model.bin")
    with pytest.raises(ConfigError, match="never loaded"):
        complete()


def test_a_tower_s_tensors_are_skipped_only_if_they_change_nothing(tmp_path):
    save_image_model(base := tmp_path / "base", "gemma3")
    save_adapter(adapter := tmp_path / "lora", base, r=4, target_modules=["q_proj"], trained_on_text=True)

    def targets(**flags):
        settings = Settings("m", lora_modules=[f"a={adapter}"], **flags)
        return complete_settings(settings, with_tower(load_model_spec(base, {}), base, settings))[0].lora_target_modules

    assert targets() == ["self_attn.q_proj"]
    edit_adapter(adapter, lambda tensors: {name: tensor + 1e-9 for name, tensor in tensors.items()})
    with pytest.raises(ConfigError, match=r"vision_tower.*q_proj\.lora_A.* pass --language-model-only"):
        targets()
    assert targets(language_model_only=True) == ["self_attn.q_proj"]
    edit_adapter(adapter, lambda tensors: {name: tensor for name, tensor in tensors.items() if "vision" in name})
    with pytest.raises(ConfigError, match="changes none of the text layers"):
        targets(language_model_only=True)


def test_a_pooling_model_takes_no_adapters(saved, adapter):
    settings = Settings("m", runner="pooling", convert="embed", lora_modules=[f"a={adapter}"])
    with pytest.raises(ConfigError, match="pooling model"):
        complete_settings(settings, load_model_spec(saved / "base", {}, None, settings.pooling))


def test_plan_counts_the_slots(saved, adapter, capsys):
    def weights(*flags):
        run(["plan", str(saved / "base"), "--gpus", "1xH100", "--skip-tokenizer-init", "--json", *flags])
        return json.loads(capsys.readouterr().out)["ranks"][0]["weights"]

    a, b = 320, 384 + 2 * 128  # Of QKV. A has 3 x 96 values, and is padded.
    assert weights(f"--lora-modules=a={adapter}", "--max-loras=5") - weights() == 5 * 32 * 3 * (a + b) * 4
