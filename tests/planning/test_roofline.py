"""The roofline against figures worked out by hand."""

import pytest

from shardline.models.families import parse_model_spec
from shardline.planning.roofline import PeakRates, conversations_floor, floor
from shardline.planning.workloads import WORKLOADS, Conversations, Turn, find_workload
from tests.configs import BLOCK_FP8, GLM_5, LLAMA, QWEN3_MOE

H100 = PeakRates(bytes_per_second=3.05e12, flops=798e12, value_bytes=2, cache_bytes=2)


def test_a_conversation_prefills_each_token_once():
    spec, layer = parse_model_spec(LLAMA), 576 * (576 + 192 + 192 + 576 + 3 * 1536)

    def seconds(start, stop):
        return 2 * (2 * (stop - start) * layer + (stop**2 - start**2) * 9 * 128) / H100.flops

    assert conversations_floor(find_workload("turn"), spec, H100) == pytest.approx(1e3 * seconds(24600, 24900))
    agents = Conversations("agents", 100, [[Turn(0, 500, 1), Turn(1, 300, 1)]] * 3)
    assert conversations_floor(agents, spec, H100) == pytest.approx(seconds(0, 100) + 3 * seconds(100, 900))


@pytest.mark.parametrize(("stored", "weight_bytes"), [({}, 2), (BLOCK_FP8, 1)])
def test_a_dense_models_floors(stored, weight_bytes):
    spec, layer = parse_model_spec(LLAMA | stored), 576 * (576 + 192 + 192 + 576 + 3 * 1536)
    read = 2 * layer * weight_bytes + 49152 * 576 * 2 + 2 * (128 + 257 / 2) * 384 * 2
    assert floor(WORKLOADS["chat"], spec, H100) == pytest.approx(1e3 * read / H100.bytes_per_second)
    flops = 2 * (8192 * layer * weight_bytes + 8192**2 * 9 * 128)  # FP8 GEMMs count half.
    assert floor(WORKLOADS["prefill"], spec, H100) == pytest.approx(1e3 * flops / H100.flops)


def test_an_moe_reads_its_router_and_only_the_chosen_experts():
    layer = 2048 * (4096 + 512 + 512 + 4096 + 128 + 8 * 3 * 768) + (128 + 257 / 2) * 1024
    expected = 1e3 * 2 * (48 * layer + 151936 * 2048) / H100.bytes_per_second
    assert floor(WORKLOADS["chat"], parse_model_spec(QWEN3_MOE), H100) == pytest.approx(expected)


def test_a_sparse_model_reads_its_index_keys_and_only_the_chosen_rows():
    chat, long = (floor(WORKLOADS[name], parse_model_spec(GLM_5), H100) for name in ("chat", "long"))
    more_values = 78 * ((30000 - 128) * 128 + (2048 - 256) * 576)
    assert long - chat == pytest.approx(1e3 * 2 * more_values / H100.bytes_per_second, rel=0.01)
