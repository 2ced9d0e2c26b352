"""Compile every kernel for a GPU that is not here: `python -m tests.kernels.compile_for TARGET [--wide | --tuned]`.

A process of its own, since Triton cannot both interpret and compile. Prints each kernel's shared memory as JSON.
"""

import json
import sys
from dataclasses import replace

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import create_function_from_signature

from shardline.kernels.dispatch import Dispatcher, KernelChoice
from shardline.kernels.drafts.reference import Replies
from shardline.kernels.layouts import Experts, Indexer, MlaCache, Output, PostNorm, QkvLayout, Rope
from shardline.kernels.matmul import MATMUL
from shardline.kernels.matmul.gemm import Assignment
from shardline.kernels.matmul.shapes import Matmul
from shardline.kernels.matmul.sorting import sort_by_expert
from shardline.kernels.mla import IndexerShape, MlaShape
from shardline.kernels.platform import Platform
from shardline.kernels.runtime.launcher import Launcher
from shardline.kernels.tuning.search import compile_candidates
from shardline.kernels.tuning.tables import SHIPPED, read_table
from tests.kernels.cases import (
    DEVICE,
    FP8,
    block_inputs,
    fused_ops,
    make_batch,
    make_state,
    new_row,
    randn,
    random_cache,
    random_experts,
    random_matrix,
    random_mla,
    random_norm,
    random_rope,
    with_prompts,
)
from tests.kernels.gdn_cases import QWEN_35B, gdn_step
from tests.kernels.lora_cases import launch_lora
from tests.kernels.offload_cases import random_expert_cache
from tests.worker.all_reduce_ranks import launch_all_reduce

TARGETS = {
    "sm_80": Platform("nvidia", "A100", 80, 163 * 1024, 108),
    "sm_89": Platform("nvidia", "L40S", 89, 99 * 1024, 142),
    "sm_90": Platform("nvidia", "H100", 90, 227 * 1024, 132),
    "sm_100": Platform("nvidia", "B200", 100, 227 * 1024, 148),
    "sm_120": Platform("nvidia", "RTX 5090", 120, 99 * 1024, 170),
    "gfx942": Platform("amd", "MI300X", 94, 64 * 1024, 304),
    "gfx950": Platform("amd", "MI355X", 95, 160 * 1024, 256),
}


class CompilingLauncher(Launcher):
    def __init__(self, target, device=DEVICE):
        platform = TARGETS[target]
        super().__init__(Dispatcher(replace(platform, has_nvrtc=False), device=torch.device("meta")), device)
        amd = platform.vendor == "amd"
        self.target = GPUTarget("hip", target, 64) if amd else GPUTarget("cuda", platform.capability, 32)
        self.compiled = []

    def _run(self, kernel, grid, args, options):
        # As a launch would specialise it, with the target given and not asked of the driver.
        backend = make_backend(self.target)
        bound, specialisation, rest = create_function_from_signature(kernel.signature, kernel.params, backend)(
            *args, **options
        )
        parsed, *source = kernel._pack_args(backend, options, bound, specialisation, rest)
        self.compiled.append(triton.compile(ASTSource(kernel, *source), self.target, parsed.__dict__))


