"""Qwen3.5 and Qwen3-Next against transformers, in each layout that is released."""

import json
import re
import shutil

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

from shardline.errors import ConfigError
from shardline.worker.layers.cache_pool import CachePool
from tests.checkpoints import (
    DRAFT_FOLDER,
    edit_config,
    edit_tensors,
    load_reference,
    save_random_checkpoint,
    tiny_shape,
)
from tests.e2e.reference import LOGPROB_TOLERANCE, assert_serves_like_transformers
from tests.fp8_checkpoints import BLOCKS, save_fp8_checkpoint
from tests.multimodal import save_multimodal_checkpoint
from tests.serving import full
from tests.w4_checkpoints import FORMATS, quantise, save_w4_checkpoint
from tests.worker.threaded_gang import (
    TOKENS,
    ThreadedGang,
    assert_shardings_match,
    batches,
    cache_size,
    expected_logprobs,
)

MOE = "qwen3_5_moe_text"
# With 4 ranks, one has no GDN heads.
SHARDINGS = [(1, None), (2, "linear"), (3, None), (4, "round_robin")]
QUANTISABLE = {"hidden_size": 128, "head_dim": 32, "linear_value_head_dim": 32}
QUANTISABLE |= {"moe_intermediate_size": 64, "shared_expert_intermediate_size": 64}


@pytest.mark.parametrize("family", [full("qwen3_5_text"), full(MOE), "qwen3_next"])
def test_text_models_match_transformers_in_any_chunks(tmp_path, family):
    gangs = assert_shardings_match(save_random_checkpoint(tmp_path, family), tmp_path, SHARDINGS)
    expected = expected_logprobs(tmp_path)
    for gang, chunk in zip(gangs, (2, 7, 17, 47), strict=True):
        assert (gang.logprobs(chunk=chunk) - expected).abs().max() <= LOGPROB_TOLERANCE


@pytest.mark.parametrize(
    ("family", "config"), [("qwen3_5", {"tie_word_embeddings": True}), ("qwen3_5_moe", {"fused_experts": True})]
)
def test_multimodal_releases_serve_their_text_model(tmp_path, family, config):
    rope = {"rope_theta": 1e7, "partial_rotary_factor": 0.25, "mrope_section": [3, 3, 2], "mrope_interleaved": True}
    save_multimodal_checkpoint(tmp_path, family, f"{family}_text", rope_parameters=rope, **config)
    assert_shardings_match(tmp_path, tmp_path, [(1, None), (3, "linear")])


@pytest.mark.full
def test_the_fp8_release(tmp_path):
    quantised = r"(_proj|in_proj_qkv|in_proj_z)\.weight$"
    shape = {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "num_hidden_layers": 2}
    shape |= {"layer_types": ["linear_attention", "full_attention"]}
    shape |= {"moe_intermediate_size": 128, "shared_expert_intermediate_size": 128}
    saved = save_fp8_checkpoint(tmp_path, BLOCKS, MOE, quantised=quantised, **shape)
    for gang in assert_shardings_match(saved.folder, saved.dequantised, [(1, None), (2, None)]):
        assert not gang.weights[0]._widened


def test_the_gptq_release_whose_gated_shared_expert_has_16_bits(tmp_path):
    saved = save_w4_checkpoint(tmp_path, "gptq", MOE, r"\.experts\.", **QUANTISABLE, num_hidden_layers=4)
    for gang in assert_shardings_match(saved.folder, saved.dequantised, SHARDINGS):
        assert gang.models[0].mlps[0]._shared_mlp and not gang.weights[0]._widened


