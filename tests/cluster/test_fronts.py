"""Several fronts before a real coordinator, with a simulated worker."""

import json
import re
import signal
import socket
from contextlib import ExitStack, closing, suppress
from http.client import HTTPConnection, IncompleteRead
from operator import itemgetter
from pathlib import Path
from random import Random

import psutil
import pytest

from shardline import Client
from shardline.errors import ConfigError
from shardline.system.ports import listen
from tests.serving import wait_until

ENDLESS = {"prompt": "a", "max_tokens": 8000, "stream": True}


@pytest.fixture
def cluster(monkeypatch, request):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "scripts")
    from simulated_cluster import simulated_cluster

    flags = ("--api-server-count", 2, "--seed", 1, "--max-num-seqs", 4, "--max-queued-requests", 1)
    with simulated_cluster(None, *flags, *getattr(request, "param", ()), step_seconds=0.02) as cluster:
        yield cluster
        print(cluster.log)


def fronts(cluster) -> list[psutil.Process]:
    return sorted(psutil.Process(cluster.coordinator.pid).children(), key=lambda front: front.pid)


def connect(cluster, front: psutil.Process) -> HTTPConnection:
    """The kernel chooses the front, so try until it chooses this one."""
    for _ in range(100):
        connection = HTTPConnection(cluster.http_url.removeprefix("http://"), timeout=120)
        assert ask(connection, "/ready") == (200, {"status": "ok"})
        if connection.sock.getsockname() in [tuple(each.raddr) for each in front.net_connections()]:
            return connection
        connection.close()
    pytest.fail("connections do not spread over the fronts")


def ask(connection: HTTPConnection, path: str, body: dict | None = None, key: str = ""):
    connection.request("POST" if body else "GET", path, body and json.dumps(body), {"Authorization": f"Bearer {key}"})
    reply = connection.getresponse()
    return reply if body and body.get("stream") else (reply.status, json.load(reply))


def has_ended(process: psutil.Process) -> bool:
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


def test_fronts_act_as_one_server_and_a_dead_one_takes_only_its_own_streams(cluster):
    doomed, spared = fronts(cluster)
    assert cluster.log.count("Tool call parser") == 1
    for address in (cluster.http_url, cluster.grpc_address):
        with pytest.raises(ConfigError, match="in use"):
            listen("127.0.0.1", int(address.rpartition(":")[2]), "--port")
    with closing(connect(cluster, doomed)) as first, closing(connect(cluster, spared)) as second:
        short, sequence = {"prompt": "a", "max_tokens": 3}, Random(1)
        replies = [ask(each, "/v1/completions", short)[1] for each in (first, second)]
        seeded = [ask(first, "/v1/completions", short | {"seed": sequence.getrandbits(64)})[1] for _ in replies]
        assert [each["choices"] for each in replies] == [each["choices"] for each in seeded], "--seed is one sequence"
        assert seeded[0]["choices"] != seeded[1]["choices"]
        assert re.fullmatch(r"fp_\w+", *{reply["system_fingerprint"] for reply in replies})
        assert [ask(each, "/status")[1]["generation_tokens"] for each in (first, second)] == [12, 12]

        lost, kept = (ask(each, "/v1/completions", ENDLESS) for each in (first, second))
        others = [connect(cluster, doomed) for _ in range(3)]
        for count, connection in enumerate(others, 2):  # Two fill the rows, and the third the queue.
            wait_until(lambda count=count: cluster.metrics()["requests_running"] == count, "the rows")
            connection.request("POST", "/v1/completions", json.dumps(ENDLESS))
        wait_until(lambda: cluster.metrics()["requests_waiting"] == 1, "the queue")
        with closing(connect(cluster, spared)) as refused:
            assert ask(refused, "/v1/completions", {"prompt": "a"})[0] == 429

        for file in Path(cluster.model).glob("*.json"):  # The next front needs none of them.
            file.unlink()
        doomed.kill()
        with pytest.raises((IncompleteRead, ConnectionError)):
            lost.read()
        for connection in others:
            connection.close()
        wait_until(lambda: "Front 0 was killed" in cluster.log and len(fronts(cluster)) == 2, "another front")
        with closing(connect(cluster, fronts(cluster)[1])) as third:
            status = ask(third, "/status")[1]
            assert (status["running"], status["waiting"]) == (1, 0)
            assert ask(third, "/v1/completions", short)[0] == 200
            large = {"messages": [{"role": "user", "content": "a"}], "padding": " " * 2**19}  # For its helper process.
            assert ask(third, "/tokenize", large) == ask(third, "/tokenize", large | {"padding": ""})
            assert ask(third, "/tokenize", large)[0] == 200
        with Client(cluster.grpc_address) as client:
            assert len(client.generate("a", max_tokens=3).token_ids) == 3
        assert cluster.metrics()['requests_total{outcome="length"}'] == 6
        assert all(b"error" not in kept.readline() for _ in range(20))

    orphans = fronts(cluster)
    orphans[0].suspend()
    cluster.coordinator.kill()
    wait_until(lambda: all(map(has_ended, orphans)), "the fronts to die with their coordinator")


