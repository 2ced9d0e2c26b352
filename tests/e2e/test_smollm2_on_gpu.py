"""Real weights through gRPC, the fused kernels and CUDA graphs."""

import pytest

from shardline import Client
from tests.checkpoints import SMOLLM2, load_reference, smollm2_folder
from tests.e2e.reference import assert_greedy, generate_together
from tests.serving import serve

pytestmark = pytest.mark.gpu

FLAGS = ("--device", "cuda", "--max-num-seqs", 16)
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


def test_a_sensible_answer_streams_in_the_checkpoints_dtype():
    with serve(SMOLLM2, *FLAGS, "--num-gpu-blocks-override", 200) as server, Client(server.grpc_address) as client:
        chunks = list(client.stream_chat(QUESTION, temperature=0))
        story = client.chat([{"role": "user", "content": "Describe the sea."}], top_k=20, top_p=0.9, max_tokens=60)
        assert "bfloat16" in server.log and "Triton for all" in server.log and "CUDA graphs" in server.log
    answer = "".join(chunk.text for chunk in chunks)
    print(answer, story.text, sep="\n")
    assert "Paris" in answer and chunks[-1].finish_reason == "stop"


def test_float32_matches_transformers_despite_preemption():
    model = load_reference(smollm2_folder())
    prompts = [list(range(1000 + 50 * i, 1003 + 50 * i + 37 * i % 150)) for i in range(24)]
    with serve(SMOLLM2, *FLAGS, "--dtype", "float32", "--num-gpu-blocks-override", 14) as server:
        replies = generate_together(server.grpc_address, prompts, [20 + 7 * i % 50 for i in range(24)])
        assert server.metric("preemptions_total") > 0
    for prompt, reply in zip(prompts, replies, strict=True):
        assert_greedy(model, prompt, reply)
