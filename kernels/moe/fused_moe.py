"""Fused MoE with no host sync: four launches with GEMVs, six with grouped GEMMs.

Routing appends each token to its experts' lists as it goes, so there is no sorting pass.
"""

from collections.abc import Callable

import torch
import triton
import triton.language as tl
from torch import Tensor

from shardline.kernels.elementwise.rms_norm import add_rms_norm, load_sum, parts_options
from shardline.kernels.layouts import Experts, Norm, Output, Router
from shardline.kernels.matmul.gemm import COUNT_STRIDE, Assignment, count_chosen
from shardline.kernels.matmul.linear import classify, gemv, multiply, prepare_inputs, with_norm
from shardline.kernels.quant.fp8 import Activations, takes_fp8_inputs
from shardline.kernels.runtime.launcher import Launcher, await_inputs, ceil_div, power_of_two

_TAKEN = tl.constexpr(-(2**31) + 1)


def fused_moe(
    gpu: Launcher, x: Tensor, residual: Tensor | None, norm: Norm | None, experts: Experts, slots: Tensor,
    after_routing: Callable[[], object] = lambda: None, shared_gates: Tensor | None = None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    router, gate_up, down, activation = experts
    shape, gate = (len(x), x.shape[-1]), router.matrix
    assert norm or not router.norm
    if not gate_up.values.numel():
        after_routing()
        inputs, summed = prepare_inputs(gpu, x, residual, norm)
        if shared_gates is not None:
            torch.sigmoid(inputs.values @ gate.values[-1:].T, out=shared_gates)
        return x.new_zeros(shape), summed
    scoring = classify(gpu, "router", x, gate, Output.PARTIALS)
    first = classify(gpu, "experts_gate_up", x, gate_up, then=down, router=router, activation=activation)
    second = classify(gpu, "experts_down", x, down, router=router)
    if scoring.is_gemv:
        scoring, first = with_norm(scoring, residual, router.norm or norm), with_norm(first, None, norm)
        logits, summed = gemv(gpu, scoring, x, residual, router.norm or norm, gate)
        places, weights, _ = route(gpu, logits, router, slots, listed=False, shared_gates=shared_gates)
        after_routing()
        hidden, _ = gemv(gpu, first, summed if norm else x, None, norm, gate_up, places, weights)
        return gemv(gpu, second, hidden, down, places, weights, router), summed

    # The router reads its inputs unquantised.
    normed = x.new_empty(shape) if norm and not router.norm and takes_fp8_inputs(gate_up, gpu) else None
    inputs, summed = prepare_inputs(gpu, x, residual, norm, gate_up, normed)
    if router.norm:
        normed = add_rms_norm(gpu, summed, None, router.norm)[0]
    elif normed is None:
        normed = inputs.values if norm else x
    logits = multiply(gpu, scoring, Activations(normed), gate).values
    places, weights, assignment = route(gpu, logits, router, slots, listed=True, shared_gates=shared_gates)
    after_routing()
    outputs = multiply(gpu, second, multiply(gpu, first, inputs, gate_up, down, assignment), down, None, assignment)
    return sum_choices(gpu, outputs.values, places, weights, router), summed


def sum_choices(gpu: Launcher, outputs: Tensor, places: Tensor, weights: Tensor, router: Router) -> Tensor:
    """Each token's weighted sum of the grouped GEMMs' outputs."""
    (tokens, choices), hidden = places.shape, outputs.shape[1]
    out = outputs.new_empty(tokens, hidden)
    gpu.launch(
        _sum_choices, (tokens + 1, ceil_div(hidden, 512)), outputs, places, weights, out, gpu.expert_counts,
        router.usage, HIDDEN=hidden, SPAN=512, CHOICES=choices, ROUTED=len(router.weight),
        EXPERT_SPAN=power_of_two(len(router.held)), num_warps=2,
    )  # fmt: skip
    return out


def route(
    gpu: Launcher, logits: Tensor, router: Router, slots: Tensor, listed: bool, shared_gates: Tensor | None = None
) -> tuple[Tensor, Tensor, Assignment | None]:
    """As the reference, from logits that may be split-K partials. If `listed`, also the assignment.

    The last kernel clears the experts' counts again.
    """
    tokens, routed = len(logits), len(router.weight)
    shared = len(router.held) - routed
    places = slots.new_empty(tokens, router.top_k + shared)
    weights = torch.empty_like(places, dtype=torch.float32)
    assert len(router.held) * COUNT_STRIDE.value <= len(gpu.expert_counts)
    assignment = (
        Assignment(gpu.expert_counts, slots.new_empty(len(router.held), tokens), router.held) if listed else None
    )
    gpu.launch(
        _route, (tokens,), logits, slots, router.bias, router.held, gpu.expert_counts, places, weights, assignment,
        router.logit_bias, router.expert_scales, shared_gates, router.scale, router.turn, router.turns,
        ROUTED=routed, LOGITS=logits.shape[-1], SHARED=shared, TOP_K=router.top_k,
        SIGMOID=router.sigmoid, RENORMALISE=router.renormalise, GROUPS=router.groups, TOP_GROUPS=router.top_groups,
        GROUP_SPAN=power_of_two(router.groups), MEMBER_SPAN=power_of_two(routed // router.groups),
        CHOICE_SPAN=power_of_two(router.top_k + shared), **parts_options(gpu, logits, 128), num_warps=1,
    )  # fmt: skip
    if router.fetch:
        held = router.fetch(places)
        assignment = assignment._replace(held=held) if assignment else None
    return places, weights, assignment


@triton.jit(do_not_specialize=["turn", "turns"])
def _route(
    logits: tl.tensor, slots: tl.tensor, bias: tl.tensor, held: tl.tensor, counts: tl.tensor, places: tl.tensor,
    weights: tl.tensor, assignment: tl.tuple, logit_bias: tl.tensor, expert_scales: tl.tensor, shared_gates: tl.tensor,
    scale: tl.tensor, turn: tl.tensor, turns: tl.tensor, LOGITS: tl.constexpr,
    ROUTED: tl.constexpr, SHARED: tl.constexpr, TOP_K: tl.constexpr, SIGMOID: tl.constexpr, RENORMALISE: tl.constexpr,
    GROUPS: tl.constexpr, TOP_GROUPS: tl.constexpr, GROUP_SPAN: tl.constexpr, MEMBER_SPAN: tl.constexpr,
    CHOICE_SPAN: tl.constexpr, PARTS: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    token, group, member = tl.program_id(0), tl.arange(0, GROUP_SPAN), tl.arange(0, MEMBER_SPAN)[None, :]
    expert = group[:, None] * (ROUTED // GROUPS) + member
    real = (group < GROUPS)[:, None] & (member < ROUTED // GROUPS)
    live = tl.load(slots + token) >= 0
    steer = 0.0 if bias is None else tl.load(bias + expert, real, other=0.0)
    offset = None if logit_bias is None else tl.load(logit_bias + expert, real, other=0.0)
    await_inputs(PDL)
    scores = tl.where(real, load_sum(logits + token * PARTS * LOGITS + expert, real, PARTS, LOGITS), -float("inf"))
    shared_weight = 1.0
    if LOGITS > ROUTED:
        shared_weight = tl.sigmoid(load_sum(logits + token * PARTS * LOGITS + ROUTED, live, PARTS, LOGITS))
    if logit_bias is not None:
        scores += offset
    if SIGMOID:
        scores = tl.sigmoid(scores)
    else:
        scores = tl.exp(scores - tl.max(scores))
        scores /= tl.sum(scores)
    merit = tl.where(real, scores + steer, -float("inf"))
    if GROUPS > 1:
        best, leader = tl.max(merit, 1, return_indices=True)
        strength = best + tl.max(tl.where(member == leader[:, None], -float("inf"), merit), 1)
        earlier_tie = (strength[None, :] == strength[:, None]) & (group[None, :] < group[:, None])
        stronger = tl.sum(((strength[None, :] > strength[:, None]) | earlier_tie).to(tl.int32), 1)
        merit = tl.where((stronger < TOP_GROUPS)[:, None], merit, -float("inf"))

    # As integers of the same order: a warp reduces those in one instruction, and even NaNs give distinct experts.
    bits = merit.to(tl.int32, bitcast=True)
    keys = tl.where(real, tl.maximum(bits ^ ((bits >> 31) & 0x7FFFFFFF), _TAKEN + 1), _TAKEN)
    choice = tl.arange(0, CHOICE_SPAN)
    chosen, weight = ROUTED - TOP_K + choice, tl.zeros((CHOICE_SPAN,), tl.float32)
    for rank in tl.static_range(TOP_K):
        winner = tl.min(tl.where(keys == tl.max(keys), expert, ROUTED))
        won = real & (expert == winner)
        chosen = tl.where(choice == rank, winner, chosen)
        score = tl.max(tl.where(won, scores.to(tl.int32, bitcast=True), _TAKEN)).to(tl.float32, bitcast=True)
        weight = tl.where(choice == rank, score, weight)
        keys = tl.where(won, _TAKEN, keys)
    if RENORMALISE:
        weight /= tl.sum(weight) + 1e-20
    if expert_scales is not None:
        weight *= tl.load(expert_scales + chosen, choice < TOP_K, other=0.0)

    exists = choice < TOP_K + SHARED
    taken = exists & live & ((choice < TOP_K) | (token % turns == turn))
    pair = token * (TOP_K + SHARED) + choice
    tl.store(places + pair, tl.load(held + chosen, taken, other=-1), exists)
    tl.store(weights + pair, tl.where(choice < TOP_K, weight * scale, shared_weight), exists)
    if shared_gates is not None:
        tl.store(shared_gates + token, shared_weight)
    if assignment is None:
        tl.store(counts + chosen * COUNT_STRIDE, 1, taken)
    else:
        index = tl.atomic_add(counts + chosen * COUNT_STRIDE, 1, taken, sem="relaxed")
        tl.store(assignment.pairs + chosen * tl.num_programs(0) + index, pair, taken)


@triton.jit
def _sum_choices(
    outputs: tl.tensor, places: tl.tensor, weights: tl.tensor, out: tl.tensor, counts: tl.tensor, usage: tl.tensor,
    HIDDEN: tl.constexpr, SPAN: tl.constexpr, CHOICES: tl.constexpr, ROUTED: tl.constexpr, EXPERT_SPAN: tl.constexpr,
    PDL: tl.constexpr,
) -> None:  # fmt: skip
    token, column = tl.program_id(0).to(tl.int64) - 1, tl.program_id(1) * SPAN + tl.arange(0, SPAN)
    await_inputs(PDL)
    if token < 0:  # A program of its own, so that it runs beside the sums.
        if tl.program_id(1) == 0:
            count_chosen(counts, usage, ROUTED, EXPERT_SPAN)
        return
    total = tl.zeros((SPAN,), tl.float32)
    for choice in tl.static_range(CHOICES):
        pair = token * CHOICES + choice
        # An expert that is not here left its row unwritten.
        output = tl.load(outputs + pair * HIDDEN + column, column < HIDDEN).to(tl.float32) * tl.load(weights + pair)
        total += tl.where(tl.load(places + pair) >= 0, output, 0.0)
    tl.store(out + token * HIDDEN + column, total, column < HIDDEN)
