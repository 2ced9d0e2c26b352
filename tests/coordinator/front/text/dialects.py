"""Dialects over a vocabulary of single bytes, sample tools, and what each syntax's calls look like."""

# ruff: noqa: RUF001 (DeepSeek's markers hold a full-width bar.)

import json
from functools import cache
from pathlib import Path

import pytest
import tokenizers
from llguidance import LLMatcher

from shardline.config.settings import Settings
from shardline.coordinator.front.parsing.parsed import join
from shardline.coordinator.front.text.detokenizer import Detokenizer
from shardline.coordinator.front.text.dialect import Dialect
from shardline.coordinator.front.text.reply_options import Tool
from shardline.coordinator.front.text.template import ChatTemplate
from shardline.coordinator.front.text.tokenizer import Tokenizer
from shardline.models.families import parse_model_spec
from tests.configs import GLM_5

CONFIGS = Path(__file__).resolve().parents[5] / "shared" / "configs"
MARKERS = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<|python_tag|>", "｜DSML｜", "<｜tool▁sep｜>"]
MARKERS += [f"<{slash}arg_{part}>" for slash in ("", "/") for part in ("key", "value")]
MARKERS += [f"<｜tool▁{what}▁{end}｜>" for what in ("call", "calls") for end in ("begin", "end")]
MARKERS += ["<|tool_call>", "<tool_call|>", '<|"|>', "<|channel>", "<channel|>", "[TOOL_CALLS]", "[ARGS]", "[CALL_ID]"]
MARKERS += ["[THINK]", "[/THINK]", "<minimax:tool_call>", "</minimax:tool_call>", "<|tool_call_argument_begin|>"]
MARKERS += [f"<|tool_{what}_{end}|>" for what in ("call", "calls_section") for end in ("begin", "end")]
MARKERS += [f"<|{name}|>" for name in ("start", "channel", "constrain", "message", "end", "call", "return")]
EOS = 256
# How a vocabulary may hold the markers.
SPELLINGS = ("spelled", "added", "special")

WEATHER = "get_weather", '{"city": "Zürich <b> \\"x\\"", "days": 3}'
# The calls get_weather(...) and now(), as the models write them.
TWO_CALLS = {
    "hermes": f'<tool_call>\n{{"name": "get_weather", "arguments": {WEATHER[1]}}}\n</tool_call>\n'
    '<tool_call>\n{"name": "now", "arguments": {}}\n</tool_call>',
    "llama3_json": f'<|python_tag|>{{"name": "get_weather", "parameters": {WEATHER[1]}}}; '
    '{"name": "now", "parameters": {}}',
    "qwen3_coder": '<tool_call>\n<function=get_weather>\n<parameter=city>\nZürich <b> "x"\n</parameter>\n'
    "<parameter=days>\n3\n</parameter>\n</function>\n</tool_call>\n"
    "<tool_call>\n<function=now>\n</function>\n</tool_call>",
    "glm45": '<tool_call>get_weather\n<arg_key>city</arg_key>\n<arg_value>Zürich <b> "x"</arg_value>\n'
    "<arg_key>days</arg_key>\n<arg_value>3</arg_value>\n</tool_call>\n<tool_call>now\n</tool_call>",
    "glm47": '<tool_call>get_weather<arg_key>city</arg_key><arg_value>Zürich <b> "x"</arg_value>'
    "<arg_key>days</arg_key><arg_value>3</arg_value></tool_call><tool_call>now</tool_call>",
    "deepseek_v3": "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>get_weather\n"
    f"```json\n{WEATHER[1]}\n```<｜tool▁call▁end｜>\n"
    "<｜tool▁call▁begin｜>function<｜tool▁sep｜>now\n```json\n{}\n```<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
    "deepseek_v31": f"<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>get_weather<｜tool▁sep｜>{WEATHER[1]}"
    "<｜tool▁call▁end｜><｜tool▁call▁begin｜>now<｜tool▁sep｜>{}<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
    "deepseek_v32": '<｜DSML｜function_calls>\n<｜DSML｜invoke name="get_weather">\n'
    '<｜DSML｜parameter name="city" string="true">Zürich <b> "x"</｜DSML｜parameter>\n'
    '<｜DSML｜parameter name="days" string="false">3</｜DSML｜parameter>\n</｜DSML｜invoke>\n'
    '<｜DSML｜invoke name="now">\n</｜DSML｜invoke>\n</｜DSML｜function_calls>',
    "gemma4": '<|tool_call>call:get_weather{city:<|"|>Zürich <b> "x"<|"|>,days:3}<tool_call|>'
    "<|tool_call>call:now{}<tool_call|>",
    "kimi_k2": "<|tool_calls_section_begin|><|tool_call_begin|>functions.get_weather:0<|tool_call_argument_begin|>"
    f"{WEATHER[1]}<|tool_call_end|><|tool_call_begin|>functions.now:1<|tool_call_argument_begin|>{{}}<|tool_call_end|>"
    "<|tool_calls_section_end|>",
    "minimax_m2": '<minimax:tool_call>\n<invoke name="get_weather">\n'
    '<parameter name="city">Zürich <b> "x"</parameter>\n<parameter name="days">3</parameter>\n</invoke>\n'
    '<invoke name="now">\n</invoke>\n</minimax:tool_call>',
    "mistral": f"[TOOL_CALLS]get_weather[ARGS]{WEATHER[1]}[TOOL_CALLS]now[ARGS]{{}}",
    "mistral_json": f'[TOOL_CALLS][{{"name": "get_weather", "arguments": {WEATHER[1]}}}, '
    '{"name": "now", "arguments": {}}]',
}
BOTH = [("get_weather", json.loads(WEATHER[1])), ("now", {})]


