"""`shardline bench MODEL` starts a server of its own, which sees the user's flags and environment."""

import json
import os
import subprocess
from contextlib import suppress

import psutil
import pytest

from scripts.simulated_cluster import write_tiny_model
from tests.serving import SHARDLINE, wait_until


def bench(folder, *flags, **environment):
    command = [*SHARDLINE, "bench", write_tiny_model(folder), "--workloads", "chat", "--json", "--", *flags]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | environment, timeout=240)


@pytest.mark.full
@pytest.mark.parametrize(
    ("flags", "environment"),
    [
        ([], {"SHARDLINE_API_KEY": "one two"}),
        (["--log-format", "json"], {"VLLM_API_KEY": "one"}),
        (["--api-key", "given"], {"SHARDLINE_API_KEY": "another"}),
    ],
)
def test_keys_and_json_logs_do_not_get_in_the_way(tmp_path, flags, environment):
    done = bench(tmp_path, "--device", "cpu", *flags, **environment)
    assert done.returncode == 0, done.stderr
    assert [figure["name"] for figure in json.loads(done.stdout)["figures"]] == ["chat"]


@pytest.mark.parametrize("flags", [("--data-parallel-size", "2"), ("--ssl-certfile", "any.pem")])
def test_flags_that_the_workloads_cannot_honour_are_refused(tmp_path, flags):
    done = bench(tmp_path, *flags)
    assert done.returncode and f"leave out {flags[0]}" in done.stderr
    assert "Loading" not in done.stderr and "Traceback" not in done.stderr


def test_the_server_ends_when_bench_is_killed(tmp_path):
    command = [*SHARDLINE, "bench", write_tiny_model(tmp_path), "--workloads", "chat", "--", "--device", "cpu"]
    with psutil.Popen(command) as process:
        try:
            wait_until(lambda: process.children(recursive=True)[1:], "the server's own children")
            started = process.children(recursive=True)
        finally:
            process.kill()
    try:
        wait_until(lambda: not any(map(is_alive, started)), "the server's end", 30)
    finally:
        for each in filter(is_alive, started):
            each.kill()


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
