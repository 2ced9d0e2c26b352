"""Conversations on a server of several ranks whose pool holds few of them, with a host KV cache and a killed worker."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import product

import pytest

from shardline import Client
from tests.adapters import save_adapter
from tests.checkpoints import save_random_checkpoint
from tests.cluster.processes import Processes, free_port
from tests.draft_models import drafting, save_draft
from tests.e2e.reference import LOGPROB_TOLERANCE
from tests.e2e.test_cache_groups import FLAGS, converse
from tests.e2e.test_images import GREEDY, errors
from tests.images import chat, picture, save_image_model
from tests.serving import serve, wait_until

HOST_HITS = 'tier_hit_tokens_total{tier="host"}'
MTP = ("--speculative-config", '{"method": "mtp", "num_speculative_tokens": 2}')


@pytest.mark.full
@pytest.mark.parametrize(
    ("family", "options", "flags", "blocks"),
    [
        ("qwen3_moe", {}, ("-tp", 2), 14),
        ("deepseek_v3", {}, ("-tp", 2), 14),
        ("deepseek_v3", {}, ("-tp", 2, "-dcp", 2), 14),
        ("qwen3", {}, ("dflash",), 14),
        ("gpt_oss", {}, ("-tp", 2), 22),
        ("qwen3_5_text", {"draft": True}, ("-pp", 2, *MTP), 30),
    ],
    ids=["GQA", "MLA", "MLA split by position", "with a draft model", "windowed", "hybrid in stages"],
)
def test_every_reply_is_the_undisturbed_one(tmp_path, family, options, flags, blocks):
    folder, seeds = save_random_checkpoint(tmp_path / "model", family, vocab_size=40, **options), range(6)
    if "dflash" in flags:
        flags = (
            "--speculative-config",
            json.dumps(drafting(save_draft(tmp_path / "draft", folder, "dflash"), 3, "dflash")),
        )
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
        max(server.workers().items())[1].kill()
        assert [each.result() for each in conversations] == expected
        before = server.metric(HOST_HITS)
        assert list(users.map(converse, [client] * len(seeds), seeds)) == expected
        wait_until(lambda: server.metric("kv_usage_ratio") == 0, "every block to return", 30)
        assert 0 < before < server.metric(HOST_HITS) and server.metric("gang_restarts_total") == 1
        assert all(server.metric(f'tier_received_bytes_total{{tier="{tier}"}}') for tier in ("gpu", "host"))


@pytest.mark.full
def test_a_worker_that_kept_its_weights_serves_the_next_coordinator_from_its_pinned_memory(tmp_path):
    folder, port = save_random_checkpoint(tmp_path / "model", "llama", vocab_size=40), free_port()
    flags, replies = (*FLAGS, "--num-gpu-blocks-override", 14, "--kv-offloading-size", 0.01), []
    with closing(Processes(tmp_path)) as processes:
        processes.worker(f"127.0.0.1:{port}", "--name=a")
        for kept in (False, True):
            coordinator = processes.coordinator(folder, *flags, port=port)
            wait_until(
                lambda own=coordinator: own.wait_serving() and own.status()["gangs"][0]["host_kv_tokens"], "pins"
            )
            with Client(coordinator.wait_for(r"grpc://(\S+)")) as client, ThreadPoolExecutor(6) as users:
                replies.append(list(users.map(converse, [client] * 6, range(6))))
            assert coordinator.metric(HOST_HITS)
            assert ("with the weights that it had kept" in coordinator.log) == kept
            coordinator.kill()
    assert replies[0] == replies[1]


@pytest.mark.full
@pytest.mark.parametrize("family", ["qwen3_vl", "qwen3_5", "gemma3"])
def test_prompts_that_differ_only_in_their_image_or_adapter_each_get_their_own_blocks_back(tmp_path, family):
    base, processor = save_image_model(tmp_path / "base", family)
    targets = r".*language_model.*\.(k|v|down)_proj"
    models = {"base": base, "tuned": save_adapter(tmp_path / "tuned", tmp_path / "base", r=4, target_modules=targets)}
    chats = [["Look", picture(61, 37, seed), "and say what it shows. " * 4] for seed in range(5)]
    flags = ("--dtype", "float32", "--block-size", 16, "--max-model-len", 192, "--served-model-name", "base")
    flags += ("--num-gpu-blocks-override", 36, "--kv-offloading-size", 0.1)
    with (
        serve(tmp_path / "base", *flags, "--lora-modules", f"tuned={tmp_path / 'tuned'}") as server,
        Client(server.grpc_address) as client,
    ):

        def ask(name, parts):
            reply = client.chat(chat(*parts), model=name, max_tokens=4, **GREEDY)
            off, _ = errors(models[name], processor, parts, reply.token_ids, [each.logprob for each in reply.logprobs])
            assert off.max() <= LOGPROB_TOLERANCE
            return reply

        wait_until(lambda: server.metric('gang_host_kv_tokens{gang="0"}'), "the host KV cache")
        for name, parts in [("base", chats[0]), *product(models, chats)]:  # Asking twice shows reuse.
            ask(name, parts)
        for name in models:
            before = server.metric(HOST_HITS)
            assert all(ask(name, parts).usage.cached_tokens >= 32 for parts in chats)
            wait_until(lambda before=before: server.metric(HOST_HITS) > before, "hits on the host", 10)
