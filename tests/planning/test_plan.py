"""`shardline plan`, and the check that `serve` makes first."""

import json
import subprocess
import sys

import numpy as np
import pytest
import torch
from safetensors.numpy import save_file

from shardline.config.settings import Settings
from shardline.errors import ConfigError
from shardline.models.families import parse_model_spec, with_tower
from shardline.planning.advice import check_fit
from tests.commands import invoke
from tests.configs import BLOCK_FP8, GLM_5, LLAMA, QWEN3_MOE
from tests.fake_nvml import install_fake_nvml
from tests.serving import full

LLAMA_70B = LLAMA | {
    "num_hidden_layers": 80,
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 131072,
}


@pytest.fixture
def run(tmp_path):
    def run(config, *flags):
        (tmp_path / "config.json").write_text(json.dumps(config))
        return invoke(["plan", str(tmp_path), *map(str, flags)])

    return run


@pytest.fixture
def plan(run):
    def plan(config, *flags):
        result = run(config, "--json", *flags)
        planned = json.loads(result.stdout)
        assert result.exit_code == (0 if planned["fits"] else 1)
        return planned

    return plan


@pytest.fixture
def four_l40s(monkeypatch):
    if not torch.version.cuda:
        pytest.skip("needs a torch that is built for CUDA")
    install_fake_nvml(monkeypatch)


@pytest.mark.parametrize(
    ("flags", "files", "message"),
    [
        (["--tool-call-parser", "nonsense"], {}, "--tool-call-parser 'nonsense'"),
        (["--reasoning-parser", "nonsense"], {}, "--reasoning-parser 'nonsense'"),
        (["--port", 9, "--grpc-port", 9], {}, "must differ"),
        (["--api-key", "two words"], {}, "no header can carry"),
        (["--ssl-keyfile", "key.pem"], {}, "needs --ssl-certfile"),
        (["--ssl-certfile", "absent.pem"], {}, "absent.pem"),
        (["--chat-template", "absent.jinja"], {}, "absent.jinja"),
        (["--chat-template", "{{ x }}", "--skip-tokenizer-init"], {}, "needs a tokenizer"),
        (["--override-generation-config", '{"top_p": 7}'], {}, "top_p"),
        (["--default-chat-template-kwargs", '{"messages": 1}'], {}, "each request's to set"),
        ([], {"generation_config.json": "{"}, "not valid JSON"),
        ([], {"tokenizer.json": "{}"}, "tokenizer.json"),
        ([], {"chat_template.jinja": "{% if %}"}, "chat_template.jinja"),
        ([], {"model.safetensors": "cut"}, "truncated"),
        ([], {"pytorch_model.bin": ""}, "never loaded"),
        ([], {"adapter_config.json": "{}", "adapter_model.bin": ""}, "PEFT adapter"),
        ([], {"hf_quant_config.json": '{"quantization": {"quant_algo": "INT8_SQ"}}'}, "INT8_SQ"),
    ],
)
def test_what_serve_would_refuse_is_refused(run, tmp_path, flags, files, message):
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    error = run(LLAMA, "--gpus", "1xH100", *flags).exception
    assert isinstance(error, ConfigError) and message in str(error)


@pytest.mark.parametrize("differs", [False, True])
def test_a_stored_head_counts_only_if_it_differs_from_its_tied_embedding(plan, tmp_path, differs):
    config, embedding = LLAMA | {"vocab_size": 128}, np.ones((128, 576), np.float16)
    expected = plan(config | {"tie_word_embeddings": not differs}, "--gpus", "1xH100")
    tensors = {"model.embed_tokens.weight": embedding, "lm_head.weight": embedding + differs}
    save_file(tensors, tmp_path / "model.safetensors")
    assert plan(config | {"tie_word_embeddings": True}, "--gpus", "1xH100") == expected


def test_weight_files_that_are_not_read_are_named(plan, tmp_path, caplog):
    for name in ("model", "tuned"):
        save_file({"weight": np.ones(1)}, tmp_path / f"{name}.safetensors")
    plan(LLAMA, "--gpus", "1xH100")
    assert "read from model.safetensors, and not from tuned.safetensors" in caplog.text


