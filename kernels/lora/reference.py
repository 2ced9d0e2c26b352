"""LoRA in torch."""

from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from shardline.kernels.elementwise.reference import activate_and_multiply, add_rms_norm, pre_norm
from shardline.kernels.formats import Matrix
from shardline.kernels.layouts import Experts, Norm
from shardline.kernels.lora_layouts import Lora, LoraBatch, LoraRows, MoeLoras
from shardline.kernels.matmul.reference import linear
from shardline.kernels.moe.reference import route
from shardline.models.activations import Activation


def lora_shrink(
    x: Tensor, residual: Tensor | None, norm: Norm | None, lora: Lora, rows: LoraRows
) -> tuple[Tensor, Tensor, Tensor]:
    """`pre_norm`, then each row times its A. Returns (normed, summed, shrunk).

    shrunk: [rows, segments, most ranks], float32. It is undefined past the rank of a row's adapter.
    """
    normed, summed = pre_norm(x, residual, norm)
    shrunk = normed.new_empty(len(x), len(lora.edges), lora.a.shape[1], dtype=torch.float32)
    for members, a, _ in _groups(lora, rows):
        shrunk[members, :, : len(a)] = torch.einsum("ti,rsi->tsr", normed[members].float(), a.float())
    return normed, summed, shrunk


def lora_expand(y: Tensor, shrunk: Tensor, lora: Lora, rows: LoraRows, activation: Activation | None = None) -> Tensor:
    """Add `shrunk` times B to the base matmul's output, in place. With an activation, returns that of the sum.

    y: [rows, outputs or more], or without an activation its split-K partials.
    """
    target = y if y.dim() == 2 else y[:, 0]
    for members, _, b in _groups(lora, rows):
        for segment, (start, stop) in enumerate(zip((0, *lora.edges), lora.edges, strict=False)):
            change = shrunk[members, segment, : len(b)] @ b[:, start:stop].float()
            target[members, start:stop] = (target[members, start:stop] + change).to(y.dtype)
    return activate_and_multiply(y, activation) if activation else y


def lora_moe(
    x: Tensor, residual: Tensor | None, norm: Norm | None, experts: Experts, slots: Tensor, loras: MoeLoras,
    batch: LoraBatch, after_routing: Callable[[], object] = lambda: None, shared_gates: Tensor | None = None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """`fused_moe`, with adapters on the router and the experts."""

    def adapt(y: Tensor, inputs: Tensor, lora: Lora | None, rows: LoraRows) -> Tensor:
        return lora_expand(y, lora_shrink(inputs, inputs, None, lora, rows)[2], lora, rows) if lora else y

    def project(pairs: Tensor, matrix: Matrix, lora: Lora | None) -> Tensor:
        y = pairs.new_zeros(len(pairs), matrix.outputs)
        for place in torch.unique(places[places >= 0]).tolist():
            chosen = places.flatten() == place
            y[chosen] = linear(pairs[chosen], matrix.expert(place))
        return adapt(y, pairs, lora, rows)

    router, (normed, summed) = experts.router, pre_norm(x, residual, norm)
    scored = add_rms_norm(summed, None, router.norm)[0] if router.norm else normed
    logits = adapt(F.linear(scored.float(), router.matrix.values.float()), scored, loras.router, batch.rows)
    places, weights = route(logits, router, slots)
    rows = LoraRows(loras.groups[batch.slots[:, None], places].flatten())
    if router.fetch:
        router.fetch(places)
    if shared_gates is not None:
        shared_gates.copy_(logits[:, -1:].sigmoid())
    after_routing()
    gate_up = project(normed.repeat_interleave(places.shape[1], 0), experts.gate_up, loras.gate_up)
    outputs = project(activate_and_multiply(gate_up, experts.activation), experts.down, loras.down)
    return (outputs.view(*places.shape, -1) * weights[..., None]).sum(1).to(x.dtype), summed


def _groups(lora: Lora, rows: LoraRows) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Each group's rows, its A and its B."""
    for group in torch.unique(rows.groups[rows.groups >= 0]).tolist():
        members, (slot, expert) = (rows.groups == group).nonzero()[:, 0], divmod(group, lora.a.shape[2])
        held = slot, slice(int(lora.ranks[slot])), expert
        yield members if rows.order is None else rows.order[members], lora.a[held], lora.b[held]
