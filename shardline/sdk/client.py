"""The blocking client."""

from collections.abc import Sequence
from functools import partial
from typing import Any, Self, Unpack

import grpc

from shardline.sdk.base import BaseClient, BaseStream, as_error
from shardline.sdk.interrupts import ReadAhead, start_in_background, uninterrupted
from shardline.sdk.pooling import (
    Embeddings,
    EmbedOptions,
    Inputs,
    RankedDocument,
    ScoreOptions,
    Scores,
    Texts,
    embed_request,
    rank,
    score_request,
)
from shardline.sdk.requests import ChatOptions, Messages, Options, TokenizeOptions, detokenize_request, tokenize_request
from shardline.sdk.results import Chunk, Generation, ModelInfo
from shardline.sdk.resuming import ResumableCall
from shardline.v1 import inference_pb2 as pb


class Stream(BaseStream):
    """The chunks of one reply. Leaving its `with` block cancels it."""

    def __init__(self, call: ResumableCall, address: str) -> None:
        super().__init__(call, address)
        self._responses: ReadAhead[pb.GenerateResponse] = ReadAhead(call.responses())

    def cancel(self) -> None:
        """Abort the request; iteration then ends without an error. Harmless once the reply has ended."""
        self._cancelled = True
        if not self._responses.has_ended:
            uninterrupted(self._call.cancel)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.cancel()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Chunk:
        if not self._cancelled and (response := self._responses.take()) is not None:
            return Chunk.from_proto(response)
        if self._cancelled or (failure := self._responses.failure) is None:
            raise StopIteration
        raise as_error(failure, self._address) if isinstance(failure, grpc.RpcError) else failure

    def __del__(self) -> None:
        # The reading thread keeps the call alive, so gRPC would not cancel a dropped stream itself. This must not
        # wait: the collector may run it while gRPC holds the channel's lock.
        if hasattr(self, "_responses") and not self._responses.has_ended:
            start_in_background(self._call.cancel)


class Client(BaseClient[Stream]):
    """One connection to a server, which threads may share."""

    _stream_type = Stream

    def generate(self, prompt: str | Sequence[int], **options: Unpack[Options]) -> Generation:
        """Continue a text or a list of token ids."""
        with self.stream(prompt, **options) as stream:
            return Generation.from_chunks(list(stream))

    def chat(self, messages: Messages, **options: Unpack[ChatOptions]) -> Generation:
        """Answer messages such as [{"role": "user", "content": "Hello"}]."""
        with self.stream_chat(messages, **options) as stream:
            return Generation.from_chunks(list(stream))

    def embed(self, inputs: Inputs, **options: Unpack[EmbedOptions]) -> Embeddings:
        """Embed a text, or each of a list of texts or of lists of token ids."""
        return Embeddings.from_proto(self._ask("Embed", embed_request(inputs, options), options.get("timeout")))

    def score(self, queries: Texts, documents: Texts, **options: Unpack[ScoreOptions]) -> Scores:
        """Score each document against one query, or against a query of its own."""
        return Scores.from_proto(self._ask("Score", score_request(queries, documents, options), options.get("timeout")))

    def rerank(
        self, query: str, documents: Texts, top_n: int | None = None, **options: Unpack[ScoreOptions]
    ) -> list[RankedDocument]:
        """The documents, or the `top_n`, best first."""
        return rank(self.score(query, documents, **options), documents, top_n)

    def tokenize(self, prompt: str | Messages, **options: Unpack[TokenizeOptions]) -> list[int]:
        """The token ids that the model would be given for a text or a chat."""
        return list(self._ask("Tokenize", tokenize_request(prompt, options), options.get("timeout")).token_ids)

    def detokenize(self, token_ids: Sequence[int], *, timeout: float | None = None) -> str:
        """The text of token ids, special tokens included."""
        return str((self._ask("Detokenize", detokenize_request(token_ids), timeout)).text)

    def model_info(self, *, timeout: float | None = None) -> ModelInfo:
        return ModelInfo.from_proto(self._ask("ModelInfo", pb.ModelInfoRequest(), timeout))

    def close(self) -> None:
        """Disconnect, which aborts any open streams."""
        if channel := self._retire():
            uninterrupted(channel.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def _start(self, prompt: pb.Prompt, options: Options) -> Stream:
        return uninterrupted(partial(super()._start, prompt, options))

    def _ask(self, method: str, request: object, timeout: float | None) -> Any:
        def ask() -> Any:
            try:
                return getattr(self._stub, method)(request, timeout=self._timeout(timeout), metadata=self._metadata)
            except grpc.RpcError as failure:
                raise as_error(failure, self.address) from None

        return uninterrupted(ask)
