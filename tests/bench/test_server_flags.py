"""`shardline bench MODEL` starts a server of its own, which sees the user's flags and environment."""

import json
import os
import subprocess

import pytest

from scripts.simulated_cluster import write_tiny_model
from tests.serving import SHARDLINE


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
