"""The asyncio client: Client's methods, awaited."""

import asyncio
from collections.abc import Sequence
from typing import Any, Self, Unpack

import grpc

from shardline.errors import ShardlineError
from shardline.sdk.base import BaseClient, BaseStream, as_error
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
from shardline.v1 import inference_pb2 as pb

_FIRST_OF_A_BURST = 4


class AsyncStream(BaseStream):
    """The chunks of one reply. Leaving its `async with` block cancels it."""

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        self.cancel()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Chunk:
        try:
            response = await self._read()
        except grpc.RpcError as failure:
            raise as_error(failure, self._address) from None
        except asyncio.CancelledError:
            # gRPC raises this for a cancelled call too, which must not pass for a cancelled task.
            task = asyncio.current_task()
            if task is None or task.cancelling():
                raise
            if self._cancelled:
                raise StopAsyncIteration from None
            raise ShardlineError(f"{self._address}: the client was closed during the reply.") from None
        if not isinstance(response, pb.GenerateResponse):
            raise StopAsyncIteration
        self._call.note(response)
        return Chunk.from_proto(response)

    async def _read(self) -> object:
        """A response, or gRPC's end-of-stream marker."""
        while True:
            try:
                return await self._call.call.read()
            except grpc.RpcError as failure:
                if self._cancelled or self._call.is_complete:
                    return grpc.aio.EOF
                await asyncio.sleep(self._call.pause_after(failure))
            self._call.resend()

    def __del__(self) -> None:
        # A loop that was left with `break` must not keep the server generating.
        if not self._call.call.done():
            self._call.cancel()


class AsyncClient(BaseClient[AsyncStream]):
    """One connection to a server, which the tasks of one event loop may share."""

    _stream_type = AsyncStream
    _loop: asyncio.AbstractEventLoop  # The channel's.
    _burst = 0  # Whole replies asked for in this turn of the loop.

    async def generate(self, prompt: str | Sequence[int], **options: Unpack[Options]) -> Generation:
        await self._let_earlier_leave()
        return await _join(self.stream(prompt, **options))

    async def chat(self, messages: Messages, **options: Unpack[ChatOptions]) -> Generation:
        await self._let_earlier_leave()
        return await _join(self.stream_chat(messages, **options))

    async def embed(self, inputs: Inputs, **options: Unpack[EmbedOptions]) -> Embeddings:
        request = embed_request(inputs, options)
        return Embeddings.from_proto(await self._ask(self._stub.Embed, request, options.get("timeout")))

    async def score(self, queries: Texts, documents: Texts, **options: Unpack[ScoreOptions]) -> Scores:
        request = score_request(queries, documents, options)
        return Scores.from_proto(await self._ask(self._stub.Score, request, options.get("timeout")))

    async def rerank(
        self, query: str, documents: Texts, top_n: int | None = None, **options: Unpack[ScoreOptions]
    ) -> list[RankedDocument]:
        return rank(await self.score(query, documents, **options), documents, top_n)

    async def tokenize(self, prompt: str | Messages, **options: Unpack[TokenizeOptions]) -> list[int]:
        return list(
            (await self._ask(self._stub.Tokenize, tokenize_request(prompt, options), options.get("timeout"))).token_ids
        )

    async def detokenize(self, token_ids: Sequence[int], *, timeout: float | None = None) -> str:
        return str((await self._ask(self._stub.Detokenize, detokenize_request(token_ids), timeout)).text)

    async def model_info(self, *, timeout: float | None = None) -> ModelInfo:
        return ModelInfo.from_proto(await self._ask(self._stub.ModelInfo, pb.ModelInfoRequest(), timeout))

    async def close(self) -> None:
        if channel := self._retire():
            await channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.close()

    async def _let_earlier_leave(self) -> None:
        """Yield to the event loop, so that the first requests of a large `gather` are sent before the rest are built.

        gRPC sends only on the loop's next iteration. Each iteration starts twice as many requests as the last.
        """
        earlier = self._burst
        self._burst += 1
        asyncio.get_running_loop().call_soon(setattr, self, "_burst", 0)
        for _ in range((earlier // _FIRST_OF_A_BURST).bit_length()):
            await asyncio.sleep(0)

    async def _ask(self, method: Any, request: object, timeout: float | None) -> Any:
        try:
            return await method(request, timeout=self._timeout(timeout), metadata=self._metadata)
        except grpc.RpcError as failure:
            raise as_error(failure, self.address) from None

    def _channel_is_dead(self) -> bool:
        return self._loop.is_closed()  # As after each asyncio.run().

    def _open_channel(self, api: Any = grpc.aio) -> Any:
        self._loop = asyncio.get_event_loop()
        return super()._open_channel(api)


async def _join(stream: AsyncStream) -> Generation:
    async with stream:
        return Generation.from_chunks([chunk async for chunk in stream])
