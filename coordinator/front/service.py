"""What HTTP and gRPC share: whether the server is up, who may call, and the way from a request to the engine."""

import asyncio
import os
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, TypeVar

from shardline.config.settings import Settings
from shardline.contracts.rpc import REQUEST_ID_HEADER
from shardline.contracts.sampling import Adapter, Sampling
from shardline.contracts.system_fingerprint import adapter_fingerprint
from shardline.coordinator.engine.interface import ClusterStatus, EngineStats, Phase, Submission
from shardline.coordinator.engine.ledger import Usage
from shardline.coordinator.engine.quota import has_room
from shardline.coordinator.engine.remote import RemoteEngine
from shardline.coordinator.front.call import Call
from shardline.coordinator.front.chat_prompt import ChatPrompt
from shardline.coordinator.front.choice import Choice
from shardline.coordinator.front.grammar.pool import GrammarPool
from shardline.coordinator.front.helper import Helper
from shardline.coordinator.front.json_text import json_pieces, to_json
from shardline.coordinator.front.launch import Launch
from shardline.coordinator.front.metrics import Metrics
from shardline.coordinator.front.openai.request import check_model
from shardline.coordinator.front.reply import Reply
from shardline.coordinator.front.request import GenerationRequest
from shardline.coordinator.front.served_model import Job, ServedModel
from shardline.coordinator.front.turns import FairSemaphore, FairThreads
from shardline.coordinator.front.usage import UsageMeter
from shardline.errors import AuthenticationError, InvalidRequestError, QueueFullError, RateLimitError, UnavailableError
from shardline.system.ports import is_loopback

if TYPE_CHECKING:
    from shardline.coordinator.front.images.loader import ImageLoader
    from shardline.coordinator.front.tracing import Tracer

_Result = TypeVar("_Result")

_INLINE_BYTES = 2048  # Tokenising this much takes under a millisecond.
INLINE_PER_TURN = 8
_HEAVY_BYTES = 256 * 1024
BYTES_PER_LOGPROB = 10  # Encoding one costs about as much as tokenising this many.
MAX_PREPARING_BYTES = 256 * 2**20  # Past this, only requests that are not heavy get in.
MAX_KEPT_BYTES = 256 * 2**20
_KEPT_BYTES_PER_TOKEN = 8  # So much is the prompt's own text, which the queue's limits already bound.
_THREADS = min(32, (os.cpu_count() or 1) + 4)
_CLIENT = ContextVar("client", default=0)  # Of the call that this task serves.


@dataclass(frozen=True, slots=True)
class Backend:
    model: ServedModel
    context: int  # The engine's max_model_len when a request came.


