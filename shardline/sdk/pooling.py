"""The SDK's arguments and results for embeddings, scores and reranking."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self, TypedDict

from shardline.sdk.requests import blaming, given_options, within_limit
from shardline.sdk.results import Usage
from shardline.v1 import inference_pb2 as pb

Inputs = str | Sequence[str | Sequence[int]]
Texts = str | Sequence[str]


class _PoolingOptions(TypedDict, total=False):
    truncate_prompt_tokens: int | None  # Cut each input to this many tokens, or with -1 to the model's context.
    add_special_tokens: bool | None
    use_activation: bool | None  # Whether to scale an embedding to length 1, or put a score through a sigmoid.
    priority: int | None
    cache_salt: str | None
    timeout: float | None


class EmbedOptions(_PoolingOptions, total=False):
    """The keyword arguments of `embed`. None is the same as leaving one out."""

    dimensions: int | None


class ScoreOptions(_PoolingOptions, total=False):
    """The keyword arguments of `score` and `rerank`."""

    instruction: str | None  # For a reranker's template.


@dataclass(frozen=True, slots=True)
class Embeddings:
    vectors: list[list[float]]  # One for each input.
    usage: Usage

    @classmethod
    def from_proto(cls, response: pb.EmbedResponse) -> Self:
        return cls([list(each.values) for each in response.embeddings], _usage(response.usage))


@dataclass(frozen=True, slots=True)
class Scores:
    scores: list[float]  # One for each document.
    usage: Usage

    @classmethod
    def from_proto(cls, response: pb.ScoreResponse) -> Self:
        return cls(list(response.scores), _usage(response.usage))


@dataclass(frozen=True, slots=True)
class RankedDocument:
    index: int  # Among the documents given.
    score: float
    text: str


def embed_request(inputs: Inputs, options: EmbedOptions) -> pb.EmbedRequest:
    request = pb.EmbedRequest()
    with blaming("input", inputs):
        for each in _listed(inputs):
            if isinstance(each, bytes | bytearray | int):  # Bytes would pass for token ids.
                raise TypeError("each input must be a string or a list of token ids")
            request.inputs.add(**{"text": each} if isinstance(each, str) else {"token_ids": {"ids": list(each)}})
    _set_options(request, options, EmbedOptions)
    return within_limit(request, "input")


def score_request(queries: Texts, documents: Texts, options: ScoreOptions) -> pb.ScoreRequest:
    request = pb.ScoreRequest()
    for name, texts in (("queries", queries), ("documents", documents)):
        with blaming(name, texts):
            getattr(request, name).extend(_listed(texts))
    _set_options(request, options, ScoreOptions)
    return within_limit(request, "documents")


def rank(scores: Scores, documents: Texts, top_n: int | None) -> list[RankedDocument]:
    listed = zip(scores.scores, _listed(documents), strict=True)
    ranked = [RankedDocument(index, score, text) for index, (score, text) in enumerate(listed)]
    return sorted(ranked, key=lambda each: -each.score)[: top_n or None]


def _listed(given: Any) -> Any:
    return [given] if isinstance(given, str) else given


def _set_options(request: pb.EmbedRequest | pb.ScoreRequest, options: Mapping[str, Any], known: type) -> None:
    for name, value in given_options(options, known):
        if name != "timeout":
            with blaming(name, value):
                setattr(request.options if name in _PoolingOptions.__annotations__ else request, name, value)


def _usage(usage: pb.Usage) -> Usage:
    return Usage(usage.prompt_tokens, 0, usage.cached_tokens)
