"""The messages of Embed and Score."""

from typing import Any

from shardline.coordinator.front.grpc.messages import parse_message
from shardline.coordinator.front.limits import MAX_LISTED_INTEGERS
from shardline.coordinator.front.pooling.answer import Pooled
from shardline.coordinator.front.pooling.request import EmbeddingRequest, ScoreRequest
from shardline.errors import InvalidRequestError
from shardline.v1 import inference_pb2 as pb


def read_embed(data: bytes) -> EmbeddingRequest:
    request = parse_message(pb.EmbedRequest, data)
    if (count := sum(len(each.token_ids.ids) for each in request.inputs)) > MAX_LISTED_INTEGERS:
        raise InvalidRequestError(f"'input' has {count} tokens; the limit is {MAX_LISTED_INTEGERS}.", "input")
    inputs = [each.text if each.HasField("text") else list(each.token_ids.ids) for each in request.inputs]
    dimensions = request.dimensions if request.HasField("dimensions") else None
    return EmbeddingRequest.read(_fields(request.options) | {"input": inputs, "dimensions": dimensions})


def read_score(data: bytes) -> ScoreRequest:
    request = parse_message(pb.ScoreRequest, data)
    texts = {"queries": list(request.queries), "documents": list(request.documents)}
    return ScoreRequest.read(_fields(request.options) | texts | {"instruction": request.instruction or None})


def write_pooled(pooled: Pooled) -> bytes:
    usage = pb.Usage(prompt_tokens=pooled.prompt_tokens, cached_tokens=pooled.cached_tokens)
    if pooled.values.ndim == 1:
        return pb.ScoreResponse(scores=pooled.values.tolist(), usage=usage).SerializeToString()
    response = pb.EmbedResponse(usage=usage)
    for vector in pooled.values:
        response.embeddings.add(values=vector.tolist())
    return response.SerializeToString()


def _fields(options: pb.PoolingOptions) -> dict[str, Any]:
    return {field.name: value for field, value in options.ListFields()}
