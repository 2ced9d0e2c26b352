"""Signal handlers raise in the main thread, so the client runs in a process of its own."""

import asyncio
import sys
from subprocess import PIPE

import pytest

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
