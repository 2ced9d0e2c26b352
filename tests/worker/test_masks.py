"""Grammars through whole steps of a random model, which would never follow one by itself."""

import json
import random
import re

import pytest

from shardline.contracts.sampling import GrammarUse, Sampling
from shardline.coordinator.scheduling.request import Request
from shardline.v1.worker_pb2 import Vocabulary
from tests.checkpoints import TINY_SHAPE, save_random_checkpoint
from tests.grammars import END, EOS, MARKER, TOO_COMPLEX, tiny_tokenizer
from tests.serving import full
from tests.worker.driver import Driver

pytest.importorskip("llguidance")

PATTERNS = ["(ab|cd|ef){12,20}", "[0-9]{3}-[a-z]{5,30}", "(the License, ){4}é[你好]{2}", "yes|no", "(x{3}y?){10}"]
OPTIONS = [
    {"temperature": 0, "logprobs": 2},
    {},
    {"top_k": 3, "top_p": 0.7, "min_p": 0.1},
    {"frequency_penalty": 1.0, "logit_bias": {EOS: 100.0, 900: 100.0, 990: 100.0}},
]
NGRAM = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1, "prompt_lookup_max": 3}


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    folder = save_random_checkpoint(tmp_path_factory.mktemp("model"), "glm4_moe", draft=True)
    vocabulary = Vocabulary(
        tokenizer_json=tiny_tokenizer().to_str(), size=TINY_SHAPE["vocab_size"], eos_token_ids=[END, EOS]
    )
    return lambda **options: Driver(folder, vocabulary, **options)


def request_for(pattern, seed=0, **options):
    defaults = {"max_tokens": 90, "stop_token_ids": frozenset({END, EOS}), "grammar": pattern and f"start: /{pattern}/"}
    rng = random.Random(seed)
    return Request(rng.choices(range(3, 950), k=rng.randint(1, 80)), Sampling(seed=seed, **defaults | options))


def mixed_requests():
    constrained = [request_for(PATTERNS[seed % 5], seed, **OPTIONS[seed % 4]) for seed in range(10)]
    return [request_for(None, 20, max_tokens=20), *constrained, request_for(None, 21, max_tokens=20)]


def output(request):
    return request.tokens[request.prompt_length :].tolist()


def text(request):
    return tiny_tokenizer().decode(output(request))


@pytest.fixture(scope="module")
def plain(driver):
    return driver().run(mixed_requests())


def test_each_reply_matches_its_pattern_and_the_other_rows_are_as_without_them(driver, plain):
    first, *constrained, last = plain
    for seed, request in enumerate(constrained):
        assert re.fullmatch(PATTERNS[seed % 5], text(request)) and request.finish_reason == "stop"
        assert all(2 < token < 950 for token in output(request)[:-1])
    alone = driver().run([request for request in mixed_requests() if not request.sampling.grammar])
    assert [output(first), output(last)] == list(map(output, alone))


@pytest.mark.parametrize("drafts", [full(None), NGRAM, {"method": "mtp", "num_speculative_tokens": 2}], ids=str)
def test_preemption_and_speculation_change_no_reply(driver, plain, drafts):
    cramped = driver(blocks=11, step_tokens=24, drafts=drafts)
    assert list(map(output, cramped.run(mixed_requests()))) == list(map(output, plain))
    stats = cramped.scheduler.stats()
    assert stats.preemptions and (stats.draft_tokens > stats.accepted_draft_tokens or not drafts)
    assert stats.accepted_draft_tokens or drafts != NGRAM


@pytest.mark.parametrize("drafts", [full(None), NGRAM], ids=str)
def test_choices_that_share_one_compile_answer_as_they_do_alone(driver, drafts):
    alone, gang = driver().run([request_for(PATTERNS[0], seed) for seed in range(8)]), driver(drafts=drafts)
    choices = gang.run([request_for(PATTERNS[0], seed, grammar_use=GrammarUse(7, 8)) for seed in range(8)])
    assert list(map(output, choices)) == list(map(output, alone)) and gang.compiles == 1


def test_replies_go_on_in_another_gang(driver, plain):
    lost = driver()
    requests = lost.run(mixed_requests(), steps=9)
    assert any(output(request) and request.sampling.grammar and not request.ended for request in requests)
    driver().run(lost.scheduler.take_all())
    assert list(map(output, requests)) == list(map(output, plain))


@pytest.mark.parametrize("options", OPTIONS[:3])
def test_min_tokens_holds_eos_back_only_while_the_grammar_allows_something_else(driver, options):
    eager = {"logit_bias": {EOS: 100.0}, **options}
    requests = driver().run([request_for("(7 ){1,4}", min_tokens=least, **eager) for least in (0, 3, 50)])
    assert [(text(each), each.finish_reason) for each in requests] == [("7 " * n, "stop") for n in (1, 2, 4)]


def test_a_stop_token_ends_the_reply_only_where_the_grammar_lets_it_be_drawn(driver):
    stop = tiny_tokenizer().token_to_id("7")
    options = {"stop_token_ids": frozenset({EOS, END, stop, MARKER}), "logit_bias": {stop: 100.0, MARKER: 100.0}}
    (request,) = driver().run([request_for("55[0-9]9", **options)])
    assert (text(request), request.finish_reason) == ("557", "stop")


def test_special_tokens_and_json_follow_free_text(driver):
    schema = {"enum": [{"a": 1}, [True]], "x-guidance": {"whitespace_flexible": False}}
    grammar = f"start: /[a-z]{{20}}/ <[{MARKER}]> answer\nanswer: %json {json.dumps(schema)}"
    for request in driver(drafts=NGRAM).run([request_for(None, seed, grammar=grammar) for seed in range(3)]):
        answer = output(request)[output(request).index(MARKER) :]
        assert json.loads(tiny_tokenizer().decode(answer)) in schema["enum"]


@pytest.mark.parametrize("drafts", [None, NGRAM], ids=str)
def test_a_failing_matcher_fails_its_request_alone(driver, drafts):
    # Both have the same grammar, but only the one that takes the "x" meets the limit.
    x, y = (tiny_tokenizer().token_to_id(letter) for letter in "xy")
    gang, pattern = driver(drafts=drafts), f"y{{40}}|{TOO_COMPLEX}"
    failing = request_for(pattern, logit_bias={x: 100.0}, presence_penalty=100.0)
    sound = request_for(pattern, logit_bias={y: 100.0})
    invalid = request_for("(")
    gang.run([failing, invalid, sound])
    assert output(failing) and "too many" in failing.grammar_failure and failing.finish_reason is None
    assert not output(invalid) and invalid.grammar_failure
    later = gang.run([request_for(pattern, seed, logit_bias={y: 100.0}) for seed in range(2)])
    assert [text(request) for request in (sound, *later)] == ["y" * 40] * 3
    assert gang.compiles == 4  # The sound matcher served again.


def test_when_one_choice_meets_a_limit_its_request_fails_and_no_other(driver):
    x, y = (tiny_tokenizer().token_to_id(letter) for letter in "xy")
    pattern, use = f"y{{40}}|{TOO_COMPLEX}", GrammarUse(7, 2)
    options = [{"logit_bias": {x: 100.0}, "presence_penalty": 100.0}, {"logit_bias": {y: 100.0}}]
    choices = [request_for(pattern, grammar_use=use, **each) for each in options]
    *_, other = driver().run([*choices, request_for(pattern, logit_bias={y: 100.0})])
    assert all("too many" in choice.grammar_failure for choice in choices) and text(other) == "y" * 40
