"""OpenAI's route for embeddings, and vLLM's for reranking and scores."""

import time
from base64 import b64encode
from collections.abc import Callable
from functools import partial

import numpy as np
from aiohttp import web

from shardline.coordinator.front.call import CURRENT_CALL
from shardline.coordinator.front.http.errors import read_body
from shardline.coordinator.front.http.writer import send_json
from shardline.coordinator.front.openai.logprobs import Json
from shardline.coordinator.front.openai.request import open_body
from shardline.coordinator.front.pooling.answer import Pooled, Request, pool, prepare
from shardline.coordinator.front.pooling.request import EmbeddingRequest, RerankRequest, ScoreRequest
from shardline.coordinator.front.service import Service

RERANK_PATHS, SCORE_PATHS = ("/v1/rerank", "/v2/rerank", "/rerank"), ("/v1/score", "/score")  # All of vLLM's.

_BYTES_PER_VALUE = 0.25  # Writing a number costs about as much as tokenising this many.
_BYTES_PER_ENTRY = 32


def pooling_routes(service: Service) -> list[web.RouteDef]:
    rerank = partial(_answer, service, RerankRequest, _ranking)
    score = partial(_answer, service, ScoreRequest, _scores)
    return [
        web.post("/v1/embeddings", partial(_answer, service, EmbeddingRequest, _embeddings)),
        *(web.post(path, rerank) for path in RERANK_PATHS),
        *(web.post(path, score) for path in SCORE_PATHS),
    ]


async def _answer(
    service: Service, kind: type[Request], shape: Callable[[Request, Pooled], Json], http: web.Request
) -> web.StreamResponse:
    call = CURRENT_CALL.get()
    service.backend()
    async with service.preparing() as hold:
        size_bytes = len(body := await read_body(http, hold))
        prepared = await prepare(service, size_bytes, partial(_read, kind, body, service.model_names))
        del body  # It may be large, and the wait long.
    request = prepared.request
    kept_bytes = 0 if isinstance(request, EmbeddingRequest) else size_bytes
    with service.keeping(kept_bytes, sum(len(job.prompt) for job in prepared.jobs)):
        pooled = await pool(service, call, prepared)
        tokens = pooled.prompt_tokens
        details = {"cached_tokens": pooled.cached_tokens}
        common = {
            "id": f"{'embd' if isinstance(request, EmbeddingRequest) else 'score'}-{call.request_id}",
            "created": int(time.time()),
            "model": request.model or service.model_names[0],
            "usage": {"prompt_tokens": tokens, "total_tokens": tokens, "prompt_tokens_details": details},
            "system_fingerprint": service.engine.state.fingerprint,
        }
        cost = int(pooled.values.size * _BYTES_PER_VALUE) + len(pooled.values) * _BYTES_PER_ENTRY + kept_bytes // 64
        return await send_json(http, service, cost, lambda: shape(request, pooled) | common)


def _read(kind: type[Request], body: bytes, names: list[str]) -> Request:
    return kind.read(open_body(body, names))


def _embeddings(request: EmbeddingRequest, pooled: Pooled) -> Json:
    packs = request.encoding_format == "base64"
    data = [
        {"object": "embedding", "index": index, "embedding": b64encode(vector.tobytes()).decode() if packs else vector}
        for index, vector in enumerate(pooled.values)
    ]
    return {"object": "list", "data": data}


def _scores(request: ScoreRequest, pooled: Pooled) -> Json:
    data = [{"object": "score", "index": index, "score": score} for index, score in enumerate(pooled.values.tolist())]
    return {"object": "list", "data": data}


def _ranking(request: RerankRequest, pooled: Pooled) -> Json:
    scores, documents = pooled.values.tolist(), request.sides()[1]
    results = [
        {"index": index, "relevance_score": scores[index]}
        | ({"document": {"text": documents[index]}} if request.return_documents else {})
        for index in np.argsort(-pooled.values, kind="stable")[: request.top_n or None].tolist()
    ]
    return {"results": results}
