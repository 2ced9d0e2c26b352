"""Embeddings and scores, through the APIs, against sentence-transformers and transformers."""

import asyncio
import json

import pytest
import torch
from transformers import AutoModel, AutoModelForSequenceClassification, AutoTokenizer

from shardline import AsyncClient, InvalidRequestError
from shardline.errors import ConfigError
from tests.checkpoints import edit_tensors, load_reference, save_random_checkpoint
from tests.coordinator.front.pooled import pooling
from tests.coordinator.front.scripted import HELLO, samples
from tests.coordinator.front.test_openapi import SCHEMAS, validator
from tests.pooling import (
    DOCUMENTS,
    EMBEDDER,
    LONG_TEXT,
    QUERY,
    RERANKER,
    VLLM_RERANKER,
    add_modules,
    assert_near,
    qwen_prompt,
    reference_embeddings,
    reference_scores,
    released,
    save_encoder,
    save_qwen_embedding,
)
from tests.serving import full

TRUNCATE = {"truncate_prompt_tokens": -1}


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    return add_modules(save_encoder(tmp_path_factory.mktemp("bert"), "bert"), "mean_tokens")


@pytest.fixture(scope="module")
def cross_encoder(tmp_path_factory):
    return save_encoder(tmp_path_factory.mktemp("cross"), "bert", labels=1)


async def post(server, path, status=200, key=None, **body):
    async with server.session(key) as http:
        response = await http.post(path, json=body)
        answer = await response.json()
    assert response.status == status, answer
    return answer


async def embed(server, inputs, **body):
    return [each["embedding"] for each in (await post(server, "/v1/embeddings", input=inputs, **body))["data"]]


async def score(server, query, documents, **body):
    answer = await post(server, "/v1/score", queries=query, documents=documents, **body)
    return [each["score"] for each in answer["data"]]


async def test_a_released_embedder_matches_through_the_openai_client():
    texts = [*DOCUMENTS, "", LONG_TEXT]
    expected = reference_embeddings(released(EMBEDDER), texts)
    async with pooling(released(EMBEDDER)) as server, server.openai_client() as client:
        for options in ({}, {"encoding_format": "float"}):  # By default the client asks for base64.
            answer = await client.embeddings.create(model="m", input=texts, extra_body=TRUNCATE, **options)
            assert_near([each.embedding for each in answer.data], expected)
        short = await client.embeddings.create(model="m", input=texts[0], dimensions=32)
        assert_near(short.data[0].embedding, torch.nn.functional.normalize(expected[0, :32], dim=0))
        assert short.usage.prompt_tokens == short.usage.total_tokens == 10
        assert (await client.models.retrieve("m")).max_model_len == 256


@pytest.mark.full
async def test_a_released_cross_encoder_matches():
    documents = [*DOCUMENTS, LONG_TEXT]
    expected = reference_scores(released(RERANKER), QUERY, documents)
    async with pooling(released(RERANKER)) as server:
        assert_near(await score(server, QUERY, documents, **TRUNCATE), expected)
        given = [{"text": documents[0]}, *documents[1:]]
        ranking = await post(server, "/v1/rerank", query=QUERY, documents=given, top_n=2, **TRUNCATE)
        best = expected.argsort(descending=True)[:2].tolist()
        assert [(each["index"], each["document"]["text"]) for each in ranking["results"]] == [
            (index, documents[index]) for index in best
        ]
        assert_near([each["relevance_score"] for each in ranking["results"]], expected[best])
        assert_near(await score(server, QUERY, documents[:2], use_activation=True), expected[:2].sigmoid())


@pytest.mark.parametrize(
    ("model_type", "mode", "normalises"),
    [("xlm-roberta", "cls_token", True), full("roberta", "mean_tokens", False), full("bert", "lasttoken", False)],
)
async def test_encoders_pool_as_their_files_say(tmp_path, model_type, mode, normalises):
    add_modules(save_encoder(tmp_path, model_type), mode, normalises, max_seq_length=128)
    texts = [*DOCUMENTS, LONG_TEXT] * 3  # More than one step holds.
    async with pooling(tmp_path, max_num_batched_tokens=200) as server:
        assert_near(await embed(server, texts, **TRUNCATE), reference_embeddings(tmp_path, texts))


