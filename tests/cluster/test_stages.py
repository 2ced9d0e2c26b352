"""Pipeline stages as real processes."""

import json
import re
from contextlib import ExitStack, closing

import psutil
import pytest

from shardline import Client
from tests.checkpoints import save_random_checkpoint
from tests.cluster.network import Network
from tests.cluster.processes import Processes, free_port
from tests.e2e.recovery import CONTEXT, TOKENS_AFTER, assert_undisturbed, endless_stream, wait_for_loss, wait_for_tokens
from tests.e2e.reference import assert_serves_like_transformers
from tests.serving import full, launch, serve
from tests.worker.test_pipeline import CHECKPOINTS

TOKEN = {"SHARDLINE_JOIN_TOKEN": "secret"}
TOKENS = 150
MTP = ("--speculative-config", '{"method": "mtp", "num_speculative_tokens": 2}')


def save(folder, name, **config):
    family, options = CHECKPOINTS[name]
    return save_random_checkpoint(folder, family, **options, **config)


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        full("dense", ("-pp", 3)),
        full("dense", ("-pp", 2)),
        full("dense", ("-pp", 2, "-tp", 2)),
        full("moe", ("-pp", 2, "-tp", 2, "-ep", *MTP)),
        full("sparse", ("-pp", 2, "-tp", 2, *MTP)),
        full("hybrid", ("-pp", 2, "-tp", 2, *MTP)),
        full("windowed", ("-pp", 2, "-tp", 2)),
    ],
    ids=str,
)
def test_stages_match_transformers(tmp_path, name, flags):
    assert_serves_like_transformers(save(tmp_path, name), *flags)


@pytest.mark.full
@pytest.mark.parametrize(
    ("family", "config", "flags"),
    [
        ("glm_moe_dsa", {"num_hidden_layers": 6, "indexer_types": ["full", *["shared"] * 5]}, ("-tp", 2, "-dcp", 2)),
        ("qwen3_5_moe_text", {}, ()),
    ],
)
def test_stages_with_offloaded_experts_and_a_split_cache(tmp_path, family, config, flags):
    folder = save_random_checkpoint(tmp_path, family, draft=True, **config)
    layout = ("-pp", 2, "--cpu-offload-gb", 1, "--max-num-batched-tokens", 512, "--worker-timeout", 60, *flags, *MTP)
    assert_serves_like_transformers(folder, *layout)


@pytest.mark.full
def test_a_grammar_holds_and_a_killed_stage_is_named_and_its_stream_resumes(tmp_path):
    folder = save(tmp_path, "dense", tokenizer=True, max_position_embeddings=CONTEXT)
    ngram = ("--speculative-config", '{"method": "ngram", "num_speculative_tokens": 2}')
    with serve(folder, "-pp", 2, "--max-num-seqs", 4, *ngram) as server:
        assert re.search(r"Pipeline stages: layers 0-2 on rank 0, 3 on rank 1\.", server.log)
        with endless_stream(server) as tokens, Client(server.grpc_address) as client:
            schema = {"type": "array", "items": {"type": "boolean"}, "minItems": 3, "maxItems": 3}
            assert (
                len(json.loads(client.generate("Hi", structured_outputs={"json": schema}, max_tokens=200, seed=0).text))
                == 3
            )
            server.workers()[1].kill()
            wait_for_loss(server, 1)
            resumed = wait_for_tokens(tokens, len(tokens) + TOKENS_AFTER)
        assert re.search("Gang 0 is lost.* Worker 1 ", server.log)
        assert_undisturbed(server, resumed)


@pytest.mark.full
def test_more_stages_than_layers_are_refused(tiny_model):
    with launch(tiny_model, "-pp", 3, "--skip-tokenizer-init") as server:
        assert server.wait_exit() == 1 and "the model has 2 layers" in server.log.splitlines()[-1]


def alone(folder, tmp_path):
    (logs := tmp_path / "alone").mkdir()
    with closing(Processes(logs)) as processes:
        coordinator = processes.coordinator(folder)
        processes.worker(coordinator.worker_address)
        return coordinator.generate(TOKENS)


@pytest.mark.full
@pytest.mark.parametrize(
    ("name", "hosts", "ranks", "flags"),
    [("dense", "abc", 1, ()), ("moe", "ab", 1, MTP), ("sparse", "ab", 2, MTP), ("hybrid", "abc", 1, MTP)],
)
def test_stages_on_their_own_hosts_match_one_rank_through_a_kill(processes, tmp_path, name, hosts, ranks, flags):
    expected = alone(folder := save(tmp_path / "model", name), tmp_path)
    with ExitStack() as cleanup:
        network = Network(cleanup)
        layout = ("-pp", len(hosts), "-tp", ranks, "--worker-timeout", 60, *flags)
        coordinator = processes.coordinator(folder, *layout, host=network.hub, env=TOKEN)
        join = (coordinator.worker_address, "--ranks", ranks)
        workers = [processes.worker(*join, host=network.add_host(host), env=TOKEN) for host in hosts]
        stream = coordinator.stream(TOKENS)
        psutil.Process(min(workers[len(hosts) - 2].ranks())).kill()
        assert stream.finish() == expected
        assert coordinator.metric("resumed_requests_total") == 1 and "Between hosts, gloo uses TCP" in coordinator.log
        assert ranks == 1 or "span hosts" not in coordinator.log  # Each stage sums within its host.


@pytest.mark.full
def test_stages_keep_their_weights_for_the_next_coordinator(processes, tmp_path):
    expected, port = alone(folder := save(tmp_path / "model", "hybrid"), tmp_path), free_port()
    first = processes.coordinator(folder, "-pp", 3, *MTP, port=port)
    worker = processes.worker(first.worker_address, "--ranks", 3)
    streams, ranks = [first.stream(400, seed) for seed in range(3)], worker.ranks()
    first.kill()
    del streams
    second = processes.coordinator(folder, "-pp", 3, *MTP, port=port)
    assert second.generate(TOKENS) == expected and worker.ranks() == ranks
