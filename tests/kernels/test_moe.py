import math

import pytest
import torch

from shardline.kernels.formats import Fp8Matrix
from shardline.kernels.layouts import Experts
from shardline.kernels.moe import reference
from shardline.kernels.moe.fused_moe import route
from tests.kernels.cases import (
    DEVICE,
    ON_GPU,
    QUANTISED_TOLERANCE,
    REFERENCE,
    assert_close,
    block_inputs,
    make_launcher,
    on_gpu,
    randn,
    random_experts,
    random_norm,
)
from tests.serving import full

HALF = torch.bfloat16 if ON_GPU else torch.float16
GROUPED = {"sigmoid": True, "groups": 3, "top_groups": 2, "scale": 2.5}


def slots_for(tokens, padding=0):
    return torch.tensor([0] * (tokens - padding) + [-1] * padding, dtype=torch.int32, device=DEVICE)


@pytest.mark.parametrize(
    ("routed", "options"),
    [
        (128, {"top_k": 8}),
        (64, {"top_k": 6, "renormalise": False, "shared": 2}),
        (160, {"top_k": 8, "sigmoid": True, "shared": 1, "held": [*range(7, 160, 5), 160], "turn": 1, "turns": 5}),
        (256, GROUPED | {"top_k": 8, "groups": 8, "top_groups": 4}),
        (18, GROUPED | {"top_k": 3}),
    ],
)
def test_routing(routed, options):
    bias = randn(routed, scale=0.3) if options.get("sigmoid") else None
    router = random_experts(8, 8, routed, torch.float32, bias=bias, **options).router
    logits, slots = randn(12, routed), slots_for(12, padding=2)
    places, weights, _ = route(make_launcher(), logits, router, slots, listed=False)
    expected_places, expected_weights = reference.route(logits, router, slots)
    assert torch.equal(places, expected_places)
    assert_close(weights, expected_weights)


def test_nan_logits_still_choose_distinct_experts():
    router = random_experts(8, 8, 18, torch.float32, top_k=4, **GROUPED).router
    logits = torch.full((1, 18), math.nan, device=DEVICE)
    places = route(make_launcher(), logits, router, slots_for(1), listed=False)[0][0].tolist()
    assert len(set(places)) == 4 and set(places) <= set(range(18))


@pytest.mark.parametrize("tokens", [1, on_gpu(4), full(40)])
@pytest.mark.parametrize(
    ("dtype", "block", "entry", "options"),
    [
        full(torch.float32, None, "usual", {}),
        (torch.float32, None, "normed", GROUPED | {"shared": 1, "held": [0, 2, 3, 5, 6], "turns": 2}),
        (HALF, (32, 32), "usual", {"shared": 2}),
        (HALF, (1, None), "normed", {}),
    ],
)
def test_fused_moe(fused, tokens, dtype, block, entry, options):
    check_experts(fused, random_experts(160, 96, 6, dtype, block, **options), tokens, dtype, entry)


def with_extras(experts, dtype, family):
    """gpt-oss's biases and activation, or Gemma's GeGLU and its router's norm and scales."""
    router, gate_up, down, _ = experts
    (routed, hidden), held = router.weight.shape, len(down.values)
    if family == "gemma":
        router = router._replace(norm=random_norm(hidden, torch.float32), expert_scales=randn(routed, dtype=dtype))
        return Experts(router, gate_up, down, "gelu_tanh")
    # Large enough that both clamps take effect.
    gate_up, down = (each._replace(bias=randn(held, each.outputs, dtype=dtype, scale=5)) for each in (gate_up, down))
    return Experts(router._replace(logit_bias=randn(routed, dtype=dtype)), gate_up, down, "clamped_swiglu")


@pytest.mark.parametrize("family", ["gemma", "gpt-oss"])
@pytest.mark.parametrize(("tokens", "dtype", "block"), [(2, torch.float32, None), (9, HALF, "mxfp4")])
def test_biases_scales_and_activations(fused, family, tokens, dtype, block):
    experts = with_extras(random_experts(64, 32, 4, dtype, block, held=[0, 2, 3]), dtype, family)
    check_experts(fused, experts, tokens, dtype, "usual")


@pytest.mark.parametrize("tokens", [on_gpu(n) for n in (1, 2, 4, 16, 200, 3000)])
@pytest.mark.parametrize(
    ("family", "shape", "block", "options"),
    [
        ("gpt-oss", (2880, 2880, 8), "mxfp4", {"top_k": 4}),
        ("gpt-oss", (2880, 736, 8), "mxfp4", {"top_k": 4, "held": [0, 1, 3, 4, 6, 7]}),
        ("gpt-oss", (2880, 2880, 8), None, {"top_k": 4}),
        ("gemma", (2816, 704, 32), None, {"top_k": 8}),
        ("gemma", (2816, 704, 32), "nvfp4", {"top_k": 8}),
    ],
)
def test_those_at_real_widths(fused, tokens, family, shape, block, options):
    check_experts(
        fused, with_extras(random_experts(*shape, HALF, block, **options), HALF, family), tokens, HALF, "usual"
    )


