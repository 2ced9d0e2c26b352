"""A rank's memory and work, summed over what its layers state."""

from collections import Counter
from collections.abc import Callable
from functools import lru_cache

from shardline.checkpoint.inventory import Inventory
from shardline.checkpoint.tensors import Linear, Plain
from shardline.models.sharding import Shard
from shardline.models.spec import LayerSpec, ModelSpec
from shardline.models.sublayer import Scope, Sublayer, Values

Ignored = Callable[[str], bool] | None  # Whether a quantised checkpoint leaves a module unquantised.


def total(spec: ModelSpec, values: Callable[[Sublayer], Values]) -> Values:
    """Over all sublayers but the MTP head's."""
    each = [[count * number for number in values(sublayer)] for sublayer, count in spec.sublayers.items()]
    return Values(*map(sum, zip(*each, strict=True)))


@lru_cache(1024)  # A search for remedies plans the same shards many times.
def weight_bytes(spec: ModelSpec, shard: Shard, value_bytes: int, drafts: bool, ignored: Ignored = None) -> int:
    """From the config alone, which does not say whether an MTP head has its own embedding and output head."""
    root = _root(spec, shard, ignored)
    declared = [(each, 1) for each in spec.tensors(root).values()]
    if drafts and spec.mtp:
        declared += [(each, 1) for each in spec.mtp.tensors(spec.layer_scope(root, len(spec.layers))).values()]
    for index, count in _distinct_layers(spec, drafts, ignored).items():
        layer = spec.built_layers(drafts)[index]
        declared += [(each, count) for each in _layer_tensors(layer, spec.layer_scope(root, index))]
    return sum(count * _bytes(each, root.inventory, value_bytes) for each, count in declared)


def _root(spec: ModelSpec, shard: Shard | None, ignored: Ignored) -> Scope:
    """Only a list of ignored modules can set one routed expert apart from the others."""
    return spec.scope(shard, Inventory(None, spec.quantization, ignored))._replace(uniform_experts=ignored is None)


def _bytes(tensor: Plain | Linear, inventory: Inventory, value_bytes: int) -> int:
    if isinstance(tensor, Plain):
        return tensor.bytes(value_bytes)
    # The distinct experts decide a stack's layout, and all of them its size.
    distinct = tensor._replace(held=tensor.held and sorted(set(tensor.held)))
    return inventory.claim_linear(distinct)._replace(linear=tensor).bytes(value_bytes)


def _layer_tensors(layer: LayerSpec, scope: Scope) -> list[Plain | Linear]:
    groups = (layer.norm_tensors(scope), layer.mixer.tensors(scope), layer.ffn.tensors(scope))
    return [each for tensors in groups for each in tensors.values()]


@lru_cache(8)
def _distinct_layers(spec: ModelSpec, drafts: bool, ignored: Ignored) -> Counter[int]:
    """The index of the first of each set of layers that are alike, formats included, and the size of the set."""
    root, firsts = _root(spec, None, ignored), dict[object, int]()

    def encodings(layer: LayerSpec, index: int) -> tuple[object, ...]:
        """Of a stack, only the first and the last expert's."""
        linears = [each for each in _layer_tensors(layer, spec.layer_scope(root, index)) if isinstance(each, Linear)]
        parts = ((part, each.quantisable) for each in linears for part in (*each.matrices[0], *each.matrices[-1]))
        return tuple((found := root.inventory.claim_projection(*each)) and found.scheme for each in parts)

    return Counter(
        firsts.setdefault((layer, spec.quantization and encodings(layer, index)), index)
        for index, layer in enumerate(spec.built_layers(drafts))
    )
