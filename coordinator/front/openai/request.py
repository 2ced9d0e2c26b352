"""OpenAI's request bodies, and vLLM's for tokenising."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Annotated, Any, ClassVar

from pydantic import Field

from shardline.coordinator.front.chat_prompt import ChatFields, read_chat_prompt
from shardline.coordinator.front.fields import RequestModel, brief, invalid, must_be, up_to
from shardline.coordinator.front.json_text import parse_json
from shardline.coordinator.front.limits import MAX_CHOICES
from shardline.coordinator.front.output_format import FormatFields
from shardline.coordinator.front.request import (
    GenerationOptions,
    GenerationRequest,
    LogprobCount,
    Prompt,
    TextPrompt,
    TokenIds,
    read_request,
)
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
    "guided_whitespace_pattern": (),
    "moderation": (),
    "logits_processors": ([],),
    "modalities": (["text"],),
    "audio": (),
    "verbosity": ("medium",),
    "chat_template": (),
    "documents": ([],),
}

# Known fields that have no bearing on the result.
IGNORED = {"user", "metadata", "store", "service_tier", "safety_identifier", "prediction", "request_id"}
IGNORED |= {"prompt_cache_key", "prompt_cache_options", "prompt_cache_retention", "guided_decoding_backend"}


class UnknownModelError(InvalidRequestError):
    """The request names a model that this server does not serve."""


class ModelField(RequestModel):
    model: str = ""


class StreamOptions(RequestModel):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class ReplyFields(ModelField):
    unsupported = UNSUPPORTED

    best_of: int = Field(1, ge=1)
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False


class ChatLogprobs(RequestModel):
    """Chat has a flag and a count where the other APIs have just the count."""

    unsupported: ClassVar = {"echo": (False,)}

    logprobs: bool = False
    top_logprobs: LogprobCount = 0


class CompletionPrompt(RequestModel):
    unsupported: ClassVar = {
        "tools": ([],),
        "tool_choice": ("none", "auto"),
        "continue_final_message": (False,),
        "reasoning_effort": (),
    }

    prompt: Annotated[
        str | TokenIds | Annotated[list[str | TokenIds], up_to(MAX_CHOICES)],
        must_be(f"a string or a list of token ids, or a list of up to {MAX_CHOICES} of those"),
    ]
    add_special_tokens: bool = True


class TokenizeFields(ModelField):
    return_token_strs: bool = False


class TokenizeText(TokenizeFields):
    prompt: str
    add_special_tokens: bool = True


class TokenizeChat(TokenizeFields):
    unsupported: ClassVar = {"chat_template": ()}


class DetokenizeRequest(ModelField):
    tokens: Annotated[TokenIds, must_be("a list of token ids")]


# The models that together read a body. They are read apart, so that a reply does not keep the messages alive.
CHAT_MODELS = (ChatLogprobs, ChatFields, GenerationOptions, FormatFields, ReplyFields)
COMPLETION_MODELS = (CompletionPrompt, GenerationOptions, FormatFields, ReplyFields)
_KNOWN = {
    chat: IGNORED.union(*({*model.model_fields, *model.unsupported} for model in models))
    for chat, models in ((True, CHAT_MODELS), (False, COMPLETION_MODELS))
}


@dataclass(frozen=True, slots=True)
class OpenAIRequest:
    generation: GenerationRequest
    model: str
    reply: ReplyFields
    unknown_fields: list[str]


def open_body(body: bytes, model_names: Sequence[str]) -> dict[str, Any]:
    """A request's fields, if the model that it names is served."""
    values = parse_json(body, "The request body")
    if (model := values.get("model")) and isinstance(model, str):
        check_model(model, model_names)
    return values


def read_openai_request(body: bytes, chat: bool, model_names: Sequence[str]) -> OpenAIRequest:
    values = open_body(body, model_names)
    reply = ReplyFields.read(values)
    generation = _read_chat(values) if chat else _read_completion(values)
    if reply.best_of not in (1, generation.n):
        raise invalid("best_of", reply.best_of, "the same as 'n': choosing among replies is not supported")
    return OpenAIRequest(generation, reply.model or model_names[0], reply, unknown_fields(values, _KNOWN[chat]))


def unknown_fields(values: dict[str, Any], known: set[str]) -> list[str]:
    unknown = (name for name, value in values.items() if name not in known and value is not None)
    return list(islice(unknown, _MAX_LOGGED_FIELDS))


def _read_chat(values: dict[str, Any]) -> GenerationRequest:
    asked = ChatLogprobs.read(values)
    if asked.top_logprobs and not asked.logprobs:
        raise InvalidRequestError("'top_logprobs' needs 'logprobs' to be true.", "top_logprobs")
    translated = {"logprobs": asked.top_logprobs if asked.logprobs else None}
    return read_request([read_chat_prompt(values)], values | translated)


def _read_completion(values: dict[str, Any]) -> GenerationRequest:
    given = CompletionPrompt.read(values)
    is_batch = isinstance(given.prompt, list) and given.prompt and not isinstance(given.prompt[0], int)
    batch: Any = given.prompt if is_batch else [given.prompt]
    prompts: list[Prompt] = [TextPrompt(p, given.add_special_tokens) if isinstance(p, str) else p for p in batch]
    return read_request(prompts, values, _COMPLETION_MAX_TOKENS)


def check_model(model: str, model_names: Sequence[str]) -> None:
    if model not in model_names:
        served = ", ".join(map(repr, model_names))
        raise UnknownModelError(f"The model {brief(model)} does not exist here; use {served}.", "model")


class UnknownFieldLog:
    """Mentions each unknown field once, and only so many, since clients choose the names."""

    def __init__(self, line: str = "Ignoring the unknown request field %s.") -> None:
        self._line = line
        self._mentioned: set[str] = set()

    def note(self, names: Iterable[str]) -> None:
        for name in map(brief, names):
            if name not in self._mentioned and len(self._mentioned) < _MAX_LOGGED_FIELDS:
                self._mentioned.add(name)
                log.warning(self._line, name)
