"""MoE in torch: routing, and the weighted sum of the chosen experts' outputs."""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from shardline.kernels.elementwise.reference import activate_and_multiply, add_rms_norm, pre_norm
from shardline.kernels.layouts import Experts, Norm, Router
from shardline.kernels.matmul.reference import linear


def fused_moe(
    x: Tensor, residual: Tensor | None, norm: Norm | None, experts: Experts, slots: Tensor,
    after_routing: Callable[[], object] = lambda: None, shared_gates: Tensor | None = None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """pre_norm, then the experts that this rank holds. Returns (output, summed).

    slots: Batch.slots. A token without one chooses no expert, and its output is zero.
    after_routing: launches a dense MLP that runs beside the experts. There, its weights load during the routing.
    shared_gates: [tokens, 1]. Receives the shared experts' gate, for a caller that runs them apart from the stack.
    """
    normed, summed = pre_norm(x, residual, norm)
    router = experts.router
    scored = add_rms_norm(summed, None, router.norm)[0] if router.norm else normed
    logits = F.linear(scored.float(), router.matrix.values.float())
    places, weights = route(logits, router, slots)
    if router.fetch:
        router.fetch(places)
    if shared_gates is not None:
        shared_gates.copy_(logits[:, -1:].sigmoid())
    after_routing()
    # Summed in the order of the choices: that of the places varies where experts are offloaded.
    outputs = normed.new_zeros(*places.shape, normed.shape[1], dtype=torch.float32)
    for place in torch.unique(places[places >= 0]).tolist():
        tokens, choices = (places == place).nonzero(as_tuple=True)
        hidden = activate_and_multiply(linear(normed[tokens], experts.gate_up.expert(place)), experts.activation)
        outputs[tokens, choices] = linear(hidden, experts.down.expert(place)) * weights[tokens, choices, None]
    return outputs.sum(1).to(x.dtype), summed


def route(logits: Tensor, router: Router, slots: Tensor) -> tuple[Tensor, Tensor]:
    """Returns places in this rank's stack (-1 for none) and float32 weights, each [tokens, top_k + shared]."""
    tokens, routed = len(logits), len(router.weight)
    shared_weight = logits.new_ones(tokens, 1) if router.with_shared_gate is None else logits[:, routed:].sigmoid()
    logits = logits[:, :routed]
    if router.logit_bias is not None:
        logits = logits + router.logit_bias
    scores = logits.sigmoid() if router.sigmoid else logits.softmax(1)
    merit = scores if router.bias is None else scores + router.bias
    if router.groups > 1:
        grouped = merit.reshape(tokens, router.groups, -1)
        losers = grouped.topk(2).values.sum(2).topk(router.groups - router.top_groups, largest=False).indices
        merit = grouped.scatter(1, losers[..., None].expand(-1, -1, grouped.shape[2]), -math.inf).flatten(1)
    chosen = merit.topk(router.top_k).indices
    weights = scores.gather(1, chosen)
    if router.renormalise:
        weights = weights / (weights.sum(1, keepdim=True) + 1e-20)
    if router.expert_scales is not None:
        weights = weights * router.expert_scales[chosen]
    live = slots >= 0
    router.usage.add_(router.usage.new_tensor([len(torch.unique(chosen[live])), int(live.any())]))

    our_turn = torch.arange(tokens, device=logits.device) % router.turns == router.turn
    shared = torch.where(our_turn[:, None], router.held[routed:], -1)
    places = torch.where(live[:, None], torch.cat([router.held[chosen], shared], 1), -1)
    return places, torch.cat([weights * router.scale, shared_weight.expand(shared.shape)], 1)
