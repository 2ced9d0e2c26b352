"""The plan's arithmetic against what a worker really declares."""

import json
import random
from pathlib import Path

import pytest
import torch

from shardline.checkpoint.inventory import Inventory
from shardline.config.settings import Settings
from shardline.errors import ConfigError
from shardline.kernels.layouts import StateCache
from shardline.kernels.ops import Ops
from shardline.kernels.platform import Platform
from shardline.models.families import all_families, load_model_spec, parse_model_spec
from shardline.planning.cards import parse_gpus
from shardline.planning.memory import Layout
from shardline.worker.assembly import assemble
from shardline.worker.collectives import Group
from shardline.worker.layers.cache_pool import CachePool
from shardline.worker.layers.rope import build_rope
from shardline.worker.step.row_state import RowState
from tests.checkpoints import PANGU, TINY_LATENTS
from tests.configs import BLOCK_FP8, GLM_5, LLAMA, QWEN3_MOE
from tests.fp8_checkpoints import BLOCKS, FORMATS, quantization_config, save_fp8_checkpoint
from tests.w4_checkpoints import FORMATS as W4_FORMATS

RELEASED = [
    path.parent
    for path in sorted(Path(__file__).resolve().parents[3].glob("shared/configs/*/config.json"))
    if json.loads(path.read_text())["architectures"][0] in {family.architecture for family in all_families()}
]
WIDTHS = [
    "kv_lora_rank",
    "qk_nope_head_dim",
    "v_head_dim",
    "index_n_heads",
    "index_head_dim",
    "qk_nope_dim",
    "v_channels",
]
DRAFTING = {"speculative_config": {"method": "mtp"}}


def assert_as_the_worker(spec, folder=None, card="H100", every=1, **flags):
    layout = Layout(Settings("", **flags), spec, parse_gpus(card)[0])
    platform, ranks = Platform("nvidia", card, layout.card.capability), len(layout.ranks)
    for index in {*range(0, ranks, every), ranks - 1}:
        place = (Group(index, ranks), Ops(), platform, torch.device("meta"), Inventory(folder, spec.quantization))
        model, build = assemble(layout.settings, spec, index, *place)
        pool = CachePool(model, build, layout.context, layout.settings.block_size)
        pool.allocate(1)
        pages = [pages for cache in pool.caches if not isinstance(cache, StateCache) for pages in cache[:2]]
        actual = (build.weights.bytes, pool.memory.nbytes or sum(each.nbytes for each in pages))
        planned = (layout.ranks[index].weights, layout.block_bytes(layout.shards[index]))
        assert planned == actual, (spec, flags, index)


@pytest.mark.parametrize("layers", [2, pytest.param(None, marks=pytest.mark.full)])
@pytest.mark.parametrize("folder", RELEASED, ids=lambda folder: folder.name)
def test_released_models(folder, layers):
    for ranks, whole_experts, quantization in ((1, False, None), (3, False, "fp8"), (5, True, None), (16, False, None)):
        overrides = {"num_hidden_layers": layers} if layers else {}
        spec = load_model_spec(folder, overrides)
        spec = spec if spec.quantization else load_model_spec(folder, overrides, quantization)
        flags = DRAFTING | {"load_format": "dummy"} if spec.draft_layers and whole_experts else {}
        assert_as_the_worker(spec, every=7, tensor_parallel_size=ranks, enable_expert_parallel=whole_experts, **flags)


@pytest.mark.parametrize("config", [LLAMA, QWEN3_MOE | BLOCK_FP8, GLM_5 | BLOCK_FP8], ids=["dense", "MoE", "MLA"])
def test_released_shapes(config):
    spec = parse_model_spec(config | {"num_hidden_layers": 4})
    flags = DRAFTING if spec.draft_layers else {}
    assert_as_the_worker(spec, every=7, tensor_parallel_size=8, load_format="dummy", **flags)


