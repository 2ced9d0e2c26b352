"""Which of a model's matmuls a LoRA adapter can change, and which of its tensors belong to each.

A module is named as `3.self_attn.q_proj`, by its layer. Routed experts are `3.experts.7.up_proj`, or fused as
`3.experts.gate_up_proj`, and an adapter may have either form, whichever the checkpoint has.
"""

import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from functools import cache
from itertools import accumulate, groupby
from typing import NamedTuple

from shardline.checkpoint.headers import StoredTensor
from shardline.checkpoint.inventory import Inventory
from shardline.checkpoint.module_names import ModuleNames
from shardline.checkpoint.peft import MERGE_ADVICE, PeftAdapter, is_zero
from shardline.checkpoint.tensors import Linear, Part, Plain, Shape, Tensors
from shardline.errors import ConfigError
from shardline.models.moe import Moe
from shardline.models.sharding import Shard
from shardline.models.spec import ModelSpec

RANK_BLOCK = 16  # Kernels take this many ranks at a time, and a slot has room for a multiple of it.
ROUTED = "experts"  # As a target: all projections of the routed experts.
KV_UP = "self_attn.kv_b_proj"  # MLA's.

_ALIGNMENT = 64
_LAYER = re.compile(r"(?:(?:model|language_model|text_model)\.)*layers\.(\d+)\.(.+?)(?:\.weight)?")
_ROUTED = re.compile(r"(?:\w+\.)?experts(?:\.(0|[1-9][0-9]*))?(?:\.(\w+))?")
_MIXTRAL = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}
_PROJECTIONS = ("gate_proj", "up_proj", "down_proj", "gate_up_proj")
_ROLES = re.compile(r"qkv|qkvz|ba|q_up|kv_up|index_weights|output|router|(shared_|parallel_)?(gate_up|down)")


class Source(NamedTuple):
    """Where an adapter may have a Part's factors."""

    module: str
    shape: Shape  # Of the base weights: [(experts,) outputs, inputs]. A Part may not know how many experts there are.
    rows: range
    expert: int = 0


class Target(NamedTuple):
    """A matmul that has room in every slot."""

    matrices: Mapping[int, list[Part]]  # By their places in a stack. A dense matmul's is 0.
    segments: list[int]  # How many parts in a row share an A.

    @property
    def inputs(self) -> int:
        return len(self._parts[0].columns)

    @property
    def edges(self) -> tuple[int, ...]:
        """Where each segment's outputs end."""
        ends = list(accumulate(len(part.rows) for part in self._parts))
        return tuple(ends[count - 1] for count in accumulate(self.segments))

    @property
    def widths(self) -> tuple[int, int]:
        """The values of A and of B for one rank of an adapter."""
        return len(self.matrices) * len(self.segments) * self.inputs, len(self.matrices) * self.edges[-1]

    @property
    def padded_widths(self) -> list[int]:
        """Kernels are compiled for aligned pointers."""
        return [width + -width % _ALIGNMENT for width in self.widths]

    @property
    def _parts(self) -> list[Part]:
        return next(iter(self.matrices.values()))


class Factors(NamedTuple):
    """One module's. Of fused experts, each has a run of A's rows, but their columns of B are interleaved."""

    name: str  # A's.
    a: StoredTensor
    b: StoredTensor
    rank: int
    scale: float


def module_of(name: str) -> str | None:
    """From the name of a weight or of a trained module. None outside the text model's layers."""
    if not (match := _LAYER.fullmatch(name)):
        return None
    if routed := _ROUTED.fullmatch(match[2]):
        return ".".join(filter(None, (match[1], ROUTED, routed[1], _MIXTRAL.get(routed[2], routed[2]))))
    return f"{match[1]}.{match[2].replace('block_sparse_moe.', 'mlp.')}"


def kind_of(module: str) -> str:
    """Its name as a target."""
    kind = module.partition(".")[2]
    return ROUTED if kind.startswith(f"{ROUTED}.") else kind


