import asyncio
import json
import os
import pty
from dataclasses import replace
from subprocess import PIPE

import pytest
from rich.console import Console

from shardline.errors import ShardlineError
from shardline.status.source import StatusSource
from shardline.status.view import render
from tests.certificates import issue
from tests.coordinator.front.scripted import serving
from tests.serving import SHARDLINE


async def run(*arguments):
    process = await asyncio.create_subprocess_exec(*SHARDLINE, *arguments, stdout=PIPE, stderr=PIPE)
    output, errors = await process.communicate()
    return process.returncode, (output + errors).decode()


def fetch(url, api_key=None, ca_file=None):
    return asyncio.to_thread(lambda: StatusSource(url, api_key, ca_file).fetch())


def words(now, earlier):
    console = Console(width=200)
    with console.capture() as capture:
        console.print(render(now, earlier))
    return " ".join(capture.get().split())


async def test_status_and_chat_take_a_key_and_tls(tmp_path, monkeypatch):
    made = issue(tmp_path)
    monkeypatch.setenv("SHARDLINE_API_KEY", "key other\n")
    async with serving(api_key=["key"], ssl_certfile=made.certfile, ssl_keyfile=made.keyfile) as server:
        url, trust = server.front.http_url, ("--ca-file", made.authority)
        chat = ("chat", server.front.grpc_address, "-q", "Hello", *trust)
        as_json, table, reply, refusal = await asyncio.gather(
            run("status", "--url", f"{url}/v1/", "--json", *trust),
            run("status", "--url", url, *trust),
            run(*chat),
            run(*chat, "--api-key", "wrong"),
        )
        for arguments, message in (
            ((url, "wrong", made.authority), "refused the API key"),
            ((url, "", made.authority), "needs an API key"),
            ((url,), "not trusted.*--ca-file"),
            ((url.replace("https", "http"),), "Cannot reach.*https://"),
        ):
            with pytest.raises(ShardlineError, match=message):
                await fetch(*arguments)
    assert json.loads(as_json[1])["phase"] == "serving"
    assert table[0] == 0 and "node-b" in table[1] and "\x1b" not in table[1]
    assert reply == (0, "Hi there\n")
    assert refusal[0] == 1 and "SHARDLINE_API_KEY" in refusal[1]


async def test_a_wrong_address_is_explained(server):
    for url, message in (
        (f"grpc://{server.front.grpc_address}", "must be an HTTP address"),
        ("127.0.0.1:port", "must be an HTTP address"),
        ("http://user:secret@127.0.0.1:1", "no password"),
        ("user:secret@127.0.0.1:port", "no password"),
        (server.front.grpc_address, "Cannot reach"),
        (f"{server.front.http_url}/other", "no Shardline status.*404"),
    ):
        with pytest.raises(ShardlineError, match=message) as refusal:
            await fetch(url)
        assert "secret" not in str(refusal.value)


async def test_rates_are_since_the_earlier_snapshot(server):
    earlier, now = [await fetch(server.front.http_url) for _ in range(2)]
    earlier["uptime_seconds"] = 63
    now |= {"uptime_seconds": 65, "prompt_tokens": 5000, "generation_tokens": 300}
    now["gangs"][0]["ranks"][1] |= {"steps": 107, "busy_seconds": 1.75}
    shown = words(now, earlier)
    for part in (
        "smol: serving, up 0:01:05",
        "3 running, 4 waiting",
        "2,500 in, 150 out",
        "0 serving 3 4 25% 6,400 2 loading 50%",
        "0 0 node-a H100 7 - 0 1 node-b H100 107 5.00",
        "Gangs lost: 2. Last failure: Rank 1 on node-b went silent.",
    ):
        assert part in shown
    assert "- in, - out" in words(earlier, now)  # As after a restart.


async def test_a_workers_text_cannot_drive_the_terminal(server):
    cluster = server.engine.cluster
    cluster.gangs[0].ranks[0] = replace(cluster.gangs[0].ranks[0], worker="[red]a[/red]\x1b[2J")
    server.engine.cluster = replace(cluster, last_failure="[/bold]\x9b")
    shown = words(await fetch(server.front.http_url), None)
    assert "[red]a[/red]\\x1b[2J" in shown and "[/bold]\\x9b" in shown


@pytest.mark.full
async def test_in_a_terminal_it_follows_the_server_and_outlasts_it(server):
    async def wait_for(text):
        seen = b""
        while text not in seen:
            seen += await asyncio.to_thread(os.read, screen, 65536)

    screen, terminal = pty.openpty()
    command = (*SHARDLINE, "status", "--url", server.front.http_url)
    process = await asyncio.create_subprocess_exec(*command, stdout=terminal, env=os.environ | {"TERM": "xterm"})
    os.close(terminal)
    try:
        async with asyncio.timeout(60):
            await wait_for(b"node-b")
            server.engine.phase = "recovering"
            await wait_for(b"recovering")
            await server.front.stop()
            await wait_for(b"Cannot reach")
    finally:
        process.kill()
        await process.wait()
        os.close(screen)
