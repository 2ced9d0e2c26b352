"""Masks and prompt logprobs beside CUDA graphs, in a tiny model that needs no download."""

import json
import re
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.checkpoints import load_reference, save_random_checkpoint
from tests.e2e.reference import LOGPROB_TOLERANCE, reference_logprobs
from tests.grammars import tiny_tokenizer
from tests.serving import full, serve

pytest.importorskip("llguidance")

PATTERNS = ["7{12}(ab|cd|ef){20,30}", "[0-9]{9}-[a-z]{20,60}", "(the License, ){6}é[你好]{2}", None]
NGRAM = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1, "prompt_lookup_max": 3}
SMALL = ("--gpu-memory-utilization", 0.4, "--num-gpu-blocks-override", 64, "--max-num-seqs", 16)


@pytest.mark.parametrize("device", [pytest.param("cuda", marks=pytest.mark.gpu), full("cpu")])
def test_replies_follow_their_patterns_and_prompts_are_scored(tmp_path, device):
    folder = save_random_checkpoint(tmp_path, "llama")
    tiny_tokenizer().save(str(folder / "tokenizer.json"))
    prompts = [list(range(3 + seed, 5 + 13 * seed)) for seed in range(24)]

    def complete(seed):
        body = {"model": server.model_name, "prompt": prompts[seed], "seed": seed, "top_k": seed % 3 * 5}
        if pattern := PATTERNS[seed % 4]:
            body |= {"structured_outputs": {"regex": pattern}, "max_tokens": 120}
        else:
            body |= {"echo": True, "logprobs": 2, "max_tokens": 30}
        request = urllib.request.Request(
            f"{server.http_url}/v1/completions", json.dumps(body).encode(), {"Content-Type": "application/json"}
        )
        with urllib.request.urlopen(request, timeout=120) as reply:
            return json.load(reply)["choices"][0]

    flags = ("--device", device, "--dtype", "float32", "--speculative-config", json.dumps(NGRAM), *SMALL)
    with serve(folder, *flags) as server, ThreadPoolExecutor(len(prompts)) as threads:
        replies = [complete(0), *threads.map(complete, range(1, len(prompts)))]  # The first is sure to be drafted.
        assert server.metric("accepted_draft_tokens_total") and ("CUDA graphs" in server.log) == (device == "cuda")
    model = load_reference(folder)
    for seed, (prompt, reply) in enumerate(zip(prompts, replies, strict=True)):
        if pattern := PATTERNS[seed % 4]:
            assert re.fullmatch(pattern, reply["text"]) and reply["finish_reason"] == "stop"
        else:
            expected = reference_logprobs(model, prompt[:1], prompt[1:])[range(len(prompt) - 1), prompt[1:]]
            found = reply["logprobs"]["token_logprobs"][1 : len(prompt)]
            assert found == pytest.approx(expected.tolist(), abs=LOGPROB_TOLERANCE)
