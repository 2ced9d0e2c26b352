"""Bad input and lost processes: one clear message, the right exit status, and nothing left behind."""

import json
import os
import shutil
import signal
import socket
import urllib.request

import psutil
import pytest

from shardline import Client, GenerationError, InvalidRequestError, QueueFullError, UnavailableError
from shardline.worker.collectives.selection import FORCE
from tests.checkpoints import edit_tensors, save_random_checkpoint
from tests.serving import full, launch, serve, wait_until, with_fault

CONTEXT = 100_000
ENDLESS = {"max_tokens": CONTEXT - 10, "ignore_eos": True}
NO_TOKENIZER = "--skip-tokenizer-init"
TENSOR = "model.layers.1.mlp.up_proj.weight"
NAN_TOKEN = 7


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return save_random_checkpoint(tmp_path_factory.mktemp("model"), "llama", max_position_embeddings=CONTEXT)


@pytest.fixture
def copy(checkpoint, tmp_path):
    return shutil.copytree(checkpoint, tmp_path / "model")


def assert_failed(server, *words: str) -> None:
    assert server.wait_exit() == 1
    *earlier, last = server.log.splitlines()
    assert last.startswith("Error: ") and all(word in last for word in words)
    assert not [line for line in earlier if "Error" in line or "Traceback" in line]


def assert_refused(model, flags: list, *words: str) -> str:
    with launch(model, NO_TOKENIZER, "-tp", 2, *flags) as server:
        assert_failed(server, *words)
        assert "Serving" not in server.log
        return server.log


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--hf-overrides", '{"architectures": ["MambaForCausalLM"]}'], ["Mamba", "LlamaForCausalLM"]),
        full(["--hf-overrides", '{"rope_parameters": {"rope_type": "longrope"}}'], ["longrope", "yarn"]),
        full(["--max-model-len", "1M"], [f"--max-model-len {CONTEXT} or less"]),
    ],
    ids=["architecture", "rope", "context"],
)
def test_an_unsupported_model_is_refused_before_loading(checkpoint, flags, words):
    assert "Loading" not in assert_refused(checkpoint, flags, *words)


def test_a_mistyped_folder(tmp_path):
    assert_refused(tmp_path / "typo", [], "no folder", "typo")


@pytest.mark.parametrize("flag", ["--port", "--grpc-port"])
def test_a_busy_port(checkpoint, flag):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        assert "Loading" not in assert_refused(checkpoint, [flag, port], str(port), "in use", flag)


def test_a_truncated_file(copy):
    file = copy / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-100])
    assert "Loading" not in assert_refused(copy, [], str(file), "truncated")


@pytest.mark.full
def test_a_worker_does_not_restart_on_weights_that_differ_in_one_value(copy):
    with serve(copy, NO_TOKENIZER) as server:
        edit_tensors(copy, lambda tensors: tensors["lm_head.weight"][501, 3].add_(1))
        server.workers()[0].kill()
        assert server.wait_exit() == 1
        assert "weight files were modified" in server.log.splitlines()[-1]


def test_a_missing_tensor(copy):
    edit_tensors(copy, lambda tensors: tensors.pop(TENSOR))
    assert_refused(copy, [], TENSOR)


@pytest.mark.full
def test_a_misshapen_tensor(copy):
    edit_tensors(copy, lambda tensors: tensors.update({TENSOR: tensors[TENSOR][:199]}))
    assert_refused(copy, [], TENSOR, "199", "200")


@pytest.mark.full
def test_a_pool_beyond_memory(checkpoint):
    assert_refused(checkpoint, ["--num-gpu-blocks-override", 10**12], "more than memory holds")


class TestBadRequests:
    @pytest.fixture(scope="class")
    @classmethod
    def server(cls, checkpoint, tmp_path_factory):
        folder = shutil.copytree(checkpoint, tmp_path_factory.mktemp("nan") / "model")
        edit_tensors(folder, lambda tensors: tensors["model.embed_tokens.weight"][NAN_TOKEN].fill_(float("nan")))
        with serve(folder, NO_TOKENIZER, "--max-num-seqs", 2, "--max-queued-requests", 1) as server:
            yield server

    @pytest.fixture
    def client(self, server):
        with Client(server.grpc_address) as client:
            yield client
        wait_until(lambda: server.metric("requests_running") == 0, "the requests to be aborted", seconds=30)
        assert server.metric("requests_waiting") == server.metric("kv_usage_ratio") == 0

    @staticmethod
    def endless(client):
        return client.stream([1, 3], temperature=0, logit_bias={NAN_TOKEN: -100}, **ENDLESS)

    def test_they_do_not_disturb_another(self, client):
        with self.endless(client) as bystander:
            tokens = next(bystander).token_ids
            with pytest.raises(InvalidRequestError, match=f"> {CONTEXT - 1} maximum"):
                client.generate([1] * CONTEXT)
            with pytest.raises(GenerationError, match="NaN"):
                client.generate([1] * 40 + [NAN_TOKEN], max_tokens=5)
            # This one starts like the failed one, and is given its blocks.
            assert len(client.generate([1] * 35, max_tokens=1).token_ids) == 1
            for _ in range(40):
                tokens += next(bystander).token_ids
        with self.endless(client) as undisturbed:
            expected = []
            while len(expected) < len(tokens):
                expected += next(undisturbed).token_ids
        assert tokens == expected[: len(tokens)]

    def test_a_full_queue_refuses(self, server, client):
        with self.endless(client) as first:
            next(first)
            with self.endless(client) as second:
                next(second)
                with self.endless(client):
                    wait_until(lambda: server.metric("requests_waiting") == 1, "the queue to fill")
                    with pytest.raises(QueueFullError):
                        client.generate([1], max_tokens=1)

    def test_an_http_disconnect_aborts(self, server):
        aborted = 'requests_total{outcome="abort"}'
        before = server.metric(aborted)
        body = {"model": server.model_name, "prompt": [1], "stream": True, "logit_bias": {NAN_TOKEN: -100}}
        request = urllib.request.Request(
            f"{server.http_url}/v1/completions",
            json.dumps(body | ENDLESS).encode(),
            {"Content-Type": "application/json"},
        )
        with urllib.request.urlopen(request):
            wait_until(lambda: server.metric("requests_running") == 1, "the request to run")
        wait_until(lambda: server.metric(aborted) == before + 1, "the abort", seconds=30)
        assert server.metric("requests_running") == server.metric("kv_usage_ratio") == 0