def launch_attention(ops, dtype, width, block_size, pages=None):
    batch, blocks = make_batch([(1, 9), (5, 9)], block_size, rows=256)
    cache = random_cache(blocks, 8, block_size, width, width, pages or dtype)
    norm, rope = random_norm(width, dtype), Rope(randn(9, 2, width // 2), False)
    q = ops.rope_and_cache(randn(6, 48 * width, dtype=dtype), batch, cache, rope, norm, norm)
    ops.paged_attention(q, batch, cache, 1.0)
    ops.group_by_prefix(batch, block_size)
    launch_verification(ops, q, batch, cache)


def launch_verification(ops, q, batch, cache):
    ops.paged_attention(q.new_zeros(16, *q.shape[1:]), batch._replace(width=16, max_chunks=0), cache, 1.0)


def launch_other_attention(ops, dtype, pages=None):
    """gpt-oss's, Qwen3.5's and Gemma 4's."""
    batch, blocks = make_batch([(1, 9), (5, 9)], 64, rows=256)
    for width, layout, options in [
        (64, QkvLayout(), {"window": 128, "sink_logits": randn(16)}),
        (256, QkvLayout(gated=True), {}),
        (512, QkvLayout(k_eq_v=True, v_norm_eps=1e-6), {}),
    ]:
        cache = random_cache(blocks, 2, 64, width, width, pages or dtype)._replace(**options)
        qkv = randn(6, (16 * (1 + layout.gated) + 2 * (2 - layout.k_eq_v)) * width, dtype=dtype)
        rope = Rope(randn(9, 2, 32), False, unrotated_pairs=224 * layout.k_eq_v)
        q = ops.rope_and_cache(qkv, batch, cache, rope, None, None, layout)
        ops.paged_attention(q, batch, cache, 1.0)
        launch_verification(ops, q, batch, cache._replace(window=None))


def launch_qk_norm(ops, dtype):
    qkv, norms = randn(6, 2, 2048, dtype=dtype), [random_norm(width, dtype) for width in (1536, 256)]
    ops.qk_norm(qkv, ops.qk_squares(qkv, 1536, 256), *norms, (6144, 1024))


def launch_sinks(ops, dtype, pages=None):
    batch, blocks = make_batch([(1, 9), (5, 9)], 64, rows=256)
    keys, values = (randn(128, 4, width, dtype=dtype) for width in (192, 128))
    cache = random_cache(blocks, 4, 64, 192, 128, pages or dtype)._replace(sink_keys=keys, sink_values=values)
    ops.paged_attention(randn(6, 64, 192, dtype=dtype), batch, cache, 1.0)


def launch_mla(ops, dtype, shape=(20, 512, 192, 64, 256), pages=None, tokens=5, context=202752):
    heads, rank, nope_dim, _, _ = shape
    batch, blocks = make_batch([(1, 9), (tokens - 1, tokens)], 64, rows=256)
    batch = batch._replace(blocks=batch.blocks.new_zeros(256, context // 64))
    cache = MlaCache(randn(blocks, 64, rank + 64, dtype=pages or dtype), randn(blocks, 64, 128, dtype=dtype))
    q, kv, key, weights = (randn(tokens, width, dtype=dtype) for width in (heads * (nope_dim + 64), rank + 64, 128, 32))
    indexer, rope = Indexer(random_norm(128, dtype), key[0], 2048), random_rope(9, 64)
    chosen = ops.dsa_topk(key.repeat(1, 32), key, weights, batch, cache, indexer, rope)
    for step, keys in ((with_prompts(batch), None), (batch, chosen)):
        ops.mla_attention(q, kv, step, cache, random_mla(*shape, dtype), rope, keys)


def launch_split_mla(ops, dtype):
    """One of GLM-5's eight ranks."""
    batch, blocks = make_batch([(1, 9)], 8, rows=256)
    cache = MlaCache(randn(blocks, 8, 576, dtype=dtype), randn(blocks, 8, 128, dtype=dtype))
    shape, indexer = MlaShape(2, 512, 64, 192, 256), IndexerShape(2, 32, 128, 2048, 25344)
    queries, weights = randn(1, 32, 128, dtype=dtype), randn(1, 32, dtype=dtype)
    slots, scores = ops.dsa_candidates(indexer, queries, weights, batch, cache)
    slots, _ = ops.dsa_keep(indexer, scores.repeat(8, 1, 1), 0, slots)
    queries = (randn(1, 64, width, dtype=dtype) for width in (512, 64))
    mixed, lse = ops.mla_attend_part(shape, *queries, batch, cache, 1.0, slots)
    ops.mla_join_parts(shape, mixed.view(8, 1, 8, 512), lse.view(8, 1, 8), random_mla(8, 512, 192, 64, 256, dtype))


def launch_gdn(ops, dtype, block_rows):
    ops.gated_delta_net(*gdn_step(QWEN_35B, [(0, 2)], dtype, rows=256, block_rows=block_rows)[0])
    call, table, entries = gdn_step(QWEN_35B, [(1, 2)], dtype, width=4, block_rows=block_rows)
    ops.gated_delta_net(*call)
    every_layer = call.cache._replace(records=call.cache.records[None])
    ops.replay_gdn(call.shape, every_layer, 0, table, entries, entries.rows.new_zeros(1, 4))


def launch_encoder(ops, dtype, dim):
    x, starts = randn(9, 12 * dim, dtype=dtype), torch.zeros(3, dtype=torch.int32, device=DEVICE)
    ops.packed_attention(randn(9, 3, 12, dim, dtype=dtype), starts, 1.0)
    ops.pool_tokens(ops.add_layer_norm(x, x, random_norm(12 * dim, dtype), x[0]), starts, "mean")


def launch_images(ops, dtype, width):
    """A tower's, and the text model's with heads of `width`."""
    qkv, (batch, blocks) = randn(9, 3, 16, 72, dtype=dtype), make_batch([(5, 9)], 64)
    ops.rotate_patches(qkv, randn(9, 1, 2, 36))
    ops.packed_attention(qkv, batch.entries.starts, 1.0)
    q, cache = randn(5, 4, width, dtype=dtype), random_cache(blocks, 2, 64, width, width, dtype)
    ops.attend_within_images(q, q, batch, cache._replace(window=1024), 1.0, batch.blocks.new_zeros(1, 4), 5)


def launch_the_rest(launcher, dtype, fp8, token_counts, w4=()):
    ops = fused_ops(launcher)
    table, entries, _ = make_state([new_row(0, [1])], [1], vocab=151936)
    ops.embed(ops.prepare_batch(table, entries, 1, 16, 0).token_ids, randn(16, 4096, dtype=dtype), 0)
    for block in (None, (128, 128), *w4):
        matrices = [random_matrix(*shape, dtype=dtype, block=block) for shape in ((256, 1024), (1024, 128))]
        experts = random_experts(1024, 128, 8, dtype, block, sigmoid=True, groups=2)
        if isinstance(block, tuple):
            matrices = [matrix._replace(values=matrix.values.view(fp8)) for matrix in matrices]
            stacks = (stack._replace(values=stack.values.view(fp8)) for stack in experts[1:3])
            experts = Experts(experts.router, *stacks)
        for tokens in token_counts:
            inputs = block_inputs(tokens, 1024, dtype)
            ops.gated_mlp(*inputs, *matrices)
            if 4 < tokens <= 256:
                parts = ops.linear(inputs[0], matrices[0], Output.PARTIALS)
                ops.norm_linear(randn(tokens, 2, 1024, dtype=parts.dtype), *inputs[1:], matrices[0])
            ops.fused_moe(*inputs, experts, entries.rows.new_zeros(tokens))
    assignment = Assignment(*(entries.rows.new_zeros(8, 16) for _ in range(3)))
    sort_by_expert(launcher, Matmul("experts_down", "w4a16", 64, 2880, 16, experts=8), inputs[0], assignment, 192)
    x, residual, norm = block_inputs(1, 2816, dtype)
    ops.sandwich_norm(x, x, residual, PostNorm(norm, x[0, :1], (norm, norm)), norm)
    logits = ops.soft_cap(randn(1, 151936, dtype=dtype), 30.0)
    drawn = ops.commit_tokens(ops.draw_candidates(logits, 0, table, entries, True), table, entries)
    ops.top_logprobs(logits, drawn, table, entries)
    candidates = ops.draw_candidates(randn(3, 151936, dtype=dtype), 0, table, entries, True)
    drawn = ops.commit_tokens(candidates, table, entries, 0.7)
    ops.prepare_verification(table, entries, 3, 16, False)
    ops.take_last_drawn(randn(3, 6144, dtype=dtype), drawn.view(1, 3))
    ops.append_draft(candidates[:1], table, entries, 0, 16)
    ops.look_up_suffixes(table, entries, Replies(drawn.new_zeros(2**20), *candidates[:2], drawn), 24, 1.0, 7)
    ops.mask_drafts(table, entries, 3, 7)
    ops.unmask_drafts(candidates, table, entries)
    ops.look_up_drafts(table, entries, range(2, 5), 3)
    ops.prepare_batch(table._replace(tables=table.tables.repeat(11, 1, 1)), entries, 1, 16, 0)  # As for Gemma 4 31B.


def compile_shipped_table():
    launcher = CompilingLauncher("sm_90", torch.device("meta"))
    for matmul, (_, tiles) in read_table(SHIPPED / "nvidia-h100-80gb-hbm3.json").items():
        if tiles:
            (triton_kernel,) = (each for each in launcher.dispatcher.usable(MATMUL, matmul) if each.needs_tiles)
            compile_candidates(launcher, matmul, [KernelChoice(triton_kernel, tiles)])
    return launcher.compiled


def main(target, wide):
    launcher = CompilingLauncher(target)
    ops = fused_ops(launcher)
    fp8 = getattr(torch, launcher.platform.fp8_dtype)
    if wide:
        launch_attention(ops, torch.bfloat16, 128, 64, pages=FP8)
        launch_other_attention(ops, torch.bfloat16)
        launch_other_attention(ops, torch.bfloat16, FP8)
        launch_sinks(ops, torch.bfloat16)
        launch_sinks(ops, torch.bfloat16, FP8)
        launch_mla(ops, torch.bfloat16, (16, 512, 128, 64, 128), FP8, tokens=100)
        launch_mla(ops, torch.float32, tokens=100)
        launch_lora(ops, torch.float32, (64,))
        launch_gdn(ops, torch.float16, 2560)
        launch_gdn(ops, torch.float32, 200)
        launch_encoder(ops, torch.float32, 128)
        launch_images(ops, torch.float32, 256)
        launch_images(ops, torch.bfloat16, 128)
        launch_encoder(ops, torch.bfloat16, 128)
        launch_the_rest(launcher, torch.bfloat16, fp8, (3, 100, 2000), ("awq", "nvfp4"))
        launch_the_rest(launcher, torch.float32, fp8, (2000,), ("mxfp4",))
        for dtype, width in [(torch.float16, 64), (torch.bfloat16, 256), (torch.float32, 128), (torch.float32, 256)]:
            for block_size in (16, 256):
                launch_attention(ops, dtype, width, block_size)
    else:
        launch_attention(ops, torch.bfloat16, 128, 64)
        launch_mla(ops, torch.bfloat16)
        launch_split_mla(ops, torch.bfloat16)
        launch_gdn(ops, torch.bfloat16, 2560)
        launch_the_rest(launcher, torch.bfloat16, fp8, (1, 5))
        for tokens, name in ((1, "nvfp4"), (5, "awq")):
            ops.linear(randn(tokens, 1024, dtype=torch.bfloat16), random_matrix(256, 1024, dtype=None, block=name))
        launch_lora(ops, torch.bfloat16)
        launch_qk_norm(ops, torch.bfloat16)
        launch_images(ops, torch.bfloat16, 256)
        launch_encoder(ops, torch.float16, 64)
        ops.copy_blocks(*(torch.zeros(shape, dtype=torch.int32, device=DEVICE) for shape in ((2, 20480), (1, 2))))
        launch_all_reduce(launcher)
        ops.fetch_experts(random_expert_cache(129, 40), torch.zeros(1, 9, dtype=torch.int32, device=DEVICE))
    return launcher.compiled


if __name__ == "__main__":
    kernels = compile_shipped_table() if "--tuned" in sys.argv else main(sys.argv[1], "--wide" in sys.argv)
    print(json.dumps([(kernel.name, kernel.metadata.shared) for kernel in kernels]))
