import json
import random
import re
from dataclasses import replace

import jsonschema
import pytest

from shardline.coordinator.front.text.reply_options import ChoiceFormat, JsonFormat, RegexFormat, ToolUse
from shardline.errors import InvalidRequestError
from tests.coordinator.front.text.dialects import (
    EOS,
    TOOLS,
    TWO_CALLS,
    accepts,
    built,
    byte_tokenizer,
    calls_of,
    chain,
    dialect,
    matcher,
    nested,
    parse_tokens,
    tool,
)

SHORT = {"type": "string", "maxLength": 4}
SMALL = {"type": "integer", "minimum": -5, "maximum": 120}
POINT = {"type": "object", "properties": {"x": SMALL, "enum": {"$ref": "#/$defs/unit"}}, "additionalProperties": False}
BOUNDED = tool(
    "book",
    {
        "name": {**SHORT, "minLength": 1},
        "code": {"type": "string", "pattern": r"^[A-C]/\d{2}$"},
        "day": {"type": "string", "format": "date"},
        "unit": {"$ref": "#/$defs/unit"},
        "count": SMALL,
        "mixed": {"enum": ["a", 2, True, None]},
        "flag": {"type": "boolean"},
        "size": {"anyOf": [SMALL, {"type": "null"}]},
        "where": {"anyOf": [SHORT, {"$ref": "#/$defs/point"}]},
        "list": {"type": "array", "items": SHORT, "maxItems": 2},
    },
    strict=True,
    required=["name", "count", "where"],
    **{"$defs": {"unit": {"type": "string", "enum": ["C", "1"]}, "point": POINT}},
)
STRICT_TOOLS = tuple(replace(one, strict=True) for one in TOOLS)
each_syntax = pytest.mark.parametrize("syntax", TWO_CALLS)
each_spelling = pytest.mark.parametrize("spelling", ["spelled", "added"])


def wander(model, plan, rng, spelling="added", start=""):
    """A reply drawn at random from the masks, which must come to an end."""
    follower, token_ids = matcher(model, plan), byte_tokenizer(spelling).encode(start, False)
    assert follower.consume_tokens(token_ids)
    for _ in range(20_000):
        allowed = [found.start() for found in re.finditer(b"[^\0]", follower.compute_logit_bias())]
        assert not follower.is_error(), follower.get_error()
        if (EOS in allowed and rng.random() < 0.7) or allowed == [EOS]:
            return token_ids
        token_ids.append(rng.choice([token for token in allowed if token != EOS]))
        follower.consume_token(token_ids[-1])
    raise AssertionError(f"The reply did not end: {b''.join(map(byte_tokenizer(spelling).token_bytes, token_ids))}")


@each_syntax
@pytest.mark.parametrize("spelling", [pytest.param("spelled", marks=pytest.mark.full), "added"])
def test_whatever_a_required_calls_grammar_allows_parses_to_valid_calls(syntax, spelling):
    model, rng = dialect(syntax, "qwen3", spelling), random.Random(syntax)
    plan = model.plan("<think>", ToolUse((BOUNDED, tool("book_all")), "required"))
    names = set()
    for _ in range(16):
        token_ids = wander(model, plan, rng, spelling, "Hm.</think>")
        parsed, parser = parse_tokens(plan, byte_tokenizer(spelling), token_ids)
        assert parser.called and (parsed.reasoning, parsed.content) == ("Hm.", "")
        for name, arguments in calls_of(parsed):
            names.add(name)
            schema = BOUNDED.parameters if name == "book" else {"const": {}}
            jsonschema.validate(arguments, schema, format_checker=jsonschema.FormatChecker())
    assert names == {"book", "book_all"}


