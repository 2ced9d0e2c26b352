"""Real servers with adapters that PEFT saved, against PEFT's own output."""

import asyncio
import json
import shutil
import urllib.error
import urllib.request
from types import SimpleNamespace

import anthropic
import openai
import pytest

from shardline import AsyncClient, Client, GenerationError, InvalidRequestError
from tests import images
from tests.adapters import ATTENTION, FOUR, MLP, edit_adapter, modules_of, save_adapter
from tests.batch.running import batch, private_home, results, write_rows
from tests.checkpoints import load_reference, save_random_checkpoint
from tests.e2e.reference import LOGPROB_TOLERANCE, assert_greedy, reference_logprobs
from tests.serving import full, serve

GREEDY = {"temperature": 0, "logprobs": 2, "ignore_eos": True}
PROMPT = list(range(100, 170))
CHAT = [{"role": "user", "content": "Hello"}]
KEYS = "version: 1\ntenants: {ops: {keys: [ops-key-0123456789], role: operator}, app: {keys: [app-key-0123456789]}}"


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """The base's folder, the adapters', and PEFT's model for each."""
    root = tmp_path_factory.mktemp("lora")
    base = save_random_checkpoint(root / "base", "qwen3", tokenizer=True, max_position_embeddings=4096)
    models = {name: save_adapter(root / name, base, seed, **FOUR[name]) for seed, name in enumerate(FOUR)}
    return base, {name: root / name for name in FOUR}, models | {"base": load_reference(base)}


def serving(base, folders, *flags):
    modules = ["--lora-modules", *modules_of(folders)] if folders else []
    return serve(base, "--served-model-name", "base", "--dtype", "float32", *modules, *flags)


def generate_together(server, names):
    async def generate():
        async with AsyncClient(server.grpc_address) as client:
            calls = (client.generate(PROMPT, model=name, max_tokens=24, **GREEDY) for name in names)
            return await asyncio.gather(*calls)

    return asyncio.run(generate())


def call(server, path, body=None, key=""):
    data, headers = body and json.dumps(body).encode(), {"Authorization": f"Bearer {key}"}
    try:
        with urllib.request.urlopen(urllib.request.Request(server.http_url + path, data, headers), timeout=60) as reply:
            return reply.status, reply.read().decode()
    except urllib.error.HTTPError as error:
        return error.code, error.read().decode()


@pytest.mark.parametrize("ranks", [1, full(2), full(3)])
def test_four_adapters_and_the_base_in_one_batch_and_through_every_api(saved, ranks):
    base, folders, models = saved
    with serving(base, folders, "--enable-lora", "-tp", ranks) as server, Client(server.grpc_address) as client:
        steps = server.metric("steps_total")
        for model, reply in zip(models.values(), generate_together(server, models), strict=True):
            assert_greedy(model, PROMPT, reply)
        assert server.metric("steps_total") - steps < 2 * 24
        assert client.model_info().adapters == [*FOUR]
        with pytest.raises(InvalidRequestError, match=r"'sql' does not exist here; use 'base', 'all'"):
            client.generate(PROMPT, model="sql")

        http = openai.OpenAI(base_url=f"{server.http_url}/v1", api_key="none")
        cards = {card.id: card.model_dump() for card in http.models.list()}
        assert {name: card.get("parent") for name, card in cards.items()} == dict.fromkeys(FOUR, "base") | {
            "base": None
        }
        assert len({card["system_fingerprint"] for card in cards.values()}) == 5
        texts = {name: client.chat(CHAT, model=name, max_tokens=6, temperature=0).text for name in ("all", "base")}
        assert texts["all"] != texts["base"]
        chat = http.chat.completions.create(model="all", messages=CHAT, max_tokens=6, temperature=0)
        assert (chat.model, chat.system_fingerprint) == ("all", cards["all"]["system_fingerprint"])
        response = http.responses.create(model="all", input=CHAT, max_output_tokens=6, temperature=0)
        messages = anthropic.Anthropic(base_url=server.http_url, api_key="none").messages
        message = messages.create(model="all", messages=CHAT, max_tokens=6, extra_body={"temperature": 0})
        assert {chat.choices[0].message.content, response.output_text, message.content[0].text} == {texts["all"]}
        status, text = call(server, "/v1/load_lora_adapter", {"lora_name": "x", "lora_path": str(folders["qv"])})
        assert status == 403 and "--allow-runtime-lora-updating" in text


