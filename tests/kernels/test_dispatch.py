import subprocess
import sys
from dataclasses import replace

import pytest

from shardline.kernels.dispatch import Workload, choose_versions, describe
from shardline.kernels.platform import Platform
from shardline.latent_spec import IndexerSpec, LatentSpec
from tests.kernels.compile_for import TARGETS

DENSE = Workload("bfloat16", 4096, 128, 128)
FP8 = replace(DENSE, fp8_weights=True, has_experts=True)
SPARSE = LatentSpec(2048, 512, 192, 64, 0.0625, IndexerSpec(frozenset({0}), 32, 128, 2048, True))


@pytest.mark.parametrize(
    ("platform", "workload", "line"),
    [
        (Platform("cpu"), FP8, "reference (no GPU) for all ops"),
        (Platform("nvidia", "T4", 75), DENSE, "reference (sm_75 is older than sm_80) for all ops"),
        (TARGETS["sm_80"], DENSE, "triton for all ops"),
        (TARGETS["sm_80"], FP8, "triton W8A16 (A100 has no FP8 units) for scaled_matmul; triton for all other ops"),
        (
            TARGETS["sm_90"],
            FP8,
            "triton and cuBLAS W8A8 for scaled_matmul; CUDA for paged_attention; "
            "triton and CUDA for gated_mlp, fused_moe; triton for all other ops",
        ),
        (TARGETS["sm_90"], replace(DENSE, fp8_cache=True), "triton and CUDA for gated_mlp; triton for all other ops"),
        (replace(TARGETS["sm_90"], has_nvrtc=False), DENSE, "triton for all ops"),
        (
            TARGETS["gfx942"],
            FP8,
            "triton W8A8 (cuBLAS scales by block on sm_90 only) for scaled_matmul; triton for all other ops",
        ),
        (
            TARGETS["sm_90"],
            replace(DENSE, dtype="float32", key_width=512),
            "reference (head width 512 is over 256) for paged_attention; triton for all other ops",
        ),
        (TARGETS["sm_89"], replace(DENSE, latent=SPARSE), "triton for all ops"),
        (
            TARGETS["sm_89"],
            replace(DENSE, latent=replace(SPARSE, rank=1024, indexer=replace(SPARSE.indexer, top_k=8192))),
            "reference (kv_lora_rank 1024 is over 512) for mla_attention; "
            "reference (index_topk 8192 is over 2048) for dsa_topk; triton for all other ops",
        ),
    ],
)
def test_the_choice_comes_with_its_reason(platform, workload, line):
    assert describe(choose_versions(platform, workload, force_reference=False)) == line


@pytest.mark.parametrize(
    ("changes", "attention", "choice"),
    [
        ({}, True, True),
        ({"dtype": "float32"}, False, False),
        ({"latent": replace(SPARSE, rank=256)}, False, True),
        ({"fp8_cache": True}, False, True),
        ({"context": 2**20}, True, False),
        ({"fp8_cache": True, "latent": replace(SPARSE, indexer=None)}, True, None),  # Prompts are expanded.
        ({"fp8_cache": True, "latent": replace(SPARSE, indexer=None, plain=64)}, False, None),
    ],
)
def test_cuda_is_named_only_for_latents_that_it_takes(changes, attention, choice):
    choices = choose_versions(TARGETS["sm_90"], replace(DENSE, **{"latent": SPARSE} | changes), False)
    on_cuda = {op: "CUDA" in each.label for op, each in choices.items()}
    assert (on_cuda["mla_attention"], on_cuda.get("dsa_topk")) == (attention, choice)


def test_references_can_be_forced():
    assert describe(choose_versions(TARGETS["sm_90"], FP8, True)) == "reference (--kernels reference) for all ops"


def test_choosing_needs_no_torch():
    script = "import sys, shardline.kernels.dispatch, shardline.kernels.tuning.tables; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "False"