def tool(name, properties=None, strict=False, **schema):
    parameters = None if properties is None else {"type": "object", "properties": properties, **schema}
    function = {"name": name, "description": "A tool.", **({"parameters": parameters} if parameters else {})}
    return Tool(name, parameters, strict, {"type": "function", "function": function})


TOOLS = (tool("get_weather", {"city": {"type": "string"}, "days": {"type": "integer"}}, required=["city"]), tool("now"))


def real_template(name):
    if not (path := CONFIGS / name / "chat_template.jinja").exists():
        pytest.skip("Other models' templates are not beside the checkout.")
    # This copy of Kimi's queues ids in a list, which no sandbox allows. The release prints the ids that it is given.
    source = path.read_text().replace("tool_response_queue.ids.append(formatted_id)", "none")
    return source.replace("{{ formatted_id }}", "{{ tool_call.id }}")


@cache
def byte_tokenizer(spelling="added"):
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({piece: i for i, piece in enumerate(alphabet)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(["<eos>", "<pad>"])
    if spelling != "spelled":
        (backend.add_special_tokens if spelling == "special" else backend.add_tokens)(MARKERS)
    return Tokenizer(backend, {})


@cache
def dialect(
    tools=None, reasoning=None, spelling="added", template="{{ tools }}", architecture="LlamaForCausalLM", **flags
):
    tokenizer = byte_tokenizer(spelling)
    spec = parse_model_spec(GLM_5 | {"architectures": [architecture], "vocab_size": 256 + len(tokenizer.added_tokens)})
    settings = Settings(model="test", tool_call_parser=tools, reasoning_parser=reasoning, **flags)
    return Dialect(tokenizer, template and ChatTemplate(template, "a test", {"bos_token": ""}), spec, [EOS], settings)


def parse(plan, pieces):
    """The joined reply and the parser, after a feed for each piece."""
    parser = plan.new_parser()
    return join([*(parser.feed([piece]) for piece in pieces), parser.feed([], "")]), parser


def parse_however_cut(plan, text):
    """The reply and whether it counts as calls, which no cut may change."""

    def outcome(pieces):
        parsed, parser = parse(plan, pieces)
        return parsed, parser.called

    whole = outcome([text])
    assert outcome(text) == whole
    assert all(outcome([text[:cut], text[cut:]]) == whole for cut in range(0, len(text), 1 + len(text) // 16))
    return whole


def parse_tokens(plan, tokenizer, token_ids, stops=(), skip_special_tokens=True):
    detokenizer = Detokenizer(tokenizer, stops, skip_special_tokens=skip_special_tokens, marker_ids=plan.marker_ids)
    texts = [detokenizer.push(token) for token in token_ids if not detokenizer.stopped]
    parser = plan.new_parser()
    return join([parser.feed(texts, detokenizer.finish())]), parser


def calls_of(parsed):
    return [(call.name, json.loads(call.arguments)) for call in parsed.calls]


def nested(depth, core):
    return {"type": "array", "items": nested(depth - 1, core)} if depth else core


def chain(length, depth):
    links = {str(i): nested(depth, {"$ref": f"#/$defs/{i + 1}"}) for i in range(length)}
    return {"$ref": "#/$defs/0", "$defs": {**links, str(length): {}}}


def built(model, *arguments, **options):
    """The plan's grammar, built in this process."""
    return model.grammars.build(model.plan(*arguments, **options).grammar)


def matcher(model, plan):
    return LLMatcher(model.grammars.tokens(), model.grammars.build(plan.grammar), log_level=0)


def accepts(model, plan, text, spelling="added"):
    """Whether the masks would let a model write the text and end."""
    follower = matcher(model, plan)
    for token in [*byte_tokenizer(spelling).encode(text, False), EOS]:
        if not follower.compute_logit_bias()[token]:
            return False
        follower.consume_token(token)
    return not follower.is_error()
