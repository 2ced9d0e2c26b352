"""Inputs for kernel tests and benchmarks: on the GPU if there is one, else for Triton's interpreter."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from shardline.kernels.dispatch import Dispatcher, KernelChoice
from shardline.kernels.formats import DenseMatrix, Fp8Matrix, W4Matrix
from shardline.kernels.layouts import Entries, Experts, KVCache, MlaWeights, Norm, Prompts, Rope, Router
from shardline.kernels.matmul import GEMM, MATMUL
from shardline.kernels.ops import Ops
from shardline.kernels.platform import Platform
from shardline.kernels.quant.reference import to_fp8
from shardline.kernels.runtime.launcher import Launcher
from shardline.kernels.tuning.tables import load_tables
from shardline.kernels.w4_packing import pack_codes, pack_mxfp4_scales, pack_nvfp4_scales
from shardline.v1.worker_pb2 import NewRow, Step
from shardline.worker.device import describe_device
from shardline.worker.step.row_state import RowState
from tests.kernels.memory_watch import MemoryWatch

ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda:0" if ON_GPU else "cpu")
# The interpreter's bfloat16 products are wrong.
DTYPES = [torch.float32, torch.float16, pytest.param(torch.bfloat16, marks=pytest.mark.gpu)]
# Of the error's norm over the result's: a few roundings to the dtype.
TOLERANCE = {torch.float32: 1e-5, torch.float16: 1.5e-3, torch.bfloat16: 1.2e-2}
# FP8 keeps 3 bits, so rounding a product's inputs costs about 2.7%; a gated block does it for three products.
QUANTISED_TOLERANCE = 0.08
FP8 = torch.float8_e4m3fn
REFERENCE = Ops()


def on_gpu(*values):
    return pytest.param(*values, marks=pytest.mark.gpu)


class Interpreter(Platform):
    triton_obstacle = None


class InterpretedDispatcher(Dispatcher):
    def resolve(self, op, shape):
        """The interpreter takes milliseconds over a program, and a GEMV has hundreds."""
        choice = super().resolve(op, shape)
        return choice._replace(tiles=choice.tiles._replace(outputs=16)) if op is MATMUL and shape.is_gemv else choice


class InterpretedLauncher(Launcher):
    def __init__(self):
        # Few sms, so that the interpreter's small inputs are still split.
        super().__init__(InterpretedDispatcher(Interpreter("cpu", "CPU", 0, 2**16, 3)), DEVICE)
        self.pdl, self.watch = True, MemoryWatch()

    def launch(self, kernel, grid, *args, **options):
        if 0 in grid:  # A GPU would launch nothing.
            return
        with self.watch.launch((*args, *options.values()), self.pdl and "PDL" in kernel.arg_names):
            super().launch(kernel, grid, *args, **options)


def make_launcher(has_fp8=True, cuda=True):
    """Without `cuda`, Triton's kernels take the place of the CUDA ones."""
    platform = describe_device(DEVICE)
    platform = replace(platform, has_nvrtc=platform.has_nvrtc and cuda)
    launcher = (
        Launcher(Dispatcher(platform, load_tables(platform), DEVICE), DEVICE) if ON_GPU else InterpretedLauncher()
    )
    launcher.has_fp8 = has_fp8 and (launcher.has_fp8 or not ON_GPU)
    return launcher


def with_tiles(tiles_of):
    """Ops whose matmuls all run Triton's GEMM, with the tiles that `tiles_of` gives."""
    launcher = make_launcher()
    resolve = launcher.dispatcher.resolve
    launcher.dispatcher.resolve = lambda op, shape: (
        KernelChoice(GEMM, tiles_of(shape)) if op is MATMUL else resolve(op, shape)
    )
    return Ops(launcher)


def fused_ops(launcher=None):
    return Ops(launcher or make_launcher())


def randn(*shape, dtype=torch.float32, scale=1.0):
    return (torch.randn(shape, device=DEVICE) * scale).to(dtype)


def random_norm(width, dtype):
    return Norm(1 + randn(width, dtype=dtype, scale=0.3), 1e-5)


# Group size, scales' dtype, zero points.
W4_FORMATS = {
    "awq": (128, torch.float16, True),
    "int4": (32, torch.bfloat16, False),
    "int4-asymmetric": (64, torch.bfloat16, True),
    "int4-float32": (32, torch.float32, True),
    "nvfp4": (16, FP8, False),
    "mxfp4": (32, torch.uint8, False),
}


