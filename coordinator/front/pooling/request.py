"""OpenAI's request for embeddings, and vLLM's for reranking and scores. gRPC's are read as these too."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from shardline.coordinator.front import limits
from shardline.coordinator.front.fields import JsonObject, RequestModel, invalid, must_be, up_to
from shardline.errors import InvalidRequestError

_MOST = limits.MAX_POOLED_INPUTS
_TokenIds = Annotated[list[int], Field(min_length=1, fail_fast=True)]
_Texts = Annotated[
    str | Annotated[list[str], Field(min_length=1), up_to(_MOST)], must_be(f"a string, or a list of 1 to {_MOST}")
]


class PoolingOptions(RequestModel):
    unsupported: ClassVar = {
        "truncation_side": ("right",),
        "embed_dtype": ("float32",),
        "endianness": ("native", "little"),
        "max_tokens_per_query": (0,),
        "max_tokens_per_doc": (0,),
        **dict.fromkeys(("messages", "chat_template", "mm_processor_kwargs", "rank_fields", "max_chunks_per_doc"), ()),
    }

    model: str = ""
    truncate_prompt_tokens: int | None = Field(None, ge=-1)  # -1 is the model's context.
    add_special_tokens: bool = True
    use_activation: bool | None = None
    # vLLM's older names for it.
    normalize: bool | None = None
    activation: bool | None = None
    softmax: bool | None = None
    priority: int = Field(0, ge=-limits.MAX_PRIORITY - 1, le=limits.MAX_PRIORITY)
    cache_salt: str = Field("", max_length=limits.MAX_CACHE_SALT_LENGTH)

    def activates(self, default: bool) -> bool:
        given = (self.use_activation, self.normalize, self.activation, self.softmax)
        return next((each for each in given if each is not None), default)


class EmbeddingRequest(PoolingOptions):
    input: Annotated[
        str | _TokenIds | Annotated[list[str | _TokenIds], Field(min_length=1), up_to(_MOST)],
        must_be(f"a string or a list of token ids, or a list of 1 to {_MOST} of those"),
    ]
    dimensions: int | None = Field(None, ge=1)
    encoding_format: Literal["float", "base64"] = "float"

    @property
    def inputs(self) -> list[str | list[int]]:
        given: Any = self.input
        return [given] if isinstance(given, str) or isinstance(given[0], int) else given


class PairOptions(PoolingOptions):
    # For a reranker's template.
    instruction: str | None = None
    chat_template_kwargs: JsonObject = Field(default_factory=dict)


class ScoreRequest(PairOptions):
    queries: _Texts | None = None
    documents: _Texts | None = None
    # vLLM's other names for those.
    text_1: _Texts | None = None
    text_2: _Texts | None = None
    data_1: _Texts | None = None
    data_2: _Texts | None = None
    items: _Texts | None = None

    def sides(self) -> tuple[list[str], list[str]]:
        """One query, or one for each document; and the documents."""
        first, queries = self._given("queries", "text_1", "data_1")
        second, documents = self._given("documents", "text_2", "data_2", "items")
        if len(queries) not in (1, len(documents)):
            message = f"'{first}' has {len(queries)} texts and '{second}' has {len(documents)}."
            raise InvalidRequestError(f"{message} Send one query, or one for each document.", first)
        return queries, documents

    def _given(self, *names: str) -> tuple[str, list[str]]:
        if not (given := [name for name in names if name in self.model_fields_set]):
            raise invalid(names[0], None, "a string or a list of them")
        if given[1:]:
            raise InvalidRequestError(f"'{given[0]}' and '{given[1]}' are the same field. Keep one.", given[1])
        texts = getattr(self, given[0])
        return given[0], [texts] if isinstance(texts, str) else texts


class Document(RequestModel):
    unsupported: ClassVar = {"image": ()}

    text: str


class RerankRequest(PairOptions):
    query: str
    documents: Annotated[
        str | Annotated[list[str | Document], Field(min_length=1), up_to(_MOST)],
        must_be(f"a list of 1 to {_MOST} strings, or of objects with a 'text'"),
    ]
    top_n: int = Field(0, ge=0)  # 0 is all.
    return_documents: bool = True

    def sides(self) -> tuple[list[str], list[str]]:
        documents = [self.documents] if isinstance(self.documents, str) else self.documents
        return [self.query], [each if isinstance(each, str) else each.text for each in documents]
