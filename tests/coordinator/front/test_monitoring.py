"""Metrics, /status, /profile, request ids and the request log."""

import asyncio
import gzip
import json
import logging
import re
from dataclasses import replace
from itertools import count
from pathlib import Path
from types import SimpleNamespace

import grpc
import pytest
from prometheus_client.parser import text_string_to_metric_families

from shardline import AsyncClient, QueueFullError, ShardlineError
from shardline.coordinator.engine.interface import GangStatus, RankStatus
from shardline.coordinator.front import choice
from shardline.coordinator.front.text.tokenizer import Tokenizer
from shardline.v1 import inference_pb2, inference_pb2_grpc
from tests.coordinator.front.scripted import CACHED_TOKENS, EOS, ids, samples, serving

DOC = Path(__file__).parents[3] / "docs" / "monitoring.md"
SECRET = "Rumpelstiltskin"


async def test_metrics_count_what_clients_were_told(server, http):
    await http.post("/v1/completions", json={"prompt": [5, 6]})
    await http.post("/v1/completions", json={"prompt": [5, 6, 7], "max_tokens": 1})
    server.engine.no_room = QueueFullError("Full.")
    await http.post("/v1/completions", json={"prompt": [5]})
    expected = {
        "shardline_prompt_tokens_total": 5,
        "shardline_generation_tokens_total": 4,
        "shardline_requests_total:stop": 1,
        "shardline_requests_total:length": 1,
        "shardline_requests_total:queue_full": 1,
        "shardline_time_to_first_token_seconds_count": 2,
        "shardline_request_prompt_tokens_bucket:2.0": 1,
        "shardline_request_prompt_tokens_bucket:5.0": 2,
        "shardline_request_generation_tokens_sum": 4,
        "shardline_requests_waiting": 4,
        "shardline_kv_usage_ratio": 0.25,
        "shardline_prefix_hit_tokens_total": 20,
        "shardline_accepted_draft_tokens_total": 8,
        "shardline_gang_restarts_total": 2,
        "shardline_gangs:loading": 1,
        "shardline_gangs:draining": 0,
        "shardline_gang_loaded_ratio:2": 0.5,
        "shardline_gang_requests_running:0": 3,
        "shardline_rank_busy_seconds_total:0:1": 1.25,
        "shardline_rank_info:H100:0:1:node-b": 1,
        "vllm:request_success_total:0:length:smol": 1,
        "vllm:cache_config_info:64:auto:True:0:0.92:smol:100": 1,
    }
    found = await samples(http)
    assert {name: found[name] for name in expected} == expected


async def test_the_servers_prompt_tokens_count_for_each_choice_unlike_usage(http):
    reply = await (await http.post("/v1/completions", json={"prompt": [5, 6], "n": 3})).json()
    assert (reply["usage"]["prompt_tokens"], (await samples(http))["shardline_prompt_tokens_total"]) == (2, 6)


async def test_tokens_that_come_together_share_the_gap_before_them(server, http, monkeypatch):
    monkeypatch.setattr(choice, "time", clock := SimpleNamespace(monotonic=count().__next__))  # A second a chunk.
    monkeypatch.setattr("shardline.coordinator.front.service.time", clock)
    server.engine.script, server.engine.chunk_size = [5] * 11 + [EOS], 4
    await http.post("/v1/completions", json={"prompt": [5]})
    found = await samples(http)
    gaps = [found[f"shardline_inter_token_latency_seconds_{part}"] for part in ("bucket:0.1", "bucket:0.25", "sum")]
    assert gaps == [0, 8, 2]
    assert found["shardline_request_time_per_output_token_seconds_sum"] == 0.25
    assert (found["shardline_time_to_first_token_seconds_sum"], found["shardline_request_decode_time_seconds_sum"]) == (
        1,
        2,
    )


