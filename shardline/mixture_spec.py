"""The experts and the router of a mixture-of-experts model, from `config.json`."""

from dataclasses import dataclass

from shardline.config_fields import Fields


@dataclass(frozen=True)
class MixtureSpec:
    layers: frozenset[int]  # The others have a dense MLP.
    routed: int
    top_k: int
    width: int  # Of one expert.
    renormalise: bool
    shared: int = 0
    sigmoid: bool = False  # With a bias that steers the choice. Or else softmax.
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


def parse_glm4_mixture(fields: Fields, layers: int) -> MixtureSpec:
    routed = fields.get("n_routed_experts", int)
    groups, top_groups = fields.get("n_group", int, 1), fields.get("topk_group", int, 1)
    if groups > 1 and (routed % groups or routed < 2 * groups):
        raise fields.refuse("n_group", f"it must divide n_routed_experts ({routed}) into groups of two or more")
    if top_groups > groups:
        raise fields.refuse("topk_group", f"it must be at most n_group ({groups})")
    return MixtureSpec(
        layers=frozenset(range(fields.count("first_k_dense_replace", 1), layers)),
        routed=routed,
        top_k=_top_k(fields, routed // groups * top_groups),
        width=fields.get("moe_intermediate_size", int),
        renormalise=fields.get("norm_topk_prob", bool, True),
        shared=fields.count("n_shared_experts", 1),
        sigmoid=True,
        groups=groups,
        top_groups=top_groups,
        scale=fields.get("routed_scaling_factor", float, 1.0),
    )


def _top_k(fields: Fields, candidates: int) -> int:
    top_k = fields.get("num_experts_per_tok", int)
    if top_k > candidates:
        raise fields.refuse("num_experts_per_tok", f"a token has only {candidates} experts to choose from")
    return top_k
