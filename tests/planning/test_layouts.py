"""How `shardline plan` cuts stages, and chooses among layouts."""

import shlex
from itertools import combinations, pairwise

import pytest

from shardline.models.families import parse_model_spec
from shardline.models.sharding import Stage
from shardline.models.stages import _layer_costs, cut_stages
from tests.configs import BLOCK_FP8, GLM_5, LLAMA, QWEN3_MOE
from tests.planning.test_plan import LLAMA_70B, plan, run  # noqa: F401
from tests.serving import full

# ruff: noqa: F811
GLM_5_FP8 = GLM_5 | BLOCK_FP8


def test_stages_are_cut_by_cost_and_not_by_count():
    # GLM-5's first three layers have no experts, and its draft head is one more layer.
    spec = parse_model_spec(GLM_5_FP8)
    assert cut_stages(spec, 2, False) == (Stage(0, 41), Stage(41, None))
    assert _layer_costs(spec, True)[-1] > 2 * _layer_costs(spec, True)[-2]
    spec = parse_model_spec(LLAMA | {"num_hidden_layers": 30})  # Its output head costs several layers.
    costs, cuts = _layer_costs(spec, False), cut_stages(spec, 3, False)
    least = min(max(sum(costs[a:b]) for a, b in pairwise((0, *edges, None))) for edges in combinations(range(1, 30), 2))
    assert max(sum(costs[start:stop]) for start, stop in cuts) == pytest.approx(least)


def test_the_stages_hold_the_model_and_its_cache_once(plan):
    (whole,), stages = (plan(LLAMA_70B, "--gpus", "4xH200", "-tp", 1, "-pp", pp)["ranks"] for pp in (1, 4))
    assert sum(rank["kv_per_token"] for rank in stages) == whole["kv_per_token"]
    assert sum(rank["weights"] for rank in stages) == pytest.approx(whole["weights"], rel=1e-5)


def test_stages_speed_up_a_long_prompt_but_not_a_chat(plan):
    one, four = (plan(LLAMA_70B, "--gpus", "4xB200", "-tp", 1, "-pp", pp)["speeds"] for pp in (1, 4))
    assert four[0]["floor"] == pytest.approx(one[0]["floor"]) and four[0]["predicted"] > one[0]["predicted"]
    assert one[1]["predicted"] / 4 < four[1]["predicted"] < one[1]["predicted"] / 3


@pytest.mark.parametrize(
    ("config", "flags", "best"),
    [
        (LLAMA, "--gpus 8xL40S", "-tp 1 -dp 8"),
        (LLAMA, "--gpus 8xL40S -dp 8", "-tp 1 -dp 8"),
        (LLAMA, "--gpus 8xL40S --runner pooling", "-tp 1 -dp 8"),
        (LLAMA_70B, "--gpus 8xH100 --runner pooling", "-tp 2 -dp 4"),
        (LLAMA_70B, "--gpus 8xH100", "-tp 8"),
        full(LLAMA_70B, "--gpus 8xH100 -pp 4", "-tp 2 -pp 4"),
        (LLAMA_70B, "--gpus 8xH100 --hosts 2", "-tp 4 -dp 2"),
        (LLAMA_70B, "--gpus 8xH100 --hosts 2 -dp 1", "-tp 4 -pp 2"),
        full(LLAMA_70B, "--gpus 8xGB200", "-tp 8"),
        full(LLAMA_70B, "--gpus 8xH100 --gpu-link pcie -dp 1", "-tp 2 -pp 4"),
        (LLAMA_70B, "--gpus 8x48GB", "-tp 8"),
        full(GLM_5_FP8, "--gpus 16xH100", "-tp 8 -pp 2"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_best_layout_follows_the_links(plan, config, flags, best):
    assert " ".join(plan(config, *flags.split())["layouts"][0]["flags"]) == best


@pytest.mark.full
def test_glm_5_fits_eight_l40s_with_a_terabyte_and_is_told_what_a_smaller_host_lacks(run, plan):
    printed = run(GLM_5_FP8, "--gpus", "8xL40S", "--host-memory", "1TB")
    assert printed.exit_code == 0 and "-tp 4 -pp 2, offloading" in printed.stdout
    _, command, _, *flags = shlex.split(printed.stdout.splitlines()[-1])
    again = plan(GLM_5_FP8, "--gpus", "8xL40S", "--host-memory", "1TB", *flags)
    assert (command, flags) == ("serve", ["-tp", "8", "-dcp", "8"]) and again["fits"] and again["ranks"][0]["offloaded"]
    assert f"Best ({again['speeds'][0]['predicted']:.0f} ms a token" in printed.stdout
    assert "GB too little" in str(run(GLM_5_FP8, "--gpus", "8xL40S", "--host-memory", "256GB").exception)


@pytest.mark.full
def test_a_layout_that_fits_takes_the_place_of_one_that_does_not(plan):
    flags = ("--gpus", "8xH200", "--max-model-len", "2m", "--hf-overrides.max_position_embeddings", 2_000_000)
    assert not plan(GLM_5_FP8, *flags, "-tp", 8)["fits"]
    chosen = plan(GLM_5_FP8, *flags)
    assert chosen["fits"] and chosen["kv_tokens"] == chosen["layouts"][0]["kv_tokens"] >= 2_000_000


@pytest.mark.parametrize(
    ("flags", "kept"),
    [
        ("-dcp 16", {"-dcp": 16}),
        full("-dcp 2", {"-dcp": 2}),
        full("-dcp 1", {"-dcp": 1}),
        ("-pp 2 -dcp 4", {"-pp": 2, "-dcp": 4}),
        full("-dp 1 -pp 4", {"-dp": 1, "-pp": 4}),
        ("-dp 16 -ep", {"-tp": 16, "-dcp": 16}),
        ("-dp 16 -ep -dcp 4", {"-tp": 16, "-dcp": 4}),
        ("-dp 16 -ep -dcp 1", {"-tp": 16, "-dcp": 1}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_every_layout_keeps_the_sizes_that_were_given(plan, flags, kept):
    planned = plan(GLM_5_FP8, "--gpus", "16xH100", *flags.split())
    assert planned["decode_context_parallel_size"] == kept.get("-dcp", 1)
    for words in (*(layout["flags"] for layout in planned["layouts"]), shlex.split(planned["commands"][0])):
        assert {flag: int(dict(pairwise(words)).get(flag, 1)) for flag in kept} == kept


def test_the_commands_keep_the_flags_and_show_no_key(plan, tmp_path):
    flags = ("--served-model-name", "it's mine", "--api-key", "hunter2", "--network-gbps", 10)
    planned = plan(QWEN3_MOE, "--gpus", "16xH100", "-pp", 1, "-dp", 2, *flags)
    coordinator, worker = planned["commands"]
    assert "hunter2" not in str(planned) and "SHARDLINE_API_KEY" in str(planned["notes"])
    expected = ["coordinator", str(tmp_path), "-tp", "8", "--served-model-name=it's mine", "--worker-host", "0.0.0.0"]
    assert shlex.split(coordinator)[1:] == expected and worker.startswith("shardline worker")