def test_the_nvfp4_release_with_fp8_mixers_and_a_4_bit_head(tmp_path):
    plain = save_multimodal_checkpoint(tmp_path / "plain", "qwen3_5_moe", MOE, **QUANTISABLE)
    packed, stored, layers = shutil.copytree(plain, tmp_path / "packed"), {}, {}

    def quantise_all(tensors):
        stored.update(quantise(tensors, "modelopt", r"lm_head|expert.*_proj"))
        for name, weight in tensors.items():
            module = name.removesuffix(".weight")
            if f"{module}.weight_scale_2" in stored:
                layers[re.sub(r"(\.experts)\..*", r"\1", module)] = {"quant_algo": "W4A16_NVFP4", "group_size": 16}
            elif re.search(r"_attn\.([qkvo]_proj|in_proj_(qkv|z)|out_proj)$", module):
                layers[module], scale = {"quant_algo": "FP8"}, weight.abs().max() / 448
                stored[name] = (weight / scale).to(torch.float8_e4m3fn)
                stored.update({f"{module}.weight_scale": scale, f"{module}.input_scale": torch.tensor(0.05)})
                weight.copy_(stored[name].float() * scale)

    edit_tensors(plain, quantise_all)
    edit_tensors(packed, lambda tensors: (tensors.clear(), tensors.update(stored)))
    mixed = {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
    edit_config(packed, quantization_config=FORMATS["modelopt"].config | mixed)
    for gang in assert_shardings_match(packed, plain, [(1, None), (2, "linear")]):
        assert not gang.weights[0]._widened


@pytest.mark.full
def test_random_weights_spread_tokens_evenly_at_full_depth(tmp_path):
    deep = {"model_type": MOE, "num_hidden_layers": 40, "layer_types": None, "hidden_size": 256}
    experts = {"num_experts": 64, "num_experts_per_tok": 4}
    (tmp_path / "config.json").write_text(json.dumps(tiny_shape(MOE) | deep | experts))
    gang = ThreadedGang(tmp_path, dummy=True)
    assert gang.logprobs(torch.arange(16)).isfinite().all()
    chosen, routings = gang.models[0].expert_usage.tolist()
    assert chosen / routings == pytest.approx(64 * (1 - (1 - 4 / 64) ** 16), rel=0.05)


def draft_logprobs(gang, depth):
    """Of the last chunk of TOKENS. Each of `depth` passes takes the state that the one before chained."""

    def logits(model):
        pool = CachePool(model, gang._builds[model], len(TOKENS), cache_size(TOKENS)[1])
        groups, tables, draft = pool.layout.groups, pool.layout.tables, model.draft
        pool.allocate(len(groups.windows) * cache_size(TOKENS)[0] + groups.state_blocks)
        (*caches, cache), steps = pool.caches, batches(TOKENS, 24, groups)
        early, state = (model.forward(model.embedding(batch.token_ids), batch, caches, tables) for batch in steps)
        draft.attend(TOKENS.roll(-1)[:24], early, steps[0].in_table(tables[-1]), cache)
        for _ in range(depth):
            out, state = draft.forward(TOKENS.roll(-1)[24:], state, steps[1].in_table(tables[-1]), cache)
        return draft.head.logits(out)

    return gang.join_logits(logits)


@pytest.mark.parametrize("family", [MOE, full("qwen3_5_text"), full("qwen3_next")])
@torch.no_grad()
def test_the_draft_head_matches_a_plain_reference(tmp_path, family):
    """transformers drops the head, so its layer runs as a model of its own. Only the model's experts are fused."""
    folder = save_random_checkpoint(tmp_path, family, draft=True, fused_experts=True)
    head, model, block = load_file(folder / "model.safetensors"), *map(load_reference, (folder, folder / DRAFT_FOLDER))
    embedded, hidden = model.model.embed_tokens(TOKENS.roll(-1))[None], model.model(TOKENS[None]).last_hidden_state
    gangs = [ThreadedGang(folder, *sharding, drafts=True) for sharding in SHARDINGS[:3]]
    for depth in (1, 2):
        normed = [
            F.rms_norm(x, x.shape[-1:], 1 + head[f"mtp.pre_fc_norm_{name}.weight"], model.config.rms_norm_eps)
            for x, name in ((embedded, "embedding"), (hidden, "hidden"))
        ]
        out = block.model(inputs_embeds=torch.cat(normed, 2) @ head["mtp.fc.weight"].T).last_hidden_state
        expected = model.lm_head(out)[0, 24:].log_softmax(1)
        for gang in gangs:
            assert (draft_logprobs(gang, depth) - expected).abs().max() <= LOGPROB_TOLERANCE
        hidden = torch.cat([hidden[:, :24], out[:, 24:]], 1)

    assert ThreadedGang(folder).weights[0].bytes < gangs[0].weights[0].bytes
    edit_tensors(folder, lambda tensors: [tensors.pop(name) for name in head if name.startswith("mtp.")])
    with pytest.raises(ConfigError, match=r"no multi-token-prediction head \(no mtp\.fc"):
        ThreadedGang(folder, drafts=True)


@pytest.mark.full
@pytest.mark.parametrize(
    ("family", "flags"),
    [
        (MOE, ["-tp", 2, "--speculative-config.method", "mtp"]),
        ("qwen3_5_text", ["-tp", 1]),
        ("qwen3_5_text", ["-tp", 4]),
        ("qwen3_next", ["-tp", 3, "--enable-expert-parallel"]),
    ],
)
def test_a_server_matches_transformers(tmp_path, family, flags):
    assert_serves_like_transformers(save_random_checkpoint(tmp_path, family, draft=True), *flags)
