"""Adapters for kernel tests. Ranks past a slot's own hold NaN."""

import torch

from shardline.kernels.lora_layouts import Lora, LoraBatch, LoraRows, MoeLoras
from tests.kernels.cases import DEVICE, block_inputs, randn


def random_lora(inputs, edges, dtype, ranks=(16, 5, 8), experts=1):
    most, split = -(-max(ranks) // 16) * 16, experts * len(edges) * inputs
    memory = randn(len(ranks), most, split + experts * edges[-1], dtype=dtype)
    memory[..., :split] *= inputs**-0.5
    for slot, rank in enumerate(ranks):
        memory[slot, :, split:] *= rank**-0.5
        memory[slot, rank:] = float("nan")
    a = memory[..., :split].view(len(ranks), most, experts, len(edges), inputs)
    b = memory[..., split:].view(len(ranks), most, experts, edges[-1])
    return Lora(a, b, torch.tensor(ranks, dtype=torch.int32, device=DEVICE), tuple(edges))


def random_rows(count, groups, tiled):
    """Half are one prompt's, and the rest take any adapter or none."""
    chosen = torch.randint(-1, groups, (count,), dtype=torch.int32, device=DEVICE)
    chosen[: count // 2 + 1] = 0
    return LoraRows.tiled(chosen, groups) if tiled else LoraRows(chosen)


def random_moe_loras(experts, dtype, tokens, adapted=None):
    """The last arguments of `lora_moe`. Only the `adapted` places have adapters, if those are given."""
    places, (width, hidden) = len(experts.down.values), (experts.down.inputs, experts.down.outputs)
    adapted = list(range(places) if adapted is None else adapted)
    groups = torch.full((4, places + 1), -1, dtype=torch.int32, device=DEVICE)
    groups[:3, adapted] = torch.arange(3 * len(adapted), dtype=torch.int32, device=DEVICE).view(3, -1)
    loras = MoeLoras(
        random_lora(hidden, [experts.router.matrix.outputs], dtype),
        random_lora(hidden, [width, 2 * width], dtype, experts=len(adapted)),
        random_lora(width, [hidden], dtype, experts=len(adapted)),
        groups,
    )
    slots = random_rows(tokens, 3, tiled=False).groups
    return loras, LoraBatch(slots, LoraRows.tiled(slots, 3) if tokens > 32 else LoraRows(slots), {}, {})


def launch_lora(ops, dtype, ranks=(16,)):
    lora = random_lora(1024, [256, 512], dtype, ranks)
    for tiled in (False, True):
        rows = random_rows(16, 1, tiled)
        shrunk = ops.lora_shrink(*block_inputs(16, 1024, dtype), lora, rows)[2]
        ops.lora_expand(randn(16, 512, dtype=dtype), shrunk, lora, rows, "silu")
