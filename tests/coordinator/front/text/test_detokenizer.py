import random

import pytest
import tokenizers

from shardline.coordinator.front.text.detokenizer import Detokenizer, StopStrings
from shardline.coordinator.front.text.tokenizer import Tokenizer
from tests.coordinator.front.text.checkpoints import (
    reference_tokenizer,
    smollm_folder,
    smollm_tokenizer,
    write_piece_tokenizer,
)

ALPHABET = "ab cd\n.é你好🙂\u00ad\u00a0"


def pieces_of(tokenizer, token_ids, stops=(), skip_special_tokens=True, **options):
    detokenizer = Detokenizer(tokenizer, stops, skip_special_tokens=skip_special_tokens, **options)
    pieces = [detokenizer.push(token_id) for token_id in token_ids if not detokenizer.stopped]
    return [*pieces, detokenizer.finish()]


@pytest.mark.parametrize("skip", [False, True])
def test_any_tokens_join_to_what_the_library_decodes(skip):
    library = tokenizers.Tokenizer.from_file(str(smollm_folder() / "tokenizer.json"))
    rng = random.Random(0)
    # The low ids are special tokens and single bytes; the highest are past the tokenizer's vocabulary.
    samples = [[rng.randrange(rng.choice([300, 50_000])) for _ in range(20)] for _ in range(500)]
    for token_ids in [*samples, list(range(50_000))]:
        pieces = pieces_of(smollm_tokenizer(), token_ids, skip_special_tokens=skip)
        assert "".join(pieces) == library.decode(token_ids, skip_special_tokens=skip)


def test_text_comes_back_in_whole_characters(tmp_path):
    rng = random.Random(1)
    # SentencePiece starts with a space, which a reply keeps because it continues the prompt.
    for tokenizer, start in ((smollm_tokenizer(), ""), (Tokenizer.load(write_piece_tokenizer(tmp_path)), " ")):
        for _ in range(300):
            text = "".join(rng.choices(ALPHABET, k=rng.randint(1, 20)))
            *pieces, held = pieces_of(tokenizer, tokenizer.encode(text, True))
            assert ("".join(pieces), held) == (start + text, "")


def test_a_character_that_is_cut_short_is_marked():
    token_ids = smollm_tokenizer().encode("a🦩", False)
    assert "".join(pieces_of(smollm_tokenizer(), token_ids[:-1])) == "a\ufffd"


@pytest.mark.parametrize("skip", [False, True])
def test_sentencepiece_text_is_what_transformers_decodes(tmp_path, skip):
    tokenizer, reference = Tokenizer.load(write_piece_tokenizer(tmp_path)), reference_tokenizer(tmp_path)
    rng, parts = random.Random(3), ["<s>", "</s>", " ", "  ", "a", " a", "b", "\n", "é", "你"]
    texts = ["".join(rng.choices(parts, k=rng.randint(1, 5))) for _ in range(300)]
    samples = [tokenizer.encode(text, rng.random() < 0.5) for text in texts]
    broken = tokenizer.encode("a🙂", False)
    for token_ids in [*samples, broken[:-1], broken[2:], [*broken[:-1], *broken[:1]]]:
        pieces = pieces_of(tokenizer, token_ids, skip_special_tokens=skip, starts_text=True)
        assert "".join(pieces) == reference.decode(token_ids, skip_special_tokens=skip)


@pytest.mark.parametrize("marker_ids", [frozenset(), frozenset([2])])
@pytest.mark.parametrize(
    ("stop", "expected"),
    [
        ("<|im_start|>", "a"),
        ("<|im_start|>user", "ab\n"),
        ("\n<|im_start|>", "ab"),
        ("<|im_start|>other", "ab\nuser c"),
        (" c<|im_end|>", "ab\nuser"),
        ("start", "ab\nuser c"),
    ],
)
def test_a_stop_string_that_spells_a_skipped_token_stops(stop, expected, marker_ids):
    token_ids = smollm_tokenizer().encode("a<|im_start|>b\n<|im_start|>user c<|im_end|>", False)
    shown = "<|im_end|>" if marker_ids and expected.endswith("c") else ""
    assert "".join(pieces_of(smollm_tokenizer(), token_ids, [stop], marker_ids=marker_ids)) == expected + shown


def cut_at_first_stop(text, stops):
    for end in range(len(text) + 1):
        if lengths := [len(stop) for stop in stops if text[:end].endswith(stop)]:
            return text[: end - max(lengths)], text[end - max(lengths) : end]
    return text, ""


def test_stop_strings_cut_the_same_however_the_text_is_split_and_hold_back_no_more_than_needed():
    rng = random.Random(2)
    for _ in range(3000):
        stops = ["".join(rng.choices("abc", k=rng.randint(1, 5))) for _ in range(rng.randint(1, 3))]
        pieces = ["".join(rng.choices("abcx", k=rng.randint(0, 4))) for _ in range(6)]
        matcher, fed, sent = StopStrings(stops), "", ""
        for piece in pieces:
            fed, sent = fed + piece, sent + matcher.feed(piece)
            if matcher.found:
                break
            held = fed.removeprefix(sent)
            assert any(stop.startswith(held) for stop in stops)
        assert (sent + matcher.flush(), matcher.found) == cut_at_first_stop("".join(pieces), stops)


def test_stop_strings_wait_for_min_tokens():
    token_ids = smollm_tokenizer().encode("one. two. three.", False)
    texts = ["".join(pieces_of(smollm_tokenizer(), token_ids, ["."], min_tokens=n)) for n in (0, 1, 2, 6)]
    assert texts == ["one", "one", "one. two", "one. two. three."]