@pytest.mark.parametrize("spelling", [pytest.param("spelled", marks=pytest.mark.full), "added"])
def test_gemmas_grammar_holds_nested_and_recursive_arguments_to_their_schema(spelling):
    children = {"type": "array", "items": {"$ref": "#/$defs/tree"}, "maxItems": 1}
    tree = {"type": "object", "properties": {"Z": SMALL, "a:b": SHORT, "c": children}, "required": ["a:b"]}
    properties = {
        "tree": {"$ref": "#/$defs/tree"},
        "pair": {"type": "array", "prefixItems": [SHORT, SMALL], "minItems": 2, "maxItems": 2},
        "some": {"type": "array", "items": {"type": "boolean"}, "minItems": 2, "maxItems": 3},
        "fixed": {"const": {"b": [1, "x"], "a": None}},
        "never": False,
    }
    grown = tool("grow", properties, True, required=["tree"], **{"$defs": {"tree": tree}})
    model, rng = dialect("gemma4", spelling=spelling), random.Random(0)
    plan, seen = model.plan("", ToolUse((grown,), "required", "grow")), set()
    for _ in range(24):
        parsed, _ = parse_tokens(plan, byte_tokenizer(spelling), wander(model, plan, rng, spelling))
        ((_, arguments),) = calls_of(parsed)
        jsonschema.validate(arguments, grown.parameters)
        seen |= {*arguments, *arguments["tree"]}
    assert seen == {"tree", "pair", "some", "fixed", "Z", "a:b", "c"}


@each_syntax
@each_spelling
def test_each_tool_choice_allows_what_it_should(syntax, spelling):
    model, two = dialect(syntax, "qwen3", spelling), TWO_CALLS[syntax]
    if syntax == "llama3_json":  # Its template takes one call a turn.
        two = two.partition(";")[0]

    def allows(text, tools=STRICT_TOOLS, output_format=None, **options):
        return accepts(model, model.plan("", ToolUse(tools, **options), output_format), text, spelling)

    for thought in ("", "<think>\na < b\n</think>\n\n"):
        assert allows(thought + two) and allows(thought + two, TOOLS, choice="required")
        assert allows(thought + "Just <text>.") and not allows(thought + "Just text.", choice="required")
        assert not allows(thought + two.replace("3", "three"))
        assert not allows(thought + two.replace("get_weather", "get_whether"))
    assert not allows(two, choice="required", named="now")
    if syntax != "llama3_json":
        assert allows("Let me <see>.\n\n" + two) and not allows("Let me see." + two.replace("city", "town"))
        assert not allows(two, parallel=False) and not allows(two, choice="required", named="get_weather")
    either = JsonFormat({"type": "object", "required": ["a"]}, "response_format")
    assert allows(two, TOOLS, either) and allows('{"a": 1}', TOOLS, either) and not allows("Text", TOOLS, either)
    assert not allows('{"a": 1}', TOOLS, either, choice="required")


@each_syntax
def test_a_tool_may_take_arguments_that_it_does_not_list(syntax):
    model = dialect(syntax)
    open_tool = tool("get_weather", {"city": {"type": "string"}}, True, additionalProperties={"type": "integer"})
    plan = model.plan("", ToolUse((open_tool, TOOLS[1]), "required"))
    text = TWO_CALLS[syntax].partition(";")[0]
    assert accepts(model, plan, text) and not accepts(model, plan, text.replace("3", "x"))


@each_syntax
def test_alternatives_at_the_top_add_to_what_a_tool_requires(syntax):
    model, text = dialect(syntax), TWO_CALLS[syntax].partition(";")[0]
    for more, allowed in (("days", True), ("hours", False)):
        choices = [{"properties": {more: SMALL}, "required": [more]}]
        weather = tool("get_weather", {"city": {"type": "string"}}, True, required=["city"], anyOf=choices)
        assert accepts(model, model.plan("", ToolUse((weather, TOOLS[1]), "required")), text) == allowed


@each_spelling
@pytest.mark.parametrize(
    ("output_format", "good", "bad"),
    [
        (JsonFormat({"type": "object"}, "f"), '{"a": [1,2], "b":"</x>"}', '{"a":  1}'),
        (JsonFormat({**SMALL, "x-guidance": {"whitespace_flexible": True}}, "f"), "12", " 12"),
        (RegexFormat(r"^\d+/(a|b)\n?$", "f"), "12/a\n", "\u0661/a"),
        (ChoiceFormat(("yes", 'a "b"\\/\x7f\n😀', "yes."), "f"), 'a "b"\\/\x7f\n😀', "ye"),
    ],
)
def test_a_format_starts_when_the_reasoning_ends(spelling, output_format, good, bad):
    model = dialect(reasoning="glm45", spelling=spelling)

    def allows(prompt, text):
        return accepts(model, model.plan(prompt, output_format=output_format), text, spelling)

    for prompt, thought in [
        (None, ""),
        ("</think>", ""),
        ("", ""),
        ("", "\n<think>{</think>\n"),
        ("<think>", "a</think>"),
    ]:
        assert allows(prompt, thought + good) and not allows(prompt, thought + bad)
    assert not allows("<think>", good) and not allows("</think>", f"<think></think>{good}")


