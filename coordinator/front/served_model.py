"""What the checkpoint adds to a request: its token ids, its defaults and its limits."""

import io
import logging
import secrets
from array import array
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from shardline.config.settings import Settings
from shardline.contracts.sampling import MAX_BAD_WORD_TOKENS, MAX_STOP_TOKENS, Sampling
from shardline.coordinator.engine.interface import Image
from shardline.coordinator.front import limits
from shardline.coordinator.front.chat_prompt import ChatPrompt
from shardline.coordinator.front.defaults import Defaults
from shardline.coordinator.front.fields import brief, invalid
from shardline.coordinator.front.grammar.builder import GrammarSource
from shardline.coordinator.front.parsing.parser import ReplyParser
from shardline.coordinator.front.pooling.inputs import Inputs, load_inputs
from shardline.coordinator.front.request import GenerationRequest, Prompt, TextPrompt
from shardline.coordinator.front.text.control_tokens import ChatText
from shardline.coordinator.front.text.detokenizer import Detokenizer
from shardline.coordinator.front.text.dialect import Dialect, ReplyPlan
from shardline.coordinator.front.text.image_marks import with_images_as_text
from shardline.coordinator.front.text.reply_options import GrammarFormat, RegexFormat
from shardline.coordinator.front.text.template import ChatTemplate, load_chat_template
from shardline.coordinator.front.text.tokenizer import Tokenizer
from shardline.errors import ConfigError, ContextLengthError, InvalidRequestError
from shardline.models.pooler import ANSWERS_KEY
from shardline.models.spec import ModelSpec

if TYPE_CHECKING:
    from shardline.coordinator.front.images.reader import ImageReader

log = logging.getLogger(__name__)

MAX_TOKENS_PAST_CONTEXT = 2**18  # For /tokenize, which clients ask how far a prompt is over.

# Runs of spaces make few tokens but cost as much as other text. Real text has about 4 characters a token.
_MOST_CHARACTERS_PER_TOKEN = 12
_LEAST_CHARACTER_LIMIT = 2**21
_SEED_STRIDE = 0x9E3779B97F4A7C15  # Between a prompt's choices. With 1, neighbouring seeds would share choices.
_LEAST_TEMPERATURE = 1e-5  # Dividing logits by less could overflow float32.
_LEAST_TOP_P = 1e-6  # The likeliest token alone has more than this.
_LEAST_MIN_P = 1e-30  # Less excludes nothing that could be drawn, and nears float32's underflow.
NO_TOKENIZER = "this server runs with --skip-tokenizer-init"
_NO_TOWER = "reads only text: its model has no supported vision tower, or its flags turn images off"


@dataclass(frozen=True, slots=True)
class Job:
    """One choice of a request, ready for the engine."""

    prompt: "array[int]"
    sampling: Sampling
    detokenizer: Detokenizer | None
    parser: ReplyParser | None  # None if all the text is content.
    include_reasoning: bool
    cache_salt: bytes
    echo: str  # The prompt's text, if it was asked for.
    drops_token: bool  # No token was asked for, but the engine always draws one.
    is_first_of_prompt: bool
    grammar: GrammarSource | None  # `sampling` gets the grammar once this has passed its check.
    images: tuple[Image, ...] = ()

    @property
    def input_tokens(self) -> int:
        """As at OpenAI, a prompt counts once, however many choices it has. Resumed tokens are prefilled like it."""
        return len(self.prompt) * self.is_first_of_prompt + len(self.sampling.resumed_tokens)


