"""vLLM's published command for GLM-5, with one word changed, and the official client."""

import json

import openai
import pytest
import tokenizers

from tests.checkpoints import save_random_checkpoint
from tests.serving import serve

FLAGS = (
    "--tensor-parallel-size 8 --speculative-config.method mtp --speculative-config.num_speculative_tokens 1 "
    "--tool-call-parser glm47 --reasoning-parser glm45 --enable-auto-tool-choice --served-model-name glm-5-fp8 --port 0"
)
TEMPLATE = """[gMASK]{% for tool in tools or [] %}<|system|>{{ tool.function | tojson }}{% endfor %}
{%- for message in messages %}<|{{ 'observation' if message.role == 'tool' else message.role }}|>{{ message.content }}
{%- for call in message.tool_calls or [] %}<tool_call>{{ call.function.name }}
{%- for key, value in call.function.arguments.items() %}<arg_key>{{ key }}</arg_key><arg_value>{{ value }}</arg_value>
{%- endfor %}</tool_call>{% endfor %}{% endfor %}<|assistant|><think>"""
ARGUMENTS = {"city": {"enum": ["Oslo", "Lima"]}, "days": {"type": "integer", "minimum": 1, "maximum": 7}}
SCHEMA = {"type": "object", "properties": ARGUMENTS, "required": [*ARGUMENTS], "additionalProperties": False}


def save_glm(folder):
    """A small random GLM-5 with a draft head, over single bytes and GLM's markers. Returns its tokenizer."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({piece: i for i, piece in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(["[gMASK]", "<|system|>", "<|user|>", "<|assistant|>", "<|observation|>"])
    tokenizer.add_tokens(
        [f"<{end}{tag}>" for tag in ("think", "tool_call", "arg_key", "arg_value") for end in ("", "/")]
    )
    ends = [tokenizer.token_to_id(role) for role in ("<|user|>", "<|observation|>")]
    shape = {"vocab_size": tokenizer.get_vocab_size(), "max_position_embeddings": 1024, "eos_token_id": ends}
    save_random_checkpoint(folder, "glm_moe_dsa", draft=True, **shape)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return tokenizer


@pytest.mark.full
def test_glm_5_on_eight_workers_reasons_and_calls_a_tool(tmp_path):
    tokenizer = save_glm(tmp_path / "glm")
    request = {
        "model": "glm-5-fp8",
        "messages": [{"role": "user", "content": "Will it rain?"}],
        "tools": [{"type": "function", "function": {"name": "forecast", "parameters": SCHEMA}}],
        "tool_choice": {"type": "function", "function": {"name": "forecast"}},
        "logit_bias": {tokenizer.token_to_id("</think>"): 3},  # Random weights would reason for long.
        "seed": 1,
        "max_tokens": 200,
    }
    with serve("glm", *FLAGS.split(), cwd=tmp_path) as server:
        assert len(server.workers()) == 8
        client = openai.OpenAI(base_url=f"{server.http_url}/v1", api_key="none", max_retries=0)
        reply = client.chat.completions.create(**request)
        message, [call] = reply.choices[0].message, reply.choices[0].message.tool_calls
        arguments = json.loads(call.function.arguments)
        assert (call.function.name, arguments.keys()) == ("forecast", ARGUMENTS.keys())
        assert arguments["city"] in ("Oslo", "Lima") and arguments["days"] in range(1, 8)
        assert message.reasoning and not message.content
        assert 0 < reply.usage.completion_tokens_details.reasoning_tokens < reply.usage.completion_tokens

        deltas = [chunk.choices[0].delta for chunk in client.chat.completions.create(**request, stream=True)]
        streamed = "".join(part.function.arguments or "" for delta in deltas for part in delta.tool_calls or ())
        assert streamed == call.function.arguments

        turns = [*request["messages"], message, {"role": "tool", "tool_call_id": call.id, "content": "Rain."}]
        answer = client.chat.completions.create(**request | {"messages": turns, "tool_choice": "none", "max_tokens": 2})
        assert answer.usage.completion_tokens and not answer.choices[0].message.tool_calls
        assert server.metric("draft_tokens_total") > 0
        assert "Ignoring" not in server.log
