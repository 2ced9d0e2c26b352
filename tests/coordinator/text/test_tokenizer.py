import json
import shutil

import pytest

from shardline.coordinator.text.tokenizer import Tokenizer
from shardline.errors import ConfigError
from tests.coordinator.text.checkpoints import (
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
        {"add_bos_token": True, "add_eos_token": True},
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
    ours, reference = Tokenizer.load(folder), reference_tokenizer(folder)
    text = "ab a <tool> é</s> more than the stored truncation allows"
    for add in (False, True):
        assert ours.encode(text, add) == reference.encode(text, add_special_tokens=add)
    assert ours.eos_token_id == reference.eos_token_id
    assert ours.named_tokens == reference.special_tokens_map


def test_special_tokens_map_of_older_checkpoints_is_read(tmp_path):
    write_piece_tokenizer(tmp_path)
    (tmp_path / "special_tokens_map.json").write_text('{"eos_token": {"content": "<unk>"}}')
    assert Tokenizer.load(tmp_path).eos_token_id == reference_tokenizer(tmp_path).eos_token_id == 0


def test_a_checkpoint_without_tokenizer_json_is_converted(tmp_path):
    model = json.loads((smollm_folder() / "tokenizer.json").read_text())["model"]
    merges = [merge if isinstance(merge, str) else " ".join(merge) for merge in model["merges"]]
    (tmp_path / "vocab.json").write_text(json.dumps(model["vocab"]))
    (tmp_path / "merges.txt").write_text("\n".join(["#version: 0.2", *merges, ""]))
    shutil.copy(smollm_folder() / "tokenizer_config.json", tmp_path)
    converted = Tokenizer.load(tmp_path)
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
