import subprocess
import sys
from dataclasses import replace

import pytest
import torch

from shardline.kernels.attention import PAGED_ATTENTION, AttentionShape
from shardline.kernels.dispatch import Dispatcher, Tuned
from shardline.kernels.formats import DenseMatrix, Fp8Matrix
from shardline.kernels.layouts import Norm, Output
from shardline.kernels.matmul import MATMUL
from shardline.kernels.matmul.shapes import Matmul, MatmulTiles
from shardline.kernels.mla import DSA_TOPK, MLA_ABSORBED, MLA_ATTENTION, MLA_EXPANDED, IndexerShape, MlaShape
from shardline.kernels.ops import Ops
from shardline.kernels.platform import Platform
from shardline.kernels.runtime.launcher import Launcher
from shardline.kernels.tuning.tables import load_tables
from tests.kernels.compile_for import TARGETS

H100 = replace(TARGETS["sm_90"], name="NVIDIA H100 80GB HBM3")
H200 = replace(H100, name="NVIDIA H200")
GQA, MLA = AttentionShape(2, 128, 128, 4, 64), MlaShape(2, 512, 64, 192, 256)
DSA = IndexerShape(2, 32, 128, 2048, 2**17)
META = torch.device("meta")


class Recorder(Launcher):
    def __init__(self, platform):
        super().__init__(Dispatcher(platform, load_tables(platform)), META, gemv_tokens=1)
        self.launched = []

    def _run(self, kernel, grid, args, options):
        self.launched.append(kernel.fn.__name__)

    def launch_cuda(self, kernel, *args):
        self.launched.append(kernel.name)


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device=META)