def test_random_shapes_and_formats():
    rng = random.Random(0)
    quantised = [*map(quantization_config, FORMATS.values()), *(each.config for each in W4_FORMATS.values())]
    for _ in range(150):
        kv_heads, form = rng.choice([1, 2, 3]), rng.choice([*quantised, *[None] * 5])
        family = rng.choice([each for each in all_families() if not each.encoder]).model_types[0]
        switches = [
            "tie_word_embeddings",
            "use_qk_norm",
            "enable_moe_block",
            "attention_k_eq_v",
            "sandwich_norm",
            "param_sink_with_value",
            "router_enable_expert_bias",
        ]
        switches += [] if family in (*TINY_LATENTS, PANGU, "kimi_k25") else ["attention_bias", "mlp_bias"]
        config = {
            "model_type": family,
            "num_hidden_layers": 2,
            "hidden_size": rng.choice([96, 256, 320]),
            "intermediate_size": rng.choice([40, 200, 1024]),
            "num_attention_heads": kv_heads * rng.choice([1, 3]),
            "num_key_value_heads": kv_heads,
            "head_dim": rng.choice([16, 80, 128]),
            "vocab_size": rng.choice([5, 1000]),
            "max_position_embeddings": 64,
            "num_experts": 5,
            "n_routed_experts": 4,
            "n_group": 1,
            "topk_group": 1,
            "first_k_dense_replace": 1,
            "n_shared_experts": rng.choice([0, 1, 2]),
            "num_experts_per_tok": 2,
            "top_k_experts": 2,
            "hidden_size_per_layer_input": 0,
            "moe_intermediate_size": rng.choice([72, 192, 384]),
            "quantization_config": form,
            "q_lora_rank": rng.choice([48, 128] + [None] * (family == "deepseek_v2")),
            "indexer_types": ["full", rng.choice(["full", "shared"])],
            **{key: rng.choice([32, 128]) for key in WIDTHS},
            **dict.fromkeys(("qk_rope_head_dim", "qk_rope_dim", "index_topk", "param_sink_number"), 32),
            **{key: rng.random() < 0.5 for key in switches},
        }
        spec = parse_model_spec(config)
        assert_as_the_worker(
            spec,
            load_format="dummy",
            **DRAFTING if spec.draft_layers and rng.random() < 0.5 else {},
            card=rng.choice(["H100", "T4"]),
            tensor_parallel_size=rng.randint(1, 7),
            enable_expert_parallel=rng.random() < 0.5,
            expert_placement_strategy=rng.choice(["linear", "round_robin"]),
            dtype=rng.choice(["auto", "float32"]),
            kv_cache_dtype=rng.choice(["auto", "fp8"]),
        )


def test_modules_that_a_checkpoint_leaves_unconverted(tmp_path):
    left = ["model.layers.0.mlp", "re:.*shared_experts", "k_proj", "model.layers.2.*.o_proj", "mlp.gate", "lm_head"]
    quantised = r"^(?!.*(layers\.0\.mlp|shared_experts|k_proj|2\.self_attn\.o_proj)).*_proj(\.weight)?$"
    folder = save_fp8_checkpoint(tmp_path, BLOCKS, quantised=quantised).folder
    spec = load_model_spec(folder, {"quantization_config": {"modules_to_not_convert": left}})
    for ranks in (1, 3):
        assert_as_the_worker(spec, folder, tensor_parallel_size=ranks)


def test_a_stored_draft_head_with_its_own_embedding_and_head(tmp_path):
    folder = save_fp8_checkpoint(
        tmp_path, BLOCKS, "deepseek_v32", num_hidden_layers=1, first_k_dense_replace=0, draft=True
    ).folder
    assert_as_the_worker(load_model_spec(folder, {}), folder, tensor_parallel_size=3, **DRAFTING)


@pytest.mark.parametrize("listed", ["lm_head", [3], ["re:("]])
def test_a_bad_list_of_unconverted_modules_is_named(listed):
    with pytest.raises(ConfigError, match="'ignore' in 'quantization_config'"):
        parse_model_spec(LLAMA | {"quantization_config": {"quant_method": "fp8", "ignore": listed}})


def test_tables_are_as_the_workers():
    spec, settings, cpu = parse_model_spec(LLAMA), Settings("", max_num_seqs=8), torch.device("cpu")
    rows = RowState(8, spec.max_context, settings.block_size, spec.vocab, cpu).table
    rows = [getattr(rows, name) for name in rows._fields if name != "blocks"]  # That is a view of `tables`.
    rope = build_rope(spec.layers[0].mixer.rope, spec.max_context, cpu)
    actual = sum(tensor.nbytes for tensor in (*rows, rope[0]))
    assert 0.99 * actual < Layout(settings, spec, parse_gpus("H100")[0]).ranks[0].tables <= actual
