"""The values of --tool-call-parser and --reasoning-parser, each mapped to the syntax that it means."""

from collections.abc import Mapping
from difflib import get_close_matches

from shardline.errors import ConfigError

OFF = "none"
HARMONY = "harmony"  # gpt-oss's format, which covers both reasoning and calls.

TOOL_PARSERS = {
    "hermes": "hermes",
    "qwen3_coder": "qwen3_coder",
    "qwen3_xml": "qwen3_coder",
    "llama3_json": "llama3_json",
    "llama4_json": "llama3_json",
    "glm45": "glm45",
    "glm47": "glm47",
    "deepseek_v3": "deepseek_v3",
    "deepseek_v31": "deepseek_v31",
    "deepseek_v32": "deepseek_v32",
    "gemma4": "gemma4",
    "kimi_k2": "kimi_k2",
    "minimax_m2": "minimax_m2",
    "mistral": "mistral",
    "mistral_json": "mistral_json",
    "openai": HARMONY,
    OFF: OFF,
}
REASONING_PARSERS = {
    "qwen3": "qwen3",
    "deepseek_r1": "deepseek_r1",
    "deepseek_v3": "deepseek_v3",
    "glm45": "glm45",
    "glm47": "glm45",
    "gemma4": "gemma4",
    "kimi_k2": "kimi_k2",
    "minimax_m2": "minimax_m2",
    "minimax_m2_append_think": "minimax_m2",
    "mistral": "mistral",
    "openai_gptoss": HARMONY,
    OFF: OFF,
}


def check_name(names: Mapping[str, str], flag: str, given: str) -> str:
    if given in names:
        return given
    guess = "".join(f" Did you mean {name}?" for name in get_close_matches(given.lower(), names, 1))
    raise ConfigError(
        f"{flag} {given!r} is not supported.{guess} Choose from {', '.join(names)}, "
        "or leave the flag out to have it picked from the chat template."
    )
