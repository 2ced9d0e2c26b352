"""Timing candidate tiles for a product, on random operands of its shape."""

import itertools
import math
import statistics
from collections.abc import Callable, Iterator

import torch
from torch import Tensor
from triton.runtime.errors import OutOfResources

from shardline.kernels.fused.elementwise import add_rms_norm
from shardline.kernels.fused.experts import route
from shardline.kernels.fused.fp8 import Activations
from shardline.kernels.fused.launcher import Launcher, ceil_div
from shardline.kernels.fused.one_row import one_row_experts_down, one_row_product
from shardline.kernels.fused.products import multiply
from shardline.kernels.fused.tiled import Assignment, tiled_product
from shardline.kernels.layouts import Matrix, Norm, Router
from shardline.kernels.selection import Platform
from shardline.kernels.tiles import LIBRARY, Product, ProductTiles, default_tiles

_COLD_BYTES = 150e6  # Runs rotate through this much of weights, so that none is still in L2.
_MOST_COPIES = 24
_WORTH_LEAVING_DEFAULT = 0.98  # Below noise, the default wins: it is usually compiled already.


def candidates(product: Product, platform: Platform) -> list[ProductTiles]:
    """The default comes first."""
    others = _one_row_candidates(product) if product.has_few_tokens else _tiled_candidates(product, platform)
    return list(dict.fromkeys([default_tiles(product, platform), *others]))