def test_the_command_needs_no_torch_and_prints_every_part(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(QWEN3_MOE | BLOCK_FP8))
    command = [sys.executable, "-X", "importtime", "-m", "shardline", "plan", tmp_path, "--gpus", "8xA100", "-dp", "2"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "torch" not in result.stderr.split()
    for part in ("8 x A100-80GB, -tp 4 -dp 2", "tokens in each replica", "all_reduce: ours", "ms/token", "NVLink"):
        assert part in result.stdout
    assert "Triton W8A16 (A100-80GB has no FP8 tensor cores): matmul" in result.stdout


@pytest.mark.parametrize(
    ("config", "count", "card", "flags", "expected"),
    [
        (LLAMA_70B, 1, "L4", [], "--tensor-parallel-size"),
        (LLAMA_70B, 1, "H100", [], "--quantization"),
        (LLAMA_70B, 2, "H100", ["--max-model-len", "128K"], "--max-model-len"),
        (LLAMA_70B, 4, "L40S", ["--max-model-len", "128K"], "--kv-cache-dtype"),
        (LLAMA_70B, 8, "L40S", ["-dp", 4], "--data-parallel-size"),
        (QWEN3_MOE, 1, "H100", ["--dtype", "float32"], "--dtype"),
        (GLM_5 | BLOCK_FP8, 8, "L40S", [], "--tensor-parallel-size"),
        full(GLM_5 | BLOCK_FP8, 8, "H100", ["-dp", 8, "-ep"], "--data-parallel-size"),
        (QWEN3_MOE, 1, "L40S", ["--host-memory", "256GB", "--cpu-offload-gb", 1], "--cpu-offload-gb"),
        (LLAMA_70B, 2, "H100", ["--max-model-len", "32K"], "--gpu-memory-utilization"),
        (QWEN3_MOE, 3, "L4", ["-ep", "--max-model-len", "40K"], "--quantization"),
        (QWEN3_MOE | BLOCK_FP8, 1, "A100-40GB", ["--max-num-seqs", 4096], "--max-num-seqs"),
        (QWEN3_MOE | BLOCK_FP8, 1, "L40S", ["--max-num-batched-tokens", "256K"], "--max-num-batched-tokens"),
        (QWEN3_MOE | BLOCK_FP8, 1, "L40S", ["--num-gpu-blocks-override", 9000], "--num-gpu-blocks-override"),
    ],
)
def test_every_remedy_fits_when_it_is_typed(plan, config, count, card, flags, expected):
    remedies = plan(config, "--gpus", f"{count}x{card}", *flags)["remedies"]
    assert any(expected in remedy["flags"] for remedy in remedies), remedies
    for remedy in remedies:
        again = plan(config, "--gpus", f"{remedy['gpus']}x{card}", *flags, *remedy["flags"])
        assert again["fits"] and again["longest_context"] == remedy["longest_context"] >= 1024


def test_glm_5_is_told_which_cards_would_hold_it(run, plan):
    refusal = str(run(GLM_5 | BLOCK_FP8, "--gpus", "8xL40S").exception)
    assert "(747 GB once loaded) does not fit 8 x L40S" in refusal  # 746 stored, and kv_b_proj is dequantised.
    assert "these GPUs: 8 x H200, 8 x B200" in refusal
    plain, drafting = (
        plan(GLM_5 | BLOCK_FP8, "--gpus", "1xH200", *flags)["ranks"][0]
        for flags in ([], ["--speculative-config", '{"method": "mtp"}'])
    )
    assert plain["weights"] == pytest.approx(746.1e9, rel=0.003)  # kv_b_proj is held in 16 bits.
    assert drafting["weights"] - plain["weights"] == pytest.approx(10.0e9, rel=0.01)
    assert (plain["kv_per_token"], drafting["kv_per_token"]) == (78 * 704 * 2, 79 * 704 * 2)
    assert plan(GLM_5 | BLOCK_FP8, "--gpus", "8xH200")["longest_context"] == 202752


def test_a_split_cache_grows_with_the_ranks(run, plan):
    def eight_h200(*flags):
        return plan(GLM_5 | BLOCK_FP8, "--gpus", "8xH200", *flags)

    whole, split = eight_h200(), eight_h200("-dcp", 8)
    assert 6 * whole["kv_tokens"] < split["kv_tokens"] < 8 * whole["kv_tokens"]
    assert f"-dcp 8, it holds {split['kv_tokens']:,}" in str(whole["notes"])
    assert split["speeds"][0]["with_collectives"] > whole["speeds"][0]["with_collectives"]
    assert eight_h200("-dp", 8, "-ep")["ranks"][0]["kv_per_token"] == 78 * 704 * 2 // 8
    assert "Use 8." in str(run(GLM_5, "--gpus", "8xH200", "-dcp", 3).exception)


def test_a_refusal_names_the_flags_that_were_given(run):
    refusal = str(run(QWEN3_MOE, "--gpus", "8xH200", "-dp", 16, "-ep").exception)
    assert "-tp times -dp" in refusal and "Pass --tensor-parallel-size 8 --data-parallel-size 1." in refusal
    refusal = str(run(QWEN3_MOE, "--gpus", "1xH200", "--cpu-offload-gb", 10).exception)
    assert "--host-memory is not given" in refusal and "larger GPUs" not in refusal


def test_a_head_is_not_planned_for_a_model_that_has_none(run):
    refusal = run(LLAMA, "--gpus", "8xH200", "--speculative-config.method", "mtp").exception
    assert isinstance(refusal, ConfigError) and "no multi-token-prediction head" in str(refusal)


def test_each_draft_needs_room_for_its_logits(plan):
    def working(rows, *flags):
        return plan(LLAMA, "--gpus", "8xH200", "--max-num-seqs", rows, *flags)["ranks"][0]["working"]

    drafts = ("--speculative-config", '{"method":"ngram","num_speculative_tokens":3}')
    assert working("16") < working("16", *drafts) == working("64")
    assert working("32", *drafts) > working("128")  # Past 64 draws, only drafts keep their filters in a graph.


def test_a_context_fits_up_to_the_last_block(plan):
    flags = ["--gpus", "2xH100", "--max-model-len"]
    room = plan(LLAMA_70B, *flags, 4096)["kv_tokens"]
    assert plan(LLAMA_70B, *flags, room - 256)["fits"]  # Longer rows take a little of it.
    assert "are needed" in plan(LLAMA_70B, *flags, room + 1)["problem"]
    fitted = plan(LLAMA_70B, *flags, "auto")
    assert fitted["longest_context"] == fitted["kv_tokens"] and "cuts the context" in fitted["notes"][0]


def test_the_floor_is_the_busiest_ranks_reading(plan):
    def chat(gpus):
        return plan(LLAMA_70B, "--gpus", gpus)["speeds"][0]

    # 69.5 billion weights are read for a token, at 4.8 TB/s.
    assert chat("2xH200")["floor"] == pytest.approx(69.5 * 2 / 4.8 / 2, rel=0.01)
    assert chat("7xH200")["floor"] > 8 / 7 * 1.1 * chat("8xH200")["floor"]  # One of seven holds two KV heads' share.
    assert chat("8xH200")["with_collectives"] > chat("8xH200")["floor"]


@pytest.mark.parametrize(
    ("flags", "choice"),
    [
        (["2xMI300X"], "RCCL (ours needs NVIDIA GPUs)"),
        (["16xH100"], "NCCL (ours serves at most 8 GPUs)"),
        (["2xT4"], "NCCL (ours needs the Triton kernels)"),
        (["2xH100", "--disable-custom-all-reduce"], "NCCL (--disable-custom-all-reduce)"),
        (["H100"], None),
    ],
)
def test_the_collective(plan, flags, choice):
    assert plan(LLAMA, "--gpus", *flags)["collectives"].get("all_reduce") == choice


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["-tp", 4], "Pass --tensor-parallel-size 2"),
        (["-dp", 3], "Pass --tensor-parallel-size 1 --data-parallel-size 2"),
        (["-dp", 0], "--data-parallel-size is 0"),
        (["-pp", 0], "--pipeline-parallel-size is 0"),
        (["-tp", 2, "-pp", 2], "Pass --tensor-parallel-size 2 --pipeline-parallel-size 1"),
        (["--hosts", 3], "cannot be split evenly"),
        (["-tp", 0], "--tensor-parallel-size is 0"),
        (["-dcp", 2], "splits an MLA cache, and this model has none"),
        (["--max-model-len", "1m"], "context is 8192"),
    ],
)
def test_bad_flags(run, flags, message):
    error = run(LLAMA, "--gpus", "2xL4", *flags).exception
    assert isinstance(error, ConfigError) and message in str(error)


