"""Cutting a model's layers into pipeline stages of about equal cost."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate, pairwise

from shardline.errors import ConfigError
from shardline.models.mla import Mla
from shardline.models.sharding import Shard, Stage
from shardline.models.spec import LayerSpec, ModelSpec

# A stage's cost is the weights that a decode step of this size reads. Such a step chooses most experts, so the same
# cuts also balance memory.
_TOKENS = 64


def check_stages(spec: ModelSpec, count: int) -> None:
    if count > (layers := len(spec.layers)):
        raise ConfigError(f"--pipeline-parallel-size is {count}, but the model has {layers} layers. Use at most that.")
    if count > (most := max(1, layers + 1 - _least_first_layers(spec))):
        raise ConfigError(
            f"--pipeline-parallel-size is {count}, but the first stage must hold all layers that the vision tower "
            f"adds to. Use at most {most}, or pass --language-model-only."
        )


def _least_first_layers(spec: ModelSpec) -> int:
    """The first stage has the vision tower, and so the layers that DeepStack adds to."""
    return max(1, spec.tower.outputs - 1) if spec.tower else 1


@lru_cache(64)
def cut_stages(spec: ModelSpec, count: int, drafts: bool) -> tuple[Stage, ...]:
    """The cuts whose costliest stage costs least. The last stage also runs the output head and any drafting."""
    layers = len(spec.layers)
    if count == 1:
        return (Stage(),)
    check_stages(spec, count)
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
            for stop in range(stage + _least_first_layers(spec), layers + 1)
        }
    return tuple(Stage(start, stop if stop < layers else None) for start, stop in pairwise(best[layers][1]))


def describe_stages(spec: ModelSpec, shards: Sequence[Shard]) -> str:
    """`shards` are those of a whole gang."""

    def span(run: range) -> str:
        return f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0])

    size, stages = shards[0].ranks, []
    for first in range(0, len(shards), size):
        layers, ranks = shards[first].stage.indices(len(spec.layers)), range(first, first + size)
        stages.append(f"{span(layers)} on rank{'s' * (size > 1)} {span(ranks)}")
    return f"Pipeline stages: layers {', '.join(stages)}."


def shared_top_k(spec: ModelSpec, cut: int | None) -> int:
    """The keys a token that the layers after a cut take from an indexer before it."""
    mixer = spec.layers[cut].mixer if cut else None
    return mixer.top_k if isinstance(mixer, Mla) and not mixer.indexer else 0


def taps_before(spec: ModelSpec, cut: int | None) -> list[int]:
    """The places, among a draft model's features, of those that the layers before a cut give."""
    return [place for place, layer in enumerate(spec.draft.taps) if layer < cut] if spec.draft and cut else []


def _layer_costs(spec: ModelSpec, drafts: bool) -> list[float]:
    scope = spec.scope()
    weight_bytes = min(each.weight_bytes for each in spec.quantization.formats) if spec.quantization else 2

    def cost(layer: LayerSpec) -> float:
        return sum(each.weights_read(scope, _TOKENS).bytes(weight_bytes, 2) for each in (layer.mixer, layer.ffn))

    by_kind = {layer: cost(layer) for layer in set(spec.layers)}
    costs = [by_kind[layer] for layer in spec.layers]
    drafting = spec.cached_layers(drafts)[len(spec.layers) :]
    costs[-1] += (1 + bool(drafting)) * 2 * spec.vocab * spec.hidden + sum(map(cost, drafting))
    return costs
