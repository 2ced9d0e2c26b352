"""Command lines and config files written for vLLM."""

import json
import logging
import os
import re
import shlex
import subprocess
from pathlib import Path

import pytest

from shardline.batch.options import settings_flags
from shardline.cli import run
from shardline.cli.command_line import parse_settings
from shardline.cli.vllm_flags import ALIASES, FOREIGN
from shardline.config.settings import Settings
from shardline.errors import ConfigError
from tests.commands import arguments_of
from tests.serving import SHARDLINE

MTP = {"method": "mtp", "num_speculative_tokens": 2}


@pytest.fixture(autouse=True)
def notes(monkeypatch, tmp_path):
    """What the parser logs. Each test has a folder and an environment of its own."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "environ", {name: value for name, value in os.environ.items() if "API_KEY" not in name})
    logged, handler, log = [], logging.Handler(), logging.getLogger("shardline")
    handler.emit = lambda record: logged.append(record.getMessage())
    monkeypatch.setattr(log, "handlers", [handler])
    log.setLevel(logging.INFO)
    yield logged
    log.setLevel(logging.NOTSET)


def parse(line, config=None):
    if config is not None:
        Path("c.yaml").write_bytes(config if isinstance(config, bytes) else config.encode())
        line = f"--config c.yaml {line}"
    return parse_settings(shlex.split(line))


def flags_of(command, line):
    return arguments_of(command, *shlex.split(line))


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("m --max_model_len 8k --tensor_parallel_size=2", {"max_model_len": 8000, "tensor_parallel_size": 2}),
        ("-tp=2 --model m -qfp8", {"tensor_parallel_size": 2, "quantization": "fp8"}),
        ("m --model=m --max-model-len -1 --quantization None --reasoning-parser ''", {}),
        ("m --tensor-parallel 4 --gpu-memory-util .5", {"tensor_parallel_size": 4, "gpu_memory_utilization": 0.5}),
        ("m --enforce-eager --no-enforce-eager --no_enable_prefix_caching", {"enable_prefix_caching": False}),
        (
            "m --enforce-eager=true --enable-prefix-caching=False",
            {"enforce_eager": True, "enable_prefix_caching": False},
        ),
        ("m --api-key -k --seed -1 --revision=", {"api_key": ["-k"], "seed": -1, "revision": ""}),
        ("m --port 1 --port 2 --shutdown-timeout 5", {"port": 2, "drain_timeout": 5}),
        ("m --served-model-name a_b c --api_key k l", {"served_model_name": ["a_b", "c"], "api_key": ["k", "l"]}),
        ("--served-model-name a b --model m", {"served_model_name": ["a", "b"]}),
        ("--served-model-name a b --enforce-eager m", {"served_model_name": ["a", "b"], "enforce_eager": True}),
        ("--served-model-name a b m --api-key k", {"served_model_name": ["a", "b"], "api_key": ["k"]}),
        ("--trust-remote-code m -O3 -cc.mode=3 --cudagraph-capture-sizes 1 2 4 -O 2 -O.level 1", {}),
        ("m --chat-template '--- {{ x }} a.b=c'", {"chat_template": "--- {{ x }} a.b=c"}),
        (
            "m --speculative-config.method mtp --speculative_config.num_speculative_tokens=2",
            {"speculative_config": MTP},
        ),
        (
            """m -sc.num_speculative_tokens 2 -sc '{"method":"mtp","num_speculative_tokens":1}'""",
            {"speculative_config": MTP},
        ),
        ("m --spec-method mtp --spec-tokens 2", {"speculative_config": MTP}),
        (
            """m --hf-overrides '{"a":{"b":1,"c":2}}' --hf-overrides.a.c_d 0.5 --hf-overrides.a.b=x=y """
            "--hf-overrides.e+ f,g --hf-overrides.e+ h",
            {"hf_overrides": {"a": {"b": "x=y", "c": 2, "c_d": 0.5}, "e": ["f", "g", "h"]}},
        ),
        (
            """m --rope-scaling '{"factor":4}' --rope-theta 1e6""",
            {"hf_overrides": {"rope_scaling": {"factor": 4}, "rope_theta": 1e6}},
        ),
        ("m --default-chat-template-kwargs.think False", {"default_chat_template_kwargs": {"think": False}}),
        ("m --generation-config vllm --seed 3", {"generation_config": "vllm", "seed": 3}),
        ("""m --allowed-origins '["https://A.org/", "*"]'""", {"allowed_origins": ["https://a.org", "*"]}),
        ("m --allowed-origins http://[::1]:80 app://x", {"allowed_origins": ["http://[::1]:80", "app://x"]}),
        ("m --structured-outputs-config.reasoning_parser qwen3", {"reasoning_parser": "qwen3"}),
        ("m --load-format runai_streamer --guided-decoding-backend xgrammar", {"load_format": "safetensors"}),
        ("m --tokenizer m/ -pp 1 --task auto --no-enable-lora --kv-transfer-config {}", {}),
        ("m --cpu-offload-gb 0", {"cpu_offload_gb": 0}),
        (
            """m --enable-lora --lora-modules a=b '{"name": "c", "path": "d=e"}' --max-loras 2 --lora-dtype auto""",
            {"enable_lora": True, "lora_modules": ["a=b", "c=d=e"], "max_loras": 2},
        ),
        ("m -dp 2 -dpl 2 --revision r --tokenizer-revision r", {"data_parallel_size": 2, "revision": "r"}),
    ],
)
def test_spellings(line, expected):
    settings = parse(line)
    assert settings == Settings("m", **expected)
    assert parse_settings([*settings_flags(settings), "--", "m"]) == Settings("m", **expected | {"api_key": []})


def test_the_model_is_told_from_two_lists_by_its_looks():
    settings = parse("--api-key k l --served-model-name a org/m")
    assert settings == Settings("org/m", api_key=["k", "l"], served_model_name=["a"])
    assert parse("--api-key k .") == Settings(".", api_key=["k"])


def test_flags_without_meaning_share_one_note(notes):
    parse("m --enable-auto-tool-choice --enable-chunked-prefill --task generate")
    assert notes == []
    parse("m --trust-remote-code --compilation-config '{}' --swap-space 4 --no-enable-chunked-prefill")
    [note] = notes
    assert re.findall(r"--[\w-]+", note) == [
        *("--trust-remote-code", "--compilation-config", "--swap-space", "--no-enable-chunked-prefill")
    ]


def test_generation_keys_that_vllm_drops_are_dropped_aloud(notes):
    settings = parse("""m --override-generation-config '{"top_k": 5, "presence_penalty": 1}'""")
    assert settings.override_generation_config == {"top_k": 5}
    assert "ignores presence_penalty" in notes[0]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("m -pcp 2", "^--prefill-context-parallel-size 2 is not supported. Use --tensor-parallel-size"),
        ("m --headless --nnodes 2 --uds x", "^--headless, --nnodes 2 are .*\n--uds is"),
        ("m --tokenizer other", "^--tokenizer is not supported"),
        ("m --kv-transfer-config.kv_role kv_both", "^--kv-transfer-config is not supported"),
        ("m --structured-outputs-config.disable_any_whitespace true", "^--structured-outputs-config is not"),
        ("m --join-token secret", "^--join-token is not supported. It is for `shardline coordinator`"),
        ("m --tensor-paralel-size 2", "Did you mean --tensor-parallel-size"),
        ("m --trust-remote-codes", "Did you mean --trust-remote-code"),
        ("m --speculativ-config.method mtp", "Did you mean --speculative-config"),
        ("m --tp 2", r"Did you mean -tp\?"),
        ("m --max-num 2", "Did you mean --max-num-.* or --max-num-"),
        ("m --apikey=secret", r"There is no flag --apikey\. Did you mean --api-key"),
        ("m '--api-key secret'", "^--api-key is run together with its value"),
        ("m '--api-key a.secret'", "^--api-key is run together with its value"),
        ("m --zzz", "There is no flag --zzz. See --help"),
        ("m --no-port", "There is no flag --no-port"),
        ("m --tool-call-parser glm74", "Did you mean glm4"),
        ("m --reasoning-parser granite", "'granite' is not supported"),
        ("m --port", "--port needs a value"),
        ("m --api-key --port 1", "--api-key needs a value"),
        ("m -tp", "^--tensor-parallel-size needs a value"),
        ("m --port secret", "^--port must be a whole number"),
        ("--served-model-name a --served-model-name b", "Name the model"),
        ("m --port.x 1", "--port is not a JSON object"),
        ("m --hf-overrides..a 1", "has an empty key"),
        ("m --hf-overrides [ --hf-overrides.a 1", "--hf-overrides is not valid JSON"),
        ("m --hf-overrides " + "[" * 100_000, "--hf-overrides must be a JSON object"),
        ("m --enforce-eager=maybe", "must be true or false"),
        ("m --api-key=k secret", "2 words on the command line could be the model"),
        ("m --model other", "could be the model"),
        ("--port 1", "Name the model"),
        ("--api-key k secret --served-model-name a b", "Name the model"),
        ("--api-key k secret", "Name the model"),
        ("--api-key k base64/secret --served-model-name a b", "Name the model"),
        ("m --generation-config nowhere", "must be auto, vllm, or a folder"),
        ("m --allowed-origins example.com", "such as https://"),
        ("m --config a --config b", "more than once"),
        ("m --config absent.yaml", "Cannot read absent.yaml"),
    ],
    ids=lambda value: value[:40],
)
def test_refusals_name_the_flag_and_show_no_key(line, message):
    with pytest.raises(ConfigError, match=message) as refusal:
        parse(line)
    assert "secret" not in str(refusal.value)


def test_the_hubs_folder_and_token_go_to_the_environment(tmp_path):
    parse("--download-dir models", "model: m\nhf-token: secret")
    parse("m --hf-token --port 1")
    assert (os.environ["HF_HUB_CACHE"], os.environ["HF_TOKEN"]) == (str(tmp_path / "models"), "secret")


CONFIG = """\
# A comment, café.
version: 1
model: org/m
tensor_parallel_size: 2
revision: 0123
served-model-name: [1.10, no]
api-key: 1e3
enforce-eager: yes
enable-prefix-caching: false
trust-remote-code: true
quantization:
speculative-config: {method: ngram, num_speculative_tokens: 3, prompt_lookup_max: 4}
hf-overrides: &shared
  rope_theta: 1e6
  text: ["5", 2025-01-01, Off, ~]
