"""The mixture of experts (MoE): a router, routed experts and shared experts."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from shardline.checkpoint.config_fields import Fields
from shardline.checkpoint.tensors import Linear, Part, Tensors
from shardline.models.activations import Activation
from shardline.models.mlp import Mlp
from shardline.models.sharding import ExpertShard
from shardline.models.sublayer import Scope, StepSize, Sublayer, Values

_Expert = list[Part]  # Gate, up and down.


@dataclass(frozen=True)
class Moe(Sublayer):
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
    shared_module: str = "shared_experts"
    shared_gate: str | None = None  # A projection to one logit, whose sigmoid weights the shared experts.
    modules: tuple[str, ...] = ("mlp",)  # The names that checkpoints give it.
    projections: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")
    activation: Activation = "silu"

    def held(self, scope: Scope) -> ExpertShard:
        return scope.shard.experts(self.routed, self.width)

    def tensors(self, scope: Scope) -> Tensors:
        """Shared experts follow the routed ones in one stack, if they have the same format."""
        scope = scope.within(next((m for m in self.modules if scope.first_stored(f"{m}.gate.weight")), self.modules[0]))
        router = scope.replicated("gate.weight", self.routed, scope.hidden, dummy_deviation=scope.hidden**-0.5)
        if self.shared_gate:  # As the router's last row, it takes no launch of its own.
            gate = scope.replicated(f"{self.shared_gate}.weight", 1)
            router = router._replace(sources=router.sources | gate.sources)
        tensors: Tensors = {}
        if self.biased:  # In float32: rounding it changes the choice.
            spellings = ("gate.e_score_correction_bias", "e_score_correction_bias")
            bias = scope.replicated(scope.first_stored(*spellings) or spellings[0], self.routed, dummy_deviation=1e-3)
            tensors["router_bias"] = bias._replace(float32=True)
        shard, shared_width = self.held(scope), self.shared * self.width
        experts = self.routed_experts(scope)
        # A wide MLP is the sum of its slices.
        slices = (range(at + shard.width.start, at + shard.width.stop) for at in range(0, shared_width, self.width))
        shared = [self._expert(scope, self.shared_module, shared_width, held) for held in slices]
        if shared and _formats(scope, shared[0]) != _formats(scope, experts[0]):
            # Dequantising all the routed experts instead would double the model.
            apart = Mlp(shared_width, module=self.shared_module).tensors(scope)
            tensors |= {f"shared_{role}": linear for role, linear in apart.items()}
            shared = []
        return tensors | {"router": router} | self.stacks(scope, experts, shared)

    def stacks(self, scope: Scope, routed: list[_Expert], shared: Sequence[_Expert] = ()) -> dict[str, Linear]:
        shard, experts = self.held(scope), [*routed, *shared]
        held_routed = [0] * len(shard.routed) if scope.uniform_experts else shard.routed
        held = [*held_routed, *range(len(routed), len(experts))] if shard.width else []
        stacks = {
            "gate_up": Linear([expert[:2] for expert in experts], held),
            "down": Linear([expert[2:] for expert in experts], held, dummy_gain=scope.dummy_output_gain),
        }
        if len(fp8 := [role for role, stack in stacks.items() if _is_fp8(scope, stack)]) == 1:
            stacks[fp8[0]] = stacks[fp8[0]]._replace(dequantised=True)  # The kernels take both in FP8, or neither.
        return stacks

    def weights_read(self, scope: Scope, tokens: int) -> Values:
        """If tokens choose uniformly. On average, a share of whole experts then reads like a slice of each."""
        shard = self.held(scope)
        width = len(shard.width) * len(shard.routed) // self.routed
        experts = self.shared + self.routed * (1 - (1 - self.top_k / self.routed) ** tokens)
        return Values(3 * experts * width * scope.hidden, self.routed * scope.hidden)

    def scratch_bytes(self, scope: Scope, step: StepSize) -> int:
        each = len(self.held(scope).width) * step.input_bytes + scope.hidden * step.value_bytes
        return step.tokens * ((self.top_k + self.shared) * each + 8 * self.routed)

    def routed_experts(self, scope: Scope) -> list[_Expert]:
        """Stored one by one, or fused into two tensors as transformers 5 can save them."""
        hidden, width, held, name = scope.hidden, self.width, self.held(scope).width, f"{scope.prefix}experts"
        gate = Part(f"{name}.gate_up_proj", (self.routed, 2 * width, hidden), held, range(hidden))
        experts = range(1 if scope.uniform_experts else self.routed)
        if not scope.inventory.holds(gate):
            return [self._expert(scope, f"experts.{expert}", width, held) for expert in experts]
        up = gate._replace(rows=range(width + held.start, width + held.stop))
        down = Part(f"{name}.down_proj", (self.routed, hidden, width), range(hidden), held)
        return [[part._replace(expert=(expert,)) for part in (gate, up, down)] for expert in experts]

    def _expert(self, scope: Scope, module: str, width: int, held: range) -> _Expert:
        name, hidden, every = scope.prefix + module, scope.hidden, range(scope.hidden)
        gate, up, down = self.projections
        return [
            Part(f"{name}.{gate}.weight", (width, hidden), held, every),
            Part(f"{name}.{up}.weight", (width, hidden), held, every),
            Part(f"{name}.{down}.weight", (hidden, width), every, held),
        ]


def _formats(scope: Scope, expert: _Expert) -> list[object]:
    return [encoding and encoding.format.name for encoding in map(scope.inventory.claim_projection, expert)]


def _is_fp8(scope: Scope, stack: Linear) -> bool:
    if not scope.inventory.has_format("fp8"):
        return False
    if not scope.inventory.stored:  # Matching every expert's name against the config's lists would slow `plan`.
        stack = stack._replace(matrices=stack.matrices[:1], held=[0])
    packing = scope.inventory.claim_linear(stack).packing()
    return packing is not None and packing.format == "fp8"


def read_top_k(config: Fields, candidates: int, key: str = "num_experts_per_tok") -> int:
    top_k = config.get(key, int)
    if top_k > candidates:
        raise config.refuse(key, f"a token has only {candidates} experts to choose from")
    return top_k


def read_shared_moe(config: Fields, renormalise: bool = True) -> Moe:
    """An MoE with shared experts, under DeepSeek's keys. `renormalise` is the default of `norm_topk_prob`."""
    config.require(moe_layer_freq=1)
    routed = config.get(config.spelling("n_routed_experts", "num_experts"), int)
    return Moe(
        routed,
        read_top_k(config, routed),
        config.get("moe_intermediate_size", int),
        renormalise=config.get("norm_topk_prob", bool, renormalise),
        shared=config.count("n_shared_experts", 1),
        scale=config.get("routed_scaling_factor", float, 1.0),
    )