async def test_the_docs_list_every_metric_and_vllms_names_have_our_values(http):
    await http.post("/v1/completions", json={"prompt": [5, 6]})
    families = text_string_to_metric_families(await (await http.get("/metrics")).text())
    served = {f.name + "_total" * (f.type == "counter"): f for f in families if not f.name.startswith("process_")}
    listed = set()
    rows = re.findall(r"^\|(.*)\|(.*)\| (counter|gauge|histogram) \|", DOC.read_text(), re.MULTILINE)
    for ours, theirs, kind in rows:
        names = [f"shardline_{name}" for name in re.findall(r"`(\w+)\S*`", ours)]
        aliases = [f"vllm:{name}" for name in re.findall(r"`(\w+)\S*`", theirs)]
        listed.update(names, aliases)
        assert {served[name].type for name in names + aliases} == {kind}
        for name, alias in zip(names, aliases, strict=False):
            values = [sample.value for sample in served[name].samples if "queue_full" not in sample.labels.values()]
            assert [sample.value for sample in served[alias].samples] == values
            assert all(s.labels.items() >= {("model_name", "smol"), ("engine", "0")} for s in served[alias].samples)
    assert listed == set(served)


async def test_a_workers_name_stays_a_label(server, http):
    name = 'a"} 1\nshardline_ready{b="\\'
    server.engine.cluster = replace(
        server.engine.cluster, gangs=[GangStatus(0, "serving", [RankStatus(name, "", 0, 0)])]
    )
    assert (await samples(http))[f"shardline_rank_info::0:0:{name}"] == 1


async def test_status(server, http):
    await http.post("/v1/completions", json={"prompt": [5, 6]})
    status = await (await http.get("/status")).json()
    assert status.pop("uptime_seconds") > 0
    assert status.pop("gangs")[1] == {
        "index": 2,
        "state": "loading",
        "ranks": [{"worker": "node-c", "device": "", "steps": 0, "busy_seconds": 0}],
        "loaded_fraction": 0.5,
        "running": 0,
        "waiting": 0,
        "kv_usage": 0,
        "kv_tokens": 0,
        "host_kv_tokens": 0,
        "host_kv_usage": 0,
    }
    assert status == {
        "model": "smol",
        "phase": "serving",
        "running": 3,
        "waiting": 4,
        "kv_usage": 0.25,
        "prompt_tokens": 2,
        "generation_tokens": 3,
        "gang_restarts": 2,
        "idle_ranks": 1,
        "last_failure": "Rank 1 on node-b went silent.",
    }


async def test_profiling_is_off_by_default(http):
    response = await http.post("/profile")
    assert response.status == 403 and "--enable-profiler" in await response.text()


async def test_profile():
    async with serving(enable_profiler=True) as server, server.session() as http:
        for query, asked in (("", [None, 0, 1]), ("seconds=2.5&gang=0&rank=1", [0, 1, 2.5])):
            assert json.loads(gzip.decompress(await (await http.post(f"/profile?{query}")).read())) == asked
        for query in ("seconds=11", "seconds=0", "seconds=nan", "seconds=1s", "gang=-1", "rank=0.5", "second=1"):
            response = await http.post(f"/profile?{query}")
            assert response.status == 400
            assert f"'{query.partition('=')[0]}'" in (await response.json())["error"]["message"]


@pytest.mark.parametrize(("given", "kept"), [("trace-1:a/b", True), ("", False), ("a b", False), ("a" * 129, False)])
async def test_a_request_id_is_kept_if_sane_and_returned(server, http, given, kept):
    headers, returned = {"X-Request-Id": given}, []
    for stream in (False, True):
        response = await http.post("/v1/completions", json={"prompt": "a", "stream": stream}, headers=headers)
        returned.append(response.headers["X-Request-Id"])
        assert f'"id":"cmpl-{returned[-1]}"' in await response.text()
    async with server.channel() as channel:
        stub, metadata = inference_pb2_grpc.InferenceStub(channel), [("x-request-id", given)]
        for prompt, code in (({"text": "a"}, grpc.StatusCode.OK), ({}, grpc.StatusCode.INVALID_ARGUMENT)):
            call = stub.Generate(inference_pb2.GenerateRequest(prompt=prompt), metadata=metadata)
            while code == grpc.StatusCode.OK and await call.read():
                pass
            assert await call.code() == code
            returned.append((await call.trailing_metadata())["x-request-id"])
    returned.append((await http.get("/nowhere", headers=headers)).headers["X-Request-Id"])
    assert [stream.request_id for stream in server.engine.streams] == returned[:3]
    assert set(returned) == {given} if kept else len(set(returned) - {given}) == 5


