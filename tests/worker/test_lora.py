"""Adapters that PEFT saved, against PEFT's own output."""

import json
import random
import re
from queue import SimpleQueue

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from shardline.config.settings import Settings
from shardline.coordinator.adapters import complete_settings
from shardline.models.families import load_model_spec
from shardline.models.lora import slot_values
from shardline.v1.worker_pb2 import LoadAdapter, NewRow, Step
from shardline.worker.lora.slots import AdapterSlots
from tests.adapters import ATTENTION, FOUR, MLP, AdapterDriver, edit_adapter, save_adapter
from tests.checkpoints import GEMMA4_MOE, load_reference, save_random_checkpoint
from tests.draft_models import drafting, save_draft
from tests.e2e.reference import LOGPROB_TOLERANCE, TIE, reference_logprobs
from tests.fp8_checkpoints import BLOCKS, save_fp8_checkpoint
from tests.kernels.cases import DEVICE, fused_ops
from tests.serving import full
from tests.w4_checkpoints import save_w4_checkpoint
from tests.worker.threaded_gang import TOKENS, ThreadedGang, expected_logprobs

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # PEFT's, of layers that are not linear.

EXPERTS = {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
GDN = ["in_proj_qkv", "in_proj_z", "in_proj_a", "in_proj_b", "out_proj"]
MLA = ["q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "o_proj"]
SHARDINGS = [(1, None), (2, "round_robin"), (3, None)]


def adapted_logprobs(base, adapter, *sharding, tokens=TOKENS, chunk=40, **options):
    gang = ThreadedGang(base, *sharding, **options)
    settings, registry = complete_settings(Settings("m", lora_modules=[f"a={adapter}"]), load_model_spec(base, {}))
    digest, replies = registry.served["a"].digest, SimpleQueue()
    for model, build in gang._builds.items():
        slots = AdapterSlots(build, settings, len(tokens), torch.from_numpy)
        slots.host.load(LoadAdapter(source=str(adapter), digest=digest), replies.put)
        assert replies.get(timeout=60).error == ""
        assert slots.apply(Step(new_rows=[NewRow(adapter_digest=digest)]), np.array([0]), np.array([len(tokens)]))
        planned = slot_values(build.spec, build.shard, settings.lora_target_modules, settings.max_lora_rank)
        assert planned == slots._memory[0].numel()

        def forward(x, batch, *rest, slots=slots, plain=model.forward):
            return plain(x, batch._replace(lora=slots.batch(len(x))), *rest)

        model.forward = forward
    return gang.logprobs(tokens, chunk)


def assert_matches_peft(base, folder, peft, shardings, reference=None, tokens=TOKENS, **options):
    with torch.no_grad():
        expected = peft(tokens[None]).logits[0].log_softmax(1)
    assert (expected - expected_logprobs(reference or base, tokens)).abs().max() > 100 * LOGPROB_TOLERANCE
    for sharding in shardings:
        actual = adapted_logprobs(base, folder, *sharding, tokens=tokens, **options)
        assert (actual - expected).abs().max() <= LOGPROB_TOLERANCE, sharding


@pytest.mark.parametrize(
    ("family", "shape", "config"),
    [
        ("glm4_moe", {}, {"target_modules": [*ATTENTION, *MLP, "gate"]}),
        full("qwen2", {}, {"target_modules": "all-linear"}),
        full("qwen3_moe", {"fused_experts": True}, {"target_modules": ["q_proj"], **EXPERTS}),
        full("qwen3_moe", {}, {"target_modules": [], "target_parameters": ["experts.down_proj"]}),
        full("qwen3_moe", {}, {"target_modules": [], "target_parameters": ["mlp.gate.weight"]}),
        full("mixtral", {}, {"target_modules": "all-linear"}),
        full("gpt_oss", {}, {"target_modules": ATTENTION, **EXPERTS}),
        full("gemma4_text", GEMMA4_MOE, {"target_modules": "all-linear", **EXPERTS}),
        full("qwen3_5_text", {}, {"target_modules": ATTENTION + MLP + GDN}),
        full("qwen3_5_moe_text", {}, {"target_modules": "all-linear"}),
        full("qwen3_next", {}, {"target_modules": ["in_proj_qkvz", "in_proj_ba"]}),
        full("deepseek_v32", {}, {"target_modules": [*MLA, "wq_b", "wk"]}),
        ("deepseek_v2", {"num_hidden_layers": 1}, {"target_modules": "all-linear"}),
        full("deepseek_v3", {}, {"target_modules": "all-linear"}),
        full("glm_moe_dsa", {}, {"target_modules": "all-linear"}),
        full("minimax_m2", {}, {"target_modules": ATTENTION}),
    ],
)
def test_each_kind_of_layer_on_any_ranks(tmp_path, family, shape, config):
    base = save_random_checkpoint(tmp_path / "base", family, **shape)
    peft = save_adapter(tmp_path / "lora", base, r=4, **config)
    assert_matches_peft(base, tmp_path / "lora", peft, SHARDINGS)


@pytest.mark.full
@pytest.mark.skipif(DEVICE.type != "cpu", reason="a runner does this on a GPU")
def test_whole_layers_through_the_kernels(tmp_path):
    shape = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
    base = save_random_checkpoint(tmp_path / "base", "qwen3_5_moe_text", **shape)
    peft = save_adapter(tmp_path / "lora", base, r=4, target_modules="all-linear", **EXPERTS)
    assert_matches_peft(base, tmp_path / "lora", peft, [(1, None)], tokens=TOKENS[:3], chunk=2, ops=fused_ops())


@pytest.mark.full
@pytest.mark.parametrize(("family", "ranks", "cache_ranks"), [("deepseek_v3", 4, 2), ("glm_moe_dsa", 3, 3)])
def test_kv_b_proj_with_a_split_cache(tmp_path, family, ranks, cache_ranks):
    base = save_random_checkpoint(tmp_path / "base", family)
    peft = save_adapter(tmp_path / "lora", base, r=4, target_modules=["kv_b_proj"])
    assert_matches_peft(base, tmp_path / "lora", peft, [(ranks, None)], cache_ranks=cache_ranks)


@pytest.mark.full
@pytest.mark.skipif(DEVICE.type != "cpu", reason="a runner does this on a GPU")
@pytest.mark.parametrize("most_ungrouped", [2, 128])
def test_kv_b_proj_through_the_kernels(tmp_path, monkeypatch, most_ungrouped):
    monkeypatch.setattr("shardline.worker.layers.mla_lora.UNGROUPED_MOE_TOKENS", most_ungrouped)
    base = save_random_checkpoint(tmp_path / "base", "deepseek_v3", num_hidden_layers=1)
    peft = save_adapter(tmp_path / "lora", base, r=4, target_modules=["kv_b_proj"])
    assert_matches_peft(base, tmp_path / "lora", peft, [(1, None)], tokens=TOKENS[:4], chunk=3, ops=fused_ops())


@pytest.mark.full
@pytest.mark.parametrize("fused_experts", [False, True])
def test_experts_that_were_trained_one_by_one_in_a_multimodal_class(tmp_path, fused_experts):
    base = save_random_checkpoint(tmp_path / "base", "qwen3_moe", fused_experts=fused_experts)
    peft = save_adapter(tmp_path / "lora", base, r=4, target_modules=[], **EXPERTS)

    def unfuse(tensors):
        singles = {}
        for name, a in ((name, a) for name, a in tensors.items() if "lora_A" in name):
            b = tensors[name.replace("lora_A", "lora_B")].view(-1, 4, 10)
            parts = {"gate_proj": b[:72], "up_proj": b[72:]} if "base_layer" in name else {"down_proj": b}
            prefix = name.partition("experts")[0].replace("model.layers", "model.language_model.layers")
            for expert in range(10):
                for projection, rows in parts.items():
                    module = f"{prefix}experts.{expert}.{projection}"
                    singles[f"{module}.lora_A.weight"] = a[4 * expert :][:4].clone()
                    singles[f"{module}.lora_B.weight"] = rows[..., expert].contiguous()
        return singles

    edit_adapter(tmp_path / "lora", unfuse)
    assert_matches_peft(base, tmp_path / "lora", peft, SHARDINGS[1:])


@pytest.mark.full
@pytest.mark.parametrize("name", [BLOCKS, "awq"])
def test_quantised_bases(tmp_path, name):
    base, dequantised, *_ = (save_fp8_checkpoint if name == BLOCKS else save_w4_checkpoint)(tmp_path, name)
    peft = save_adapter(tmp_path / "lora", dequantised, r=4, target_modules=ATTENTION + MLP)
    assert_matches_peft(base, tmp_path / "lora", peft, SHARDINGS, dequantised)


@pytest.fixture(scope="module")
def four(tmp_path_factory):
    """The base's folder, the adapters', and PEFT's model for each."""
    root = tmp_path_factory.mktemp("lora")
    base = save_random_checkpoint(root / "base", "qwen3")
    models = {name: save_adapter(root / name, base, seed, **FOUR[name]) for seed, name in enumerate(FOUR)}
    return base, {name: root / name for name in FOUR}, models | {None: load_reference(base)}


def assert_greedy(logprobs, request):
    output = request.tokens[request.prompt_length :].tolist()
    expected = logprobs(request.tokens[: request.prompt_length].tolist(), output)
    drawn = expected[range(len(output)), output]
    assert (expected.amax(1) - drawn).max() <= TIE
    assert [each.logprob for each in request.logprobs] == pytest.approx(drawn.tolist(), abs=LOGPROB_TOLERANCE)


@pytest.mark.parametrize(
    "flags",
    [
        {},
        {"max_loras": 2, "max_cpu_loras": 3, "blocks": 12},
        full({"speculative_config": {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1}}),
    ],
    ids=str,
)
def test_a_batch_of_adapters_and_the_base_shares_only_its_own_prefixes(four, flags):
    base, folders, models = four
    driver, prompt = AdapterDriver(base, folders, **flags), random.Random(0).choices(range(1000), k=20) * 2
    for cached in (0, 32):
        requests = driver.run([driver.request(name, prompt, 14 + 3 * index) for index, name in enumerate(models)])
        for model, request in zip(models.values(), requests, strict=True):
            assert_greedy(lambda *args, model=model: reference_logprobs(model, *args), request)
            assert request.cached_tokens == cached or (cached and "blocks" in flags)


@pytest.mark.full
@pytest.mark.parametrize("method", ["dflash", "eagle3"])
def test_adapters_with_a_draft_model(four, tmp_path, method):
    config = drafting(save_draft(tmp_path, four[0], method), 3, method)
    test_a_batch_of_adapters_and_the_base_shares_only_its_own_prefixes(four, {"speculative_config": config})


@pytest.mark.full
@pytest.mark.parametrize("flags", [{}, {"speculative_config": {"method": "mtp", "num_speculative_tokens": 2}}], ids=str)
def test_a_batch_of_mla_adapters_and_the_base(tmp_path, flags):
    base = save_random_checkpoint(tmp_path / "base", "deepseek_v3", draft=True)
    configs = {"all": (20, "all-linear"), "kv": (3, ["kv_b_proj"]), "q": (4, ["q_b_proj"])}
    models = {
        name: save_adapter(tmp_path / name, base, r=r, target_modules=targets) for name, (r, targets) in configs.items()
    }
    driver = AdapterDriver(base, {name: tmp_path / name for name in models}, max_num_batched_tokens=192, **flags)
    models[None], rng = load_reference(base), random.Random(0)
    requests = driver.run([driver.request(name, rng.choices(range(1000), k=55), 6) for name in models])
    for model, request in zip(models.values(), requests, strict=True):
        assert_greedy(lambda *args, model=model: reference_logprobs(model, *args), request)


def test_a_worker_refuses_files_that_have_changed_or_gone(four, tmp_path):
    base, folders, _ = four
    driver, replies = AdapterDriver(base, folders), SimpleQueue()
    for source, reason in ((folders["qv"], "not those that the coordinator read"), (tmp_path, "Mount it there")):
        driver.runner.adapters.host.load(
            LoadAdapter(source=str(source), digest=driver.served["all"].digest), replies.put
        )
        assert reason in replies.get(timeout=60).error


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["qwen3", "qwen3_5_moe_text", "deepseek_v3", "glm_moe_dsa"])
def test_graphs_agree_with_the_cpu(tmp_path, family):
    """The adapters are written by hand, since a GPU machine may lack PEFT."""
    base, folders = save_random_checkpoint(tmp_path / "base", family), {}
    weights = load_file(base / "model.safetensors")
    for rank in (4, 16, 24):
        (folder := tmp_path / str(rank)).mkdir()
        tensors = {}
        for name, weight in weights.items():
            if re.search(r"proj\w*\.weight", name):
                module = f"base_model.model.{name.removesuffix('.weight')}"
                tensors[f"{module}.lora_A.weight"] = torch.randn(rank, weight.shape[1]) * weight.shape[1] ** -0.5
                tensors[f"{module}.lora_B.weight"] = torch.randn(len(weight), rank) * 0.3 * rank**-0.5
        save_file(tensors, folder / "adapter_model.safetensors")
        (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": rank, "lora_alpha": rank}))
        folders[str(rank)] = folder
    results = []
    for device in ("cpu", "cuda"):
        flags = {"device": device, "max_loras": 2, "max_num_batched_tokens": 192, "gpu_memory_utilization": 0.1}
        driver, rng = AdapterDriver(base, folders, 256, **flags), random.Random(0)
        asked = zip([*folders, None] * 2, (1, 150, 40, 7, 90, 3, 20, 33), strict=True)
        results.append(driver.run([driver.request(name, rng.choices(range(1000), k=k), 9) for name, k in asked]))
    assert "CUDA graphs" in driver.summary
    for expected, actual in zip(*results, strict=True):
        assert actual.tokens == expected.tokens
        logprobs = [[each.logprob for each in request.logprobs] for request in (actual, expected)]
        assert logprobs[0] == pytest.approx(logprobs[1], abs=LOGPROB_TOLERANCE)


def test_an_adapter_whose_training_diverged_is_not_loaded(tmp_path):
    save_adapter(tmp_path / "a", base := save_random_checkpoint(tmp_path / "base", "llama"), **FOUR["qv"])
    edit_adapter(tmp_path / "a", lambda tensors: tensors | {min(tensors): tensors[min(tensors)].log()})
    driver = AdapterDriver(base, {"a": tmp_path / "a"})
    with pytest.raises(AssertionError, match="NaN or infinite"):
        driver.run([driver.request("a", [1, 2, 3], 1)])
