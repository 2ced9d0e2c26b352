"""Which task and pooling a checkpoint's files and the flags give."""

import json

import pytest

from shardline.checkpoint.fingerprint import config_digest
from shardline.cli.command_line import parse_settings
from shardline.coordinator.preflight import check_model
from shardline.errors import ConfigError
from shardline.planning.cards import parse_gpus
from shardline.planning.memory import Layout
from shardline.planning.report import format_plan, make_plan
from tests.configs import LLAMA
from tests.pooling import VLLM_RERANKER, add_modules

QWEN = LLAMA | {"architectures": ["Qwen3ForCausalLM"], "model_type": "qwen3", "max_position_embeddings": 32768}
SIZES = {"hidden_size": 768, "intermediate_size": 3072, "num_attention_heads": 12, "num_hidden_layers": 12}
BERT = SIZES | {"architectures": ["BertModel"], "vocab_size": 30522, "torch_dtype": "float32"}
CROSS = BERT | {"architectures": ["XLMRobertaForSequenceClassification"], "id2label": {"0": "LABEL_0"}}


def read(folder, config, mode, line):
    (folder / "config.json").write_text(json.dumps(config))
    if mode:
        add_modules(folder, mode, normalises=False, max_seq_length=256)
    settings = parse_settings([str(folder), "--load-format", "dummy", *line])
    return settings, check_model(settings)[1]


@pytest.mark.parametrize(
    ("config", "mode", "line", "expected"),
    [
        (QWEN, None, [], None),
        (QWEN, "lasttoken", [], ("embed", "last", False, 256)),
        (QWEN, "lasttoken", ["--runner", "generate"], None),
        (QWEN, "lasttoken", ["--task", "generate"], None),
        (QWEN, "lasttoken", ["--pooler-config.max_seq_length", "300"], ("embed", "last", False, 300)),
        (QWEN, None, ["--task", "embed"], ("embed", "last", True)),
        (QWEN, None, ["--runner", "pooling", "--convert", "embed"], ("embed", "last", True)),
        (QWEN | {"architectures": ["Qwen3Model"]}, None, [], ("embed", "last", True)),
        (QWEN, None, ["--task", "score", "--hf_overrides", json.dumps(VLLM_RERANKER)], ("score", "last", True)),
        (BERT, None, [], ("embed", "cls", True, 512)),
        (BERT, "mean_tokens", ["--override-pooler-config", '{"normalize": true}'], ("embed", "mean", True, 256)),
        (BERT, "max_tokens", ["--pooler-config", '{"pooling_type": "CLS"}'], ("embed", "cls", False)),
        (CROSS, None, ["--runner", "pooling"], ("score", "cls", True, 510)),
        (CROSS | {"sentence_transformers": {"activation_fn": "torch.nn.Identity"}}, None, [], ("score", "cls", False)),
    ],
)
def test_task_pooling_and_context(tmp_path, config, mode, line, expected):
    pooler = (spec := read(tmp_path, config, mode, line)[1]).pooler
    found = pooler and (pooler.task, pooler.mode, pooler.activates, spec.max_context)[: len(expected)]
    assert found == expected


@pytest.mark.parametrize(
    ("config", "mode", "line", "words"),
    [
        (QWEN, "mean_tokens", [], "pooling is mean, but that of a causal model can only be last"),
        (QWEN, None, ["--task", "score"], "For Qwen3-Reranker, pass --hf-overrides"),
        (QWEN, None, ["--runner", "generate", "--convert", "embed"], "Leave one out"),
        (QWEN, "lasttoken", ["--spec-method", "ngram"], "--speculative-config"),
        (QWEN, "lasttoken", ["--max-model-len", "300"], "max_seq_length in --pooler-config"),
        (QWEN | {"classifier_from_token": [1, 10**6]}, None, [], "token 1000000"),
        (BERT, "max_tokens", [], "pooling is max_tokens"),
        (BERT, None, ["--runner", "generate"], "cannot generate"),
        (BERT, None, ["--pooler-config", '{"logit_bias": 1}'], "'logit_bias' in --pooler-config"),
        (BERT, None, ["--pooler-config", '{"pooling_type": "ALL"}'], "CLS, MEAN or LAST"),
        (BERT, None, ["--max-num-batched-tokens", "511"], "at least 512"),
        (BERT, None, ["-pp", "2"], "--pipeline-parallel-size cannot be used with an encoder"),
        (BERT, None, ["-q", "fp8"], "quantised"),
        (BERT | {"position_embedding_type": "rotary"}, None, [], "'position_embedding_type'"),
        (BERT | {"hidden_act": "relu"}, None, [], "'hidden_act'"),
        (CROSS | {"id2label": dict.fromkeys("012", "")}, None, [], "has 3 labels"),
    ],
)
def test_refusals(tmp_path, config, mode, line, words):
    with pytest.raises(ConfigError, match=words):
        read(tmp_path, config, mode, line)


def test_a_module_that_we_lack_is_refused(tmp_path):
    read(tmp_path, BERT, "cls_token", [])
    listed = json.loads((tmp_path / "modules.json").read_text())
    (tmp_path / "modules.json").write_text(json.dumps([*listed, {"type": "models.Dense", "path": "2_Dense"}]))
    with pytest.raises(ConfigError, match="Transformer, Pooling, Dense"):
        read(tmp_path, BERT, None, [])


def test_workers_and_batch_records_notice_another_pooling(tmp_path):
    digests = {read(tmp_path, BERT, mode, []) and config_digest(tmp_path) for mode in (None, "cls_token", "lasttoken")}
    assert len(digests) == 3


def test_plans(tmp_path):
    card = parse_gpus("H100")[0]
    encoder = make_plan(Layout(*read(tmp_path, BERT, None, []), card), 1)
    # BERT-base has 109,482,240 parameters, of which its unused pooler has 768 * 769.
    assert (encoder.fits, encoder.dtype, encoder.ranks[0].weights) == (True, "float16", 2 * (109_482_240 - 768 * 769))
    assert (encoder.kv_tokens, encoder.longest_context, encoder.kernels["packed_attention"]) == (0, 512, "Triton")
    assert "no KV cache" in format_plan(encoder)
    layouts = (Layout(*read(tmp_path, QWEN, None, line), card, host_bytes=2**37) for line in ([], ["--task=embed"]))
    plain, pooled = (make_plan(layout, 1) for layout in layouts)
    assert plain.host_kv_tokens > pooled.host_kv_tokens == 0
    assert plain.ranks[0].weights - pooled.ranks[0].weights == 2 * QWEN["vocab_size"] * QWEN["hidden_size"]
    assert [speed.workload for speed in pooled.speeds] == ["prefill"]
