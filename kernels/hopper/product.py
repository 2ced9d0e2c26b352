"""The host's side of product.cu."""

import torch

from shardline.kernels.fused.fp8 import Activations, empty_inputs
from shardline.kernels.fused.launcher import Launcher, ceil_div
from shardline.kernels.fused.tiled import COUNT_STRIDE, Assignment
from shardline.kernels.hopper.nvrtc import Boxes, Program
from shardline.kernels.layouts import Matrix
from shardline.kernels.reference.fp8 import LEAST_PEAK
from shardline.kernels.tiles import Product

_BLOCK = 128
_MOST_EXPERTS = 1024  # Their counts are held in shared memory.


def hopper_takes(gpu: Launcher, product: Product, matrix: Matrix, dtype: torch.dtype) -> bool:
    return gpu.runs_hopper_programs and _is_faster(product) and _fits(product, matrix, dtype)


def _is_faster(product: Product) -> bool:
    """As measured on an H100. With fewer tokens the tiled kernel is as fast; with no gate to fuse, cuBLAS is faster."""
    if product.role.startswith("experts"):
        return product.tokens >= (256 if product.group else 1024)
    return product.gated and product.tokens >= (256 if product.group and product.outputs >= 8192 else 1024)


def _fits(product: Product, matrix: Matrix, dtype: torch.dtype) -> bool:
    if product.arithmetic == "fp8":
        assert matrix.scales is not None
        blocks = (matrix.block_rows, matrix.block_columns, product.output_group if product.gated else _BLOCK)
        if blocks != (_BLOCK,) * 3 or not matrix.scales.is_contiguous():
            return False
    elif product.arithmetic != "16-bit":
        return False
    return (
        dtype.itemsize == 2
        and matrix.bias is None
        and product.experts <= _MOST_EXPERTS
        and matrix.values.shape[-2] % (2 * _BLOCK) == 0
        and product.inputs * matrix.values.itemsize % _BLOCK == 0
        and matrix.values.data_ptr() % 16 == 0
    )


def _relayed_tiles(tokens: int, matrix: Matrix, processors: int) -> int:
    """See Tile in product.cu. After many rounds, half of one is not worth saving."""
    rounds, rest = divmod(ceil_div(tokens, _BLOCK) * len(matrix.values) // (2 * _BLOCK), processors)
    has_halves = matrix.values[0].nbytes > _BLOCK
    return rest if has_halves and 0 < rounds < 4 and 2 * rest <= processors else 0


def hopper_product(
    gpu: Launcher, product: Product, x: Activations, matrix: Matrix, dtype: torch.dtype, then: Matrix | None = None,
    assignment: Assignment | None = None, choices: int = 1,
) -> Activations:  # fmt: skip
    """As tiled_product."""
    assert x.values.is_contiguous() and matrix.values.is_contiguous()
    tokens = len(x.values) if assignment is None else assignment.pairs.shape[1]
    relayed = 0 if assignment else _relayed_tiles(tokens, matrix, gpu.platform.processors)
    batons = x.values.new_empty((relayed, _BLOCK, 2 * _BLOCK), dtype=dtype) if relayed else None
    if product.output_group:
        assert then is not None
        out, fixed_scale = empty_inputs(then, tokens * choices), then.input_scale
    else:
        out, fixed_scale = Activations(x.values.new_empty((tokens * choices, product.outputs), dtype=dtype)), None
    constants = {
        "INPUTS": product.inputs, "OUTPUTS": product.outputs, "GATED": int(product.gated), "CHOICES": choices,
        "FP8": int(matrix.scales is not None), "EXPERTS": len(assignment.held) if assignment else 0,
        "COUNT_STRIDE": COUNT_STRIDE.value, "LEAST_PEAK": LEAST_PEAK,
        "ROUND_UP": int(then is not None and then.power_of_two_scales),
    }  # fmt: skip
    weights = Boxes(matrix.values.view(-1, *matrix.values.shape[-2:]), _BLOCK)
    gpu.launch_program(
        Program("product", dtype, tuple(constants.items())), weights, matrix.scales, *x, *out, fixed_scale,
        *(assignment or (None,) * 3), tokens, relayed, batons, gpu.counters,
    )  # fmt: skip
    return out
