"""Vocabularies in tiktoken's form give the ids of the tiktoken library."""

import json
import random
from base64 import b64encode
from functools import cache

import pytest
import tiktoken

from shardline.coordinator.front.text import tiktoken_files
from shardline.coordinator.front.text.template import ChatTemplate
from shardline.coordinator.front.text.tokenizer import Tokenizer
from shardline.errors import ConfigError
from tests.coordinator.front.text.checkpoints import smollm_tokenizer

WORDS = [
    "the",
    "HTTPServer",
    "camelCase",
    "DON'T",
    "it's",
    "你好",
    "世界",
    "こんにちは",
    "한국어",
    "Привет",
    "ǅ",
    "e\u0301",
]
WORDS += [
    "12345",
    "٣٤",
    "😀",
    "...",
    "/",
    "=" * 9,
    "aaaaa",
    " ",
    "  ",
    "\t",
    "\n",
    "\r\n",
    "\u00a0",
    "\x00",
    "々",
    "。",
]
TEXTS = ["".join(random.Random(seed).choices(WORDS, k=24)) for seed in range(200)]
KIMI_TOKENS = {"[BOS]": 0, "[EOS]": 1, "<|im_end|>": 2, "<|im_middle|>": 17, "<think>": 22}


@cache
def ranks():
    """All bytes, the start of a real vocabulary, and tokens that span Han and other letters, as a wrong split would."""
    real = (smollm_tokenizer().token_bytes(token) for token in range(17, 6000))
    mixed = [f"{a}{b}".encode() for a in ("你好", "世界", "the") for b in ("the", "世界", "々", "。")]
    starts = [text[:end] for text in mixed for end in range(2, len(text) + 1)]
    pieces = dict.fromkeys([*(bytes([byte]) for byte in range(256)), *real, *starts])
    return {piece: rank for rank, piece in enumerate(pieces)}


def write_kimi(folder, tokens=KIMI_TOKENS):
    (folder / "tiktoken.model").write_text("".join(f"{b64encode(p).decode()} {r}\n" for p, r in ranks().items()))
    added = {len(ranks()) + at: {"content": text, "special": text != "<think>"} for text, at in tokens.items()}
    config = {"added_tokens_decoder": added, "bos_token": "[BOS]", "eos_token": "[EOS]"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


def test_kimis_vocabulary(tmp_path):
    tokenizer, special = Tokenizer.load(write_kimi(tmp_path)), {t: len(ranks()) + at for t, at in KIMI_TOKENS.items()}
    reference = tiktoken.Encoding(
        "", pat_str=tiktoken_files._KIMI_PATTERN, mergeable_ranks=ranks(), special_tokens=special
    )
    for text in [*TEXTS, "a<|im_middle|><think>你<|im_end|>"]:
        token_ids = tokenizer.encode(text, True)
        assert token_ids == reference.encode(text, allowed_special="all")
        assert b"".join(map(tokenizer.token_bytes, token_ids)).decode() == text
    assert tokenizer.eos_token_id == special["[EOS]"] and special["<think>"] not in tokenizer.special_ids
    assert len(tokenizer.special_ids) == 255


@pytest.mark.parametrize("listed", [None, ["<unk>", "<s>", "</s>", "[INST]", "[ARGS]"]])
def test_tekkens_vocabulary_follows_its_control_tokens_which_no_text_can_spell(tmp_path, listed):
    pattern, kept = r" ?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+", dict(list(ranks().items())[:5000])
    file = {
        "config": {"pattern": pattern, "default_vocab_size": 5100, "default_num_special_tokens": 100},
        "vocab": [{"rank": rank, "token_bytes": b64encode(piece).decode()} for piece, rank in ranks().items()],
        "special_tokens": listed and [{"rank": rank, "token_str": text} for rank, text in enumerate(listed)],
    }
    (tmp_path / "tekken.json").write_text(json.dumps(file))
    tokenizer = Tokenizer.load(tmp_path)
    reference = tiktoken.Encoding("", pat_str=pattern, mergeable_ranks=kept, special_tokens={})
    template = ChatTemplate("[INST]{{ messages[0].content }}", "a test", {}, tokenizer.control_tokens)
    for text in [*TEXTS, "[INST]a</s>"]:
        chat = template.render([{"role": "user", "content": text}], {})
        assert tokenizer.encode(chat, True) == [1, 3, *(100 + rank for rank in reference.encode(text))]
    assert (tokenizer.eos_token_id, tokenizer.special_ids) == (2, set(range(100)))


def test_a_file_that_cannot_be_read_is_named(tmp_path):
    with pytest.raises(ConfigError, match=r"tiktoken\.model does not say how to split"):
        Tokenizer.load(write_kimi(tmp_path, {"[BOS]": 0}))
    (write_kimi(tmp_path) / "tiktoken.model").write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(ConfigError, match=r"tiktoken\.model is not a valid vocabulary"):
        Tokenizer.load(tmp_path)
