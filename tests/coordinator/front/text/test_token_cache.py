"""Tokenising in cached parts gives the ids of tokenising the whole."""

# ruff: noqa: RUF001 (Full-width punctuation and Cyrillic are the point.)

import json
import random
import tracemalloc
from functools import cache

import pytest
import tokenizers
from tokenizers import AddedToken, Regex, models, normalizers, trainers
from tokenizers.pre_tokenizers import ByteLevel, Digits, Metaspace, Sequence, Split

from shardline.coordinator.front.text import token_cache
from shardline.coordinator.front.text.template import ChatTemplate
from shardline.coordinator.front.text.tiktoken_files import _KIMI_PATTERN
from shardline.coordinator.front.text.tokenizer import Tokenizer
from tests.coordinator.front.text.checkpoints import smollm_folder, smollm_tokenizer

WORDS = ["the", "a", "of", "It", "I", "it's", "'", "'LL", "end", "think", "x", "12", "7", "e\u0301", "\u0301", "é", "ſ"]
WORDS += ["我们", "的", "了", "です", "다", "это", "🙂", "，", "。", "、", ".", "/", "▁", "\0", "\u212a", "New York"]
WORDS += ["<|im_start|>", "<|im_end|>", "<s>", "<l>", "<r>", "/nothink", "solo", "<|im_", "<0x0A>"]
GAPS = ["", "", " ", " ", " ", " ", "  ", "\n", "\n\n", " \n", "\r\n", "\t", "\xa0"]
ADDED = [
    *(AddedToken(token, special=True) for token in ("<|im_start|>", "<|im_end|>")),
    AddedToken("<s>", normalized=True),
    AddedToken("<l>", lstrip=True, normalized=False),
    AddedToken("<r>", rstrip=True, normalized=False),
    AddedToken("/nothink", rstrip=True, normalized=False),
    AddedToken("solo", single_word=True),
    AddedToken("New York"),
    AddedToken("\n\n", normalized=False),
]
TEMPLATE = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"

SPACES = r"|\s*[\r\n]+|\s+(?!\S)|\s+"
ENDINGS, LEAD = "(?i:'s|'t|'re|'ve|'m|'ll|'d)", r"[^\r\n\p{L}\p{N}]?"
UPPER, LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
QWEN = rf"{ENDINGS}|{LEAD}\p{{L}}+|\p{{N}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*{SPACES}"
O200K = rf"{LEAD}{UPPER}*{LOWER}+{ENDINGS}?|{LEAD}{UPPER}+{LOWER}*{ENDINGS}?|\p{{N}}{{1,3}}"
O200K += rf"| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*{SPACES}"
DEEPSEEK = r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"""
DEEPSEEK += rf"| ?[\p{{P}}\p{{S}}]+[\r\n]*{SPACES}"
TO_PIECES = normalizers.Replace(" ", "▁")


def split(*patterns, behavior="isolated", invert=False):
    steps = [Split(Regex(pattern), behavior, invert) for pattern in patterns]
    return Sequence([*steps, ByteLevel(add_prefix_space=False, use_regex=False)])


# A normaliser and a pre-tokenizer.
CUT = {
    "qwen": (normalizers.NFC(), split(QWEN)),
    "gpt-oss": (None, split(O200K)),
    "minimax": (normalizers.NFC(), split(O200K, behavior="removed", invert=True)),
    "kimi": (None, split(_KIMI_PATTERN)),
    "deepseek": (normalizers.Sequence([]), split(r"\p{N}{1,3}", "[一-龥\u3040-ゟ゠-ヿ]+", DEEPSEEK)),
    "prefix space": (None, Sequence([Digits(True), ByteLevel(add_prefix_space=True)])),
    "llama 2": (normalizers.Sequence([normalizers.Prepend("▁"), TO_PIECES]), None),
    "mistral": (None, Metaspace(prepend_scheme="first", split=False)),
    "metaspace": (None, Metaspace(prepend_scheme="always", split=True)),
    "gemma": (TO_PIECES, Split(" ", "merged_with_previous")),
}
WHOLE = {
    "phrases": (None, split(r"[\p{L} ]+|\s+")),
    "trailing space": (None, split(r"\p{L}+ ?|\s+")),
    "lookbehind": (None, split(r"(?<=the) \p{L}+|\p{L}+")),
    "bytes alone": (None, split()),
    "replacing": (normalizers.Replace("e a", "x"), split(QWEN)),
    "unigram": (None, Metaspace(split=False)),
}


def draw(rng, words):
    return "".join(rng.choice(WORDS) + rng.choice(GAPS) for _ in range(words))


@cache
def trained(name):
    """On the tests' own kind of text, so that it has the merges that a wrong cut would miss."""
    if name == "smollm":
        return smollm_tokenizer()
    is_bpe = name != "unigram"
    bpe = models.BPE(byte_fallback=True) if name == "mistral" else models.BPE(unk_token="<unk>", fuse_unk=True)
    backend = tokenizers.Tokenizer(bpe if is_bpe else models.Unigram())
    backend.normalizer, backend.pre_tokenizer = (CUT | WHOLE)[name]
    options = {"vocab_size": 400, "special_tokens": ["<unk>"], "show_progress": False}
    trainer = trainers.BpeTrainer(**options) if is_bpe else trainers.UnigramTrainer(unk_token="<unk>", **options)
    rng = random.Random(0)
    backend.train_from_iterator([draw(rng, 30) for _ in range(100)], trainer)
    if name == "mistral":
        definition = json.loads(backend.to_str())
        vocab = definition["model"]["vocab"]
        vocab |= {f"<0x{byte:02X}>": len(vocab) + byte for byte in range(256)}
        backend = tokenizers.Tokenizer.from_str(json.dumps(definition))
    backend.add_tokens(ADDED)
    return Tokenizer(backend, {})


