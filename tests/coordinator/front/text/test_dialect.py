import json
import logging

import pytest

from shardline.cli.command_line import parse_settings
from shardline.config.syntax_names import HARMONY, OFF, REASONING_PARSERS, TOOL_PARSERS
from shardline.coordinator.front.parsing.parsed import Parsed
from shardline.coordinator.front.text import schemas
from shardline.coordinator.front.text.dialect import ReplyPlan
from shardline.coordinator.front.text.reply_options import ChoiceFormat, ToolUse
from shardline.coordinator.front.text.syntaxes import REASONING_SYNTAXES, TOOL_SYNTAXES
from shardline.errors import ConfigError, InvalidRequestError
from tests.coordinator.front.text.dialects import (
    BOTH,
    SPELLINGS,
    TOOLS,
    TWO_CALLS,
    accepts,
    byte_tokenizer,
    calls_of,
    dialect,
    parse,
    parse_however_cut,
    parse_tokens,
    real_template,
    tool,
)

# The syntaxes of each model's own template, and how the template ends a turn.
MODELS = {
    "Qwen3-8B": ("hermes", "qwen3", "<|im_end|>\n"),
    "Qwen3-VL-30B-A3B": ("hermes", OFF, "<|im_end|>\n"),
    "Qwen3-Coder": ("qwen3_coder", OFF, "<|im_end|>\n"),
    "Llama-3.1-8B": ("llama3_json", OFF, "<|eot_id|>"),
    "GLM-4.5": ("glm45", "glm45", ""),
    "GLM-4.7-Flash": ("glm47", "glm45", ""),
    "GLM-5.2-FP8": ("glm47", "glm45", ""),
    "DeepSeek-R1": ("deepseek_v3", "deepseek_r1", "<\uff5cend▁of▁sentence\uff5c>"),
    "DeepSeek-V3.1": ("deepseek_v31", "deepseek_v3", "<\uff5cend▁of▁sentence\uff5c>"),
    "DeepSeek-V3.2": ("deepseek_v32", "deepseek_v3", "<\uff5cend▁of▁sentence\uff5c>"),
    "Qwen3.5-9B": ("qwen3_coder", "qwen3", "<|im_end|>\n"),
    "Qwen3.6-27B": ("qwen3_coder", "qwen3", "<|im_end|>\n"),
    "Qwen3.8-27B": ("qwen3_coder", "qwen3", "<|im_end|>\n"),
    "GLM-5.3-FP8": ("glm47", "glm45", ""),
    "gemma-4-31B-it": ("gemma4", "gemma4", "<|tool_response>"),
    "gpt-oss-20b": (HARMONY, HARMONY, "<|call|>"),
    "Kimi-K2-Instruct": ("kimi_k2", OFF, "<|im_end|>"),
    "Mistral-Medium-3.5": ("mistral", "mistral", ""),
}
ALWAYS_REASON = ("DeepSeek-R1", "GLM-5.3-FP8", "gpt-oss-20b", "Mistral-Medium-3.5")  # As far as the prompt shows.
QUESTION = [{"role": "user", "content": "Go on."}]
ARGUMENTS = {
    "text": '\n if a < b: print("é\\n") }\n\n',
    "digits": "123",
    "empty": "",
    "count": -7,
    "ratio": 0.5,
    "flag": False,
    "nothing": None,
    "list": [1, "二", {"a": None}],
    "map": {"k": [True]},
}
TYPES = ["string", "string", "string", "integer", "number", "boolean", ["string", "null"], "array", "object"]
EVERY_TYPE = tool("files.write-all", {key: {"type": kind} for key, kind in zip(ARGUMENTS, TYPES, strict=True)}, True)


def real_dialect(name, spelling="added"):
    return dialect(spelling=spelling, template=real_template(name))


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("spelling", [pytest.param("spelled", marks=pytest.mark.full), "added"])
def test_calls_rendered_by_a_real_template_parse_back_and_fit_the_grammar(name, spelling):
    model, (syntax, reasoning, end) = real_dialect(name, spelling), MODELS[name]
    assert (model.tool_parser, model.reasoning_parser) == (syntax, reasoning)
    calls = [(EVERY_TYPE.name, ARGUMENTS), ("now", {})][: 1 if syntax in ("llama3_json", HARMONY) else 2]
    thought = "" if reasoning == OFF or syntax in ("deepseek_v3", "deepseek_v31") else "First this,\n\nthen that."
    required = ToolUse((EVERY_TYPE, *TOOLS), "required")
    variables = {"thinking": bool(thought), "enable_thinking": bool(thought)}
    prompt = model.render(QUESTION, variables, required)
    if name == "DeepSeek-R1":  # Its template leaves reasoning out of past turns.
        prompt = prompt.removesuffix("<think>\n")
    for content in ("",) if syntax in ("llama3_json", HARMONY) else ("", "One moment."):
        made = [
            {"type": "function", "function": {"name": n, "arguments": json.dumps(a, ensure_ascii=False)}}
            for n, a in calls
        ]
        answer = {"role": "assistant", "content": content, "reasoning_content": thought, "tool_calls": made}
        chat = model.render([*QUESTION, answer], {**variables, "add_generation_prompt": False}, required)
        assert chat.startswith(prompt)
        reply = chat.removeprefix(prompt).removesuffix(end)
        plan = model.plan(prompt, ToolUse(required.tools) if content else required)
        parsed, called = parse_however_cut(plan, reply)
        assert (parsed.reasoning, parsed.content, calls_of(parsed), called) == (thought, content, calls, True)
        assert accepts(model, plan, reply, spelling)
    results = [{"role": "tool", "tool_call_id": "1", "content": f"Result {i}"} for i in range(len(calls))]
    chat = model.render([{"role": "developer", "content": "Be kind."}, *QUESTION, answer, *results], {}, required)
    assert "Be kind." in chat and all(result["content"] in chat for result in results)
    assert ("get_weather" in chat) == (syntax not in ("deepseek_v3", "deepseek_v31"))