@dataclass(frozen=True)
class ServedModel:
    """Its methods may be slow, and may be called from any thread."""

    spec: ModelSpec
    tokenizer: Tokenizer | None
    template: ChatTemplate | None
    eos_token_ids: frozenset[int]
    defaults: Defaults
    dialect: Dialect | None
    inputs: Inputs | None = None  # Of a pooling model that has a tokenizer.
    images: "ImageReader | None" = None

    @classmethod
    def load(cls, folder: Path, spec: ModelSpec, settings: Settings) -> Self:
        defaults = Defaults.load(folder, settings)
        eos = {*spec.eos_token_ids, *defaults.eos_token_ids}
        tokenizer = template = None
        if not settings.skip_tokenizer_init:
            tokenizer = Tokenizer.load(folder)
            template = load_chat_template(
                folder, settings.chat_template, tokenizer.named_tokens, tokenizer.control_tokens, spec.tool_syntax
            )
            if tokenizer.eos_token_id is not None:
                eos.add(tokenizer.eos_token_id)
            if template is not None:
                eos |= {tokenizer.added_tokens[stop] for stop in template.stop_tokens if stop in tokenizer.added_tokens}
        elif settings.chat_template is not None:
            raise ConfigError("--chat-template needs a tokenizer. Leave out it or --skip-tokenizer-init.")
        drawable_eos = frozenset(token_id for token_id in eos if token_id < spec.vocab)
        if len(drawable_eos) > MAX_STOP_TOKENS:
            raise ConfigError(f"{folder} names {len(drawable_eos)} EOS ids; the limit is {MAX_STOP_TOKENS}.")
        if template is not None:  # Unlike a client's, the operator's variables may hold control tokens.
            given = defaults.template_variables
            marked = {name: template.controls.mark(value) for name, value in given.items() if isinstance(value, str)}
            defaults = replace(defaults, template_variables={**given, **marked})
        dialect = None if tokenizer is None else Dialect(tokenizer, template, spec, drawable_eos, settings)
        inputs = load_inputs(spec, tokenizer, template, settings.chat_template is not None)
        images = _image_reader(spec, tokenizer, template, settings) if spec.tower and tokenizer and template else None
        return cls(spec, tokenizer, template, drawable_eos, defaults, dialect, inputs=inputs, images=images)

    def settings_for_workers(self, settings: Settings) -> Settings:
        """They are told whether to load a tower and, having no tokenizer, the ids that give a reranker's score."""
        settings = replace(settings, language_model_only=self.spec.tower is None)
        if not (self.inputs and self.spec.pooler and any(isinstance(each, str) for each in self.spec.pooler.answers)):
            return settings
        return replace(settings, hf_overrides=settings.hf_overrides | {ANSWERS_KEY: self.inputs.answer_ids})

    def prepare(self, request: GenerationRequest, context: int, client: int | None = None) -> list[Job]:
        """Each prompt's choices in turn. `context` is the most tokens that a prompt and its reply may have together.

        With a `client`, the token ids are cached for its later requests that have the same salt.
        """
        if pooler := self.spec.pooler:
            routes = "/v1/embeddings" if pooler.task == "embed" else "/v1/rerank or /v1/score"
            raise InvalidRequestError(f"This is a pooling model, which generates no text. Use {routes}.", "model")
        request = self._without_early_stops(request)
        jobs: list[Job] = []
        plan, salt = None, request.cache_salt.encode()
        owner = None if client is None else client.to_bytes(4) + salt
        allowed, bad_words = self._bans(request)
        tokens = characters = 0
        if len(request.prompts) > 1 and isinstance(request.prompts[0], TextPrompt):
            longest = max(request.prompts, key=lambda prompt: len(self._text(prompt).encode()))
            self._check_text_size(self._text(longest), "prompt", context)  # Before the others are tokenised in vain.
        for prompt in request.prompts:
            text, field = self._text(prompt), _field_of(prompt)
            encoded, images = self._with_images(prompt, text, self._encode(prompt, text, context, owner))
            token_ids = self.check_prompt(encoded, field, context)
            plan = plan or self._plan(request, prompt, text)  # Only a chat's depends on its text, and it comes alone.
            max_tokens = _max_tokens(request, len(token_ids), context, self.defaults.longest_reply)
            sampling = replace(
                self._sampling(request, max(1, max_tokens)), allowed_token_ids=allowed, bad_words=bad_words
            )
            tokens += len(token_ids) * request.n
            _check_total(tokens, limits.MAX_PROMPT_TOKENS, "tokens", field)
            if (alternatives := sampling.prompt_logprobs) is not None:
                _check_total(tokens * (1 + alternatives), limits.MAX_LOGPROBS, "logprobs and alternatives", field)
            echo = ""
            if request.echo and request.detokenize and self.tokenizer is not None:
                echo = text or self.text_of(token_ids, field, request.skip_special_tokens)
                characters += len(echo) * request.n
                _check_total(characters, limits.MAX_ECHO_LENGTH, "echoed characters", field)
            # A space that a format asks for must stay.
            starts_text = request.output_format is None and self._starts_text(request, prompt, token_ids)
            for n in range(request.n):
                job = Job(
                    token_ids,
                    replace(sampling, seed=(sampling.seed + n * _SEED_STRIDE) % 2**64) if n else sampling,
                    self._detokenizer(request, plan, starts_text),
                    plan.new_parser() if plan.new_parser and request.detokenize else None,
                    request.include_reasoning,
                    salt,
                    echo,
                    drops_token=max_tokens == 0,
                    is_first_of_prompt=n == 0,
                    grammar=plan.grammar,
                    images=images,
                )
                jobs.append(job)
        return jobs

    def token_ids(self, prompt: Prompt, context: int) -> Sequence[int]:
        """Never cached: these requests have no salt, so they would reveal a prompt that is later sent with one."""
        if isinstance(prompt, ChatPrompt) and prompt.image_sources and self.images:
            pictures = self.images.read_all(prompt.image_sources, context + MAX_TOKENS_PAST_CONTEXT)
            prompt = replace(prompt, image_sources=(), pictures=tuple(pictures))
        text = self._text(prompt)
        token_ids = self._encode(prompt, text, context, None, MAX_TOKENS_PAST_CONTEXT)
        return list(self._with_images(prompt, text, token_ids)[0])

    def text_of(self, token_ids: Sequence[int], field: str, skip_special_tokens: bool = False) -> str:
        if self.tokenizer is None:
            raise InvalidRequestError(f"'{field}' cannot be made text: {NO_TOKENIZER}.", field)
        detokenizer = Detokenizer(self.tokenizer, (), skip_special_tokens=skip_special_tokens, starts_text=True)
        text, length = io.StringIO(), 0
        for token_id in token_ids:
            if not 0 <= token_id < self.spec.vocab:
                raise self._unknown_id(field, token_id)
            length += text.write(detokenizer.push(token_id))
            if length > limits.MAX_ECHO_LENGTH:
                message = f"'{field}' spells over {limits.MAX_ECHO_LENGTH} characters. Split the request."
                raise InvalidRequestError(message, field)
        return text.getvalue() + detokenizer.finish()

    def _text(self, prompt: Prompt) -> str:
        """Empty for token ids."""
        if isinstance(prompt, Sequence):
            return ""
        if self.dialect is None:
            raise InvalidRequestError(f"Send the prompt as token ids: {NO_TOKENIZER}.", _field_of(prompt))
        if isinstance(prompt, TextPrompt):
            return prompt.text
        variables = {**self.defaults.template_variables, **prompt.template_variables}
        messages = self._without_images(prompt) if prompt.image_sources else prompt.messages
        text = self.dialect.render(messages, variables, prompt.tool_use, prompt.continue_final_message)
        return self.images.expand(text, prompt.pictures) if self.images and text.images else text

    def _without_images(self, prompt: ChatPrompt) -> list[dict[str, Any]]:
        if not all(source.note for source in prompt.image_sources):
            reason = "has a tokenizer or chat template without image tokens" if self.spec.tower else _NO_TOWER
            raise InvalidRequestError(f"'messages' has an image, but this server {reason}. Leave it out.", "messages")
        return with_images_as_text(prompt.messages, lambda index: prompt.image_sources[index].note)

    def _with_images(self, prompt: Prompt, text: str, ids: Sequence[int]) -> tuple[Sequence[int], tuple[Image, ...]]:
        if self.images and isinstance(prompt, ChatPrompt) and isinstance(text, ChatText) and text.images:
            return self.images.place(list(ids), text, prompt.pictures)
        return ids, ()

    def _encode(
        self, prompt: Prompt, text: str, context: int, owner: bytes | None, past_context: int = 0
    ) -> Sequence[int]:
        if isinstance(prompt, Sequence):
            return prompt
        assert self.tokenizer is not None
        self._check_text_size(text, _field_of(prompt), context, owner, past_context)
        return self.tokenizer.encode_packed(text, prompt.add_special_tokens, owner)

    def _check_text_size(
        self, text: str, field: str, context: int, owner: bytes | None = None, past_context: int = 0
    ) -> None:
        """A megabyte of text takes seconds and 150 MB to tokenise, so rule out first what cannot fit."""
        assert self.tokenizer is not None
        most_characters = max(_LEAST_CHARACTER_LIMIT, context * _MOST_CHARACTERS_PER_TOKEN)
        if len(text) > most_characters or self.tokenizer.surely_exceeds(text, context + past_context, owner):
            raise ContextLengthError(context, f"it has {len(text)} characters. Shorten it.", field)

    def _starts_text(self, request: GenerationRequest, prompt: Prompt, token_ids: Sequence[int]) -> bool:
        """Whether the reply is a text of its own, and not the rest of the prompt's."""
        if isinstance(prompt, ChatPrompt):
            return not (prompt.continue_final_message and prompt.messages[-1]["content"])
        if isinstance(prompt, TextPrompt):
            return not prompt.text
        skipped = self.tokenizer.special_ids if self.tokenizer and request.skip_special_tokens else frozenset()
        return all(token_id in skipped for token_id in token_ids)

    def check_prompt(self, token_ids: Sequence[int], field: str, context: int) -> "array[int]":
        """Returns it packed."""
        if not token_ids:
            raise InvalidRequestError("The prompt is empty; it needs at least one token.", field)
        if len(token_ids) >= context:
            # Claude Code reads these two numbers, in Anthropic's wording, to see how much to compact.
            detail = f"{len(token_ids)} tokens > {context - 1} maximum. Shorten it, to fit a reply."
            raise ContextLengthError(context, detail, field)
        with suppress(OverflowError):
            packed = array("I", token_ids)
            if np.frombuffer(packed, np.uint32).max() < self.spec.vocab:
                return packed
        raise self._unknown_id(field, min(token_ids) if min(token_ids) < 0 else max(token_ids))

    def _without_early_stops(self, request: GenerationRequest) -> GenerationRequest:
        """A stop would cut a format or a forced call short, and the reply would pass for complete."""
        format, prompt = request.output_format, request.prompts[0]
        if format is None and not (isinstance(prompt, ChatPrompt) and prompt.tool_use.choice == "required"):
            return request
        # Unlike the others, these may have no end of their own.
        if isinstance(format, RegexFormat | GrammarFormat) and (
            request.stop_strings or set(request.stop_token_ids) - self.eos_token_ids
        ):
            field = "stop" if request.stop_strings else "stop_token_ids"
            message = f"'{field}' could end the reply before it matches '{format.field}'. Put the ending there."
            raise InvalidRequestError(message, field)
        return request.model_copy(update={"stop": [], "stop_token_ids": []})

    def _plan(self, request: GenerationRequest, prompt: Prompt, text: str) -> ReplyPlan:
        format = request.output_format
        if self.dialect is None:
            if format is not None:
                raise InvalidRequestError(f"'{format.field}' needs text, but {NO_TOKENIZER}.", format.field)
            return ReplyPlan()
        if not isinstance(prompt, ChatPrompt):
            return self.dialect.plan(None, output_format=format)
        continued = prompt.messages[-1]["content"] if prompt.continue_final_message else ""
        return self.dialect.plan(text, prompt.tool_use, format, request.skip_special_tokens, continued)

    def _sampling(self, request: GenerationRequest, max_tokens: int) -> Sampling:
        logit_bias = {int(token_id): bias for token_id, bias in request.logit_bias.items() if bias is not None}
        self._check_vocabulary("logit_bias", logit_bias)
        self._check_vocabulary("stop_token_ids", request.stop_token_ids)
        stop_token_ids = frozenset(request.stop_token_ids).union(() if request.ignore_eos else self.eos_token_ids)
        if len(stop_token_ids) > MAX_STOP_TOKENS:
            room = MAX_STOP_TOKENS - len(self.eos_token_ids)
            raise invalid("stop_token_ids", request.stop_token_ids, f"at most {room} ids besides EOS")
        chosen = {**self.defaults.distribution, **request.distribution}
        temperature, top_k = chosen.get("temperature", 1.0), int(chosen.get("top_k", 0))
        top_p, min_p = chosen.get("top_p", 1.0), chosen.get("min_p", 0.0)
        if temperature < _LEAST_TEMPERATURE or top_p < _LEAST_TOP_P:
            temperature, top_k, top_p, min_p = 0.0, 0, 1.0, 0.0
        echoed = request.logprobs if request.echo else None
        prompt_logprobs = max((count for count in (request.prompt_logprobs, echoed) if count is not None), default=None)
        return Sampling(
            max_tokens=max_tokens,
            seed=secrets.randbits(64) if request.seed == -1 else request.seed % 2**64,
            temperature=temperature,
            top_k=top_k if 0 < top_k < self.spec.vocab else 0,
            top_p=top_p,
            min_p=min_p if min_p >= _LEAST_MIN_P else 0.0,
            repetition_penalty=chosen.get("repetition_penalty", 1.0),
            presence_penalty=request.presence_penalty,
            frequency_penalty=request.frequency_penalty,
            logit_bias=logit_bias,
            min_tokens=request.min_tokens,
            stop_token_ids=stop_token_ids,
            logprobs=None if request.logprobs is None else min(request.logprobs, self.spec.vocab),
            prompt_logprobs=None if prompt_logprobs is None else min(prompt_logprobs, self.spec.vocab),
            priority=request.priority,
        )

    def _bans(self, request: GenerationRequest) -> tuple[bytes, Sequence[Sequence[int]]]:
        """The allowed token ids, packed, and each bad word as it is tokenised with and without a space before it."""
        allowed, words = set(request.allowed_token_ids or ()), set[tuple[int, ...]]()
        self._check_vocabulary("allowed_token_ids", allowed)
        choices = len(request.prompts) * request.n
        _check_total(len(allowed) * choices, limits.MAX_PROMPT_TOKENS, "tokens", "allowed_token_ids")
        for index, word in enumerate(request.bad_words):
            if self.tokenizer is None:
                raise InvalidRequestError(f"'bad_words' needs text, but {NO_TOKENIZER}.", "bad_words")
            spellings = [tuple(self.tokenizer.encode(space + word.lstrip(), False)) for space in ("", " ")]
            if max(map(len, spellings)) > MAX_BAD_WORD_TOKENS:
                raise invalid(f"bad_words[{index}]", word, f"at most {MAX_BAD_WORD_TOKENS} tokens")
            words.update(ids for ids in spellings if ids and max(ids) < self.spec.vocab)
        if allowed and all((token_id,) in words for token_id in allowed):
            raise InvalidRequestError("'bad_words' bans all of 'allowed_token_ids'. Allow more.", "bad_words")
        return array("i", allowed).tobytes(), tuple(sorted(words))

    def _detokenizer(self, request: GenerationRequest, plan: ReplyPlan, starts_text: bool) -> Detokenizer | None:
        if self.tokenizer is not None and request.detokenize:
            return Detokenizer(
                self.tokenizer,
                request.stop_strings,
                skip_special_tokens=request.skip_special_tokens,
                min_tokens=request.min_tokens,
                marker_ids=plan.marker_ids,
                starts_text=starts_text,
                keeps_stop=request.include_stop_str_in_output,
            )
        if request.stop_strings:
            reason = NO_TOKENIZER if self.tokenizer is None else "'detokenize' is false"
            raise InvalidRequestError(f"'stop' needs text, but {reason}. Use 'stop_token_ids'.", "stop")
        return None

    def _check_vocabulary(self, field: str, token_ids: Collection[int]) -> None:
        for token_id in (min(token_ids, default=0), max(token_ids, default=0)):
            if not 0 <= token_id < self.spec.vocab:
                raise self._unknown_id(field, token_id)

    def _unknown_id(self, field: str, token_id: int) -> InvalidRequestError:
        message = f"'{field}' holds token id {brief(token_id)}; this model's ids run from 0 to {self.spec.vocab - 1}."
        return InvalidRequestError(message, field)


