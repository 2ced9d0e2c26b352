"""The statistics, on recorded events."""

import json
import math
from dataclasses import astuple

import pytest

from shardline.bench.exchange import Exchange
from shardline.bench.load_stats import caveats, summarize
from shardline.bench.sse import Event


def chunk(text="", tokens=None, finish=None):
    usage = None if tokens is None else {"prompt_tokens": 10, "completion_tokens": tokens}
    return {"choices": [{"delta": {"content": text}, "finish_reason": finish}], "usage": usage}


def recorded(chunks, scheduled=0.0, late=0.0, failure=None):
    exchange = Exchange(scheduled, scheduled + late, ended=max(chunks, default=scheduled))
    for now, value in chunks.items():
        exchange.take(Event("", json.dumps(value)), now)
    if failure:
        exchange.fail(failure, "why")
    return exchange


def steady(**options):
    return recorded({1.0: chunk("a", 1), 1.5: chunk("b", 2, "length")}, **options)


def test_chunks_may_hold_several_tokens_or_none():
    chunks = {
        1.1: chunk(tokens=0),  # The role, sent before any token exists.
        1.5: chunk("abc", 3),
        1.6: chunk("", 4),  # Half of a character.
        1.7: chunk("", 4),
        1.9: chunk("defg", 8),
        2.5: chunk("", 8, "length"),
        2.6: {"choices": [], "usage": {"prompt_tokens": 10, "completion_tokens": 8}},
    }
    result = summarize(1, [recorded(chunks, scheduled=1)], 4, [])
    assert astuple(result.ttft_ms) == pytest.approx((500, 500))
    assert astuple(result.itl_ms) == pytest.approx((200, 298))  # Of 100 and 300.
    assert result.tpot_ms.p50 == pytest.approx(400 / 5)
    assert (result.input_tokens, result.output_tokens, result.output_tokens_per_second) == (10, 8, 2)
    assert result.tokens_per_chunk == 8 / 3


def test_a_total_on_the_last_chunk_is_not_output():
    exchange = recorded({0.5: chunk(), 1: chunk("a"), 2: chunk("bcde"), 9: chunk("", 5, "stop")})
    result = summarize(1, [exchange], 10, [])
    assert (result.ttft_ms.p50, result.itl_ms.p99, result.tpot_ms.p50) == (1000, 1000, 250)


@pytest.mark.parametrize(
    "choice", [{"text": "a"}, {"text": "", "token_ids": [0]}, {"delta": {"content": None, "reasoning_content": "a"}}]
)
def test_every_form_of_output_is_a_first_token(choice):
    assert list(recorded({1: {"choices": [choice]}, 2: chunk(finish="stop")}).arrivals) == [1]


def test_a_reply_in_one_chunk_has_no_time_between_tokens():
    result = summarize(math.inf, [recorded({2: chunk("abc", 3, "length")})], 2, [])
    assert (result.ttft_ms.p50, result.itl_ms, result.tpot_ms) == (2000, None, None)
    assert (result.offered_requests_per_second, result.label) == (None, "inf")


def test_percentiles_are_over_requests():
    exchanges = [recorded({ms / 1000: chunk("a", 1, "length")}) for ms in range(101)]
    assert astuple(summarize(1, exchanges, 1, []).ttft_ms) == pytest.approx((50, 99))


def test_only_successes_reach_the_latencies_and_the_throughput():
    others = [
        recorded({}, failure="http_429"),
        recorded({50: chunk("a", 1), 99: chunk("b", 2)}, failure="cut_short"),
        recorded({50: chunk("a", 1), 99: {"error": {"message": "lost"}}}),
        Exchange(0, 0),
    ]
    exchanges = [steady(), *others]
    result = summarize(5, exchanges, 2, [])
    assert (result.sent, result.succeeded, result.refused, result.unfinished) == (5, 1, 1, 1)
    assert result.failed == {"cut_short": 1, "error_event": 1}
    assert (result.requests_per_second, result.output_tokens_per_second) == (0.5, 1)
    assert (result.ttft_ms.p99, result.itl_ms.p99, result.tpot_ms.p99) == (1000, 500, 500)
    said = "\n".join(caveats(result, exchanges, 2))
    assert "error_event; the first: lost" in said and "1 unfinished" in said


@pytest.mark.parametrize(
    ("exchange", "read_lag", "output_len", "warning"),
    [
        (steady(late=0.002), 0.002, 2, None),
        (steady(late=0.03), 0.03, 2, None),  # Small beside the latencies.
        (steady(late=0.4), 0, 2, "could not keep up: it ran 400 ms late"),
        (steady(), 0.2, 2, "could not keep up: it ran 200 ms late"),
        (steady(), 0, 3, "averaged 2.0 tokens, not 3"),
        (recorded({1: chunk("a", finish="stop")}), 0, 2, "did not report usage"),
    ],
)
def test_caveats(exchange, read_lag, output_len, warning):
    result = summarize(1, [exchange], 2, [read_lag])
    assert result.ttft_ms.p50 == 1000  # From the scheduled time, however late it left.
    assert [warning in said for said in caveats(result, [exchange], output_len)] == ([True] if warning else [])