@pytest.mark.parametrize("name", ["smollm", *CUT, *WHOLE])
def test_a_conversation_with_edits_has_the_ids_of_the_whole(name, monkeypatch):
    tokenizer, rng = trained(name), random.Random(name)
    template, texts = ChatTemplate(TEMPLATE, name, {}, tokenizer.control_tokens), []
    for _ in range(60):
        monkeypatch.setattr(token_cache, "PART_CHARACTERS", rng.choice([0, 0, 5, 40]))
        texts = [*texts[-4:], draw(rng, 25)]
        edited = rng.randrange(len(texts))
        at = rng.randrange(len(texts[edited]))
        texts[edited] = texts[edited][:at] + draw(rng, 1) + texts[edited][at + rng.randrange(4) :]
        chat = template.render([{"role": "user", "content": text} for text in texts], {})
        for prompt in ("".join(texts), chat):
            assert tokenizer.encode(prompt, True, b"owner") == tokenizer.encode(prompt, True), prompt
    assert (len(tokenizer._cache._cuts.split(chat, 0)) > 1) == (name not in WHOLE)


@pytest.fixture
def tokenised(monkeypatch):
    """The lengths of the texts that reach the tokenizer."""
    lengths, encode = [], token_cache._encode
    monkeypatch.setattr(token_cache, "_encode", lambda by, texts: lengths.extend(map(len, texts)) or encode(by, texts))
    return lengths


def test_only_what_is_new_to_its_owner_is_tokenised(tokenised):
    text, tokenizer = draw(random.Random(1), 10_000), smollm_tokenizer()
    for owner, is_known in ((b"a", False), (b"a", True), (b"b", False), (None, False), (None, False), (b"b", True)):
        text += " and more"
        tokenised.clear()
        assert not tokenizer.surely_exceeds(text, 40_000, owner)
        tokenizer.encode(text, True, owner)
        assert sum(tokenised) < 5000 if is_known else sum(tokenised) >= len(text)


def test_the_cache_holds_no_more_than_its_bytes_and_keeps_what_is_used(tokenised, monkeypatch):
    monkeypatch.setattr(token_cache, "MAX_BYTES", 200_000)
    tokenizer, rng = Tokenizer.load(smollm_folder()), random.Random(2)
    used, texts = draw(rng, 1000), [json.dumps(draw(rng, 1000)) for _ in range(20)]
    tokenizer.encode(used, True, b"")
    tracemalloc.start()
    for text in texts:
        tokenizer.encode(text, True, b"salt" * 200)
        tokenised.clear()
        tokenizer.encode(used, True, b"")
        assert not tokenised
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert 100_000 < held < 200_000
