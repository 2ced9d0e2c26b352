"""Pooling models in real servers and batch jobs: several ranks, lost workers, and a GPU's graphs."""

import json
import random
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import tokenizers
import torch
from transformers import AutoModel, AutoModelForSequenceClassification

from shardline import Client
from tests.batch.running import Run, batch, private_home, results, write_rows
from tests.checkpoints import edit_config, load_reference, save_random_checkpoint
from tests.pooling import (
    DOCUMENTS,
    EMBEDDER,
    LONG_TEXT,
    QUERY,
    RERANKER,
    add_modules,
    assert_near,
    reference_embeddings,
    reference_scores,
    released,
    save_encoder,
)
from tests.serving import serve, wait_until

ON_GPU = ("--device", "cuda", "--gpu-memory-utilization", 1, "--num-gpu-blocks-override", 256)
SHARE_GPUS = {"SHARDLINE_SHARE_GPUS": "1"}
PROGRAM = """
import json, sys, ray
from shardline.batch import generate

rows = ray.data.from_items([{"n": n, "input": text} for n, text in enumerate(json.loads(sys.argv[1]))])
json.dump(generate(rows, sys.argv[2], device="cpu").sort("n").take_all(), open(sys.argv[3], "w"))
"""


def random_inputs(lengths):
    rng = random.Random(0)
    return [[rng.randrange(4, 1000) for _ in range(length)] for length in lengths]


def last_states(folder, inputs):
    model = AutoModel.from_pretrained(folder)
    with torch.no_grad():
        return [model(torch.tensor([each])).last_hidden_state[0] for each in inputs]


def add_tokenizer(folder):
    """Its words are the numbers of their tokens."""
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(n): n for n in range(1000)}, "0"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    backend.post_processor = tokenizers.processors.BertProcessing(("3", 3), ("2", 2))
    backend.save(str(folder / "tokenizer.json"))
    return folder


def spelled(token_ids):
    return " ".join(map(str, token_ids))


@pytest.mark.parametrize(
    ("flags", "tolerance"),
    [
        pytest.param(("-tp", 3), 1e-4, marks=pytest.mark.full, id="a rank with no heads"),
        pytest.param((*ON_GPU, "--dtype", "float32"), 1e-4, marks=pytest.mark.gpu, id="gpu"),
        pytest.param((*ON_GPU, "-tp", 2), 3e-2, marks=pytest.mark.gpu, id="gpu, float16, two ranks"),
    ],
)
def test_an_encoder_embeds_even_if_a_worker_dies(tmp_path, flags, tolerance):
    add_modules(save_encoder(tmp_path, "bert", tokenizer=False), "mean_tokens", normalises=False)
    inputs = random_inputs([1, 130, 64, 65, 2, *range(3, 120)])
    expected = torch.stack([each.mean(0) for each in last_states(tmp_path, inputs)])
    with serve(tmp_path, "--skip-tokenizer-init", *flags, env=SHARE_GPUS) as server:
        with Client(server.grpc_address) as client, ThreadPoolExecutor() as threads:
            for count in (len(inputs), 1, 5):
                assert_near(client.embed(inputs[:count]).vectors, expected[:count], tolerance)
            # More than --max-queued-requests.
            assert_near(client.embed(inputs[:1] * 1100).vectors, expected[:1].expand(1100, -1), tolerance)
            if "cuda" in flags:
                assert "CUDA graphs" in server.log
                return
            (worker := server.workers()[1]).suspend()
            answer = threads.submit(client.embed, inputs)
            wait_until(lambda: server.metric("requests_running"), "steps to be in flight")
            worker.kill()
            assert_near(answer.result(240).vectors, expected, tolerance)
        assert server.metric("gang_restarts_total") == 1


@pytest.mark.gpu
def test_a_cross_encoder_on_a_gpu(tmp_path):
    model = AutoModelForSequenceClassification.from_pretrained(save_encoder(tmp_path, "bert", 1, tokenizer=False))
    query, *documents = random_inputs([5, 1, 100, 40])
    types = [torch.tensor([[0] * 7 + [1] * (len(each) + 1)]) for each in documents]
    pairs = [torch.tensor([[2, *query, 3, *each, 3]]) for each in documents]
    expected = [model(ids, token_type_ids=own).logits.sigmoid().item() for ids, own in zip(pairs, types, strict=True)]
    with serve(add_tokenizer(tmp_path), *ON_GPU) as server, Client(server.grpc_address) as client:
        assert_near(client.score(spelled(query), list(map(spelled, documents))).scores, expected, 1e-2)


