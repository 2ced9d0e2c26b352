"""Pipeline stages in CUDA graphs, linked by NCCL. They can share one GPU."""

import re

import pytest

from tests.checkpoints import load_reference
from tests.cluster.test_stages import MTP, save
from tests.e2e.reference import assert_greedy, generate_together
from tests.e2e.test_on_gpu import ON_GPU, SHARE_GPUS
from tests.serving import serve
from tests.worker.test_cache_groups import text

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("dense", ("-pp", 2)),
        ("sparse", ("-pp", 2, *MTP)),
        ("hybrid", ("-pp", 3, *MTP)),
        ("moe", ("-pp", 2, "-tp", 2, "--disable-custom-all-reduce")),
    ],
    ids=["dense", "sparse", "hybrid", "moe"],
)
def test_stages_match_transformers(tmp_path, name, flags):
    folder, prompts = save(tmp_path, name), [text(length, length) for length in (1, 16, 70, 300)]
    flags = (*ON_GPU, "--dtype", "float32", "--skip-tokenizer-init", "--max-num-batched-tokens", 128, *flags)
    with serve(folder, *flags, "--gpu-memory-utilization", 1, "--worker-timeout", 60, env=SHARE_GPUS) as server:
        replies = generate_together(server.grpc_address, prompts, [30, 3, 18, 12])
        assert re.search(r"\d+ CUDA graphs", server.log)
    model = load_reference(folder)
    for prompt, reply in zip(prompts, replies, strict=True):
        assert_greedy(model, prompt, reply)
