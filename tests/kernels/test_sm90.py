"""The CUDA kernels. On an H100, test_attention.py and test_latent.py hold those for attention to their references."""

import pytest
import torch

from shardline.kernels.dispatch import Dispatcher
from shardline.kernels.elementwise.reference import sum_partials
from shardline.kernels.formats import DenseMatrix, Fp8Matrix
from shardline.kernels.layouts import Output
from shardline.kernels.matmul import GEMM_SM90, MATMUL
from shardline.kernels.matmul.gemm_sm90 import gemm_sm90
from shardline.kernels.matmul.linear import classify, prepare_inputs
from shardline.kernels.matmul.shapes import Partition, small_m_partition
from shardline.kernels.matmul.small_m_sm90 import small_m_gemm
from shardline.kernels.moe.fused_moe import route
from shardline.kernels.runtime import nvrtc
from shardline.kernels.runtime.launcher import Launcher
from tests.kernels.cases import (
    DEVICE,
    FP8,
    REFERENCE,
    assert_close,
    block_inputs,
    fused_ops,
    make_batch,
    make_launcher,
    randn,
    random_cache,
    random_experts,
    random_matrix,
)
from tests.kernels.compile_for import TARGETS, launch_images, launch_mla

pytestmark = pytest.mark.skipif(not nvrtc.is_usable(), reason="needs NVRTC")
BLOCKS = [None, (128, 128)]


class ListingLauncher(Launcher):
    """Runs nothing."""

    def __init__(self):
        super().__init__(Dispatcher(TARGETS["sm_90"]), DEVICE)
        self.programs = []

    def _run(self, *args):
        pass

    def launch_cuda(self, program, *args):
        self.programs.append(program)


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    nvrtc.compile_kernel.cache_clear()


@pytest.fixture
def gpu():
    if not (launcher := make_launcher()).platform.runs_sm90:
        pytest.skip("needs sm_90")
    return launcher


def attention_programs(heads, kv_heads, block_size, rows, dtype, cache_dtype=None):
    launcher = ListingLauncher()
    batch, blocks = make_batch([(1, 9), (5, 9)], block_size, rows=rows)
    cache = random_cache(blocks, kv_heads, block_size, 128, 128, cache_dtype or dtype)
    batch = batch._replace(prefixes=REFERENCE.group_by_prefix(batch, block_size))
    fused_ops(launcher).paged_attention(randn(6, heads, 128, dtype=dtype), batch, cache, 1.0)
    return launcher.programs


@pytest.mark.parametrize(
    "shape",
    [
        (8, 2, 64, 256, torch.bfloat16, FP8),
        pytest.param((16, 1, 256, 4096, torch.float16), marks=pytest.mark.full),
        pytest.param((7, 7, 64, 3, torch.bfloat16), marks=pytest.mark.full),
    ],
)
def test_attention_compiles_and_fits(shape):
    programs = attention_programs(*shape)
    assert [program.name for program in programs] == ["prefill", "decode"]
    for program in programs:
        assert nvrtc.compile_kernel(program).startswith(b"\x7fELF")
        assert program.shared_bytes <= TARGETS["sm_90"].shared_memory_bytes


@pytest.mark.parametrize(
    ("group", "width", "window", "gated"),
    [(8, 64, 128, False), pytest.param(16, 256, None, True, marks=pytest.mark.full)],
)
def test_decode_attention_compiles_for_other_heads(group, width, window, gated):
    launcher = ListingLauncher()
    batch, blocks = make_batch([(1, 9)], 64, rows=4096)
    cache = random_cache(blocks, 1, 64, width, width, torch.bfloat16)._replace(window=window, sink_logits=randn(group))
    fused_ops(launcher).paged_attention(randn(1, group, width * (1 + gated), dtype=torch.bfloat16), batch, cache, 1.0)
    (program,) = launcher.programs
    assert nvrtc.compile_kernel(program).startswith(b"\x7fELF")
    assert program.shared_bytes <= TARGETS["sm_90"].shared_memory_bytes


@pytest.mark.parametrize(
    "shape", [(20, 512, 192, 64, 256), pytest.param((8, 512, 128, 64, 128), marks=pytest.mark.full)]
)
def test_mla_compiles_and_fits(shape):
    launcher = ListingLauncher()
    launch_mla(fused_ops(launcher), torch.bfloat16, shape)
    assert [program.name for program in launcher.programs] == ["topk", "absorbed", "expanded", "absorbed"]
    assert all(nvrtc.compile_kernel(program).startswith(b"\x7fELF") for program in launcher.programs)


