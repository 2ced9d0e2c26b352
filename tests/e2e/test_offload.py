"""Expert offload through real servers."""

import random

import pytest

from shardline import Client
from tests import fp8_checkpoints, w4_checkpoints
from tests.checkpoints import save_random_checkpoint
from tests.e2e.reference import assert_serves_like_transformers
from tests.e2e.test_on_gpu import ON_GPU
from tests.serving import serve

MTP = ("--speculative-config", '{"method": "mtp", "num_speculative_tokens": 2}')
BESIDE_OTHERS = (*ON_GPU, "--gpu-memory-utilization", 1, "--worker-timeout", 60)


@pytest.mark.full
def test_whole_experts_on_three_ranks_match_transformers(tmp_path):
    folder = save_random_checkpoint(tmp_path, "glm4_moe", num_hidden_layers=4, draft=True)
    assert_serves_like_transformers(folder, "-tp", 3, "-ep", "--cpu-offload-gb", 0.001, *MTP)


@pytest.mark.gpu
@pytest.mark.parametrize("name", [fp8_checkpoints.BLOCKS, "nvfp4"])
def test_graphs_and_prefetches_give_the_same_bits(tmp_path, name):
    """The prompts take graphs without and with a prefetch, and an eager step."""
    shape = {"num_hidden_layers": 9, "max_position_embeddings": 4096}
    if name == "nvfp4":
        folder = w4_checkpoints.save_w4_checkpoint(tmp_path, name, **shape).folder
    else:
        folder = fp8_checkpoints.save_fp8_checkpoint(tmp_path, name, **shape).folder
    prompts = [random.Random(length).choices(range(1000), k=length) for length in (3, 40, 700, 2000, 700)]
    flags = (*BESIDE_OTHERS, "--skip-tokenizer-init", "--dtype", "bfloat16", "--no-enable-prefix-caching")

    def replies(*more):
        with serve(folder, *flags, *more) as server, Client(server.grpc_address) as client:
            found = [client.generate(each, max_tokens=12, seed=1, logprobs=2, ignore_eos=True) for each in prompts]
            assert ("Expert offload" in server.log) == bool(more) and "CUDA graphs" in server.log
        return [(reply.token_ids, [each.top for each in reply.logprobs]) for reply in found]

    assert replies("--cpu-offload-gb", 0.0015 if name == "nvfp4" else 0.02) == replies()