@pytest.mark.full
@pytest.mark.filterwarnings("ignore::UserWarning")  # PEFT's, of layers that are not linear.
def test_an_all_linear_adapter_with_stages_a_split_cache_offload_and_drafts(tmp_path):
    base, prompt = save_random_checkpoint(tmp_path / "base", "glm_moe_dsa", draft=True), list(range(100, 400))
    tuned = save_adapter(tmp_path / "tuned", base, r=4, target_modules="all-linear")
    flags = ("-pp", 2, "-tp", 2, "-dcp", 2, "--cpu-offload-gb", 1, "--speculative-config.method", "mtp")
    flags += ("--skip-tokenizer-init", "--max-num-batched-tokens", 512, "--worker-timeout", 60)
    with serving(base, {"tuned": tmp_path / "tuned"}, *flags) as server, Client(server.grpc_address) as client:
        for name, model in (("tuned", tuned), ("base", load_reference(base))):
            assert_greedy(model, prompt, client.generate(prompt, model=name, max_tokens=8, **GREEDY))


@pytest.mark.full
def test_only_an_operator_loads_replaces_and_unloads(saved, tmp_path):
    base, folders, models = saved
    (keys := tmp_path / "keys.yaml").write_text(KEYS)
    flags = "--enable-lora", "--allow-runtime-lora-updating", "--api-key-file", keys, "--max-loras", 1, "-asc", 2
    with serving(base, {}, *flags) as server, Client(server.grpc_address, api_key="app-key-0123456789") as client:

        def update(verb, key="ops-key-0123456789", **body):
            return call(server, f"/v1/{verb}_lora_adapter", {"lora_name": "sql"} | body, key)

        assert update("load", "app-key-0123456789", lora_path=str(folders["all"]))[0] == 403
        for body, message in [
            ({"lora_path": str(folders["up"])}, "--max-lora-rank 20"),
            ({"lora_path": str(tmp_path)}, "adapter_config.json"),
            ({"lora_path": "/a\0b"}, "neither a folder"),
            ({"lora_path": "/" + "a" * 3000}, "Cannot read"),
            ({"lora_path": str(folders["qv"]), "lora_name": "base"}, "base model"),
            ({"lora_path": str(folders["qv"]), "lora_name": "a\nb"}, "lora_name"),
            ({}, "lora_path"),
        ]:
            status, text = update("load", **body)
            assert status == 400 and message in text
        assert update("load", lora_path=str(folders["all"])) == (200, "Success: LoRA adapter 'sql' added successfully.")
        assert "load_inplace" in update("load", lora_path=str(folders["qv"]))[1]

        stream = iter(client.stream(PROMPT, model="sql", max_tokens=300, **GREEDY))
        chunks = [next(stream)]
        assert 'max_lora="1",running_lora_adapters="sql"' in call(server, "/metrics", key="ops-key-0123456789")[1]
        assert update("load", lora_path=str(folders["qv"]), load_inplace=True)[0] == 200
        replaced = client.generate(PROMPT, model="sql", max_tokens=8, **GREEDY)
        assert_greedy(models["qv"], PROMPT, replaced)
        assert replaced.usage.cached_tokens == 0
        assert_greedy(models["all"], PROMPT, joined([*chunks, *stream]))

        assert (update("unload")[0], update("unload")[0]) == (200, 404)
        assert call(server, "/v1/completions", {"model": "sql", "prompt": "a"}, "app-key-0123456789")[0] == 404


def joined(chunks):
    tokens, logprobs = (
        [each for chunk in chunks for each in getattr(chunk, name)] for name in ("token_ids", "logprobs")
    )
    return SimpleNamespace(token_ids=tokens, logprobs=logprobs)