def with_shared_gate(experts, dtype):
    matrix = torch.cat([experts.router.weight, randn(1, experts.router.weight.shape[1], dtype=dtype, scale=0.05)])
    return experts._replace(router=experts.router._replace(weight=matrix[:-1], with_shared_gate=matrix))


@pytest.mark.parametrize(
    ("tokens", "dtype", "shape", "block", "top_k"),
    [
        (2, torch.float32, (160, 32, 4), None, 2),
        (9, torch.float32, (512, 32, 4), None, 2),
        *(on_gpu(tokens, HALF, (2048, 512, 256), (128, 128), 8) for tokens in (1, 4, 32, 2000)),
        *(on_gpu(tokens, HALF, (2048, 512, 512), "nvfp4", 10) for tokens in (1, 32)),
    ],
)
def test_a_gate_weights_the_shared_expert(fused, tokens, dtype, shape, block, top_k):
    experts = with_shared_gate(random_experts(*shape, dtype, block, shared=1, top_k=top_k), dtype)
    check_experts(fused, experts, tokens, dtype, "normed")


@pytest.mark.parametrize(("tokens", "held"), [(1, None), (6, None), (2, [])])
def test_the_gate_is_handed_to_a_shared_expert_outside_the_stack(fused, tokens, held):
    experts = with_shared_gate(random_experts(64, 32, 4, torch.float32, held=held), torch.float32)
    inputs, gates = block_inputs(tokens, 64, torch.float32), randn(tokens, 1)
    fused.fused_moe(*inputs, experts, slots_for(tokens), shared_gates=gates)
    assert_close(gates, (REFERENCE.add_rms_norm(*inputs)[0] @ experts.router.with_shared_gate[-1:].T).sigmoid())


def test_fused_moe_sums_split_k_partials(fused):
    _, residual, norm = block_inputs(6, 64, torch.float32)
    experts, slots = random_experts(64, 32, 4, torch.float32), torch.zeros(6, dtype=torch.int32, device=DEVICE)
    args = (randn(6, 3, 64), residual, norm, experts, slots)
    for actual, expected in zip(fused.fused_moe(*args), REFERENCE.fused_moe(*args), strict=True):
        assert_close(actual, expected)


def test_fused_moe_for_a_few_tokens(fused):
    check_experts(fused, random_experts(8, 8, 6, torch.float32, shared=1), 4, torch.float32, "usual")


@pytest.mark.parametrize("block", [None, (128, 128)])
@pytest.mark.parametrize("tokens", [on_gpu(n) for n in (1, 2, 16, 64, 256, 1000, 4000)])
def test_fused_moe_at_real_shapes(fused, tokens, block):
    check_experts(fused, random_experts(2048, 768, 128, HALF, block, top_k=8), tokens, HALF, "normed")


def clearly_routed(router, x, residual, norm):
    """Rounding may swap a token's last expert for the next where they all but tie."""
    normed = REFERENCE.add_rms_norm(x, residual, router.norm or norm)[0] if norm else x
    logits = normed.float() @ router.weight.float().T + (0 if router.logit_bias is None else router.logit_bias)
    last, next_ = logits.topk(router.top_k + 1).values.T[-2:]
    return last - next_ > (1e-2 if norm and x.dtype != torch.float32 else 1e-4)


def check_experts(fused, experts, tokens, dtype, entry):
    padding = min(3, tokens // 4)
    for _ in range(20):  # Among few tokens, one tie would leave too few to compare.
        inputs = block_inputs(tokens, experts.router.weight.shape[1], dtype, entry)
        if (clear := clearly_routed(experts.router, *inputs))[: tokens - padding].sum() > 0.7 * tokens:
            break
    args = (*inputs, experts, slots_for(tokens, padding))
    expected, expected_sum = REFERENCE.fused_moe(*args)
    usage = experts.router.usage.clone()
    out, summed = fused.fused_moe(*args)
    assert torch.equal(summed, expected_sum)
    assert torch.equal(experts.router.usage, 2 * usage)
    assert torch.equal(out, fused.fused_moe(*args)[0])

    idle = (expected == 0).all(1)
    assert idle[tokens - padding :].all() and not out[idle].any()
    compared = clear & ~idle
    assert compared.float().mean() > 0.7
    quantises = isinstance(experts.down, Fp8Matrix) and tokens > 4
    assert_close(out[compared], expected[compared], QUANTISED_TOLERANCE if quantises else None)