def test_the_gpus_found_count_what_others_hold(plan, run, monkeypatch, four_l40s):
    crowded, roomy = plan(QWEN3_MOE), plan(QWEN3_MOE, "-tp", 3)
    assert (crowded["gpu"], crowded["tensor_parallel_size"]) == ("NVIDIA L40S", 4) and crowded["speeds"]
    assert crowded["ranks"][0]["allowance"] < 22734 * 2**20 < roomy["ranks"][0]["allowance"]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert "--gpus 8xL40S" in str(run(LLAMA).exception)


def test_serve_is_refused_with_the_plans_advice(four_l40s):
    with pytest.raises(ConfigError, match=r"(?s)2 x NVIDIA L40S: .* 65.7 GiB for weights.*--tensor-parallel-size 4"):
        check_fit(Settings("", tensor_parallel_size=2), parse_model_spec(LLAMA_70B))
    with pytest.raises(ConfigError, match="131,072 are needed"):
        check_fit(Settings("", tensor_parallel_size=4, max_model_len=131072), parse_model_spec(LLAMA_70B))
    with pytest.raises(ConfigError, match=r"4 GPU\(s\) are visible"):
        check_fit(Settings("", tensor_parallel_size=4, data_parallel_size=2), parse_model_spec(LLAMA))


