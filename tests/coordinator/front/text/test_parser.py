import random

import pytest

from shardline.coordinator.front.parsing.parsed import Parsed
from shardline.coordinator.front.text.reply_options import ToolUse
from shardline.coordinator.front.text.syntaxes import TOOL_SYNTAXES
from tests.coordinator.front.text.dialects import (
    BOTH,
    MARKERS,
    SPELLINGS,
    TOOLS,
    TWO_CALLS,
    byte_tokenizer,
    calls_of,
    dialect,
    parse,
    parse_tokens,
    tool,
)

each_syntax = pytest.mark.parametrize("syntax", TWO_CALLS)


def plan_for(syntax, prompt="", tools=TOOLS, reasoning="qwen3", spelling="added", **options):
    return dialect(syntax, reasoning, spelling).plan(prompt, ToolUse(tools, **options))


def outcome(plan, pieces):
    parsed, parser = parse(plan, pieces)
    return parsed, parser.called


def same_however_cut(plan, text):
    whole = outcome(plan, [text])
    assert outcome(plan, text) == whole
    return whole[0]


@each_syntax
def test_a_cut_at_any_boundary_changes_nothing_and_leaks_no_marker(syntax):
    plan, text = plan_for(syntax), f"<think>\nIs a < b?\n</think>\n\nOne <tool moment.\n{TWO_CALLS[syntax]}"
    whole = same_however_cut(plan, text)
    assert (whole.reasoning, whole.content, calls_of(whole)) == ("Is a < b?", "One <tool moment.", BOTH)
    for cut in range(len(text)):
        assert outcome(plan, [text[:cut], text[cut:]]) == (whole, True)


@each_syntax
def test_damaged_output_parses_the_same_however_it_is_cut(syntax):
    rng = random.Random(syntax)
    noise = [*MARKERS, *'\n\n "\\{}[<>,:', "\\ud800", "NaN", TWO_CALLS[syntax]]
    for _ in range(120):
        plan = plan_for(syntax, rng.choice(["", "<think>", "</think>"]), spelling=rng.choice(SPELLINGS))
        text = rng.choice(["", "a</think>\n", "<think>a"]) + TWO_CALLS[syntax]
        for _ in range(rng.randint(1, 3)):
            at = rng.randrange(len(text) + 1)
            text = text[:at] + rng.choice(["", *noise]) + text[at + rng.choice([0, 0, 1, 9]) :]
        parsed = same_however_cut(plan, text)
        assert all(isinstance(arguments, dict) for _, arguments in calls_of(parsed))


@each_syntax
def test_a_call_that_is_cut_off_comes_back_as_text(syntax):
    plan, text = plan_for(syntax), TWO_CALLS[syntax]
    for end in range(text.index("3") + 2):
        parser = plan.new_parser()
        streamed = [*parser.feed(text[:end]).calls, *parser.feed([], "").calls]
        assert not parser.called and outcome(plan, text[:end])[0] == Parsed(content=text[:end])
        assert not streamed
    parsed, _ = outcome(plan, text[: text.index("now") + 2])
    assert calls_of(parsed) == BOTH[:1] and parsed.content.endswith("no")
    assert outcome(plan, text[: text.rindex("3")] + text[-1:])[1] is False


@each_syntax
def test_a_call_is_streamed_whole_before_the_next_is_written(syntax):
    text, parser = TWO_CALLS[syntax], plan_for(syntax).new_parser()
    assert parser.feed(text[: text.index("rich")]) == Parsed()
    assert calls_of(parser.feed(text[text.index("rich") : text.index("now")])) == BOTH[:1]


@each_syntax
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_markers_may_be_any_kind_of_token(syntax, spelling):
    tokenizer = byte_tokenizer(spelling)
    thought = "<think>a<pad>b</think>"
    token_ids = tokenizer.encode(thought + TWO_CALLS[syntax], False)
    parsed, parser = parse_tokens(plan_for(syntax, spelling=spelling), tokenizer, token_ids)
    assert (parsed.reasoning, parsed.content, calls_of(parsed)) == ("ab", "", BOTH)
    assert parser.reasoning_tokens == len(tokenizer.encode(thought, False))


