"""llguidance's matchers: compiled off the step loop, and then asked which tokens each row may draw."""

import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from shardline.contracts.grammar_tokens import SLOW_COMPILES, WORKER_STACK_BYTES, build_grammar_tokenizer, new_matcher
from shardline.errors import GenerationError
from shardline.v1.worker_pb2 import Compile, Compiled

if TYPE_CHECKING:
    from llguidance import LLExecutor, LLMatcher, LLTokenizer

_COMPILERS = SLOW_COMPILES + 2  # So that slow grammars hold up no quick one.

# A row, the first of its masks, the tokens that it has drawn since it was last asked, and its drafts.
MaskQuery = tuple[int, int, list[int], list[int]]


class Matchers:
    """All ranks have the same matchers with the same history, so they allow the same tokens and fail together."""

    def __init__(self, threads: int) -> None:
        self._threads = threads
        threading.stack_size(WORKER_STACK_BYTES)
        self._compilers = ThreadPoolExecutor(_COMPILERS)
        self._tokenizer: Future[LLTokenizer]
        self._executor: LLExecutor | None = None
        self._slots: dict[int, Future[LLMatcher]] = {}
        self._rows: dict[int, LLMatcher] = {}
        self._row_slots: dict[int, int] = {}

    def __len__(self) -> int:
        return len(self._slots)

    @property
    def words(self) -> int:
        """The length of a mask, which has a bit for each token. Known once anything is compiled."""
        return -(-self._tokenizer.result().vocab_size // 32)

    def compile(self, order: Compile, reply: Callable[[Compiled], None]) -> None:
        """Returns at once, and replies from another thread."""
        if order.HasField("vocabulary"):
            vocabulary = order.vocabulary
            self._tokenizer = self._compilers.submit(
                build_grammar_tokenizer, vocabulary.tokenizer_json, vocabulary.size, list(vocabulary.eos_token_ids)
            )
        for slot in order.dropped_slots:
            self._slots.pop(slot, None)
        for row in [row for row, slot in self._row_slots.items() if slot not in self._slots]:
            del self._rows[row], self._row_slots[row]  # A row's copy keeps the compiled grammar alive.
        self._slots[order.slot] = matcher = self._compilers.submit(_compile, self._tokenizer, order)
        matcher.add_done_callback(lambda done: reply(Compiled(slot=order.slot, error=str(done.exception() or ""))))

    def start(self, row: int, slot: int, output: list[int]) -> None:
        """Give a row the slot's matcher, moved on by the row's output so far."""
        self._rows[row] = matcher = self._slots[slot].result().deep_copy()
        self._row_slots[row] = slot
        if output:
            matcher.consume_tokens(output)

    def fill(self, queries: Sequence[MaskQuery], masks: NDArray[np.int32]) -> dict[int, str]:
        """Write each row's mask, and after it one for each draft as far as the drafts follow the grammar.

        masks: [any, words]. Returns why rows have failed. Their first mask allows nothing.
        """
        # Rows of one slot share a lexer. They take turns, so that it meets its limits at the same mask on every rank.
        turns: defaultdict[int, list[MaskQuery]] = defaultdict(list)
        rows, slots, taken = self._rows, self._row_slots, Counter[int]()
        for query in queries:
            taken[slot := slots[query[0]]] += 1
            turns[taken[slot]].append(query)
        reasons: dict[int, str] = {}  # By slot. A request's choices fail together, so only one pays to find out.
        for turn in turns.values():
            self._fill_in_parallel([query for query in turn if slots[query[0]] not in reasons], masks)
            reasons |= {slots[row]: _reason(rows[row]) for row, _, _, _ in turn if rows[row].is_error()}
        failures = {}
        for row, first, _, _ in queries if reasons else ():
            if slots[row] in reasons:  # llguidance would allow EOS, and the reply would pass for complete.
                masks[first], failures[row] = 0, reasons[slots[row]]
        return failures

    def _fill_in_parallel(self, queries: Sequence[MaskQuery], masks: NDArray[np.int32]) -> None:
        if self._executor is None:
            from llguidance import LLExecutor

            self._executor = LLExecutor(self._threads)
        plain, drafting = [], []
        for row, first, drawn, drafts in queries:
            matcher = self._rows[row]
            if drawn:
                matcher.consume_tokens(drawn)
            if drafts:
                assert first + len(drafts) < len(masks)  # llguidance checks only the first.
                drafting.append((matcher, first, drafts))
            else:
                plain.append((matcher, first))
        target = masks.ctypes.data, masks.strides[0], len(masks)
        if plain:
            self._executor.unsafe_compute_mask_ptr(plain, *target)
        if drafting:
            self._executor.unsafe_compute_mask_ptr_with_draft_token(drafting, *target)


def _compile(tokenizer: "Future[LLTokenizer]", order: Compile) -> "LLMatcher":
    matcher = new_matcher(tokenizer.result(), order.grammar, order.step_max_items or None)
    if matcher.is_error():
        raise GenerationError(_reason(matcher))
    return matcher


def _reason(matcher: "LLMatcher") -> str:
    return matcher.get_error().partition("\n")[0][:200]
