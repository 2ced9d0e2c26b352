"""The generator against a scripted server."""

import asyncio
import math
import socket
import ssl
import subprocess
import time

import numpy as np
import pytest
from aiohttp import web

from shardline.bench.endpoint import Endpoint, split_url
from shardline.bench.load import LoadReport, Stage, run_load
from shardline.errors import ConfigError, ShardlineError, UnavailableError
from tests.bench.scripted_server import ScriptedServer, event, refusal, stream, target

TOKEN = event({"choices": [{"text": "a"}]})
LAST = event({"choices": [{"text": "a", "finish_reason": "length"}]})


async def load(url, *stages, **changes):
    report = LoadReport()
    await run_load(target(url, **changes), stages or [Stage(math.inf, 3)], 0, report)
    return report


@pytest.fixture
async def server():
    async with ScriptedServer().running() as running:
        yield running


def test_arrivals_are_seeded_poisson_at_exactly_the_rate():
    stage = Stage(50, 20_000)
    times = stage.send_times(1)
    assert times == stage.send_times(1) != stage.send_times(2)
    assert len(times) == 20_000 and 399.8 < times[-1] < 400
    gaps = np.diff(times) * 50
    for length in (0, 0.1, 1, 3):
        assert (gaps >= length).mean() == pytest.approx(math.exp(-length), abs=0.01)
    assert Stage(math.inf, 3).send_times(1) == [0, 0, 0]


async def test_no_request_waits_for_another(server):
    all_arrived = asyncio.Barrier(150)  # More than aiohttp's default limit on connections.

    async def hold(number, request):
        if number:
            await all_arrived.wait()

    server.script = hold
    [result] = (await load(server.url, Stage(1000, 150))).results
    assert (result.succeeded, result.input_tokens, result.output_tokens) == (150, 150 * 21, 150 * 4)
    assert result.seconds >= 0.15 and result.tokens_per_chunk == 2


async def test_requests_that_are_due_leave_in_one_turn_of_the_loop(server, monkeypatch):
    send, steps = Endpoint.send, []

    async def noting_turns(self, exchange):
        steps.append("left")
        asyncio.get_running_loop().call_soon(steps.append, "next turn")
        await send(self, exchange)

    monkeypatch.setattr(Endpoint, "send", noting_turns)
    await load(server.url, Stage(math.inf, 10))
    assert steps[2:12] == ["left"] * 10  # After the warm-up.


async def test_a_stalled_generator_counts_the_delay_and_says_so(server):
    async def stall(number, request):
        if number == 1:
            time.sleep(0.5)  # The generator shares this loop.

    server.script = stall
    report = await load(server.url, Stage(100, 30))
    [result] = report.results
    assert result.ttft_ms.p99 >= result.send_lag_ms.p99 and result.read_lag_ms.p99 > 400
    assert "could not keep up" in report.warnings[0]


async def test_prompts_are_fresh_even_with_the_same_seed(server):
    await load(server.url)
    await load(server.url)
    assert len({tuple(body["prompt"].split()[:8]) for body in server.bodies}) == 8
    assert {(len(body["prompt"].split()), body["model"]) for body in server.bodies} == {(20, "first")}


@pytest.mark.parametrize(
    ("quirks", "route", "ignore_eos", "tokens"),
    [
        ({}, "completions", True, 12),
        ({"rejects": ["ignore_eos"]}, "completions", False, 12),
        ({"rejects": ["continuous_usage_stats"]}, "completions", True, 12),
        ({"rejects": ["stream_options"]}, "completions", True, None),
        ({"rejects": ["stream_options", "ignore_eos"]}, "completions", False, None),
        ({"routes": ["chat/completions"]}, "chat/completions", True, 12),
        ({"rejects": ["max_tokens"]}, "chat/completions", True, 12),
        ({"models": []}, "completions", True, 12),
    ],
)
async def test_only_what_a_server_rejects_is_given_up(quirks, route, ignore_eos, tokens):
    async with ScriptedServer(**quirks).running() as server:
        report = await load(server.url, model="second")
    [result] = report.results
    assert (report.url, report.ignore_eos) == (f"{server.url}/v1/{route}", ignore_eos)
    assert (result.succeeded, result.output_tokens) == (3, tokens)
    assert [body["model"] for body in server.bodies] == ["second"] * 4


async def test_the_url_can_choose_the_route(server):
    await load(f"{server.url}/v1/chat/completions")
    assert ["messages" in body for body in server.bodies] == [True] * 4


