import asyncio
import json
import socket

import pytest
from aiohttp import web

from shardline.batch import sender
from shardline.batch.rows import COMPLETIONS, Request
from shardline.batch.sender import Models, Sender, Server, base_url, served_models
from shardline.errors import ConfigError, UnavailableError
from tests.batch.fake_server import MODEL, fake_server, refusal
from tests.coordinator.front.scripted import CONTEXT, serving


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr(sender, "_FIRST_PAUSE", 0.005)
    with fake_server(api_key="key") as server:
        yield server


def target(server, patience=30.0, model=MODEL, key="key"):
    return Server(server.url, model, 1, patience, key)


async def send(server, model=MODEL, **options):
    async with Sender(target(server, **options)) as sending:
        return await sending.send(
            Request(COMPLETIONS, json.dumps({"prompt": "Hi"}).encode(), model), Models({MODEL: 100})
        )


def test_a_job_is_pinned_to_the_adapters_that_its_rows_ask_for():
    served = Models({}, {"base": "fp_1", "alias": "fp_1", "sql": "fp_2", "unused": "fp_3"})
    assert served.joint_fingerprint("base", ["alias", "unknown"]) == "fp_1"
    assert served.joint_fingerprint("base", ["sql", "base"]) == "fp_1+fp_2"


def script(server, *responses):
    """The row's first answers. A function is called for its answer, for ever."""
    waiting = list(responses)

    async def before(text):
        if text != "Hi" or not waiting:
            return None
        return waiting.pop(0) if isinstance(waiting[0], web.Response) else waiting[0]()

    server.before = before


async def test_a_busy_or_recovering_server_is_asked_again(server):
    script(server, refusal(429), refusal(503), web.Response(status=502, text="<html>"), refusal(500))
    outcome = await send(server)
    assert (outcome.code, outcome.body["choices"][0]["text"], server.asked.count({"prompt": "Hi"})) == (None, "Hi", 5)


async def test_a_full_queue_is_waited_for_beyond_the_recovery_timeout(server):
    script(server, *(refusal(429) for _ in range(6)))
    assert (await send(server, patience=0.01)).code is None


async def test_a_refused_row_is_its_own_error_and_is_sent_once(server):
    script(server, refusal(400, "Too long."))
    outcome = await send(server)
    assert (outcome.status, outcome.code, outcome.message) == (400, "invalid_request", "Too long.")
    assert len(server.asked) == 1
    assert (await send(server, model="other")).code == "model_not_found"


async def test_a_500_is_the_rows_own_only_if_the_server_serves_others(server):
    script(server, lambda: refusal(500, "NaN."))
    assert (await send(server))[2:] == ("server_error", "NaN.")

    async def always(text):
        return refusal(500, "Broken.")

    server.before = always
    with pytest.raises(UnavailableError, match="Broken"):
        await send(server, patience=0.2)


@pytest.mark.parametrize(
    ("response", "error", "message"),
    [
        (lambda: refusal(401), ConfigError, "refused the API key"),
        (lambda: refusal(404, "No such model."), ConfigError, "No such model"),
        (lambda: web.Response(status=400, text="Plain HTTP sent to an HTTPS port"), ConfigError, "HTTP 400"),
        (lambda: web.Response(text="<html>Log in</html>"), ConfigError, "not as an OpenAI server"),
        (lambda: web.Response(status=307, headers={"Location": "/elsewhere"}), ConfigError, "HTTP 307"),
        (lambda: refusal(503, "No gang."), UnavailableError, "served nothing for 0.1 s .*No gang"),
    ],
)
async def test_the_servers_failure_is_never_a_rows_result(server, response, error, message):
    script(server, response)
    with pytest.raises(error, match=message):
        await send(server, patience=0.1)


async def test_a_server_that_is_gone_or_silent_ends_the_job(server):
    with socket.socket() as taken:
        taken.bind(("127.0.0.1", 0))
        server.url = f"http://127.0.0.1:{taken.getsockname()[1]}"
        with pytest.raises(UnavailableError, match="served nothing"):
            await send(server, patience=0.1)
        with pytest.raises(UnavailableError, match="Cannot reach"):
            served_models(target(server), None)
        taken.listen()
        async with Sender(target(server, patience=0.1)) as sending:
            with pytest.raises(UnavailableError, match="does not answer"):
                await asyncio.wait_for(sending.watch(), 30)


def test_the_server_is_checked_before_any_row(server):
    assert served_models(target(server), 99) == Models({MODEL: 100}, {MODEL: "fp_1"})
    with pytest.raises(ConfigError, match="refused the API key"):
        served_models(target(server, key="wrong"), None)
    with pytest.raises(ConfigError, match=r"does not serve 'other'.*'echo'"):
        served_models(target(server, model="other"), None)
    with pytest.raises(ConfigError, match="must fit 100 tokens"):
        served_models(target(server), 100)


@pytest.mark.parametrize(
    ("prompt", "tokenizes", "max_tokens"),
    [
        ("a b c", True, 97),
        (["a", "a b"], True, 98),
        ([5, 6, 7, 8], True, 96),
        ([[5], [6, 7]], True, 98),
        ("a " * 100, True, None),
        (7, True, None),
        ("a b é", False, 90),
    ],
)
async def test_a_prompt_with_no_max_tokens_gets_the_rest_of_the_context(server, prompt, tokenizes, max_tokens):
    server.tokenizes = tokenizes
    request = Request(COMPLETIONS, json.dumps({"prompt": prompt}).encode(), MODEL, open_ended=True)
    async with Sender(target(server)) as sending:
        await sending.send(request, await sending.models())
    assert [body.get("max_tokens") for body in server.asked] == [max_tokens]


async def test_the_real_front_accepts_a_reply_that_fills_the_context_exactly():
    async with serving(served_model_name=[MODEL]) as real:
        async with Sender(Server(real.front.http_url, MODEL, 1, 30)) as sending:
            request = Request(COMPLETIONS, json.dumps({"prompt": "Tell me about café"}).encode(), MODEL, True)
            assert (await sending.send(request, await sending.models())).code is None
        [stream] = real.engine.streams
        assert len(stream.prompt) + stream.sampling.max_tokens == CONTEXT


def test_endpoints_as_people_write_them():
    assert {base_url(text) for text in ("h:81", "http://h:81/", "http://h:81/v1/")} == {"http://h:81"}
    for text in ("grpc://h:50051", "", "h:port", "http://me:secret@h", "http://h?key=secret", "h..example"):
        with pytest.raises(ConfigError, match="HTTP address"):
            base_url(text)


@pytest.mark.parametrize("failures", range(1, 9))
async def test_a_spell_of_500s_is_no_rows_error_whenever_it_ends(server, failures):
    async def before(text):
        return refusal(500) if len(server.asked) <= failures else None

    server.before = before
    assert (await send(server)).code is None


async def test_a_row_that_is_slow_to_fail_does_not_fail_the_job(server):
    async def before(text):
        if text == "Hi":
            await asyncio.sleep(0.2)
            return refusal(500)

    server.before = before
    assert (await send(server, patience=0.1)).code == "server_error"
    assert server.asked.count({"prompt": "Hi"}) == 3


async def test_the_system_probes_a_connection_that_waits_for_its_reply(server):
    async with Sender(target(server)) as sending:
        await sending.models()
        [[(connection, _)]] = sending._session.connector._conns.values()
        ours = connection.transport.get_extra_info("socket")
        assert ours.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE)
        assert ours.getsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE) <= 60
