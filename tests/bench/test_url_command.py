"""`shardline bench --url` as a user runs it."""

import asyncio
import json
import math
import os
import signal
import subprocess

import pytest

from shardline.bench.load import Stage
from shardline.cli.bench import plan_stages
from shardline.errors import ConfigError
from tests.bench.scripted_server import ScriptedServer, refusal
from tests.commands import invoke
from tests.serving import SHARDLINE, serve

SHORT = ["--input-len", "40", "--output-len", "6"]


@pytest.fixture
async def server():
    async with ScriptedServer(key="key").running() as running:
        yield running


async def start(server, *args, wrapper=(), **keys):
    env = os.environ | {"SHARDLINE_API_KEY": "", "OPENAI_API_KEY": ""} | keys
    command = [*wrapper, *SHARDLINE, "bench", "--url", server.url, *SHORT, *args]
    # A shell's background job ignores SIGINT, and so would its children.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        return await asyncio.create_subprocess_exec(*command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, env=env)
    finally:
        signal.signal(signal.SIGINT, before)


async def test_ctrl_c_prints_and_plots_what_was_measured(server, tmp_path):
    async def interrupt_the_second_rate(number, request):
        if number == 5:
            process.send_signal(signal.SIGINT)
        await asyncio.sleep(600 if number >= 4 else 0)

    server.script = interrupt_the_second_rate
    rates = ["--request-rate", "100", "--request-rate", "inf,5", "--num-prompts", "3"]
    process = await start(server, *rates, "--plot", tmp_path / "plot.svg", OPENAI_API_KEY="key")
    out, err = (text.decode() for text in await process.communicate())
    assert process.returncode == 130 and "Traceback" not in err, err
    _, lengths, _, _, first, second = out.splitlines()
    assert lengths == "On average 41 tokens in, 6 out, and 2.0 a chunk"
    assert first.split()[0] == "100" and first.split()[-3:] == ["3", "0", "0"]
    assert second.split() == ["inf", "0.00", "0.00", *"------", "0", "0", "0"]
    assert "unfinished requests" in err and ">p99<" in (tmp_path / "plot.svg").read_text()


async def test_a_run_with_no_success_exits_1_with_its_figures(server):
    server.script = lambda number, request: asyncio.sleep(0, refusal(500, "broken") if number else None)
    process = await start(server, "--request-rate", "inf", "--json", SHARDLINE_API_KEY="key other", OPENAI_API_KEY="no")
    out, err = await process.communicate()
    assert process.returncode == 1 and b"HTTP 500: broken" in err and b"Traceback" not in err
    assert json.loads(out)["results"][0]["failed"] == {"http_500": 200}


async def test_running_out_of_sockets_is_not_blamed_on_the_server(server):
    few_files = ["sh", "-c", 'ulimit -n 64 && exec "$@"', "sh"]
    process = await start(server, "--request-rate", "inf", "--json", "--api-key", "key", wrapper=few_files)
    out, err = await process.communicate()
    assert process.returncode == 0 and b"ran out of sockets" in err, err
    assert list(json.loads(out)["results"][0]["failed"]) == ["client_limit"]


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ("", "Name a MODEL"),
        ("m --request-rate 1", "--request-rate needs --url"),
        ("m --seed 0", "--seed needs --url"),
        ("m --plot a.svg", "--plot needs --url"),
        ("--url URL --workloads chat", "--workloads does not go with --url"),
        ("--url URL m -- -tp 2", "no flags for serve"),
        ("--url URL -- --enforce-eager", "no flags for serve"),
        ("--url URL --request-rate 1,,2", "must list numbers"),
        ("--url URL --request-rate nan", "must list numbers"),
        ("--url URL --request-rate 0", "must list numbers"),
        ("--url URL --request-rate 1e9", "must send 1 to"),
        ("--url URL --request-rate 0.01", "would send 0.3 requests"),
        ("--url URL --request-rate inf --duration 5", "not --duration"),
        ("--url URL --duration 5 --num-prompts 5", "only one"),
        ("--url URL --duration inf", "--duration is inf"),
        ("--url URL --num-prompts 0", "--num-prompts is 0"),
        ("--url URL --timeout -1", "--timeout is -1"),
        ("--url URL --output-len 0", "--output-len is 0"),
        ("--url URL --input-len many", "--input-len is 'many'"),
        ("--url URL --ca-file ca.pem", "use https://"),
        ("--url URL --plot a.png", "must end in .svg"),
        ("--url URL --plot missing/a.svg", "Cannot write missing/a.svg"),
        ("--url URL --api-key cl\u00e9", "no header can carry"),
        ("--url URL --api-key wrong", "refused the API key"),
    ],
)
async def test_bad_flags_are_refused_before_any_load(server, args, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    done = await asyncio.to_thread(invoke, ["bench", *args.replace("URL", server.url).split()])
    assert isinstance(done.exception, ConfigError) and message in str(done.exception)
    assert not server.bodies


def test_how_long_each_rate_runs():
    assert plan_stages("0.5, inf", None, None) == [Stage(0.5, 15), Stage(math.inf, 200)]
    assert plan_stages("2,inf", None, 7) == [Stage(2, 7), Stage(math.inf, 7)]
    assert plan_stages("2,inf", 10, 7) == [Stage(2, 20), Stage(math.inf, 7)]


@pytest.mark.parametrize("tokenizer", [True, pytest.param(False, marks=pytest.mark.full)])
def test_token_counts_equal_a_real_servers_metrics(tmp_path, tokenizer):
    from tests.checkpoints import save_random_checkpoint  # Imports torch.

    folder = save_random_checkpoint(tmp_path, "llama", tokenizer=tokenizer)
    with serve(folder, *([] if tokenizer else ["--skip-tokenizer-init"])) as server:
        flags = ["--url", f"{server.http_url}/v1", "--request-rate", "50,inf", "--num-prompts", "8", "--json"]
        report = json.loads(subprocess.check_output([*SHARDLINE, "bench", *flags, *SHORT]))
        counts = [(each["succeeded"], each["input_tokens"], each["output_tokens"]) for each in report["results"]]
        assert counts == [(8, 8 * 40, 8 * 6)] * 2 and report["complete"] and report["model"] == server.model_name
        assert server.metric("prompt_tokens_total") == 17 * 40  # With the warm-up.
        assert server.metric("generation_tokens_total") == 17 * 6
        assert server.metric("prefix_hit_tokens_total") == 0
