"""What the checkpoint adds to a request: its token ids, its defaults and its limits."""

import secrets
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from shardline.coordinator.api.fields import Fields, brief, invalid
from shardline.coordinator.api.request import (
    ChatPrompt,
    GenerationRequest,
    Prompt,
    TextPrompt,
    read_distribution,
)
from shardline.coordinator.text.detokenizer import Detokenizer
from shardline.coordinator.text.template import ChatTemplate, load_chat_template
from shardline.coordinator.text.tokenizer import Tokenizer
from shardline.errors import ConfigError, InvalidRequestError
from shardline.files import read_json_object
from shardline.model_spec import ModelSpec, parse_token_ids
from shardline.sampling import MAX_STOP_TOKENS, Sampling
from shardline.settings import Settings

_LEAST_TEMPERATURE = 1e-5  # Dividing logits by less could overflow float32.
_LEAST_TOP_P = 1e-6  # The likeliest token alone has more than this.
_LEAST_MIN_P = 1e-30  # Less excludes nothing that could be drawn, and nears float32's underflow.
_NO_TOKENIZER = "this server runs with --skip-tokenizer-init"


@dataclass(frozen=True, slots=True)
class Job:
    """A request that is ready for the engine."""

    prompt: list[int]
    sampling: Sampling
    detokenizer: Detokenizer | None


