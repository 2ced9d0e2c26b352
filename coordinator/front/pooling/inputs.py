"""From a pooling request's texts to token ids: special tokens, pairs, a reranker's template, and truncation."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from shardline.coordinator.front.fields import invalid
from shardline.coordinator.front.pooling.request import PairOptions, PoolingOptions
from shardline.coordinator.front.text.template import ChatTemplate
from shardline.coordinator.front.text.tokenizer import Tokenizer
from shardline.errors import ConfigError, ContextLengthError, InvalidRequestError
from shardline.models.pooler import ANSWERS_KEY
from shardline.models.spec import ModelSpec
from shardline.system.files import read_text

_QWEN_TEMPLATE = Path(__file__).with_name("qwen3_reranker.jinja")
_INSTRUCTION, _QUERY, _DOCUMENT = (f"shardlineprobe{letter}" for letter in "iqd")  # To see where a template puts them.
# Of a long text, only a start that is ample for its tokens is read. Real text has about 4 characters a token.
_CHARACTERS_PER_TOKEN, _SPARE_TOKENS = 16, 64
_MOST_CHARACTERS = 2**21


class Sequenced(NamedTuple):
    token_ids: Sequence[int]
    second_segment: int = 0  # Where token type 1 starts, if anywhere.


class Limit(NamedTuple):
    tokens: int
    truncates: bool
    field: str  # Of the inputs.

    @classmethod
    def of(cls, options: PoolingOptions, context: int, field: str) -> "Limit":
        if (wanted := options.truncate_prompt_tokens) is not None and (wanted == 0 or wanted > context):
            raise invalid("truncate_prompt_tokens", wanted, f"from 1 to {context}, or -1 for the most that fit")
        return cls(context if wanted in (None, -1) else wanted or 0, wanted is not None, field)

    def room(self, index: int, tokens: int, fixed: int) -> int:
        """How many of an input's own `tokens` to keep, beside `fixed` special ones."""
        if tokens + fixed <= self.tokens:
            return tokens
        if not self.truncates:
            detail = f"entry {index} of '{self.field}' has at least {tokens + fixed} tokens."
            fix = "Shorten it, or set 'truncate_prompt_tokens' to -1."
            raise ContextLengthError(self.tokens, f"{detail} {fix}", self.field)
        if fixed >= self.tokens:
            raise invalid("truncate_prompt_tokens", self.tokens, f"over {fixed}, the tokens that surround an input")
        return self.tokens - fixed


