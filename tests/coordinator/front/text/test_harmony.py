"""gpt-oss's replies: their parser and their grammar."""

import pickle
import random

import pytest

from shardline.coordinator.front.parsing.parsed import Parsed
from shardline.coordinator.front.text.harmony import MARKERS
from shardline.coordinator.front.text.reply_options import JsonFormat, ToolUse
from tests.coordinator.front.text.dialects import (
    BOTH,
    SPELLINGS,
    TOOLS,
    WEATHER,
    accepts,
    byte_tokenizer,
    calls_of,
    dialect,
    parse,
    parse_however_cut,
    parse_tokens,
    real_template,
)

PROMPT, NEXT = "<|start|>assistant", "<|end|><|start|>assistant"
ANALYSIS = f"<|channel|>analysis<|message|>Is a < b?{NEXT}"
FINAL = "<|channel|>final<|message|>"
PREAMBLE = f"<|channel|>commentary<|message|>One moment.{NEXT}"
CALL = f"<|channel|>commentary to=functions.get_weather <|constrain|>json<|message|>{WEATHER[1]}"
each_spelling = pytest.mark.parametrize("spelling", SPELLINGS)


def plan(spelling="added", tools=TOOLS, output_format=None, continued="", **options):
    model = dialect("openai", "openai_gptoss", spelling)
    return model.plan(PROMPT, ToolUse(tools, **options), output_format, continued=continued)


@each_spelling
@pytest.mark.parametrize(
    ("rest", "content", "calls"), [(f"{FINAL}Yes.", "Yes.", 0), (PREAMBLE + CALL, "One moment.", 1)]
)
def test_channels_become_reasoning_content_and_calls(spelling, rest, content, calls):
    tokenizer = byte_tokenizer(spelling)
    parsed, parser = parse_tokens(plan(spelling), tokenizer, tokenizer.encode(ANALYSIS + rest, False))
    assert (parsed.reasoning, parsed.content, calls_of(parsed)) == ("Is a < b?", content, BOTH[:calls])
    assert parser.reasoning_tokens == len(tokenizer.encode(ANALYSIS.removesuffix(PROMPT), False))
    assert parse_however_cut(plan(spelling), ANALYSIS + rest) == (parsed, bool(calls))


def test_text_streams_as_it_comes_from_a_parser_that_was_pickled():
    parser = pickle.loads(pickle.dumps(plan(tools=()).new_parser()))
    assert parser.feed(["<|channel|>analysis<|message|>Is"]) == Parsed("Is")
    assert parser.feed([f" it?{NEXT}{FINAL}Ye"]) == Parsed(" it?", "Ye")


@pytest.mark.parametrize(
    "header",
    [
        " to=functions.now<|channel|>commentary json<|message|>",
        "<|channel|>commentary to=functions.now<|constrain|>json<|message|>",
        "<|channel|>analysis to=functions.now code<|message|>",
        "<|channel|>commentary to=functions.now<|channel|>commentary json<|message|>",
        "<|channel|>commentary to=now<|message|>\n",
        "<|channel|>commentary <|constrain|>functions.now<|message|>",
        "<|channel|>commentary to=functions.now json",
    ],
)
def test_a_calls_header_may_be_malformed(header):
    parsed, called = parse_however_cut(plan(), f"{ANALYSIS}{header}{{}}")
    assert (parsed.reasoning, parsed.content, calls_of(parsed), called) == ("Is a < b?", "", [("now", {})], True)


