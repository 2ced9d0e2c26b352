import pytest
import torch

from shardline.kernels.lora import moe
from shardline.kernels.lora_layouts import TILE_ROWS, LoraRows
from tests.kernels.cases import (
    DEVICE,
    QUANTISED_TOLERANCE,
    REFERENCE,
    TOLERANCE,
    assert_close,
    block_inputs,
    on_gpu,
    randn,
    random_experts,
)
from tests.kernels.lora_cases import random_lora, random_moe_loras, random_rows
from tests.serving import full


@pytest.mark.parametrize(
    ("dtype", "count", "tiled", "inputs", "edges", "ranks", "entry", "activation"),
    [
        (torch.float32, 2, False, 100, (520, 530, 570), (5, 16), "usual", None),
        full(torch.float16, 2, False, 72, (40, 80), (20,), "normed", "silu"),
        full(torch.float32, 140, True, 100, (130, 140, 170), (16, 5), "first", None),
        (torch.float16, 9, True, 600, (40, 80), (20, 3), "normed", "gelu_tanh"),
        on_gpu(torch.bfloat16, 1, False, 4096, (4096, 5120, 6144), (16,), "wide", None),
        on_gpu(torch.bfloat16, 16, False, 4096, (12288, 24576), (16, 5, 64), "usual", "silu"),
        on_gpu(torch.bfloat16, 32, False, 12288, (4096,), (16, 5, 8), "normed", None),
        on_gpu(torch.bfloat16, 1100, True, 4096, (4096, 5120, 6144), (16, 5, 8), "usual", None),
        on_gpu(torch.bfloat16, 300, True, 4096, (12288, 24576), (16, 40, 64), "usual", "silu"),
        on_gpu(torch.bfloat16, 64, True, 12288, (4096,), (16, 5, 8), "normed", None),
    ],
)
def test_shrink_and_expand(fused, dtype, count, tiled, inputs, edges, ranks, entry, activation):
    lora, rows = random_lora(inputs, edges, dtype, ranks), random_rows(count, len(ranks), tiled)
    x, y, results = block_inputs(count, inputs, dtype, entry), randn(count, edges[-1], dtype=dtype), []
    for ops in (fused, REFERENCE):
        normed, summed, shrunk = ops.lora_shrink(*x, lora, rows)
        results.append((normed, summed, ops.lora_expand(y.clone(), shrunk, lora, rows, activation)))
    for actual, expected in zip(*results, strict=True):
        assert_close(actual, expected)


@pytest.mark.full
@pytest.mark.parametrize("tiled", [False, True])
def test_partials_slices_and_padded_outputs(fused, tiled):
    lora, rows = random_lora(48, [30], torch.float32), random_rows(3, 3, tiled)
    _, residual, norm = block_inputs(3, 48, torch.float32)
    for x, added, y in ((randn(3, 2, 48), residual, randn(3, 2, 30)), (randn(3, 70)[:, :48], None, randn(3, 37))):
        actual, expected = (
            ops.lora_expand(y.clone(), ops.lora_shrink(x, added, norm, lora, rows)[2], lora, rows)
            for ops in (fused, REFERENCE)
        )
        assert_close(actual, expected)
        assert not torch.equal(actual, y)


def test_tiles_cover_every_row_once():
    for count, groups in [(1, 5), (64, 1), (65, 0), (129, 3), (700, 40)]:
        chosen = torch.randint(-1, groups, (count,), dtype=torch.int32)
        rows, covered = LoraRows.tiled(chosen, groups), []
        for begin in rows.tiles[rows.tiles < count].tolist():
            members = rows.order[begin : begin + TILE_ROWS]
            covered += members[chosen[members] == rows.groups[begin]].tolist()
        assert sorted(covered) == list(range(count))


@pytest.mark.parametrize(
    ("dtype", "tokens", "hidden", "width", "block", "adapted"),
    [
        full(torch.float32, 2, 48, 24, None, None),
        full(torch.float32, 9, 48, 24, None, [1, 4]),
        full(torch.float16, 9, 128, 128, (128, 128), None),
        full(torch.float16, 1, 64, 32, "int4", None),
        *(on_gpu(torch.bfloat16, tokens, 2048, 768, None, None) for tokens in (1, 16, 600)),
        *(
            on_gpu(torch.bfloat16, tokens, 2048, 768, block, None)
            for tokens in (3, 600)
            for block in ((128, 128), "awq")
        ),
    ],
)
def test_experts(fused, monkeypatch, dtype, tokens, hidden, width, block, adapted):
    if DEVICE.type == "cpu":
        monkeypatch.setattr(moe, "UNGROUPED_MOE_TOKENS", 4)
    experts = random_experts(hidden, width, 5, dtype, block, shared=1, held=[0, 1, 3, 4, 5])
    loras, batch = random_moe_loras(experts, dtype, tokens, adapted)
    if dtype != torch.float32:  # Rounding would change some token's choice.
        loras = loras._replace(router=None)
    slots = torch.arange(tokens, dtype=torch.int32, device=DEVICE)
    args = *block_inputs(tokens, hidden, dtype, "normed"), experts, slots, loras, batch
    # Two adapted matmuls, each rounded before and after its adapter.
    tolerance = QUANTISED_TOLERANCE if isinstance(block, tuple) else 2 * TOLERANCE[dtype]
    assert_close(fused.lora_moe(*args)[0], REFERENCE.lora_moe(*args)[0], tolerance)
