"""vLLM's routes for loading and unloading LoRA adapters."""

from typing import Annotated, TypeVar

from aiohttp import web
from pydantic import Field

from shardline.config.lora import ADAPTER_NAME, NAME_RULE
from shardline.coordinator.front.fields import RequestModel, brief, must_be
from shardline.coordinator.front.http.errors import LoraUpdatesOffError, read_body
from shardline.coordinator.front.json_text import parse_json
from shardline.coordinator.front.openai.request import UnknownModelError
from shardline.coordinator.front.service import Service


class UnloadAdapterRequest(RequestModel):
    lora_name: Annotated[str, Field(pattern=f"^{ADAPTER_NAME}$"), must_be(f"a name of {NAME_RULE}")]


class LoadAdapterRequest(UnloadAdapterRequest):
    lora_path: str = Field(min_length=1, max_length=4096)
    load_inplace: bool = False


_Request = TypeVar("_Request", bound=UnloadAdapterRequest)


class LoraRoutes:
    def __init__(self, service: Service) -> None:
        self._service = service

    async def load(self, http: web.Request) -> web.Response:
        given = await self._read(http, LoadAdapterRequest)
        await self._service.engine.load_adapter(given.lora_name, given.lora_path, given.load_inplace)
        return web.Response(text=f"Success: LoRA adapter '{given.lora_name}' added successfully.")

    async def unload(self, http: web.Request) -> web.Response:
        name = (await self._read(http, UnloadAdapterRequest)).lora_name
        if not await self._service.engine.unload_adapter(name):
            raise UnknownModelError(f"No adapter {brief(name)} is loaded. /v1/models lists them.", "lora_name")
        return web.Response(text=f"Success: LoRA adapter '{name}' removed successfully.")

    async def _read(self, http: web.Request, kind: type[_Request]) -> _Request:
        service, settings = self._service, self._service.settings
        if not (settings.allow_runtime_lora_updating and (settings.enable_lora or settings.lora_modules)):
            raise LoraUpdatesOffError(
                "Adapters cannot be loaded or unloaded here. "
                "Start the server with --enable-lora and --allow-runtime-lora-updating."
            )
        service.backend()
        async with service.preparing(for_queue=False) as hold:
            body = await read_body(http, hold)
            return await service.run_aside(len(body), lambda: kind.read(parse_json(body, "The request body")))