class Service:
    def __init__(self, launch: Launch, front: int) -> None:
        self.settings = settings = launch.settings
        self._base_names = settings.model_names
        self._model: ServedModel | None = None
        self.started_at, self.on_loopback = launch.started_at, is_loopback(launch.host)
        self.metrics = Metrics(self.model_names[0], settings, launch.counts_fd, front)
        self.counts = self.metrics.own
        self.keys = launch.keys  # Replaced at a reload.
        self.tracer = _tracer(settings.otlp_traces_endpoint, self.model_names[0])
        self._meter = UsageMeter(lambda usages: self.engine.record_usage(usages))
        self.engine: RemoteEngine  # Set by `start`, as is the next.
        self._helper: Helper
        self.open_calls = 0
        self._open_choices: Counter[int] = Counter()  # By client, from admission until the reply has been read.
        self._grammars: GrammarPool | None = None
        self._images: ImageLoader | None = None
        self._stopping = False
        self._preparing, self._preparing_bytes = Counter[int](), Counter[int]()  # By client.
        self._kept_bytes = Counter[int]()
        self._inline_turns = FairSemaphore(INLINE_PER_TURN)
        self._threads, self._heavy_thread = FairThreads(_THREADS, "shardline-text"), FairThreads(1, "shardline-heavy")

    def start(self, model: ServedModel, engine: RemoteEngine) -> None:
        self._model, self.engine, self._helper = model, engine, Helper(model)
        self._grammars = GrammarPool(model.dialect.grammars) if model.dialect else None
        if model.images:
            from shardline.coordinator.front.images.loader import ImageLoader  # It loads Pillow.

            self._images = ImageLoader(model.images, self.settings.enable_prefix_caching)
            # Most images make a body heavy, and the first should not wait for the helper to start.
            self._helper_start = asyncio.ensure_future(self._heavy_thread.run(0, self._helper.start))

    def stop(self) -> None:
        self._stopping = True
        if self._model:
            self._helper.close()
        if self._grammars:
            self._grammars.close()

    @property
    def adapters(self) -> Mapping[str, Adapter]:
        return self.engine.state.adapters if self._model else {}

    @property
    def model_names(self) -> list[str]:
        """The base model's, then the adapters'."""
        return [*self._base_names, *self.adapters] if self.adapters else self._base_names

    def adapter_named(self, model: str) -> Adapter | None:
        """None for the base model. Raises UnknownModelError."""
        if model and model not in self.adapters:
            check_model(model, self.model_names)
        return self.adapters.get(model)

    def fingerprint(self, adapter: Adapter | None) -> str | None:
        """The `system_fingerprint` of an adapter, or of the base model."""
        base = self.engine.state.fingerprint
        return adapter_fingerprint(base, adapter.digest) if base and adapter else base

    @property
    def phase(self) -> Phase:
        if self._stopping:
            return "stopped"
        return self.engine.state.phase if self._model else "starting"

    async def report(self) -> tuple[EngineStats, ClusterStatus] | None:
        return await self.engine.report() if self._model else None

    async def tenant_usage(self) -> Mapping[str, Usage]:
        return await self.engine.tenant_usage() if self._model else {}

    def backend(self) -> Backend:
        """Raises UnavailableError unless the server takes requests."""
        if self._model is None:
            raise UnavailableError("The server is still loading the model. Try again shortly.")
        if (state := self.engine.state).refusal or self._stopping:
            raise UnavailableError(state.refusal or "The server is stopping.")
        return Backend(self._model, state.max_model_len)

    @contextmanager
    def open_call(self, route: str, headers: Mapping[str, str]) -> Iterator[Call]:
        call = Call(route, headers.get(REQUEST_ID_HEADER, ""), self.settings)
        self.open_calls += 1
        try:
            yield call
        finally:
            self.open_calls -= 1
            self._open_choices[call.client] -= len(call.reply.choices) if call.reply else 0
            if call.reply and call.tenant:
                self._meter.close(call.reply)
            if self.tracer and not call.is_routine:
                call.trace_id = self.tracer.record(call, headers)
            call.log_end()

    def authenticate(self, call: Call, authorization: str, api_key: str = "") -> None:
        """Raises AuthenticationError."""
        if call.route == "/metrics" and self.settings.public_metrics and not (authorization or api_key):
            return
        try:
            call.client, call.tenant = self.keys.identify(call.route, authorization, api_key)
            _CLIENT.set(call.client)
        except AuthenticationError:
            self.counts.add("auth_failures")
            raise

    @asynccontextmanager
    async def preparing(self, *, for_queue: bool = True) -> AsyncIterator[Callable[[int], None]]:
        """A place among the requests that are being read and tokenised, which the engine's queue cannot see.

        Yields a function that takes the size of each part read. Both raise QueueFullError.
        """
        client, held = _CLIENT.get(), 0
        places = self.settings.max_num_seqs + self.settings.max_queued_requests
        has_place = has_room(places, self._preparing, client)

        def hold(size_bytes: int) -> None:
            nonlocal held
            is_alone = self._preparing[client] == 1  # As `has_room` has it, a client's first request always gets in.
            fits = is_alone or has_room(MAX_PREPARING_BYTES, self._preparing_bytes, client, size_bytes)
            held += size_bytes
            self._preparing_bytes[client] += size_bytes
            if held > _HEAVY_BYTES and not fits:
                raise QueueFullError("Too many large requests are being read. Retry later.")

        self._preparing[client] += 1
        try:
            if for_queue:
                self.backend()
                await self.engine.check_room(client)
            if not has_place:
                raise QueueFullError("Too many requests are being read. Retry later, or raise --max-queued-requests.")
            yield hold
        except QueueFullError:
            self.counts.add("queue_full")
            raise
        finally:
            self._preparing[client] -= 1
            self._preparing_bytes[client] -= held

    @contextmanager
    def keeping(self, size_bytes: int, prompt_tokens: int) -> Iterator[None]:
        """Room for what a reply keeps of its request, which a short prompt does not bound. Raises QueueFullError."""
        client, excess = _CLIENT.get(), size_bytes - prompt_tokens * _KEPT_BYTES_PER_TOKEN
        counted = excess if excess > _HEAVY_BYTES else 0
        if counted and not has_room(MAX_KEPT_BYTES, self._kept_bytes, client, counted):
            self.counts.add("queue_full")
            raise QueueFullError("Too many large requests are being answered. Retry later.")
        self._kept_bytes[client] += counted
        try:
            yield
        finally:
            self._kept_bytes[client] -= counted

    async def prepare(
        self, size_bytes: int, read: Callable[[], tuple[GenerationRequest, _Result]]
    ) -> tuple[GenerationRequest, _Result, list[Job]]:
        """Read a request, tokenise it and check its grammar. `read` must pickle, and may return more of its own."""
        client, sent_bytes = _CLIENT.get(), size_bytes
        if size_bytes <= _INLINE_BYTES:  # A few in each turn of the loop, or a burst would hold up the streams.
            asyncio.get_running_loop().call_soon((await self._inline_turns.acquire(client)).close)
        await self.engine.check_room(client)  # The queue may have filled since the request came.
        if size_bytes <= _INLINE_BYTES:
            parsed = read()
            read, size_bytes = lambda: parsed, _INLINE_BYTES + 1 if parsed[0].is_laborious else 0
        request, rest, jobs = await self.run_on_model(size_bytes, partial(_read_jobs, read, self.settings, client))
        if not jobs:
            request, jobs = await self._prepare_with_images(request, sent_bytes)
        if self._grammars and self._model and (source := jobs[0].grammar):
            eos = self._model.eos_token_ids
            samplings = [_ending_with_its_grammar(job.sampling, eos) for job in jobs]
            grammar, use = await self._grammars.check(source, client, len(jobs))
            samplings = [replace(sampling, grammar=grammar, grammar_use=use) for sampling in samplings]
            jobs = [replace(job, sampling=each, grammar=None) for job, each in zip(jobs, samplings, strict=True)]
        if adapter := self.adapter_named(request.model):
            jobs = [replace(job, sampling=replace(job.sampling, adapter=adapter)) for job in jobs]
        return request, rest, jobs

    async def _prepare_with_images(
        self, request: GenerationRequest, size_bytes: int
    ) -> tuple[GenerationRequest, list[Job]]:
        """Images are decoded side by side in this process, and their pixels never go to the helper."""
        client, (prompt,) = _CLIENT.get(), request.prompts
        assert self._images and isinstance(prompt, ChatPrompt)
        pictures = await self._images.load(prompt.image_sources, client, request.cache_salt, self.backend().context)
        text_bytes = max(_INLINE_BYTES + 1, size_bytes - sum(len(source.url) for source in prompt.image_sources))
        prompt = replace(prompt, image_sources=(), pictures=tuple(picture.without_pixels() for picture in pictures))
        read = partial(_as_read, request.model_copy(update={"prompts": [prompt]}))
        request, _, jobs = await self.run_on_model(text_bytes, partial(_read_jobs, read, self.settings, client))
        pixels = {frame.digest: frame.pixels for picture in pictures for frame in picture.frames}
        images = tuple(replace(image, pixels=pixels[image.digest]) for image in jobs[0].images)
        return request, [replace(job, images=images) for job in jobs]

    async def answer_aside(self, size_bytes: int, work: Callable[[Backend], _Result]) -> _Result:
        """As `run_on_model`, for work that reads a chat's images itself: a short body may name or hold a large one."""
        return await self.run_on_model(max(size_bytes, _INLINE_BYTES + 1) if self._images else size_bytes, work)

    async def run_on_model(self, size_bytes: int, work: Callable[[Backend], _Result]) -> _Result:
        """As `run_aside`, for reading a request. The largest go to the helper process, so `work` must pickle."""
        backend = self.backend()
        if size_bytes > _HEAVY_BYTES:
            return await self.run_aside(size_bytes, partial(self._helper.run, partial(_on, work, backend.context)))
        return await self.run_aside(size_bytes, partial(work, backend))

    async def run_aside(self, size_bytes: int, work: Callable[[], _Result]) -> _Result:
        """Do work whose cost grows with `size_bytes` without stalling this front's streams.

        The largest take turns in one thread, which bounds their memory and keeps the others from waiting.
        """
        if size_bytes <= _INLINE_BYTES:
            return work()
        threads = self._heavy_thread if size_bytes > _HEAVY_BYTES else self._threads
        return await threads.run(_CLIENT.get(), work)

    async def write_json(self, logprobs: int, shape: Callable[[], object]) -> str:
        """As `run_aside`, for JSON that costs as much to make as so many logprobs."""
        size_bytes = logprobs * BYTES_PER_LOGPROB
        if size_bytes > _HEAVY_BYTES:
            return await self.run_aside(size_bytes, lambda: "".join(json_pieces(shape())))
        return await self.run_aside(size_bytes, lambda: to_json(shape()))

    async def submit(self, request: GenerationRequest, jobs: list[Job], call: Call) -> Reply:
        """All of the jobs or none."""
        choices, client, began = [(job.prompt, job.sampling) for job in jobs], call.client, time.monotonic()
        submission = Submission(
            choices, client, call.request_id, jobs[0].cache_salt, request.seed != -1, request.stream
        )
        if jobs[0].images:
            submission = replace(submission, images=jobs[0].images)
        if tenant := call.tenant:
            prompt_tokens = sum(job.input_tokens for job in jobs)
            submission = replace(submission, tenant=tenant.name, weight=tenant.weight, prompt_tokens=prompt_tokens)
        self._open_choices[client] += len(jobs)
        try:
            await self._check_unread(client)
            streams = await self.engine.submit(submission)
        except BaseException as error:
            self._open_choices[client] -= len(jobs)
            self.counts.add("queue_full", isinstance(error, QueueFullError) and not isinstance(error, RateLimitError))
            raise
        call.reply = Reply([Choice(n, jobs[n], stream, self.counts, began) for n, stream in enumerate(streams)])
        if tenant:
            self._meter.open(call.reply, tenant.name)
        return call.reply

    async def _check_unread(self, client: int) -> None:
        """The engine forgets a request that has finished, but its reply holds memory until it has been read."""
        rows = self.settings.max_num_seqs * max(1, self.engine.state.replicas)
        limit, unit = self.settings.queue_limit(pools=bool(self._model and self._model.spec.pooler))
        if self._open_choices[client] > limit + rows:
            await self.engine.check_room(client)
            raise QueueFullError(f"Too many replies are open. Read or close them, or raise --max-queued-{unit}.")