@pytest.mark.parametrize("name", [name for name in MODELS if MODELS[name][1] != OFF and name not in ALWAYS_REASON])
def test_a_real_templates_switch_turns_the_parser_off(name):
    model = real_dialect(name)
    assert model.plan(model.render(QUESTION, {"enable_thinking": False})) == ReplyPlan()
    assert model.plan(model.render(QUESTION, {"enable_thinking": True})).new_parser


@pytest.mark.parametrize(
    ("reasoning", "prompt", "thought"),
    [
        ("gemma4", "<|turn>model\n", "<|channel>thought\nHm.\n<channel|>"),
        ("gemma4", "<tool_response|><|channel>thought\n", "Hm.\n<channel|>"),
        ("mistral", "[/INST]", "[THINK]Hm.[/THINK]"),
        ("kimi_k2", "<|im_middle|>", "<think>Hm.</think>"),
        ("minimax_m2", "]~b]ai\n<think>\n", "Hm.\n</think>\n\n"),
    ],
)
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_each_syntaxs_reasoning_comes_apart_and_before_a_grammar(reasoning, prompt, thought, spelling):
    model, tokenizer = dialect(reasoning, reasoning, spelling), byte_tokenizer(spelling)
    formatted = model.plan(prompt, output_format=ChoiceFormat(("Yes",), "f"))
    assert parse_tokens(formatted, tokenizer, tokenizer.encode(f"{thought}Yes", False))[0] == Parsed("Hm.", "Yes")
    assert accepts(model, formatted, f"{thought}Yes", spelling)
    assert not accepts(model, formatted, f"{thought}No", spelling)
    required, reply = model.plan(prompt, ToolUse(TOOLS, "required")), thought + TWO_CALLS[reasoning]
    parsed, _ = parse_tokens(required, tokenizer, tokenizer.encode(reply, False))
    assert (parsed.reasoning, parsed.content, calls_of(parsed)) == ("Hm.", "", BOTH)
    assert accepts(model, required, reply, spelling) and not accepts(model, required, f"{thought}Yes", spelling)


@pytest.mark.parametrize(
    ("signs", "flag", "expected"),
    [
        ("]~b]ai <think> <minimax:tool_call>", None, ("minimax_m2", "minimax_m2")),
        ("<|im_middle|> <think> <|tool_call_argument_begin|>", None, ("kimi_k2", "kimi_k2")),
        ("<|tool_call> <tool_call|> <channel|>", None, ("gemma4", "gemma4")),
        ("<|channel|> <|message|>", None, (HARMONY, HARMONY)),
        ("[TOOL_CALLS] [ARGS] [THINK]", None, ("mistral", "mistral")),
        ("[TOOL_CALLS][", None, ("mistral_json", OFF)),
        ("[TOOL_CALLS][", "mistral", ("mistral_json", OFF)),
        ("<tool_call>", "mistral", ("mistral", OFF)),
    ],
)
def test_a_templates_markers_pick_its_syntaxes(signs, flag, expected):
    model = dialect(flag, template="{{ tools }}" + signs)
    assert (model.tool_parser, model.reasoning_parser) == expected


@pytest.mark.parametrize(("syntax", "name"), [("gemma4", "a{b"), ("mistral", "a[b"), ("openai", "a b")])
def test_a_name_may_not_hold_what_ends_it_in_this_syntax(syntax, name):
    with pytest.raises(InvalidRequestError, match=r"tools\[0\].function.name' holds"):
        dialect(syntax).render(QUESTION, {}, ToolUse((tool(name),)))
    assert dialect("hermes").render(QUESTION, {}, ToolUse((tool(name),)))


