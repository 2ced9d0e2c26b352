"""Real workers die, freeze and stick under open streams, and real servers drain."""

import re
import signal
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import pytest

from shardline import Client, GenerationError, UnavailableError
from tests.checkpoints import save_random_checkpoint
from tests.e2e.recovery import (
    CONTEXT,
    TOKENS_AFTER,
    assert_undisturbed,
    endless_stream,
    take_trace,
    wait_for_loss,
    wait_for_tokens,
)
from tests.serving import full, serve, wait_until, with_fault
from tests.worker.faults.sitecustomize import KILLING_SEED

FLAGS = ("--skip-tokenizer-init", "--dtype", "float32")
CHAOS = Path(__file__).parents[2] / "scripts" / "chaos.py"


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return save_random_checkpoint(tmp_path_factory.mktemp("model"), "llama", max_position_embeddings=CONTEXT)


@pytest.fixture(scope="module")
def cue(tmp_path_factory):
    return tmp_path_factory.mktemp("cue") / "stick"


@pytest.fixture(scope="module")
def faulty(cue):
    return with_fault("on_cue") | {"TEST_CUE": str(cue)}


class TestAGangOfTwo:
    @pytest.fixture(scope="class")
    @classmethod
    def server(cls, checkpoint, faulty):
        with serve(checkpoint, *FLAGS, "-tp", 2, "--enable-profiler", env=faulty) as server:
            yield server

    def test_any_rank_gives_a_trace_and_reports_its_steps(self, server):
        names = [
            f'rank_{name}_total{{gang="0",rank="{rank}"}}' for name in ("steps", "busy_seconds") for rank in (0, 1)
        ]
        with endless_stream(server) as tokens:
            events = take_trace(server, "seconds=0.1&rank=1")
            before = {name: server.metric(name) for name in names}
            wait_until(lambda: all(server.metric(name) > before[name] for name in names), "the metrics to move", 60)
            profiled = list(tokens)
        assert any(event["name"] == "aten::linear" for event in events)
        assert_undisturbed(server, profiled)

    @pytest.mark.parametrize("fault", [full("was killed"), full("is frozen"), "is stuck"])
    @pytest.mark.full
    def test_a_loss_is_noticed_within_ten_seconds_and_the_stream_resumes(self, server, cue, fault):
        old = server.workers()
        strike = {"was killed": old[1].kill, "is frozen": old[1].suspend, "is stuck": cue.touch}[fault]
        with endless_stream(server) as tokens:
            wait_for_tokens(tokens, 20)
            strike()
            struck_at = time.monotonic()
            wait_until(lambda: f"Gang 0 is lost, and will be formed again. Worker 1 {fault}" in server.log, fault, 60)
            assert time.monotonic() - struck_at < 10
            resumed = wait_for_tokens(tokens, len(tokens) + TOKENS_AFTER)
        assert not any(worker.is_running() for worker in old.values())
        assert_undisturbed(server, resumed)


@pytest.mark.full
@pytest.mark.parametrize("replicas", [1, 2])
def test_a_request_that_kills_gangs_is_failed_alone(checkpoint, faulty, replicas):
    with serve(checkpoint, *FLAGS, "-dp", replicas, env=faulty) as server:
        with ExitStack() as streams, Client(server.grpc_address) as client:
            bystanders = [streams.enter_context(endless_stream(server, seed)) for seed in range(3)]
            with pytest.raises(GenerationError, match=r"not tried again\. The last: Worker 0 was killed"):
                client.generate([1], seed=KILLING_SEED, max_tokens=5, request_id="killer")
            replies = [wait_for_tokens(tokens, len(tokens) + 20) for tokens in bystanders]
        assert server.metric("gang_restarts_total") == 4 and "Request killer is failed" in server.log
        for seed, tokens in enumerate(replies):
            assert_undisturbed(server, tokens, seed)


@pytest.mark.full
def test_two_replicas_share_requests_and_one_carries_on_alone(checkpoint):
    def running() -> list[float]:
        return [server.metric(f'gang_requests_running{{gang="{gang}"}}') for gang in (0, 1)]

    with serve(checkpoint, *FLAGS, "-dp", 2, "--max-restarts", 0) as server:
        with endless_stream(server, 0) as first, endless_stream(server, 1) as second:
            assert running() == [1, 1]
            server.workers()[1].kill()
            wait_for_loss(server, 1)
            replies = [wait_for_tokens(tokens, len(tokens) + TOKENS_AFTER) for tokens in (first, second)]
        assert server.metric("resumed_requests_total") == server.metric('gangs{state="serving"}') == 1
        wait_until(lambda: list(server.workers()) == [0], "the slot to be given up")
        assert "is given up. Worker 0 was killed" in server.log
        for seed, tokens in enumerate(replies):
            assert_undisturbed(server, tokens, seed)


@pytest.mark.parametrize("ending", ["finishes", full("second signal"), full("timeout"), full("failure")])
def test_sigterm_refuses_new_requests_and_drains(checkpoint, ending):
    limits = ("--worker-timeout", 500, "--max-restarts", 0, "--drain-timeout", 3 if ending == "timeout" else 500)
    with serve(checkpoint, *FLAGS, *limits) as server, Client(server.grpc_address) as client:
        worker = server.workers()[0]
        worker.suspend()  # So that the request cannot end before the test lets it.
        stream = client.stream([1], max_tokens=30, ignore_eos=True)
        wait_until(lambda: server.metric("requests_running"), "the request to start")
        server.process.terminate()
        wait_until(lambda: "Finishing requests" in server.log, "the drain")
        with pytest.raises(UnavailableError, match="shutting down"):
            client.generate([1], max_tokens=1)
        if ending == "finishes":
            worker.resume()
            assert sum(len(chunk.token_ids) for chunk in stream) == 30
        else:
            if ending == "second signal":
                server.process.send_signal(signal.SIGTERM)
            elif ending == "failure":
                worker.kill()
            with pytest.raises(UnavailableError, match="was killed" if ending == "failure" else "shutting down"):
                list(stream)
        assert server.wait_exit() == (ending == "failure") == ("Error" in server.log)


@pytest.mark.full
def test_a_short_run_of_the_chaos_script():
    flags = ["--requests", "12", "--strikes", "3", "-tp", "1", "--worker-timeout", "5"]
    run = subprocess.run([sys.executable, CHAOS, *flags], capture_output=True, text=True, check=False)
    assert run.returncode == 0, run.stdout + run.stderr
    assert "Strikes: 3 (2 kill, 1 freeze; " in run.stdout
    assert sum(map(int, re.findall(r"Replies: (\d+) equal, (\d+) tied .*, 0 wrong", run.stdout)[0])) == 12
