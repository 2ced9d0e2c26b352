import json
import subprocess

import pytest
import torch

from shardline.config.settings import Settings
from shardline.kernels.dispatch import Dispatcher
from shardline.kernels.matmul import GEMM
from shardline.kernels.matmul.shapes import TOKEN_BUCKETS, Matmul
from shardline.kernels.tuning.search import candidates
from shardline.kernels.tuning.tables import read_table
from shardline.models.families import parse_model_spec
from shardline.worker.tools.tune import matmuls_of
from tests.kernels.compile_for import TARGETS
from tests.serving import SHARDLINE

DENSE = {
    "model_type": "qwen3",
    "num_hidden_layers": 1,
    "hidden_size": 512,
    "intermediate_size": 384,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 128,
    "vocab_size": 2048,
    "max_position_embeddings": 256,
}
FP8_MOE = DENSE | {
    "model_type": "qwen3_moe",
    "num_hidden_layers": 2,  # The last one's experts get only a few tokens of a long step.
    "num_experts": 16,
    "num_experts_per_tok": 4,
    "moe_intermediate_size": 384,
    "quantization_config": {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]},
}


def test_matmuls_are_listed_for_each_ranks_shard():
    matmuls = matmuls_of(Settings("", tensor_parallel_size=2), parse_model_spec(FP8_MOE), TARGETS["sm_90"])
    assert {matmul[:4] for matmul in matmuls} == {
        ("norm_linear", "fp8", 768, 512),
        ("linear", "fp8", 512, 512),
        ("router", "16-bit", 16, 512),
        ("experts_gate_up", "fp8", 192, 512),
        ("experts_down", "fp8", 512, 192),
        ("linear", "16-bit", 1024, 512),
    }
    assert {matmul.role for matmul in matmuls if matmul.partials} == {"norm_linear", "router"}  # No all-reduce.
    assert [matmul.tokens for matmul in matmuls if matmul.role == "router"] == list(TOKEN_BUCKETS)
    for matmul in matmuls:
        for implementation, tiles, _ in candidates(matmul, Dispatcher(TARGETS["sm_90"])):
            if implementation is GEMM:
                assert matmul.group in (0, tiles.inputs) and matmul.output_group in (0, tiles.outputs)


def test_a_wide_model_has_gemvs_for_one_token_alone():
    wide = parse_model_spec(DENSE | {"hidden_size": 4096, "intermediate_size": 12288})
    matmuls = matmuls_of(Settings("", max_num_batched_tokens=4), wide, TARGETS["sm_90"])
    assert {matmul.tokens for matmul in matmuls} == {1, 16}


@pytest.mark.parametrize(("family", "norm_bytes"), [("qwen3", 2), ("qwen3_5_text", 4), ("gemma3_text", 0)])
def test_a_gemv_is_timed_with_the_norm_that_the_model_gives_it(family, norm_bytes):
    spec = parse_model_spec(DENSE | {"model_type": family})
    matmuls = matmuls_of(Settings("", max_num_batched_tokens=1), spec, TARGETS["sm_90"])
    gemvs = [each for each in matmuls if each.role == "gate_up" and each.is_gemv]
    assert {each.norm_bytes for each in gemvs} == {norm_bytes}


def test_every_implementation_that_can_run_is_a_candidate():
    matmul = Matmul("gate_up", "16-bit", 12288, 4096, 256)
    names = [choice.implementation.name for choice in candidates(matmul, Dispatcher(TARGETS["sm_90"]))]
    assert names[0] == "CUDA small-M GEMM" and set(names[1:]) == {"CUDA GEMM", "Triton GEMM", "BLAS"}


def run_tune(folder):
    (folder / "config.json").write_text(json.dumps(DENSE))
    command = [*SHARDLINE, "tune", folder, "--output", folder, "--", "--max-num-batched-tokens", "1"]
    return subprocess.run(command, capture_output=True, text=True)


@pytest.mark.gpu
def test_tune_writes_a_table(tmp_path):
    done = run_tune(tmp_path)
    assert done.returncode == 0, done.stderr
    table = read_table(tmp_path / done.stdout.strip())
    assert sorted(matmul.role for matmul in table) == ["gate_up", "linear", "linear", "linear", "norm_linear"]


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
@pytest.mark.full
def test_tune_says_that_it_needs_a_gpu(tmp_path):
    done = run_tune(tmp_path)
    assert done.returncode == 1 and done.stderr.splitlines() == [
        "Error: Tuning needs a GPU, and torch finds none. Run it on the kind of GPU that will serve."
    ]
