"""The HTTP routes that show the server's state: the probes, /metrics, /status, /version and /profile."""

import time
from dataclasses import asdict

from aiohttp import web
from pydantic import Field

from shardline.coordinator.engine.interface import ClusterStatus
from shardline.coordinator.front.call import CURRENT_CALL
from shardline.coordinator.front.fields import RequestModel, brief
from shardline.coordinator.front.metrics import render_adapters
from shardline.coordinator.front.service import Service
from shardline.errors import InvalidRequestError, UnavailableError
from shardline.system.process import installed_version

# The probes take no key, so they give the phase and not the engine's reason, which may name hosts and files.
_NOT_READY = {
    "starting": "The server is still loading the model.",
    "recovering": "No gang serves. Requests wait for one.",
    "vacant": "No gang serves, and none has come back in time.",
    "draining": "The server is finishing its requests before it exits.",
    "stopped": "The server has stopped.",
}


class ProfilerOffError(InvalidRequestError):
    """A trace was asked of a server that was started without --enable-profiler."""


class ProfileQuery(RequestModel, strict=False):
    seconds: float = Field(1.0, ge=0.01, le=10)
    gang: int | None = Field(None, ge=0)
    rank: int = Field(0, ge=0)


class OperatorRoutes:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._version = installed_version("shardline") or "unknown"

    async def health(self, http: web.Request) -> web.Response:
        return self._probe(passes=self._service.phase not in ("starting", "stopped"))

    async def ready(self, http: web.Request) -> web.Response:
        return self._probe(passes=self._service.phase == "serving")

    async def metrics(self, http: web.Request) -> web.Response:
        headers = {"Content-Type": "text/plain; version=0.0.4; charset=utf-8"}
        usage = await self._service.tenant_usage() if CURRENT_CALL.get().tenant else {}  # Not under --public-metrics.
        body = self._service.metrics.render(self._service.phase == "serving", await self._service.report(), usage)
        if self._service.adapters and (adapters := await self._service.engine.adapter_usage()):
            body += render_adapters(*adapters)
        return web.Response(body=body, headers=headers)

    async def status(self, http: web.Request) -> web.Response:
        service, totals = self._service, self._service.metrics.totals()
        stats, cluster = await service.report() or (None, ClusterStatus([], 0, None))
        return web.json_response(
            {
                "model": service.model_names[0],
                "phase": service.phase,
                "uptime_seconds": time.time() - service.started_at,
                "running": stats.running if stats else 0,
                "waiting": stats.waiting if stats else 0,
                "kv_usage": stats.kv_usage if stats else 0.0,
                "prompt_tokens": int(totals["prompt_tokens"]),
                "generation_tokens": int(totals["generated_tokens"]),
                "gang_restarts": stats.gang_restarts if stats else 0,
                **asdict(cluster),
            }
        )

    async def version(self, http: web.Request) -> web.Response:
        return web.json_response({"version": self._version})

    async def profile(self, http: web.Request) -> web.Response:
        if not self._service.settings.enable_profiler:
            raise ProfilerOffError("Profiling is off. Start the server with --enable-profiler.")
        if unknown := http.query.keys() - ProfileQuery.model_fields.keys():
            raise InvalidRequestError(f"/profile takes seconds, gang and rank, not {brief(min(unknown))}.")
        query = ProfileQuery.read(http.query)
        self._service.backend()
        trace = await self._service.engine.profile(query.gang, query.rank, query.seconds)
        headers = {"Content-Disposition": 'attachment; filename="trace.json.gz"'}
        return web.Response(body=trace, content_type="application/gzip", headers=headers)

    def _probe(self, passes: bool) -> web.Response:
        if not passes:
            raise UnavailableError(_NOT_READY[self._service.phase])
        return web.json_response({"status": "ok"})