@pytest.mark.full
async def test_an_early_bert_with_only_a_vocabulary_and_tensorflows_names(tmp_path):
    expected = reference_embeddings(add_modules(save_encoder(tmp_path, "bert"), "mean_tokens"), DOCUMENTS)
    (tmp_path / "tokenizer.json").unlink()
    vocabulary = AutoTokenizer.from_pretrained(released(RERANKER, weights=False)).get_vocab()
    (tmp_path / "vocab.txt").write_text("\n".join(sorted(vocabulary, key=vocabulary.get)))

    def rename(tensors):
        for name in list(tensors):
            older = name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta")
            tensors[f"bert.{older}"] = tensors.pop(name)

    edit_tensors(tmp_path, rename)
    async with pooling(tmp_path) as server:
        assert_near(await embed(server, DOCUMENTS), expected)


async def test_robertas_positions_pass_over_its_padding_token(tmp_path):
    inputs = [[5, 1, 7, 1, 1, 9], [1, 4], [6]]
    model = AutoModel.from_pretrained(save_encoder(tmp_path, "xlm-roberta"))
    expected = [model(torch.tensor([each])).last_hidden_state[0].mean(0).tolist() for each in inputs]
    async with pooling(tmp_path, pooler_config={"pooling_type": "MEAN", "normalize": False}) as server:
        assert_near(await embed(server, inputs), expected)
        assert server.engine.max_model_len == 128


@pytest.mark.parametrize("model_type", ["bert", full("xlm-roberta")])
async def test_pairs_are_truncated_longest_first(tmp_path, model_type):
    save_encoder(tmp_path, model_type, labels=1)
    documents = ["", "cats " * 9, "dogs " * 20, "mice " * 21, "a " * 60]
    async with pooling(tmp_path) as server:
        for query, length in (("why " * 20, 32), ("why " * 20, 33), ("why", 16)):
            expected = reference_scores(tmp_path, query, documents, max_length=length)
            assert_near(await score(server, query, documents, truncate_prompt_tokens=length), expected)


async def test_qwen3_embedding_with_chunks_and_cached_prefixes(tmp_path):
    texts = [*DOCUMENTS, LONG_TEXT[:1200], LONG_TEXT[:1000] + " and so on", "a"]
    expected = reference_embeddings(save_qwen_embedding(tmp_path), texts)
    async with pooling(tmp_path, max_num_batched_tokens=100, max_num_seqs=3, block_size=16) as server:
        for least_cached in (200, 500):
            answer = await post(server, "/v1/embeddings", input=texts)
            assert_near([each["embedding"] for each in answer["data"]], expected)
            assert answer["usage"]["prompt_tokens_details"]["cached_tokens"] > least_cached
        # It fills the context, and still ends with the token that is pooled.
        answer = await post(server, "/v1/embeddings", input=LONG_TEXT, **TRUNCATE)
        assert answer["usage"]["prompt_tokens"] == 512
        assert_near(answer["data"][0]["embedding"], reference_embeddings(tmp_path, [LONG_TEXT])[0])
        assert_near(await score(server, texts[0], texts[:3]), expected[:3] @ expected[0])