def is_costly(kind: str) -> bool:
    """Whether room for it slows every adapted step: with an unfused MoE, or with MLA absorbed even for prompts."""
    return kind == KV_UP or bool(re.search(r"expert|router|\.gate$", kind))


@cache
def is_targeted(kind: str, targets: frozenset[str]) -> bool:
    spellings = [f"{ROUTED}.{name}" for name in (*_PROJECTIONS, *_MIXTRAL)] if kind == ROUTED else [kind]
    return any(map(ModuleNames(targets).match, spellings))


def sources(part: Part, position: int) -> Iterator[Source]:
    """`position` is the part's in its matrix: 1 for an up projection."""
    if (module := module_of(part.name)) is None:
        return
    yield Source(module, part.shape, part.rows, *part.expert)
    if kind_of(module) != ROUTED or part.rows.step > 1:  # Interleaved gates and ups exist only fused.
        return
    (outputs, inputs), experts = part.shape[-2:], f"{module.partition('.')[0]}.{ROUTED}"
    is_down, start, stop = module.endswith("down_proj"), part.rows.start, part.rows.stop
    if part.expert:
        width, name = (outputs, "down_proj") if is_down else (outputs // 2, _PROJECTIONS[position])
        rows = range(start - position * width, stop - position * width)
        yield Source(f"{experts}.{part.expert[0]}.{name}", (width, inputs), rows)
    else:
        name = "down_proj" if is_down else "gate_up_proj"
        rows = range(start + position * outputs, stop + position * outputs)
        yield Source(f"{experts}.{name}", (0, outputs * (2 - is_down), inputs), rows, int(module.split(".")[2]))


def find_targets(tensors: Tensors, targets: frozenset[str]) -> dict[str, Target]:
    """Of one sublayer, by role. A gate-up projection and its down projection come together."""

    def is_wanted(parts: list[Part]) -> bool:
        return any((module := module_of(part.name)) and is_targeted(kind_of(module), targets) for part in parts)

    linears, found = _linears(tensors), {}
    for role, linear in linears.items():
        twin = role.replace("gate_up", "down") if role.endswith("gate_up") else role.replace("down", "gate_up")
        both = linear.matrices, linears.get(twin, linear).matrices
        held = enumerate((0,) if linear.held is None else linear.held)
        matrices = {place: both[0][index] for place, index in held if is_wanted(both[0][index] + both[1][index])}
        if matrices and all(linear.shape):
            parts = linear.matrices[0]
            runs = [len(list(run)) for _, run in groupby(parts, lambda part: part.name)]
            found[role] = Target(matrices, runs if linear.held is None else [1] * len(parts))
    return found


def slot_ranks(max_lora_rank: int) -> int:
    return -(-max_lora_rank // RANK_BLOCK) * RANK_BLOCK


def slot_values(spec: ModelSpec, shard: Shard, targets: Collection[str], max_lora_rank: int) -> int:
    """What one slot holds on a rank."""
    scope = spec.layer_scope(spec.scope(shard, Inventory()), 0)._replace(uniform_experts=True)
    own = Counter(spec.layers[index] for index in shard.stage.indices(len(spec.layers)))
    return slot_ranks(max_lora_rank) * sum(
        count * sum(target.padded_widths)
        for layer, count in own.items()
        for sublayer in (layer.mixer, layer.ffn)
        for target in find_targets(sublayer.tensors(scope), frozenset(targets)).values()
    )


class Adaptable:
    """The modules of a whole model that adapters may change."""

    def __init__(self, spec: ModelSpec) -> None:
        self._spec, self._shapes = spec, dict[str, Shape]()
        root = spec.scope(inventory=Inventory())
        for index, layer in enumerate(spec.layers):
            scope = spec.layer_scope(root, index)._replace(uniform_experts=True)
            for linear in (each for sub in (layer.mixer, layer.ffn) for each in _linears(sub.tensors(scope)).values()):
                found = (sources(part, at) for parts in linear.matrices for at, part in enumerate(parts))
                self._shapes |= {source.module: source.shape for each in found for source in each}
        self.kinds = set(map(kind_of, self._shapes))

    def match(self, adapter: PeftAdapter) -> dict[str, Factors]:
        """Its factors by module. Raises ConfigError unless every tensor has a place or changes nothing."""
        matched, forms = {}, dict[str, bool]()
        unserved = {module.removeprefix("model.") for module in self._spec.skipped}
        for path, (name, a, b) in adapter.pairs.items():
            if (outermost := path.removeprefix("model.").partition(".")[0]) in unserved:
                continue
            if self._spec.tower and outermost in self._spec.tower.modules:
                if is_zero(b):  # As PEFT initialises it, and as training on text leaves it.
                    continue
                reason = "adapters do not apply to a vision tower, and this one's lora_B is not zero"
                raise adapter.unused(name, f"{reason}. For text alone, pass --language-model-only. {MERGE_ADVICE}")
            module, shape, paths = self._locate(path, a, b)
            if shape is None:
                reason = "adapters apply to the attention, MLPs and experts of this model's text layers"
                raise adapter.unused(name, f"{reason}. Check that it was trained on this model. {MERGE_ADVICE}")
            is_fused = len(shape) == 3
            mixes_forms = kind_of(module) == ROUTED and forms.setdefault(module.partition(".")[0], is_fused) != is_fused
            if module in matched or mixes_forms:
                raise adapter.unused(name, "other tensors are for the same weights. Save the adapter again.")
            rank, scale = adapter.rank_and_scale(*paths)
            ranks = rank * (shape[0] if is_fused else 1)
            if (a.shape, b.shape) != ((ranks, shape[-1]), (shape[-2], ranks)):
                raise ConfigError(
                    f"The tensor {name} of {adapter.folder} and its lora_B have the shapes {list(a.shape)} and "
                    f"{list(b.shape)}, but with rank {rank} this model needs {[ranks, shape[-1]]} and "
                    f"{[shape[-2], ranks]}. Check that it was trained on this model."
                )
            matched[module] = Factors(name, a, b, rank, scale)
        if not matched:
            raise ConfigError(f"The adapter in {adapter.folder} changes none of the text layers. {MERGE_ADVICE}")
        return matched

    def _locate(self, path: str, a: StoredTensor, b: StoredTensor) -> tuple[str, Shape | None, tuple[str, ...]]:
        """A trained module's name here, its weights' shape if it exists, and the paths that PEFT's patterns may see."""
        path = path.removesuffix(".base_layer")
        if (module := module_of(path)) is None:
            return path, None, ()
        layer, kind, *rest = module.split(".")
        moe = self._spec.layers[int(layer)].ffn if int(layer) < len(self._spec.layers) else None
        if kind != ROUTED or not isinstance(moe, Moe):
            return module, self._shapes.get(module), (path, f"{path}.weight")
        if rest:  # Expert 0 stands for all.
            exists = len(rest) == 2 and int(rest[0]) < moe.routed
            return module, self._shapes.get(f"{layer}.{ROUTED}.0.{rest[1]}") if exists else None, (path,)
        # PEFT nests a wrapper for each parameter, so only the shape says which this one is for.
        is_gate_up = (*a.shape[1:], *b.shape[:1]) == (self._spec.hidden, 2 * moe.width)
        name = "gate_up_proj" if is_gate_up else "down_proj"
        return f"{module}.{name}", (moe.routed, *self._shapes[f"{module}.{name}"][1:]), (f"{path}.{name}",)


def _linears(tensors: Tensors) -> dict[str, Linear]:
    linears = {}
    for role, each in tensors.items():
        if isinstance(each, Plain) and role == "router":
            (inputs,) = each.columns
            parts = [Part(name, (rows, inputs), held, range(inputs)) for name, (rows, held) in each.sources.items()]
            linears[role] = Linear([parts])
        elif isinstance(each, Linear) and _ROLES.fullmatch(role):
            linears[role] = each
    return linears