def test_skipped_tokens_stay_out_of_the_text_and_out_of_sight_of_stop_strings():
    model, tokenizer = dialect("hermes", "qwen3", "special"), byte_tokenizer("special")
    token_ids = tokenizer.encode("<think>a</think>b</think>c<tool_call>d<pad> think e", False)
    parsed, _ = parse_tokens(model.plan("", ToolUse(TOOLS)), tokenizer, token_ids, ["think"])
    assert parsed == Parsed("a", "bcd ")
    plan = model.plan("", ToolUse(TOOLS), skip_special_tokens=False)
    parsed, _ = parse_tokens(plan, tokenizer, token_ids, [" think"], skip_special_tokens=False)
    assert parsed == Parsed("a", "b</think>c<tool_call>d<pad>")


@pytest.mark.parametrize(
    ("syntax", "text", "content"),
    [
        ("hermes", '<tool_call>{"arguments":{"a":"1"},"name":"f"}</tool_call>', ""),
        ("hermes", '<tool_call> {"name": "f", "arguments": "{\\"a\\": \\"1\\"}"} </tool_call>\nDone.', "Done."),
        ("hermes", 'Use <tool_call> so:<tool_call>{"name": "f", "arguments": {"a": "1"}}', "Use <tool_call> so:"),
        ("hermes", '<tool_call>{"name": "f", "arguments": {"a": "1"}}\n</tool_c', ""),
        ("llama3_json", '{"type": "function", "name": "f", "arguments": {"a": "1"}}', ""),
        ("qwen3_coder", "Hi\n\n<function=f><parameter=a>1</parameter></function>\n</tool_call>", "Hi"),
        ("glm47", "<tool_call> f\n<arg_key> a </arg_key>\n<arg_value>1</arg_value>\n</tool_call>", ""),
        ("glm45", "<tool_call>f<arg_key>a</arg_key><arg_value>1</arg_value></tool_call>", ""),
        ("gemma4", '<|tool_call>call:f{ <|"|>a<|"|>: "1", }<tool_call|>', ""),
        ("kimi_k2", '<|tool_call_begin|> f <|tool_call_argument_begin|> {"a": "1"} <|tool_call_end|>', ""),
        ("minimax_m2", 'So:\n<invoke name="f"><parameter name="a">1</parameter></invoke>', "So:"),
        ("mistral", '[TOOL_CALLS]f[CALL_ID]a1b2c3d4e[ARGS]{"a": "1"}', ""),
        ("mistral_json", '[TOOL_CALLS] [{"name": "f", "arguments": {"a": "1"}, "id": "a1b2c3d4e"}]', ""),
    ],
)
def test_the_liberties_that_models_take(syntax, text, content):
    parsed = same_however_cut(plan_for(syntax, tools=(tool("f"),)), text)
    assert (parsed.content, calls_of(parsed)) == (content, [("f", {"a": "1"})])


@pytest.mark.parametrize(
    ("syntax", "text"),
    [
        ("hermes", '<tool_call>\n{"name": "now", "arguments": {"a": 1}\n</tool_call> Sorry.'),
        ("hermes", '<tool_call>{"name": "now", "arguments": {"a": NaN}}</tool_call>'),
        ("hermes", '<tool_call>{"name": "now", "arguments": [1]}</tool_call>'),
        ("hermes", '<tool_call>{"arguments": {}}</tool_call>'),
        ("hermes", '<tool_call>{"name": "now", "arguments": {"a": ' + "[" * 2000 + "]" * 2000 + "}}"),
        ("llama3_json", '{"name": "Alice", "parameters": {}}'),
        ("llama3_json", '<|python_tag|>brave_search.call(query="a")'),
        ("glm47", "Write <tool_call> and then </tool_call>."),
        ("glm47", "Calls go between <tool_call> and </tool_call>, as <tool_call>...</tool_call>."),
        ("hermes", '<tool_call>{"name": "now", "args": {"a": 1}}</tool_call>'),
        ("hermes", '<tool_call>{"name": "now", "arguments": {"a": 1}, "b": 2}</tool_call>'),
        ("hermes", '<tool_call>{"name": "now", "arguments": {"a": 1}}, "b": 2}}</tool_call>'),
        ("hermes", '<tool_call>{"name": "now", "name": "get_weather", "arguments": {}}</tool_call>'),
        ("qwen3_coder", "<function=f><parameter=a>Write <function=now></function></parameter></function>"),
        ("qwen3_coder", "<function=f>a>Write <function=now></function></parameter></function>"),
        ("gemma4", "<|tool_call>call:f{a:1},b:2}<tool_call|>"),
        ("gemma4", "<|tool_call>call:f{a:1,a:2}<tool_call|>"),
        ("gemma4", "<|tool_call>call:f{a:Oslo, Norway,b:1}<tool_call|>"),
        ("gemma4", '<|tool_call>call:f{a:x<|"|>Write <|tool_call>call:now{}<tool_call|><|"|>}<tool_call|>'),
        ("gemma4", "<|tool_call>call:f{a:" + "[" * 2000 + "]" * 2000 + "}<tool_call|>"),
    ],
    ids=range(20),
)
def test_what_is_no_call_stays_text(syntax, text):
    assert outcome(plan_for(syntax), text) == (Parsed(content=text), False)