@pytest.mark.parametrize("tied", [True, full(False)])
async def test_qwen3_reranker_with_vllms_flags(tmp_path, tied):
    save_random_checkpoint(tmp_path, "qwen3", tokenizer=True, tie_word_embeddings=tied)
    model, tokenizer = load_reference(tmp_path), AutoTokenizer.from_pretrained(tmp_path)
    no, yes = tokenizer.convert_tokens_to_ids(["no", "yes"])

    def expected(*prompts):
        ids = (tokenizer.encode(each) if isinstance(each, str) else each for each in prompts)
        logits = torch.stack([model(torch.tensor([each])).logits[0, -1].detach() for each in ids])
        return logits[:, [no, yes]].softmax(1)[:, 1]

    async with pooling(tmp_path, hf_overrides=VLLM_RERANKER, convert="classify") as server:
        assert_near(await score(server, QUERY, DOCUMENTS), expected(*(qwen_prompt(QUERY, each) for each in DOCUMENTS)))
        assert_near(await score(server, "a", "b", instruction="Match"), expected(qwen_prompt("a", "b", "Match")))
        head, mark, rest = qwen_prompt("a", "b", "Written by the client").partition("<Document>")
        assert_near(await score(server, head, mark + rest), expected(head + mark + rest))
        whole, ending = (tokenizer.encode(text) for text in (qwen_prompt("a", LONG_TEXT), rest.removeprefix(": b")))
        cut = await score(server, "a", LONG_TEXT * 3, truncate_prompt_tokens=120)
        assert_near(cut, expected(whole[: 120 - len(ending)] + ending))
        counts = [(await post(server, "/score", text_1="a", text_2=each))["usage"] for each in ("b", "<|im_end|>")]
        assert counts[1]["prompt_tokens"] > counts[0]["prompt_tokens"] + 3, "a document's control token stays text"
    with pytest.raises(ConfigError, match=r"'certainly so', which is \d tokens"):
        await pooling(tmp_path, hf_overrides={"classifier_from_token": ["certainly so"]}).__aenter__()


@pytest.mark.full
async def test_a_causal_reranker_that_sentence_transformers_saved(tmp_path):
    from sentence_transformers import CrossEncoder

    base = save_random_checkpoint(tmp_path / "base", "qwen3", tokenizer=True)
    pick = "{{ (messages | selectattr('role', 'eq', '%s') | first).content }}"
    (base / "chat_template.jinja").write_text(f"<|im_start|>Q: {pick % 'query'} D: {pick % 'document'}<|im_end|>")
    CrossEncoder(str(base), device="cpu").save(str(saved := tmp_path / "saved"))
    async with pooling(saved) as server:
        assert_near(await score(server, QUERY, DOCUMENTS), reference_scores(saved, QUERY, DOCUMENTS))


@pytest.mark.full
@pytest.mark.parametrize("family", ["qwen3_next", "gpt_oss", "deepseek_v3"])
async def test_other_caches_and_mixers_pool_too(tmp_path, family):
    model = load_reference(save_random_checkpoint(tmp_path, family)).model
    inputs = [list(range(5, 5 + length)) for length in (150, 1, 97, 65, 150)]
    expected = [model(torch.tensor([each])).last_hidden_state[0, -1].tolist() for each in inputs]
    flags = {"convert": "embed", "skip_tokenizer_init": True, "max_num_batched_tokens": 64, "block_size": 16}
    async with pooling(tmp_path, **flags, num_gpu_blocks_override=400) as server:
        for _ in range(2):
            assert_near(await embed(server, inputs, use_activation=False), expected, 1e-3)


@pytest.mark.full
async def test_a_causal_model_with_a_score_head(tmp_path):
    save_random_checkpoint(tmp_path, "qwen3", tokenizer=True)
    model = AutoModelForSequenceClassification.from_pretrained(tmp_path, num_labels=1)
    model.save_pretrained(tmp_path)
    ids = AutoTokenizer.from_pretrained(tmp_path)(QUERY, DOCUMENTS[0], return_tensors="pt").input_ids
    async with pooling(tmp_path) as server:
        assert_near(await score(server, QUERY, DOCUMENTS[0]), model(ids).logits[0].sigmoid().detach())


