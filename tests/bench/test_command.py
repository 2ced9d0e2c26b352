import asyncio
import json
import re
import subprocess
from types import SimpleNamespace

import pytest

from shardline.bench.workloads import Load
from shardline.cli.command_line import parse_settings
from shardline.config.settings import Settings
from shardline.planning.workloads import find_workload
from tests.checkpoints import save_random_checkpoint
from tests.configs import BLOCK_FP8, QWEN3_MOE
from tests.grammars import EOS, tiny_tokenizer
from tests.serving import SHARDLINE

TINY = {"num_hidden_layers": 1, "hidden_size": 64, "num_attention_heads": 4, "head_dim": 16, "vocab_size": 500}


@pytest.fixture
def bench(tmp_path):
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "max_position_embeddings": 512}
    (tmp_path / "config.json").write_text(json.dumps(QWEN3_MOE | BLOCK_FP8 | TINY | experts))
    return lambda *args: subprocess.run([*SHARDLINE, "bench", tmp_path, *args], capture_output=True, text=True)


@pytest.mark.full
def test_a_figure_comes_with_its_floor_and_its_experts(bench):
    done = bench("--workloads", "chat", "--", "--device", "cpu", "--kv-cache-dtype", "fp8")
    assert done.returncode == 0, done.stderr
    # One step of prefill chooses all 4 experts, and each of 256 steps of decode chooses 2.
    assert re.fullmatch(
        r"chat +[\d.,]+ +[\d.]+ +\d+%  ms/token  2\.0 distinct experts .*", done.stdout.splitlines()[-1]
    )
    assert "fork" not in done.stderr


async def test_users_keep_one_request_each_in_flight(monkeypatch):
    sent, flying, clock = [], [], [0.0]

    async def generate(prompt, max_tokens, **_):
        flying.append(1)
        sent.append((len(prompt), max_tokens, len(flying)))
        await asyncio.sleep(0)
        flying.pop()
        clock[0] += max_tokens / 500
        return SimpleNamespace(token_ids=[0] * max_tokens)

    monkeypatch.setattr("shardline.bench.workloads.time", SimpleNamespace(perf_counter=lambda: clock[0]))
    monkeypatch.setattr(Load, "_counters", lambda _: asyncio.sleep(0, [0] * 5))
    found = await Load(SimpleNamespace(generate=generate), None, 9, False).measure("users=3", find_workload("users=3"))
    tokens_in, tokens_out, at_once = zip(*sent[3:], strict=True)  # After the warm-up.
    assert (sum(tokens_in), sum(tokens_out), max(at_once)) == (12 * 1000, 12 * 250, 3)
    assert len(set(tokens_out)) == 6 and found.value == pytest.approx(500)


async def converse(monkeypatch, name):
    """On a server with one clock, which takes 10 ms to a first token and 2 ms to each other. Pauses take no time."""
    prompts, clock = [], [0.0]

    async def stream(prompt, max_tokens, **_):
        prompts.append(prompt)
        for index in range(max_tokens):
            clock[0] += 0.002 if index else 0.01
            yield SimpleNamespace(token_ids=[0])

    async def nothing(*_):
        return [0] * 5

    monkeypatch.setattr("shardline.bench.workloads.time", SimpleNamespace(perf_counter=lambda: clock[0]))
    monkeypatch.setattr("shardline.bench.workloads.asyncio", SimpleNamespace(gather=asyncio.gather, sleep=nothing))
    monkeypatch.setattr(Load, "_counters", nothing)
    monkeypatch.setattr(Load, "run", nothing)
    figures = await Load(SimpleNamespace(stream=stream), None, 999, False).converse(name, find_workload(name))
    return prompts, [figure.value for figure in figures]


async def test_a_turn_adds_300_words_to_a_text(monkeypatch):
    prompts, figures = await converse(monkeypatch, "turn")
    assert [len(prompt.split()) for prompt in prompts] == list(range(24000, 25501, 300))
    assert all(prompts[-1].startswith(prompt) for prompt in prompts) and figures == pytest.approx([10])


async def test_agents_share_a_start_and_extend_their_own_prompts(monkeypatch):
    prompts, figures = await converse(monkeypatch, "agents")
    assert [len({tuple(prompt[:size]) for prompt in prompts}) for size in (4000, 20000, 28000)] == [1, 28, 112]
    tokens = sum(turn.out for turns in find_workload("agents").clients for turn in turns)
    assert figures == pytest.approx([112 * 0.008 + tokens * 0.002])


async def test_arrivals_give_first_tokens_and_gaps(monkeypatch):
    prompts, figures = await converse(monkeypatch, "arrivals=8")
    assert len(prompts) == 160 and sorted(map(len, prompts))[80] == pytest.approx(1500, rel=0.2)
    assert figures == pytest.approx([2, 10, 10, 2])


@pytest.mark.full
def test_forced_acceptance_is_measured_and_owned_up_to(bench, tmp_path):
    save_random_checkpoint(tmp_path, "glm4_moe_lite", draft=True, num_hidden_layers=2)
    flags = ["--device", "cpu", "--speculative-config", '{"method":"mtp"}']
    done = bench("--workloads", "chat", "--draft-acceptance", "1", "--", *flags)
    assert done.returncode == 0, done.stderr
    *_, figure, note = done.stdout.splitlines()
    assert figure.endswith("100% of drafts accepted") and "was forced to 100%" in note


@pytest.mark.full
def test_replies_under_the_schema_last_as_long_as_the_workload_asks(bench, tmp_path):
    args = ("--json-schema", "--workloads", "chat", "--", "--device", "cpu")
    assert "has no tokenizer" in bench(*args).stderr
    tiny_tokenizer().save(str(tmp_path / "tokenizer.json"))  # It is larger than the model's vocabulary.
    done = bench(*args, "--hf-overrides", json.dumps({"eos_token_id": EOS}))
    assert done.returncode == 0 and "held to a JSON schema" in done.stdout, done.stderr


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["--workloads", "chat,typo"], "'typo'"),
        (["--json-schema", "--draft-acceptance", "0.5"], "only one"),
        (["--workloads", "users=0"], "users=N"),
        (["--workloads", "arrivals=0.0"], "arrivals=R"),
        (["--workloads", "turn,agents"], "too short for turn and agents"),
        (["--workloads", "chat=256"], "too short for chat=256"),
        (["--workloads", "long"], "too short for long"),
        (["--", "--kv-cache-dtype", "int4"], "--kv-cache-dtype is 'int4'"),
        (["--draft-acceptance", "0.7"], "needs a draft head"),
        (["--", "--no-such-flag"], "--no-such-flag"),
    ],
)
def test_bad_arguments_are_refused_before_a_server_starts(bench, args, message):
    done = bench(*args)
    assert done.returncode and message in done.stderr
    assert "Loading" not in done.stderr and "Traceback" not in done.stderr


def test_flags_mean_what_they_do_to_serve():
    assert parse_settings(["m", "-ep", "-q", "fp8", "--dtype", "half", "--max-model-len", "auto"]) == Settings(
        "m", enable_expert_parallel=True, quantization="fp8", dtype="float16"
    )
