"""The one request type that every API builds, checked as far as it can be without knowing the model."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from shardline.coordinator.api.fields import Fields, brief, invalid
from shardline.errors import InvalidRequestError
from shardline.sampling import MAX_STOP_TOKENS, MAX_TOP_LOGPROBS

MAX_STOP_STRINGS = 256
MAX_STOP_LENGTH = 1024
MAX_LOGIT_BIASES = 1024
ROLES = ("system", "developer", "user", "assistant")


@dataclass(frozen=True, slots=True)
class TextPrompt:
    text: str
    add_special_tokens: bool


@dataclass(frozen=True, slots=True)
class ChatPrompt:
    messages: list[dict[str, str]]
    template_variables: dict[str, Any]
    add_special_tokens: bool


Prompt = TextPrompt | ChatPrompt | list[int]


@dataclass(frozen=True, slots=True, kw_only=True)
class GenerationRequest:
    prompt: Prompt
    max_tokens: int | None
    max_tokens_field: str  # Which of its two names the client used.
    default_max_tokens: int | None  # Unlike max_tokens, this shrinks to fit. None is the whole context.
    min_tokens: int
    seed: int | None
    distribution: Mapping[str, float]  # See read_distribution.
    presence_penalty: float
    frequency_penalty: float
    logit_bias: Mapping[int, float]
    stop: list[str]
    stop_token_ids: list[int]
    ignore_eos: bool
    logprobs: int | None
    skip_special_tokens: bool
    detokenize: bool


def read_request(prompt: Prompt, fields: Fields, default_max_tokens: int | None = None) -> GenerationRequest:
    max_tokens = fields.integer("max_tokens", 1)
    max_completion_tokens = fields.integer("max_completion_tokens", 1)
    seed = fields.integer("seed", -(2**63), 2**64 - 1)
    return GenerationRequest(
        prompt=prompt,
        max_tokens=max_completion_tokens or max_tokens,
        max_tokens_field="max_completion_tokens" if max_completion_tokens else "max_tokens",
        default_max_tokens=default_max_tokens,
        min_tokens=fields.integer("min_tokens", 0) or 0,
        seed=None if seed is None or seed == -1 else seed % 2**64,  # Clients of vLLM send -1 for "any".
        distribution=read_distribution(fields),
        presence_penalty=fields.number("presence_penalty", -2, 2) or 0.0,
        frequency_penalty=fields.number("frequency_penalty", -2, 2) or 0.0,
        logit_bias=_read_logit_bias(fields),
        stop=_read_stop(fields),
        stop_token_ids=_read_stop_token_ids(fields),
        ignore_eos=fields.flag("ignore_eos", False),
        logprobs=fields.integer("logprobs", 0, MAX_TOP_LOGPROBS),
        skip_special_tokens=fields.flag("skip_special_tokens", True),
        detokenize=fields.flag("detokenize", True),
    )


def read_distribution(fields: Fields) -> dict[str, float]:
    """Those given of the options for which generation_config.json may hold a default.

    The bounds keep logits finite in float32 once they are scaled.
    """
    values = {
        "temperature": fields.number("temperature", 0, 1000),
        "top_k": fields.integer("top_k", -1),
        "top_p": fields.number("top_p", 0, 1),
        "min_p": fields.number("min_p", 0, 1),
        "repetition_penalty": fields.number("repetition_penalty", 0.001, 1000),
    }
    return {name: value for name, value in values.items() if value is not None}


def read_plain_prompt(fields: Fields) -> TextPrompt | list[int]:
    prompt = fields.raw("prompt")
    add_special_tokens = fields.flag("add_special_tokens", True)
    if isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list):
        if len(prompt) > 1:
            raise InvalidRequestError(
                f"'prompt' is a list of {len(prompt)} prompts, which is not supported. Send one a request.",
                "prompt",
            )
        prompt = prompt[0]
    if isinstance(prompt, str):
        return TextPrompt(prompt, add_special_tokens)
    if isinstance(prompt, list) and _all_integers(prompt):
        return prompt
    raise invalid("prompt", prompt, "a string or a list of token ids")


def read_chat_prompt(fields: Fields) -> ChatPrompt:
    messages = fields.raw("messages")
    if not isinstance(messages, list) or not messages:
        raise invalid("messages", messages, "a list of at least one message")
    variables = Fields(fields.typed("chat_template_kwargs", dict) or {}).unread
    for name in ("messages", "tools", "chat_template", "continue_final_message"):
        if variables.get(name):
            raise InvalidRequestError(f"'chat_template_kwargs' may not set '{name}'.", "chat_template_kwargs")
    return ChatPrompt(
        [_read_message(message, f"messages[{index}]") for index, message in enumerate(messages)],
        {"add_generation_prompt": fields.flag("add_generation_prompt", True), **variables},
        fields.flag("add_special_tokens", False),
    )


def _read_message(value: object, where: str) -> dict[str, str]:
    if not isinstance(value, dict):
        raise invalid(where, value, "an object with a role and content")
    fields = Fields(value, f"{where}.")
    role, content = fields.raw("role"), fields.raw("content")
    if role not in ROLES:
        raise invalid(f"{where}.role", role, f"one of {', '.join(ROLES)}")
    for name in ("tool_calls", "function_call", "audio"):
        if fields.raw(name):
            raise InvalidRequestError(f"'{where}.{name}' is not supported. Leave it out.", f"{where}.{name}")
    if isinstance(content, list):
        content = "\n".join(_read_part(part, f"{where}.content[{i}]") for i, part in enumerate(content))
    elif content is None and role == "assistant":
        content = ""
    elif not isinstance(content, str):
        raise invalid(f"{where}.content", content, "a string or a list of text parts")
    extras = {name: text for name in ("name", "reasoning_content") if (text := fields.typed(name, str))}
    return {"role": role, "content": content, **extras}


def _read_part(part: object, where: str) -> str:
    if not isinstance(part, dict):
        raise invalid(where, part, 'an object such as {"type": "text", "text": "Hello"}')
    if part.get("type") != "text":
        raise invalid(f"{where}.type", part.get("type"), "'text': images, audio and files are not supported")
    text = part.get("text")
    if not isinstance(text, str):
        raise invalid(f"{where}.text", text, "a string")
    return text


def _read_stop(fields: Fields) -> list[str]:
    value = fields.raw("stop")
    stops = [] if value is None else [value] if isinstance(value, str) else value
    if not (
        isinstance(stops, list)
        and len(stops) <= MAX_STOP_STRINGS
        and all(isinstance(stop, str) and len(stop) <= MAX_STOP_LENGTH for stop in stops)
    ):
        limits = f"up to {MAX_STOP_STRINGS} strings, each of up to {MAX_STOP_LENGTH} characters"
        raise invalid("stop", value, f"a string or a list of {limits}")
    return [stop for stop in stops if stop]


def _read_stop_token_ids(fields: Fields) -> list[int]:
    token_ids = fields.typed("stop_token_ids", list) or []
    if len(token_ids) > MAX_STOP_TOKENS or not _all_integers(token_ids):
        raise invalid("stop_token_ids", token_ids, f"a list of up to {MAX_STOP_TOKENS} token ids")
    return token_ids


def _read_logit_bias(fields: Fields) -> dict[int, float]:
    given = Fields(fields.typed("logit_bias", dict) or {}).unread
    if len(given) > MAX_LOGIT_BIASES:
        raise InvalidRequestError(
            f"'logit_bias' has {len(given)} entries; the limit is {MAX_LOGIT_BIASES}.", "logit_bias"
        )
    biases = {}
    for key, bias in given.items():
        is_token_id = str(key).isdecimal() and len(str(key)) <= 10
        if not is_token_id or type(bias) not in (int, float) or not -100 <= bias <= 100:
            raise InvalidRequestError(
                f"'logit_bias' maps {brief(key)} to {brief(bias)}; it must map token ids to numbers from -100 to 100.",
                "logit_bias",
            )
        biases[int(key)] = float(bias)
    return biases


def _all_integers(values: list[Any]) -> bool:
    return set(map(type, values)) <= {int}