async def test_json_mode_logs_one_line_a_request_and_none_for_probes_or_scrapes(caplog):
    caplog.set_level(logging.INFO, "shardline")
    async with serving(log_format="json") as server, server.session() as http:
        for path in ("/health", "/ready", "/metrics", "/status"):
            await http.get(path)
        await http.post("/v1/completions", json={"prompt": [5, 6]}, headers={"X-Request-Id": "one"})
        async with AsyncClient(server.front.grpc_address) as client:
            await client.generate([5], max_tokens=1, request_id="two")
        await http.post("/v1/completions", json={"prompt": [5], "top_p": 2})
    one, two, bad = caplog.records
    assert (one.request_id, one.route, one.status, one.outcome) == ("one", "/v1/completions", 200, "stop")
    assert (one.prompt_tokens, one.completion_tokens, one.cached_tokens) == (2, 3, CACHED_TOKENS)
    assert 0 <= one.first_token_seconds <= one.seconds
    assert (two.request_id, two.route, two.status, two.outcome) == ("two", "Generate", "OK", "length")
    assert (bad.status, bad.error, bad.field) == (400, "InvalidRequestError", "top_p")


@pytest.mark.parametrize("log_format", ["text", "json"])
@pytest.mark.parametrize("enabled", [False, True])
async def test_prompts_are_logged_only_if_asked_and_keys_and_replies_never(log_format, enabled, caplog, monkeypatch):
    def crash(tokenizer, text, *_):
        raise KeyError(text)

    def mentions(word):
        return sum(word in repr(vars(record)) for record in caplog.records)

    caplog.set_level(logging.INFO, "shardline")
    flags = {"log_format": log_format, "enable_log_requests": enabled, "api_key": ["sesame"]}
    async with (
        serving(**flags) as server,
        server.session("sesame") as http,
        AsyncClient(server.front.grpc_address, api_key="sesame") as client,
    ):
        server.engine.script = [*ids("Abracadabra"), EOS]
        await http.post("/v1/completions", json={"prompt": SECRET})
        await client.chat([{"role": "user", "content": SECRET}])
        await client.generate([4321, 1234])
        assert (mentions(SECRET), mentions("'prompt': [4321, 1234]")) == (2 * enabled, enabled)
        assert (await http.post("/v1/chat/completions", json={"messages": SECRET})).status == 400
        assert (await http.post(f"/{SECRET}?prompt={SECRET}")).status == 404
        assert (await http.get("/v1/models", headers={"Authorization": "Bearer sesame2"})).status == 401
        monkeypatch.setattr(Tokenizer, "encode_packed", crash)
        assert (await http.post("/v1/completions", json={"prompt": SECRET})).status == 500
        with pytest.raises(ShardlineError, match="Its log"):
            await client.generate(SECRET)
    assert caplog.text.count("in crash") == 2
    assert (mentions(SECRET), mentions("sesame"), mentions("Abracadabra")) == (4 * enabled, 0, 0)


async def test_requests_are_counted_by_route_and_status(server, http):
    for path in ("/version", "/version", "/v1/models/nope", "/nope", "/v1/messages"):
        await http.get(path)
    server.engine.script = []
    leaving = asyncio.create_task(http.post("/v1/completions", json={"prompt": "Hi"}).__aenter__())
    await server.engine.submitted.wait()
    leaving.cancel()
    await server.engine.aborted()
    prefix = "shardline_http_requests_total:"
    counts = {name.removeprefix(prefix): n for name, n in (await samples(http)).items() if name.startswith(prefix)}
    others = ("/v1/models/{name}:404", "unknown:404", "unknown:405", "/v1/completions:499")
    assert counts == {"/version:200": 2, **dict.fromkeys(others, 1)}
