"""An MLA cache split across the ranks of real servers."""

import json
import random
from pathlib import Path

import pytest

from tests.checkpoints import load_reference, save_random_checkpoint
from tests.draft_models import drafting, save_draft
from tests.e2e.reference import assert_greedy, generate_together
from tests.e2e.test_offload import BESIDE_OTHERS, MTP
from tests.e2e.test_on_gpu import SHARE_GPUS
from tests.fp8_checkpoints import BLOCKS, save_fp8_checkpoint
from tests.serving import serve


def assert_matches_transformers(folder, *flags, **options):
    """The long prompts gather their keys, the second of them after a prefix hit. The rest send their queries."""
    prompts = [random.Random(length).choices(range(1000), k=length) for length in (1, 15, 70, 400)]
    prompts.append(prompts[3][:140] + prompts[3][::-1][:330])
    with serve(folder, "--skip-tokenizer-init", "--dtype", "float32", *flags, **options) as server:
        replies = generate_together(server.grpc_address, prompts[:4], [9, 3, 8, 6])
        replies += generate_together(server.grpc_address, prompts[4:], [3])
        log = server.log
    assert "The MLA cache is split" in log and replies[4].usage.cached_tokens == 128
    model = load_reference(folder)
    for prompt, reply in zip(prompts, replies, strict=True):
        assert_greedy(model, prompt, reply)
    return log


@pytest.mark.full
@pytest.mark.parametrize(
    ("family", "flags"),
    [
        ("deepseek_v3", ("-dp", 3, "-ep")),
        ("glm_moe_dsa", ("-tp", 4, "-dcp", 2, "--cpu-offload-gb", 0.001, *MTP)),
    ],
)
def test_on_cpus(tmp_path, family, flags):
    assert_matches_transformers(save_random_checkpoint(tmp_path, family, draft=True), *flags, "--worker-timeout", 60)


@pytest.mark.full
def test_a_draft_model_keeps_its_own_cache_whole(tmp_path):
    folder = save_random_checkpoint(tmp_path, "deepseek_v3")
    config = json.dumps(drafting(save_draft(tmp_path / "draft", folder, "dflash"), 3, "dflash"))
    assert_matches_transformers(folder, "-tp", 2, "-dcp", 2, "-sc", config, "--worker-timeout", 60)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("family", "flags"), [("deepseek_v3", ()), ("glm_moe_dsa", (*MTP, "--cpu-offload-gb", 0.0005))]
)
def test_two_ranks_in_graphs(tmp_path, family, flags):
    flags = (
        *BESIDE_OTHERS,
        "-tp",
        2,
        "-dcp",
        2,
        "--disable-custom-all-reduce",
        "--max-num-batched-tokens",
        512,
        *flags,
    )
    folder = save_random_checkpoint(tmp_path, family, draft=True)
    assert "CUDA graphs" in assert_matches_transformers(folder, *flags, env=SHARE_GPUS)


@pytest.mark.full
def test_a_small_glm_5_calls_a_tool_in_the_layout_for_eight_small_cards(tmp_path):
    openai, template = pytest.importorskip("openai"), Path(__file__).parents[1] / "coordinator/front/tools.jinja"
    saved = save_fp8_checkpoint(tmp_path, BLOCKS, "glm_moe_dsa", draft=True, tokenizer=True)
    flags = ("-tp", 8, "-dcp", 8, "--cpu-offload-gb", 1, *MTP, "--dtype", "float32", "--worker-timeout", 120)
    schema = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Bern"]}}, "required": ["city"]}
    tool = {"type": "function", "function": {"name": "rain", "parameters": schema | {"additionalProperties": False}}}
    with serve(saved.folder, *flags, "--chat-template", template, "--tool-call-parser", "glm47") as server:
        reply = openai.OpenAI(base_url=f"{server.http_url}/v1", api_key="none").chat.completions.create(
            model=server.model_name,
            messages=[{"role": "user", "content": "Is there rain?"}],
            tools=[tool],
            tool_choice={"type": "function", "function": {"name": "rain"}},
            max_tokens=90,
            seed=0,
            extra_body={"chat_template_kwargs": {"enable_thinking": False}},
        )
        assert server.metric("draft_tokens_total") > 0
        assert "Expert offload" in server.log and "across 8 ranks" in server.log
    (call,) = reply.choices[0].message.tool_calls
    assert call.function.name == "rain" and json.loads(call.function.arguments)["city"] in ("Oslo", "Bern")
