"""On a real server, each turn of an agent finds the previous prompt in the prefix cache."""

import json
import urllib.request

import pytest

from shardline.batch.answers import token_counts
from tests.checkpoints import SMOLLM2
from tests.coordinator.front.agent_turns import BODIES, TURNS
from tests.coordinator.front.scripted import TOOLS_TEMPLATE
from tests.serving import serve

BLOCK_SIZE = 16


def cached_tokens(usage):
    details = usage.get("prompt_tokens_details") or usage.get("input_tokens_details")
    return details["cached_tokens"] if details else usage["cache_read_input_tokens"]


@pytest.mark.full
def test_each_turn_finds_the_previous_prompt():
    flags = ("--dtype", "float32", "--max-model-len", 2048, "--block-size", BLOCK_SIZE)
    with serve(SMOLLM2, *flags, "--chat-template", TOOLS_TEMPLATE) as server:
        for path, body in BODIES.items():
            previous = 0
            for turn in range(TURNS):
                data = json.dumps(body(turn) | {"cache_salt": path}).encode()
                with urllib.request.urlopen(server.http_url + path, data, timeout=240) as response:
                    reply = json.load(response)
                assert previous - BLOCK_SIZE < cached_tokens(reply["usage"]) <= previous, (path, turn)
                previous = token_counts(reply)["prompt_tokens"]