def test_a_request_that_needs_no_parser_or_grammar_gets_none():
    assert dialect("hermes").plan("") == ReplyPlan()
    assert dialect("hermes", "qwen3").plan(None) == ReplyPlan()
    assert dialect("hermes", "qwen3").plan("", ToolUse(TOOLS)).grammar is None
    excluding, none = dialect("hermes", exclude_tools_when_tool_choice_none=True), ToolUse(TOOLS, "none")
    assert (excluding.render(QUESTION, {}, none), excluding.plan("", none)) == ("None", ReplyPlan())
    assert dialect(template="{{ 1 }}<tool_call>").plan("", none) == ReplyPlan()


@pytest.mark.parametrize("spelling", SPELLINGS)
@pytest.mark.parametrize("syntax", TOOL_SYNTAXES)
def test_with_no_choice_of_tool_the_prompt_is_the_same_but_no_call_can_be_written(syntax, spelling):
    none = ToolUse(TOOLS, "none")
    for reasoning, thought in ((None, ""), ("qwen3", ""), ("qwen3", "<think>Hm.</think>")):
        model = dialect(syntax, reasoning, spelling)
        assert model.render(QUESTION, {}, none) == model.render(QUESTION, {}, ToolUse(TOOLS)) != "None"
        plan = model.plan("", none)
        assert accepts(model, plan, thought + '{"a": 1} < 2\n', spelling) and accepts(model, plan, thought, spelling)
        assert not accepts(model, plan, f"{thought}So: {TWO_CALLS[syntax]}", spelling)


def test_a_schema_that_branches_for_ever_costs_the_parser_little(monkeypatch):
    merges, merge = [], schemas._merged
    monkeypatch.setattr(schemas, "_merged", lambda *pair: merges.append(1) or merge(*pair))
    endless = ToolUse((tool("now", {}, anyOf=[{"$ref": "#"}] * 2000),))
    call = "<tool_call>now<arg_key>a</arg_key><arg_value>1</arg_value></tool_call>"
    assert calls_of(parse(dialect("glm47").plan("", endless), [call])[0]) == [("now", {"a": "1"})]
    assert len(merges) <= 1024


def test_a_continued_message_decides_whether_the_reply_starts_as_reasoning():
    model = dialect(reasoning="deepseek_r1")
    assert parse(model.plan("<think>So", continued="<think>So"), "a</think>b")[0].reasoning == "a"
    assert model.plan("<think>a</think>So", continued="<think>a</think>So") == ReplyPlan()
    assert model.plan("So", continued="So") == ReplyPlan()


def test_every_name_has_a_syntax_and_a_wrong_one_gets_a_suggestion():
    assert {*TOOL_PARSERS.values()} == {*TOOL_SYNTAXES, HARMONY, OFF}
    assert {*REASONING_PARSERS.values()} == {*REASONING_SYNTAXES, HARMONY, OFF}
    with pytest.raises(ConfigError, match=r"--tool-call-parser 'qwen3-coder'.*Did you mean qwen3_coder"):
        parse_settings(["m", "--tool-call-parser", "qwen3-coder"])
    with pytest.raises(ConfigError, match=r"--reasoning-parser.*Did you mean deepseek_r1"):
        parse_settings(["m", "--reasoning-parser", "deepseek-r1"])


def test_the_flag_beats_the_template_which_beats_the_architecture():
    glm = {"architecture": "GlmMoeDsaForCausalLM"}
    assert dialect(**glm).tool_parser == "glm47"
    assert dialect(template="{{ tools }}<tool_call>", **glm).tool_parser == "hermes"
    assert dialect("qwen3_xml", template="{{ tools }}<tool_call>", **glm).tool_parser == "qwen3_coder"
    assert dialect(reasoning=OFF, template="{{ 1 }}<think>").plan("<think>") == ReplyPlan()


@pytest.mark.parametrize(("template", "fix"), [("{{ 1 }}", "--chat-template"), ("{{ tools }}", "--tool-call-parser")])
def test_a_model_that_cannot_choose_a_tool_can_still_be_made_to_call_one(template, fix):
    model = dialect(template=template)
    with pytest.raises(InvalidRequestError, match=fix):
        model.render(QUESTION, {}, ToolUse(TOOLS))
    named = ToolUse(TOOLS, "required", "now")
    plan = model.plan(model.render(QUESTION, {}, named), named)
    assert accepts(model, plan, '<tool_call>\n{"name": "now", "arguments": {}}\n</tool_call>')


def test_with_the_flag_a_template_that_prints_no_tools_gets_a_warning(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("shardline.coordinator.front.text.dialect"), "handlers", [caplog.handler])
    assert dialect("hermes", template="{{ 2 }}").render(QUESTION, {}, ToolUse(TOOLS)) == "2"
    assert "never prints 'tools'" in caplog.text


@pytest.mark.parametrize("name", ["", "a<b", 'a"b', "a\nb", " a"])
def test_a_name_that_no_call_could_hold_is_refused(name):
    with pytest.raises(InvalidRequestError) as refusal:
        dialect("hermes").render(QUESTION, {}, ToolUse((TOOLS[0], tool(name))))
    assert refusal.value.field == "tools[1].function.name"