DECODER_FLAGS = [
    pytest.param(("-tp", 2), marks=pytest.mark.full, id="two ranks"),
    pytest.param(("-pp", 2), marks=pytest.mark.full, id="two stages"),
    pytest.param((*ON_GPU, "--dtype", "float32"), marks=pytest.mark.gpu, id="gpu"),
]


@pytest.mark.parametrize(
    "flags",
    [
        *DECODER_FLAGS,
        pytest.param(("--num-gpu-blocks-override", 16, "--kv-offloading-size", 0.1), marks=pytest.mark.full, id="host"),
        pytest.param(("-tp", 2, "-dcp", 2), marks=pytest.mark.full, id="split MLA cache"),
    ],
)
def test_a_decoder_embeds(tmp_path, flags):
    save_random_checkpoint(tmp_path, "deepseek_v3" if "-dcp" in flags else "qwen3")
    inputs = random_inputs([512, 1, 300, 65, *[3] * 40, 511])
    expected = torch.stack([each[-1] for each in last_states(tmp_path, inputs)])
    flags = ("--task", "embed", "--skip-tokenizer-init", "--max-num-batched-tokens", 384, *flags)
    with serve(tmp_path, *flags) as server, Client(server.grpc_address) as client:
        for count in (len(inputs), len(inputs), 1):  # Again from the prefix cache.
            assert_near(client.embed(inputs[:count], use_activation=False).vectors, expected[:count], 1e-3)


@pytest.mark.parametrize("flags", DECODER_FLAGS)
def test_a_decoder_scores_by_tokens_of_different_ranks(tmp_path, flags):
    model = load_reference(add_tokenizer(save_random_checkpoint(tmp_path, "qwen3")))
    query, *documents = random_inputs([70, 1, 200])
    logits = torch.stack([model(torch.tensor([query + each])).logits[0, -1].detach() for each in documents])
    edit_config(tmp_path, classifier_from_token=["7", "900"])
    with serve(tmp_path, *flags) as server, Client(server.grpc_address) as client:
        found = client.score(spelled(query), list(map(spelled, documents)), add_special_tokens=False)
    assert_near(found.scores, (logits[:, 900] - logits[:, 7]).sigmoid(), 1e-3)


@pytest.mark.full
def test_batch_jobs_of_released_models_match_sentence_transformers(tmp_path):
    texts = [*DOCUMENTS, LONG_TEXT]
    vectors, scores = (
        reference_embeddings(released(EMBEDDER), texts),
        reference_scores(released(RERANKER), QUERY, texts),
    )
    truncating = {"truncate_prompt_tokens": -1}

    def run(model, rows):
        output = tmp_path / f"{len(rows)}.jsonl"
        batch(home, model, "-i", write_rows(tmp_path / "in.jsonl", rows), "-o", output, "--device", "cpu").ends()
        return [(row["response"]["body"], row["error"]) for row in results(output)]

    with private_home() as home:
        rows = [{"input": text, **truncating} for text in texts]
        rows += [{"url": "/v1/embeddings", "body": {"input": DOCUMENTS}}, {"input": LONG_TEXT}, {"prompt": "a"}]
        *answered, (_, too_long), (_, generating) = run(EMBEDDER, rows)
        found = [each["embedding"] for body, _ in answered for each in body["data"]]
        assert_near(found, torch.cat([vectors, vectors[:-1]]))
        assert "truncate_prompt_tokens" in too_long["message"] and "generates no text" in generating["message"]

        pair = {"text_1": QUERY, "text_2": texts, **truncating}
        rows = [{"query": QUERY, "documents": texts, **truncating}, {"url": "/v1/score", "body": pair}]
        (ranked, _), (scored, _) = run(RERANKER, rows)
        assert_near([each["score"] for each in scored["data"]], scores)
        assert_near([each["relevance_score"] for each in ranked["results"]], scores.sort(descending=True).values)

        Run(home, sys.executable, "-c", PROGRAM, json.dumps(texts), EMBEDDER, tmp_path / "rows.json").ends()
        *embedded, failed = json.loads((tmp_path / "rows.json").read_text())
        assert_near([row["embedding"] for row in embedded], vectors[:-1])
        assert failed["embedding"] is None and "too long" in failed["error"]
