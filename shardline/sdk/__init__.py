"""The Python client of a Shardline server's gRPC API. `shardline.__all__` lists its public names."""

# ruff: noqa: F401

from shardline.sdk.async_client import AsyncClient, AsyncStream
from shardline.sdk.client import Client, Stream
from shardline.sdk.pooling import Embeddings, EmbedOptions, RankedDocument, ScoreOptions, Scores
from shardline.sdk.requests import ChatOptions, Options
from shardline.sdk.results import Chunk, Generation, Logprob, ModelInfo, ToolCall, Usage
