"""Signal handlers raise in the main thread, so the client runs in a process of its own."""

import asyncio
import sys
import threading
from subprocess import PIPE
from unittest.mock import MagicMock

import pytest

from shardline.sdk.client import Stream
from tests.coordinator.front.scripted import ids

# A signal can fall between any two lines. This tries each in turn, until the action is over before its turn comes.
INTERRUPTED_EVERYWHERE = """
import faulthandler, itertools, sys
from shardline import Client

def interrupt_after(lines):
    def trace(frame, event, arg):
        if event == "line" and next(passed) == lines:
            raise KeyboardInterrupt
        return trace
    passed = itertools.count()
    sys.settrace(trace)

for lines in itertools.count():
    faulthandler.dump_traceback_later(30, exit=True)
    with Client(sys.argv[1]) as client:
        try:
            interrupt_after(lines)
            {action}
            sys.settrace(None)
            break
        except KeyboardInterrupt:
            assert client.generate([1]).text == "Hi there"
print(lines)
"""


async def run(program, server):
    command = [sys.executable, "-c", program, server.front.grpc_address]
    process = await asyncio.create_subprocess_exec(*command, stdout=PIPE, stderr=PIPE)
    output, errors = await process.communicate()
    assert process.returncode == 0, errors.decode()
    return output.decode(), errors.decode()


@pytest.mark.parametrize(
    "action", ["client.generate([1])", "stream = client.stream([1]); stream.cancel()", "client.model_info()"]
)
async def test_a_client_works_and_closes_wherever_it_was_interrupted(server, action):
    lines, _ = await run(INTERRUPTED_EVERYWHERE.format(action=action), server)
    assert int(lines) > 5


@pytest.mark.parametrize("ending", ["", "import atexit; atexit.register(client.close)"])
async def test_a_program_exits_quietly_with_a_stream_open(server, ending):
    server.engine.script = ids("Hi")
    program = f"""
import sys
from shardline import Client
client = Client(sys.argv[1])
stream = client.stream([1])
print(next(stream).text)
{ending}
"""
    assert await run(program, server) == ("Hi\n", "")
    assert await server.engine.aborted()


async def test_an_interrupt_without_a_signal_ends_a_wait(server):
    server.engine.script = []
    program = """
import _thread, faulthandler, signal, sys, threading
from shardline import Client
faulthandler.dump_traceback_later(30, exit=True)
signal.signal(signal.SIGINT, signal.default_int_handler)
stream = Client(sys.argv[1]).stream([1])
try:
    threading.Timer(0.2, _thread.interrupt_main).start()
    next(stream)
except KeyboardInterrupt:
    print("interrupted")
"""
    assert await run(program, server) == ("interrupted\n", "")


async def test_calls_that_have_ended_keep_neither_their_callers_locals_nor_threads(server):
    program = """
import gc, sys, threading, weakref
from shardline import Client, InvalidRequestError

def work(client):
    local = set()
    client.generate([1])
    for refused in ({"request_id": "?" * 999}, {"top_p": 7}):  # By the client, and by the server.
        try:
            client.generate([1], **refused)
        except InvalidRequestError:
            print("refused")
    return weakref.ref(local)

gc.disable()
with Client(sys.argv[1]) as client:
    print(work(client)())
for thread in set(threading.enumerate()) - {threading.current_thread()}:
    thread.join()
"""
    assert await run(program, server) == ("refused\nrefused\nNone\n", "")


def test_a_dropped_stream_is_cancelled_on_another_thread():
    """The collector may drop it inside gRPC, whose locks that thread then holds."""
    cancelled, threads = threading.Event(), []
    call = MagicMock(responses=lambda: iter(lambda: cancelled.wait(30), True))
    call.cancel = lambda: threads.append(threading.current_thread()) or cancelled.set()
    dropper = threading.Thread(target=Stream, args=(call, "address"))
    dropper.start()
    assert cancelled.wait(30) and threads != [dropper]
