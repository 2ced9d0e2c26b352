"""Our all-reduce and NCCL on as many GPUs as there are. Ranks share a GPU where there are too few."""

from contextlib import ExitStack

import pytest
import torch

from shardline import Client
from tests.checkpoints import save_random_checkpoint
from tests.serving import launch
from tests.worker.all_reduce_ranks import run_ranks

pytestmark = pytest.mark.gpu

# The best logits are near 3, where a step of bfloat16 is 1/64, and two ranks round each of four sums once more.
BF16_LOGPROB_TOLERANCE = 4 / 64


@pytest.mark.parametrize(
    "cases",
    [("2,4096,bfloat16", "3,97,float16", "4,1024,float32"), ("8,2560,bfloat16",)],
    ids=["small_gangs", "eight_ranks"],  # The sanitizer takes 7 GB a process.
)
def test_sums_are_exact_eagerly_and_in_graphs_and_waits_expire(cases):
    run_ranks("gpu", *cases, seconds=150)


def test_two_ranks_give_one_ranks_logprobs(tmp_path):
    folder = save_random_checkpoint(tmp_path / "model", "llama", dtype=torch.bfloat16)
    # The pool is fixed and tiny. The share only has to cover other programs that start meanwhile.
    flags = ["--device", "cuda", "--skip-tokenizer-init", "--max-num-seqs", 4, "--max-num-batched-tokens", 64]
    flags += ["--num-gpu-blocks-override", 64, "--gpu-memory-utilization", 0.6]
    env = {"SHARDLINE_SHARE_GPUS": "1", "SHARDLINE_CACHE_DIR": str(tmp_path / "cache")}
    gangs = {  # By what the log must say.
        "Serving": (["-tp", 1], {}),
        "one-shot up to 8 tokens, two-shot up to 256": (["-tp", 2], {"SHARDLINE_FORCE_CUSTOM_ALL_REDUCE": "1"}),
        "for all sizes (--disable-custom-all-reduce)": (["-tp", 2, "--disable-custom-all-reduce"], {}),
        "for one token ours took": (["-tp", 2], {}),
    }
    prompt, replies = list(range(3, 43)), {}
    with ExitStack() as stack:
        servers = {
            line: stack.enter_context(launch(folder, *flags, *more_flags, env=env | more_env))
            for line, (more_flags, more_env) in gangs.items()
        }
        for line, server in servers.items():
            server.wait_ready()
            with Client(server.grpc_address) as client:
                replies[line] = client.generate(prompt, max_tokens=6, temperature=0, logprobs=20, ignore_eos=True)
        assert [line for line, server in servers.items() if line not in server.log] == []

    alone = replies.pop("Serving")
    for line, reply in replies.items():
        for step, (drawn, expected) in enumerate(zip(reply.logprobs, alone.logprobs, strict=True)):
            best = list(expected.top)[:3]
            assert [drawn.top.get(token) for token in best] == pytest.approx(
                [expected.top[token] for token in best], abs=BF16_LOGPROB_TOLERANCE
            ), f"{line}, step {step}: {drawn} against {expected}"
            if reply.token_ids[step] != alone.token_ids[step]:
                break  # Rounding decided a near tie, and the contexts differ from here.
