import codecs
import json
from pathlib import Path

import pytest

from shardline.coordinator.front.text import sandbox
from shardline.coordinator.front.text.template import ChatTemplate, load_chat_template
from shardline.errors import ConfigError, InvalidRequestError
from tests.coordinator.front.text.checkpoints import (
    REFUSE_CALLS,
    reference_tokenizer,
    smollm_folder,
    smollm_tokenizer,
    write_piece_tokenizer,
)

# Other models' templates, if they have been put beside the checkout.
OTHER_TEMPLATES = sorted(Path(__file__).resolve().parents[5].glob("shared/configs/*/chat_template.jinja"))

HELLO = [{"role": "user", "content": "Hello"}]
CHATS = [
    HELLO,
    [
        {"role": "system", "content": "Be <brief> & 'kind'."},
        {"role": "user", "content": " 你好 {{ 1 + 1 }}\n"},
        {"role": "assistant", "content": "<think>\nHm.\n</think>\n\nHi!"},
        {"role": "user", "content": "Again"},
    ],
]
EXTENSIONS = """
{% for message in messages %}
    {% if loop.index > 3 %}{% break %}{% endif %}
    {% generation %}
    {% set inner = 1 %}
    {{ message | tojson }} {{ message | tojson(indent=1, sort_keys=true) }}
    {% endgeneration %}
    {{ inner is defined }}
{% endfor %}
{{ bos_token }} {{ tools is none }} {{ strftime_now("%Y") | length }}
"""


@pytest.fixture(scope="module")
def reference():
    return reference_tokenizer(smollm_folder())


def assert_renders_like_transformers(reference, flag, source):
    template = load_chat_template(smollm_folder(), flag, smollm_tokenizer().named_tokens)
    for messages in CHATS:
        for variables in ({}, {"enable_thinking": False, "thinking": True}, {"add_generation_prompt": False}):
            expected = reference.apply_chat_template(
                messages, chat_template=source, tokenize=False, **{"add_generation_prompt": True, **variables}
            )
            assert template.render(messages, variables) == expected


@pytest.mark.parametrize("source", [None, EXTENSIONS], ids=["smollm", "extensions"])
def test_renders_like_transformers(reference, source):
    assert_renders_like_transformers(reference, source, source)


@pytest.mark.parametrize("path", OTHER_TEMPLATES, ids=lambda path: path.parent.name)
def test_other_models_templates_render_like_transformers(reference, path):
    assert_renders_like_transformers(reference, str(path), path.read_text())


def test_the_flag_beats_the_file_which_beats_the_config(tmp_path):
    def rendered(flag=None):
        return load_chat_template(tmp_path, flag, {}).render(HELLO, {})

    assert load_chat_template(tmp_path, None, {}) is None
    named = [{"name": "tool_use", "template": "{{ 0 }}"}, {"name": "default", "template": "{{ 1 }}"}]
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"chat_template": named}))
    assert rendered() == "1"
    assert load_chat_template(tmp_path, None, {}).for_tools.render(HELLO, {}) == "0"
    (tmp_path / "chat_template.jinja").write_text("{{ 2 }}")
    assert rendered() == "2"
    assert rendered("{{ 3 }}" + " " * 5000).strip() == "3"


@pytest.mark.parametrize("start", [codecs.BOM_UTF8, codecs.BOM_UTF16_LE])
def test_a_template_saved_on_windows_renders_the_same(tmp_path, start):
    path = tmp_path / "mine.jinja"
    path.write_bytes(start + "é{{ 1 }}\r\nb\r\n".encode("utf-8" if start == codecs.BOM_UTF8 else "utf-16-le"))
    assert load_chat_template(tmp_path, str(path), {}).render(HELLO, {}) == "é1\nb"


@pytest.mark.parametrize(
    ("flag", "message"),
    [("missing.jinja", "Cannot read missing.jinja"), ("a\n{% for %}", "line 2"), ("{{ 1 | odd_one }}", "odd_one")],
)
def test_a_bad_flag_is_refused_at_start(tmp_path, flag, message):
    with pytest.raises(ConfigError, match=message):
        load_chat_template(tmp_path, flag, {})


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("{{ raise_exception('Roles must alternate') }}", "Roles must alternate"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ messages.clear() }}", "unsafe"),
        ("{{ messages[0].content + 1 }}", "concatenate"),
    ],
)
def test_a_template_that_fails_or_leaves_the_sandbox_fails_the_request(source, message):
    with pytest.raises(InvalidRequestError, match=message):
        ChatTemplate(source, "a test", {}).render(HELLO, {})


def test_developer_is_system_unless_the_template_knows_it():
    messages = [{"role": "developer", "content": ""}]
    assert ChatTemplate("{{ messages[0].role }}", "a test", {}).render(messages, {}) == "system"
    knows = "{{ messages[0].role == 'developer' }}{{ messages[0].content }}"
    assert ChatTemplate(knows, "a test", {}).render(messages, {}) == "True"
    names_it_but_drops_it = "{{ messages[0].role if messages[0].role != 'developer' }}"
    assert ChatTemplate(names_it_but_drops_it, "a test", {}).render(messages, {}) == "system"


