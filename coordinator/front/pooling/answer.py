"""The way from a pooling request to its vectors or scores, which HTTP and gRPC share."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from itertools import chain
from typing import Generic, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from shardline.config.settings import Settings
from shardline.contracts.sampling import Sampling
from shardline.coordinator.front import limits
from shardline.coordinator.front.call import Call
from shardline.coordinator.front.fields import invalid
from shardline.coordinator.front.pooling.inputs import Inputs, Limit, Sequenced, refuse_template_options
from shardline.coordinator.front.pooling.request import EmbeddingRequest, RerankRequest, ScoreRequest
from shardline.coordinator.front.request import GenerationRequest, Prompt, TextPrompt
from shardline.coordinator.front.served_model import NO_TOKENIZER, Job, ServedModel
from shardline.coordinator.front.service import Backend, Service
from shardline.errors import InvalidRequestError

Request = TypeVar("Request", EmbeddingRequest, ScoreRequest, RerankRequest)
Floats = NDArray[np.float32]

_DRAWS_NOTHING = GenerationRequest.read({"prompts": [], "seed": 0})


class Prepared(NamedTuple, Generic[Request]):
    request: Request
    jobs: list[Job]
    logged: list[Prompt]


class Pooled(NamedTuple):
    values: Floats  # [inputs, dimensions] of embeddings, or [pairs] of scores.
    prompt_tokens: int
    cached_tokens: int


async def prepare(service: Service, size_bytes: int, read: Callable[[], Request]) -> Prepared[Request]:
    """Read a request and tokenise it, inside `Service.preparing`. `read` must pickle."""
    return await service.run_on_model(size_bytes, partial(_prepare, read, service.settings))


async def pool(service: Service, call: Call, prepared: Prepared[Request]) -> Pooled:
    request, jobs, logged = prepared
    call.log_prompts(logged)
    if call.tenant and len(jobs) > (most := call.tenant.max_requests_in_flight or len(jobs)):
        limit = f"The limit of tenant {call.tenant.name} is {most} in flight."
        raise InvalidRequestError(f"The request has {len(jobs)} inputs. {limit} Send fewer.", _field_of(request))
    pooler = service.backend().model.spec.pooler
    assert pooler
    with ExitStack() as stack:
        # Never entered: that would start a task for each choice, and none has anything to stream.
        reply = stack.push(await service.submit(_DRAWS_NOTHING, jobs, call))
        results = [(await choice.read()).pooled for choice in reply.choices]
    values = np.frombuffer(b"".join(results), np.float32).reshape(len(results), -1)
    if isinstance(request, EmbeddingRequest):
        values = values[:, : request.dimensions]
        values = _normalised(values) if request.activates(pooler.activates) else values
    elif pooler.task == "embed":  # Cosine similarity.
        queries, documents = np.split(_normalised(values), [len(request.sides()[0])])
        values = (queries * documents).sum(1)
    else:
        values = np.exp(-np.logaddexp(0, -values[:, 0])) if request.activates(pooler.activates) else values[:, 0]
    return Pooled(values, reply.prompt_tokens, reply.cached_tokens)


def _normalised(vectors: Floats) -> Floats:
    scaled: Floats = vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), np.float32(1e-12))
    return scaled


def _field_of(request: object) -> str:
    return "input" if isinstance(request, EmbeddingRequest) else "documents"


def _prepare(read: Callable[[], Request], settings: Settings, backend: Backend) -> Prepared[Request]:
    model = backend.model
    if (pooler := model.spec.pooler) is None:
        raise InvalidRequestError(
            "This model generates text, and gives no embeddings or scores. Use /v1/chat/completions or "
            "/v1/completions. If the model is meant for pooling, start the server with --runner pooling.",
            "model",
        )
    request = read()
    limit = Limit.of(request, backend.context, field := _field_of(request))
    given: list[str | list[int]]
    if isinstance(request, EmbeddingRequest):
        if pooler.task == "score":
            raise InvalidRequestError("This model scores pairs of texts. Use /v1/rerank or /v1/score.", "model")
        if (request.dimensions or 0) > model.spec.hidden:
            raise invalid("dimensions", request.dimensions, f"at most {model.spec.hidden}, the model's own")
        _check_count(len(given := request.inputs), settings, field)
        sequences = _embedded(model, request, limit)
        request = request.model_copy(update={"input": ""})  # It may be large, and the wait long.
    else:
        given, sequences = list(chain(*request.sides())), _paired(model, request, limit, settings)
    if (tokens := sum(len(each.token_ids) for each in sequences)) > limits.MAX_PROMPT_TOKENS:
        message = f"'{field}' has {tokens} tokens in all; the limit is {limits.MAX_PROMPT_TOKENS}."
        raise InvalidRequestError(f"{message} Split the request.", field)
    salt, jobs = request.cache_salt.encode(), []
    for token_ids, second_segment in sequences:
        sampling = Sampling(max_tokens=1, seed=0, priority=request.priority, second_segment=second_segment)
        prompt = model.check_prompt(token_ids, field, backend.context + 1)  # No reply needs room.
        jobs.append(Job(prompt, sampling, None, None, False, salt, "", True, True, None))
    logged = given if settings.enable_log_requests else []
    return Prepared(request, jobs, [TextPrompt(each, True) if isinstance(each, str) else each for each in logged])


def _embedded(model: ServedModel, request: EmbeddingRequest, limit: Limit) -> list[Sequenced]:
    """Token ids are taken as they are, so truncation may cut their special tokens."""
    inputs = request.inputs
    texts = [each if isinstance(each, str) else "" for each in inputs]
    has_text = any(isinstance(each, str) for each in inputs)
    encoded = _inputs(model, limit.field).singles(texts, request, limit) if has_text else []
    return [
        encoded[index] if isinstance(each, str) else Sequenced(each[: limit.room(index, len(each), 0)])
        for index, each in enumerate(inputs)
    ]


def _paired(
    model: ServedModel, request: ScoreRequest | RerankRequest, limit: Limit, settings: Settings
) -> list[Sequenced]:
    """A reranker reads each pair. An embedding model reads the queries, and then the documents."""
    (queries, documents), inputs = request.sides(), _inputs(model, limit.field)
    if model.spec.task == "score":
        _check_count(len(documents), settings, limit.field)
        _check_total(sum(map(len, queries)) * len(documents) // len(queries), limit.field)
        return inputs.pairs(queries, documents, request, limit)
    _check_count(len(queries) + len(documents), settings, limit.field)
    refuse_template_options(request)
    return inputs.singles(queries, request, limit._replace(field="query")) + inputs.singles(documents, request, limit)


def _inputs(model: ServedModel, field: str) -> Inputs:
    if model.inputs is None:
        raise InvalidRequestError(f"'{field}' holds text, but {NO_TOKENIZER}.", field)
    return model.inputs


def _check_count(inputs: int, settings: Settings, field: str) -> None:
    if inputs > settings.max_queued_inputs:
        message = f"The request has {inputs} inputs, but the queue holds only {settings.max_queued_inputs}."
        raise InvalidRequestError(f"{message} Send fewer, or raise --max-queued-inputs.", field)


def _check_total(characters: int, field: str) -> None:
    if characters > limits.MAX_ECHO_LENGTH:
        message = f"The query, counted for each of '{field}', has over {limits.MAX_ECHO_LENGTH} characters."
        raise InvalidRequestError(f"{message} Shorten it, or split the request.", field)
