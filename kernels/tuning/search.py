"""Timing a matmul's implementations and candidate tiles, on random operands of its shape."""

import itertools
import math
import statistics
from collections.abc import Callable, Iterator

import torch
from torch import Tensor
from triton.runtime.errors import OutOfResources

from shardline.kernels.dispatch import Dispatcher, KernelChoice, Tuned
from shardline.kernels.elementwise.rms_norm import add_rms_norm
from shardline.kernels.formats import DenseMatrix, Fp8Matrix, Matrix, W4Matrix
from shardline.kernels.layouts import Norm, Router
from shardline.kernels.matmul import MATMUL
from shardline.kernels.matmul.gemm import Assignment
from shardline.kernels.matmul.linear import gemv, multiply
from shardline.kernels.matmul.shapes import Matmul, MatmulTiles, default_tiles
from shardline.kernels.moe.fused_moe import route
from shardline.kernels.platform import Platform
from shardline.kernels.quant.fp8 import Activations
from shardline.kernels.runtime.launcher import Launcher, ceil_div

_COLD_BYTES = 150e6  # Runs rotate through this much of weights, so that none is still in L2.
_MOST_COPIES = 24
_WORTH_LEAVING_DEFAULT = 0.98  # Below noise, the default wins: it is usually compiled already.


def candidates(matmul: Matmul, dispatcher: Dispatcher) -> list[KernelChoice]:
    """Every implementation that can run the matmul, Triton's with several tiles. The dispatcher's own comes first."""
    platform, default = dispatcher.platform, default_tiles(matmul, dispatcher.platform)
    others = _gemv_candidates(matmul) if matmul.is_gemv else _gemm_candidates(matmul, platform)
    tiles = list(filter(None, [default, *others]))
    choices = [
        KernelChoice(implementation, each)
        for implementation in dispatcher.usable(MATMUL, matmul)
        for each in (tiles if implementation.needs_tiles else [default])
    ]
    return list(dict.fromkeys([dispatcher.resolve(MATMUL, matmul), *choices]))


def compile_candidates(gpu: Launcher, matmul: Matmul, choices: list[KernelChoice]) -> None:
    """Fill the kernel cache on disk."""
    run = _workload(gpu, matmul, real_size=False)
    with gpu.compiling(1):
        for choice in choices:
            gpu.dispatcher.choices[MATMUL, matmul] = choice
            run()


def fastest(gpu: Launcher, matmul: Matmul) -> tuple[Tuned, float, float]:
    """The best entry, its seconds, and the default's seconds. The current stream must not be the default."""
    run, seconds = _workload(gpu, matmul, real_size=True), {}
    for choice in candidates(matmul, gpu.dispatcher):
        gpu.dispatcher.choices[MATMUL, matmul] = choice
        try:
            seconds[choice] = _seconds(run)
        except OutOfResources:
            continue
    gpu.expert_counts.zero_()
    default, best = next(iter(seconds)), min(seconds, key=seconds.__getitem__)
    if seconds[best] > seconds[default] * _WORTH_LEAVING_DEFAULT:
        best = default
    return Tuned(best.implementation.name, best.tiles), seconds[best], seconds[default]


