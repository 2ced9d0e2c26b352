"""Real processes that are paused or asked to stop, which is not the loss of a gang."""

import asyncio
import os
import signal
import sys
import time

import pytest

from shardline.contracts import worker as contract
from shardline.system.supervisor import Supervisor
from tests.cluster.processes import SIMULATED_WORKER

LOADS_FOR_EVER = """
import sys, time
if "shardline.worker" in sys.orig_argv:
    from shardline.worker.process.startup import Startup
    Startup.load = lambda *_: (print("At the gate", flush=True), time.sleep(3600))
"""


def pause(process, seconds):
    process.send_signal(signal.SIGSTOP)
    time.sleep(seconds)
    process.send_signal(signal.SIGCONT)


@pytest.mark.full
def test_a_worker_sits_out_a_short_pause_of_its_coordinator(processes, tiny_model):
    coordinator = processes.coordinator(tiny_model, "--load-format", "dummy", "--max-restarts", 0)
    worker = processes.start(*SIMULATED_WORKER, "--coordinator", coordinator.worker_address)
    stream = coordinator.stream(400)
    pause(coordinator.process, 11)
    assert len(stream.finish()) == 400 and worker.process.poll() is None
    assert coordinator.metric("gang_restarts_total") == coordinator.metric("resumed_requests_total") == 0


@pytest.mark.full
def test_a_gang_comes_back_with_its_weights_after_a_long_pause(processes, tiny_model):
    coordinator = processes.coordinator(tiny_model, "--max-restarts", 0)
    worker = processes.worker(coordinator.worker_address)
    expected, ranks = coordinator.generate(300), worker.ranks()
    stream = coordinator.stream(300)
    pause(coordinator.process, contract.HANG_UP_SECONDS + 5)
    assert stream.finish() == expected and worker.ranks() == ranks
    coordinator.wait_for("with the weights that it had kept")
    assert coordinator.metric("gang_restarts_total") == 0


def test_sigterm_while_loading_is_no_loss(processes, tiny_model, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(LOADS_FOR_EVER)
    coordinator = processes.coordinator(tiny_model, "--max-restarts", 0)
    paths = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    worker = processes.worker(coordinator.worker_address, env={"PYTHONPATH": paths})
    worker.wait_for("At the gate")
    worker.process.terminate()
    assert worker.wait_exit() == 0
    coordinator.wait_for("has left while loading")
    assert coordinator.process.poll() is None and "lost" not in coordinator.log


async def test_a_rank_that_was_paused_with_its_supervisor_is_not_taken_for_frozen():
    exits, sleeper = [], (sys.executable, "-c", "import time; time.sleep(60)")
    options = contract.RankOptions("", "", 1)
    supervisor = Supervisor(options, lambda *ending: exits.append(ending), frozen_seconds=1.5, command=sleeper)
    supervisor.start()
    try:
        supervisor.slots[0].process.send_signal(signal.SIGSTOP)
        await asyncio.sleep(0.2)
        time.sleep(1.5)
        await asyncio.sleep(0.1)
        await asyncio.sleep(0.1)
        assert not exits
        while not exits:
            await asyncio.sleep(0.05)
        assert "is frozen" in exits[0][2]
    finally:
        await supervisor.end()