def _tracer(endpoint: str | None, model_name: str) -> "Tracer | None":
    if not endpoint:
        return None
    from shardline.coordinator.front.tracing import Tracer  # Slow to import.

    return Tracer(endpoint, model_name)


def _on(work: Callable[[Backend], _Result], context: int, model: ServedModel) -> _Result:
    return work(Backend(model, context))


def _as_read(request: GenerationRequest) -> tuple[GenerationRequest, None]:
    return request, None


def _read_jobs(
    read: Callable[[], tuple[GenerationRequest, _Result]], settings: Settings, client: int, backend: Backend
) -> tuple[GenerationRequest, _Result, list[Job]]:
    """There are no jobs yet if the request has images to load."""
    request, rest = read()
    choices, limit = len(request.prompts) * request.n, settings.max_queued_requests
    if choices > limit:
        field = "n" if request.n > 1 else "prompt"
        message = f"With this '{field}' the request has {choices} choices, but the queue holds only {limit}."
        raise InvalidRequestError(f"{message} Ask for fewer, or raise --max-queued-requests.", field)
    if backend.model.images and isinstance(chat := request.prompts[0], ChatPrompt) and chat.image_sources:
        return request, rest, []
    # These may be large, and the jobs have all that is needed of them.
    prompts = request.prompts if settings.enable_log_requests else []
    dropped = {"output_format": None, "allowed_token_ids": None, "prompts": prompts}
    jobs = backend.model.prepare(request, backend.context, client if settings.enable_prefix_caching else None)
    return request.model_copy(update=dropped), rest, jobs


def _ending_with_its_grammar(sampling: Sampling, eos: frozenset[int]) -> Sampling:
    """Nothing can follow a complete grammar, so to ignore EOS is only to put it off for as long as the grammar lets."""
    if eos <= sampling.stop_token_ids:
        return sampling
    if sampling.stop_token_ids:
        message = "Structured output takes 'ignore_eos' or 'stop_token_ids', but not both. Leave one out."
        raise InvalidRequestError(message, "ignore_eos")
    return replace(sampling, stop_token_ids=eos, min_tokens=sampling.max_tokens)