@pytest.mark.full
def test_a_stream_outlives_its_worker_and_a_changed_adapter_fails_alone(saved, tmp_path):
    base, folders, models = saved
    folders = {"all": folders["all"], "qv": shutil.copytree(folders["qv"], tmp_path / "qv")}
    with serving(base, folders, "-tp", 2) as server, Client(server.grpc_address) as client:
        stream = iter(client.stream(PROMPT, model="all", max_tokens=300, **GREEDY))
        chunks = [next(stream)]
        shutil.copy(folders["all"] / "adapter_config.json", folders["qv"])
        server.workers()[1].kill()
        assert_greedy(models["all"], PROMPT, joined([*chunks, *stream]))
        assert server.metric("resumed_requests_total") == 1
        with pytest.raises(GenerationError, match="cannot load this adapter"):
            client.generate(PROMPT, model="qv")
        assert "are not those that the coordinator read" in server.log
        assert_greedy(models["base"], PROMPT, client.generate(PROMPT, max_tokens=4, **GREEDY))


@pytest.mark.full
def test_a_batch_job_names_adapters_by_row_and_does_not_resume_on_other_files(saved, tmp_path):
    base, folders, models = saved
    folders = {"all": folders["all"], "qv": shutil.copytree(folders["qv"], tmp_path / "qv")}
    rows = [{"model": name, "prompt": PROMPT, "max_tokens": 1, "temperature": 0, "logprobs": 0} for name in folders]
    files = "-i", write_rows(tmp_path / "in.jsonl", rows), "-o", tmp_path / "out.jsonl"
    job = base, *files, "--device", "cpu", "--dtype", "float32", "--lora-modules", *modules_of(folders)
    with private_home() as environment:
        batch(environment, *job).ends()
        for name, result in zip(folders, results(tmp_path / "out.jsonl"), strict=True):
            logprobs = result["response"]["body"]["choices"][0]["logprobs"]["token_logprobs"]
            expected = reference_logprobs(models[name], PROMPT, [0]).max().item()
            assert logprobs == pytest.approx([expected], abs=LOGPROB_TOLERANCE)
        edit_adapter(folders["qv"], lambda tensors: {name: 2 * each for name, each in tensors.items()})
        assert "--lora-modules qv" in batch(environment, *job).ends(1)


@pytest.mark.full
def test_pipeline_stages_offloaded_experts_and_drafts_with_one_slot(tmp_path):
    base = save_random_checkpoint(tmp_path / "base", "glm4_moe", num_hidden_layers=6, draft=True)
    configs = {"experts": {"target_modules": ATTENTION + MLP}, "qv": FOUR["qv"]}
    models = {name: save_adapter(tmp_path / name, base, **config) for name, config in configs.items()}
    flags = "-pp", 2, "--cpu-offload-gb", 0.001, "--speculative-config.method", "mtp", "--max-loras", 1
    with serving(base, {name: tmp_path / name for name in models}, "--skip-tokenizer-init", *flags) as server:
        models["base"] = load_reference(base)
        for model, reply in zip(models.values(), generate_together(server, models), strict=True):
            assert_greedy(model, PROMPT, reply)
        assert "Expert offload" in server.log and server.metric("draft_tokens_total")


@pytest.mark.full
def test_images(tmp_path):
    _, processor = images.save_image_model(base := tmp_path / "base", "qwen3_vl")
    model = save_adapter(tmp_path / "lora", base, target_modules=ATTENTION + MLP)
    parts, options = ["What is", images.picture(61, 37)], GREEDY | {"logit_bias": dict.fromkeys(images.IMAGE_IDS, -100)}
    with serving(base, {"lora": tmp_path / "lora"}) as server, Client(server.grpc_address) as client:
        reply = client.chat(images.chat(*parts), model="lora", max_tokens=8, **options)
    expected = images.reference_logprobs(model, images.reference_inputs(processor, *parts), reply.token_ids)
    drawn = expected[range(8), reply.token_ids].tolist()
    assert [each.logprob for each in reply.logprobs] == pytest.approx(drawn, abs=LOGPROB_TOLERANCE)
