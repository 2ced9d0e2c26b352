"""Conversations on a server of several ranks whose pool holds few of them, with a host KV cache and a killed worker."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from shardline import Client
from tests.checkpoints import save_random_checkpoint
from tests.e2e.test_cache_groups import FLAGS, converse
from tests.serving import serve, wait_until

HOST_HITS = 'tier_hit_tokens_total{tier="host"}'
MTP = ("--speculative-config", '{"method": "mtp", "num_speculative_tokens": 2}')


@pytest.mark.full
@pytest.mark.parametrize(
    ("family", "options", "flags", "blocks"),
    [
        ("qwen3_moe", {}, ("-tp", 2), 14),
        ("deepseek_v3", {}, ("-tp", 2), 14),
        ("gpt_oss", {}, ("-tp", 2), 22),
        ("qwen3_5_text", {"draft": True}, ("-pp", 2, *MTP), 30),
    ],
    ids=["GQA", "MLA", "windowed", "hybrid in stages"],
)
def test_every_reply_is_the_undisturbed_one(tmp_path, family, options, flags, blocks):
    folder, seeds = save_random_checkpoint(tmp_path, family, vocab_size=40, **options), range(6)
    with serve(folder, *FLAGS, "--no-enable-prefix-caching") as server, Client(server.grpc_address) as client:
        expected = [converse(client, seed) for seed in seeds]
    with (
        serve(folder, *FLAGS, *flags, "--num-gpu-blocks-override", blocks, "--kv-offloading-size", 0.1) as server,
        Client(server.grpc_address) as client,
        ThreadPoolExecutor(len(seeds)) as users,
    ):
        assert "Host KV cache: up to" in server.log
        wait_until(lambda: server.metric('gang_host_kv_tokens{gang="0"}'), "the host KV cache")
        conversations = [users.submit(converse, client, seed) for seed in seeds]
        wait_until(lambda: server.metric(HOST_HITS) or all(each.done() for each in conversations), "a hit on the host")
        server.workers()[1].kill()
        assert [each.result() for each in conversations] == expected
        before = server.metric(HOST_HITS)
        assert list(users.map(converse, [client] * len(seeds), seeds)) == expected
        wait_until(lambda: server.metric("kv_usage_ratio") == 0, "every block to return", 30)
        assert 0 < before < server.metric(HOST_HITS) and server.metric("gang_restarts_total") == 1
        assert all(server.metric(f'tier_received_bytes_total{{tier="{tier}"}}') for tier in ("gpu", "host"))
