"""The Python client of a Shardline server's gRPC API."""

from shardline.sdk.async_client import AsyncClient, AsyncStream
from shardline.sdk.client import Client, Stream
from shardline.sdk.requests import ChatOptions, Options
from shardline.sdk.results import Chunk, Generation, Logprob, ModelInfo, ToolCall, Usage

__all__ = [
    "AsyncClient",
    "AsyncStream",
    "ChatOptions",
    "Chunk",
    "Client",
    "Generation",
    "Logprob",
    "ModelInfo",
    "Options",
    "Stream",
    "ToolCall",
    "Usage",
]
