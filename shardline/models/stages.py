"""Cutting a model's layers into pipeline stages of about equal cost."""

from functools import lru_cache
from itertools import accumulate, pairwise

from shardline.errors import ConfigError
from shardline.models.mla import Mla
from shardline.models.sharding import Stage
from shardline.models.spec import LayerSpec, ModelSpec

# A stage's cost is the weights that a decode step of this size reads. Such a step chooses most experts, so the same
# cuts also balance memory.
_TOKENS = 64


@lru_cache(64)
def cut_stages(spec: ModelSpec, count: int, drafts: bool) -> tuple[Stage, ...]:
    """The cuts whose costliest stage costs least. The last stage also runs the output head and the MTP head."""
    layers = len(spec.layers)
    if count == 1:
        return (Stage(),)
    if count > layers:
        raise ConfigError(f"--pipeline-parallel-size is {count}, but the model has {layers} layers. Use at most that.")
    sums = [0.0, *accumulate(_layer_costs(spec, drafts))]
    # By the number of layers dealt out so far: the stages' costs, highest first, and their edges.
    best: dict[int, tuple[list[float], list[int]]] = {0: ([], [0])}
    for stage in range(count):
        best = {
            stop: min(
                (sorted([*costs, sums[stop] - sums[start]], reverse=True), [*edges, stop])
                for start, (costs, edges) in best.items()
                if start < stop
            )
            for stop in range(stage + 1, layers + 1)
        }
    return tuple(Stage(start, stop if stop < layers else None) for start, stop in pairwise(best[layers][1]))


def shared_top_k(spec: ModelSpec, cut: int | None) -> int:
    """The keys a token that the layers after a cut take from an indexer before it."""
    mixer = spec.layers[cut].mixer if cut else None
    return mixer.top_k if isinstance(mixer, Mla) and not mixer.indexer else 0


def _layer_costs(spec: ModelSpec, drafts: bool) -> list[float]:
    scope = spec.scope()
    weight_bytes = min(each.weight_bytes for each in spec.quantization.formats) if spec.quantization else 2

    def cost(layer: LayerSpec) -> float:
        return sum(each.weights_read(scope, _TOKENS).bytes(weight_bytes, 2) for each in (layer.mixer, layer.ffn))

    by_kind = {layer: cost(layer) for layer in set(spec.built_layers(drafts))}
    costs = [by_kind[layer] for layer in spec.layers]
    costs[-1] += (1 + drafts) * 2 * spec.vocab * spec.hidden + sum(by_kind[each] for each in spec.draft_layers[:drafts])
    return costs