async def test_failures_are_told_apart(server):
    async def drop(request, *pieces):
        response = await stream(request, *pieces) if pieces else web.Response()
        request.transport.close()
        return response

    faults = [
        lambda request: asyncio.sleep(0, refusal(429)),
        lambda request: asyncio.sleep(0, refusal(503, "\x1b[2Jgone")),
        lambda request: asyncio.sleep(0, web.json_response({"choices": []})),
        lambda request: stream(request, event("[1]")),
        lambda request: stream(request, TOKEN),
        lambda request: stream(request, TOKEN, event("[DONE]")),
        lambda request: stream(request, LAST),
        lambda request: drop(request, TOKEN),
        lambda request: drop(request),
        lambda request: stream(request, TOKEN, event({"error": {"message": "lost"}}), event("[DONE]")),
        lambda request: stream(request, b"event: error\ndata: lost\n\n", LAST, event("[DONE]")),
        lambda request: stream(request, event({"choices": [{"finish_reason": "abort"}]}), event("[DONE]")),
    ]
    server.script = lambda number, request: faults[number - 1](request) if 0 < number <= 12 else asyncio.sleep(0)
    report = await load(server.url, Stage(math.inf, 14))
    [result] = report.results
    assert (result.succeeded, result.refused, result.output_tokens) == (2, 1, 8)
    assert result.failed == {"http_503": 1, "bad_reply": 2, "cut_short": 4, "connection": 1, "error_event": 3}
    assert any(warning.endswith(r"HTTP 503: \x1b[2Jgone") for warning in report.warnings)


async def test_a_server_that_never_sends_done_is_not_held_to_it(server):
    server.script = lambda number, request: stream(request, TOKEN, LAST)
    assert (await load(server.url)).results[0].succeeded == 3


async def test_a_stuck_server_times_out_and_ends_the_sweep(server):
    server.script = lambda number, request: asyncio.sleep(600 if number else 0)
    report = await load(server.url, Stage(math.inf, 2), Stage(math.inf, 2), timeout=1)
    assert [result.failed for result in report.results] == [{"timeout": 2}] and not report.complete


@pytest.mark.parametrize(
    ("quirks", "changes", "message"),
    [
        ({"key": "k"}, {}, "needs an API key"),
        ({"key": "k"}, {"api_key": "wrong"}, "refused the API key"),
        ({}, {"model": "third"}, "does not serve 'third'; it has first, second"),
        ({"models": []}, {}, "lists no model"),
        ({"routes": []}, {}, "HTTP 404.*Check --url"),
        ({"routes": ["chat/completions"], "rejects": ["stream"]}, {}, "HTTP 422: Extra inputs"),
    ],
)
async def test_what_cannot_work_fails_before_the_load(quirks, changes, message):
    async with ScriptedServer(**quirks).running() as server:
        with pytest.raises(ConfigError, match=message):
            await load(server.url, **changes)
    assert not server.bodies


async def test_an_unreachable_server():
    with socket.socket() as not_listening:
        not_listening.bind(("127.0.0.1", 0))
        with pytest.raises(UnavailableError, match="Cannot reach"):
            await load(f"http://127.0.0.1:{not_listening.getsockname()[1]}")


async def test_a_port_that_speaks_something_else():
    def greet(reader, writer):
        writer.write(b"\x00\x00\x18\x04\x00\r\n\r\n")
        writers.append(writer)

    writers = []
    async with await asyncio.start_server(greet, "127.0.0.1", 0) as other:
        with pytest.raises(UnavailableError, match="the answer is not HTTP/1"):
            await load(f"http://127.0.0.1:{other.sockets[0].getsockname()[1]}")
        for writer in writers:
            writer.close()


async def test_tls_is_verified_against_the_ca_file(tmp_path):
    certificate, key, saved = tmp_path / "cert.pem", tmp_path / "key.pem", tmp_path / "saved.pem"
    request = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
    names = ["-addext", "subjectAltName=IP:127.0.0.1", "-out", certificate, "-keyout", key]
    subprocess.run([*request.split(), *names], check=True, capture_output=True)
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    tls.load_cert_chain(certificate, key)
    saved.write_text(f"# Autorité\n{certificate.read_text()}", encoding="utf-16", newline="\r\n")
    (tmp_path / "empty").touch()
    async with ScriptedServer().running(tls) as server:
        assert (await load(server.url, ca_file=saved)).results[0].succeeded == 3
        for ca_file, message in [(None, "not trusted.*--ca-file"), (key, "no cert"), (tmp_path / "empty", "not PEM")]:
            with pytest.raises(ShardlineError, match=message):
                await load(server.url, ca_file=ca_file)


@pytest.mark.parametrize(
    ("url", "base", "route"),
    [
        ("http://host:8000", "http://host:8000/v1", None),
        ("http://[::1]:8000/v1/", "http://[::1]:8000/v1", None),
        ("http://v1", "http://v1/v1", None),
        ("https://host/team", "https://host/team/v1", None),
        ("https://host/v2/chat/completions", "https://host/v2", "chat/completions"),
    ],
)
def test_urls(url, base, route):
    assert split_url(url) == (base, route)


@pytest.mark.parametrize(
    "url", ["", "h:8000", "grpc://h:1", "http://", "http://h:99999", "http://u:secret@h", "http://h..x"]
)
def test_bad_urls(url):
    with pytest.raises(ConfigError, match="--url must be") as caught:
        split_url(url)
    assert "secret" not in str(caught.value)
