"""A front's threads for images, and its cache of decoded ones: a chat sends all of its images again at each turn."""

import asyncio
import os
from collections import Counter, OrderedDict
from collections.abc import Sequence
from functools import partial

from shardline.coordinator.engine.quota import has_room
from shardline.coordinator.front.chat_prompt import ImageSource, Picture
from shardline.coordinator.front.images.reader import ImageReader, check_total
from shardline.coordinator.front.limits import MAX_PIXEL_BYTES
from shardline.coordinator.front.turns import FairThreads
from shardline.errors import QueueFullError

_DECODERS = min(8, os.cpu_count() or 1)
_FETCHERS = 32  # They mostly wait.
_AT_ONCE = 8  # Of one request's images, between checks of their total.
_CACHE_BYTES = 512 * 2**20


class ImageLoader:
    def __init__(self, reader: ImageReader, caches: bool) -> None:
        self._reader, self._room = reader, _CACHE_BYTES * caches
        self._fetchers = FairThreads(_FETCHERS, "shardline-fetch")
        self._decoders = FairThreads(_DECODERS, "shardline-decode")
        self._cache: OrderedDict[tuple[int, str, bytes], Picture] = OrderedDict()
        self._loading_bytes = Counter[int]()  # By client.

    async def load(self, sources: Sequence[ImageSource], client: int, salt: str, context: int) -> list[Picture]:
        """Raises InvalidRequestError or QueueFullError."""
        self._reader.check_count(len(sources))
        pictures: list[Picture] = []
        held = 0

        def hold(size_bytes: int) -> None:
            nonlocal held
            is_alone = self._loading_bytes[client] == held
            if not is_alone and not has_room(2 * MAX_PIXEL_BYTES, self._loading_bytes, client, size_bytes):
                raise QueueFullError("Too many images are being read. Retry later.")
            held += size_bytes
            self._loading_bytes[client] += size_bytes

        async def load_one(index: int) -> Picture:
            content, digest = await self._fetchers.run(client, partial(self._reader.fetch, index, sources[index]))
            if picture := self._cache.get(key := (client, salt, digest)):
                self._cache.move_to_end(key)
                return picture
            hold(len(content))
            picture = await self._decoders.run(client, partial(self._reader.decode, index, content, digest))
            hold(picture.size_bytes)
            self._keep(key, picture)
            return picture

        try:
            for first in range(0, len(sources), _AT_ONCE):
                batch = map(load_one, range(first, min(first + _AT_ONCE, len(sources))))
                for outcome in await asyncio.gather(*batch, return_exceptions=True):  # So that none outlives `held`.
                    if isinstance(outcome, BaseException):
                        raise outcome
                    pictures.append(outcome)
                check_total(pictures, context)
        finally:
            self._loading_bytes[client] -= held
        return pictures

    def _keep(self, key: tuple[int, str, bytes], picture: Picture) -> None:
        if key not in self._cache:
            self._cache[key] = picture
            self._room -= picture.size_bytes
        while self._room < 0:
            self._room += self._cache.popitem(last=False)[1].size_bytes
