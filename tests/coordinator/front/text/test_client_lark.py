"""A client's own grammars: as the format of a reply, and inside the call of a custom tool."""

import random
import re
from dataclasses import replace

import pytest
from llguidance import LLMatcher

from shardline.coordinator.front.grammar.client_lark import as_regex
from shardline.coordinator.front.text.reply_options import GrammarFormat, ToolUse
from shardline.coordinator.front.text.schemas import UnsupportedSchemaError
from shardline.errors import InvalidRequestError
from tests.coordinator.front.text.dialects import (
    EOS,
    TWO_CALLS,
    accepts,
    built,
    byte_tokenizer,
    calls_of,
    dialect,
    parse_tokens,
    tool,
)
from tests.coordinator.front.text.test_grammar import wander

EDITS = r"""
start: "*** Begin" LF edit+ "*** End" LF?
edit: "*** Remove: " path LF -> removal  // A comment: with a colon.
    | "*** Change: " path LF line+
path: /(.{1,5})/
line: ("+" | "-") /(.{0,5})/ LF
%import common.LF
"""
SUMS = """
?start: sum
sum: sum ("+" | "-") atom | atom
atom: INT | "(" sum ")"
%import common.INT
%ignore " "
"""
SUMS_IN_EBNF = 'root ::= sum\nsum ::= atom (("+" | "-") atom)*\natom ::= [0-9]+ | "(" sum ")"\n'
ODDS = r"""
start: "a".."c"~1..2 ["x"i] WORD{2} (/q/i)? tail
WORD: "\"" | "\\" | "é" | "\x2e"
tail: | "/" tail
"""


def native_accepts(lark, text):
    matcher = LLMatcher(dialect().grammars.tokens(), lark, log_level=0)
    return matcher.consume_tokens([*byte_tokenizer().encode(text, False), EOS]) and not matcher.is_error()


@pytest.mark.parametrize("grammar", [SUMS, SUMS_IN_EBNF], ids=["lark", "ebnf"])
def test_a_reply_follows_a_grammar_to_any_depth_after_its_reasoning(grammar):
    model = dialect(reasoning="qwen3")
    plan = model.plan("", output_format=GrammarFormat(grammar, "guided_grammar"))
    for text in ("1+20", "(" * 40 + "1-2" + ")" * 40, "<think>Hm (</think>\n\n(3)"):
        assert accepts(model, plan, text)
    for text in ("", "1+", "(1", "1)", "a"):
        assert not accepts(model, plan, text)


DOUBLING = "start: T12\nT0: /a?/\n" + "".join(f"T{n + 1}: T{n} T{n}\n" for n in range(12))


@pytest.mark.parametrize(
    ("grammar", "words"),
    [
        ("", "needs a rule 'start:'"),
        ("start: missing", "missing"),
        ("root ::= missing", "invalid EBNF: Rule 'missing' not found"),
        ('start: "a"\n})\nother: (%lark {\nstart: "b"', "cannot be enforced"),
        (DOUBLING, "groups and quantifiers"),
    ],
)
def test_a_bad_grammar_is_refused(grammar, words):
    with pytest.raises(InvalidRequestError, match=words) as refusal:
        built(dialect(), None, output_format=GrammarFormat(grammar, "guided_grammar"))
    assert refusal.value.field == "guided_grammar"


@pytest.mark.parametrize(
    ("lark", "pieces"),
    [
        (SUMS, ["1", "23", "+", "-", "(", ")", "(4", "5)", " + "]),
        (ODDS, ["a", "c", "d", "X", '"', "\\", "é", ".", "Q", "/", 'b"é']),
        (EDITS, ["*** Begin\n*** Change: b\n-\n", "*** Remove: a\n", "+\n", "-c\n", "*** End", "\n"]),
    ],
    ids=["sums", "odds", "edits"],
)
def test_the_regex_agrees_with_llguidance_on_shallow_texts(lark, pieces):
    pattern, rng = re.compile(as_regex(lark)), random.Random(0)
    texts = {"".join(rng.choices(pieces, k=rng.randint(1, 4))) for _ in range(600)}
    matching = {text for text in texts if pattern.fullmatch(text)}
    assert matching == {text for text in texts if native_accepts(lark, text)} and len(matching) >= 3


def test_left_recursion_has_no_bound():
    assert re.fullmatch(as_regex(SUMS), "+".join(["(1)"] * 100))


@pytest.mark.parametrize("syntax", TWO_CALLS)
def test_any_call_that_the_masks_allow_has_an_input_of_the_grammar(syntax):
    edit = tool("edit", {"input": {"type": "string", "pattern": f"^({as_regex(EDITS)})$"}}, required=["input"])
    model, rng = dialect(syntax), random.Random(0)
    plan = model.plan("", ToolUse((replace(edit, strict=True),), "required", "edit"))
    for _ in range(3):
        [(_, arguments)] = calls_of(parse_tokens(plan, byte_tokenizer(), wander(model, plan, rng))[0])
        assert native_accepts(EDITS, arguments["input"])


@pytest.mark.parametrize(
    ("lark", "words"),
    [
        ('a: "b"', "does not define 'start'"),
        ('start: ("a"', "does not close"),
        ('start: "a")', "stray"),
        ('start: "a', "not a valid string"),
        ("start: start", "no text can satisfy it"),
        ("start: %json {}", "not supported"),
        ("start: A\n%import other.A", "not supported"),
        ("start: " + "(" * 5000, "nested too deeply"),
        ("start: t40\nt0: /a/\n" + "".join(f"t{n + 1}: t{n} t{n}\n" for n in range(40)), "too large"),
    ],
    ids=range(9),
)
def test_a_tool_s_bad_grammar_is_refused(lark, words):
    with pytest.raises(UnsupportedSchemaError, match=words):
        as_regex(lark)