def random_w4(shape, name, size=1.0):
    """A matrix, and its weights in float64 by the format's own formula."""
    group, scale_dtype, has_zeros = W4_FORMATS[name]
    grid = (*shape[:-1], -(-shape[-1] // group))
    codes = torch.randint(16, shape, dtype=torch.uint8, device=DEVICE)

    def spread(groups):
        return groups.double().repeat_interleave(group, -1)[..., : shape[-1]]

    if "fp4" not in name:
        scales = ((0.2 + torch.rand(grid, device=DEVICE)) * size / 4).to(scale_dtype)
        zeros = torch.randint(16, grid, dtype=torch.uint8, device=DEVICE) if has_zeros else None
        matrix = W4Matrix(
            pack_codes(codes), scales.mT.contiguous(), group, zeros.mT.contiguous() if has_zeros else None
        )
        return matrix, (codes.double() - (spread(zeros) if has_zeros else 8)) * spread(scales)
    if name == "nvfp4":  # Every E4M3 scale, zero and the subnormals included.
        stored = torch.randint(127, grid, dtype=torch.uint8, device=DEVICE).view(FP8)
        second = (0.5 + torch.rand(shape[:-1], device=DEVICE)) * size / 300
        (scales, row_scales, cleared), real = pack_nvfp4_scales(stored, second), stored.double() * second[..., None]
    else:
        stored = (torch.randint(-8, 1, grid, device=DEVICE) + 127 + round(np.log2(size))).to(torch.uint8)
        (scales, row_scales, cleared), real = pack_mxfp4_scales(stored), 2 ** (stored.double() - 127)
    e2m1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.float64, device=DEVICE)
    weights = torch.cat([e2m1, -e2m1])[codes.int()] * spread(real)
    return W4Matrix(pack_codes(codes.masked_fill(spread(cleared) > 0, 0)), scales, group, None, row_scales), weights


def random_matrix(*shape, dtype, bias=False, block=None, **options):
    """In `dtype`, or in FP8 if a `block` of (rows, columns) is given; (1, None) is one scale a row.

    A key of W4_FORMATS gives 4 bits.
    """
    *stack, outputs, inputs = shape
    bias = randn(outputs, dtype=dtype) if bias else None
    size = max(1, inputs) ** -0.5
    if isinstance(block, str):
        return random_w4(shape, block, size)[0]._replace(bias=bias)
    if block is None:
        return DenseMatrix(randn(*shape, dtype=dtype, scale=size), bias)
    rows, columns = block[0], block[1] or 128
    grid = (*stack, outputs // rows, -(-inputs // columns))
    scales = (0.2 + torch.rand(*grid[:-1], grid[-1] if block[1] else 1, device=DEVICE)) * size / 50
    return Fp8Matrix(to_fp8(randn(*shape, scale=50), FP8), scales.expand(grid), rows, columns, bias=bias, **options)


def assert_close(actual, expected, tolerance=None):
    """Row by row, so that one wrong token among many cannot hide."""
    assert actual.shape == expected.shape and actual.dtype == expected.dtype
    if actual.numel():
        error = (actual.double() - expected.double()).flatten(1).norm(dim=1) / expected.double().flatten(1).norm(dim=1)
        assert error.max() <= (tolerance or TOLERANCE[actual.dtype]), f"row {error.argmax()} is off by {error.max()}"


def block_inputs(tokens, hidden, dtype, entry="usual"):
    """(x, residual, norm). The "first" block has no residual yet; a "normed" one follows a fused all-reduce.

    A "wide" one has a float32 norm.
    """
    x, residual = (randn(tokens, hidden, dtype=dtype) for _ in range(2))
    norm = None if entry == "normed" else random_norm(hidden, torch.float32 if entry == "wide" else dtype)
    return x, None if entry == "first" else residual, norm


def assert_blocks_agree(actual, expected, tolerance=None):
    assert_close(actual[0], expected[0], tolerance)
    assert torch.equal(actual[1], expected[1])


def random_experts(hidden, width, routed, dtype, block=None, shared=0, held=None, **routing):
    held = list(range(routed + shared) if held is None else held)
    places = [held.index(expert) if expert in held else -1 for expert in range(routed + shared)]
    defaults = {"bias": None, "sigmoid": False, "top_k": 2, "groups": 1, "top_groups": 1, "renormalise": True}
    router = Router(
        weight=random_matrix(routed, hidden, dtype=dtype).values,
        held=torch.tensor(places, dtype=torch.int32, device=DEVICE),
        usage=torch.zeros(2, dtype=torch.int64, device=DEVICE),
        **defaults | {"scale": 1.0, "turn": 0, "turns": 1} | routing,
    )
    shapes = ((2 * width, hidden), (hidden, width))
    return Experts(router, *(random_matrix(len(held), *shape, dtype=dtype, block=block) for shape in shapes))


def new_row(row, tokens, **options):
    defaults = {
        "prompt_length": len(tokens),
        "max_length": 2**20,
        "temperature": 1,
        "top_p": 1,
        "repetition_penalty": 1,
    }
    return NewRow(row=row, tokens=np.array(tokens, np.int32).tobytes(), **defaults | options)


def make_state(new_rows, counts, vocab=1000, block_size=16, padding=0, rows=None):
    """A row table with scattered blocks, about to run `counts` tokens of each row.

    Returns (table, entries, blocks used).
    """
    lengths = [len(new.tokens) // 4 for new in new_rows]
    slots = [(new.row, i) for new, n in zip(new_rows, lengths, strict=True) for i in range(-(-n // block_size))]
    blocks = np.column_stack([slots, torch.randperm(len(slots)).numpy()]).astype(np.int32)
    listed, counts = np.array([new.row for new in new_rows], np.int32), np.array(counts, np.int32)
    state = RowState(rows or int(listed.max()) + 1 + padding, max(lengths) + 8, block_size, vocab, DEVICE)
    step = Step(new_rows=new_rows, new_blocks=blocks.tobytes(), rows=listed.tobytes(), token_counts=counts.tobytes())
    state.apply(step, listed, counts)
    entries: Entries = state.entries(len(listed) + padding)
    return state.table, entries, len(slots)


def make_batch(sizes, block_size=16, frozen=(), padding=0, rows=None):
    """`sizes` holds (tokens in this step, context) for each entry. Returns (batch, blocks used)."""
    new_rows = [
        new_row(len(sizes) - 1 - i, np.arange(context) % 1000, computed=context - count)
        for i, (count, context) in enumerate(sizes)
    ]
    counts = [count for count, _ in sizes]
    table, entries, blocks = make_state(new_rows, counts, block_size=block_size, padding=padding, rows=rows)
    for entry in frozen:
        table.frozen[entries.rows[entry]] = 1
    chunks = sum(count > 1 for count in counts)
    return REFERENCE.prepare_batch(table, entries, sum(counts) + padding, block_size, chunks), blocks


def random_cache(blocks, kv_heads, block_size, key_width, value_width, dtype):
    return KVCache(*(randn(blocks, kv_heads, block_size, width, dtype=dtype) for width in (key_width, value_width)))


def spread_blocks(cache):
    """A copy whose blocks lie apart, as in a pool that several layers share."""
    blocks, kv_heads, *page = cache.keys.shape
    pool = cache.keys.new_full((blocks, 2 * kv_heads + 3, *page), float("nan"))
    keys, values = pool[:, 1 : 1 + kv_heads], pool[:, -kv_heads:]
    return cache._replace(keys=keys.copy_(cache.keys), values=values.copy_(cache.values))


def with_prompts(batch):
    """As the runner does in an eager step."""
    first = int((batch.entries.starts.diff() > 1).nonzero()[0])
    return batch._replace(
        prompts=Prompts(first, int(batch.entries.starts[first]), int(batch.context_lens[first:].sum()))
    )


def random_rope(positions, width, interleaved=True):
    angles = randn(positions, width // 2, scale=3)
    return Rope(torch.stack([angles.cos(), angles.sin()], 1), interleaved)


def random_mla(heads, rank, nope_dim, rope, value, dtype):
    up = randn(heads, nope_dim + value, rank, dtype=dtype, scale=rank**-0.5)
    return MlaWeights(random_norm(rank, dtype), up, nope_dim, (nope_dim + rope) ** -0.5)