def test_serve_is_not_refused_in_doubt(plan, monkeypatch, four_l40s):
    spec = parse_model_spec(LLAMA_70B)
    close = plan(LLAMA_70B, "--gpus", "4xL40S")["kv_tokens"] + 6400
    assert not plan(LLAMA_70B, "--gpus", "4xL40S", "--max-model-len", close)["fits"]
    check_fit(Settings("", tensor_parallel_size=4, max_model_len=close), spec)  # And one card is half full, for now.
    check_fit(Settings("", device="cpu"), spec)
    for fault in ("old", "mismatched"):  # The worker refuses it, and names the driver.
        monkeypatch.setenv("FAKE_NVML", fault)
        check_fit(Settings(""), spec)


def test_ranks_that_share_a_card_share_its_memory(monkeypatch, four_l40s):
    monkeypatch.setenv("SHARDLINE_SHARE_GPUS", "1")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    check_fit(Settings("", tensor_parallel_size=2), parse_model_spec(QWEN3_MOE | BLOCK_FP8))
    with pytest.raises(ConfigError, match="does not fit"):
        check_fit(Settings("", tensor_parallel_size=2), parse_model_spec(QWEN3_MOE))


def test_the_host_kv_cache_follows_the_host_s_memory_or_the_flag(plan, run, monkeypatch):
    def gib(*flags):
        planned = plan(LLAMA_70B, "--gpus", "4xH100", *flags)
        return round(planned["host_kv_tokens"] * sum(rank["kv_per_token"] for rank in planned["ranks"]) / 2**30)

    assert [gib(), gib("--host-memory", "240GiB"), gib("--kv-offloading-size", 70)] == [0, 102, 70]
    assert gib("--host-memory", "240GiB", "--kv-offloading-size", 0) == 0
    huge = plan(LLAMA_70B, "--gpus", "4xH100", "--host-memory", "8TB")
    assert huge["host_kv_tokens"] == 4 * huge["kv_tokens"]
    for size, fix in (300, "Use 203.9 or less"), (0.001, "less than one block"):
        refused = run(LLAMA_70B, "--gpus", "4xH100", "--host-memory", "240GiB", "--kv-offloading-size", size)
        assert fix in str(refused.exception)
    for request, expected in (80 * 2**30, 30), (0, 0):
        monkeypatch.setenv("SHARDLINE_MEMORY_REQUEST", str(request))
        assert gib("--host-memory", "240GiB") == expected


def test_a_tower_that_does_not_fit_is_left_out_unless_a_flag_asks_for_it(plan, tmp_path, four_l40s, caplog):
    config = {"architectures": ["Idefics3ForConditionalGeneration"], "text_config": LLAMA | {"model_type": "llama"}}
    config["vision_config"] = {"num_hidden_layers": 3000, "patch_size": 16}
    asked = plan(config, "--gpus", "1xL40S", "--limit-mm-per-prompt", "image=1")
    assert ["--language-model-only"] in [remedy["flags"] for remedy in asked["remedies"]]
    spec = with_tower(parse_model_spec(config), tmp_path, Settings(""))
    assert check_fit(Settings("", tensor_parallel_size=4), spec).tower and "only text" not in caplog.text
    text_only = check_fit(Settings(""), spec)
    assert text_only.tower is None and "only text" in caplog.text
    assert {*text_only.skipped} == {*parse_model_spec(config).skipped}  # Workers must hash the same tensors.
    assert plan(config, "--gpus", "1xL40S")["fits"]