def read_grouped_moe(config: Fields) -> Moe:
    """With DeepSeek-V3's router: sigmoid scores, a bias, and a choice among groups of experts."""
    config.require(scoring_func="sigmoid", topk_method="noaux_tc")
    moe = read_shared_moe(config)
    routed, groups, top_groups = moe.routed, config.get("n_group", int, 1), config.get("topk_group", int, 1)
    if groups > 1 and (routed % groups or routed < 2 * groups):
        raise config.refuse("n_group", f"it must divide n_routed_experts ({routed}) into groups of two or more")
    if top_groups > groups:
        raise config.refuse("topk_group", f"it must be at most n_group ({groups})")
    top_k = read_top_k(config, routed // groups * top_groups)
    return replace(moe, top_k=top_k, sigmoid=True, biased=True, groups=groups, top_groups=top_groups)


def moe_or_mlp(config: Fields, layer: int, moe: Moe) -> Moe | Mlp:
    """The first layers are dense, unless `mlp_layer_types` lists each. An MTP head always has experts."""
    if layer >= config.layers:
        return moe
    if "mlp_layer_types" in config.values:
        sparse = config.marks("mlp_layer_types", layer, "sparse", "dense")
    else:
        sparse = layer >= config.count("first_k_dense_replace", 1)
    return moe if sparse else Mlp(config.get("intermediate_size", int))
