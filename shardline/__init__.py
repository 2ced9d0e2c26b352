"""Shardline: a distributed LLM inference cluster."""

from importlib import import_module
from typing import TYPE_CHECKING

from shardline.errors import (
    AuthenticationError,
    DeadlineExceededError,
    GenerationError,
    InvalidRequestError,
    PermissionDeniedError,
    QueueFullError,
    RateLimitError,
    ShardlineError,
    UnavailableError,
)

if TYPE_CHECKING:
    from shardline.sdk.async_client import AsyncClient, AsyncStream
    from shardline.sdk.client import Client, Stream
    from shardline.sdk.pooling import Embeddings, EmbedOptions, RankedDocument, ScoreOptions, Scores
    from shardline.sdk.requests import ChatOptions, Options
    from shardline.sdk.results import Chunk, Generation, Logprob, ModelInfo, ToolCall, Usage
else:

    def __getattr__(name):
        # Every process imports this package; only those that use the SDK should pay for loading it.
        if name in __all__:
            return getattr(import_module("shardline.sdk"), name)
        raise AttributeError(f"module 'shardline' has no attribute {name!r}")


__all__ = [
    "AsyncClient",
    "AsyncStream",
    "AuthenticationError",
    "ChatOptions",
    "Chunk",
    "Client",
    "DeadlineExceededError",
    "EmbedOptions",
    "Embeddings",
    "Generation",
    "GenerationError",
    "InvalidRequestError",
    "Logprob",
    "ModelInfo",
    "Options",
    "PermissionDeniedError",
    "QueueFullError",
    "RankedDocument",
    "RateLimitError",
    "ScoreOptions",
    "Scores",
    "ShardlineError",
    "Stream",
    "ToolCall",
    "UnavailableError",
    "Usage",
]