@pytest.mark.full
@pytest.mark.parametrize("cluster", [("--api-key", "simulated", "other")], indirect=True)
def test_a_key_has_one_share_over_all_fronts(cluster):
    first, second = fronts(cluster)
    with ExitStack() as stack:
        *hogs, refused, other = (stack.enter_context(closing(connect(cluster, f))) for f in [first] * 5 + [second] * 2)
        for count, connection in enumerate(hogs, 1):  # Four fill the rows, and the fifth the queue.
            connection.request("POST", "/v1/completions", json.dumps(ENDLESS), {"Authorization": "Bearer simulated"})
            expected = (min(count, 4), count // 5)
            load = itemgetter("requests_running", "requests_waiting")
            wait_until(lambda load=load, expected=expected: load(cluster.metrics()) == expected, "the request")
        short = {"prompt": "a", "max_tokens": 3}
        assert ask(refused, "/v1/completions", short, key="simulated")[0] == 429
        assert ask(other, "/v1/completions", short, key="other")[0] == 200
        assert cluster.metrics()['requests_total{outcome="queue_full"}'] == 1


@pytest.mark.full
def test_a_frozen_front_is_replaced(cluster):
    frozen = fronts(cluster)[1]
    frozen.suspend()
    wait_until(lambda: "Front 1 was killed" in cluster.log and len(fronts(cluster)) == 2, "another front")
    connect(cluster, fronts(cluster)[1]).close()


def test_sigterm_to_every_process_drains_every_front_and_frees_the_ports(cluster):
    both = fronts(cluster)
    connections = [connect(cluster, front) for front in both * 2]
    replies = [ask(each, "/v1/completions", ENDLESS | {"max_tokens": 100}) for each in connections[:2]]
    for process in (*both, cluster.coordinator):
        process.send_signal(signal.SIGTERM)
    wait_until(lambda: "Finishing requests" in cluster.log, "the drain")
    # The coordinator logs the drain before its fronts have heard of it.
    wait_until(lambda: [ask(each, "/ready")[0] for each in connections[2:]] == [503, 503], "both fronts to drain")
    assert all(b'"finish_reason":"length"' in reply.read() for reply in replies)
    assert cluster.coordinator.wait(60) == 0 and all(map(has_ended, both))
    assert "Traceback" not in cluster.log and "starts again" not in cluster.log
    for connection in connections:
        connection.close()
    for address in (cluster.http_url, cluster.grpc_address):
        socket.create_server(("127.0.0.1", int(address.rpartition(":")[2]))).close()


@pytest.mark.full
@pytest.mark.parametrize("cluster", [("--api-key", "simulated", "other")], indirect=True)
def test_a_stored_response_is_found_by_every_front_and_outlives_its_own(cluster):
    maker, other = fronts(cluster)
    with closing(connect(cluster, maker)) as first, closing(connect(cluster, other)) as second:
        turn = {"input": "Hello", "max_output_tokens": 3}
        _, made = ask(first, "/v1/responses", turn, "simulated")
        maker.kill()
        assert ask(second, f"/v1/responses/{made['id']}", key="simulated") == (200, made)
        onwards = turn | {"previous_response_id": made["id"]}
        assert ask(second, "/v1/responses", onwards, "other")[0] == 400
        assert (
            ask(second, "/v1/responses", onwards, "simulated")[1]["usage"]["input_tokens"]
            > made["usage"]["total_tokens"]
        )
