from shardline.contracts.sampling import GrammarUse, Sampling
from shardline.coordinator.scheduling.matchers import MAX_MATCHER_BYTES, MatcherPool
from shardline.coordinator.scheduling.request import Request


def add(pool, grammar, **use):
    pool.add(request := Request([1], Sampling(1, seed=0, grammar=grammar, grammar_use=GrammarUse(**use))))
    return request


def compiled(pool):
    return [order.grammar for order in pool.assign()[1]]


def test_a_requests_choices_share_one_compile_and_another_request_has_its_own():
    pool = MatcherPool(8)
    choices, other = [add(pool, "a", group=1, choices=128) for _ in range(128)], add(pool, "a", group=2)
    first, second = pool.assign()[1]
    assert first.step_max_items < second.step_max_items
    pool.release(choices.pop(0))
    assert pool.note_compiled(first.slot, False) is None and pool.note_compiled(second.slot, True) is other
    assert pool.assign() == (choices, []) and {choice.matcher for choice in choices} == {first.slot}
    pool.check(choices)


def test_slow_grammars_are_sent_a_few_at_a_time_and_never_once_abandoned():
    pool = MatcherPool(8)
    slow = [add(pool, grammar, seconds=1.0) for grammar in "abcdef"]
    add(pool, "quick", seconds=0.01)
    assert compiled(pool) == ["a", "b", "quick"]
    slot = slow[0].matcher
    for request in slow[:5]:
        pool.release(request)
    assert compiled(pool) == []
    pool.note_compiled(slot, False)
    assert compiled(pool) == ["f"]


def test_a_large_grammar_waits_for_memory_and_then_evicts_an_idle_one():
    pool, half = MatcherPool(8), MAX_MATCHER_BYTES // 2
    first, *_ = [add(pool, grammar, size_bytes=half) for grammar in "abc"]
    add(pool, "small")
    assert compiled(pool) == ["a", "b", "small"]
    pool.note_compiled(slot := first.matcher, False)
    pool.release(first)
    (order,) = pool.assign()[1]
    assert (order.grammar, order.dropped_slots) == ("c", [slot])
    pool.check([])


def test_another_clients_grammar_is_compiled_next_whatever_the_backlog():
    pool = MatcherPool(8)
    first, *_ = [add(pool, grammar, seconds=1.0) for grammar in "abcdef"]
    assert compiled(pool) == ["a", "b"]
    pool.add(Request([1], Sampling(1, seed=0, grammar="z", grammar_use=GrammarUse(seconds=1.0)), client=2))
    pool.note_compiled(first.matcher, False)
    assert compiled(pool) == ["z"]
