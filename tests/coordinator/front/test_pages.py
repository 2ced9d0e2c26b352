"""A server with no key is not for any web page to call."""

import pytest

from tests.coordinator.front.scripted import serving


@pytest.mark.parametrize(
    ("flags", "headers", "status"),
    [
        ({}, {"Origin": "https://evil.example"}, 403),
        ({}, {"Origin": "null"}, 403),
        ({}, {"Origin": "http://localhost:3000", "Host": "localhost:8000"}, 403),
        ({}, {"Host": "evil.example:8000", "Origin": "http://evil.example:8000"}, 403),
        ({}, {"Host": "127.0.0.1.evil.example"}, 403),
        ({}, {"Host": "evillocalhost"}, 403),
        ({}, {"Host": "LocalHost:9000", "Origin": "http://localhost:9000"}, 200),
        ({}, {"Host": "[::1]:8000"}, 200),
        ({}, {"Host": "0.0.0.0:8000"}, 200),
        ({"host": "0.0.0.0"}, {"Host": "llm.example"}, 200),
        ({"host": "0.0.0.0"}, {"Origin": "https://evil.example"}, 403),
        ({"allowed_origins": ["https://chat.example"]}, {"Origin": "https://chat.example"}, 200),
        ({"allowed_origins": ["https://chat.example"]}, {"Host": "chat.example"}, 200),
        ({"allowed_origins": ["https://chat.example"]}, {"Host": "evil.example"}, 403),
        ({"allowed_origins": ["*"]}, {"Host": "a.example", "Origin": "https://b.example"}, 200),
        ({"api_key": ["k"]}, {"Host": "a.example", "Origin": "https://b.example", "Authorization": "Bearer k"}, 200),
    ],
)
async def test_a_post_that_needs_no_preflight(flags, headers, status):
    async with serving(**flags) as server, server.session() as http:
        headers = headers | {"Content-Type": "text/plain"}
        response = await http.post("/v1/completions", data='{"prompt": "a"}', headers=headers)
        assert response.status == status and len(server.engine.streams) == (status == 200)
        assert status == 200 or "--allowed-origins" in (await response.json())["error"]["message"]
        assert (await http.get("/status", headers=headers)).status == status
        assert (await http.get("/health", headers=headers)).status == 200