async def test_bad_requests_name_their_field(bert):
    pair = {"query": "a", "documents": ["b"]}
    cases = [
        ("/v1/embeddings", {}, "input", "is missing"),
        *(("/v1/embeddings", {"input": each}, "input", "it must be") for each in ([], [[]], 5, [1.5], ["a"] * 2049)),
        ("/v1/embeddings", {"input": "\ud800"}, "input", "lone surrogate"),
        ("/v1/embeddings", {"input": [30522]}, "input", "ids run from 0 to 30521"),
        ("/v1/embeddings", {"input": [-1]}, "input", "ids run from 0"),
        ("/v1/embeddings", {"input": "", "add_special_tokens": False}, "input", "empty"),
        ("/v1/embeddings", {"input": ["a"] * 9}, "input", "raise --max-queued-inputs"),
        ("/v1/embeddings", {"input": ["a", "a " * 129]}, "input", "entry 1 of 'input' has at least 131 tokens"),
        ("/v1/embeddings", {"input": [5] * 131}, "input", "'truncate_prompt_tokens' to -1"),
        ("/v1/embeddings", {"input": " " * 9000 + "a " * 129}, "input", "at least 131 tokens"),
        ("/v1/embeddings", {"input": "a", "dimensions": 49}, "dimensions", "at most 48"),
        ("/v1/embeddings", {"input": "a", "encoding_format": "bytes"}, "encoding_format", "'float' or 'base64'"),
        ("/v1/embeddings", {"input": "a", "embed_dtype": "float16"}, "embed_dtype", "not supported"),
        ("/v1/embeddings", {"input": "a", "truncate_prompt_tokens": 131}, "truncate_prompt_tokens", "1 to 130"),
        ("/v1/embeddings", {"input": "a", "truncate_prompt_tokens": 2}, "truncate_prompt_tokens", "over 2"),
        ("/v1/rerank", pair | {"documents": [{"image": "x"}]}, "documents", "it must be"),
        ("/v1/rerank", pair | {"instruction": "x"}, "instruction", "has none"),
        ("/v1/score", {"text_1": ["a", "b"], "text_2": ["c"] * 3}, "text_1", "one for each document"),
        ("/v1/score", {"queries": "a"}, "documents", "is missing"),
        ("/v1/completions", {"prompt": "a"}, "model", "Use /v1/embeddings"),
        ("/v1/chat/completions", {"messages": HELLO}, "model", "generates no text"),
        ("/v1/responses", {"input": "a"}, "model", "generates no text"),
    ]
    async with pooling(bert, max_queued_inputs=8) as server:
        for path, body, field, words in cases:
            error = (await post(server, path, 400, **body))["error"]
            assert error["param"] == field and words in error["message"], error
        await post(server, "/v1/embeddings", 404, input="a", model="other")
        assert (await post(server, "/v1/embeddings", input="a " * 128))["usage"]["prompt_tokens"] == 130
        assert (await post(server, "/tokenize", prompt="a"))["tokens"] == [101, 1037, 102]


async def test_concurrent_calls_of_1000_inputs_fit_the_default_queue(bert):
    async with pooling(bert) as server:
        calls = (embed(server, [[5 + call]] * 1000, dimensions=2) for call in range(3))
        for call, vectors in enumerate(await asyncio.gather(*calls)):
            assert_near(vectors, torch.tensor(await embed(server, [5 + call], dimensions=2)).expand(1000, 2))


async def test_inputs_beyond_the_queue_get_429(bert):
    async with pooling(bert, max_queued_inputs=8) as server:
        server.engine.remove_replica(replica := server.engine._replicas[0])  # So that inputs wait.
        waiting = asyncio.create_task(embed(server, ["a"] * 6))
        while not server.engine.stats().waiting:
            await asyncio.sleep(0.001)
        assert "--max-queued-inputs" in (await post(server, "/v1/embeddings", 429, input=["a"] * 3))["error"]["message"]
        server.engine.add_replica(replica)
        assert len(await waiting) == 6


async def test_a_model_that_generates_refuses_to_pool(server):
    for path in ("/v1/embeddings", "/v1/rerank", "/score"):
        assert "This model generates text" in (await post(server, path, 400, input="a"))["error"]["message"]


