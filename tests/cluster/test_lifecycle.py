"""Workers that come and go, and coordinators that do."""

import json
import os
import select
import signal
import socket
import threading
from contextlib import closing, suppress

import psutil
import pytest

from tests.checkpoints import SMOLLM2, smollm2_folder
from tests.cluster.processes import free_port
from tests.serving import wait_until


class Relay:
    """Passes connections on to a port. While `dropping`, what comes back from there is lost."""

    def __init__(self, port: int) -> None:
        self.dropping = False
        self.dropped = b""
        self._port, self._listener = port, socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._run, daemon=True).start()

    def close(self) -> None:
        with suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _run(self) -> None:
        with suppress(OSError):
            while near := self._listener.accept()[0]:
                with suppress(OSError), near, socket.create_connection(("127.0.0.1", self._port)) as far:
                    while data := (source := select.select([near, far], [], [])[0][0]).recv(1 << 16):
                        if source is far and self.dropping:
                            self.dropped += data
                        else:
                            (far if source is near else near).sendall(data)


def on_rank_start(tmp_path, code):
    (tmp_path / "sitecustomize.py").write_text(f"import os, sys, time\nif '--slot' in sys.orig_argv:\n    {code}")
    return {"PYTHONPATH": str(tmp_path)}


@pytest.mark.full
def test_a_killed_coordinator_gets_the_same_ranks_back_though_they_had_different_steps(processes, tiny_model, tmp_path):
    port, ready, alive = free_port(), tmp_path / "ready", tmp_path / "alive"
    with closing(Relay(port)) as relay:
        a = processes.worker(f"127.0.0.1:{port}", "--name=a", "--ready-file", ready, "--alive-file", alive)
        b = processes.worker(relay.address, "--name=b")
        a.wait_for(r"Waiting for the coordinator .*\(connection refused\)")
        touched = alive.stat().st_mtime_ns
        assert not ready.exists()
        first = processes.coordinator(tiny_model, "-tp", 2, port=port)
        expected, ranks = first.generate(40), a.ranks() | b.ranks()
        wait_until(lambda: ready.exists() and alive.stat().st_mtime_ns > touched, "the probes' files")

        relay.dropping = True
        body = json.dumps({"prompt": [0x123] * 100}).encode()
        with first.host.connect(first.wait_serving()) as client:
            client.sendall(
                b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n" % len(body) + body
            )
            wait_until(lambda: b"\x23\x01\0\0" * 100 in relay.dropped, "a step that only one rank gets")
            first.kill()
        relay.dropping = False

        second = processes.coordinator(tiny_model, "-tp", 2, "--max-queued-requests", 7, port=port)
        assert second.generate(40) == expected
        assert "with the weights that it had kept" in second.log
        assert len(ranks) == 2 and a.ranks() | b.ranks() == ranks and ready.exists()

        (rank,) = a.ranks()
        os.kill(psutil.Process(rank).threads()[-1].id, signal.SIGTERM)  # Any thread may be given a signal.
        second.wait_for("has drained and left")
        a.process.terminate()
        assert a.wait_exit() == 0 and not ready.exists() and not alive.exists()


@pytest.mark.full
def test_a_coordinator_may_die_often_in_the_middle_of_steps(processes, tiny_model):
    port = free_port()
    worker = processes.worker(f"127.0.0.1:{port}", "--ranks", 2)
    replies, ranks = [], []
    for ending in (signal.SIGKILL, signal.SIGINT, signal.SIGKILL, signal.SIGKILL):
        coordinator = processes.coordinator(tiny_model, "-tp", 2, port=port)
        replies.append(coordinator.generate(40))
        ranks.append(worker.ranks())
        streams = [coordinator.stream(2000, seed) for seed in range(3)]
        assert coordinator.status()["running"] == len(streams)
        coordinator.process.send_signal(ending)
        coordinator.wait_exit()
    assert replies == replies[:1] * 4 and ranks == ranks[:1] * 4


@pytest.mark.full
def test_other_model_flags_mean_a_reload_and_the_grace_period_ends(processes, tiny_model, tmp_path):
    port, ready = free_port(), tmp_path / "ready"
    worker = processes.worker(f"127.0.0.1:{port}", "--ready-file", ready)
    first = processes.coordinator(tiny_model, port=port)
    expected, ranks = first.generate(20), worker.ranks()
    first.kill()
    second = processes.coordinator(tiny_model, "--block-size", 16, port=port)
    assert second.generate(20) == expected and not worker.ranks() & ranks

    brief = processes.worker(second.worker_address, "--grace-period", 2, "--ready-file", ready := tmp_path / "brief")
    wait_until(ready.exists, "the second worker's weights")
    second.wait_gangs("serving", "serving")
    ranks = brief.ranks()
    second.kill()
    brief.wait_for("The weights are freed")
    wait_until(lambda: not ready.exists() and not brief.ranks() & ranks, "the rank to end", 10)
    assert processes.coordinator(tiny_model, "--block-size", 16, port=port).generate(20) == expected


