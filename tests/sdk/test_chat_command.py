import asyncio
import signal
import sys
from subprocess import PIPE

import pytest

from tests.coordinator.front.scripted import EOS, TOOLS_TEMPLATE, ids, serving, smollm
from tests.serving import full

# A test runner in the background passes SIGINT on as ignored, so put Python's handler back.
PROGRAM = """
import signal
from shardline.cli import main
signal.signal(signal.SIGINT, signal.default_int_handler)
main()
"""
over_both = pytest.mark.parametrize("over_http", [False, True])


def start_chat(server, *flags, over_http=False):
    address = f"{server.front.http_url}/v1" if over_http else f"grpc://{server.front.grpc_address}"
    command = [sys.executable, "-c", PROGRAM, "chat", address, *flags]
    return asyncio.create_subprocess_exec(*command, stdin=PIPE, stdout=PIPE, stderr=PIPE)


def prompt_of(*turns):
    text = "".join(f"<|im_start|>{role}\n{content}<|im_end|>\n" for role, content in turns)
    return ids(text + "<|im_start|>assistant\n")


async def test_a_conversation_keeps_its_history_until_cleared(server):
    process = await start_chat(server, "--system-prompt", "Be brief.")
    output, _ = await process.communicate(b"One\r\n\nTwo\n/clear\nThree\xff\n")
    assert (output, process.returncode) == (b"Hi there\n" * 3, 0)
    system = ("system", "Be brief.")
    assert [stream.prompt for stream in server.engine.streams[1:]] == [
        prompt_of(system, ("user", "One"), ("assistant", "Hi there"), ("user", "Two")),
        prompt_of(system, ("user", "Three\ufffd")),
    ]


async def test_the_models_text_cannot_drive_the_terminal(server):
    server.engine.script = [*ids("[red]a[/red]\x1b[2J\x9b\x07\r\n\té"), EOS]
    output, _ = await (await start_chat(server, "-q", "Hello")).communicate()
    assert output.decode() == "[red]a[/red]\\x1b[2J\\x9b\\x07\n\té\n"


async def test_reasoning_is_shown_apart_and_not_sent_back():
    async with serving(chat_template=TOOLS_TEMPLATE) as server:
        server.engine.script = [*ids("<think>\nHmm\x07\n</think>\n\nYes"), EOS]
        assert await (await start_chat(server)).communicate(b"One\nTwo\n") == (b"Yes\n" * 2, b"Hmm\\x07\n\n" * 2)
    prompt = smollm().text_of(server.engine.streams[1].prompt, "prompt")
    assert "Yes" in prompt and "Hmm" not in prompt


@over_both
async def test_ctrl_c_cancels_the_reply_and_not_the_chat(server, over_http):
    server.engine.script = ids("Hi")
    process = await start_chat(server, over_http=over_http)
    process.stdin.write(b"One\n")
    await process.stdout.readexactly(2)
    process.send_signal(signal.SIGINT)
    assert await server.engine.aborted()
    server.engine.script = [*ids("Again"), EOS]
    assert await process.communicate(b"Two\n") == (b"\nAgain\n", b"[cancelled]\n")


@pytest.mark.parametrize("over_http", [False, full(True)])
async def test_no_server_is_explained_without_a_traceback(server, over_http):
    await server.front.stop()
    process = await start_chat(server, over_http=over_http)
    _, errors = await process.communicate(b"Hello\n")
    assert process.returncode == 1
    assert b"shardline serve" in errors and b"Traceback" not in errors


async def test_a_url_carries_the_key_the_reasoning_and_the_servers_refusals():
    async with serving(chat_template=TOOLS_TEMPLATE, api_key=["secret-key"]) as server:
        server.engine.script = [*ids("<think>Hmm</think>Yes"), EOS]
        process = await start_chat(server, "--api-key", "secret-key", "--max-tokens", "20", over_http=True)
        output, errors = await process.communicate(b"One\n" + b"a " * 600 + b"\nTwo\n")
        assert output == b"Yes\n" * 2 and errors.count(b"Hmm") == 2 and b"prompt is too long" in errors
        assert server.engine.streams[1].prompt == prompt_of(("user", "One"), ("assistant", "Yes"), ("user", "Two"))
        _, errors = await (await start_chat(server, "-q", "Hello", over_http=True)).communicate()
        assert b"needs an API key" in errors and b"Traceback" not in errors
