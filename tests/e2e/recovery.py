"""Checks of recovery and profiling that the tests on the CPU and on a GPU share."""

import gzip
import json
import threading
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager

from shardline import Client
from tests.serving import Server, wait_until

CONTEXT = 32768
TOKENS_AFTER = 100


@contextmanager
def endless_stream(server: Server, seed: int = 0) -> Iterator[list[int]]:
    """Yields the tokens so far, which a thread keeps reading, once there are some."""
    tokens: list[int] = []
    options = {"seed": seed, "temperature": 1, "frequency_penalty": 0.01, "ignore_eos": True}
    with Client(server.grpc_address) as client, client.stream([1, 3], max_tokens=CONTEXT - 2, **options) as stream:
        tokens += next(stream).token_ids
        reader = threading.Thread(target=lambda: [tokens.extend(chunk.token_ids) for chunk in stream])
        reader.start()
        try:
            yield tokens
            assert reader.is_alive(), "the stream ended"
        finally:
            stream.cancel()
            reader.join()


def wait_for_tokens(tokens: list[int], count: int) -> list[int]:
    wait_until(lambda: len(tokens) >= count, f"{count} tokens")
    return tokens[:count]


def assert_undisturbed(server: Server, tokens: list[int], seed: int = 0) -> None:
    with endless_stream(server, seed) as undisturbed:
        assert tokens == wait_for_tokens(undisturbed, len(tokens))


def wait_for_loss(server: Server, losses: int) -> None:
    wait_until(lambda: server.metric("gang_restarts_total") == losses, "the gang to be lost")


def take_trace(server: Server, query: str) -> list[dict]:
    with urllib.request.urlopen(f"{server.http_url}/profile?{query}", b"", timeout=200) as reply:
        return json.loads(gzip.decompress(reply.read()))["traceEvents"]