@pytest.mark.full
@pytest.mark.parametrize(("drain_timeout", "moved"), [(300, 0), (0, 1)])
def test_a_gang_leaves_while_streams_go_on_unchanged(processes, tiny_model, drain_timeout, moved):
    coordinator = processes.coordinator(tiny_model, "--log-format=json", "--drain-timeout", drain_timeout)
    leaving, staying = (processes.worker(coordinator.worker_address, "--log-format=json") for _ in range(2))
    coordinator.wait_gangs("serving", "serving")
    expected = [stream.finish() for stream in [coordinator.stream(600, seed) for seed in range(2)]]

    streams = [coordinator.stream(600, seed) for seed in range(2)]
    assert [gang["running"] for gang in coordinator.status()["gangs"]] == [1, 1]
    leaving.process.terminate()
    assert [stream.finish() for stream in streams] == expected
    assert leaving.wait_exit() == 0
    assert coordinator.metric("resumed_requests_total") == moved
    status = coordinator.status()
    assert (len(status["gangs"]), status["gang_restarts"], status["last_failure"]) == (1, 0, None)
    for process in (coordinator, leaving, staying):
        assert all(json.loads(line)["message"] for line in process.log.splitlines())


@pytest.mark.full
def test_a_gang_joins_while_another_serves(processes, tiny_model):
    coordinator = processes.coordinator(tiny_model)
    first = processes.worker(coordinator.worker_address)
    expected = coordinator.generate(100)
    processes.worker(coordinator.worker_address)
    while [gang["state"] for gang in coordinator.status()["gangs"]] != ["serving"] * 2:
        assert coordinator.generate(100) == expected
    first.process.terminate()
    assert first.wait_exit() == 0 and coordinator.generate(100) == expected


@pytest.mark.full
def test_a_worker_goes_on_when_one_of_its_gangs_is_given_up(processes, tiny_model):
    coordinator = processes.coordinator(tiny_model, "--max-restarts", 0)
    worker = processes.worker(coordinator.worker_address, "--ranks", 2)
    coordinator.wait_gangs("serving", "serving")
    os.kill(min(worker.ranks()), signal.SIGKILL)
    worker.wait_for("Some of this worker's ranks are given up.* closed its connection")
    assert len(coordinator.generate(5)) == 5 and len(worker.ranks()) == 1


@pytest.mark.full
def test_the_coordinator_fetches_no_weights_of_a_hub_model(processes, tmp_path):
    smollm2_folder()
    coordinator = processes.coordinator(SMOLLM2, "--max-model-len", 256, env={"HF_HUB_CACHE": str(tmp_path / "hub")})
    processes.worker(coordinator.worker_address)
    assert len(coordinator.generate(3)) == 3
    fetched = {file.name for file in tmp_path.glob("hub/*/snapshots/*/*")}
    assert fetched == {"config.json", "generation_config.json"}


@pytest.mark.parametrize("has_started", [False, True])
def test_ranks_die_with_a_killed_worker(processes, tmp_path, has_started):
    """Even one that is stopped, or that has not yet asked to."""
    delay = "print('Starting', flush=True); worker = os.getppid()\n    while os.getppid() == worker: time.sleep(0.01)"
    worker = processes.worker(f"127.0.0.1:{free_port()}", env=None if has_started else on_rank_start(tmp_path, delay))
    worker.wait_for("Waiting for the coordinator" if has_started else "Starting")
    (rank,) = worker.ranks()
    if has_started:
        os.kill(rank, signal.SIGSTOP)
    worker.kill()
    wait_until(lambda: not worker.ranks(), "the rank to end", 30)


@pytest.mark.full
def test_a_rank_that_keeps_crashing_on_starting_ends_its_worker(processes, tmp_path):
    crash = on_rank_start(tmp_path, "print('Illegal instruction', file=sys.stderr); os._exit(4)")
    worker = processes.worker(f"127.0.0.1:{free_port()}", "--log-format=json", env=crash)
    assert worker.wait_exit() == 1
    messages = [json.loads(line)["message"] for line in worker.log.splitlines()]
    assert "Illegal instruction" in messages and "5 times in a row. The last exited with status 4" in messages[-1]


@pytest.mark.parametrize("make", [os.mkfifo, lambda file: file.write_text("mine")])
def test_a_probes_file_never_replaces_another(processes, tmp_path, make):
    make(file := tmp_path / "file")
    worker = processes.worker(f"127.0.0.1:{free_port()}", "--ready-file", file)
    assert worker.wait_exit() == 1 and "would be removed" in worker.log and file.exists()
