"""The flags, where gangs go, and what makes a job the same job."""

import random
import shlex
import shutil
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest

from shardline.batch import generate, submit
from shardline.batch.identity import job_identity
from shardline.batch.options import Options, settings_flags
from shardline.batch.placement import gang_shapes
from shardline.cli.command_line import parse_settings
from shardline.config.flags import flag_of
from shardline.config.settings import Settings
from shardline.errors import ConfigError
from tests.checkpoints import smollm2_folder
from tests.commands import invoke


def test_settings_survive_the_command_line_but_for_secrets(monkeypatch):
    for name in ("SHARDLINE_API_KEY", "VLLM_API_KEY"):
        monkeypatch.delenv(name, raising=False)
    given = {
        "hf_overrides": {"a": {"b": "c d"}},
        "served_model_name": ["-x", "y=z"],
        "chat_template": "{{ '$(x)' }}\n",
        "enable_prefix_caching": False,
        "enforce_eager": True,
        "max_model_len": 4096,
        "gpu_memory_utilization": 0.5,
        "tensor_parallel_size": 3,
    }
    flags = settings_flags(Settings("-m", api_key=["secret"], join_token="secret", **given))
    assert parse_settings([*flags, "--", "-m"]) == Settings("-m", **given)


@pytest.mark.parametrize(
    ("settings", "options", "message"),
    [
        ({}, {"max_tokens": 0}, "--max-tokens is 0"),
        ({}, {"temperature": float("nan")}, "--temperature is nan"),
        ({}, {"concurrency": 0}, "--concurrency is 0"),
        ({"dtype": "float16"}, {"endpoint": "127.0.0.1:1"}, "--dtype has no effect with --endpoint"),
        ({"device": "gpu"}, {}, "--device is 'gpu'"),
        ({"served_model_name": "name"}, {}, "must be a list"),
        ({"api_key": ["a\nb"]}, {}, "header cannot carry"),
    ],
)
def test_bad_options_are_refused(settings, options, message):
    with pytest.raises(ConfigError, match=message):
        Options(Settings("m", **settings), **options)


@pytest.mark.parametrize(
    ("nodes", "ranks", "replicas", "shapes"),
    [
        ([0, 2, 8], 8, 1, [[8]]),
        ([8, 8], 16, 1, [[8, 8]]),
        ([4, 4, 4], 6, 2, [[4, 2], [4, 2]]),
        ([8, 8], 3, 5, [[3], [3], [3], [3], [2, 1]]),
        ([0], 4, 2, [[4], [4]]),
        ([0, 4], 8, 1, [[4, 4]]),
    ],
)
def test_gangs_span_few_nodes(nodes, ranks, replicas, shapes):
    assert gang_shapes(nodes, ranks, replicas) == shapes


@pytest.mark.parametrize(
    ("nodes", "shapes"),
    [([6, 6], [[4, 4]]), ([8, 4], [[8]]), ([6, 2], [[6, 2]]), ([2] * 4, [[2] * 4]), ([6], [[4, 4]])],
)
def test_a_stage_stays_on_one_node_if_all_can(nodes, shapes):
    assert gang_shapes(nodes, 8, 1, stages=2) == shapes


def test_gangs_that_the_cluster_has_room_for_fit_its_nodes():
    def fits(bundles, free):
        return not bundles or any(
            fits(bundles[1:], [*free[:index], size - bundles[0], *free[index + 1 :]])
            for index, size in enumerate(free)
            if size >= bundles[0]
        )

    draw = random.Random(0)
    for _ in range(300):
        nodes = [draw.randint(1, 8) for _ in range(draw.randint(1, 4))]
        ranks = draw.randint(1, sum(nodes))
        shapes = gang_shapes(nodes, ranks, sum(nodes) // ranks)
        assert {sum(shape) for shape in shapes} == {ranks}
        assert fits(sorted((size for shape in shapes for size in shape), reverse=True), nodes)


def test_a_job_is_known_by_what_decides_its_results(tmp_path):
    def identity(folder="model", max_tokens=None, **settings):
        return job_identity(Options(Settings(str(tmp_path / folder), **settings), max_tokens), "input")

    (tmp_path / "model").mkdir()
    shutil.copy(smollm2_folder() / "config.json", tmp_path / "model")
    (tmp_path / "model" / "model.safetensors").write_bytes(bytes(2**22))
    shutil.copytree(tmp_path / "model", tmp_path / "moved")
    (template := tmp_path / "template.jinja").write_text("a")
    first, templated = identity(), identity(chat_template=str(template))
    assert first == identity("moved", tensor_parallel_size=3, data_parallel_size=2, max_num_seqs=8)
    template.write_text("b")
    (tmp_path / "moved" / "model.safetensors").write_bytes(bytes(2**21) + b"x" * 2**17 + bytes(2**21 - 2**17))
    others = [identity("moved"), identity(max_tokens=5), identity(quantization="fp8"), templated]
    assert first not in others
    assert templated != identity(chat_template=str(template))
    for name, value in {
        "default_chat_template_kwargs": {"enable_thinking": False},
        "generation_config": "vllm",
        "override_generation_config": {"top_k": 5},
        "seed": 0,
        "tool_call_parser": "hermes",
        "reasoning_parser": "none",
        "exclude_tools_when_tool_choice_none": True,
    }.items():
        assert identity(**{name: value}) == {**first, flag_of(name): value}
    (defaults := tmp_path / "generation_config.json").write_text('{"top_k": 5}')
    before = identity(generation_config=str(tmp_path))
    defaults.write_text('{"top_k": 6}')
    assert before != identity(generation_config=str(tmp_path))


def test_a_config_file_is_handed_on_as_flags_without_its_secrets(tmp_path, monkeypatch):
    for name in ("SHARDLINE_API_KEY", "VLLM_API_KEY", "HF_TOKEN"):
        monkeypatch.setenv(name, "")
    (config := tmp_path / "serve.yaml").write_text(
        "model: org/m\napi-key: hunter2\nhf-token: hunter3\nport: 9\nseed: 0\nreasoning_parser: qwen3\n"
        "default-chat-template-kwargs: {enable_thinking: false}\noverride-generation-config: {top_k: 5}\n"
    )
    commands = []
    monkeypatch.setattr("signal.signal", lambda *_: None)
    monkeypatch.setattr(sys.modules["shardline.cli.batch"], "configure_logging", lambda _: None)
    monkeypatch.setattr(submit, "submit_job", lambda _, *job: commands.append(submit.entrypoint(*job)) or 0)
    result = invoke(["batch", "--config", str(config), "-i", "a", "-o", "b", "--address", "unused"])
    assert result.exit_code == 0, result.exception
    assert "hunter" not in commands[0] and "serve.yaml" not in commands[0]
    flags = [word for word in shlex.split(commands[0])[3:] if not word.startswith(("--input=", "--output="))]
    assert parse_settings(flags) == replace(parse_settings(["--config", str(config)]), api_key=[], port=Settings.port)


def test_generate_takes_an_endpoints_key_from_the_environment(monkeypatch):
    stand_in = SimpleNamespace(answer_dataset=lambda dataset, options: options.server().api_key)
    monkeypatch.setitem(sys.modules, "shardline.batch.dataset", stand_in)
    monkeypatch.setenv("SHARDLINE_API_KEY", "first second")
    assert generate(None, "m", endpoint="127.0.0.1:1") == "first"
    assert generate(None, "m", endpoint="127.0.0.1:1", api_key=["given"]) == "given"
