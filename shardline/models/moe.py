"""The experts and the router of a mixture-of-experts model, from `config.json`."""

from dataclasses import dataclass, replace

from shardline.checkpoint.config_fields import Fields


@dataclass(frozen=True)
class MixtureSpec:
    layers: frozenset[int]  # The others have a dense MLP.
    routed: int
    top_k: int
    width: int  # Of one expert.
    renormalise: bool
    shared: int = 0
    sigmoid: bool = False  # Or else softmax.
    biased: bool = False  # A bias steers the choice.
    groups: int = 1
    top_groups: int = 1
    scale: float = 1.0


def parse_qwen3_mixture(fields: Fields, layers: int) -> MixtureSpec:
    dense, step = fields.counts("mlp_only_layers"), fields.get("decoder_sparse_step", int, 1)
    routed = fields.get(fields.spelling("num_experts", "num_local_experts"), int)
    return MixtureSpec(
        layers=frozenset(range(step - 1, layers, step)).difference(dense),
        routed=routed,
        top_k=_top_k(fields, routed),
        width=fields.get("moe_intermediate_size", int),
        renormalise=fields.get("norm_topk_prob", bool, False),
    )


def parse_deepseek_v2_mixture(fields: Fields, layers: int) -> MixtureSpec:
    fields.require(scoring_func="softmax", topk_method="greedy")
    fields.require(norm_topk_prob=False)  # transformers ignores it, and DeepSeek's own code does not.
    return _with_shared_experts(fields, layers, renormalise=False)


def parse_sigmoid_mixture(fields: Fields, layers: int) -> MixtureSpec:
    """DeepSeek-V3's router, which GLM has too."""
    fields.require(scoring_func="sigmoid", topk_method="noaux_tc")
    spec = _with_shared_experts(fields, layers, renormalise=True)
    routed, groups, top_groups = spec.routed, fields.get("n_group", int, 1), fields.get("topk_group", int, 1)
    if groups > 1 and (routed % groups or routed < 2 * groups):
        raise fields.refuse("n_group", f"it must divide n_routed_experts ({routed}) into groups of two or more")
    if top_groups > groups:
        raise fields.refuse("topk_group", f"it must be at most n_group ({groups})")
    top_k = _top_k(fields, routed // groups * top_groups)
    return replace(spec, top_k=top_k, sigmoid=True, biased=True, groups=groups, top_groups=top_groups)


def parse_pangu_mixture(fields: Fields, layers: int) -> MixtureSpec:
    spec = _with_shared_experts(fields, layers, renormalise=True)
    if "mlp_only_layers" in fields.values and "first_k_dense_replace" not in fields.values:
        spec = replace(spec, layers=frozenset(range(layers)).difference(fields.counts("mlp_only_layers")))
    return replace(spec, sigmoid=True, biased=fields.get("router_enable_expert_bias", bool, False))


def _with_shared_experts(fields: Fields, layers: int, renormalise: bool) -> MixtureSpec:
    fields.require(moe_layer_freq=1)
    routed = fields.get(fields.spelling("n_routed_experts", "num_experts"), int)
    if "mlp_layer_types" in fields.values:
        mixed = fields.layers_marked("mlp_layer_types", layers, "sparse", "dense")
    else:
        mixed = frozenset(range(fields.count("first_k_dense_replace", 1), layers))
    return MixtureSpec(
        layers=mixed,
        routed=routed,
        top_k=_top_k(fields, routed),
        width=fields.get("moe_intermediate_size", int),
        renormalise=fields.get("norm_topk_prob", bool, renormalise),
        shared=fields.count("n_shared_experts", 1),
        scale=fields.get("routed_scaling_factor", float, 1.0),
    )


def _top_k(fields: Fields, candidates: int) -> int:
    top_k = fields.get("num_experts_per_tok", int)
    if top_k > candidates:
        raise fields.refuse("num_experts_per_tok", f"a token has only {candidates} experts to choose from")
    return top_k
