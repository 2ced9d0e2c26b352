"""Six layers of GLM-5-FP8, at its real widths and with random weights. Each test needs 60 GB of one GPU."""

import json
import math
import os
import random
from pathlib import Path

import pytest

from shardline import Client
from tests.configs import BLOCK_FP8
from tests.serving import serve

pytestmark = pytest.mark.gpu

SIX_LAYERS = {
    "architectures": ["GlmMoeDsaForCausalLM"],
    "num_hidden_layers": 6, "first_k_dense_replace": 3, "num_nextn_predict_layers": 1,
    "hidden_size": 6144, "intermediate_size": 12288, "vocab_size": 154880, "max_position_embeddings": 202752,
    "num_attention_heads": 64, "q_lora_rank": 2048, "kv_lora_rank": 512,
    "qk_nope_head_dim": 192, "qk_rope_head_dim": 64, "v_head_dim": 256, "rope_theta": 1000000,
    "index_n_heads": 32, "index_head_dim": 128, "index_topk": 2048,
    "n_routed_experts": 256, "n_shared_experts": 1, "num_experts_per_tok": 8, "moe_intermediate_size": 2048,
    "n_group": 1, "topk_group": 1, "routed_scaling_factor": 2.5,
}  # fmt: skip
FLAGS = ("--device", "cuda", "--load-format", "dummy", "--skip-tokenizer-init", "--max-num-seqs", 8)
FLAGS += ("--speculative-config", '{"method": "mtp", "num_speculative_tokens": 1}')


@pytest.mark.parametrize("kernels", ["best", "sm_89"])
def test_a_prompt_of_100_000_tokens_with_the_draft_head(tmp_path, kernels):
    (tmp_path / "config.json").write_text(json.dumps(SIX_LAYERS | BLOCK_FP8))
    paths = [str(Path(__file__).with_name("as_sm_89")), *filter(None, [os.environ.get("PYTHONPATH")])]
    env = {"PYTHONPATH": os.pathsep.join(paths)} if kernels == "sm_89" else {}
    prompt = random.Random(0).choices(range(150000), k=100_000)
    with serve(tmp_path, *FLAGS, env=env) as server, Client(server.grpc_address) as client:
        reply = client.generate(prompt, max_tokens=48, seed=1, logprobs=0, ignore_eos=True)
        assert len(reply.token_ids) == 48 and all(math.isfinite(each.logprob) for each in reply.logprobs)
        assert server.metric("draft_tokens_total") > 0
        assert "reference" not in server.log and "CUDA graphs" in server.log
        assert kernels == "best" or "and CUDA" not in server.log
