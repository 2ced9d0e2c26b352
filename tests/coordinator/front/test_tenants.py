"""Roles, usage, and what a name keeps across a reload."""

import asyncio
from pathlib import Path

import pytest

from shardline import AsyncClient, PermissionDeniedError, RateLimitError
from shardline.config.tenants import Tenant, key_digest
from shardline.coordinator.front.access import ApiKeys
from tests.coordinator.front.scripted import HELLO, samples, serving

KEY_FILE = str(Path(__file__).parents[2] / "stored" / "keys-v1.yaml")
CLIENT, SCRAPER, OPERATOR = (f"{name}-0123456789abcdef" for name in ("search", "metrics", "admin"))


async def test_a_role_decides_the_routes_and_the_flags_keys_keep_them_all():
    async def statuses(key):
        async with server.session(key) as http:
            gets = [(await http.get(path)).status for path in ("/v1/models", "/metrics", "/status")]
            return [*gets, (await http.post("/profile")).status]

    async with serving(api_key=["old"], api_key_file=KEY_FILE, enable_profiler=True) as server:
        assert await statuses("old") == await statuses(OPERATOR) == [200] * 4
        assert await statuses(CLIENT) == [200, 403, 403, 403]
        assert await statuses(SCRAPER) == [403, 200, 403, 403]
        assert await statuses(None) == [401] * 4
        async with AsyncClient(server.front.grpc_address, api_key=SCRAPER) as client:
            with pytest.raises(PermissionDeniedError, match="only read /metrics"):
                await client.generate("a")


async def test_public_metrics_need_no_key_and_name_no_tenant():
    async with serving(api_key_file=KEY_FILE, public_metrics=True) as server, server.session() as anyone:
        async with server.session(CLIENT) as http:
            usage = (await (await http.post("/v1/chat/completions", json={"messages": HELLO, "n": 2})).json())["usage"]
        async with server.session(SCRAPER) as http:
            private = await samples(http)
        assert private["shardline_tenant_prompt_tokens_total:search"] == usage["prompt_tokens"]
        assert private["shardline_tenant_generation_tokens_total:search"] == usage["completion_tokens"]
        public = await samples(anyone)
        assert public["vllm:num_requests_waiting:0:smol"] == 4
        assert not [name for name in public if "tenant" in name or "search" in name]
        assert [(await anyone.get(path)).status for path in ("/status", "/v1/models")] == [401, 401]


async def test_a_reply_is_counted_while_it_runs_and_only_once(monkeypatch):
    monkeypatch.setattr("shardline.coordinator.front.usage._REPORT_SECONDS", 0.01)
    async with serving(api_key_file=KEY_FILE) as server, server.session(CLIENT) as http:
        server.engine.script, usage = [100, 101, 102], server.engine.usage["search"]  # And then it stalls.
        async with http.post("/v1/completions", json={"prompt": [5, 6], "stream": True}), asyncio.timeout(20):
            while usage["generation_tokens"] < 3:
                await asyncio.sleep(0.01)
        await server.front.idle()
        assert usage == {"prompt_tokens": 2, "cached_tokens": 1, "generation_tokens": 3}


async def test_every_api_says_when_to_retry():
    async def refuse(submission):
        raise RateLimitError("Later.", 17)

    async with serving(api_key_file=KEY_FILE) as server, server.session(CLIENT) as http:
        server.engine.submit = refuse
        for path, body in (
            ("/v1/chat/completions", {"messages": HELLO}),
            ("/v1/responses", {"input": "a"}),
            ("/v1/messages", {"model": "smol", "messages": HELLO, "max_tokens": 5}),
        ):
            response = await http.post(path, json=body | {"stream": True})
            assert (response.status, response.headers["Retry-After"]) == (429, "17")
            assert (await response.json())["error"]["type"] == "rate_limit_error"
        async with AsyncClient(server.front.grpc_address, api_key=CLIENT) as client:
            with pytest.raises(RateLimitError) as refusal:
                await client.generate("a")
        assert refusal.value.retry_after == 17
        assert server.front.service.counts["queue_full"] == 0


def test_a_client_follows_its_name_and_is_never_given_out_again():
    def reload(before, **keys):
        after = ApiKeys([Tenant(name, frozenset([key_digest(key)])) for name, key in keys.items()], before)
        return after, {key: after.identify("", f"Bearer {key}").client for key in keys.values()}

    keys, first = reload(None, a="1", b="2", c="3")
    keys, second = reload(keys, new="3", b="1", a="4")
    assert (second["4"], second["1"]) == (first["1"], first["2"])
    keys, _ = reload(keys, a="4")
    _, last = reload(keys, a="4", b="2", c="3")
    assert len({*first.values(), second["3"], last["2"], last["3"]}) == 6
