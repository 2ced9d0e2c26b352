"""The engine owns the requests, so that they outlive the replicas that they run on."""

import asyncio
import logging
from collections import Counter, deque
from collections.abc import Iterable, Mapping
from dataclasses import fields, replace

from shardline.config.settings import QueueLimit
from shardline.contracts.sampling import Adapter, Sampling
from shardline.coordinator.engine import quarantine, routing
from shardline.coordinator.engine.interface import EngineState, EngineStats, Phase, Submission
from shardline.coordinator.engine.quota import has_room
from shardline.coordinator.engine.replica import Replica
from shardline.coordinator.engine.streams import Feed, Outbox
from shardline.coordinator.scheduling.cache.index import CacheIndex
from shardline.coordinator.scheduling.request import NOT_RUNNING, Request
from shardline.errors import GenerationError, InvalidRequestError, QueueFullError, ShardlineError, UnavailableError
from shardline.v1 import worker_pb2

log = logging.getLogger(__name__)

MAX_HELD_PIXEL_BYTES = 8 * 2**30  # A request keeps its images, since it may have to be computed again.


class Engine:
    def __init__(self, queue_limit: QueueLimit) -> None:
        self.queue_limit = queue_limit  # Replaced once the model is known.
        self.changed = asyncio.Event()  # Set when the phase or the replicas change.
        self.max_model_len = 0
        self.refusal = EngineState().refusal
        self.is_leaving = False
        self.cache_index: CacheIndex | None = None  # For KV events. Set before the first replica.
        self._adapters: Mapping[str, Adapter] = {}
        self._closed_phase: Phase = "starting"  # The phase while there is a refusal.
        self._replicas: list[Replica] = []
        self._feeds: dict[Request, Feed] = {}  # Of every unfinished request.
        self._homes: dict[Request, Replica] = {}  # A request with no home is in one of these two:
        self._unplaced: deque[Request] = deque()
        self._suspects: deque[Request] = deque()
        self._trials: dict[Replica, Request] = {}  # Replicas that run one request alone.
        self._history = EngineStats()  # The totals that no present replica holds.

    @property
    def phase(self) -> Phase:
        if self.refusal is not None:
            return self._closed_phase
        if not self._replicas:
            return "recovering"
        return "draining" if self.is_leaving or all(replica.draining for replica in self._replicas) else "serving"

    def state(self, fingerprint: str | None) -> EngineState:
        is_full = self._count_waiting() >= self.queue_limit.size
        replicas = len(self._replicas)
        return EngineState(self.phase, self.refusal, self.max_model_len, replicas, is_full, fingerprint, self._adapters)

    def check_room(self, client: int, choices: int = 1) -> None:
        if self.refusal is not None:
            raise UnavailableError(self.refusal)
        limit, unit = self.queue_limit
        if self._count_waiting() + choices > limit and not has_room(limit, self._waiting_by_client(), client, choices):
            raise QueueFullError(
                f"The queue is full (it holds {limit} {unit}). Retry later, or raise --max-queued-{unit}."
            )

    def submit(self, submission: Submission, outbox: Outbox, numbers: Iterable[int]) -> None:
        """Each choice's tokens go to `outbox` under its number. Raises QueueFullError or UnavailableError."""
        self.check_room(submission.client, len(submission.choices))
        if submission.images:
            self._check_room_for_pixels(submission)
        for number, (prompt, sampling) in zip(numbers, submission.choices, strict=True):
            request = Request(prompt, sampling, submission.cache_salt, submission.request_id, submission.client)
            request.weight, request.is_streamed = submission.weight, submission.is_streamed
            request.set_images(submission.images)
            self._feeds[request] = Feed(request, outbox, number)
            self._unplaced.append(request)
        self._place_all()

    def stats(self) -> EngineStats:
        parts = [replica.scheduler.stats() for replica in self._replicas]
        held = sum(part.kv_usage * replica.kv_tokens for part, replica in zip(parts, self._replicas, strict=True))
        usage = held / max(1, sum(replica.kv_tokens for replica in self._replicas))
        return replace(_add_up([self._history, *parts]), waiting=self._count_waiting(), kv_usage=usage)

    def on_result(self, replica: Replica, result: worker_pb2.StepResult) -> None:
        feeds = self._feeds
        for request in replica.record(result):
            if request.not_finite:
                self._forget(request).fail(_not_finite_error(replica.dtype))
            elif request.grammar_failure:
                self._fail(request, _grammar_error(request))
            elif request.finish_reason:
                replica.has_finished_a_request = True
                self._forget(request).notify()
            else:
                feeds[request].notify()
        if self._trials:
            self._place_all()
        if len(self._replicas) > 1:
            for request, donor, taker in routing.transfers(self._open_replicas()):
                donor.remove(request)
                self._place(request, taker)

    def on_compiled(self, replica: Replica, compiled: worker_pb2.Compiled) -> None:
        if request := replica.record_compiled(compiled):
            self._fail(request, _grammar_error(request))
            self._place_all()

    def serve_adapters(self, adapters: Mapping[str, Adapter]) -> None:
        self._adapters = adapters
        self.changed.set()
        for replica in self._replicas:
            replica.preload(adapters.values())

    def adapters_in_use(self) -> tuple[list[str], list[str]]:
        """The names of those that have a running request, and of those that have a waiting one."""
        uses = {(a.name, each.added_in_step == NOT_RUNNING) for each in self._feeds if (a := each.sampling.adapter)}
        return sorted(name for name, waits in uses if not waits), sorted(name for name, waits in uses if waits)

    def on_adapter_loaded(self, replica: Replica, loaded: worker_pb2.AdapterLoaded) -> None:
        if loaded.error:
            log.warning("A worker cannot load an adapter, so the requests for it fail. %s", loaded.error)
        for request in replica.record_loaded(loaded):
            self._fail(request, GenerationError("A worker cannot load this adapter. The server's log has the reason."))
        self._place_all()

    def add_replica(self, replica: Replica) -> None:
        self._replicas.append(replica)
        replica.scheduler.report_cache_to(self.cache_index)
        replica.preload(self._adapters.values())
        self._fit_context()
        if self.phase in ("starting", "vacant"):
            self.refusal = None
        if self._suspects:
            # If even this kills the gang, the suspects are not to blame, and the limit on restarts will tell.
            canary = self._trials[replica] = Request([0], Sampling(max_tokens=1, seed=0))
            self._feeds[canary] = Feed(canary, Outbox(lambda news: None), 0)
            self._place(canary, replica)
        self._share_queues()

    def drain_replica(self, replica: Replica) -> None:
        """It gets no more requests, unless it is the only one."""
        replica.draining = True
        self.changed.set()
        self._share_queues()

    def remove_replica(self, replica: Replica, cause: str | None = None) -> None:
        """Its requests go on elsewhere. `cause` is why its gang was lost, if it was."""
        self._replicas.remove(replica)
        replica.scheduler.report_cache_to(None)
        self._fit_context()
        on_trial = self._trials.pop(replica, None)
        in_flight = replica.scheduler.requests_in_flight() if cause else set()
        resumed = replica.scheduler.running
        requests = self._take(replica.scheduler.take_all())
        self._history = _add_up([self._history, replica.scheduler.stats()])
        self._history = replace(self._history, resumed_requests=self._history.resumed_requests + resumed)
        if on_trial and not on_trial.losses.in_a_row:  # The canary.
            requests.remove(on_trial)
            del self._feeds[on_trial]
        for request in in_flight:  # Also one that moved on before the loss was noticed.
            quarantine.record_loss(request, alone=len(in_flight) == 1)
        cleared = []
        for request in requests:
            match quarantine.verdict(request):
                case "clear":
                    cleared.append(request)
                case "guilty" if cause:
                    self._convict(request, cause)
                case _:
                    self._suspects.append(request)
        self._unplaced.extendleft(reversed(cleared))
        self._place_all()

    def count_restart(self) -> None:
        self._history = replace(self._history, gang_restarts=self._history.gang_restarts + 1)

    def leave(self) -> None:
        """Stop being ready, but go on taking requests."""
        self.is_leaving = True
        self.changed.set()

    def close(self, phase: Phase, reason: str) -> None:
        """Refuse new requests. Unless `phase` is "draining", fail the unfinished ones too."""
        if self.phase == "stopped":
            return
        self._closed_phase, self.refusal = phase, reason
        self.changed.set()
        if phase != "draining":
            self._unplaced.clear()
            self._suspects.clear()
            self._trials.clear()
            for replica in self._replicas:
                self._take(replica.scheduler.take_all())
            while self._feeds:
                self._feeds.popitem()[1].fail(UnavailableError(reason))

    def abort(self, outbox: Outbox, number: int) -> None:
        """Harmless if the request has ended."""
        if (request := outbox.close(number)) is None:
            return
        del self._feeds[request]
        if home := self._homes.pop(request, None):
            home.remove(request)
        else:
            (self._suspects if request in self._suspects else self._unplaced).remove(request)
        if self._trials:
            self._place_all()

    def _convict(self, request: Request, cause: str) -> None:
        losses = request.losses.in_a_row
        log.warning(
            "Request %s is failed: it was running at %d losses of a gang in a row.",
            request.id,
            losses,
            extra={"request_id": request.id},
        )
        message = f"This request was running at {losses} worker failures in a row, so it is not tried again."
        self._fail(request, GenerationError(f"{message} The last: {cause}"))

    def _place_all(self) -> None:
        for replica, request in list(self._trials.items()):
            if request not in self._feeds or (request.losses.in_a_row and quarantine.is_cleared(request)):
                del self._trials[replica]
                if self._suspects and not replica.draining:
                    self._begin_trial(replica)
        if self._suspects and not self._trials and (replicas := self._open_replicas()):
            self._begin_trial(min(replicas, key=lambda replica: replica.load))
        if self._unplaced and (replicas := self._open_replicas()):
            while self._unplaced:
                request = self._unplaced.popleft()
                self._place(request, routing.choose_replica(request, replicas))

    def _begin_trial(self, replica: Replica) -> None:
        self._unplaced.extendleft(reversed(self._take(replica.scheduler.take_all())))
        replica.settle()  # Or a loss could not be put down to the suspect.
        while self._suspects and replica not in self._trials:
            if self._place(request := self._suspects.popleft(), replica):
                self._trials[replica] = request

    def _place(self, request: Request, replica: Replica) -> bool:
        if len(request.tokens) >= replica.max_length:
            message = f"The request has {len(request.tokens)} tokens, and the context is now {replica.context}."
            self._fail(request, UnavailableError(f"{message} Set --max-model-len, so that every gang has the same."))
            return False
        self._homes[request] = replica
        replica.add(request)
        return True

    def _open_replicas(self) -> list[Replica]:
        staying = [replica for replica in self._replicas if not replica.draining] or self._replicas
        return [replica for replica in staying if replica not in self._trials]

    def _share_queues(self) -> None:
        """Route the requests that have not started once more, since the choice has changed."""
        for replica in self._replicas:
            if replica not in self._trials:
                self._unplaced.extendleft(reversed(self._take(replica.scheduler.take_waiting())))
        self._place_all()

    def _take(self, requests: list[Request]) -> list[Request]:
        for request in requests:
            del self._homes[request]
        return requests

    def _forget(self, request: Request) -> Feed:
        self._homes.pop(request, None)
        return self._feeds.pop(request)

    def _fail(self, request: Request, error: ShardlineError) -> None:
        self._forget(request).fail(error)

    def _fit_context(self) -> None:
        self.max_model_len = min((replica.context for replica in self._replicas), default=self.max_model_len)
        self.changed.set()

    def _check_room_for_pixels(self, submission: Submission) -> None:
        held = Counter[int]()
        for request in {id(each.images): each for each in self._feeds}.values():  # Choices share theirs.
            held[request.client] += sum(len(image.pixels) for image in request.images)
        if not has_room(MAX_HELD_PIXEL_BYTES, held, submission.client, sum(len(i.pixels) for i in submission.images)):
            raise QueueFullError("Too many images are waiting or being answered. Retry later.")

    def _count_waiting(self) -> int:
        return len(self._unplaced) + len(self._suspects) + sum(each.scheduler.waiting for each in self._replicas)

    def _waiting_by_client(self) -> Counter[int]:
        return Counter(request.client for request in self._feeds if request.added_in_step == NOT_RUNNING)


def _add_up(parts: Iterable[EngineStats]) -> EngineStats:
    names = [field.name for field in fields(EngineStats)]
    return EngineStats(*map(sum, zip(*([getattr(part, name) for name in names] for part in parts), strict=True)))


def _grammar_error(request: Request) -> InvalidRequestError:
    return InvalidRequestError(
        f"The grammar for this request's output failed after {len(request.tokens) - request.prompt_length} tokens "
        f"({request.grammar_failure}). Simplify its schema, regex or tools."
    )


def _not_finite_error(dtype: str) -> GenerationError:
    advice = " float16 overflows easily: serve with --dtype bfloat16." if dtype == "float16" else ""
    return GenerationError(f"The model's outputs for this request held NaN or infinity.{advice}")