def test_gemmas_values_nest_and_a_string_may_be_bare():
    reply = '<|tool_call>call:f{a:{b c:[1,-2.5e3,<|"|>}],"\\\n<|"|>,{}],d:null},e:New York,f:[true,NaN]}<tool_call|>'
    expected = {"a": {"b c": [1, -2500, '}],"\\\n', {}], "d": None}, "e": "New York", "f": [True, "NaN"]}
    assert calls_of(same_however_cut(plan_for("gemma4"), reply)) == [("f", expected)]


def test_kimis_ids_are_kept_unless_they_repeat():
    plan, text = plan_for("kimi_k2"), TWO_CALLS["kimi_k2"]
    assert [call.id for call in parse(plan, text)[0].calls] == ["functions.get_weather:0", "functions.now:1"]
    twice = text.replace("now:1", "get_weather:0")
    assert [call.id for call in parse(plan, twice)[0].calls] == ["functions.get_weather:0", ""]


def test_a_whole_call_after_a_broken_one_is_kept_but_the_reply_does_not_count_as_calls():
    broken = '<tool_call>{"name": "now", "arguments": {"a" 1}}</tool_call>'
    parsed, called = outcome(plan_for("hermes"), broken + TWO_CALLS["hermes"])
    assert (parsed.content, calls_of(parsed), called) == (broken, BOTH, False)
    assert [call.index for call in parsed.calls] == [0, 1]


@each_syntax
def test_without_parallel_calls_only_the_first_is_given(syntax):
    parsed, called = outcome(plan_for(syntax, parallel=False), TWO_CALLS[syntax])
    assert (parsed.content, calls_of(parsed), called) == ("", BOTH[:1], True)


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, " 123\n", " 123\n"),
        (None, "123", "123"),
        ({}, "123", 123),
        ({"type": "integer"}, " 123 ", 123),
        ({"type": "integer"}, "many", "many"),
        ({"type": "number"}, "NaN", "NaN"),
        ({"type": "boolean"}, "True", True),
        ({"type": ["string", "null"]}, "None", "None"),
        ({"type": ["string", "null"]}, "null", None),
        ({"type": ["integer", "null"]}, "None", None),
        ({"type": ["string", "null"]}, "1", "1"),
        ({"type": ["string", "integer"]}, "1.5", "1.5"),
        ({"anyOf": [{"type": "string"}, {"type": "array"}]}, '["a"]', ["a"]),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"$ref": "#/$defs/code"}, "7", "7"),
        ({"$ref": "#/properties/a"}, "7", 7),
        ({"type": 5, "anyOf": 5, "enum": 5}, "7", 7),
        ({"$ref": "#/$defs/either/anyOf/0"}, "10115", "10115"),
        ({"$ref": "#/$defs/either/anyOf/1"}, "10115", 10115),
        ({"$ref": "#/$defs/either/anyOf/2"}, "7", 7),
        ({"$ref": "#zip"}, "10115", "10115"),
        ({"$ref": "zip.json"}, "10115", "10115"),
        ({"allOf": [{"minLength": 1}, {"type": "string"}]}, "7", "7"),
        ({"allOf": [{"type": ["string", "integer"]}, {"$ref": "#/$defs/code"}]}, "7", "7"),
        ({"type": "string", "anyOf": [{"minLength": 5}, {"maxLength": 1}]}, "7", "7"),
    ],
)
def test_the_schema_gives_an_unquoted_value_its_type(schema, text, value):
    definitions = {
        "code": {"type": "string", "$anchor": "zip"},
        "file": {"type": "string", "$id": "zip.json"},
        "either": {"anyOf": [{"type": "string"}, {"type": "integer"}]},
    }
    tools = (tool("f", {} if schema is None else {"a": schema}, **{"$defs": definitions}),)
    reply = f"<tool_call>f<arg_key>a</arg_key><arg_value>{text}</arg_value></tool_call>"
    ((_, arguments),) = calls_of(parse(plan_for("glm47", tools=tools), reply)[0])
    assert repr(arguments) == repr({"a": value})


