import pytest

from shardline.config.settings import Settings
from shardline.coordinator.cluster.capacity import Capacity, check_context, fit_capacity
from shardline.errors import ConfigError
from shardline.models.families import parse_model_spec
from shardline.v1.worker_pb2 import Loaded
from tests.configs import LLAMA

SPEC = parse_model_spec(LLAMA | {"max_position_embeddings": 1000})


def fit(capacities, windows=(0,), state_blocks=0, **flags) -> Capacity:
    groups = {"windows": windows, "state_blocks": state_blocks}
    loaded = [Loaded(capacity_blocks=blocks, device="cuda", **groups) for blocks in capacities]
    return fit_capacity(Settings("model", block_size=16, **flags), SPEC, loaded)


def test_the_tightest_rank_sets_the_pool_and_the_context_is_fitted_to_it():
    assert fit([500, 100]) == Capacity(100, 1000)
    assert fit([500, 10]) == Capacity(10, 160)
    assert fit([500], num_gpu_blocks_override=5) == Capacity(5, 80)
    assert fit([10], max_model_len=160) == Capacity(10, 160)


def test_a_state_takes_from_the_context_and_a_window_stops_taking():
    assert fit([30], state_blocks=20).max_model_len == 160
    assert fit([30], windows=(0, 33, 33)).max_model_len == (30 - 2 * 5) * 16
    assert fit([9], windows=(0, 33, 33)).max_model_len == 3 * 16
    assert fit([5], windows=(33,)).max_model_len == 1000


@pytest.mark.parametrize(
    ("capacities", "flags", "advice"),
    [
        ([10], {"max_model_len": 161}, "--max-model-len 160 or less"),
        ([20, 10], {"num_gpu_blocks_override": 11}, "Use 10 or less"),
        ([20, 0], {}, "raise --gpu-memory-utilization"),
        ([20], {"state_blocks": 20}, "raise --gpu-memory-utilization"),
        ([99], {"state_blocks": 20, "num_gpu_blocks_override": 20}, "Use 21 or more"),
        (
            [99],
            {"state_blocks": 20, "num_gpu_blocks_override": 30, "max_model_len": 161},
            "160 or less, or raise --num",
        ),
    ],
)
def test_what_memory_cannot_hold_is_refused_with_what_it_can(capacities, flags, advice):
    with pytest.raises(ConfigError, match=advice):
        fit(capacities, **flags)


@pytest.mark.parametrize(
    ("flags", "works"),
    [
        ({"max_model_len": 1001}, 1000),
        ({"max_model_len": 33, "num_gpu_blocks_override": 2}, 32),
        ({"max_model_len": 2000, "num_gpu_blocks_override": 2}, 32),
    ],
)
def test_a_context_known_not_to_fit_is_refused_before_loading(flags, works):
    with pytest.raises(ConfigError, match=f"--max-model-len {works} or less"):
        check_context(Settings("model", block_size=16, **flags), SPEC)
