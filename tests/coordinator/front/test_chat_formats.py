"""Checkpoints in other chat formats, from their files to the `openai` client."""

import json

import pytest

from shardline.coordinator.front.served_model import ServedModel
from shardline.models.families import parse_model_spec
from tests.configs import GLM_5
from tests.coordinator.front.scripted import HELLO, ScriptedEngine, Server, listening, settings
from tests.coordinator.front.text.dialects import TOOLS, TWO_CALLS, byte_tokenizer

TOKENIZER = byte_tokenizer("special")
HARMONY_CALL = '<|channel|>commentary to=functions.get_weather<|message|>{"city": "Oslo"}'


def load(folder, template=None, architecture="LlamaForCausalLM"):
    (folder / "tokenizer.json").write_bytes(TOKENIZER.definition)
    if template:
        (folder / "chat_template.json").write_text(json.dumps({"chat_template": template}))
    spec = parse_model_spec(GLM_5 | {"architectures": [architecture], "vocab_size": 512, "eos_token_id": 256})
    return ServedModel.load(folder, spec, settings())


@pytest.mark.parametrize(
    ("markers", "reply", "id_start"),
    [
        ("<|channel|><|message|><|call|>", f"{HARMONY_CALL}<|call|>", "call_"),
        ("<|tool_call_argument_begin|>", f"{TWO_CALLS['kimi_k2']}<eos>", "functions.get_weather:0"),
    ],
)
async def test_a_call_ends_at_the_templates_stop_token_and_keeps_its_id(tmp_path, markers, reply, id_start):
    async with listening(settings()) as front:
        front.service.start(load(tmp_path, markers + "{{ tools }}"), engine := ScriptedEngine())
        engine.script = TOKENIZER.encode(f"{reply}More.<eos>", False)
        async with Server(front, engine).openai_client(strict=True) as client:
            tools = [tool.definition for tool in TOOLS]
            (choice,) = (await client.chat.completions.create(model="smol", messages=HELLO, tools=tools)).choices
    call = choice.message.tool_calls[0]
    assert (choice.finish_reason, call.function.name) == ("tool_calls", "get_weather")
    assert call.id.startswith(id_start) and not choice.message.content


def test_deepseek_v32_chats_without_a_template_of_its_own(tmp_path):
    assert load(tmp_path).template is None
    assert load(tmp_path, architecture="DeepseekV32ForCausalLM").dialect.render(HELLO, {}).endswith("</think>")
