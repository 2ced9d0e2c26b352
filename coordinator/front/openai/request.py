"""Reading the body of /v1/completions and /v1/chat/completions."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

from shardline.contracts.sampling import MAX_TOP_LOGPROBS
from shardline.coordinator.front.chat_prompt import read_chat_prompt
from shardline.coordinator.front.fields import Fields, brief, invalid
from shardline.coordinator.front.json_text import parse_json
from shardline.coordinator.front.request import GenerationRequest, read_plain_prompts, read_request
from shardline.errors import InvalidRequestError

log = logging.getLogger(__name__)

_COMPLETION_MAX_TOKENS = 16  # OpenAI's default.
_MAX_LOGGED_FIELDS = 100

# Fields of OpenAI and vLLM that would change the result, each with the values at which it does not.
UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "use_beam_search": (False,),
    "length_penalty": (1,),
    "suffix": ("",),
    "prompt_embeds": (),
    "truncate_prompt_tokens": (),
    "functions": ([],),
    "function_call": ("none", "auto"),
    "web_search_options": (),
    "structural_tag": (),
    "guided_grammar": (),
    "guided_whitespace_pattern": (),
    "moderation": (),
    "allowed_token_ids": (),
    "bad_words": ([],),
    "logits_processors": ([],),
    "modalities": (["text"],),
    "audio": (),
    "verbosity": ("medium",),
    "chat_template": (),
    "documents": ([],),
    "include_stop_str_in_output": (False,),
}
_NOT_FOR_CHAT = {"echo": (False,)}
_ONLY_FOR_CHAT: dict[str, tuple[Any, ...]] = {
    "tools": ([],),
    "tool_choice": ("none", "auto"),
    "continue_final_message": (False,),
    "reasoning_effort": (),
}

# Known fields that have no bearing on the result.
IGNORED = frozenset(
    (
        "guided_decoding_backend",
        "metadata",
        "prediction",
        "prompt_cache_key",
        "prompt_cache_options",
        "prompt_cache_retention",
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
    return_tokens_as_token_ids: bool
    unknown_fields: list[str]


def open_body(body: bytes, model_names: Sequence[str]) -> tuple[Fields, str]:
    """A request's fields, and the model that it names."""
    fields = Fields(parse_json(body, "The request body"))
    model = fields.typed("model", str) or model_names[0]
    check_model(model, model_names)
    return fields, model


def read_openai_request(body: bytes, chat: bool, model_names: Sequence[str]) -> OpenAIRequest:
    fields, model = open_body(body, model_names)
    fields.refuse(UNSUPPORTED)
    fields.refuse(_NOT_FOR_CHAT if chat else _ONLY_FOR_CHAT)
    if chat:
        _translate_chat_logprobs(fields)
        generation = read_request([read_chat_prompt(fields)], fields)
    else:
        generation = read_request(read_plain_prompts(fields), fields, _COMPLETION_MAX_TOKENS)
    if (best_of := fields.integer("best_of", 1)) not in (None, 1, generation.n):
        raise invalid("best_of", best_of, "the same as 'n': choosing among replies is not supported")
    stream_options = fields.inner("stream_options")
    include_usage = stream_options.flag("include_usage", False)
    return OpenAIRequest(
        generation,
        model,
        stream=fields.flag("stream", False),
        include_usage=include_usage,
        continuous_usage=stream_options.flag("continuous_usage_stats", False) and include_usage,
        return_token_ids=fields.flag("return_token_ids", False),
        return_tokens_as_token_ids=fields.flag("return_tokens_as_token_ids", False),
        unknown_fields=list(islice((name for name in fields.unread if name not in IGNORED), _MAX_LOGGED_FIELDS)),
    )


def check_model(model: str, model_names: Sequence[str]) -> None:
    if model not in model_names:
        served = ", ".join(map(repr, model_names))
        raise UnknownModelError(f"The model {brief(model)} does not exist here; use {served}.", "model")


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
