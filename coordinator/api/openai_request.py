"""Reading the body of /v1/completions and /v1/chat/completions."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

from shardline.coordinator.api.fields import Fields, brief, parse_json
from shardline.coordinator.api.request import (
    GenerationRequest,
    read_chat_prompt,
    read_plain_prompt,
    read_request,
)
from shardline.errors import InvalidRequestError
from shardline.sampling import MAX_TOP_LOGPROBS

log = logging.getLogger(__name__)

_COMPLETION_MAX_TOKENS = 16  # OpenAI's default.
_MAX_LOGGED_FIELDS = 100

# Fields of OpenAI and vLLM that would change the result, each with the values at which it does not.
UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "n": (1,),
    "best_of": (1,),
    "use_beam_search": (False,),
    "length_penalty": (1,),
    "echo": (False,),
    "suffix": ("",),
    "prompt_logprobs": (),
    "prompt_embeds": (),
    "truncate_prompt_tokens": (),
    "tools": ([],),
    "tool_choice": ("none", "auto"),
    "functions": ([],),
    "function_call": ("none", "auto"),
    "web_search_options": (),
    "response_format": ({"type": "text"},),
    "structured_outputs": (),
    "structural_tag": (),
    "guided_json": (),
    "guided_regex": (),
    "guided_choice": (),
    "guided_grammar": (),
    "allowed_token_ids": (),
    "bad_words": ([],),
    "logits_processors": ([],),
    "modalities": (["text"],),
    "audio": (),
    "reasoning_effort": (),
    "verbosity": ("medium",),
    "chat_template": (),
    "documents": ([],),
    "continue_final_message": (False,),
    "include_stop_str_in_output": (False,),
    "return_tokens_as_token_ids": (False,),
    "priority": (0,),
    "cache_salt": (),
}

# Known fields that have no bearing on the result.
_IGNORED = frozenset(
    (
        "metadata",
        "parallel_tool_calls",
        "prediction",
        "prompt_cache_key",
        "request_id",
        "safety_identifier",
        "service_tier",
        "store",
        "user",
    )
)


class UnknownModelError(InvalidRequestError):
    """The request names a model that this server does not serve."""


@dataclass(frozen=True, slots=True)
class OpenAIRequest:
    generation: GenerationRequest
    model: str
    stream: bool
    include_usage: bool
    continuous_usage: bool
    return_token_ids: bool
    unknown_fields: list[str]


def read_openai_request(body: bytes, chat: bool, model_names: Sequence[str]) -> OpenAIRequest:
    fields = Fields(parse_json(body, "The request body"))
    model = fields.typed("model", str) or model_names[0]
    check_model(model, model_names)
    _refuse_unsupported(fields)
    if chat:
        _translate_chat_logprobs(fields)
        generation = read_request(read_chat_prompt(fields), fields)
    else:
        generation = read_request(read_plain_prompt(fields), fields, _COMPLETION_MAX_TOKENS)
    stream_options = Fields(fields.typed("stream_options", dict) or {}, "stream_options.")
    return OpenAIRequest(
        generation,
        model,
        stream=fields.flag("stream", False),
        include_usage=stream_options.flag("include_usage", False),
        continuous_usage=stream_options.flag("continuous_usage_stats", False),
        return_token_ids=fields.flag("return_token_ids", False),
        unknown_fields=list(islice(fields.unread.keys() - _IGNORED, _MAX_LOGGED_FIELDS)),
    )


def check_model(model: str, model_names: Sequence[str]) -> None:
    if model not in model_names:
        served = ", ".join(map(repr, model_names))
        raise UnknownModelError(f"The model {brief(model)} does not exist here; use {served}.", "model")


def _refuse_unsupported(fields: Fields) -> None:
    for name, harmless in UNSUPPORTED.items():
        value = fields.raw(name)
        if value is not None and value not in harmless:
            raise InvalidRequestError(f"'{name}' is {brief(value)}, which is not supported. Leave it out.", name)


def _translate_chat_logprobs(fields: Fields) -> None:
    """Chat has a flag and a count where the other APIs have just the count."""
    wanted, count = fields.flag("logprobs", False), fields.integer("top_logprobs", 0, MAX_TOP_LOGPROBS)
    if wanted:
        fields.unread["logprobs"] = count or 0
    elif count:
        raise InvalidRequestError("'top_logprobs' needs 'logprobs' to be true.", "top_logprobs")


class UnknownFieldLog:
    """Mentions each unknown field once, and only so many, since clients choose the names."""

    def __init__(self) -> None:
        self._mentioned: set[str] = set()

    def note(self, names: Iterable[str]) -> None:
        for name in map(brief, names):
            if name not in self._mentioned and len(self._mentioned) < _MAX_LOGGED_FIELDS:
                self._mentioned.add(name)
                log.warning("Ignoring the unknown request field %s.", name)
