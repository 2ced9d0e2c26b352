"""`shardline batch --endpoint` on its own local Ray, against a server that can be made to stall and fail."""

import asyncio
import contextlib
import os
import pty
import re
import signal
import subprocess
import sys
from collections import Counter
from pathlib import Path

import psutil
import pytest

from tests.batch.fake_server import MODEL, fake_server, refusal
from tests.batch.running import Run, batch, descendants, private_home, results, wait_until_all_end, write_rows
from tests.serving import SHARDLINE, wait_until

ROWS = 200


@pytest.fixture
def home():
    with private_home() as environment:
        yield environment | {"SHARDLINE_API_KEY": "key"}


@pytest.fixture
def server():
    with fake_server(api_key="key") as server:
        yield server


@pytest.fixture
def args(server, tmp_path):
    write_rows(tmp_path / "in.jsonl", [{"id": f"id{n}", "prompt": str(n)} for n in range(ROWS)])
    return [MODEL, "-i", tmp_path / "in.jsonl", "-o", tmp_path / "out.jsonl", "--endpoint", server.url]


def stall(server, *numbers):
    async def before(text):
        if int(text) in numbers:
            await asyncio.Event().wait()

    server.before = before


def answers(path):
    return [(row["custom_id"], row["response"]["body"]["choices"][0]["text"]) for row in results(path)]


