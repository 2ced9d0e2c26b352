"""The vocabulary as llguidance sees it. The coordinator checks a grammar against it, and the workers follow one."""

import json
from collections.abc import Collection
from typing import TYPE_CHECKING

from shardline.errors import InvalidRequestError

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

# llguidance recurses through a grammar, and a stack overflow ends the process. Workers have more stack than the check.
CHECK_STACK_BYTES = 4 * 2**20
WORKER_STACK_BYTES = 4 * CHECK_STACK_BYTES

QUICK_COMPILE_SECONDS = 0.1  # Ordinary schemas take a few milliseconds.
SLOW_COMPILES = 2  # At once, in the check and in each rank.


def build_grammar_tokenizer(definition: str, vocab: int, eos_token_ids: Collection[int]) -> "LLTokenizer":
    """`definition` is a tokenizer.json, and `vocab` the model's size, which may be larger or smaller than its own.

    This holds the GIL for up to a second, so keep the result. Raises InvalidRequestError.
    """
    from llguidance import LLTokenizer

    size = _count_tokens(definition)
    eos = sorted(token for token in eos_token_ids if token < min(size, vocab))
    if not eos:
        raise InvalidRequestError("Structured output needs an EOS token to end on, and this model names none.")
    try:
        return LLTokenizer(definition, n_vocab=max(size, vocab), eos_token=eos)
    except ValueError as error:
        raise InvalidRequestError(f"Structured output cannot use this model's tokenizer: {error}") from error


def new_matcher(tokenizer: "LLTokenizer", grammar: str, step_max_items: int | None = None) -> "LLMatcher":
    """The check and the workers compile alike, so that a grammar costs the same in both. Releases the GIL."""
    from llguidance import LLMatcher, LLParserLimits

    limits = LLParserLimits(step_max_items=step_max_items, verbose_errors=False)
    return LLMatcher(tokenizer, grammar, log_level=0, limits=limits)


def _count_tokens(definition: str) -> int:
    parsed = json.loads(definition)
    pieces = parsed["model"]["vocab"]
    last = max(pieces.values()) if isinstance(pieces, dict) else len(pieces) - 1
    return 1 + max([last, *(token["id"] for token in parsed.get("added_tokens") or [])])
