"""How many experts are offloaded, as `plan` predicts it and as a worker chooses it."""

import json
import math
import random
import re

import pytest

from shardline.checkpoint.inventory import Inventory
from shardline.config.settings import Settings
from shardline.errors import ConfigError
from shardline.kernels.platform import Platform
from shardline.models.families import parse_model_spec
from shardline.models.offload import Stack, fit_offload, least_host_bytes
from shardline.system.host_memory import GIB, HostBudget
from shardline.worker.process import offloading
from tests.commands import invoke
from tests.configs import BLOCK_FP8, GLM_5, LLAMA, QWEN3_MOE
from tests.serving import full


@pytest.fixture
def plan(tmp_path):
    def plan(config, *flags):
        (tmp_path / "config.json").write_text(json.dumps(config))
        result = invoke(["plan", str(tmp_path), "--json", *map(str, flags)])
        return json.loads(result.stdout or "{}") | {"status": result.exit_code, "error": str(result.exception)}

    return plan


def test_pools_save_what_is_wanted_within_the_host_and_the_kernels_limits():
    draw = random.Random(0)
    for _ in range(300):
        experts = draw.randint(1, 40)
        kinds = [Stack(experts, size, 0.1, draw.choice([3 * experts, 2**31]), "") for size in (10, 17)]
        stacks = [(layer, draw.choice(kinds[: draw.randint(1, 2)])) for layer in range(draw.randint(1, 30))]
        wanted = draw.randint(1, sum(stack.bytes for _, stack in stacks))
        if (host := least_host_bytes(stacks, wanted)) is None:
            assert fit_offload(stacks, wanted, math.inf).saved_bytes < wanted
            continue
        offload = fit_offload(stacks, wanted, host)
        assert offload.saved_bytes >= wanted and offload.host_bytes <= host
        layers = [(layer, pool.stack) for pool in offload.pools for layer in pool.layers]
        assert len(set(layers)) == len(layers) and set(layers) <= set(stacks)
        assert all(pool.slots <= pool.stack.most_slots for pool in offload.pools)


def test_glm_5_fits_eight_l40s_with_a_terabyte(plan):
    planned = plan(GLM_5 | BLOCK_FP8, "--gpus", "8xL40S", "--host-memory", "1TB")
    rank = planned["ranks"][0]
    assert planned["status"] == 0 and planned["longest_context"] > 32768 and "Expert offload" in str(planned["notes"])
    assert rank["pinned"] == pytest.approx(75 * 257 * 3 * 6144 * 256, rel=0.001)
    if planned["tensor_parallel_size"] == 8:  # A token misses 8 in 256 of what is offloaded, at 25 GB/s.
        assert 1 < planned["speeds"][0]["floor"] / (rank["offloaded"] / 32 / 25e6) < 1.2


def test_a_host_that_is_too_small_is_told_by_how_much(plan):
    def with_host(gb):
        return plan(QWEN3_MOE, "--gpus", "L4", "--host-memory", f"{gb}GB")

    needed, lacking = map(int, re.search(r"takes (\d+) GB .* is 32: (\d+) GB too", with_host(32)["error"]).groups())
    assert needed == 32 + lacking and with_host(needed)["fits"] and not with_host(needed - 2)["fits"]
    assert f"--host-memory {needed}GB" in plan(QWEN3_MOE, "--gpus", "L4")["error"]


@pytest.mark.full
def test_the_host_that_is_suggested_leaves_a_useful_context(plan):
    flags = (GLM_5 | BLOCK_FP8, "--gpus", "8xL40S", "-tp", 8)
    (size,) = re.findall(r"--host-memory (\d+GB)", plan(*flags)["error"])
    assert plan(*flags, "--host-memory", size)["longest_context"] >= 4096


def test_it_turns_on_only_where_nothing_else_fits(plan):
    def offloaded(*flags):
        return plan(QWEN3_MOE | BLOCK_FP8, "--host-memory", "128GiB", "--gpus", *flags)["ranks"][0]["offloaded"] / GIB

    assert offloaded("L40S") == offloaded("L4", "--cpu-offload-gb", 0) == 0 < offloaded("L4")
    assert 10 <= offloaded("L40S", "--cpu-offload-gb", 10) < 10.25
    assert 25 < offloaded("L40S", "--cpu-offload-gb", 100) < 27  # All but two layers' room.


def test_it_is_a_remedy_for_a_long_context(plan):
    flags = ("--gpus", "A100-40GB", "--host-memory", "128GiB", "--max-model-len", "128K")
    config = QWEN3_MOE | BLOCK_FP8 | {"max_position_embeddings": 2**17}
    (remedy,) = (each["flags"] for each in plan(config, *flags)["remedies"] if "--cpu-offload-gb" in each["flags"])
    assert plan(config, *flags, *remedy)["longest_context"] == 2**17


@pytest.mark.parametrize(
    ("config", "flags", "message"),
    [
        (LLAMA, ["--cpu-offload-gb", 1], "this model has none"),
        (QWEN3_MOE, ["--cpu-offload-gb", -1], "--cpu-offload-gb is -1"),
        (QWEN3_MOE, ["--cpu-offload-gb", "nan"], "--cpu-offload-gb is nan"),
        full(QWEN3_MOE, ["--cpu-offload-gb", 40, "--host-memory", "32GB"], "the host has no room"),
        (QWEN3_MOE, ["--host-memory", 512], "such as 512GiB"),
    ],
)
def test_bad_flags(plan, config, flags, message):
    assert message in plan(config, "--gpus", "H100", *flags)["error"]


def test_a_worker_pins_within_its_budget_and_what_is_free(monkeypatch):
    spec, h100 = parse_model_spec(QWEN3_MOE | BLOCK_FP8), Platform("nvidia", "H100", 90)

    def choose(allowance, total, free):
        monkeypatch.setattr(offloading, "free_host_bytes", lambda: free * GIB)
        budget = HostBudget(1, total * GIB)
        found = offloading.find_offloading(Settings(""), spec, h100, 80 * GIB, allowance * GIB, 0, budget)
        offload = found and found.choose(Inventory(None, spec.quantization))
        assert budget.taken == (offload.host_bytes if offload else 0)
        return offload

    assert choose(40, 128, 128) is None
    assert choose(20, 128, 128).host_bytes > 27 * GIB > 20 * GIB > choose(20, 128, 32).host_bytes
    assert choose(20, 24, 24).saved_bytes > 11 * GIB
    with pytest.raises(ConfigError, match=r"Offloading experts would pin .* of the 12 GiB here"):
        choose(20, 12, 12)
