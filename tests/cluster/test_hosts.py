"""A coordinator and its workers, each in a network namespace and with a host name of its own."""

import json
from contextlib import ExitStack, closing

import pytest

from shardline.worker.collectives.rendezvous import RankInfo
from shardline.worker.collectives.selection import describe_rank, find_obstacle
from tests.cluster.network import Network
from tests.cluster.processes import Processes
from tests.serving import wait_until

TOKEN = {"SHARDLINE_JOIN_TOKEN": "a secret, naïve"}
TOKENS = 200
# Holds a rank in the middle of forming its gang for as long as a file exists.
GATE = """
import os, sys, time
if "shardline.worker" in sys.orig_argv:
    from shardline.worker.process.startup import Startup
    real = getattr(Startup, os.environ["TEST_STAGE"])
    def held(*arguments):
        print("At the gate", flush=True)
        while os.path.exists(os.environ["TEST_GATE"]):
            time.sleep(0.05)
        return real(*arguments)
    setattr(Startup, os.environ["TEST_STAGE"], held)
"""


@pytest.fixture
def network():
    with ExitStack() as cleanup:
        yield Network(cleanup)


@pytest.fixture(scope="module")
def one_workers_output(tiny_model, tmp_path_factory):
    with closing(Processes(tmp_path_factory.mktemp("alone"))) as processes:
        coordinator = processes.coordinator(tiny_model)
        processes.worker(coordinator.worker_address)
        tokens = coordinator.generate(TOKENS)
    assert len(tokens) == TOKENS and len(set(tokens)) > TOKENS // 2
    return tokens


@pytest.mark.full
def test_two_hosts_match_one_worker_also_when_the_link_between_them_is_cut(
    network, processes, tiny_model, one_workers_output
):
    a, b = network.add_host("a"), network.add_host("b")
    coordinator = processes.coordinator(tiny_model, "-tp", 2, host=network.hub, env=TOKEN)
    workers = [processes.worker(coordinator.worker_address, "--log-format=json", host=h, env=TOKEN) for h in (a, b)]
    assert coordinator.generate(20) == one_workers_output[:20]
    assert (
        "Gang 0 serves on a, b." in coordinator.log and "gloo for all sizes (the workers span hosts" in coordinator.log
    )

    for process in (coordinator, *workers):
        process.wait_for("Between hosts, gloo uses TCP")

    stream = coordinator.stream(TOKENS)
    network.separate(a, b)
    coordinator.wait_for(r"Gang 0 is lost.* cannot reach the worker [ab] at 192\.0\.2\.")
    assert coordinator.status()["waiting"] == 1
    network.restore()
    assert stream.finish() == one_workers_output
    assert all(json.loads(line)["message"] for worker in workers for line in worker.log.splitlines())


@pytest.mark.full
@pytest.mark.parametrize("cut", [0, 1])
def test_a_host_that_is_unplugged_comes_back(network, processes, tiny_model, one_workers_output, cut):
    hosts = network.add_host("a"), network.add_host("b")
    coordinator = processes.coordinator(tiny_model, "-tp", 2, host=network.hub, env=TOKEN)
    workers = [processes.worker(coordinator.worker_address, host=host, env=TOKEN) for host in hosts]
    stream = coordinator.stream(TOKENS)
    old_ranks = workers[cut].ranks()
    network.unplug(hosts[cut])
    coordinator.wait_for("Gang 0 is lost")
    assert coordinator.status()["waiting"] == 1
    wait_until(lambda: not old_ranks & workers[cut].ranks(), "the rank that is cut off to end itself", 60)
    network.restore()
    assert stream.finish() == one_workers_output


@pytest.mark.full
def test_a_whole_gang_that_is_unplugged_keeps_its_weights(network, processes, tiny_model, one_workers_output):
    host = network.add_host("a")
    coordinator = processes.coordinator(tiny_model, "-tp", 2, host=network.hub, env=TOKEN)
    worker = processes.worker(coordinator.worker_address, "--ranks", 2, host=host, env=TOKEN)
    stream, ranks = coordinator.stream(TOKENS), worker.ranks()
    network.unplug(host)
    coordinator.wait_for("Gang 0 is lost.* cut off")
    worker.wait_for("Waiting for the coordinator .*out of reach")
    assert coordinator.status()["waiting"] == 1
    network.restore()
    assert stream.finish() == one_workers_output
    assert worker.ranks() == ranks


@pytest.mark.full
@pytest.mark.parametrize(("stage", "whole_link"), [("connect", False), ("load", False), ("load", True)])
def test_a_cut_while_the_gang_forms_is_noticed(
    network, processes, tiny_model, one_workers_output, tmp_path, stage, whole_link
):
    """Between ranks 1 and 2, neither of which hosts the rendezvous."""
    a, b, c = map(network.add_host, "abc")
    (tmp_path / "sitecustomize.py").write_text(GATE)
    (gate := tmp_path / "gate").touch()
    held = {"PYTHONPATH": str(tmp_path), "TEST_STAGE": stage, "TEST_GATE": str(gate)}
    coordinator = processes.coordinator(tiny_model, "-tp", 3, host=network.hub, env=TOKEN)
    for host in (a, b):
        processes.worker(coordinator.worker_address, host=host, env=TOKEN)
    processes.worker(coordinator.worker_address, host=c, env=TOKEN | held).wait_for("At the gate")
    network.unplug(c) if whole_link else network.separate(b, c)
    gate.unlink()
    wait_until(lambda: "Gang 0 is lost" in coordinator.log, "the cut to be noticed", 30)
    network.restore()
    assert coordinator.generate(20) == one_workers_output[:20]


@pytest.mark.full
def test_hosts_that_never_reach_each_other_end_with_the_reason(network, processes, tiny_model):
    hosts = network.add_host("a"), network.add_host("b")
    network.separate(*hosts)
    coordinator = processes.coordinator(tiny_model, "-tp", 2, "--max-restarts", 1, host=network.hub, env=TOKEN)
    workers = [processes.worker(coordinator.worker_address, host=host, env=TOKEN) for host in hosts]
    for process in (coordinator, *workers):
        assert process.wait_exit() == 1
        assert "must reach each other on every TCP port" in process.log.splitlines()[-1]


def test_containers_with_one_host_name_do_not_open_each_others_process_ids():
    info = RankInfo(0, 2, "", "cpu", 8, "float32")
    here = describe_rank(info)
    assert here["view"] and find_obstacle(info, [here, here], False) is None
    assert "same processes" in find_obstacle(info, [here, here | {"view": "pid:[1]"}], False)