def _gemv_candidates(matmul: Matmul) -> Iterator[MatmulTiles]:
    if matmul.role == "experts_down":
        shapes = [(1, 256, 1), (1, 256, 2), (1, 256, 4), (2, 256, 8), (4, 256, 8), (1, 512, 2), (2, 512, 2)]
        shapes += [(1, 1024, 4), (1, 1024, 8), (2, 1024, 8), (1, 2048, 8)]
        yield from (MatmulTiles(1, *shape) for shape in shapes)
        return
    heights: tuple[int, ...] = (2, 4, 8) if matmul.tokens == 1 or matmul.experts > 1 else (4, 8, 16)
    spans = [(512, 2), (1024, 2), (2048, 4), (2048, 8), (4096, 8)]
    if matmul.fp8_group and matmul.tokens == matmul.experts == 1:  # Its inputs outweigh a few rows of weights.
        heights = (2, 4, 8, 16)
    if matmul.is_w4:
        heights, spans = (2, 4, 8), [(1024, 1), (2048, 2), (4096, 4)]
    for rows, (inputs, warps) in itertools.product(heights, spans):
        if inputs <= matmul.inputs and (matmul.is_w4 or matmul.inputs < inputs * 8):
            yield MatmulTiles(1, rows // (1 + matmul.gated), inputs, warps)


def _gemm_candidates(matmul: Matmul, platform: Platform) -> Iterator[MatmulTiles]:
    """(tokens, outputs, warps) by how many tokens an expert gets; depth and splits follow from the GPU's size."""
    expected = matmul.tokens * matmul.top_k // matmul.experts
    if expected <= 32:
        tokens = 16 if expected <= 8 or matmul.tokens == 16 else 32
        shapes = [(tokens, 64, 4), (tokens, 128, 8), (tokens, 32, 4)]
    elif expected <= 256:
        shapes = [(64, 32, 4), (64, 64, 4), (64, 128, 4), (128, 64, 8), (128, 128, 8), (32, 64, 4), (32, 128, 8)]
    else:
        shapes = [(64, 64, 4), (64, 128, 4), (128, 64, 8), (128, 128, 8), (128, 256, 8), (256, 128, 16)]
    if matmul.suits_blas and expected > 256:
        return
    weight_bytes = matmul.weight_itemsize
    for tokens, outputs, warps in shapes:
        columns = outputs * (1 + matmul.gated)
        # A scaled matmul holds each step's result beside the totals.
        registers = tokens * (columns + outputs * bool(matmul.fp8_group)) // (32 * warps)
        if matmul.output_group not in (0, outputs) or registers > 192 or (matmul.fp8_group and outputs < 64):
            continue
        inputs = matmul.fp8_group or (128 if expected <= 256 and columns <= 128 else 64) * 2 // max(2, weight_bytes)
        stage_bytes = inputs * (
            columns * weight_bytes + tokens * max(weight_bytes, 2 * matmul.arithmetic.startswith("w"))
        )
        programs = ceil_div(matmul.tokens, tokens) * ceil_div(matmul.outputs, outputs)
        splits = {1}
        if matmul.experts == 1 and not matmul.gated:
            fill = max(1, platform.sms // programs)
            fill = fill if matmul.partials else 2 ** int(math.log2(fill))
            splits = {min(each, 8, max(1, matmul.inputs // inputs // 2)) for each in (fill // 2 or 1, fill, 2 * fill)}
        for resident, split in itertools.product((1, 2), sorted(splits)):
            fit = (platform.shared_memory_bytes // resident - 4096) // stage_bytes
            if fit >= 2 and (split == 1 or programs <= platform.sms):
                stages = min(fit, platform.max_stages, 8 // resident)
                yield MatmulTiles(tokens, outputs, inputs, warps, stages, split)


def _seconds(run: Callable[[], int]) -> float:
    launches = run()
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin()
    for _ in range(2):
        run()
    graph.capture_end()
    marks = [torch.Event(enable_timing=True) for _ in range(7)]
    for mark in marks:
        graph.replay()
        mark.record()
    marks[-1].synchronize()
    return statistics.median(a.elapsed_time(b) for a, b in itertools.pairwise(marks)) / 2000 / launches


def _workload(gpu: Launcher, matmul: Matmul, real_size: bool) -> Callable[[], int]:
    """A function that runs the matmul on several copies of its weights, and says how many."""
    device, role = gpu.counters.device, matmul.role
    dtype = getattr(torch, matmul.dtype)
    fp8 = getattr(torch, gpu.platform.fp8_dtype)

    def random(*shape: int, dtype: torch.dtype = dtype) -> Tensor:
        # Not zeros, on which a GPU draws less power and so runs faster.
        return torch.randn(shape, device=device, dtype=torch.bfloat16).to(dtype)

    def matrix(rows: int, inputs: int, group: int, stack: int) -> Matrix:
        if not group:
            return DenseMatrix(random(stack, rows, inputs).squeeze(0))
        if matmul.is_w4:
            words = torch.randint(-(2**31), 2**31, (stack, rows, inputs // 8), device=device, dtype=torch.int32)
            scales = torch.ones(stack, ceil_div(inputs, group), rows, device=device).squeeze(0)
            row_scales = torch.ones(stack, rows, device=device).squeeze(0) if matmul.scale_dtype == "uint8" else None
            scales = (scales / 256 if row_scales is None else scales * 128).to(getattr(torch, matmul.scale_dtype))
            zeros = torch.full_like(scales, 8, dtype=torch.uint8) if matmul.zero_points else None
            return W4Matrix(words.squeeze(0), scales, group, zeros, row_scales)
        block_rows = 1 if matmul.row_scales else math.gcd(128, matmul.outputs)
        scales = torch.ones(stack, ceil_div(rows, block_rows), ceil_div(inputs, group), device=device)
        return Fp8Matrix(random(stack, rows, inputs, dtype=fp8).squeeze(0), scales.squeeze(0), block_rows, group)

    shape = (matmul.rows, matmul.inputs, matmul.group, matmul.experts if real_size else 1)
    matrices = [matrix(*shape)]
    routed = matmul.grouped
    if real_size and not routed:
        copies = min(_MOST_COPIES, math.ceil(_COLD_BYTES / matrices[0].values.nbytes))
        matrices += [matrix(*shape) for _ in range(copies - 1)]
    if matmul.bias:  # Some kernels are compiled to read one.
        matrices = [each._replace(bias=random(*each.values.shape[:-1])) for each in matrices]
    then = matrix(1, matmul.outputs, matmul.output_group, 1) if matmul.output_group else None
    if then:
        then = then._replace(values=then.values.view(1, -1))
    x = Activations(random(matmul.tokens * (matmul.top_k if role == "experts_down" else 1), matmul.inputs))
    if matmul.is_gemv:
        norm_weight = random(matmul.inputs, dtype=torch.float32 if matmul.norm_bytes == 4 else dtype)
        norm = Norm(norm_weight, 1e-6) if matmul.norm_bytes and role != "linear" else None
        residual = x.values if norm and not routed and matmul.adds_residual else None
        router = _plain_router(matmul, device)
        routes = [_random_route(gpu, matmul)[:2] for _ in range(8)] if routed else [(None, None)] * len(matrices)

        def run_gemv() -> int:
            for weights, (places, splits) in zip(itertools.cycle(matrices), routes):
                if role == "experts_down" and places is not None:
                    gemv(gpu, matmul, x.values, weights, places, splits, router)
                else:
                    gemv(gpu, matmul, x.values, residual, norm, weights, places, splits)
            return len(routes)

        return run_gemv

    if matmul.arithmetic == "fp8":
        x = Activations(x.values.to(fp8), torch.ones(ceil_div(matmul.inputs, matmul.group), len(x.values)).to(device))
    assignment = _random_route(gpu, matmul)[2] if routed else None
    next_norm = Norm(random(matmul.outputs), 1e-6)

    def run_gemm() -> int:
        for weights in matrices:
            if assignment:
                multiply(gpu, matmul, x, weights, then, assignment)
                continue
            out = multiply(gpu, matmul, x, weights, then).values
            if matmul.partials:  # More splits cost the next op more.
                add_rms_norm(gpu, out, None, next_norm)
        return len(matrices)

    return run_gemm


def _plain_router(matmul: Matmul, device: torch.device) -> Router:
    held = torch.arange(matmul.experts, dtype=torch.int32, device=device)
    usage = torch.zeros(2, dtype=torch.int64, device=device)
    return Router(held[:, None], None, False, matmul.top_k, 1, 1, True, 1.0, held, 0, 1, usage)


def _random_route(gpu: Launcher, matmul: Matmul) -> tuple[Tensor, Tensor, Assignment | None]:
    router = _plain_router(matmul, gpu.counters.device)
    logits = torch.randn(matmul.tokens, matmul.experts, device=router.held.device)
    gpu.expert_counts.zero_()
    return route(gpu, logits, router, router.held.new_zeros(matmul.tokens), listed=not matmul.is_gemv)
