import json
import re
import shlex
import signal
import subprocess
from dataclasses import fields
from importlib.metadata import version
from pathlib import Path

import pytest

from shardline.cli import COMMANDS, run
from shardline.config.flags import flag_of
from shardline.config.settings import COORDINATOR_ONLY, Settings
from shardline.config.values import parse_token_count
from shardline.errors import ConfigError
from tests.commands import invoke
from tests.serving import SHARDLINE


@pytest.fixture
def parse(monkeypatch):
    served = []
    monkeypatch.setattr("shardline.coordinator.serve.run", lambda settings, own_workers: served.append(settings))
    monkeypatch.setattr(signal, "signal", lambda *_: None)

    def parse(flags: str) -> Settings:
        run(["serve", "org/model", *shlex.split(flags)])
        return served.pop()

    return parse


def test_every_setting_has_a_flag_with_the_same_default(parse):
    listed = set(re.findall(r"^  (--[\w-]+)", invoke(["serve", "--help"]).stdout, re.M)) - {"--config"}
    assert listed == {flag_of(field.name) for field in fields(Settings)[1:] if field.name not in COORDINATOR_ONLY}
    assert parse("") == parse("--max-model-len auto") == Settings("org/model")


def test_help_is_grouped_with_the_common_flags_first():
    text = invoke(["serve", "-h"]).stdout
    assert re.findall(r"^(\w.*):$", text, re.M)[:2] == ["Common", "Model"]
    assert text.index("--tensor-parallel-size") < text.index("--config") < text.index("\nModel:")
    for name in COMMANDS:
        assert name in invoke([]).stdout and invoke([name, "--help"]).stdout.startswith(f"usage: shardline {name}")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("worker", "--coordinator is missing"),
        ("worker --coordinator h --ranks 0", "--ranks is 0; it must be at least 1"),
        ("tune", "MODEL is missing"),
        ("batch m -i a", "--output is missing"),
        ("status --jsn", "Did you mean --json"),
        ("doctor secret", "belong to no flag"),
    ],
)
def test_every_command_names_what_is_wrong_with_its_flags(line, message):
    assert message in (error := str(invoke(line.split()).exception)) and "secret" not in error


def test_vllm_spellings(parse):
    settings = parse(
        "-tp 3 --dtype half --max-model-len 32K --no-enable-prefix-caching --enforce-eager "
        """--served-model-name a --served-model-name b --hf-overrides '{"rope_theta": 5}'"""
    )
    assert settings == Settings(
        "org/model",
        tensor_parallel_size=3,
        dtype="float16",
        max_model_len=32768,
        enable_prefix_caching=False,
        enforce_eager=True,
        served_model_name=["a", "b"],
        hf_overrides={"rope_theta": 5},
    )


@pytest.mark.parametrize(("text", "count"), [("77", 77), ("32k", 32000), ("25.6k", 25600), ("1M", 2**20)])
def test_token_counts_take_suffixes(text, count):
    assert parse_token_count("--max-model-len", text) == count


@pytest.mark.parametrize(
    "flags",
    [
        "--dtype int8",
        "--device tpu",
        "--quantization gguf",
        "--kv-cache-dtype fp8_e5m2",
        "--expert-placement-strategy random",
        "--max-model-len lots",
        "--max-model-len 32.000",
        "--max-model-len 1",
        "--hf-overrides {a:1}",
        "--hf-overrides []",
        "--tensor-parallel-size 0",
        "--port 70000",
        "--gpu-memory-utilization 90",
        "--gpu-memory-utilization nan",
        "--block-size 12",
        "--data-parallel-size 0",
        "--worker-timeout 1",
        "--worker-timeout nan",
        "--max-restarts -1",
        "--recovery-timeout 0",
        "--drain-timeout -1",
    ],
)
def test_a_bad_value_names_its_flag_and_what_would_do(parse, flags):
    with pytest.raises(ConfigError, match=f"^{flags.split()[0]} .*must be"):
        parse(flags)


def test_replicas_with_expert_parallelism_are_one_gang_that_splits_its_cache(parse):
    assert parse("-tp 2 -dp 4 -ep") == parse("-tp 8 -ep -dcp auto")


@pytest.mark.parametrize("variable", ["SHARDLINE_API_KEY", "VLLM_API_KEY"])
def test_a_blank_key_does_not_leave_the_server_open(parse, monkeypatch, variable):
    monkeypatch.setenv(variable, " \n")
    with pytest.raises(ConfigError, match=f"^{variable} holds only white space"):
        parse("")


def test_an_empty_key_is_refused_unless_vllms_variable_holds_it_or_another_key_is_given(parse, monkeypatch, capsys):
    monkeypatch.setenv("VLLM_API_KEY", "")
    assert not parse("").api_key and "VLLM_API_KEY is empty" in capsys.readouterr().err
    monkeypatch.setenv("SHARDLINE_API_KEY", "")
    with pytest.raises(ConfigError, match=r"^SHARDLINE_API_KEY is empty"):
        parse("")
    monkeypatch.setenv("VLLM_API_KEY", "key")
    assert parse("").api_key == ["key"]


def test_workers_are_told_no_secret():
    secrets = {"api_key": ["secret"], "join_token": "secret", "ssl_keyfile": "secret", "mtls_keyfile": "secret"}
    settings = Settings("org/model", dtype="float16", **secrets)
    assert "secret" not in settings.for_workers()
    assert Settings.from_coordinator("org/model", settings.for_workers()) == Settings("org/model", dtype="float16")


def test_workers_are_told_exactly_the_settings_that_they_read():
    root = Path(__file__).parents[2]
    sources = "".join(
        file.read_text()
        for file in [
            *root.glob("worker/**/*.py"),
            *root.glob("shardline/*/defaults.py"),
            root / "shardline/models/families/__init__.py",
            root / "shardline/models/context_parallel.py",
        ]
    )
    sources = sources.replace("settings.speculation", "settings.speculative_config")  # Its parsed form.
    sources = sources.replace("settings.pooling", "settings.runner settings.convert settings.pooler_config")
    limits = "settings.limit_mm_per_prompt settings.language_model_only settings.skip_tokenizer_init"
    sources = sources.replace("settings.image_limit", limits)
    read = set(re.findall(r"settings\.(\w+)", sources)) & {field.name for field in fields(Settings)}
    assert read - {"model"} == json.loads(Settings("org/model").for_workers()).keys()


def test_version():
    assert subprocess.check_output([*SHARDLINE, "--version"], text=True) == f"shardline {version('shardline')}\n"
