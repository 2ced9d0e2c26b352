"""Images through real servers, against transformers."""

import json
import subprocess
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import torch
from PIL import Image, ImageDraw
from transformers import AutoProcessor

from shardline import Client
from shardline.checkpoint import hub
from tests.adapters import save_adapter
from tests.batch.running import private_home
from tests.checkpoints import load_reference
from tests.e2e.reference import LOGPROB_TOLERANCE, TIE
from tests.images import IMAGE_IDS, chat, file_of, picture, reference_inputs, reference_logprobs, save_image_model
from tests.serving import SHARDLINE, full, serve

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
CHATS = [["Compare", picture(61, 37, 1), picture(20, 45, 2), "please"], [picture(61, 37, 3), "And?"], ["Text alone"]]
GREEDY = {"temperature": 0, "logprobs": 0, "ignore_eos": True, "logit_bias": dict.fromkeys(IMAGE_IDS, -100)}
ON_GPU = ("--device", "cuda", "--gpu-memory-utilization", 0.4, "--num-gpu-blocks-override", 128, "--max-num-seqs", 8)


def replies_to(server, chats):
    with Client(server.grpc_address) as client, ThreadPoolExecutor() as threads:
        return list(threads.map(lambda parts: client.chat(chat(*parts), max_tokens=8, **GREEDY), chats))


def errors(model, processor, parts, tokens, logprobs):
    """Of each logprob, and how far each token is from being transformers' choice."""
    expected = reference_logprobs(model, reference_inputs(processor, *parts), tokens)
    expected[:, IMAGE_IDS] = -100
    drawn = expected[range(len(tokens)), tokens]
    return (drawn - torch.tensor(logprobs)).abs(), expected.amax(1) - drawn


def assert_match(folder, family, *flags):
    model, processor = save_image_model(folder, family)
    with serve(folder, "--dtype", "float32", "--max-num-batched-tokens", 80, *flags) as server:
        replies = replies_to(server, CHATS)
    for parts, reply in zip(CHATS, replies, strict=True):
        off, behind = errors(model, processor, parts, reply.token_ids, [each.logprob for each in reply.logprobs])
        assert off.max() <= LOGPROB_TOLERANCE and behind.max() <= TIE


@pytest.mark.parametrize(
    ("family", "ranks"), [full("qwen3_vl_moe", 3), full("qwen3_5", 2), full("gemma3", 2), full("gemma4", 3)]
)
def test_ranks_share_the_tower(tmp_path, family, ranks):
    """With three, one has none of its heads."""
    assert_match(tmp_path, family, "-tp", ranks)


@pytest.mark.parametrize("family", [full("qwen3_vl_moe"), full("gemma3")])
def test_pipeline_stages(tmp_path, family):
    assert_match(tmp_path, family, "-pp", 2)


@pytest.mark.parametrize("family", [full("qwen3_vl"), full("idefics3"), full("gemma3"), full("gemma4")])
def test_an_all_linear_adapter_that_was_trained_on_text(tmp_path, family):
    base, processor = save_image_model(tmp_path / "base", family)
    adapted = save_adapter(
        tmp_path / "tuned", tmp_path / "base", r=4, target_modules="all-linear", trained_on_text=True
    )
    with serve(tmp_path / "base", "--lora-modules", f"tuned={tmp_path / 'tuned'}") as server:
        client = openai.OpenAI(base_url=f"{server.http_url}/v1", api_key="none")
        for name, model in ((server.model_name, base), ("tuned", adapted)):
            options = GREEDY | {"logprobs": True, "return_token_ids": True, "max_tokens": 6}
            (reply,) = client.chat.completions.create(model=name, messages=chat(*CHATS[0]), extra_body=options).choices
            off, _ = errors(
                model, processor, CHATS[0], reply.token_ids, [each.logprob for each in reply.logprobs.content]
            )
            assert off.max() <= LOGPROB_TOLERANCE


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["idefics3", "qwen3_vl", "qwen3_5_moe", "gemma3", "gemma4"])
def test_on_a_gpu(tmp_path, family):
    assert_match(tmp_path, family, *ON_GPU)


@pytest.mark.full
def test_a_reply_goes_on_after_its_worker_dies(tmp_path):
    model, processor = save_image_model(tmp_path, "qwen3_vl")
    with serve(tmp_path) as server, Client(server.grpc_address) as client:
        tokens, logprobs = [], []
        for chunk in client.stream_chat(chat(*CHATS[0]), max_tokens=400, **GREEDY):
            if not tokens:
                server.workers()[0].kill()
            tokens += chunk.token_ids
            logprobs += [each.logprob for each in chunk.logprobs]
        assert server.metric("resumed_requests_total") == 1
    assert len(tokens) == 400 and errors(model, processor, CHATS[0], tokens, logprobs)[0].max() <= LOGPROB_TOLERANCE


@pytest.mark.full
def test_a_batch_job_reads_data_and_files(tmp_path):
    _, processor = save_image_model(tmp_path / "model", "qwen3_vl")
    (image := CHATS[1][0]).save(tmp_path / "a.png")
    stored = {"type": "image_url", "image_url": {"url": (tmp_path / "a.png").as_uri()}}
    rows = [{"messages": chat(part, "And?"), "return_token_ids": True} for part in (image, stored, b"damaged")]
    (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, rows)))
    flags = ["--max-tokens", "5", "--temperature", "0", "--device", "cpu", "--allowed-local-media-path", "."]
    with private_home() as home:
        command = [*SHARDLINE, "batch", str(tmp_path / "model"), "-i", "in.jsonl", "-o", "out.jsonl", *flags]
        done = subprocess.run(command, cwd=tmp_path, env=home, capture_output=True, text=True)
    assert (tmp_path / "out.jsonl").exists(), done.stderr
    data, file, bad = (json.loads(line)["response"] for line in (tmp_path / "out.jsonl").read_text().splitlines())
    assert data["body"]["choices"] == file["body"]["choices"] and bad["status_code"] == 400
    assert data["body"]["usage"]["prompt_tokens"] == reference_inputs(processor, *CHATS[1])["input_ids"].numel()


@pytest.fixture(scope="module")
def described():
    """A wide picture, which SmolVLM cuts into four tiles, and transformers' greedy description of it."""
    image = Image.new("RGB", (800, 200), "white")
    ImageDraw.Draw(image).ellipse((310, 10, 490, 190), "red")
    (source := hub.locate(SMOLVLM)).download(weights=True, tokenizer=True)
    processor = AutoProcessor.from_pretrained(source.folder, backend="pil")
    inputs = reference_inputs(processor, image, "Describe this picture.")
    output = load_reference(source.folder).generate(**inputs, max_new_tokens=24, do_sample=False)
    return file_of(image), inputs["input_ids"].numel(), output[0, inputs["input_ids"].numel() :].tolist()


@pytest.mark.parametrize("ranks", [full(1), full(2)])
def test_smolvlm_describes_a_picture_as_transformers_does(described, ranks):
    content, prompt_tokens, expected = described
    with serve(SMOLVLM, "-tp", ranks) as server:
        reply = openai.OpenAI(base_url=f"{server.http_url}/v1", api_key="none").chat.completions.create(
            model=SMOLVLM,
            messages=chat(content, "Describe this picture."),
            max_tokens=24,
            temperature=0,
            extra_body={"return_token_ids": True},
        )
    print(reply.choices[0].message.content)
    assert (reply.usage.prompt_tokens, reply.choices[0].token_ids) == (prompt_tokens, expected)
    assert "red" in reply.choices[0].message.content.lower()