def test_with_no_restarts_left_a_lost_worker_fails_its_streams_and_the_server(checkpoint):
    with serve(checkpoint, NO_TOKENIZER, "--max-restarts", 0) as server, Client(server.grpc_address) as client:
        stream = client.stream([1], **ENDLESS)
        next(stream)
        server.workers()[0].kill()
        with pytest.raises(UnavailableError, match="Worker 0 was killed"):
            list(stream)
        assert_failed(server, "Worker 0 was killed")


@pytest.mark.parametrize(
    ("fault", "ranks"), [("failing_to_load", 2), full("failing_to_load", 8), full("failing_every_step", 8)]
)
def test_one_failure_on_all_ranks_is_told_briefly_with_its_cause_last(checkpoint, fault, ranks):
    with launch(checkpoint, NO_TOKENIZER, "-tp", ranks, env=with_fault(fault)) as server:
        if fault == "failing_every_step":
            server.wait_ready()
            with Client(server.grpc_address) as client, pytest.raises(UnavailableError, match="6 times in a row"):
                client.generate([1], max_tokens=1)
        assert server.wait_exit() == 1
        lines = server.log.splitlines()
    assert len(lines) < 20 and sum("sitecustomize.py" in line for line in lines) == 1
    assert lines[-1].startswith("Error: ") and lines[-1].endswith("failed: ZeroDivisionError: division by zero")


def test_nothing_outlives_a_killed_coordinator(checkpoint):
    with serve(checkpoint, NO_TOKENIZER, "-tp", 2, env={FORCE: "1"}) as server:
        with Client(server.grpc_address) as client:
            client.generate([1], max_tokens=2)
        processes = [psutil.Process(server.process.pid), *server.workers().values()]
        mapped = {each.path for process in processes for each in process.memory_maps()}
        opened = {each.path for process in processes for each in process.open_files()}
        assert any("shardline-all-reduce" in path for path in mapped)
        server.workers()[1].suspend()
        server.process.kill()
        wait_until(lambda: not server.workers(), "the workers to exit", seconds=10)
    assert not [path for path in mapped | opened if path.startswith("/dev/shm/") and os.path.exists(path)]


@pytest.mark.parametrize(
    ("phase", "name"),
    [("spawning", "SIGINT"), ("loading", "SIGTERM"), full("spawning", "SIGTERM"), full("loading", "SIGINT")],
)
def test_a_signal_stops_start_up_quietly(checkpoint, phase, name):
    with launch(checkpoint, NO_TOKENIZER) as server:
        wait_until(server.workers if phase == "spawning" else lambda: "Loading" in server.log, phase)
        server.process.send_signal(signal.Signals[name])
        assert server.wait_exit() == 0
        assert "Error" not in server.log and "Traceback" not in server.log


def test_dummy_weights_serve_from_a_bare_config_until_a_signal(checkpoint, tmp_path):
    shutil.copy(checkpoint / "config.json", tmp_path)
    flags = [NO_TOKENIZER, "--load-format", "dummy"]
    with serve(tmp_path, *flags) as server, Client(server.grpc_address) as client:
        stream = client.stream([1], **ENDLESS)
        next(stream)
        server.process.send_signal(signal.SIGINT)
        with pytest.raises(UnavailableError, match="shutting down"):
            list(stream)
        assert server.wait_exit() == 0
        assert "Error" not in server.log and "Traceback" not in server.log


def test_a_missing_gpu_is_reported_without_waiting_for_the_model(tmp_path):
    os.mkfifo(tmp_path / "config.json")  # Reading it never ends, like a long download.
    with launch(tmp_path, "--device", "cuda", env={"CUDA_VISIBLE_DEVICES": ""}) as server:
        assert_failed(server, "finds no usable GPU", "--device cpu")
