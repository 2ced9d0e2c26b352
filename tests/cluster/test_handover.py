"""What a client sees when its coordinator is told to stop, or is killed."""

import http.client
import json
import re

import grpc
import pytest

from shardline import Client
from shardline.sdk.results import Generation
from shardline.v1 import inference_pb2 as pb
from shardline.v1.inference_pb2_grpc import InferenceStub
from tests.checkpoints import save_random_checkpoint
from tests.cluster.processes import SHARDLINE, SIMULATED_WORKER, Coordinator, free_port
from tests.serving import wait_until


@pytest.mark.parametrize("stopped", ["coordinator", pytest.param("worker", marks=pytest.mark.full)])
def test_requests_are_served_for_the_drain_delay_on_connections_that_then_close(processes, tiny_model, stopped):
    coordinator = processes.coordinator(tiny_model, "--load-format=dummy", "--drain-delay=600")
    if stopped == "coordinator":
        leaver, _ = coordinator, processes.start(*SIMULATED_WORKER, "--coordinator", coordinator.worker_address)
    else:
        leaver = processes.worker(coordinator.worker_address)
    connection = http.client.HTTPConnection("127.0.0.1", coordinator.wait_serving())

    def ask(path, body=None):
        connection.request("POST" if body else "GET", path, body, {"Content-Type": "application/json"})
        with connection.getresponse() as reply:
            reply.read()
            return reply.status, reply.will_close

    completion = "/v1/completions", json.dumps({"prompt": [5], "max_tokens": 2})
    assert [ask("/ready"), ask(*completion)] == [(200, False)] * 2
    leaver.process.terminate()
    wait_until(lambda: ask("/ready")[0] == 503, "/ready to fail")
    assert [ask("/health"), ask(*completion), ask(*completion)] == [(200, True)] * 3


@pytest.mark.full
def test_streams_outlive_their_coordinator_with_the_undisturbed_text(processes, tmp_path):
    model = save_random_checkpoint(
        tmp_path / "model", "llama", tokenizer=True, hidden_size=24, max_position_embeddings=2048
    )
    grpc_port, worker_port = free_port(), free_port()
    flags = ["--port=0", f"--grpc-port={grpc_port}", f"--worker-port={worker_port}", "--device=cpu", "--dtype=float32"]

    def start():  # With --seed, a new coordinator gives the same requests the same seeds.
        return processes.start(*SHARDLINE, "coordinator", model, *flags, "--seed=1", kind=Coordinator)

    long = {"max_tokens": 600, "ignore_eos": True}
    pattern = "([a-m]{3} [0-9]{2};){150}"
    asks = [
        long | {"temperature": 0, "frequency_penalty": 0.5, "prompt_logprobs": 0},
        long | {"n": 2, "repetition_penalty": 1.2},
        long | {"seed": 7, "presence_penalty": 1},
        {"max_tokens": 1500, "structured_outputs": {"regex": pattern}},
    ]

    def run(kill):
        nonlocal coordinator
        streams, chunks = [], []
        for options in asks:
            streams.append(client.stream("Once upon", **options))
            chunks.append([next(streams[-1])])
        if kill:
            assert coordinator.status()["running"] == 5
            coordinator.kill()
            coordinator = start()
        replies = [Generation.from_chunks([*first, *rest]) for first, rest in zip(chunks, streams, strict=True)]
        return [
            (each.text, each.token_ids, each.usage.completion_tokens, len(each.prompt_logprobs or ()))
            for reply in replies
            for each in reply.choices
        ]

    coordinator, _ = start(), processes.worker(f"127.0.0.1:{worker_port}")
    coordinator.wait_serving()
    with Client(f"127.0.0.1:{grpc_port}", resume_timeout=180) as client:
        undisturbed = run(kill=False)
        coordinator.kill()
        (coordinator := start()).wait_serving()
        assert run(kill=True) == undisturbed
        assert re.fullmatch(pattern, undisturbed[-1][0])
        assert 0 < coordinator.status()["generation_tokens"] < sum(reply[2] for reply in undisturbed)

        # Only a reply that is unfinished goes on, and tokens that break the grammar fail just their own request.
        with grpc.insecure_channel(client.address) as channel:
            generate, options = InferenceStub(channel).Generate, {"n": 2, "max_tokens": 4, "ignore_eos": True}
            request = pb.GenerateRequest(prompt={"text": "Once"}, options=options)
            request.resume.system_fingerprint = next(generate(request)).system_fingerprint
            request.resume.replies.add(index=0, finished=True)
            request.resume.replies.add(index=1, token_ids=client.tokenize("z", add_special_tokens=False)[-1:])
            assert [each.index for each in generate(request) for _ in each.token_ids] == [1] * 3
            request.options.structured_outputs.regex = pattern
            with pytest.raises(grpc.RpcError, match="grammar"):
                list(generate(request))
        assert coordinator.status()["gang_restarts"] == 0