default-chat-template-kwargs.enable_thinking: no
override-generation-config: '{"top_k": 5}'
"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_file_keeps_values_as_they_were_typed(encoding):
    assert parse("", CONFIG.replace("\n", "\r\n").encode(encoding)) == Settings(
        "org/m",
        tensor_parallel_size=2,
        revision="0123",
        served_model_name=["1.10", "no"],
        api_key=["1e3"],
        enforce_eager=True,
        enable_prefix_caching=False,
        speculative_config={"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 4},
        hf_overrides={"rope_theta": 1e6, "text": ["5", "2025-01-01", False, None]},
        default_chat_template_kwargs={"enable_thinking": False},
        override_generation_config={"top_k": 5},
    )


def test_the_command_line_wins_over_the_file():
    line = f"other -tp 3 --api-key k --no-enforce-eager -sc '{json.dumps(MTP)}' --hf-overrides.text 1"
    settings = parse(line, CONFIG)
    assert (settings.model, settings.tensor_parallel_size, settings.api_key) == ("other", 3, ["k"])
    assert (settings.enforce_eager, settings.speculative_config) == (False, MTP)
    assert settings.hf_overrides == {"rope_theta": 1e6, "text": 1}
    keys = "hf-overrides.a: 1\nrope-theta: 5"
    assert parse("""m --hf-overrides '{"a": 2}'""", keys).hf_overrides == {"a": 2, "rope_theta": 5}
    assert parse("m", "# Nothing yet.\n") == Settings("m")


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ("version: 2\nnew-flag: 1", "version in c.yaml must be 1"),
        ("port: 1\nmax-model-lenn: 5", "c.yaml, line 2: .*Did you mean --max-model-len"),
        ("prefill-context-parallel-size: 2", "is not supported"),
        ("config: c.yaml", "cannot name another"),
        ("port: [1, 2]", "line 1: --port takes one value"),
        ("enforce-eager: secret", "must be true or false"),
        ("api-key:", "would leave the server open"),
        ("api-key: []", "would leave the server open"),
        ("api-key: !env secret", "tags are not supported"),
        ("api-key: ${secret}", "Variables are not expanded"),
        ("api-key: [a, $API_KEY]", "Variables are not expanded"),
        ("port:\xa01\napi-key: secret", "Line 1 has a non-breaking space"),
        ("hf-overrides:\n\ta: secret", "Line 2 has a tab"),
        ("```yaml\napi-key: secret\n```", "Line 1 has a Markdown code fence"),
        ("api-key: #secret", "would leave the server open"),
        ("api-key: {secret}", "takes a value or a list"),
        ("api-key: *secret", "not valid YAML at line 1"),
        ("port: 1\napi-key: 'secret", "not valid YAML at line 2"),
        ("api-key: secret: x", "not valid YAML at line 1"),
        ("api-key=secret", "must hold one `flag: value` a line"),
        ("{api-key:secret}", "run together with its value"),
        ("api-key: secret\0", "is not YAML text"),
        ("hf-overrides: &a {b: *a}", "cannot be written as JSON"),
        ("hf-overrides: {a: !!python/name:math.pi ''}", "tags are not supported"),
        ("port: 1\n---\nport: 2", "not valid YAML at line 2"),
    ],
)
def test_a_bad_config_file_is_refused_with_none_of_its_values(config, message):
    with pytest.raises(ConfigError, match=message) as refusal:
        parse("m", config)
    assert "secret" not in str(refusal.value)