class Inputs:
    def __init__(self, spec: ModelSpec, tokenizer: Tokenizer, template: ChatTemplate | None, is_chosen: bool) -> None:
        """`template` is the checkpoint's, unless it `is_chosen` by --chat-template."""
        assert spec.pooler
        self._tokenizer, self._lower_case = tokenizer, spec.pooler.lower_case
        self._has_types = bool(spec.encoder and spec.encoder.token_types > 1)
        self.answer_ids = [each if isinstance(each, int) else self._one_token(each) for each in spec.pooler.answers]
        # A template for chats may print any role, so the checkpoint's own must also name these.
        may_serve = template and spec.pooler.task == "score" and (is_chosen or "query" in template.source)
        self._template = template if template and may_serve and _prints_pairs(template) else None
        if is_chosen and self._template is None:
            raise ConfigError(
                "--chat-template is only for a reranker here, and must print the content of its messages with the "
                "roles query and document. Correct it, or leave it out."
            )
        if self._template is None and spec.pooler.has_qwen_prompt:
            named, controls = tokenizer.named_tokens, tokenizer.control_tokens
            self._template = ChatTemplate(read_text(_QWEN_TEMPLATE), str(_QWEN_TEMPLATE), named, controls)

    def singles(self, texts: Sequence[str], options: PoolingOptions, limit: Limit) -> list[Sequenced]:
        before, after = self._tokenizer.around_text if options.add_special_tokens else ([], [])
        return [
            Sequenced(before + own[: limit.room(index, len(own), len(before) + len(after))] + after)
            for index, own in enumerate(self._encode(list(zip(texts)), limit))
        ]

    def pairs(self, queries: list[str], documents: list[str], options: PairOptions, limit: Limit) -> list[Sequenced]:
        """There is one query, or one for each document."""
        if self._template is not None:
            return self._templated(queries * (len(documents) // len(queries)), documents, options, limit)
        refuse_template_options(options)
        frame = self._tokenizer.around_pair if options.add_special_tokens else ([], [], [], True)
        (before, between, after, is_typed), pairs = frame, []
        encoded = self._encode(list(zip(queries + documents)), limit)
        for index, second in enumerate(encoded[len(queries) :]):
            first = encoded[index % len(queries)]
            room = limit.room(index, len(first) + len(second), len(before) + len(between) + len(after))
            # As transformers' `longest_first`: the shorter text keeps up to half.
            shorter = min(len(first), len(second), room // 2)
            kept = shorter if len(first) <= len(second) else room - shorter
            opening = before + first[:kept] + between
            segment = len(opening) if self._has_types and is_typed else 0
            pairs.append(Sequenced(opening + second[: room - kept] + after, segment))
        return pairs

    def _templated(
        self, queries: list[str], documents: list[str], options: PairOptions, limit: Limit
    ) -> list[Sequenced]:
        """Truncation cuts the document's end, and keeps what follows it, where the model answers."""
        template = self._template
        assert template is not None
        variables = {**options.chat_template_kwargs}
        if (instruction := options.instruction or variables.get("instruction")) is not None:
            variables["instruction"] = instruction
        probe = _render(template, _QUERY, _DOCUMENT, {**variables, "instruction": _INSTRUCTION})
        opening, ending = probe.partition(_INSTRUCTION)[0].partition(_QUERY)[0], probe.rpartition(_DOCUMENT)[2]
        # vLLM applies no template by default, so its clients write the whole prompt into the two texts.
        is_marked = bool(template.controls.found_in(opening))

        def join(query: str, document: str) -> str:
            is_whole = is_marked and query.startswith(opening)
            return query + document if is_whole else _render(template, query, document, variables)

        tail, fitted = self._tokenizer.encode(ending, False), []
        for index, ids in enumerate(self._encode(list(zip(queries, documents, strict=True)), limit, join)):
            kept = limit.room(index, len(ids) - len(tail), len(tail))
            fitted.append(Sequenced(ids if len(ids) <= limit.tokens else ids[:kept] + tail))
        return fitted

    def _encode(self, inputs: Sequence[Sequence[str]], limit: Limit, join: Callable[..., str] = str) -> list[list[int]]:
        """Each input's texts, joined, without special tokens. Past the limit, tokens may be missing."""
        inputs = [[text.lower() for text in texts] for texts in inputs] if self._lower_case else inputs
        enough = limit.tokens + _SPARE_TOKENS
        most = _CHARACTERS_PER_TOKEN * enough
        encoded = self._tokenizer.encode_all([join(*(text[:most] for text in texts)) for texts in inputs])
        for index, texts in enumerate(inputs):
            if (length := max(map(len, texts))) > most and len(encoded[index]) < enough:
                if length > _MOST_CHARACTERS:
                    raise ContextLengthError(limit.tokens, f"it has {length} characters. Shorten it.", limit.field)
                encoded[index] = self._tokenizer.encode(join(*texts), False)
        return encoded

    def _one_token(self, word: str) -> int:
        if len(token_ids := self._tokenizer.encode(word, False)) != 1:
            raise ConfigError(f"'{ANSWERS_KEY}' has {word!r}, which is {len(token_ids)} tokens. Each must be one.")
        return token_ids[0]


def load_inputs(
    spec: ModelSpec, tokenizer: Tokenizer | None, template: ChatTemplate | None, is_chosen: bool
) -> Inputs | None:
    if spec.pooler and spec.pooler.task == "score" and tokenizer is None:
        raise ConfigError("A reranker reads pairs of texts, so it needs a tokenizer. Leave out --skip-tokenizer-init.")
    return Inputs(spec, tokenizer, template, is_chosen) if spec.pooler and tokenizer else None


def refuse_template_options(options: PairOptions) -> None:
    for name in ("instruction", "chat_template_kwargs"):
        if getattr(options, name):
            raise InvalidRequestError(f"'{name}' is for a template, and this model has none. Leave it out.", name)


def _render(template: ChatTemplate, query: str, document: str, variables: Mapping[str, Any]) -> str:
    system = [{"role": "system", "content": variables["instruction"]}] if "instruction" in variables else []
    pair = [{"role": "query", "content": query}, {"role": "document", "content": document}]
    return template.render_as_given(system + pair, variables)


def _prints_pairs(template: ChatTemplate) -> bool:
    try:
        text = _render(template, _QUERY, _DOCUMENT, {})
    except InvalidRequestError:
        return False
    return _QUERY in text and _DOCUMENT in text
