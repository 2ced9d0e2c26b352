"""Stored responses across two real coordinators, each with a simulated worker."""

import signal
import socket
from contextlib import ExitStack
from pathlib import Path

import openai
import pytest

from shardline.config.settings import Settings
from shardline.config.tenants import read_tenants
from shardline.coordinator.cluster.port import WorkerPort
from shardline.coordinator.front.access import ApiKeys
from shardline.coordinator.front.responses.peers import Peers
from shardline.v1.worker_pb2 import FoundResponse
from tests.certificates import issue
from tests.cluster.test_tenants import A, B, write_keys
from tests.deploy.control_plane import free_ports

ID = "resp_" + "0" * 32
TURN = {"input": "Hello", "max_output_tokens": 3}


@pytest.mark.full
def test_a_response_is_continued_read_and_deleted_on_another_coordinator(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "scripts")
    from simulated_cluster import API_KEY, simulated_cluster

    def start(port, **tenants):
        (folder := tmp_path / str(port)).mkdir()
        write_keys(folder, **tenants)
        flags = ("--worker-port", port, "--api-key-file", folder / "keys.yaml", "--api-key", API_KEY)
        peers = (f"127.0.0.1:{each}" for each in ports)  # As in the chart, each is among its own.
        return cleanup.enter_context(simulated_cluster(None, *flags, "--peers", *peers, step_seconds=0.001))

    def responses(cluster, key):
        client = openai.OpenAI(base_url=f"{cluster.http_url}/v1", api_key=key, max_retries=0, timeout=120)
        return cleanup.enter_context(client).responses

    ports = free_ports(2)
    with ExitStack() as cleanup:
        first = start(ports[0], a={"keys": [A]}, b={"keys": [B]})
        second = start(ports[1], b={"keys": [B]}, a={"keys": [A]})  # Each has the other's number here.
        here, there, stranger = responses(first, A), responses(second, A), responses(second, B)
        made = here.create(**TURN)
        for refused in (stranger.retrieve, stranger.delete):
            with pytest.raises(openai.NotFoundError, match="not stored for this API key"):
                refused(made.id)
        with pytest.raises(openai.BadRequestError, match="not stored for this API key"):
            stranger.create(**TURN, previous_response_id=made.id)

        assert there.retrieve(made.id) == made
        near, far = (each.create(**TURN, previous_response_id=made.id) for each in (here, there))
        assert far.usage.input_tokens == near.usage.input_tokens > made.usage.total_tokens
        there.delete(made.id)
        for each in (here, there):
            with pytest.raises(openai.NotFoundError, match="not stored"):
                each.retrieve(made.id)

        for ending in (signal.SIGSTOP, signal.SIGKILL):
            first.coordinator.send_signal(ending)
            with pytest.raises(openai.BadRequestError, match="did not answer"):
                there.create(**TURN, previous_response_id=near.id)
            assert there.create(**TURN, previous_response_id=far.id).usage.input_tokens > far.usage.total_tokens
        assert "Traceback" not in first.log + second.log


async def test_a_peer_needs_the_join_token_and_its_certificates_name(tmp_path, caplog):
    made = issue(tmp_path)
    secrets = {"mtls_certfile": made.certfile, "mtls_keyfile": made.keyfile, "mtls_ca_certs": made.authority}
    secrets["join_token"] = "token"
    port = WorkerPort(Settings("model", worker_port=0, **secrets), print, print, print)
    large = b"x" * 5 * 2**20  # Over gRPC's default limit.
    port.answer_peer = lambda query: FoundResponse(body=query.id.encode(), conversation=large)
    address = await port.open(own_workers=False)

    def peers(*others, **changes):
        return Peers(Settings("model", peers=[*others, address], **secrets | changes))

    try:
        with socket.create_server(("127.0.0.1", 0)) as silent:
            good = peers(f"127.0.0.1:{silent.getsockname()[1]}", mtls_server_name="localhost")
            assert await good.find(None, ID, False) == (ID.encode(), large)
            assert "Cannot ask" not in caplog.text  # The silent one was not waited for.
            assert await good.find(None, "resp_\ud800", False) == "unknown"
            assert await peers(mtls_server_name="another").find(None, ID, False) == "unanswered"
            assert await peers(join_token="wrong").find(None, ID, False) == "unanswered"
            assert "the same SHARDLINE_JOIN_TOKEN" in caplog.text
            Path(made.keyfile).write_text("half a key")
            assert await good.find(None, ID, False) == (ID.encode(), large)
            assert await peers().find(None, ID, False) == "unanswered"
    finally:
        await port.close()


def test_a_peers_tenant_must_match_by_name_and_by_key():
    def client(ours, name, key):
        digests = read_tenants([key], None)[0].key_digests if key else ()
        return ApiKeys(read_tenants(ours, None)).client_of(name, digests)

    assert (client([A, B], "key-2", B), client([], "", None)) == (2, 0)
    assert [client([A, B], "key-1", B), client([A], "", None), client([], "key-1", A)] == [None] * 3