def test_one_file_suits_every_command():
    Path("c.yaml").write_text(f"{CONFIG}port: 9\n")
    assert flags_of("coordinator", "--config c.yaml --worker_port 7")["worker_port"] == 7
    planned = flags_of("plan", "--config c.yaml --gpus 2xH100 --json")
    assert (planned["tensor_parallel_size"], planned["as_json"]) == (2, True)
    assert planned["port"] == 9
    job = flags_of("batch", "--config c.yaml --served-model-name a b -i in.csv -oout --max_tokens 5")
    assert (job["model"], [*job["served_model_name"]], job["output"]) == ("org/m", ["a", "b"], "out")


def test_the_files_log_format_holds_for_the_error_about_it():
    Path("c.yaml").write_text("log_format: json\nheadless: true")
    ended = subprocess.run([*SHARDLINE, "serve", "m", "--config=c.yaml"], capture_output=True, text=True)
    assert ended.returncode == 1
    assert json.loads(ended.stderr)["message"].startswith("--headless is not supported")


@pytest.mark.parametrize(
    "lacking",
    [
        *({"architectures": [f"{name}ForCausalLM"]} for name in ("Phi3", "Gemma2", "NemotronH", "DeepseekV4")),
        *({"architectures": [name]} for name in ("Qwen3VLForConditionalGeneration", "Qwen3ForSequenceClassification")),
        *({"quantization_config": {"quant_method": name}} for name in ("bitsandbytes", "quark", "mxfp4")),
    ],
)
def test_a_model_that_we_lack_is_refused_by_name(lacking):
    shape = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = {"architectures": ["Qwen3ForCausalLM"], "model_type": "qwen3", "vocab_size": 64, **shape, **lacking}
    Path("config.json").write_text(json.dumps(config | {"max_position_embeddings": 64}))
    with pytest.raises(ConfigError, match=re.findall(r'"(\w+)"', json.dumps(lacking))[-1]):
        run(["plan", ".", "--gpus", "1xH100", "--trust-remote-code"])


def test_the_page_names_every_flag_of_vllms_that_is_known():
    page = (Path(__file__).parents[2] / "docs" / "from-vllm.md").read_text()
    assert {*FOREIGN, *ALIASES} - set(re.findall(r"(?<=[`( ])--?[\w-]+", page)) == set()


def test_a_bfloat16_cache_is_the_default_unless_the_model_is_given_another_type():
    assert parse_settings(["m", "--kv-cache-dtype", "bfloat16"]).kv_cache_dtype == "auto"
    with pytest.raises(ConfigError, match="--kv-cache-dtype is 'bfloat16'"):
        parse_settings(["m", "--kv-cache-dtype", "bfloat16", "--dtype", "half"])
