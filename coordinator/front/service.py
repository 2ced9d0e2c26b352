"""What HTTP and gRPC share: whether the server is up, who may call, and the way from a request to the engine."""

import os
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeVar

from shardline.config.settings import Settings
from shardline.coordinator.engine.interface import Phase, Submission, TokenEngine
from shardline.coordinator.engine.quota import has_room
from shardline.coordinator.front.access import ApiKeys
from shardline.coordinator.front.call import Call
from shardline.coordinator.front.choice import Choice, Delta
from shardline.coordinator.front.grammar.pool import GrammarPool
from shardline.coordinator.front.json_text import json_pieces, to_json
from shardline.coordinator.front.metrics import Metrics
from shardline.coordinator.front.reply import Reply
from shardline.coordinator.front.request import GenerationRequest
from shardline.coordinator.front.served_model import Job, ServedModel
from shardline.coordinator.front.turns import FairThreads, FairTurns
from shardline.errors import AuthenticationError, InvalidRequestError, QueueFullError, UnavailableError

_Result = TypeVar("_Result")

_INLINE_BYTES = 2048  # Tokenising this much takes under a millisecond.
INLINE_PER_TURN = 8
_HEAVY_BYTES = 256 * 1024
BYTES_PER_LOGPROB = 10  # Encoding one costs about as much as tokenising this many.
MAX_PREPARING_BYTES = 256 * 2**20  # Past this, only requests that are not heavy get in.
_THREADS = min(32, (os.cpu_count() or 1) + 4)
_CLIENT = ContextVar("client", default=0)  # Of the call that this task serves.


@dataclass(frozen=True, slots=True)
class Backend:
    model: ServedModel
    engine: TokenEngine
    context: int  # The engine's max_model_len when a request came, copied because threads may not touch the engine.