@pytest.mark.parametrize(
    ("reply", "reasoning", "content"),
    [
        ("No header at all.", "", "No header at all."),
        ("<|channel|>final Yes, it is.", "", "Yes, it is."),
        ("<|channel|>final <|constrain|>json<|message|>{}<|return|>", "", "{}"),
        (f"<|channel|>analysis<|message|>Hm.{FINAL}Yes.", "Hm.", "Yes."),
        (f"<|channel|>analysis<|message|>Hm.<|end|>assistant{FINAL}Yes.", "Hm.", "Yes."),
        ("<|channel|>analysis<|message|>Hm.<|end|>Yes.", "Hm.", "Yes."),
        ("<|channel|>commentary to=assistant<|message|>Yes.", "", "Yes."),
        ("<|channel|>odd?<|message|>Yes.", "", "Yes."),
        ("<|channel|>analysis to=python code<|message|>print(1)", "print(1)", ""),
        (f"{ANALYSIS}{ANALYSIS}{PREAMBLE}{FINAL}Yes.", "Is a < b?\nIs a < b?", "One moment.\nYes."),
        (CALL[:-1], "", CALL[:-1]),
        (f'{CALL}, "more": 1}}', "", f'{CALL}, "more": 1}}'),
    ],
)
def test_what_is_no_call_loses_no_text(reply, reasoning, content):
    assert parse_however_cut(plan(), reply) == (Parsed(reasoning, content), False)


def test_a_reply_that_is_cut_off_leaks_no_part_of_a_header():
    tokenizer = byte_tokenizer("special")
    texts = [tokenizer.token_bytes(token).decode() for token in tokenizer.encode(f"{ANALYSIS}{FINAL}Yes.", False)]
    for end in range(len(texts)):
        parsed = plan("special").new_parser().feed(texts[:end], "", cut_off=True)
        assert "Is a < b?".startswith(parsed.reasoning) and "Yes.".startswith(parsed.content)


def test_damaged_output_parses_the_same_however_it_is_cut():
    rng, noise = random.Random(0), [*MARKERS, *' "{},\n', " to=", "assistant", "final", CALL]
    for _ in range(300):
        text, reply_plan = ANALYSIS + rng.choice([CALL, PREAMBLE + CALL, f"{FINAL}Yes."]), plan(rng.choice(SPELLINGS))
        for _ in range(rng.randint(1, 3)):
            at = rng.randrange(len(text) + 1)
            text = text[:at] + rng.choice(["", *noise]) + text[at + rng.choice([0, 0, 1, 11]) :]
        assert parse(reply_plan, text)[0] == parse(reply_plan, [text])[0], text


@each_spelling
def test_a_grammar_starts_after_the_message_marker_of_a_call_or_the_final_channel(spelling):
    def allows(text, **options):
        return accepts(dialect("openai", "openai_gptoss", spelling), plan(spelling, **options), text, spelling)

    numbers = JsonFormat({"type": "array", "items": {"type": "integer"}}, "f")
    for thought in ("", ANALYSIS):
        for tools in ((), TOOLS):
            assert allows(f"{thought}{FINAL}[1]", tools=tools, output_format=numbers)
            assert allows(thought + CALL, tools=tools, output_format=numbers) == bool(tools)
            for wrong in (f"{FINAL}Yes.", "[1]", "", f"{PREAMBLE}{FINAL}[1]"):
                assert not allows(thought + wrong, tools=tools, output_format=numbers)
        assert allows(thought + CALL, choice="required") and allows(thought + CALL, choice="required", named=BOTH[0][0])
        assert not allows(thought + CALL, choice="required", named="now")
        for wrong in (f"{FINAL}Yes.", PREAMBLE + CALL, CALL.replace("3", "x")):
            assert not allows(thought + wrong, choice="required")
        assert allows(f"{thought}{FINAL}Yes.", choice="none") and not allows(thought + CALL, choice="none")
    assert allows("[1]", output_format=numbers, continued="So: ")
    assert allows(NEXT + CALL, choice="required", continued="So: ")


def test_an_answer_rendered_by_the_real_template_parses_back():
    model, question = dialect(template=real_template("gpt-oss-20b")), {"role": "user", "content": "Go on."}
    prompt, answer = model.render([question], {}), {"role": "assistant", "content": "Yes.", "reasoning_content": "Hm."}
    reply = model.render([question, answer], {"add_generation_prompt": False}).removeprefix(prompt)
    assert parse_however_cut(model.plan(prompt), reply) == (Parsed("Hm.", "Yes."), False)