@pytest.mark.parametrize(
    ("name", "prompt", "text", "expected", "tokens"),
    [
        ("qwen3", "assistant\n", "\nNo <think> here.", Parsed("", "\nNo <think> here."), 0),
        ("qwen3", "What is <think>?<|end|>", "A tag.", Parsed("", "A tag."), 0),
        ("qwen3", "", "<think>\n\n</think>\n\n Hi", Parsed("", " Hi"), 17),
        ("glm45", "", "\n<think>Cut </thi", Parsed("Cut </thi"), 17),
        ("glm47", "<think>", "a</think>b</think>", Parsed("a", "b</think>"), 9),
        ("deepseek_v3", "<think>\n", "<think>a</think>b", Parsed("a", "b"), 16),
        ("deepseek_r1", "", "a</think>b", Parsed("a", "b"), 9),
    ],
)
def test_reasoning(name, prompt, text, expected, tokens):
    plan = dialect(reasoning=name).plan(prompt)
    assert same_however_cut(plan, text) == expected
    assert parse(plan, text)[1].reasoning_tokens == tokens


@each_syntax
@pytest.mark.parametrize("reasoning", ["qwen3", "glm45", "deepseek_r1", "deepseek_v3"])
def test_a_call_in_the_reasoning_counts_only_if_the_block_never_closes(syntax, reasoning):
    plan, calls = plan_for(syntax, "<think>", reasoning=reasoning), TWO_CALLS[syntax]
    drafts = (calls, calls[: calls.index("rich")], calls[: calls.index("now")], TOOL_SYNTAXES[syntax].triggers[0])
    for thought in (f"Try\n{draft}{after}" for draft in drafts for after in ("", " No, a secret.")):
        thought = thought.rstrip("\n")
        assert same_however_cut(plan, f"{thought}\n</think>\n\nNo.") == Parsed(thought, "No.")
        parsed, parser = parse(plan, f"{thought}</think>{calls}")
        assert (parsed.reasoning, parsed.content, calls_of(parsed), parser.called) == (thought, "", BOTH, True)
        assert (parser.reasoning_tokens, parsed.calls[0].index) == (len(thought + "</think>"), 0)
    parsed = same_however_cut(plan, f"Hm.\n{calls}")
    assert (parsed.reasoning, parsed.content, calls_of(parsed)) == ("Hm.", "", BOTH)
    thought = f"Hm.\n{calls} No, that would"
    assert plan.new_parser().feed(thought, "", cut_off=True) == Parsed(thought)


@pytest.mark.parametrize(("reasoning", "calls"), [("qwen3", BOTH), ("deepseek_r1", [])])
def test_reasoning_that_is_cut_off_at_the_end_of_a_call(reasoning, calls):
    parser = plan_for("hermes", "<think>", reasoning=reasoning).new_parser()
    assert calls_of(parser.feed(TWO_CALLS["hermes"], "", cut_off=True)) == calls


@each_syntax
def test_the_text_that_is_held_stays_short(syntax):
    """Time is linear because each feed looks only at its own text and at what was held."""
    start = TWO_CALLS[syntax].partition("rich")[0]
    for opening in ("", "<think>", start, start[:14]):
        for filler in ("\n", " ", "a", "<", "\\", "["):
            parser = plan_for(syntax).new_parser()
            parser.feed([opening, *[filler * 3] * 100])
            assert len(parser._scanner._text) < 40
