"""Who may join. A refused worker says why once and exits 1, and the coordinator goes on."""

import shutil
from contextlib import closing

import pytest

from shardline.checkpoint.fingerprint import config_digest, weights_digest
from shardline.contracts.worker import PROTOCOL
from tests.certificates import issue
from tests.checkpoints import edit_tensors
from tests.cluster.processes import SIMULATED_WORKER, Processes, free_port

TOKEN = {"SHARDLINE_JOIN_TOKEN": "right"}


@pytest.fixture(scope="module")
def coordinator(tiny_model, tmp_path_factory):
    with closing(Processes(tmp_path_factory.mktemp("coordinator"))) as processes:
        yield processes.coordinator(tiny_model, "-tp", 2, env=TOKEN)


def assert_refused(worker, coordinator, reason):
    assert worker.wait_exit() == 1
    assert worker.log.count(reason) == 1 and reason in worker.log.splitlines()[-1] and "Traceback" not in worker.log
    assert coordinator.log.count(reason) == 1 and coordinator.process.poll() is None


def mtls_flags(certificate, authority=None):
    files = ("--mtls-certfile", certificate.certfile, "--mtls-keyfile", certificate.keyfile)
    return (*files, "--mtls-ca-certs", authority or certificate.authority)


@pytest.mark.parametrize(("flags", "reason"), [(["--join-token=guess"], "token is wrong"), ([], "token is missing")])
def test_a_worker_needs_the_join_token(processes, coordinator, flags, reason):
    assert_refused(processes.worker(coordinator.worker_address, "--ranks", 2, *flags), coordinator, reason)
    assert "guess" not in coordinator.log


def test_another_protocol_version_is_refused(processes, coordinator, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("from shardline.contracts import worker\nworker.PROTOCOL = 1")
    worker = processes.worker(coordinator.worker_address, env=TOKEN | {"PYTHONPATH": str(tmp_path)})
    assert_refused(worker, coordinator, f"protocol version is 1, and the coordinator's is {PROTOCOL}")


def test_ranks_that_would_be_left_over_are_refused(processes, coordinator):
    assert_refused(processes.worker(coordinator.worker_address, "--ranks", 3, env=TOKEN), coordinator, "--ranks 2")


def change_config(folder):
    config = folder / "config.json"
    config.write_text(config.read_text().replace("2048", "1024"))


def fine_tune(folder):
    edit_tensors(folder, lambda tensors: tensors["model.layers.1.self_attn.v_proj.weight"].add_(0.001))


def truncate(folder):
    weights = folder / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-1])


@pytest.mark.full
@pytest.mark.parametrize(
    ("change", "reason"),
    [(change_config, "config.json differs"), (fine_tune, "weights differ"), (truncate, "truncated or corrupt")],
)
def test_another_checkpoint_is_refused(processes, coordinator, tiny_model, tmp_path, change, reason):
    change(folder := shutil.copytree(tiny_model, tmp_path / "model"))
    assert_refused(processes.worker(coordinator.worker_address, "--model", folder, env=TOKEN), coordinator, reason)


def test_fingerprints_see_content_and_not_formatting(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    config = folder / "config.json"
    config.write_bytes(config.read_text().replace("\n", "\r\n").encode("utf-16"))
    assert config_digest(folder) == config_digest(tiny_model) and weights_digest(folder) == weights_digest(tiny_model)
    shutil.copy(tiny_model / "config.json", config)
    change_config(folder)
    fine_tune(folder)
    original, tuned = ((each / "model.safetensors").read_bytes() for each in (tiny_model, folder))
    header = 8 + int.from_bytes(original[:8], "little")
    assert len(tuned) == len(original) and tuned[:header] == original[:header]
    assert config_digest(folder) != config_digest(tiny_model) and weights_digest(folder) != weights_digest(tiny_model)


def test_a_token_is_required_off_loopback(processes, tiny_model):
    coordinator = processes.coordinator(tiny_model, "--worker-host", "0.0.0.0")
    assert coordinator.wait_exit() == 1
    assert "need a join token" in coordinator.log and len(coordinator.log.splitlines()) == 1


@pytest.fixture(scope="module")
def certificates(tmp_path_factory):
    ours, theirs = tmp_path_factory.mktemp("ours"), tmp_path_factory.mktemp("theirs")
    return {"coordinator": issue(ours), "worker": issue(ours, "worker"), "stranger": issue(theirs)}


@pytest.fixture(scope="module")
def tls_coordinator(tiny_model, tmp_path_factory, certificates):
    with closing(Processes(tmp_path_factory.mktemp("tls"))) as processes:
        flags = ("--load-format=dummy", "--log-format=json", *mtls_flags(certificates["coordinator"]))
        yield processes.coordinator(tiny_model, *flags)


@pytest.mark.parametrize("has_certificate", [False, True])
def test_mutual_tls_keeps_out_a_worker_without_our_certificate(
    processes, tls_coordinator, certificates, has_certificate
):
    flags = mtls_flags(certificates["stranger"], certificates["worker"].authority) if has_certificate else ()
    worker = processes.worker(tls_coordinator.worker_address, *flags)
    worker.wait_for("check the --mtls flags")
    assert "Joined" not in worker.log
    assert all(line.startswith("{") for line in tls_coordinator.log.splitlines())


def test_a_worker_refuses_a_coordinator_of_another_authority(processes, tls_coordinator, certificates):
    worker = processes.worker(tls_coordinator.worker_address, *mtls_flags(certificates["stranger"]))
    assert worker.wait_exit() == 1 and "is not signed by --mtls-ca-certs" in worker.log


def test_a_worker_joins_over_mutual_tls(processes, tls_coordinator, certificates):
    processes.worker(tls_coordinator.worker_address, *mtls_flags(certificates["worker"])).wait_for("Joined")


@pytest.mark.full
def test_a_gang_serves_over_mutual_tls(processes, tls_coordinator, certificates):
    processes.worker(tls_coordinator.worker_address, *mtls_flags(certificates["worker"]))
    assert len(tls_coordinator.generate(5)) == 5


@pytest.mark.full
def test_a_worker_that_is_sent_to_the_wrong_port_says_so(processes, tiny_model, certificates):
    coordinator = processes.coordinator(tiny_model, "--load-format=dummy")
    processes.start(*SIMULATED_WORKER, "--coordinator", coordinator.worker_address)
    processes.worker(f"127.0.0.1:{coordinator.wait_serving()}").wait_for("that is an HTTP port")
    processes.worker(coordinator.worker_address, *mtls_flags(certificates["worker"])).wait_for("check the --mtls flags")
    worker = processes.worker(coordinator.wait_for(r"grpc://\S+"))
    assert worker.wait_exit() == 1 and "Give the coordinator's --worker-port" in worker.log
    assert coordinator.log.count("not valid HTTP") == 1


@pytest.mark.full
def test_a_worker_at_a_public_port_is_not_asked_for_an_api_key(processes, tiny_model):
    port = free_port()
    processes.coordinator(tiny_model, "--api-key", "key", "--grpc-port", port)
    worker = processes.worker(f"127.0.0.1:{port}")
    assert worker.wait_exit() == 1 and "Give the coordinator's --worker-port" in worker.log
