"""What an ordinary client sends reaches every model, whatever its template insists on."""

# ruff: noqa: RUF001 (DeepSeek's markers hold a full-width bar.)

import json
import re

import pytest

from shardline.coordinator.front.text.reply_options import Tool, ToolUse
from shardline.coordinator.front.text.template import ChatTemplate, load_chat_template
from tests.coordinator.front.text.dialects import CONFIGS, TOOLS, dialect, real_template

REAL = list({path.read_text(): path.parent.name for path in sorted(CONFIGS.glob("*/chat_template.jinja"))}.values())
ALTERNATING = (
    "{% for m in messages %}{{ raise_exception('No.') if m.role != ['user', 'assistant'][loop.index0 % 2] }}"
    "<{{ m.role }}>{{ m.content }}{% endfor %}"
)
UNIT = {"type": "object", "properties": {"unit": {"enum": [1, 2], "default": 1}}}
UNDESCRIBED = Tool("f", UNIT, False, {"type": "function", "function": {"name": "f", "parameters": UNIT}})


def chat(roles):
    """A letter for each message, whose text is its number. `c` makes two calls, and `e` is an empty answer."""
    names = {"s": "system", "d": "developer", "u": "user", "t": "tool"}
    messages = []
    for index, letter in enumerate(roles):
        message = {"role": names.get(letter, "assistant"), "content": "" if letter == "e" else f"Text{index}."}
        if letter == "c":
            functions = [{"name": name, "arguments": "{}"} for name in ("first_tool", "second_tool")]
            message["tool_calls"] = [{"id": f"call_{f['name']}", "type": "function", "function": f} for f in functions]
            message["reasoning_content"] = "Hm."
        if letter == "t":
            message["tool_call_id"] = "call_second_tool" if roles[index - 1] == "t" else "call_first_tool"
        messages.append(message)
    return messages


@pytest.mark.parametrize("name", [None, *REAL])
def test_every_order_of_roles_is_printed_whole_and_in_order(name):
    model = dialect(template=real_template(name) if name else ALTERNATING)
    orders = "du sdu usu suasu uaud uu au sau uaau ueu uctt ucttu ucttsu"
    for roles in orders.split():
        text = model.render(chat(roles), {}, ToolUse((*TOOLS, UNDESCRIBED), "required"))
        expected = [str(index) for index, letter in enumerate(roles) if letter not in "ec"]
        assert [index for index in re.findall(r"Text(\d)", text) if index in expected] == expected, roles
        assert "c" not in roles or ("first_tool" in text and "second_tool" in text), roles
    assert model.render(chat("s"), {}) and model.render(chat("utu"), {})


@pytest.mark.parametrize("name", REAL)
def test_a_later_system_message_leaves_the_prompts_start_alone(name):
    model = dialect(template=real_template(name))
    before, after = (model.render(chat(roles), {}).partition("Text3")[0] for roles in ("suau", "suausu"))
    assert before == after


def test_a_template_that_knows_no_calls_gets_them_as_the_grammar_writes_them():
    call = '<tool_call>\n{"name": "%s_tool", "arguments": {}}\n</tool_call>'
    results = "\n\n".join(f"<tool_response>\nText{index}.\n</tool_response>" for index in (3, 4))
    expected = f"<user>Text0.\n\nText1.<assistant>Text2.\n{call % 'first'}\n{call % 'second'}<user>{results}"
    assert dialect(template=ALTERNATING).render(chat("suctt"), {}) == expected


def test_a_template_that_takes_calls_or_content_keeps_the_calls_in_its_own_syntax():
    source = "{% for m in messages %}{{ raise_exception('No.') if m.content and m.tool_calls }}{{ m.content }}"
    source += "{% for call in m.tool_calls %}[{{ call.function.name }}]{% endfor %}{% endfor %}"
    assert dialect(template=source).render(chat("uctt"), {}) == "Text0.[first_tool][second_tool]Text2.Text3."


def test_a_template_that_prints_one_call_gets_each_with_its_own_result():
    source = "{% for m in messages %}({{ m.content }}){{ m.tool_calls[0].function.name if m.tool_calls }}{% endfor %}"
    messages = chat("uctt")
    messages[2:] = messages[:1:-1]
    assert dialect(template=source).render(messages, {}) == "(Text0.)(Text1.)first_tool(Text2.)()second_tool(Text3.)"