class Service:
    def __init__(self, settings: Settings) -> None:
        """Raises ConfigError."""
        self.settings = settings
        self.model_names = settings.served_model_name or [settings.model]
        self.created = int(time.time())
        self.metrics = Metrics(self.model_names[0], settings)
        self.keys = ApiKeys(settings.api_key)
        self.engine: TokenEngine | None = None
        self.fingerprint: Callable[[], str | None] = lambda: None  # Known once the engine serves.
        self.open_calls = 0
        self.on_loopback = True
        self._open_choices: Counter[int] = Counter()  # By client, from admission until the reply has been read.
        self._model: ServedModel | None = None
        self._grammars: GrammarPool | None = None
        self._stopping = False
        self._preparing, self._preparing_bytes = Counter[int](), Counter[int]()  # By client.
        self._inline_turns = FairTurns(INLINE_PER_TURN)
        self._threads, self._heavy_thread = FairThreads(_THREADS, "shardline-text"), FairThreads(1, "shardline-heavy")

    def start(self, model: ServedModel, engine: TokenEngine) -> None:
        self._model = model
        self._grammars = GrammarPool(model.dialect.grammars) if model.dialect else None
        self.engine = self.metrics.engine = engine

    def stop(self) -> None:
        self._stopping = True
        if self._grammars:
            self._grammars.close()

    @property
    def phase(self) -> Phase:
        if self._stopping:
            return "stopped"
        return "starting" if self.engine is None else self.engine.phase

    def backend(self) -> Backend:
        """Raises UnavailableError unless the server takes requests."""
        if self.engine is not None and self.engine.refusal is not None:
            raise UnavailableError(self.engine.refusal)
        if self._stopping:
            raise UnavailableError("The server is stopping.")
        if self._model is None or self.engine is None:
            raise UnavailableError("The server is still loading the model. Try again shortly.")
        return Backend(self._model, self.engine, self.engine.max_model_len)

    @contextmanager
    def open_call(self, route: str, given_id: str) -> Iterator[Call]:
        call = Call(route, given_id, self.settings)
        self.open_calls += 1
        try:
            yield call
        finally:
            self.open_calls -= 1
            self._open_choices[call.client] -= len(call.reply.choices) if call.reply else 0
            call.log_end()

    def authenticate(self, call: Call, authorization: str) -> None:
        """Raises AuthenticationError."""
        try:
            call.client = self.keys.identify(authorization)
            _CLIENT.set(call.client)
        except AuthenticationError:
            self.metrics.auth_failures += 1
            raise

    @contextmanager
    def preparing(self, *, for_queue: bool = True) -> Iterator[Callable[[int], None]]:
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
                self.backend().engine.check_room(client)
            if not has_place:
                raise QueueFullError("Too many requests are being read. Retry later, or raise --max-queued-requests.")
            yield hold
        except QueueFullError:
            self.metrics.outcomes["queue_full"] += 1
            raise
        finally:
            self._preparing[client] -= 1
            self._preparing_bytes[client] -= held

    async def prepare(self, size_bytes: int, work: Callable[[], _Result]) -> _Result:
        """`run_aside`, for a request that is bound for the queue. Raises what the engine's `check_room` does."""
        if size_bytes <= _INLINE_BYTES:
            # A burst of small requests would otherwise be tokenised in one turn of the loop, with no step between.
            await self._inline_turns.wait(_CLIENT.get())
        self.backend().engine.check_room(_CLIENT.get())  # The queue may have filled since the request came.
        return await self.run_aside(size_bytes, work)

    async def prepare_jobs(
        self, size_bytes: int, read: Callable[[], _Result], generation_of: Callable[[_Result], GenerationRequest]
    ) -> tuple[_Result, list[Job]]:
        """Read a request and tokenise it. Raises what those and `prepare` do."""
        backend = self.backend()

        def jobs_of(request: GenerationRequest) -> list[Job]:
            choices, limit = len(request.prompts) * request.n, self.settings.max_queued_requests
            if choices > max(1, limit):
                field = "n" if request.n > 1 else "prompt"
                message = f"With this '{field}' the request has {choices} choices, but the queue holds only {limit}."
                raise InvalidRequestError(f"{message} Ask for fewer, or raise --max-queued-requests.", field)
            return backend.model.prepare(request, backend.context)

        def work() -> tuple[_Result, list[Job] | None]:
            generation = generation_of(request := read())
            return request, None if size_bytes <= _INLINE_BYTES and generation.is_laborious else jobs_of(generation)

        request, jobs = await self.prepare(size_bytes, work)
        return request, jobs or await self.run_aside(_INLINE_BYTES + 1, partial(jobs_of, generation_of(request)))

    async def check_grammar(self, jobs: list[Job], call: Call) -> list[Job]:
        """A request's jobs, with their grammar if they have one. Raises what GrammarPool.check does."""
        if self._grammars is None or (source := jobs[0].grammar) is None:
            return jobs
        grammar, use = await self._grammars.check(source, call.client, len(jobs))
        samplings = (replace(job.sampling, grammar=grammar, grammar_use=use) for job in jobs)
        return [replace(job, sampling=sampling, grammar=None) for job, sampling in zip(jobs, samplings, strict=True)]

    async def run_aside(self, size_bytes: int, work: Callable[[], _Result]) -> _Result:
        """Do work whose cost grows with `size_bytes` without stalling the loop, which also schedules steps.

        The largest take turns in one thread, which bounds their memory and keeps the others from waiting.
        """
        if size_bytes <= _INLINE_BYTES:
            return work()
        threads = self._heavy_thread if size_bytes > _HEAVY_BYTES else self._threads
        return await threads.run(_CLIENT.get(), work)

    async def encode(self, delta: Delta, encoder: Callable[[Delta], _Result]) -> _Result:
        """Logprobs can run to megabytes, in a whole reply or in the backlog of a slow reader."""
        if not (delta.logprobs or delta.prompt_logprobs):
            return encoder(delta)
        return await self.run_aside(delta.logprob_count * BYTES_PER_LOGPROB, lambda: encoder(delta))

    async def write_json(self, logprobs: int, shape: Callable[[], object]) -> str:
        """As `encode`, for JSON that costs as much to make as so many logprobs."""
        size_bytes = logprobs * BYTES_PER_LOGPROB
        if size_bytes > _HEAVY_BYTES:
            return await self.run_aside(size_bytes, lambda: "".join(json_pieces(shape())))
        return await self.run_aside(size_bytes, lambda: to_json(shape()))

    def submit(self, jobs: list[Job], call: Call, read_cost: float = 1.0) -> Reply:
        """All of the jobs or none. For `read_cost`, see TokenStream.read."""
        engine = self.backend().engine
        submission = Submission(
            [(j.prompt, j.sampling) for j in jobs], call.client, call.request_id, jobs[0].cache_salt
        )
        try:
            self._check_unread(engine, self._open_choices[call.client] + len(jobs))
            streams = engine.submit(submission)
        except QueueFullError:
            self.metrics.outcomes["queue_full"] += 1
            raise
        choices = [Choice(index, jobs[index], stream, self.metrics) for index, stream in enumerate(streams)]
        call.reply = Reply(choices, read_cost)
        self._open_choices[call.client] += len(choices)
        return call.reply

    def _check_unread(self, engine: TokenEngine, open_choices: int) -> None:
        """The engine forgets a request that has finished, but its reply holds memory until it has been read."""
        places, rows = self.settings.max_queued_requests, self.settings.max_num_seqs
        if open_choices > places + rows and open_choices > places + rows * len(engine.status().gangs):
            engine.check_room(_CLIENT.get())
            raise QueueFullError("Too many replies are open. Read or close them, or raise --max-queued-requests.")
