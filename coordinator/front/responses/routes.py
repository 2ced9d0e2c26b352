"""The routes of the Responses API."""

from functools import partial

from aiohttp import web

from shardline.contracts.rpc import MAX_REQUEST_BYTES
from shardline.coordinator.engine.response_store import StoredResponse
from shardline.coordinator.front.call import CURRENT_CALL
from shardline.coordinator.front.fields import brief
from shardline.coordinator.front.http.adapter import send_events
from shardline.coordinator.front.http.errors import PreviousResponseError, UnknownResponseError, read_body
from shardline.coordinator.front.http.writer import send_body
from shardline.coordinator.front.openai.logprobs import Json
from shardline.coordinator.front.openai.request import UnknownFieldLog
from shardline.coordinator.front.request import GenerationRequest
from shardline.coordinator.front.responses.events import ResponseEvents, overflow_stream
from shardline.coordinator.front.responses.items import ITEMS, pack
from shardline.coordinator.front.responses.peers import Peers
from shardline.coordinator.front.responses.request import ResponseForm, read_generation, read_turn
from shardline.coordinator.front.served_model import Job
from shardline.coordinator.front.service import Service
from shardline.errors import ContextLengthError, InvalidRequestError

_NOT_STORED = {
    "expired": "has expired: the store was full, and it was the least recently used.",
    "unknown": "is not stored for this API key. Was it deleted, or made with 'store' false or before a restart?",
    "unanswered": "was not found, and a replica that may hold it did not answer.",
}


class ResponsesRoutes:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._peers = Peers(service.settings)
        self._unknown_fields = UnknownFieldLog()
        self._hosted_tools = UnknownFieldLog("Leaving out tools of type %s, which this server cannot run.")

    async def create(self, http: web.Request) -> web.StreamResponse:
        service, call = self._service, CURRENT_CALL.get()
        try:
            generation, jobs, form, conversation = await self._prepare(http)
        except ContextLengthError as error:
            if not http.headers.get("originator", "").lower().startswith("codex"):
                raise
            # Codex always streams, and compacts its history after this event but not after a 400.
            return web.Response(text=overflow_stream(call.explain(error)), content_type="text/event-stream")
        with service.keeping(len(form.echo) + len(conversation), len(jobs[0].prompt)):
            with await service.submit(generation, jobs, call) as reply:
                keep = partial(self._keep, conversation)
                writer = ResponseEvents(form, reply, service.fingerprint(reply.adapter), keep)
                if form.stream:
                    return await send_events(http, reply, writer)
                await writer.events((await reply.read_all())[0])
            return await send_body(http, writer.body)

    async def retrieve(self, http: web.Request) -> web.StreamResponse:
        if http.query.get("stream", "false") != "false":
            raise InvalidRequestError("A stored response cannot be streamed. Leave out 'stream'.", "stream")
        async with self._service.preparing(for_queue=False) as hold:
            body = (await self._find(http.match_info["id"])).body
            hold(len(body))  # Until it has been read.
            return await send_body(http, body)

    async def delete(self, http: web.Request) -> web.Response:
        async with self._service.preparing(for_queue=False):
            await self._find(response_id := http.match_info["id"], delete=True)
        return web.json_response({"id": response_id, "object": "response", "deleted": True})

    async def _prepare(self, http: web.Request) -> tuple[GenerationRequest, list[Job], ResponseForm, bytes]:
        """The last is the conversation so far, if it is to be stored."""
        service = self._service
        service.backend()
        async with service.preparing() as hold:
            body = await read_body(http, hold)
            turn = await service.run_on_model(len(body), partial(read_turn, body, service.model_names))
            earlier = await self._conversation(turn.previous_id) if turn.previous_id else b""
            hold(len(earlier))
            read = partial(read_generation, turn.packed, conversation := earlier + turn.conversation)
            try:
                generation, _, jobs = await service.prepare(len(turn.packed) + len(conversation), read)
            except InvalidRequestError as error:
                turn.respell(error)
                raise
        self._unknown_fields.note(turn.unknown_fields)
        self._hosted_tools.note(turn.hosted_tools)
        CURRENT_CALL.get().log_prompts(generation.prompts)
        return generation, jobs, turn.form, conversation if turn.form.store else b""

    async def _find(self, response_id: str, delete: bool = False) -> StoredResponse:
        self._service.backend()
        call = CURRENT_CALL.get()
        own = await self._service.engine.find_response(call.client, response_id, delete)
        found = await self._peers.find(call.tenant, response_id, delete) if own == "unknown" else own
        if isinstance(found, str):
            raise UnknownResponseError(f"The response {brief(response_id)} {_NOT_STORED[found]}")
        return found

    async def _conversation(self, response_id: str) -> bytes:
        field = "previous_response_id"
        try:
            conversation = (await self._find(response_id)).conversation
        except UnknownResponseError as error:
            raise PreviousResponseError(f"{error} Send the whole conversation as 'input'.", field) from None
        if len(conversation) > MAX_REQUEST_BYTES:
            message = f"The conversation of '{field}' has over {MAX_REQUEST_BYTES} bytes. Start a shorter one."
            raise InvalidRequestError(message, field)
        return conversation

    async def _keep(self, conversation: bytes, response_id: str, body: bytes, output: list[Json]) -> None:
        stored = StoredResponse(body, conversation + pack(ITEMS.validate_python(output)))
        await self._service.engine.store_response(CURRENT_CALL.get().client, response_id, stored)