@pytest.mark.full
def test_slow_rows_hold_up_nothing_and_a_killed_driver_redoes_no_saved_row(home, server, args, tmp_path):
    state = tmp_path / "out.jsonl.state"
    stall(server, 0, 9, 100)
    run = batch(home, *args, "--concurrency", 6)
    run.wait_for(lambda: len(list(state.glob("part-*"))) == ROWS // 8 - 3, "all parts but those of the slow rows")
    assert len(server.answered) == ROWS - 3
    assert server.most_in_flight <= 6
    assert "Another run is writing" in batch(home, *args).ends(1)
    for process in descendants(home):
        with contextlib.suppress(psutil.NoSuchProcess):
            assert not any(word.endswith("dashboard.py") for word in process.cmdline())

    run.process.kill()
    wait_until_all_end(home)
    assert not (tmp_path / "out.jsonl").exists()
    assert "another --max-tokens" in batch(home, *args, "--max-tokens", 5).ends(1)

    stall(server)
    server.asked.clear()
    log = batch(home, *args).ends()
    assert sorted(int(body["prompt"]) for body in server.asked) == [*range(16), *range(96, 104)]
    assert answers(tmp_path / "out.jsonl") == [(f"id{n}", str(n)) for n in range(ROWS)]
    assert re.fullmatch(
        r"Resuming: 176 of 200 rows are already saved.\n(.* of 200 rows, .*\n)*"
        r"Read 48 tokens and generated 72 in .*\nDone in \d+ s: 200 answers and 0 errors are in .*out.jsonl\n",
        log,
    )
    assert "Every row was already saved" in batch(home, *args).ends()


@pytest.mark.full
def test_a_driver_killed_while_ray_starts_leaves_nothing(home, args):
    def agents():
        found = []
        for process in descendants(home):
            with contextlib.suppress(psutil.Error):
                found += [process] * any("agent" in word.lower() for word in process.cmdline()[:3])
        return found

    run = batch(home, *args)
    for agent in run.wait_for(agents, "Ray's agents"):
        agent.suspend()  # As one that is still starting, it does not notice that its raylet is gone.
    run.process.kill()
    wait_until_all_end(home)


def test_what_would_fail_every_row_is_refused_at_once_and_saves_nothing(home, server, args, tmp_path):
    assert "refused the API key" in batch(home, *args, "--api-key", "wrong").ends(1)
    write_rows(tmp_path / "in.jsonl", [{"url": "/v1/completions", "body": {"model": "gpt-4o", "prompt": "Hi"}}])
    assert "--served-model-name gpt-4o" in batch(home, *args).ends(1)
    assert "must be a path" in batch(home, *args, "-o", "ftp://127.0.0.1/out").ends(1)
    assert (os.listdir(tmp_path), server.asked) == (["in.jsonl"], [])


def test_without_ray_the_command_says_how_to_install_it(home, args):
    program = "import sys; sys.modules['ray'] = None; from shardline.cli import main; main()"
    assert "pip install 'shardline[ray]'" in Run(home, sys.executable, "-c", program, "batch", *args).ends(1)


@pytest.mark.full
def test_a_server_that_fails_midway_leaves_no_error_row(home, server, args, tmp_path):
    async def fail_late(text):
        return refusal(503, "No gang.") if int(text) >= 100 else None

    server.before = fail_late
    log = batch(home, *args, "--recovery-timeout", 20).ends(1)
    assert "96 of 200 rows are saved. The same command resumes." in log
    assert log.endswith("(--recovery-timeout): No gang.\n")
    stall(server)
    batch(home, *args).ends()
    assert answers(tmp_path / "out.jsonl") == [(f"id{n}", str(n)) for n in range(ROWS)]


FULL_DISK = """
import errno, os

def fsync(descriptor):
    path = f"/proc/self/fd/{descriptor}"
    if os.path.isfile(path) and b'"batch_req_101"' in open(path, "rb").read():
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

os.fsync = fsync
"""


@pytest.mark.full
def test_a_full_disk_is_one_message_and_leaves_only_whole_parts(home, args, tmp_path):
    Path(home["HOME"], "sitecustomize.py").write_text(FULL_DISK)
    log = batch(home | {"PYTHONPATH": os.pathsep.join([home["HOME"], *sys.path])}, *args).ends(1)
    assert re.search(r"\nError: Cannot write \S+part-00000012.jsonl: No space left on device. Free [^\n]*\n$", log)
    assert not descendants(home) and not list(tmp_path.rglob("*unfinished*"))


@pytest.mark.full
@pytest.mark.parametrize("victim", ["ray::MapWorker", "ray::MapBatches"])
def test_ray_runs_a_lost_stage_again(home, server, args, tmp_path, victim):
    rows = 600  # More parts than are read ahead, so the reader is still at work.
    write_rows(tmp_path / "in.jsonl", [{"id": f"id{n}", "prompt": str(n), "_": "x" * 2**17} for n in range(rows)])
    release = []

    async def hold(text):
        while not release:
            await asyncio.sleep(0.1)

    server.before = hold
    run = batch(home, *args, "--concurrency", 4)
    run.wait_for(lambda: server.asked, "the first row")
    [stage] = [each for each in psutil.Process(run.process.pid).children(True) if each.name().startswith(victim)]
    stage.kill()
    release.append(True)
    run.ends()
    assert answers(tmp_path / "out.jsonl") == [(f"id{n}", str(n)) for n in range(rows)]


@pytest.mark.full
def test_an_input_that_changes_during_the_job_ends_it(home, server, args, tmp_path):
    rows = [{"prompt": str(n), "_": "x" * 2**17} for n in range(640)]  # More parts than are read ahead.

    async def touch(text):
        os.utime(tmp_path / "in.jsonl")

    write_rows(tmp_path / "in.jsonl", rows)
    server.before = touch
    assert re.search(r"\nError: \S+in.jsonl changed while the job ran. [^\n]*\n$", batch(home, *args).ends(1))


@pytest.mark.full
def test_a_terminal_shows_the_bar_and_ctrl_c_stops_cleanly(home, server, args, tmp_path):
    stall(server, ROWS - 1)
    ours, theirs = pty.openpty()
    command = [*SHARDLINE, "batch", *map(str, args), "-o", str(tmp_path / "parts")]
    process = subprocess.Popen(command, env=home | {"TERM": "xterm", "COLUMNS": "120"}, stderr=theirs)
    os.close(theirs)
    shown = b""
    while not re.search(rb"199 of 200 rows, 0 errors, [\d,]+ tokens/s, 0:00:\d\d left", shown):
        shown += os.read(ours, 2**16)
    wait_until(lambda: len(results(tmp_path / "parts")) == ROWS - 8, "the whole parts")
    process.send_signal(signal.SIGINT)
    with contextlib.suppress(OSError):  # The terminal closes.
        while text := os.read(ours, 2**16):
            shown += text
    assert process.wait() == 130
    assert b"192 of 200 rows are saved" in shown and b"Traceback" not in shown
    wait_until_all_end(home)
    assert Counter(server.answered).most_common(1)[0][1] == 1