def test_the_end_of_reasoning_cannot_be_spelled_out_past_the_grammar():
    model = dialect(reasoning="qwen3")
    follower = matcher(model, model.plan("<think>", output_format=ChoiceFormat(("a",), "f")))
    spelled = byte_tokenizer("spelled").encode("</think>", False)
    assert follower.validate_tokens(spelled) == len(spelled) - 1


def test_a_bounded_schema_always_ends_in_valid_json():
    model, rng = dialect(), random.Random(1)
    schema = {**BOUNDED.parameters, "additionalProperties": False}
    plan = model.plan(None, output_format=JsonFormat(schema, "f"))
    for _ in range(20):
        text = b"".join(map(byte_tokenizer().token_bytes, wander(model, plan, rng)))
        jsonschema.validate(json.loads(text), schema)


def test_what_is_large_but_within_the_limits_compiles():
    leaves = {f"leaf{i}": nested(5, {"$ref": "#/$defs/tree"}) for i in range(300)}
    definitions = {**leaves, "tree": nested(1, {"$ref": "#/$defs/tree"})}
    wide = {"properties": {name: {"$ref": f"#/$defs/{name}"} for name in leaves}, "$defs": definitions}
    for schema in (chain(40, 5), wide):
        assert built(dialect(), "", output_format=JsonFormat(schema, "f"))
    assert built(dialect(), "", output_format=RegexFormat("((a{1000}){1000}){1000}", "f"))


@pytest.mark.parametrize(
    ("output_format", "message"),
    [
        (JsonFormat({"type": "text"}, "f"), "text"),
        (JsonFormat({"type": "array", "uniqueItems": True}, "f"), "uniqueItems"),
        (JsonFormat({"type": "integer", "minimum": 2, "maximum": 1}, "f"), "minimum"),
        (JsonFormat({"$ref": "#/$defs/missing"}, "f"), "missing"),
        (JsonFormat({"$ref": "other.json"}, "f"), "other.json"),
        (JsonFormat({"$ref": "#"}, "f"), "no text can satisfy it"),
        (JsonFormat({"const": "a" * 1_000_000}, "f"), "limit is 1000000"),
        (RegexFormat("(a", "f"), "unclosed group"),
        (RegexFormat("a)|(b", "f"), "unopened group"),
        (RegexFormat("a(?=b)", "f"), "look-around"),
        (ChoiceFormat((), "f"), "no choice"),
    ],
)
def test_a_bad_format_is_refused_by_its_field(output_format, message):
    with pytest.raises(InvalidRequestError, match=message) as refusal:
        built(dialect(), "", output_format=output_format)
    assert refusal.value.field == "f" and len(str(refusal.value)) < 400 and "start:" not in str(refusal.value)


@pytest.mark.parametrize("syntax", ["hermes", "glm47", "deepseek_v31", "gemma4", "openai"])
@pytest.mark.parametrize("schema", [{"type": "array", "uniqueItems": True}, {"type": "string", "format": "odd"}])
def test_only_a_strict_tool_is_refused_for_what_cannot_be_enforced(syntax, schema):
    assert built(dialect(syntax), "", ToolUse((TOOLS[0], tool("f", {"a": schema})), "required"))
    with pytest.raises(InvalidRequestError, match=r"uniqueItems|odd") as refusal:
        built(dialect(syntax), "", ToolUse((TOOLS[0], tool("f", {"a": schema}, strict=True))))
    assert refusal.value.field == "tools[1].function.parameters"


@each_syntax
@pytest.mark.parametrize("reference", ["#/$defs/days", "weather#/$defs/days", "days", "#count"])
def test_a_forced_tools_references_are_resolved_against_its_id(syntax, reference):
    days = {"$anchor": "count", **SMALL} if reference != "days" else {"$id": "days", **SMALL}
    names = {"$id": "https://example.com/weather", "$defs": {"days": days}}
    weather = tool("get_weather", {"city": {"type": "string"}, "days": {"$ref": reference}}, True, **names)
    model, text = dialect(syntax), TWO_CALLS[syntax].partition(";")[0]
    plan = model.plan("", ToolUse((weather, TOOLS[1]), "required"))
    assert accepts(model, plan, text) and not accepts(model, plan, text.replace("3", "333"))
