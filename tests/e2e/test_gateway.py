"""What a gateway sees of a real server: the metrics of the model-server protocol, and KV events."""

import json
import random
import urllib.request

import pytest
from prometheus_client.parser import text_string_to_metric_families

from shardline import Client
from tests.batch.running import free_port
from tests.checkpoints import save_random_checkpoint
from tests.kv_subscriber import subscribe
from tests.serving import serve, wait_until

BLOCK, BLOCKS = 8, 24


def check_protocol(server):
    """An endpoint picker sends no key, and takes one sample of each gauge."""
    with urllib.request.urlopen(f"{server.http_url}/metrics", timeout=30) as reply:
        families = {family.name: family for family in text_string_to_metric_families(reply.read().decode())}
    for name in ("num_requests_waiting", "num_requests_running", "kv_cache_usage_perc"):
        assert (families[f"vllm:{name}"].type, [each.value for each in families[f"vllm:{name}"].samples]) == (
            "gauge",
            [0],
        )
    (info,) = families["vllm:cache_config_info"].samples
    assert (info.labels["block_size"], info.labels["num_gpu_blocks"]) == (str(BLOCK), str(BLOCKS))


def check_hits(server, subscriber, rng):
    """Prompts of five times the cache's size. Each hit must be exactly what the events foretold."""
    hits = []
    with Client(server.grpc_address, api_key="key") as client:
        for _ in range(40):
            shared = random.Random(rng.randrange(8)).choices(range(10, 200), k=BLOCK * rng.randrange(1, 5))
            prompt = shared + rng.choices(range(10, 200), k=BLOCK + 1)
            foretold = subscriber.cached_length(prompt, BLOCK)
            assert client.generate(prompt, max_tokens=1).usage.cached_tokens == foretold
            wait_until(
                lambda prompt=prompt: subscriber.read().cached_length(prompt, BLOCK) == len(prompt) - 1, "events"
            )
            hits.append(foretold)
    assert hits[0] == 0 and len(set(hits)) > 2
    assert len(subscriber.prefixes) == BLOCKS - 1  # The last prompt's partial block is not cached.


@pytest.mark.full
def test_a_subscriber_knows_the_cache_through_evictions_a_lost_worker_and_a_killed_server(tmp_path):
    model, port, rng = save_random_checkpoint(tmp_path / "model", "llama"), free_port(), random.Random(0)
    events = {"enable_kv_cache_events": True, "endpoint": f"tcp://*:{port}", "topic": "kv@127.0.0.1:8000@m"}
    flags = [
        *("--skip-tokenizer-init", "--block-size", BLOCK, "--num-gpu-blocks-override", BLOCKS, "--max-model-len", 64),
        *("--api-key", "key", "--public-metrics"),
        *("--kv-events-config", json.dumps(events | {"publish_keyed_tokens": True})),
    ]
    with subscribe(f"tcp://127.0.0.1:{port}") as subscriber:
        with serve(model, *flags) as server:
            check_protocol(server)
            check_hits(server, subscriber, rng)
            server.workers()[0].kill()
            wait_until(lambda: not subscriber.read().prefixes, "the lost gang's blocks to be removed")
            check_hits(server, subscriber, rng)
            server.process.kill()
        assert subscriber.read().prefixes
        with serve(model, *flags) as server:
            wait_until(lambda: not subscriber.read().prefixes, "the new process to clear the index")
            check_hits(server, subscriber, rng)
