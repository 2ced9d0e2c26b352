"""The one request type that every API builds, checked as far as it can be without knowing the model.

An API is an adapter: it gives its fields the names that they have here, and calls `read_request`.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import Field, SkipValidation

from shardline.contracts.sampling import MAX_BAD_WORDS, MAX_STOP_TOKENS, MAX_TOP_LOGPROBS
from shardline.coordinator.front import limits
from shardline.coordinator.front.chat_prompt import ChatPrompt
from shardline.coordinator.front.fields import RequestModel, invalid, must_be, up_to
from shardline.coordinator.front.output_format import read_output_format
from shardline.coordinator.front.text.reply_options import OutputFormat
from shardline.errors import InvalidRequestError


@dataclass(frozen=True, slots=True)
class TextPrompt:
    text: str
    add_special_tokens: bool


Prompt = TextPrompt | ChatPrompt | Sequence[int]
TokenIds = Annotated[list[int], Field(fail_fast=True)]
LogprobCount = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]

_Stop = Annotated[str, Field(max_length=limits.MAX_STOP_LENGTH)]
_BadWord = Annotated[str, Field(max_length=limits.MAX_STOP_LENGTH, pattern=r"\S")]
_TokenIdText = Annotated[str, Field(pattern="^[0-9]{1,10}$")]


class Distribution(RequestModel):
    """The options for which generation_config.json may hold a default. The bounds keep scaled logits finite."""

    temperature: float | None = Field(None, ge=0, le=1000)
    top_k: int | None = Field(None, ge=-1)
    top_p: float | None = Field(None, ge=0, le=1)
    min_p: float | None = Field(None, ge=0, le=1)
    repetition_penalty: float | None = Field(None, ge=0.001, le=1000)

    @property
    def distribution(self) -> dict[str, float]:
        """Those that were given."""
        return {name: getattr(self, name) for name in self.model_fields_set.intersection(Distribution.model_fields)}


class GenerationOptions(Distribution):
    n: int = Field(1, ge=1, le=limits.MAX_N)  # Choices for each prompt.
    max_tokens: int | None = Field(None, ge=0)
    max_completion_tokens: int | None = Field(None, ge=0)
    min_tokens: int = Field(0, ge=0)
    seed: int = Field(-1, ge=-(2**63), le=2**64 - 1)  # As in vLLM, -1 is random.
    presence_penalty: float = Field(0.0, ge=-2, le=2)
    frequency_penalty: float = Field(0.0, ge=-2, le=2)
    logit_bias: Annotated[
        dict[_TokenIdText, Annotated[float, Field(ge=-100, le=100)] | None],
        up_to(limits.MAX_LOGIT_BIASES),
        must_be(f"a map of up to {limits.MAX_LOGIT_BIASES} token ids to numbers from -100 to 100"),
    ] = Field(default_factory=dict)
    allowed_token_ids: Annotated[TokenIds, Field(min_length=1), must_be("a list of at least one token id")] | None = (
        None
    )
    bad_words: Annotated[
        list[_BadWord],
        up_to(MAX_BAD_WORDS // 2),
        must_be(f"a list of up to {MAX_BAD_WORDS // 2} words or short phrases"),
    ] = Field(default_factory=list)
    stop: Annotated[
        _Stop | Annotated[list[_Stop], up_to(limits.MAX_STOP_STRINGS)],
        must_be(f"a string of up to {limits.MAX_STOP_LENGTH} characters, or a list of up to {limits.MAX_STOP_STRINGS}"),
    ] = ""
    stop_token_ids: Annotated[
        list[int], up_to(MAX_STOP_TOKENS), must_be(f"a list of up to {MAX_STOP_TOKENS} token ids")
    ] = Field(default_factory=list)
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False
    logprobs: LogprobCount | None = None
    prompt_logprobs: LogprobCount | None = None
    echo: bool = False
    skip_special_tokens: bool = True
    detokenize: bool = True
    include_reasoning: bool = True
    priority: int = Field(0, ge=-limits.MAX_PRIORITY - 1, le=limits.MAX_PRIORITY)
    cache_salt: str = Field("", max_length=limits.MAX_CACHE_SALT_LENGTH)

    @property
    def stop_strings(self) -> list[str]:
        return [stop for stop in ([self.stop] if isinstance(self.stop, str) else self.stop) if stop]

    @property
    def max_tokens_field(self) -> str:
        """Which of its two names counts."""
        return "max_tokens" if self.max_completion_tokens is None else "max_completion_tokens"


class GenerationRequest(GenerationOptions):
    prompts: SkipValidation[list[Prompt]]
    model: str = ""  # A served name, which may be an adapter's. Empty for the base model.
    output_format: SkipValidation[OutputFormat | None] = None
    stream: bool = False
    default_max_tokens: int | None = None  # Unlike max_tokens, this shrinks to fit. None is the whole context.

    @property
    def is_laborious(self) -> bool:
        """Whether preparing it may take long, however few its bytes."""
        has_tools = isinstance(self.prompts[0], ChatPrompt) and bool(self.prompts[0].tool_use.tools)
        return has_tools or bool(self.bad_words) or self.output_format is not None or len(self.prompts) * self.n > 1


def read_request(
    prompts: list[Prompt], values: Mapping[str, Any], default_max_tokens: int | None = None
) -> GenerationRequest:
    ours = {"prompts": prompts, "output_format": read_output_format(values), "default_max_tokens": default_max_tokens}
    request = GenerationRequest.read({**values, **ours})
    if getattr(request, request.max_tokens_field) == 0 and not request.echo and request.prompt_logprobs is None:
        raise invalid(request.max_tokens_field, 0, "at least 1, or there would be nothing to return")
    if len(prompts) * request.n > limits.MAX_CHOICES:
        message = f"'n' is {request.n} for each of {len(prompts)} prompts; the limit is {limits.MAX_CHOICES} choices."
        raise InvalidRequestError(message, "n")
    return request
