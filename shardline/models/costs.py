"""A rank's memory and work, summed over what its layers state."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from functools import lru_cache

from shardline.checkpoint.formats import EncodedLinear, Format
from shardline.checkpoint.headers import SINGLE_FILE
from shardline.checkpoint.inventory import Inventory
from shardline.checkpoint.tensors import Linear, Plain
from shardline.models.draft import DraftSpec
from shardline.models.sharding import Shard, Stage
from shardline.models.spec import DTYPE_BYTES, LayerSpec, ModelSpec
from shardline.models.sublayer import Scope, Sublayer, Values


def total(spec: ModelSpec, values: Callable[[Sublayer], Values]) -> Values:
    """Over all sublayers but the MTP head's."""
    each = [[count * number for number in values(sublayer)] for sublayer, count in spec.sublayers.items()]
    return Values(*map(sum, zip(*each, strict=True)))


@lru_cache(1024)  # A search for remedies plans the same shards many times.
def weight_bytes(spec: ModelSpec, shard: Shard, value_bytes: int, drafts: bool) -> int:
    """From the config alone, which does not say whether an MTP head has its own embedding and output head."""
    root = sizing_root(spec, shard)
    declared = [(each, 1) for each in spec.tensors(root, drafts).values()]
    if drafts and spec.mtp and shard.stage.is_last:
        declared += [(each, 1) for each in spec.mtp.tensors(spec.mtp_scope(root)).values()]
    for index, count in _distinct_layers(spec, drafts, shard.stage).items():
        layer = spec.built_layers(drafts)[index]
        declared += [(each, count) for each in _layer_tensors(layer, spec.layer_scope(root, index))]
    if (tower := spec.tower) and shard.stage.is_first:
        declared += [(each, 1) for each in tower.tensors(root).values()]
        declared += [(each, tower.layers) for each in tower.layer_tensors(root, 0).values()]
    return sum(count * _bytes(each, root.inventory, value_bytes) for each, count in declared)


@lru_cache(1024)
def draft_bytes(draft: DraftSpec, rank: int, ranks: int, value_bytes: int, dummy: bool) -> int:
    """From the stored tensors where they are at hand, since no config says whether it has its own embedding."""
    model, stored = draft.model, not dummy and (draft.folder / SINGLE_FILE).exists()
    root = model.scope(model.shards(ranks)[rank], Inventory(draft.folder if stored else None, model.quantization))
    declared = list(draft.tensors(root).values())
    for index, layer in enumerate(model.layers):
        declared += (*_layer_tensors(layer, draft.layer_scope(root, index)), draft.kv_projection(root, index))
    return sum(_bytes(each, root.inventory, value_bytes) for each in declared)


def tower_working_bytes(spec: ModelSpec, shard: Shard, step_tokens: int, context: int, dtype: str) -> int:
    if spec.tower is None or not shard.stage.is_first:
        return 0
    return spec.tower.working_bytes(spec.scope(shard), step_tokens, context, DTYPE_BYTES[dtype])


def sizing_root(spec: ModelSpec, shard: Shard | None) -> Scope:
    """One routed expert stands for all, unless the quantisation config names some by their numbers."""
    rules = spec.quantization.rules if spec.quantization else ()
    numbered = any(rule.modules and rule.modules.names_single_experts for rule in rules)
    return spec.scope(shard)._replace(uniform_experts=not numbered)


def _bytes(tensor: Plain | Linear, inventory: Inventory, value_bytes: int) -> int:
    return (tensor if isinstance(tensor, Plain) else encode(tensor, inventory)).bytes(value_bytes)


def encode(linear: Linear, inventory: Inventory) -> EncodedLinear:
    """The distinct experts decide a stack's layout, and all of them its size."""
    distinct = linear._replace(held=linear.held and sorted(set(linear.held)))
    return inventory.claim_linear(distinct)._replace(linear=linear)


def weights_read(spec: ModelSpec, shard: Shard, tokens: int) -> dict[Format | None, float]:
    """The weights that a step is expected to read in the layers, by format. None is the model's dtype."""
    scope, read = spec.scope(shard), defaultdict[Format | None, float](float)
    for sublayer, count, dense, stacked in _sublayer_formats(spec, shard):
        quantisable, plain = sublayer.weights_read(scope, tokens)
        rest = quantisable - sum(weights for _, weights in dense)  # The chosen experts'.
        for form, weights in (*dense, (stacked, rest), (None, plain)):
            read[form] += count * weights
    return read


def head_format(spec: ModelSpec) -> Format | None:
    head = spec.tensors(root := spec.scope()).get("head")
    return _format(root, head) if isinstance(head, Linear) else None


@lru_cache(1024)
def _sublayer_formats(
    spec: ModelSpec, shard: Shard
) -> Sequence[tuple[Sublayer, int, list[tuple[Format | None, int]], Format | None]]:
    """Each distinct sublayer and its count, the format and size of its dense matrices, and its experts' format."""
    root, found = spec.scope(shard), []
    for index, count in _distinct_layers(spec, False, shard.stage).items():
        for sublayer in (spec.layers[index].mixer, spec.layers[index].ffn):
            tensors = sublayer.tensors(spec.layer_scope(root, index)).values()
            linears = [each for each in tensors if isinstance(each, Linear)]
            dense = [(_format(root, each), math.prod(each.shape)) for each in linears if each.held is None]
            stacked = next((_format(root, each) for each in linears if each.held is not None), None)
            found.append((sublayer, count, dense, stacked))
    return found


def _format(scope: Scope, linear: Linear) -> Format | None:
    encodings = [scope.inventory.claim_projection(part, linear.quantisable) for part in linear.matrices[0]]
    return encodings[0].format if encodings[0] and all(encodings) and not linear.dequantised else None


def _layer_tensors(layer: LayerSpec, scope: Scope) -> list[Plain | Linear]:
    groups = (layer.norm_tensors(scope), layer.mixer.tensors(scope), layer.ffn.tensors(scope))
    return [each for tensors in groups for each in tensors.values()]


def _distinct_layers(spec: ModelSpec, drafts: bool, stage: Stage) -> Counter[int]:
    """The index of one of each set of the stage's layers that are alike, and the size of the set."""
    return Counter(first_alike(spec, drafts)[stage.start : stage.stop])


@lru_cache(8)
def first_alike(spec: ModelSpec, drafts: bool) -> tuple[int, ...]:
    """For each layer, the index of the first that is like it, formats included."""
    root, firsts = sizing_root(spec, None), dict[object, int]()

    def encodings(layer: LayerSpec, index: int) -> tuple[object, ...]:
        """Of a stack, only the first and the last expert's."""
        linears = [each for each in _layer_tensors(layer, spec.layer_scope(root, index)) if isinstance(each, Linear)]
        parts = ((part, each.quantisable) for each in linears for part in (*each.matrices[0], *each.matrices[-1]))
        return tuple((found := root.inventory.claim_projection(*each)) and found.scheme for each in parts)

    return tuple(
        firsts.setdefault((layer, spec.quantization and encodings(layer, index)), index)
        for index, layer in enumerate(spec.built_layers(drafts))
    )