async def test_replies_fit_the_document(bert):
    cases = [
        ("/v1/embeddings", {"input": ["a", [5]]}, "Embeddings"),
        ("/v1/embeddings", {"input": "a", "encoding_format": "base64"}, "Embeddings"),
        ("/v2/rerank", {"query": "a", "documents": ["b", {"text": "c"}]}, "Ranking"),
        ("/rerank", {"query": "a", "documents": ["b"], "return_documents": False}, "Ranking"),
        ("/v1/score", {"data_1": "a", "data_2": ["b", "c"]}, "Scores"),
    ]
    async with pooling(bert) as server:
        for path, body, name in cases:
            validator(SCHEMAS[f"{name}Request"]).validate(body)
            validator(SCHEMAS[name]).validate(await post(server, path, **body))


async def test_the_sdk_gives_what_http_does(bert, cross_encoder):
    async with pooling(bert) as server, AsyncClient(server.front.grpc_address) as client:
        inputs = ["a cat", [5, 6, 7], LONG_TEXT]
        found = await client.embed(inputs, dimensions=8, **TRUNCATE)
        assert_near(found.vectors, await embed(server, inputs, dimensions=8, **TRUNCATE), 1e-6)
        assert (found.usage.prompt_tokens, (await client.model_info()).task) == (4 + 3 + 130, "embed")
        for call, field in (
            (client.embed(LONG_TEXT), "input"),
            (client.embed([1, 2]), "input"),
            (client.generate("a"), "model"),
        ):
            with pytest.raises(InvalidRequestError) as refusal:
                await call
            assert refusal.value.field == field
    async with pooling(cross_encoder) as server, AsyncClient(server.front.grpc_address) as client:
        scores = await score(server, QUERY, DOCUMENTS)
        assert_near((await client.score([QUERY] * 4, DOCUMENTS)).scores, scores, 1e-6)
        ranked = await client.rerank(QUERY, DOCUMENTS, top_n=3)
        assert [each.text for each in ranked] == sorted(DOCUMENTS, key=lambda each: -scores[DOCUMENTS.index(each)])[:3]
        with pytest.raises(InvalidRequestError, match="scores pairs of texts"):
            await client.embed("a")


async def test_inputs_count_for_tenants_and_in_metrics(bert, tmp_path):
    tenants = {"t": {"keys": ["k" * 20], "role": "operator", "max-requests-in-flight": 2}}
    (keys := tmp_path / "keys.yaml").write_text(json.dumps({"version": 1, "tenants": tenants}))
    async with pooling(bert, api_key_file=str(keys)) as server:
        await post(server, "/v1/embeddings", 401, input="a")
        await post(server, "/v1/embeddings", key="k" * 20, input=["a", "a b"])
        refusal = await post(server, "/v1/embeddings", 400, key="k" * 20, input=["a"] * 3)
        assert "3 inputs. The limit of tenant t is 2 in flight" in refusal["error"]["message"]
        async with server.session("k" * 20) as http:
            found = await samples(http)
        assert +server.engine.usage["t"] == {"prompt_tokens": 7}
        assert (found["shardline_prompt_tokens_total"], found["shardline_generation_tokens_total"]) == (7, 0)
        assert found["shardline_requests_total:stop"] == 2


@pytest.mark.parametrize("save", [lambda folder: save_encoder(folder, "bert"), full(save_qwen_embedding)])
async def test_a_nan_fails_only_its_own_request(tmp_path, save):
    def spoil(tensors):
        name = next(name for name in tensors if "word_embeddings" in name or "embed_tokens" in name)
        tensors[name][9] = torch.nan

    edit_tensors(save(tmp_path), spoil)
    async with pooling(tmp_path) as server:
        failure = await post(server, "/v1/embeddings", 500, input=[[5, 6], [9, 5], [7]])
        assert "NaN" in failure["error"]["message"]
        assert torch.tensor(await embed(server, [[5, 6], [7]])).isfinite().all()
