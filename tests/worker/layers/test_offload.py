"""Offloaded experts give the same bits as resident ones."""

import pytest
import torch

from shardline.errors import ConfigError
from shardline.worker.layers import offload
from shardline.worker.loading import host_stack
from tests import fp8_checkpoints, w4_checkpoints
from tests.adapters import save_adapter
from tests.checkpoints import GEMMA4_MOE, save_random_checkpoint
from tests.e2e.reference import LOGPROB_TOLERANCE
from tests.kernels.cases import DEVICE, fused_ops
from tests.serving import full
from tests.worker import test_lora
from tests.worker.threaded_gang import TOKENS, ThreadedGang, expected_logprobs

NINE_LAYERS = {"num_hidden_layers": 9, "mlp_only_layers": [], "num_experts": 16}  # So it has two staging buffers.


@pytest.fixture(autouse=True)
def a_short_prompt_is_prefetched(monkeypatch):
    monkeypatch.setattr(offload, "_CHOICES_TO_PREFETCH", 3)


def assert_same_bits(folder, *sharding, offloaded=0.3, tokens=TOKENS[:24], chunks=(20, 3), **options):
    resident, gang = (ThreadedGang(folder, *sharding, offloaded=share, **options) for share in (0, offloaded))
    for chunk in chunks:
        assert torch.equal(gang.logprobs(tokens, chunk), resident.logprobs(tokens, chunk))
    assert all(pools.fetched_bytes for pools in gang.expert_pools)
    return gang


@pytest.mark.parametrize("sharding", [full((1,)), (3, "round_robin"), full((2,)), full((4, "linear"))], ids=str)
def test_room_for_a_quarter_of_the_experts(tmp_path, sharding):
    folder = save_random_checkpoint(tmp_path, "qwen3_moe", **NINE_LAYERS)
    gang = assert_same_bits(folder, *sharding, offloaded=0.75)
    for pools in gang.expert_pools:
        (pool,) = pools.offload.pools
        assert pool.buffers == 2 and pool.slots <= 9 * pool.stack.experts / 4
    assert (gang.logprobs(chunk=7) - expected_logprobs(folder)).abs().max() <= LOGPROB_TOLERANCE


def test_a_long_step_prefetches_all_but_the_last_layer_and_no_cached_expert(tmp_path):
    gang = ThreadedGang(save_random_checkpoint(tmp_path, "qwen3_moe", **NINE_LAYERS), offloaded=0.4)
    gang.logprobs(TOKENS[:1].repeat(20))  # One token over and over chooses few experts.
    (pools,) = gang.expert_pools
    *prefetched, last = (int(layer.cache.fetched) for layer in pools.layers.values())
    assert prefetched == [pools.offload.pools[0].absent] * 8 and last < prefetched[0]


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("glm_moe_dsa", {}),
        ("gpt_oss", {}),
        full("gemma4_text", GEMMA4_MOE),
        full("qwen3_5_moe_text", {}),
        full("qwen3_next", {}),
        full("minimax_m2", {}),
    ],
)
def test_shared_experts_biases_and_other_families(tmp_path, family, options):
    assert_same_bits(save_random_checkpoint(tmp_path, family, **options), 2)


@pytest.mark.parametrize("name", [full(name) for name in (*fp8_checkpoints.FORMATS, fp8_checkpoints.WHILE_LOADING)])
def test_each_fp8_format(tmp_path, name):
    saved = fp8_checkpoints.save_fp8_checkpoint(tmp_path, name, num_hidden_layers=3)
    assert_same_bits(saved.folder, quantization="fp8" if saved.flags else None, chunks=[20])


@pytest.mark.parametrize("name", [name if name == "awq" else full(name) for name in w4_checkpoints.FORMATS])
def test_each_4_bit_format(tmp_path, name):
    assert_same_bits(w4_checkpoints.save_w4_checkpoint(tmp_path, name, num_hidden_layers=3).folder, chunks=[20])


@pytest.mark.full
def test_layers_of_different_formats_and_random_weights(tmp_path):
    some = r"layers\.[12]\.mlp\..*_proj(\.weight)?$"
    saved = w4_checkpoints.save_w4_checkpoint(tmp_path, "nvfp4", quantised=some, num_hidden_layers=5)
    assert len(assert_same_bits(saved.folder).expert_pools[0].offload.pools) == 2
    assert_same_bits(saved.folder, dummy=True)


@pytest.mark.full
@pytest.mark.skipif(DEVICE.type != "cpu", reason="real servers do this on a GPU")
def test_through_the_interpreted_kernels(tmp_path):
    folder = save_random_checkpoint(tmp_path, "gpt_oss", num_hidden_layers=2)
    assert_same_bits(folder, tokens=TOKENS[:13], chunks=[12], ops=fused_ops())


@pytest.mark.full
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_adapters_of_experts_and_a_split_cache(tmp_path):
    base = save_random_checkpoint(tmp_path / "base", "deepseek_v32", num_hidden_layers=4)
    peft = save_adapter(tmp_path / "lora", base, r=4, target_modules=test_lora.MLA, **test_lora.EXPERTS)
    test_lora.assert_matches_peft(base, tmp_path / "lora", peft, [(2, None)], offloaded=0.4, cache_ranks=2)


def test_pinning_stops_before_the_host_is_full(tmp_path, monkeypatch):
    monkeypatch.setattr(host_stack, "free_host_bytes", lambda: 2**27)
    with pytest.raises(ConfigError, match=r"Only 0\.1 GiB of host memory is still free"):
        ThreadedGang(save_random_checkpoint(tmp_path, "qwen3_moe"), offloaded=0.3)
