"""Every API reuses its last turn's token ids, within one API key and cache salt."""

import pytest

from shardline import AsyncClient
from shardline.coordinator.front.text import token_cache
from tests.coordinator.front.scripted import ids, serving

ROUTES = {
    "completions": lambda text: {"prompt": text},
    "chat/completions": lambda text: {"messages": [{"role": "user", "content": text}]},
    "messages": lambda text: {"model": "smol", "max_tokens": 9, "messages": [{"role": "user", "content": text}]},
    "responses": lambda text: {"input": text},
}


@pytest.mark.parametrize(("api", "caching"), [*((api, True) for api in [*ROUTES, "grpc"]), ("completions", False)])
async def test_a_turn_reuses_only_what_its_own_key_and_salt_sent(api, caching, monkeypatch):
    lengths, encode = [], token_cache._encode
    monkeypatch.setattr(token_cache, "_encode", lambda by, texts: lengths.extend(map(len, texts)) or encode(by, texts))
    text = "So" + "".join(f" {api} {number} goes on" for number in range(600))
    senders = [("a", ""), ("b", ""), ("a", "salt")]
    async with serving(api_key=["a", "b"], enable_prefix_caching=caching) as server:
        server.engine.max_model_len = 8192
        for turn, (key, salt) in enumerate(senders * 2):
            text += " and on"
            lengths.clear()
            if api == "grpc":
                async with AsyncClient(server.front.grpc_address, api_key=key) as client:
                    await client.generate(text, cache_salt=salt)
            else:
                async with server.session(key) as http:
                    assert (await http.post(f"/v1/{api}", json=ROUTES[api](text) | {"cache_salt": salt})).status == 200
            assert sum(lengths) < 2500 if caching and turn >= len(senders) else sum(lengths) >= len(text)
            assert str(ids(text))[1:-1] in str(server.engine.streams[-1].prompt)
