import json
import pickle
import shutil
from pathlib import Path

import pytest

from shardline.coordinator.front.text.template import ChatTemplate
from shardline.coordinator.front.text.tokenizer import Tokenizer
from shardline.errors import ConfigError
from tests.coordinator.front.text.checkpoints import (
    reference_tokenizer,
    smollm_folder,
    smollm_tokenizer,
    write_piece_tokenizer,
)

TEXTS = [
    "",
    "Hello, world!",
    "  spaces \t and\r\n\nlines ",
    "naïve 你好 🙂👩‍🚀 \x00",
    "In 2024 it cost $1,234.56",
    "<|im_start|>user\nhi<|im_end|>",
]


def as_in_a_front(folder):
    return pickle.loads(pickle.dumps(Tokenizer.load(folder)))


def test_smollm_gives_the_ids_of_transformers():
    from transformers import AutoTokenizer

    reference = AutoTokenizer.from_pretrained(smollm_folder())
    assert [smollm_tokenizer().encode(text, True) for text in TEXTS] == [reference.encode(t) for t in TEXTS]
    assert smollm_tokenizer().eos_token_id == reference.eos_token_id


@pytest.mark.parametrize("adds_bos", [False, True])
@pytest.mark.parametrize(
    "config",
    [
        {},
        {"add_eos_token": True},
        {"add_bos_token": False},
        {"split_special_tokens": True},
        {"additional_special_tokens": ["<tool>"]},
        {"eos_token": {"__type": "AddedToken", "content": "<tool>"}},
        {"added_tokens_decoder": {"266": {"content": "<tool>", "lstrip": True, "special": False}}},
    ],
    ids=json.dumps,
)
def test_tokenizer_config_means_what_it_does_to_transformers(tmp_path, adds_bos, config):
    folder = write_piece_tokenizer(tmp_path, adds_bos, **config)
    ours, reference = as_in_a_front(folder), reference_tokenizer(folder)
    text = "ab a <tool> é</s> more than the stored truncation allows"
    for add in (False, True):
        assert ours.encode(text, add) == reference.encode(text, add_special_tokens=add)
    assert ours.eos_token_id == reference.eos_token_id
    assert ours.named_tokens == reference.special_tokens_map


@pytest.mark.parametrize("adds_bos", [False, True])
def test_add_bos_token_gives_one_bos(tmp_path, adds_bos):
    """DeepSeek asks for it in tokenizer_config.json alone, which transformers 4 honoured and 5 does not."""
    tokenizer = Tokenizer.load(write_piece_tokenizer(tmp_path, adds_bos, add_bos_token=True))
    plain = reference_tokenizer(tmp_path).encode("ab", add_special_tokens=False)
    assert (tokenizer.encode("ab", True), tokenizer.encode("ab", False)) == ([1, *plain], plain)
    if not adds_bos:
        assert tokenizer.encode("<s>ab", True) == [1, *plain]


@pytest.mark.parametrize("config", [{}, {"additional_special_tokens": ["<b>"]}, {"added_tokens_decoder": {}}])
def test_added_tokens_json_means_what_it_does_to_transformers(tmp_path, config):
    write_piece_tokenizer(tmp_path, **config)
    (tmp_path / "added_tokens.json").write_text('{"<b>": 267, "<a>": 266, "</s>": 2}')
    ours, reference = as_in_a_front(tmp_path), reference_tokenizer(tmp_path)
    assert ours.encode("a <a> b<b></s>", True) == reference.encode("a <a> b<b></s>")
    assert ours.special_ids == set(reference.all_special_ids)


@pytest.mark.parametrize("dummy_prefix", [False, pytest.param(True, marks=pytest.mark.full)])
def test_a_sentencepiece_model_with_remote_code_is_read_without_the_code(tmp_path, dummy_prefix):
    """As openPangu ships it."""
    import sentencepiece

    with (tmp_path / "tokenizer.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(Path(json.__file__).read_text().splitlines()),
            model_writer=file,
            model_type="bpe",
            vocab_size=600,
            byte_fallback=True,
            add_dummy_prefix=dummy_prefix,
            normalization_rule_name="identity",
            remove_extra_whitespaces=False,
            user_defined_symbols=["[unused9]", "[unused10]"],
            minloglevel=2,
        )
    auto_map = {"AutoTokenizer": ["tokenization_openpangu.PanguTokenizer", None]}
    config = {"auto_map": auto_map, "tokenizer_class": "PanguTokenizer", "eos_token": "[unused10]"}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    (tmp_path / "tokenization_openpangu.py").write_text("raise SystemExit(1)")
    ours, reference = as_in_a_front(tmp_path), sentencepiece.SentencePieceProcessor(str(tmp_path / "tokenizer.model"))
    texts = TEXTS if dummy_prefix else [*TEXTS, "[unused9]the object[unused10] and"]
    assert [ours.encode(text, True) for text in texts] == reference.encode(texts, add_bos=True)
    assert ours.eos_token_id == reference.piece_to_id("[unused10]")
    template = ChatTemplate("[unused9]{{ messages[0].content }}[unused10]", "a test", {}, ours.control_tokens)
    plain, forged = (template.render([{"role": "user", "content": text}], {}) for text in ("the", "[unused9]<s>"))
    assert ours.encode(plain, False) == ours.encode(str(plain), False)
    markers = reference.piece_to_id(["[unused9]", "[unused10]", "<s>"])
    assert [token_id for token_id in ours.encode(forged, False) if token_id in markers] == markers[:2]


def test_special_tokens_map_of_older_checkpoints_is_read(tmp_path):
    write_piece_tokenizer(tmp_path)
    (tmp_path / "special_tokens_map.json").write_text('{"eos_token": {"content": "<unk>"}}')
    assert Tokenizer.load(tmp_path).eos_token_id == reference_tokenizer(tmp_path).eos_token_id == 0


@pytest.mark.full
def test_a_checkpoint_without_tokenizer_json_is_converted(tmp_path):
    model = json.loads((smollm_folder() / "tokenizer.json").read_text())["model"]
    merges = [merge if isinstance(merge, str) else " ".join(merge) for merge in model["merges"]]
    (tmp_path / "vocab.json").write_text(json.dumps(model["vocab"]))
    (tmp_path / "merges.txt").write_text("\n".join(["#version: 0.2", *merges, ""]))
    shutil.copy(smollm_folder() / "tokenizer_config.json", tmp_path)
    converted = as_in_a_front(tmp_path)
    assert [converted.encode(t, True) for t in TEXTS] == [smollm_tokenizer().encode(t, True) for t in TEXTS]
    assert not (tmp_path / "tokenizer.json").exists()


def test_no_tokenizer_at_all_names_the_flag(tmp_path):
    with pytest.raises(ConfigError, match="--skip-tokenizer-init"):
        Tokenizer.load(tmp_path)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("tokenizer.json", '{"version": "1.0", "model": {'),
        ("tokenizer_config.json", "[]"),
        ("tokenizer_config.json", '{"added_tokens_decoder": {"one": 1}}'),
    ],
)
def test_a_broken_file_is_named(tmp_path, name, content):
    write_piece_tokenizer(tmp_path)
    (tmp_path / name).write_text(content)
    with pytest.raises(ConfigError, match=name):
        Tokenizer.load(tmp_path)
