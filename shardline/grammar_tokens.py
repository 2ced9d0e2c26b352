"""The vocabulary as llguidance sees it. The coordinator checks a grammar against it, and the workers follow one."""

import json
from collections.abc import Collection
from typing import TYPE_CHECKING

from shardline.errors import InvalidRequestError

if TYPE_CHECKING:
    from llguidance import LLTokenizer


def build_grammar_tokenizer(definition: str, vocab: int, eos_token_ids: Collection[int]) -> "LLTokenizer":
    """`definition` is a tokenizer.json, and `vocab` the model's size, which may be larger or smaller than its own.

    This holds the GIL for up to a second, so keep the result. Raises InvalidRequestError.
    """
    try:
        from llguidance import LLTokenizer
    except ImportError as error:
        raise InvalidRequestError("Structured output needs `pip install llguidance` on the server.") from error
    size = _count_tokens(definition)
    eos = sorted(token for token in eos_token_ids if token < min(size, vocab))
    if not eos:
        raise InvalidRequestError("Structured output needs an EOS token to end on, and this model names none.")
    try:
        return LLTokenizer(definition, n_vocab=max(size, vocab), eos_token=eos)
    except ValueError as error:
        raise InvalidRequestError(f"Structured output cannot use this model's tokenizer: {error}") from error


def _count_tokens(definition: str) -> int:
    parsed = json.loads(definition)
    pieces = parsed["model"]["vocab"]
    last = max(pieces.values()) if isinstance(pieces, dict) else len(pieces) - 1
    return 1 + max([last, *(token["id"] for token in parsed.get("added_tokens") or [])])