def matrix(outputs, inputs, fp8=False):
    if not fp8:
        return DenseMatrix(empty(outputs, inputs))
    scales = empty(outputs // 128, inputs // 128, dtype=torch.float32)
    return Fp8Matrix(empty(outputs, inputs, dtype=torch.float8_e4m3fn), scales, 128)


@pytest.mark.parametrize(
    ("platform", "shape", "fp8", "tokens", "label", "kernels"),
    [
        (H100, (4096, 12288), False, 1, "Triton GEMV (M 1)", ["_gemv"]),
        (H100, (4096, 12288), False, 60, "CUDA small-M GEMM (M 64)", ["small_m_sm90"]),
        (H100, (4096, 4096), False, 60, "Triton GEMM (M 64)", ["_gemm"]),  # Its table says so.
        (H200, (4096, 4096), False, 60, "CUDA small-M GEMM (M 64)", ["small_m_sm90"]),
        (replace(H200, has_nvrtc=False), (4096, 4096), False, 60, "BLAS (M 64)", []),
        (H100, (4096, 12288), False, 2000, "BLAS (M 8192)", []),
        (H100, (4096, 12288), True, 1, "CUDA GEMV (W8A16, M 1)", ["gemv_sm90"]),
        (TARGETS["sm_89"], (4096, 12288), True, 1, "Triton GEMV (W8A16, M 1)", ["_gemv"]),
        (H100, (4096, 12288), True, 2001, "Triton GEMM (W8A8, M 8192)", ["_quantise", "_gemm"]),
        (TARGETS["sm_89"], (4096, 12288), True, 2000, "Triton GEMM (W8A8, M 8192)", ["_quantise", "_gemm"]),
        (TARGETS["sm_80"], (4096, 12288), True, 2000, "Triton GEMM (W8A16, M 8192)", ["_gemm"]),
    ],
)
def test_the_log_names_the_kernel_that_runs(platform, shape, fp8, tokens, label, kernels):
    gpu = Recorder(platform)
    Ops(gpu).linear(empty(tokens, shape[1]), matrix(*shape, fp8), Output.PARTIALS)
    assert gpu.launched == kernels
    assert gpu.dispatcher.describe() == f"{label} for matmul; Triton for all other ops"


def test_a_large_gated_gemm_is_fused_on_hopper():
    gpu, x = Recorder(H100), empty(2000, 4096)
    Ops(gpu).gated_mlp(x, x, Norm(empty(4096), 1e-6), matrix(24576, 4096), matrix(4096, 12288))
    assert gpu.launched == ["_add_rms_norm", "gemm_sm90"]
    assert gpu.dispatcher.labels()["matmul"] == "BLAS (M 8192), CUDA GEMM (M 8192)"


def test_cublas_takes_fp8_only_once_it_has_passed_its_self_test():
    matmul = Matmul("linear", "fp8", 4096, 4096, 8192, 128, square_blocks=True)
    assert Dispatcher(H200).resolve(MATMUL, matmul).implementation.name == "cuBLAS FP8"
    assert Dispatcher(H200, device=META).resolve(MATMUL, matmul).implementation.name == "Triton GEMM"


@pytest.mark.parametrize(
    ("name", "bias", "expected"),
    [
        ("BLAS", False, "BLAS"),
        ("CUDA GEMM", False, "CUDA GEMM"),
        ("CUDA GEMM", True, "Triton GEMM"),  # It cannot add a bias.
        ("from a later release", False, "Triton GEMM"),
    ],
)
def test_a_table_chooses_among_the_implementations_that_can_run(name, bias, expected):
    matmul = Matmul("linear", "16-bit", 1024, 1024, 64)
    dispatcher = Dispatcher(H200, {matmul: Tuned(name, MatmulTiles(64, 64, 64, 4))})
    assert dispatcher.resolve(MATMUL, matmul._replace(bias=bias)).implementation.name == expected


@pytest.mark.parametrize(
    ("op", "shape", "label"),
    [
        (PAGED_ATTENTION, GQA, "CUDA"),
        (PAGED_ATTENTION, GQA._replace(fp8_cache=True), "CUDA"),
        (PAGED_ATTENTION, GQA._replace(itemsize=4), "Triton"),
        (PAGED_ATTENTION, GQA._replace(key_dim=1024), "reference (head_dim 1024 is over 512)"),
        (MLA_ATTENTION, MLA._replace(rank=1024), "reference (kv_lora_rank 1024 is over 512)"),
        (MLA_ABSORBED, MLA, "CUDA"),
        (MLA_ABSORBED, MLA._replace(rank=256), "Triton"),
        (MLA_ABSORBED, MLA._replace(fp8_cache=True), "CUDA"),
        (MLA_EXPANDED, MLA._replace(fp8_cache=True), "CUDA"),
        (MLA_EXPANDED, MLA._replace(nope_dim=64), "Triton"),
        (DSA_TOPK, DSA, "CUDA"),
        (DSA_TOPK, DSA._replace(context=2**20), "Triton"),
        (DSA_TOPK, DSA._replace(top_k=8192), "reference (index_topk 8192 is over 2048)"),
    ],
)
def test_attention_on_hopper(op, shape, label):
    dispatcher = Dispatcher(H100)
    dispatcher.resolve(op, shape)
    assert dispatcher.labels() == {op.name: label}
    assert dispatcher.graphable == (not label.startswith("reference"))


def test_an_op_over_its_limit_runs_the_reference():
    gpu, x = Recorder(H100), torch.ones(1, 40000)
    normed, _ = Ops(gpu).add_rms_norm(x * 3, None, Norm(x[0], 0.0))
    assert torch.allclose(normed, x) and not gpu.launched


@pytest.mark.parametrize(
    ("platform", "forced", "reason"),
    [
        (Platform("cpu"), False, "no GPU"),
        (Platform("nvidia", "T4", 75), False, "sm_75 is older than sm_80"),
        (H100, True, "--kernels reference"),
    ],
)
def test_references_come_with_their_reason(platform, forced, reason):
    dispatcher = Dispatcher(platform, force_reference=forced)
    assert dispatcher.describe() == f"reference ({reason}) for all ops" and not dispatcher.graphable


def test_choosing_needs_no_torch():
    modules = ", ".join(f"shardline.kernels.{name}" for name in ("attention", "mla", "moe", "tuning.tables"))
    script = f"import sys, {modules}; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "False"
