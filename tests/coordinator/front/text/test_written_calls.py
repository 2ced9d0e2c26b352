"""A parser returns only the calls that were written, with the types that their schemas give."""

import json
import random
import re

import pytest

from shardline.coordinator.front.parsing import argument_types
from shardline.coordinator.front.text.reply_options import Tool, ToolUse
from shardline.coordinator.front.text.syntaxes import TOOL_SYNTAXES
from tests.coordinator.front.text.dialects import accepts, calls_of, dialect, parse, tool

STRING, INTEGER = {"type": "string"}, {"type": "integer"}
TOOLS = (tool("write", {"path": STRING, "text": STRING, "mode": INTEGER}), tool("now"))
TEXTS = ["hello", "a < b", "two\nlines", 'say "hi"', "{}", "", "10115", "</function>", "</tool_call>", "a\\", "<b>"]
UNQUOTED = [name for name, syntax in TOOL_SYNTAXES.items() if syntax.pairs]


def written(syntax_name, calls):
    """The calls as pieces of text, each with whether it is a marker."""
    syntax, pieces = TOOL_SYNTAXES[syntax_name], []

    def mark(*texts):
        pieces.extend((part, True) for text in texts for part in re.findall(r"<[^<>]*>?|[^<]+", text))

    for index, (name, arguments) in enumerate(calls):
        mark(syntax.between if index else "", "" if index and syntax.wraps_all else syntax.opening)
        if syntax.envelope:
            mark("{", '"name": ')
            pieces.append((json.dumps(name), False))
            mark(", ", f'"{syntax.envelope}": ')
        else:
            mark(syntax.before_name)
            pieces.append((f"{syntax.namespace}{name}:{index}" if syntax.namespace else name, False))
            mark(syntax.after_name)
        if pairs := syntax.pairs:
            for key, value in arguments.items():
                mark(pairs.before_key)
                pieces.append((key, False))
                mark(pairs.after_key + pairs.kinds[not isinstance(value, str)])
                pieces.append((f"{pairs.padding}{value}{pairs.padding}", False))
                mark(pairs.after_value)
        elif quote := syntax.quote:
            mark("{")
            for place, (key, value) in enumerate(arguments.items()):
                pieces.append((f"{',' if place else ''}{key}:", False))
                mark(quote if isinstance(value, str) else "")
                pieces.append((str(value), False))
                mark(quote if isinstance(value, str) else "")
            mark("}")
        else:
            mark("{")
            pieces.append((json.dumps(arguments)[1:-1], False))
            mark("}", "}" if syntax.envelope else "")
        mark(syntax.end, "" if syntax.wraps_all and index < len(calls) - 1 else syntax.closing)
    return pieces


def text_of(pieces, dropped=()):
    return "".join(text for index, (text, _) in enumerate(pieces) if index not in dropped)


def random_calls(rng):
    def write():
        arguments = {"path": f"{rng.randrange(999)}.txt", "text": rng.choice(TEXTS), "mode": rng.randrange(999)}
        return "write", dict(rng.sample(list(arguments.items()), rng.randint(1, 3)))

    return [write() if rng.random() < 0.8 else ("now", {}) for _ in range(rng.randint(1, 3))]


def chunked(rng, text):
    cuts = sorted(rng.choices(range(len(text) + 1), k=rng.choice([1, 5, 60])))
    return [text[start:end] for start, end in zip([0, *cuts], [*cuts, len(text)], strict=True)]


@pytest.mark.parametrize("syntax", TOOL_SYNTAXES)
@pytest.mark.parametrize("seed", range(12))
def test_only_written_calls_come_back_whatever_marker_is_dropped_and_wherever_the_reply_ends(syntax, seed):
    rng = random.Random(f"{syntax}{seed}")
    plan, calls = dialect(syntax, "qwen3").plan("", ToolUse(TOOLS)), random_calls(rng)
    pieces = written(syntax, calls)
    draft = text_of(written(syntax, [("write", {"path": "draft"})]))
    thought = rng.choice(["", "<think>", f"<think>{draft}No.</think>", f"<think>{draft[:-25]}</think>"])
    assert calls_of(parse(plan, [thought + text_of(pieces)])[0]) == calls
    damaged = [text_of(pieces, [index]) for index, (_, is_marker) in enumerate(pieces) if is_marker]
    for text in damaged + [text_of(pieces)[: rng.randrange(len(text_of(pieces)))] for _ in range(8)]:
        parsed, _ = parse(plan, chunked(rng, thought + text))
        assert parsed == parse(plan, [thought + text])[0]
        remaining = iter(calls)
        assert all(call in remaining for call in calls_of(parsed)), text  # In order, and none twice.