def test_a_towers_attention_compiles():
    launcher = ListingLauncher()
    launch_images(fused_ops(launcher), torch.bfloat16, 128)
    (program,) = launcher.programs
    assert nvrtc.compile_kernel(program).startswith(b"\x7fELF")


@pytest.mark.parametrize(("context", "on_cuda"), [(860_160, True), (860_224, False)])
def test_the_choice_of_keys_is_left_to_triton_once_it_outgrows_shared_memory(context, on_cuda):
    launcher = ListingLauncher()
    launch_mla(fused_ops(launcher), torch.bfloat16, (2, 64, 16, 64, 16), context=context)
    assert [program.name for program in launcher.programs] == ["topk"] * on_cuda
    assert all(program.shared_bytes <= launcher.platform.shared_memory_bytes for program in launcher.programs)


@pytest.mark.parametrize("block", [pytest.param(None, marks=pytest.mark.full), (128, 128)])
def test_gemms_compile(block):
    launcher, dtype = ListingLauncher(), torch.bfloat16
    experts = random_experts(256, 128, 4, dtype, block, shared=1)
    slots = torch.zeros(300, dtype=torch.int32, device=DEVICE)
    fused_ops(launcher).fused_moe(*block_inputs(300, 256, dtype), experts, slots)
    assert len(launcher.programs) == 2
    assert all(nvrtc.compile_kernel(program).startswith(b"\x7fELF") for program in launcher.programs)


def test_a_cached_binary_is_used_unless_it_is_damaged(tmp_path):
    program = attention_programs(2, 2, 64, 2, torch.float16)[1]
    compile_again = nvrtc.compile_kernel.__wrapped__
    binary = compile_again(program)
    (file,) = (tmp_path / "shardline").iterdir()
    written = file.stat().st_ino
    assert compile_again(program) == binary and file.stat().st_ino == written
    file.write_bytes(file.read_bytes()[:-9])
    assert compile_again(program) == binary and file.read_bytes().endswith(binary)


@pytest.mark.parametrize(
    ("width", "options"),
    [
        (192, {}),
        (128, {"bias": True}),
        (128, {"block": (1, None)}),
        (128, {"block": (128, 128), "quantise_inputs": False}),
    ],
)
def test_other_matrices_are_left_to_triton(width, options):
    launcher, x = ListingLauncher(), randn(2000, 256, dtype=torch.float16)

    def is_taken(width, **options):
        gate_up, down = (random_matrix(*shape, dtype=x.dtype, **options) for shape in ((2 * width, 256), (256, width)))
        matmul = classify(launcher, "gate_up", x, gate_up, then=down)
        return launcher.dispatcher.resolve(MATMUL, matmul).implementation is GEMM_SM90

    assert is_taken(128) and not is_taken(width, **options)


def dequantised(x):
    return x.values.float() if x.scales is None else Fp8Matrix(x.values, x.scales.T).dequantise(torch.float32)


def expected_gemm(x, matrix, gated, expert=None):
    weights = matrix.dequantise(torch.float32)
    out = x @ (weights if expert is None else weights[expert]).T
    return torch.nn.functional.silu(out.chunk(2, 1)[0]) * out.chunk(2, 1)[1] if gated else out


def assert_gemm_close(actual, rows, expected):
    if actual.scales is None:
        assert_close(actual.values[rows], expected.to(actual.values.dtype))
    else:
        assert_close(dequantised(actual)[rows], expected, 0.06)  # One rounding to FP8, of a row of 128 or more.


@pytest.mark.gpu
@pytest.mark.parametrize("block", BLOCKS)
@pytest.mark.parametrize(
    ("tokens", "hidden", "width", "dtype", "fixed_scale"),
    [
        (4321, 4096, 3072, torch.bfloat16, None),
        (1030, 768, 2304, torch.float16, None),  # Nine tiles of tokens: the last one's partner is empty.
        (5, 256, 128, torch.float16, 0.03),
        (170, 384, 12288, torch.bfloat16, None),  # 192 tiles: blocks share those of the last round.
    ],
)
def test_dense_gemm(gpu, tokens, hidden, width, dtype, fixed_scale, block):
    gate_up, down = (
        random_matrix(*shape, dtype=dtype, block=block) for shape in ((2 * width, hidden), (hidden, width))
    )
    if fixed_scale and block:
        down = down._replace(input_scale=torch.tensor([fixed_scale], device=DEVICE))
    x = randn(tokens, hidden, dtype=dtype)
    inputs, _ = prepare_inputs(gpu, x, None, None, gate_up)
    out = gemm_sm90(gpu, classify(gpu, "gate_up", x, gate_up, then=down), inputs, gate_up, down)
    assert_gemm_close(out, slice(None), expected_gemm(dequantised(inputs), gate_up, gated=True))
    assert not (fixed_scale and block) or (out.scales == down.input_scale).all()
    assert not gpu.counters.any()


