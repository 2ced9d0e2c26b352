"""Where a text can be cut in two without changing its tokens.

A cut lies between a letter and a separator. It is safe if the normaliser and the added tokens never span it, and either
the pre-tokenizer always splits there or no BPE merge can cross it. Whatever is not known to be safe gets no cut.
"""

import json
import re
import string
from collections.abc import Collection, Iterable
from typing import Any

import tokenizers
from tokenizers import models, pre_tokenizers

# ASCII, and common ends of words in other scripts. NFC changes none, and joins none to the character before it.
_LETTERS = frozenset(string.ascii_letters + "аеиомтыья的了是时中上们来すたはがでて다는을")
_SEPARATORS = " \n\u3001\u3002\uff0c"
_SPACE = "\u2581"  # SentencePiece's.
_NORMALISERS = (
    {"type": "NFC"},
    {"type": "Prepend", "prepend": _SPACE},
    {"type": "Replace", "pattern": {"String": " "}, "content": _SPACE},
)
# These look at one character at a time.
_CHARACTER_SPLITS: tuple[dict[str, Any], ...] = (
    {"type": "Digits"},
    {"type": "Metaspace", "replacement": _SPACE},
    {"type": "Split", "pattern": {"String": " "}, "behavior": "MergedWithPrevious", "invert": False},
)
_CONTRACTIONS = re.compile(r"\(\?i:['a-z|]+\)\??")
# A character class or a literal, and its quantifier. Groups, anchors and lookarounds do not parse.
_ATOM = re.compile(
    r"(\[(?:\\.|[^\\\[\]]|\[[^\[\]]*\])+\]|\\p\{\w+\}|\\[sSdrn]|[^\\\[\](){}^$.?*+])(?:[?*+]|\{\d+,\d+\})*"
)


class Cuts:
    """Holds for any backend with the same pipeline whose other added tokens have no separator and end in no letter."""

    def __init__(self, backend: tokenizers.Tokenizer, vocabulary: Collection[str]) -> None:
        letters = "".join(sorted(_safe_letters(backend, vocabulary)))
        # Stands in for the text before a cut, and so takes the space that SentencePiece puts before a text.
        self.lead = letters[:1]
        self._cut = re.compile(f"[{letters}](?=[{_SEPARATORS}])") if letters else None

    def split(self, text: str, least: int) -> list[str]:
        """Into parts of over `least` characters, but for the last. Adding to a text changes only its last part."""
        parts, start = [], 0
        while self._cut and (found := self._cut.search(text, start + least)):
            parts.append(text[start : found.end()])
            start = found.end()
        return [*parts, text[start:]]


def _safe_letters(backend: tokenizers.Tokenizer, vocabulary: Collection[str]) -> frozenset[str]:
    if any(step not in _NORMALISERS for step in _steps(backend.normalizer, "normalizers")):
        return frozenset()
    added = [token.content for token in backend.get_added_tokens_decoder().values()]
    added += list(map(backend.normalizer.normalize_str, added)) if backend.normalizer else []
    # What follows an added token starts a text of its own, or has its spaces stripped.
    letters = _LETTERS - _before_separators(f"{token} " for token in added)
    for step in _steps(backend.pre_tokenizer, "pretokenizers"):
        if step["type"] == "ByteLevel":  # Its own pattern ends a word at each separator.
            return letters if step["use_regex"] else frozenset()
        if step["type"] == "Split" and (pattern := step["pattern"].get("Regex")):
            letters -= _spanned(pattern)
            isolates = step["behavior"] == "Isolated"
            if (isolates or (step["behavior"] == "Removed" and step["invert"])) and (
                ends := _matched(pattern, letters)
            ):
                return ends  # A match ends at the cut, so later steps see each side alone.
            if not isolates:
                return frozenset()
        elif not any(known.items() <= step.items() for known in _CHARACTER_SPLITS):
            return frozenset()
    model = backend.model
    if (
        not isinstance(model, models.BPE)
        or model.ignore_merges
        or model.continuing_subword_prefix
        or model.end_of_word_suffix
    ):
        return frozenset()
    has_bytes = model.byte_fallback and all(f"<0x{byte:02X}>" in vocabulary for byte in (_SEPARATORS + _SPACE).encode())
    if not (has_bytes or model.unk_token):  # It would drop an unknown separator, and merge what lies around it.
        return frozenset()
    return letters.intersection(vocabulary) - _before_separators(vocabulary, "<0x", model.unk_token or "<0x")


def _steps(stage: Any, field: str) -> list[dict[str, Any]]:
    described = json.loads(stage.__getstate__()) if stage else {field: []}
    steps: list[dict[str, Any]] = described.get(field, [described])
    return steps


def _before_separators(tokens: Iterable[str], *other_spellings: str) -> set[str]:
    separator = "|".join(map(re.escape, [*_SEPARATORS, _SPACE, *other_spellings]))
    return set(re.findall(f"([^\0])(?={separator})", "\0".join(tokens)))


def _spanned(pattern: str) -> frozenset[str]:
    """The letters after which a match might go on into a separator."""
    # This lookahead follows only spaces, so it sees no further than a cut's letter.
    pattern = _CONTRACTIONS.sub("['A-Za-z]+", pattern.replace(r"|\s+(?!\S)|", r"|\s+|"))
    if _ATOM.sub("", pattern):
        return _LETTERS
    spanned = earlier = frozenset[str]()
    for atom in _ATOM.findall(pattern):
        earlier = frozenset() if atom == "|" else earlier | _matched(atom, _LETTERS)
        if earlier and _matched(atom, _SEPARATORS + _SPACE):
            spanned |= earlier
    return spanned


def _matched(pattern: str, characters: Iterable[str]) -> frozenset[str]:
    """By the tokenizer's own regex engine."""
    remove = pre_tokenizers.Split(tokenizers.Regex(pattern), "removed")
    return frozenset(character for character in characters if not remove.pre_tokenize_str(character))