@pytest.mark.parametrize("path", [None, *OTHER_TEMPLATES], ids=lambda path: path and path.parent.name)
def test_a_final_message_is_continued_as_in_transformers(reference, path):
    template = load_chat_template(smollm_folder(), path and str(path), smollm_tokenizer().named_tokens)
    for start in ("Hello", "Well, "):
        messages = [*HELLO, {"role": "assistant", "content": start}]
        expected = reference.apply_chat_template(
            messages, chat_template=template.source, tokenize=False, continue_final_message=True
        )
        assert template.render(messages, {}, continue_final_message=True) == expected


def test_a_final_message_that_is_not_printed_cannot_be_continued():
    with pytest.raises(InvalidRequestError, match="cannot be continued"):
        ChatTemplate("{{ 1 }}", "a test", {}).render(HELLO, {}, continue_final_message=True)


@pytest.mark.parametrize("use", ["arguments | tojson", "arguments", "arguments + ''"])
@pytest.mark.parametrize("arguments", ['{"a": "é"}', {"a": "é"}])
def test_arguments_reach_a_template_in_the_form_that_it_needs(use, arguments):
    template = ChatTemplate("{{ messages[-1].tool_calls[0].function." + use + " }}", "a test", {})
    call = {"function": {"name": "f", "arguments": arguments}}
    assert template.render([{"role": "assistant", "content": "", "tool_calls": [call]}], {}) == '{"a": "é"}'


@pytest.mark.parametrize("arguments", ['{"city": "Os', "[1]", "[" * 5000], ids=["cut", "list", "deep"])
def test_broken_arguments_reach_a_template_as_text_or_else_inside_an_object(arguments):
    def rendered(use, arguments):
        source = "{% set arguments = messages[-1].tool_calls[0].function.arguments %}{{ " + use + " }}"
        call = {"function": {"name": "f", "arguments": arguments}}
        return ChatTemplate(source, "a test", {}).render([{"role": "assistant", "tool_calls": [call]}], {})

    for use in ("arguments", "arguments if arguments is string else arguments | tojson"):
        assert (rendered(use, arguments), rendered(use, " ")) == (arguments, "{}")
    assert json.loads(rendered("dict(arguments.items()) | tojson", arguments)) == {"arguments": arguments}


@pytest.mark.parametrize(
    "path", [path for path in OTHER_TEMPLATES if path.parent.name not in REFUSE_CALLS], ids=lambda p: p.parent.name
)
def test_other_models_conversations_go_on_after_broken_arguments(path):
    template = load_chat_template(smollm_folder(), str(path), smollm_tokenizer().named_tokens)
    for arguments in ('{"city": "Os', " "):
        call = {"id": "123456789", "type": "function", "function": {"name": "f", "arguments": arguments}}
        result = {"role": "tool", "content": "Try again.", "tool_call_id": "123456789"}
        messages = [*HELLO, {"role": "assistant", "content": "", "tool_calls": [call]}, result]
        assert "Try again." in template.render(messages, {})


def test_a_template_file_for_tools_is_read_as_transformers_does(tmp_path):
    write_piece_tokenizer(tmp_path, chat_template="{{ 0 }}")
    (tmp_path / "chat_template.jinja").write_text("{{ 1 }}")
    (tmp_path / "additional_chat_templates").mkdir()
    (tmp_path / "additional_chat_templates" / "tool_use.jinja").write_text("{{ tools | tojson }}")
    template, reference = load_chat_template(tmp_path, None, {}), reference_tokenizer(tmp_path)
    tools = [{"type": "function", "function": {"name": "f"}}]
    assert template.render(HELLO, {}) == reference.apply_chat_template(HELLO, tokenize=False)
    assert template.for_tools.render(HELLO, {}, tools) == reference.apply_chat_template(HELLO, tools, tokenize=False)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("{% for a in messages %}{% for b in messages %}{% set c = loop.length %}{% endfor %}{% endfor %}", "takes"),
        ("{% macro f(n) %}{% if n %}{% set a = f(n - 1) + f(n - 1) %}{% endif %}{% endmacro %}{{ f(60) }}", "takes"),
        ("{% set all %}{% for a in messages %}{{ note }}{% endfor %}{% endset %}", "characters"),
    ],
)
def test_rendering_has_a_bound_in_time_and_size(monkeypatch, source, message):
    monkeypatch.setattr(sandbox, "MAX_RENDER_SECONDS", 0.05)
    with pytest.raises(InvalidRequestError, match=message):
        ChatTemplate(source, "a test", {}).render(HELLO * 50_000, {"note": "a" * 10**6})