@dataclass(frozen=True)
class ServedModel:
    """Its methods may be slow, and may be called from any thread."""

    spec: ModelSpec
    tokenizer: Tokenizer | None
    template: ChatTemplate | None
    eos_token_ids: frozenset[int]
    default_distribution: Mapping[str, float]

    @classmethod
    def load(cls, folder: Path, spec: ModelSpec, settings: Settings) -> Self:
        path = folder / "generation_config.json"
        config = read_json_object(path) if path.exists() else {}
        try:
            distribution = read_distribution(Fields(config))
        except InvalidRequestError as error:
            raise ConfigError(f"In {path}, {error}") from error
        eos = {*spec.eos_token_ids, *parse_token_ids(config.get("eos_token_id"), f"'eos_token_id' in {path}")}
        tokenizer = template = None
        if not settings.skip_tokenizer_init:
            tokenizer = Tokenizer.load(folder)
            template = load_chat_template(folder, settings.chat_template, tokenizer.named_tokens)
            if tokenizer.eos_token_id is not None:
                eos.add(tokenizer.eos_token_id)
        elif settings.chat_template is not None:
            raise ConfigError("--chat-template needs a tokenizer. Leave out it or --skip-tokenizer-init.")
        drawable_eos = frozenset(token_id for token_id in eos if token_id < spec.vocab)
        if len(drawable_eos) > MAX_STOP_TOKENS:
            raise ConfigError(f"{folder} names {len(drawable_eos)} EOS ids; the limit is {MAX_STOP_TOKENS}.")
        return cls(spec, tokenizer, template, drawable_eos, distribution)

    def prepare(self, request: GenerationRequest, context: int) -> Job:
        """`context` is the most tokens that a prompt and its reply may have together."""
        field = _field_of(request.prompt)
        prompt = self.token_ids(request.prompt, context)
        if not prompt:
            raise InvalidRequestError("The prompt is empty; it needs at least one token.", field)
        if len(prompt) >= context:
            raise InvalidRequestError(
                f"The prompt has {len(prompt)} tokens, but the model's maximum context length is {context} "
                f"tokens, reply included. Shorten it to at most {context - 1}.",
                field,
            )
        self._check_vocabulary(field, prompt)
        sampling = self._sampling(request, _max_tokens(request, len(prompt), context))
        return Job(prompt, sampling, self._detokenizer(request))

    def token_ids(self, prompt: Prompt, context: int) -> list[int]:
        if isinstance(prompt, list):
            return prompt
        field = _field_of(prompt)
        if self.tokenizer is None:
            raise InvalidRequestError(f"Send the prompt as token ids: {_NO_TOKENIZER}.", field)
        text = prompt.text if isinstance(prompt, TextPrompt) else self._render(prompt)
        # Megabytes of text take seconds to tokenise, so rule out first what cannot possibly fit.
        if len(text) > context * self.tokenizer.longest_token_length:
            raise InvalidRequestError(
                f"The prompt has {len(text)} characters, but the model's maximum context length is "
                f"{context} tokens. Shorten it.",
                field,
            )
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InvalidRequestError(
                f"'{field}' holds {brief(text[error.start])}, a lone surrogate. Send whole characters.",
                field,
            ) from None
        return self.tokenizer.encode(text, prompt.add_special_tokens)

    def _render(self, prompt: ChatPrompt) -> str:
        if self.template is None:
            raise InvalidRequestError(
                "This model has no chat template. Send a plain prompt, or serve it with --chat-template.",
                "messages",
            )
        return self.template.render(prompt.messages, prompt.template_variables)

    def _sampling(self, request: GenerationRequest, max_tokens: int) -> Sampling:
        self._check_vocabulary("logit_bias", request.logit_bias)
        self._check_vocabulary("stop_token_ids", request.stop_token_ids)
        stop_token_ids = frozenset(request.stop_token_ids).union(() if request.ignore_eos else self.eos_token_ids)
        if len(stop_token_ids) > MAX_STOP_TOKENS:
            room = MAX_STOP_TOKENS - len(self.eos_token_ids)
            raise invalid("stop_token_ids", request.stop_token_ids, f"at most {room} ids besides EOS")
        chosen = {**self.default_distribution, **request.distribution}
        temperature, top_k = chosen.get("temperature", 1.0), int(chosen.get("top_k", 0))
        top_p, min_p = chosen.get("top_p", 1.0), chosen.get("min_p", 0.0)
        if temperature < _LEAST_TEMPERATURE or top_p < _LEAST_TOP_P:
            temperature, top_k, top_p, min_p = 0.0, 0, 1.0, 0.0
        return Sampling(
            max_tokens=max_tokens,
            seed=secrets.randbits(64) if request.seed is None else request.seed,
            temperature=temperature,
            top_k=top_k if 0 < top_k < self.spec.vocab else 0,
            top_p=top_p,
            min_p=min_p if min_p >= _LEAST_MIN_P else 0.0,
            repetition_penalty=chosen.get("repetition_penalty", 1.0),
            presence_penalty=request.presence_penalty,
            frequency_penalty=request.frequency_penalty,
            logit_bias=request.logit_bias,
            min_tokens=request.min_tokens,
            stop_token_ids=stop_token_ids,
            logprobs=None if request.logprobs is None else min(request.logprobs, self.spec.vocab),
        )

    def _detokenizer(self, request: GenerationRequest) -> Detokenizer | None:
        if self.tokenizer is not None and request.detokenize:
            return Detokenizer(
                self.tokenizer,
                request.stop,
                skip_special_tokens=request.skip_special_tokens,
                min_tokens=request.min_tokens,
            )
        if request.stop:
            reason = _NO_TOKENIZER if self.tokenizer is None else "'detokenize' is false"
            raise InvalidRequestError(f"'stop' needs text, but {reason}. Use 'stop_token_ids'.", "stop")
        return None

    def _check_vocabulary(self, field: str, token_ids: Collection[int]) -> None:
        for token_id in (min(token_ids, default=0), max(token_ids, default=0)):
            if not 0 <= token_id < self.spec.vocab:
                raise InvalidRequestError(
                    f"'{field}' holds token id {brief(token_id)}; "
                    f"this model's ids run from 0 to {self.spec.vocab - 1}.",
                    field,
                )


def _field_of(prompt: Prompt) -> str:
    return "messages" if isinstance(prompt, ChatPrompt) else "prompt"


def _max_tokens(request: GenerationRequest, prompt_tokens: int, context: int) -> int:
    room = context - prompt_tokens
    default = max(request.default_max_tokens or room, request.min_tokens)
    max_tokens = request.max_tokens or min(default, room)
    if max_tokens > room:
        field = request.max_tokens_field
        raise InvalidRequestError(
            f"The prompt has {prompt_tokens} tokens and '{field}' is {brief(max_tokens)}, but the model's "
            f"maximum context length is {context} tokens. Ask for at most {room}, or shorten the prompt.",
            field,
        )
    if request.min_tokens > max_tokens:
        raise invalid("min_tokens", request.min_tokens, f"at most {max_tokens}, the most this reply may have")
    return max_tokens
