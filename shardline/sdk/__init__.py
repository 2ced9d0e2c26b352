"""The Python client of a Shardline server's gRPC API."""

from shardline.sdk.async_client import AsyncClient, AsyncStream
from shardline.sdk.client import Client, Stream
from shardline.sdk.requests import Options
from shardline.sdk.results import Chunk, Generation, Logprob, ModelInfo, Usage

__all__ = [
    "AsyncClient",
    "AsyncStream",
    "Chunk",
    "Client",
    "Generation",
    "Logprob",
    "ModelInfo",
    "Options",
    "Stream",
    "Usage",
]
