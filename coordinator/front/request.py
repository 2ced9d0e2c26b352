"""The one request type that every API builds, checked as far as it can be without knowing the model."""

from array import array
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

from shardline.contracts.sampling import MAX_STOP_TOKENS, MAX_TOP_LOGPROBS
from shardline.coordinator.front.chat_prompt import ChatPrompt
from shardline.coordinator.front.fields import Fields, brief, check_text, check_tree, invalid
from shardline.coordinator.front.limits import (
    MAX_CACHE_SALT_LENGTH,
    MAX_CHOICES,
    MAX_LOGIT_BIASES,
    MAX_N,
    MAX_PRIORITY,
    MAX_STOP_LENGTH,
    MAX_STOP_STRINGS,
)
from shardline.coordinator.front.output_format import read_output_format
from shardline.coordinator.front.text.reply_options import OutputFormat
from shardline.errors import InvalidRequestError


@dataclass(frozen=True, slots=True)
class TextPrompt:
    text: str
    add_special_tokens: bool


Prompt: TypeAlias = "TextPrompt | ChatPrompt | list[int] | array[int]"


@dataclass(frozen=True, slots=True, kw_only=True)
class GenerationRequest:
    prompts: list[Prompt]
    n: int  # Choices for each prompt.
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
    prompt_logprobs: int | None
    echo: bool
    skip_special_tokens: bool
    detokenize: bool
    include_reasoning: bool
    output_format: OutputFormat | None
    priority: int
    cache_salt: str

    @property
    def is_laborious(self) -> bool:
        """Whether preparing it may take long, however few its bytes."""
        has_tools = isinstance(self.prompts[0], ChatPrompt) and bool(self.prompts[0].tool_use.tools)
        return has_tools or self.output_format is not None or len(self.prompts) * self.n > 1


def read_request(prompts: list[Prompt], fields: Fields, default_max_tokens: int | None = None) -> GenerationRequest:
    echo, prompt_logprobs = fields.flag("echo", False), fields.integer("prompt_logprobs", 0, MAX_TOP_LOGPROBS)
    least = 0 if echo or prompt_logprobs is not None else 1  # Otherwise there would be nothing to return.
    max_tokens = fields.integer("max_tokens", least)
    max_completion_tokens = fields.integer("max_completion_tokens", least)
    seed = fields.integer("seed", -(2**63), 2**64 - 1)
    n = fields.integer("n", 1, MAX_N) or 1
    if len(prompts) * n > MAX_CHOICES:
        message = f"'n' is {n} for each of {len(prompts)} prompts; the limit is {MAX_CHOICES} choices in all."
        raise InvalidRequestError(message, "n")
    return GenerationRequest(
        prompts=prompts,
        n=n,
        max_tokens=max_tokens if max_completion_tokens is None else max_completion_tokens,
        max_tokens_field="max_tokens" if max_completion_tokens is None else "max_completion_tokens",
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
        prompt_logprobs=prompt_logprobs,
        echo=echo,
        include_reasoning=fields.flag("include_reasoning", True),
        output_format=read_output_format(fields),
        priority=fields.integer("priority", -MAX_PRIORITY - 1, MAX_PRIORITY) or 0,
        cache_salt=_read_cache_salt(fields),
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


def read_plain_prompts(fields: Fields) -> list[Prompt]:
    value = fields.raw("prompt")
    add_special_tokens = fields.flag("add_special_tokens", True)
    prompts = value if isinstance(value, list) and value and isinstance(value[0], str | list) else [value]
    if len(prompts) > MAX_CHOICES:
        raise InvalidRequestError(f"'prompt' is a list of {len(prompts)}; the limit is {MAX_CHOICES}.", "prompt")
    return [
        TextPrompt(check_text("prompt", prompt), add_special_tokens)
        if isinstance(prompt, str)
        else read_token_ids("prompt", prompt, "a string or a list of token ids, or a list of those")
        for prompt in prompts
    ]


def read_token_ids(name: str, value: object, requirement: str = "a list of token ids") -> list[int]:
    if not isinstance(value, list) or not _all_integers(value):
        raise invalid(name, value, requirement)
    return value


def _read_cache_salt(fields: Fields) -> str:
    salt = fields.typed("cache_salt", str) or ""
    if len(salt) > MAX_CACHE_SALT_LENGTH:
        message = f"'cache_salt' has {len(salt)} characters; the limit is {MAX_CACHE_SALT_LENGTH}. Send a hash of it."
        raise InvalidRequestError(message, "cache_salt")
    return salt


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
    check_tree("stop", stops)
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
    return all(type(value) is int for value in values)  # In Python, so that a thread gives up the GIL.