def _one_row_candidates(product: Product) -> Iterator[ProductTiles]:
    if product.role == "experts_down":
        shapes = [(1, 256, 1), (1, 256, 2), (1, 256, 4), (2, 256, 8), (4, 256, 8), (1, 512, 2), (2, 512, 2)]
        shapes += [(1, 1024, 4), (1, 1024, 8), (2, 1024, 8), (1, 2048, 8)]
        yield from (ProductTiles(1, *shape) for shape in shapes)
        return
    heights = (2, 4, 8) if product.tokens == 1 or product.experts > 1 else (4, 8, 16)
    for rows, (inputs, warps) in itertools.product(heights, ((512, 2), (1024, 2), (2048, 4), (2048, 8), (4096, 8))):
        if inputs <= product.inputs < inputs * 8:
            yield ProductTiles(1, rows // (1 + product.gated), inputs, warps)


def _tiled_candidates(product: Product, platform: Platform) -> Iterator[ProductTiles]:
    """(tokens, outputs, warps) by how many tokens an expert gets; depth and splits follow from the GPU's size."""
    expected = product.tokens * product.top_k // product.experts
    if expected <= 32:
        tokens = 16 if expected <= 8 or product.tokens == 16 else 32
        shapes = [(tokens, 64, 4), (tokens, 128, 8), (tokens, 32, 4)]
    elif expected <= 256:
        shapes = [(64, 32, 4), (64, 64, 4), (64, 128, 4), (128, 64, 8), (128, 128, 8), (32, 64, 4), (32, 128, 8)]
    else:
        shapes = [(64, 64, 4), (64, 128, 4), (128, 64, 8), (128, 128, 8), (128, 256, 8), (256, 128, 16)]
    if default_tiles(product, platform) == LIBRARY and expected > 256:
        return
    weight_bytes = {"16-bit": 2, "32-bit": 4}.get(product.arithmetic, 1)
    for tokens, outputs, warps in shapes:
        columns = outputs * (1 + product.gated)
        # A scaled product holds each step's result beside the totals.
        registers = tokens * (columns + outputs * bool(product.group)) // (32 * warps)
        if product.output_group not in (0, outputs) or registers > 192 or (product.group and outputs < 64):
            continue
        inputs = product.group or (128 if expected <= 256 and columns <= 128 else 64) * 2 // weight_bytes
        stage_bytes = inputs * (columns * weight_bytes + tokens * max(weight_bytes, 2 * ("wide" in product.arithmetic)))
        programs = ceil_div(product.tokens, tokens) * ceil_div(product.outputs, outputs)
        splits = {1}
        if product.experts == 1 and not product.gated:
            fill = max(1, platform.processors // programs)
            fill = fill if product.in_parts else 2 ** int(math.log2(fill))
            splits = {min(each, 8, max(1, product.inputs // inputs // 2)) for each in (fill // 2 or 1, fill, 2 * fill)}
        for resident, split in itertools.product((1, 2), sorted(splits)):
            fit = (platform.shared_memory_bytes // resident - 4096) // stage_bytes
            if fit >= 2 and (split == 1 or programs <= platform.processors):
                stages = min(fit, platform.max_stages, 8 // resident)
                yield ProductTiles(tokens, outputs, inputs, warps, stages, split)


def compile_candidates(gpu: Launcher, product: Product, tiles: list[ProductTiles]) -> None:
    """Fill Triton's cache on disk."""
    run = _rehearsal(gpu, product, real_size=False)
    with gpu.compiling(1):
        for candidate in tiles:
            gpu.table[product] = candidate
            run()


def fastest(gpu: Launcher, product: Product) -> tuple[ProductTiles, float, float]:
    """The best tiles, their seconds, and the default's seconds. The current stream must not be the default."""
    run, seconds = _rehearsal(gpu, product, real_size=True), {}
    for candidate in candidates(product, gpu.platform):
        gpu.table[product] = candidate
        try:
            seconds[candidate] = _seconds(run)
        except OutOfResources:
            continue
    gpu.expert_counts.zero_()
    default, best = next(iter(seconds)), min(seconds, key=seconds.__getitem__)
    if seconds[best] > seconds[default] * _WORTH_LEAVING_DEFAULT:
        best = default
    return best, seconds[best], seconds[default]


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


def _rehearsal(gpu: Launcher, product: Product, real_size: bool) -> Callable[[], int]:
    """A function that runs the product on several copies of its weights, and says how many."""
    device, role = gpu.counters.device, product.role
    dtype = torch.float32 if "32" in product.arithmetic else torch.bfloat16
    fp8 = getattr(torch, gpu.platform.fp8_dtype)

    def random(*shape: int, dtype: torch.dtype = dtype) -> Tensor:
        # Not zeros, on which a GPU draws less power and so runs faster.
        return torch.randn(shape, device=device, dtype=torch.bfloat16).to(dtype)

    def matrix(rows: int, inputs: int, group: int, stack: int) -> Matrix:
        if not group:
            return Matrix(random(stack, rows, inputs).squeeze(0))
        block_rows = 1 if product.row_scales else math.gcd(128, product.outputs)
        scales = torch.ones(stack, ceil_div(rows, block_rows), ceil_div(inputs, group), device=device)
        return Matrix(random(stack, rows, inputs, dtype=fp8).squeeze(0), None, scales.squeeze(0), block_rows, group)

    shape = (product.outputs * (1 + product.gated), product.inputs, product.group, product.experts if real_size else 1)
    matrices = [matrix(*shape)]
    routed = role.startswith("experts")
    if real_size and not routed:
        copies = min(_MOST_COPIES, math.ceil(_COLD_BYTES / matrices[0].values.nbytes))
        matrices += [matrix(*shape) for _ in range(copies - 1)]
    then = matrix(1, product.outputs, product.output_group, 1) if product.output_group else None
    if then:
        then = then._replace(values=then.values.view(1, -1))
    x = Activations(random(product.tokens * (product.top_k if role == "experts_down" else 1), product.inputs))
    if product.has_few_tokens:
        norm = Norm(random(product.inputs), 1e-6) if role != "linear" else None
        residual = x.values if norm and not routed else None
        router = _plain_router(product, device)
        routes = [_random_route(gpu, product)[:2] for _ in range(8)] if routed else [(None, None)] * len(matrices)

        def run_one_row() -> int:
            for weights, (places, shares) in zip(itertools.cycle(matrices), routes):
                if role == "experts_down" and places is not None:
                    one_row_experts_down(gpu, product, x.values, weights, places, router)
                else:
                    one_row_product(gpu, product, x.values, residual, norm, weights, places, shares)
            return len(routes)

        return run_one_row

    if product.arithmetic == "fp8":
        x = Activations(x.values.to(fp8), torch.ones(ceil_div(product.inputs, product.group), len(x.values)).to(device))
    assignment = _random_route(gpu, product)[2] if routed else None
    closing = Norm(random(product.outputs), 1e-6)

    def run_tiled() -> int:
        for weights in matrices:
            if assignment:
                tiled_product(gpu, product, x, weights, dtype, then, assignment, product.top_k)
                continue
            out = multiply(gpu, product, x, weights, torch.float32 if role == "router" else dtype, then).values
            if product.in_parts:  # More parts cost the next op more.
                add_rms_norm(gpu, out, None, closing)
        return len(matrices)

    return run_tiled


def _plain_router(product: Product, device: torch.device) -> Router:
    held = torch.arange(product.experts, dtype=torch.int32, device=device)
    usage = torch.zeros(2, dtype=torch.int64, device=device)
    return Router(held[:, None], None, False, product.top_k, 1, 1, True, 1.0, held, 0, 1, usage)


def _random_route(gpu: Launcher, product: Product) -> tuple[Tensor, Tensor, Assignment | None]:
    router = _plain_router(product, gpu.counters.device)
    logits = torch.randn(product.tokens, product.experts, device=router.held.device)
    gpu.expert_counts.zero_()
    return route(gpu, logits, router, router.held.new_zeros(product.tokens), listed=not product.has_few_tokens)