def _image_reader(
    spec: ModelSpec, tokenizer: Tokenizer, template: ChatTemplate, settings: Settings
) -> "ImageReader | None":
    from shardline.coordinator.front.images.reader import ImageReader  # It loads Pillow.

    try:
        reader = ImageReader(spec, tokenizer, template, settings)
    except LookupError as error:
        log.warning("Images are refused: the tokenizer has no special token %s. Pass --language-model-only.", error)
        return None
    for each in (template, template.for_tools or template):
        each.image_token = reader.placeholder
    return reader


def _field_of(prompt: Prompt) -> str:
    return "messages" if isinstance(prompt, ChatPrompt) else "prompt"


def _check_total(total: int, limit: int, what: str, field: str) -> None:
    if total > limit:
        message = f"The {what} of '{field}', counted for each choice, are over the limit of {limit}. Split the request."
        raise InvalidRequestError(message, field)


def _max_tokens(request: GenerationRequest, prompt_tokens: int, context: int, longest_reply: int | None) -> int:
    room = context - prompt_tokens
    default = max(request.default_max_tokens or room, request.min_tokens)
    asked: int | None = getattr(request, field := request.max_tokens_field)
    max_tokens = min(default, room) if asked is None else asked
    if max_tokens > room:
        detail = f"it has {prompt_tokens} tokens and '{field}' is {brief(max_tokens)}."
        raise ContextLengthError(context, f"{detail} Ask for at most {room}, or shorten the prompt.", field)
    max_tokens = min(max_tokens, longest_reply or room)
    if request.min_tokens > max_tokens:
        raise invalid("min_tokens", request.min_tokens, f"at most {max_tokens}, the most this reply may have")
    return max_tokens
