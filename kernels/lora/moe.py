"""MoE with adapters. Both projections are plain grouped GEMMs, with a row for each token and choice."""

from collections.abc import Callable

import torch
from torch import Tensor

from shardline.kernels.elementwise.activation import activate_and_multiply
from shardline.kernels.elementwise.rms_norm import add_rms_norm
from shardline.kernels.formats import Matrix
from shardline.kernels.layouts import Experts, Norm, Output, Router
from shardline.kernels.lora.linear import lora_expand, lora_shrink
from shardline.kernels.lora_layouts import UNGROUPED_MOE_TOKENS, Lora, LoraBatch, LoraRows, MoeLoras
from shardline.kernels.matmul.linear import classify, multiply, prepare_inputs
from shardline.kernels.matmul.shapes import GEMV_TOKENS, Role
from shardline.kernels.moe.fused_moe import route, sum_choices
from shardline.kernels.runtime.launcher import Launcher
from shardline.models.activations import Activation


def lora_moe(
    gpu: Launcher, x: Tensor, residual: Tensor | None, norm: Norm | None, experts: Experts, slots: Tensor,
    loras: MoeLoras, batch: LoraBatch, after_routing: Callable[[], object] = lambda: None,
    shared_gates: Tensor | None = None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    router, gate_up, down, activation = experts
    (normed, _), summed = prepare_inputs(gpu, x, residual, norm)
    sized = normed[:1].expand(max(len(x), GEMV_TOKENS + 1), -1)  # The experts' GEMVs fuse too much.

    def project(
        role: Role, inputs: Tensor, matrix: Matrix, lora: Lora | None, rows: LoraRows, router: Router | None,
        *assignment: object, activation: Activation | None = None,
    ) -> Tensor:  # fmt: skip
        matmul = classify(gpu, role, sized, matrix, Output.WHOLE if router else Output.PARTIALS, router=router)
        shrunk = lora_shrink(gpu, inputs, inputs, None, lora, rows)[2] if lora else inputs
        y = multiply(gpu, matmul, prepare_inputs(gpu, inputs, None, None, matrix)[0], matrix, None, *assignment).values
        if lora:
            return lora_expand(gpu, y, shrunk, lora, rows, activation)
        return activate_and_multiply(gpu, y, activation) if activation else y

    scored = add_rms_norm(gpu, summed, None, router.norm)[0] if router.norm else normed
    logits = project("router", scored, router.matrix, loras.router, batch.rows, None)
    if not gate_up.values.numel():
        after_routing()
        if shared_gates is not None:
            torch.sigmoid(logits.view(len(x), -1, logits.shape[-1])[..., -1:].sum(1), out=shared_gates)
        return torch.zeros_like(normed), summed
    places, weights, assignment = route(gpu, logits, router._replace(fetch=None), slots, True, shared_gates)
    assert assignment is not None
    # Torch writes these, so kernels may read them before await_inputs. While kernels compile, places hold anything.
    rows = LoraRows(loras.groups[batch.slots[:, None], places % loras.groups.shape[1]].flatten())
    if loras.down and len(x) > UNGROUPED_MOE_TOKENS:
        rows = LoraRows.tiled(rows.groups, len(loras.down.a) * loras.down.a.shape[2])
    pairs = normed[:, None].expand(-1, places.shape[1], -1).flatten(0, 1).contiguous()
    if router.fetch:  # Only now, since it renumbers the places.
        assignment = assignment._replace(held=router.fetch(places))
    after_routing()
    hidden = project("experts_down", pairs, gate_up, loras.gate_up, rows, router, assignment, activation=activation)
    del pairs
    outputs = project("experts_down", hidden, down, loras.down, rows, router, assignment)
    return sum_choices(gpu, outputs, places, weights, router), summed
