"""The flags that change what requests get, from the command line to the engine."""

import json
import shlex
from contextlib import asynccontextmanager
from dataclasses import asdict

import pytest

from shardline import AsyncClient
from shardline.cli.command_line import parse_settings
from shardline.coordinator.front.defaults import Defaults
from shardline.coordinator.front.served_model import ServedModel
from shardline.errors import ConfigError
from shardline.models.families import load_model_spec
from tests.coordinator.front.scripted import HELLO, ScriptedEngine, ids, listening, serving
from tests.coordinator.front.text.checkpoints import smollm_folder


def parse(line):
    return parse_settings(["smol", "--port=0", "--grpc-port=0", *shlex.split(line)])


@asynccontextmanager
async def started(line):
    async with listening(settings := parse(line)) as front, AsyncClient(front.grpc_address) as client:
        model = ServedModel.load(smollm_folder(), load_model_spec(smollm_folder(), {}), settings)
        front.service.start(model, engine := ScriptedEngine())
        yield client, engine.streams


@pytest.mark.parametrize(
    ("line", "distribution", "longest", "eos"),
    [
        ("", {"temperature": 0.6, "top_k": 20}, None, {7}),
        ("--generation-config vllm", {}, None, {7}),
        ("--generation-config other", {"top_p": 0.5}, 30, {7, 8}),
        ("--override-generation-config.top_k 3", {"temperature": 0.6, "top_k": 3}, None, {7}),
        ("--generation-config other --override-generation-config.max_new_tokens 4", {"top_p": 0.5}, 4, {7, 8}),
    ],
)
def test_whose_generation_config_counts(tmp_path, monkeypatch, line, distribution, longest, eos):
    monkeypatch.chdir(tmp_path)
    for name, config in {
        "own": {"temperature": 0.6, "top_k": 20, "max_new_tokens": 9, "eos_token_id": 7},
        "other": {"top_p": 0.5, "max_new_tokens": 30, "eos_token_id": [8]},
    }.items():
        (tmp_path / name).mkdir()
        (tmp_path / name / "generation_config.json").write_text(json.dumps(config))
    defaults = Defaults.load(tmp_path / "own", parse(line))
    assert (defaults.distribution, defaults.longest_reply, defaults.eos_token_ids) == (distribution, longest, eos)


@pytest.mark.parametrize(
    "line",
    [
        "--override-generation-config.temperature hot",
        "--override-generation-config.max_new_tokens 0",
        "--default-chat-template-kwargs.messages []",
        "--default-chat-template-kwargs.x NaN",
    ],
)
def test_a_bad_default_is_refused_at_start_up(tmp_path, line):
    flag, key = line.split()[0].split(".")
    with pytest.raises(ConfigError, match=f"^In {flag}, '{key}'"):
        Defaults.load(tmp_path, parse(line))


async def test_a_request_wins_over_the_defaults_but_not_over_the_cap():
    line = (
        """--chat-template '{{ mood }}' --default-chat-template-kwargs.mood calm """
        """--override-generation-config '{"temperature": 0.5, "max_new_tokens": 7}'"""
    )
    async with started(line) as (client, streams):
        await client.chat(HELLO)
        await client.chat(HELLO, chat_template_kwargs={"mood": "wild"}, temperature=2, max_tokens=50)
        await client.chat(HELLO, seed=1, max_tokens=3)
    assert [(s.prompt, s.sampling.temperature, s.sampling.max_tokens) for s in streams] == [
        (ids("calm"), 0.5, 7),
        (ids("wild"), 2, 7),
        (ids("calm"), 0.5, 3),
    ]
    assert len({stream.sampling.seed for stream in streams}) == 3 and streams[2].sampling.seed == 1


@pytest.mark.parametrize(
    ("line", "allowed"),
    [
        ("", None),
        ("--allowed-origins https://other.example", None),
        ("--allowed-origins https://other.example https://Chat.example/", "https://chat.example"),
        ("""--allowed-origins '["*"]'""", "*"),
    ],
)
async def test_which_pages_may_call(line, allowed):
    page = {"Origin": "https://chat.example"}
    question = page | {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
    async with serving(**asdict(parse(f"--api-key key {line}"))) as server, server.session() as http:
        preflight = await http.options("/v1/chat/completions", headers=question)
        assert preflight.status == (204 if allowed else 401)
        assert preflight.headers.get("Access-Control-Allow-Headers") == (allowed and "authorization")
        body = {"messages": HELLO, "stream": True}
        refused = await http.post("/v1/chat/completions", json=body, headers=question)
        streamed = await http.post("/v1/chat/completions", json=body, headers=page | {"Authorization": "Bearer key"})
        assert (refused.status, streamed.status) == (401, 200)
        assert [r.headers.get("Access-Control-Allow-Origin") for r in (preflight, refused, streamed)] == [allowed] * 3