@pytest.mark.parametrize("syntax", [*UNQUOTED, "gemma4"])
def test_a_value_with_no_end_does_not_swallow_the_next_call(syntax):
    calls = [("write", {"path": "a.txt", "text": "hello"}), ("write", {"path": "b.txt", "text": "bye"})]
    plan, pieces = dialect(syntax).plan("", ToolUse(TOOLS)), written(syntax, calls)
    text = text_of(pieces, [next(index for index, (text, _) in enumerate(pieces) if "hello" in text) + 1])
    parsed, _ = parse(plan, text)
    assert (parsed.content, parsed.calls) == (text, [])


@pytest.mark.parametrize("syntax", ["qwen3_coder", "glm45", "glm47", "gemma4"])
def test_a_call_that_breaks_between_values_spares_the_next(syntax):
    calls = [("write", {"path": "a.txt"}), ("write", {"path": "b.txt"})]
    text = text_of(written(syntax, calls)).replace(TOOL_SYNTAXES[syntax].end, "", 1)
    assert calls_of(parse(dialect(syntax).plan("", ToolUse(TOOLS)), text)[0]) == calls[1:]


@pytest.mark.parametrize("syntax", UNQUOTED)
def test_a_grammar_bars_the_values_that_the_parser_would_refuse(syntax):
    model = dialect(syntax, spelling="spelled")
    plan = model.plan("", ToolUse(TOOLS, "required"))
    for value in ("plain", *TOOL_SYNTAXES[syntax].pairs.not_in_values):
        text = text_of(written(syntax, [("write", {"text": value})]))
        assert accepts(model, plan, text, "spelled") == (value == "plain")


def object_of(**properties):
    return {"type": "object", "properties": properties}


@pytest.mark.parametrize("syntax", ["qwen3_coder", "glm45", "glm47"])
@pytest.mark.parametrize(
    "schema",
    [
        {"allOf": [object_of(a=INTEGER), object_of(b=STRING)]},
        {"allOf": [{"$ref": "#/$defs/x"}, object_of(b=STRING)], "$defs": {"x": {"allOf": [object_of(a=INTEGER), {}]}}},
        object_of(a={"anyOf": [STRING, INTEGER]}, b={"$ref": "#/properties/a/anyOf/0"}),
        {**object_of(a={}, b={}), "allOf": [object_of(a=INTEGER), object_of(b=STRING)]},
        {"oneOf": [object_of(a={"const": 2}, b=INTEGER), object_of(a={"const": 3}, b=STRING)]},
        {**object_of(a=INTEGER), "if": object_of(a={"const": 2}), "then": object_of(b=INTEGER)},
        {"patternProperties": {"^b": STRING}, "additionalProperties": INTEGER},
        {"allOf": [{"$ref": "#"}, object_of(a=INTEGER, b=STRING)]},
    ],
    ids=range(8),
)
def test_types_follow_the_resolved_schema(syntax, schema):
    plan, calls = dialect(syntax).plan("", ToolUse((Tool("f", schema, False, {}),))), [("f", {"a": 3, "b": "10115"})]
    assert calls_of(parse(plan, [text_of(written(syntax, calls))])[0]) == calls


def test_the_work_of_typing_arguments_does_not_grow_with_the_schema(monkeypatch):
    walk, visits = argument_types._Resolver._walk, []
    monkeypatch.setattr(argument_types._Resolver, "_walk", lambda *a, **k: visits.append(1) or walk(*a, **k))
    schema = {"anyOf": [{"allOf": [{"$ref": "#"}, {}]} for _ in range(5000)]}
    texts = {f"key{index}": "1" for index in range(100)}
    assert json.loads(argument_types.typed_arguments(texts, {}, schema, False)) == texts
    assert len(visits) < 20_000