def small_m_case(launcher, tokens, partition, gated, dtype, block):
    """13 steps of FP8 inputs or 26 of others, which the parts do not divide."""
    x, matrix = randn(tokens, 1664, dtype=dtype), random_matrix(768, 1664, dtype=dtype, block=block)
    matmul = classify(launcher, "gate_up" if gated else "linear", x, matrix, then=DenseMatrix(x) if gated else None)
    inputs, _ = prepare_inputs(launcher, x, None, None, matrix)
    return small_m_gemm(launcher, matmul, inputs, matrix, None, Partition(*partition)).values, inputs, matrix


@pytest.mark.parametrize(("tokens", "partition", "block"), [(256, (192, 1), None), (150, (192, 1, 3), (128, 128))])
def test_small_m_gemms_compile_and_fit(tokens, partition, block):
    launcher = ListingLauncher()
    small_m_case(launcher, tokens, partition, True, torch.bfloat16, block)
    (program,) = launcher.programs
    assert nvrtc.compile_kernel(program).startswith(b"\x7fELF")
    assert program.shared_bytes <= TARGETS["sm_90"].shared_memory_bytes


@pytest.mark.parametrize(
    ("role", "shape", "tokens", "partials", "partition"),
    [
        ("linear", (4096, 12288), 200, True, (128, 4, 1)),
        ("norm_linear", (6144, 4096), 5, True, (96, 2, 1)),
        ("gate_up", (24576, 4096), 256, False, (192, 1, 1)),
        ("linear", (4096, 12288), 200, False, None),  # Most sms would idle.
        ("linear", (151936, 4096), 64, False, None),  # More blocks than sms.
        ("linear", (4096, 12288), 260, True, None),
    ],
)
def test_a_small_m_gemm_is_divided_among_the_sms(role, shape, tokens, partials, partition):
    launcher, meta = ListingLauncher(), {"dtype": torch.bfloat16, "device": "meta"}
    matrix, x = DenseMatrix(torch.empty(shape, **meta)), torch.empty(tokens, shape[1], **meta)
    matmul = classify(
        launcher, role, x, matrix, Output.PARTIALS if partials else Output.WHOLE, matrix if role == "gate_up" else None
    )
    assert small_m_partition(matmul, launcher.platform.sms) == partition


@pytest.mark.gpu
@pytest.mark.parametrize("block", BLOCKS)
@pytest.mark.parametrize(
    ("tokens", "partition", "gated", "dtype"),
    [
        (2, (96, 2), False, torch.bfloat16),
        (3, (192, 1), True, torch.bfloat16),
        (5, (96, 3), False, torch.float16),
        (128, (128, 1), True, torch.bfloat16),
        (129, (192, 1), True, torch.bfloat16),
        (190, (192, 2), False, torch.bfloat16),
        (250, (128, 4), False, torch.bfloat16),
        (40, (128, 1, 4), True, torch.bfloat16),
        (100, (96, 1, 3), False, torch.bfloat16),
    ],
)
def test_small_m_gemm(gpu, tokens, partition, gated, dtype, block):
    out, inputs, matrix = small_m_case(gpu, tokens, partition, gated, dtype, block)
    assert_close(sum_partials(out), expected_gemm(dequantised(inputs), matrix, gated).to(dtype))


@pytest.mark.gpu
@pytest.mark.parametrize("block", BLOCKS)
@pytest.mark.parametrize(("tokens", "held"), [(1500, None), (40, [*range(1, 70, 3), 70])])
def test_gemms_of_experts(gpu, tokens, held, block):
    dtype = torch.bfloat16
    router, gate_up, down, _ = random_experts(512, 384, 70, dtype, block, shared=1, held=held, top_k=4)
    x, slots = randn(tokens, 512, dtype=dtype), torch.zeros(tokens, dtype=torch.int32, device=DEVICE)
    places, _, assignment = route(gpu, randn(tokens, 70) + randn(70), router, slots, listed=True)
    inputs, _ = prepare_inputs(gpu, x, None, None, gate_up)
    rows = dequantised(inputs).repeat_interleave(5, 0)
    for role, matrix, then in (("experts_gate_up", gate_up, down), ("experts_down", down, None)):
        matmul = classify(gpu, role, x, matrix, then=then, router=router)
        inputs = gemm_sm90(gpu, matmul, inputs, matrix, then, assignment)
        for place in range(len(matrix.values)):
            pairs = places.flatten() == place
            assert_gemm_close(inputs, pairs, expected_gemm(rows[pairs], matrix, matmul.gated, place))
        rows = dequantised(inputs)