@pytest.mark.parametrize(
    ("syntax", "ids"),
    [("kimi_k2", ["functions.first_tool:2", "functions.second_tool:3"]), ("mistral", ["000000002", "000000003"])],
)
def test_ids_take_the_form_that_the_model_knows(syntax, ids):
    source = "{{ (messages[-3].tool_calls | map(attribute='id') | list + [messages[-2].tool_call_id]) | tojson }}"
    assert json.loads(dialect(syntax, template=source).render(chat("ucttctt"), {})) == [*ids, ids[0]]


def test_gpt_oss_keeps_a_calls_reasoning_and_content():
    text = dialect(template=real_template("gpt-oss-20b")).render(chat("uctt"), {})
    assert "<|channel|>analysis<|message|>Hm.\n\nText1.<|end|><|start|>assistant to=functions.first_tool" in text


def test_gemma_goes_on_in_its_own_turn_after_a_call_that_came_with_content():
    text = dialect(template=real_template("gemma-4-31B-it")).render(chat("uctt"), {"enable_thinking": True})
    assert "Text1.<|tool_call>" in text and text.endswith("<tool_response|><|channel>thought\n")


@pytest.mark.parametrize(
    ("source", "levels"),
    [
        ("{{ reasoning_effort }}", "none minimal low medium high xhigh max"),
        ("<|channel|><|message|> {{ reasoning_effort }}", "low low low medium high high high"),
        ("{{ 'high' if reasoning_effort == 'high' else 'max' }}", "high high high high high max max"),
        (
            "{{ reasoning_effort if reasoning_effort in ('low', 'medium', 'xhigh') else raise_exception('No.') }}",
            "low low low medium xhigh xhigh xhigh",
        ),
    ],
)
def test_an_effort_becomes_the_nearest_that_the_template_knows(source, levels):
    template, asked = ChatTemplate(source, "a test", {}), ("none", "minimal", "low", "medium", "high", "xhigh", "max")
    assert [template.render(chat("u"), {"reasoning_effort": level}).split()[-1] for level in asked] == levels.split()


@pytest.mark.parametrize(
    ("name", "asked", "printed"),
    [
        ("Qwen3.8-27B", "high", "effort is set to xhigh"),
        ("Qwen3.8-27B", "minimal", "effort is set to low"),
        ("gpt-oss-20b", "none", "Reasoning: low"),
        ("Mistral-Medium-3.5", "medium", '"reasoning_effort": "high"'),
        ("GLM-5.3-FP8", "minimal", "Effort: Low"),
    ],
)
def test_real_templates_take_every_effort(name, asked, printed):
    assert printed in dialect(template=real_template(name)).render(chat("u"), {"reasoning_effort": asked})


def test_deepseek_v32s_format_is_built_in(tmp_path):
    template = load_chat_template(tmp_path, None, {}, tool_syntax="deepseek_v32")
    model = dialect(template=template.source)
    assert (model.tool_parser, model.reasoning_parser) == ("deepseek_v32", "deepseek_v3")
    start = "<｜begin▁of▁sentence｜>Text0.<｜User｜>Text1.<｜Assistant｜>"
    assert model.render(chat("su"), {}) == f"{start}</think>"
    again = f"{start}</think>Text2.<｜end▁of▁sentence｜><｜User｜>Text3.<｜Assistant｜><think>"
    assert model.render(chat("suau"), {"thinking": True}) == again
    assert load_chat_template(tmp_path, None, {}, tool_syntax="hermes") is None


@pytest.mark.parametrize("roles", ["su", "suau", "suctt", "sucttctt", "sucttau"])
def test_the_built_in_format_agrees_with_another_rendering_of_deepseeks_encoder(tmp_path, roles):
    other = dialect(template=real_template("DeepSeek-V3.2"))
    own = dialect(template=load_chat_template(tmp_path, None, {}, tool_syntax="deepseek_v32").source)
    messages = chat(roles)
    for call in (call for message in messages for call in message.get("tool_calls", ())):
        call["function"]["arguments"] = '{"a": "é\\n", "b": [1, null]}'
    for variables in ({"thinking": True}, {"add_generation_prompt": False}):
        expected = "<｜begin▁of▁sentence｜>" + other.render(messages, variables, ToolUse(TOOLS))
        assert own.render(messages, variables, ToolUse(TOOLS)) == expected
