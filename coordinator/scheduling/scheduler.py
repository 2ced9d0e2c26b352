"""Continuous batching. Steps are planned before the results of earlier ones are back.

Workers run steps in order. So whatever a planned step writes is there for every later step, and a row
or block may go to a new owner while steps that use it for the old one are still in flight.
"""

import time
from array import array
from collections import deque
from dataclasses import dataclass, field, replace
from itertools import count, cycle

from shardline.config.cache_groups import CacheGroups
from shardline.config.speculation import Speculation
from shardline.contracts.sampling import NO_TOKEN, NOT_FINITE, REJECTED
from shardline.coordinator.engine.interface import EngineStats
from shardline.coordinator.scheduling import messages, prompt_order
from shardline.coordinator.scheduling.adapters import AdapterPool
from shardline.coordinator.scheduling.admission import AdmissionControl
from shardline.coordinator.scheduling.block_pool import BlockPool
from shardline.coordinator.scheduling.cache.host import HostCache, HostLimits
from shardline.coordinator.scheduling.cache.index import CacheIndex
from shardline.coordinator.scheduling.cache.manager import CacheManager, Hit
from shardline.coordinator.scheduling.cache_order import choose_next
from shardline.coordinator.scheduling.chunking import ChunkSizer, causal_pairs
from shardline.coordinator.scheduling.drafting import SpeculationGate
from shardline.coordinator.scheduling.fair_queue import FairQueue
from shardline.coordinator.scheduling.images import EncoderCache
from shardline.coordinator.scheduling.matchers import MatcherPool
from shardline.coordinator.scheduling.messages import StepPlan
from shardline.coordinator.scheduling.microbatches import Microbatches
from shardline.coordinator.scheduling.pacing import Pacer
from shardline.coordinator.scheduling.replies import ReplyLog
from shardline.coordinator.scheduling.request import NOT_RUNNING, Request, queue_order
from shardline.coordinator.scheduling.tiered_pool import TieredPool
from shardline.models.spec import ModelSpec
from shardline.models.towers import EncoderLimits
from shardline.v1 import worker_pb2

_NO_DRAW = frozenset({NO_TOKEN, REJECTED})
_serials = count(1)  # Shared, since a request may move to another scheduler while its old steps are in flight.


@dataclass(frozen=True)
class Limits:
    num_blocks: int
    block_size: int
    max_rows: int
    max_step_tokens: int
    prefix_caching: bool = True
    speculation: Speculation | None = None
    global_priority: bool = False  # Whether a priority counts against other clients' requests too.
    groups: CacheGroups = field(default_factory=CacheGroups)
    adapter_slots: int = 0
    host_adapters: int = 0
    host: HostLimits | None = None
    stages: int = 1
    pools: bool = False  # A request ends with its prompt.
    whole_prompts: bool = False  # No prompt is chunked.
    tower: EncoderLimits = field(default_factory=EncoderLimits)

    def for_model(self, spec: ModelSpec) -> "Limits":
        limits = replace(self, pools=spec.pooler is not None)
        limits = replace(limits, tower=spec.tower.limits(self.max_step_tokens)) if spec.tower else limits
        return replace(limits, whole_prompts=True, prefix_caching=False, host=None) if spec.encoder else limits


class Scheduler:
    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._pool = (TieredPool if limits.host else BlockPool)(limits.num_blocks)
        self._chunks = ChunkSizer(limits.max_step_tokens)
        self._microbatches = Microbatches(limits.stages, self._chunks.cost) if limits.stages > 1 else None
        self._pacer = self._microbatches or Pacer()
        speculation = limits.speculation
        self._width = speculation.width if speculation else 1
        self._gate = speculation and SpeculationGate(speculation.most_rows(limits.max_rows, limits.max_step_tokens))
        lookahead, self._draft_slots = (speculation.lookahead, speculation.draft_slots) if speculation else (0, 0)
        self._drafts_in_flight = 0  # The most by which any row can be ahead of its `computed`.
        self._replies = ReplyLog() if speculation and speculation.most_replies else None
        self._free_rows = list(reversed(range(limits.max_rows)))
        self._matchers = MatcherPool(2 * limits.max_rows)  # So that a row's next request need not wait for a compile.
        self.adapters = AdapterPool(limits.adapter_slots, limits.host_adapters)
        rows = min(limits.max_rows, limits.max_step_tokens)  # Each takes a token of every step.
        self._waiting = FairQueue(
            self._pool, rows, limits.max_step_tokens, limits.global_priority,
            lambda own: own[0] if limits.whole_prompts else choose_next(self._cache, own),  # An encoder caches nothing.
        )  # fmt: skip
        self._cache = CacheManager(
            self._pool, limits.groups, limits.block_size, lookahead, limits.prefix_caching, self._waiting.charge
        )
        self._running: list[Request] = []  # Oldest first.
        # Those inside their prompts. Only the last advances, so it can count on the blocks that were free at its start.
        self._prefilling: list[Request] = []
        self._prompt_tokens = 0  # Planned so far.
        self._images = EncoderCache(limits.tower)
        self._in_flight: deque[StepPlan] = deque()
        self._planned_steps = 0
        self._totals = EngineStats()
        self.host: HostCache | None = None  # Its transfers are sent after each `plan`'s step.
        if limits.host and isinstance(self._pool, TieredPool):
            prefill_blocks = limits.groups.prefill_blocks(limits.max_step_tokens, limits.block_size)
            self.host = HostCache(self._pool, self._cache, limits.host, prefill_blocks, self._totals)
        self._admission = AdmissionControl(
            self._pool, self._cache, self.host, self._waiting, self._running, self._prefilling, rows, limits.block_size,
            reorders_prompts=not limits.pools,
        )  # fmt: skip

    @property
    def waiting(self) -> int:
        return len(self._waiting) + len(self._matchers) + len(self.adapters)

    @property
    def running(self) -> int:
        return len(self._running)

    def report_cache_to(self, index: CacheIndex | None) -> None:
        self._cache.report_to(index)

    def cached_length(self, request: Request) -> int:
        """How many of its tokens the request would not have to compute here."""
        self._cache.settle()
        return self._cache.find(request).tokens

    def can_start(self, request: Request) -> bool:
        return not self.waiting and self._admission.find_room(request) is not None

    def blocked_request(self) -> Request | None:
        """The head of the queue, if it lacks a row or blocks."""
        heads = self._waiting.heads()
        return heads[0] if heads and self._admission.find_room(heads[0]) is None else None

    def steps_waited(self, request: Request) -> int:
        return self._planned_steps - request.queued_in_step

    def requests_in_flight(self) -> set[Request]:
        return {request for plan in self._in_flight for request in plan.entries}

    def take_waiting(self) -> list[Request]:
        taken = [*self._waiting, *self._matchers]
        for request in taken:
            self.abort(request)
        return sorted(taken + self.adapters.take_all(), key=queue_order)

    def take_all(self) -> list[Request]:
        """Give up every request, oldest first. Any scheduler can go on with them."""
        taken = list(self._running)
        for request in taken:
            self._remove(request)
        return taken + self.take_waiting()

    def add(self, request: Request) -> None:
        most_blocks = self._limits.groups.blocks_for(request.max_length - 1, self._limits.block_size)
        assert most_blocks <= self._pool.size, "the request can never fit"
        request.queued_at, request.queued_in_step = self._prompt_tokens, self._planned_steps
        if request.sampling.adapter:
            self.adapters.add(request)
        else:
            self._enqueue(request)

    def _enqueue(self, request: Request) -> None:
        if request.sampling.grammar is None:
            self._waiting.add(request)
        else:
            self._matchers.add(request)

    def abort(self, request: Request) -> None:
        """Remove a request that has not ended."""
        if request.added_in_step != NOT_RUNNING:
            self._remove(request)
            return
        if request not in self.adapters and request not in self._matchers:
            self._waiting.remove(request)
        self._matchers.release(request)
        self.adapters.release(request)

    def plan_loads(self) -> list[worker_pb2.LoadAdapter]:
        """The adapters that the workers must load. Call it before each `plan_compiles`."""
        ready, orders = self.adapters.assign()
        for request in ready:
            self._enqueue(request)
        return orders

    def plan_compiles(self) -> list[worker_pb2.Compile]:
        """The grammars that the workers must compile. Call it before each `plan`, and send both in that order."""
        ready, orders = self._matchers.assign()
        for request in ready:
            self._waiting.add(request)
        return orders

    def record_compiled(self, compiled: worker_pb2.Compiled) -> Request | None:
        """Apply the result of a grammar's compile on all ranks. Returns the request that has ended by it, if any."""
        request = self._matchers.note_compiled(compiled.slot, failed=bool(compiled.error))
        if request and compiled.error:
            request.grammar_failure = compiled.error
            self.adapters.release(request)
            return request
        if request:
            self._waiting.add(request)
        return None

    def plan(self) -> worker_pb2.Step | None:
        """The next step, or None if there is nothing to run or enough is in flight already."""
        self._cache.settle()
        if not self._pacer.wants_step(self._in_flight):
            return None
        plan = StepPlan(self._planned_steps + 1, next(_serials))
        # A row whose last token is already planned only awaits its result.
        decoding = [request for request in self._running if request.computed < request.max_length - 1]
        finishing = len(decoding) < len(self._running)
        prefilling = bool(self._prefilling)
        for request in self._prefilling:
            decoding.remove(request)
        admission = self._admission.next_in_queue() if decoding and not prefilling and not finishing else None
        if admission and admission.victims:
            for victim in admission.victims:
                self._preempt(victim)
                decoding.remove(victim)
            self._waiting.claimant = admission.request.client
        has_prompts = bool(prefilling or admission or (finishing and self._waiting))
        if self._microbatches:
            decoding = self._microbatches.choose(plan, decoding, has_prompts)
        if decoding and not has_prompts:
            if self._gate and self._gate.should_speculate(len(decoding)):
                plan.width = self._width
            plan.repeat = self._choose_repeat(decoding, plan.width)
        had_room = self._plan_decodes(plan, decoding, may_preempt=not finishing)
        if plan.repeat == plan.width == 1 and (self._prefilling or self._waiting):
            self._plan_prompts(plan, may_admit=had_room)
        if not plan.entries:
            # If a whole microbatch was preempted, it is the next one's turn.
            was_preempted = any(request.added_in_step == NOT_RUNNING for request in decoding)
            return self.plan() if self._microbatches and was_preempted else None
        self._planned_steps += 1
        self._in_flight.append(plan)
        if self.host:
            self.host.pool.step = plan.id
        if self._gate and not plan.prefill_counts:
            self._drafts_in_flight += plan.most_drafts
            self._gate.note_plan(plan)
        step = messages.encode_step(plan)
        if self._microbatches:
            step.awaited_step_id = self._microbatches.note_plan(plan)
        if self._replies:
            self._replies.attach(step, self._running)
        return step

    def gathering_seconds(self) -> float:
        """How long to wait after the step just planned, so that a burst's first request does not decode alone."""
        plan = self._in_flight[-1]
        was_idle = len(self._in_flight) == 1 and len(plan.new_rows) == len(self._running)
        has_more = plan.token_count == self._limits.max_step_tokens or self._waiting
        return self._pacer.gathering_seconds(plan) if was_idle and not has_more else 0.0

    def record(self, result: worker_pb2.StepResult) -> list[Request]:
        """Apply the result of the oldest step in flight. Returns the requests that grew or ended."""
        plan = self._in_flight.popleft()
        serial, tokens = plan.serial, array("i", result.tokens)
        drawers = [request for request in plan.entries for _ in range(plan.width)] if plan.speculates else plan.entries
        assert result.step_id == plan.id and len(tokens) == plan.repeat * len(drawers), "result out of step"
        if self._gate and not plan.prefill_counts:
            self._settle_drafts(plan, tokens)
            self._gate.observe(plan, result.busy_seconds, len(tokens) - sum(map(tokens.count, _NO_DRAW)))
        self._pacer.observe(plan, result.busy_seconds)
        self._chunks.observe(plan, result.busy_seconds)
        self._totals.steps += 1
        self._totals.busy_seconds += result.busy_seconds
        self._totals.experts_chosen, self._totals.expert_routings = result.experts_chosen, result.expert_routings
        logprobs = messages.LogprobTable(result.logprob_ids, result.logprobs)
        changed = messages.record_scorings(plan, result) if plan.scorings else []
        if self._limits.pools:
            messages.record_pooled(plan, result.pooled)
        for request in changed:
            request.not_finite = True
            self._remove(request)
        for draw, (token, request) in enumerate(zip(tokens, cycle(drawers))):
            if token in _NO_DRAW or request.added_in_step > serial:
                continue
            changed.append(request)
            if token == NOT_FINITE:
                request.grammar_failure = result.grammar_failures.get(request.row)
                request.not_finite = request.grammar_failure is None
                self._remove(request)
                continue
            request.tokens.append(token)
            if request.logprobs is not None:
                request.logprobs.append(logprobs.read(draw, request.sampling.logprobs or 0))
            # The rule by which the worker has frozen the row.
            if token in request.sampling.stop_token_ids:
                request.finish_reason = "stop"
                self._remove(request)
            elif len(request.tokens) == request.max_length:
                request.finish_reason = "length"
                self._remove(request)
        return changed if plan.repeat == plan.width == 1 else list(dict.fromkeys(changed))

    def stats(self) -> EngineStats:
        kv_usage = 1 - self._pool.free / self._pool.size
        return replace(self._totals, running=self.running, waiting=self.waiting, kv_usage=kv_usage)

    def check(self) -> None:
        """Assert that every row and block is accounted for."""
        self._cache.check(self._running, self.host.check(list(self._waiting)) if self.host else ())
        rows = [request.row for request in self._running]
        assert sorted(rows + self._free_rows) == list(range(self._limits.max_rows))
        assert self._prefilling == list(filter(_is_prefilling, self._running))
        assert not any(request.blocks or request.ended for request in self._waiting)
        self._waiting.check(self._running)
        self.adapters.check([*self._running, *self._waiting, *self._matchers])
        self._matchers.check([*self._running, *self._waiting])

    def _settle_drafts(self, plan: StepPlan, tokens: "array[int]") -> None:
        """Advance each row by its accepted drafts: one for each draw after a pass's first."""
        self._drafts_in_flight -= plan.most_drafts
        for place in range(1, plan.width):
            for token, request in zip(tokens[place :: plan.width], cycle(plan.entries)):
                self._totals.draft_tokens += token != NO_TOKEN
                if token not in _NO_DRAW:
                    self._totals.accepted_draft_tokens += 1
                    if request.added_in_step <= plan.serial:
                        request.computed = min(request.computed + 1, request.max_length - 1)

    def _choose_repeat(self, decoding: list[Request], width: int) -> int:
        """How many decode passes one step runs (multi-step scheduling)."""
        repeat = self._pacer.decode_repeat()
        if repeat == 1:
            return 1
        repeat = min(repeat, max(request.max_length - 1 - request.computed for request in decoding))
        # A run must not force a preemption. A row takes at most one block a table for every block_size tokens.
        affordable = self._pool.free // (len(decoding) * self._cache.tables) * self._limits.block_size
        return max(1, min(repeat, (affordable - self._draft_slots) // width))

    def _plan_decodes(self, plan: StepPlan, decoding: list[Request], may_preempt: bool) -> bool:
        """Add the decodes to the plan, with their new blocks. Returns whether the pool had room for all of them."""
        repeat = plan.repeat
        reach = repeat + self._drafts_in_flight + (plan.most_drafts + self._draft_slots if plan.speculates else 0)
        goals = {
            request: min(request.computed + reach, request.max_length - 1)
            for request in decoding
            if request.computed + reach > request.reserved
        }
        needs = {request: blocks for request, goal in goals.items() if (blocks := self._cache.needs(request, goal))}
        had_room = sum(needs.values()) <= self._pool.free
        if not had_room and may_preempt:
            # The last request left is never taken: alone, any fits the pool once its steps in flight have ended.
            while sum(needs.values()) > self._pool.free and len(self._running) > 1:
                self._preempt(victim := next(self._waiting.victims()).request)
                needs.pop(victim, None)
            decoding = [request for request in decoding if request.added_in_step != NOT_RUNNING]
        for request, blocks in needs.items():
            if had_room or blocks <= self._pool.free:
                self._cache.reserve(plan, request, goals[request])
            else:
                decoding.remove(request)  # It sits a step out, as a step in flight is about to make room.
        for request in decoding:
            request.computed += repeat
        for request in decoding if repeat > 1 else ():
            request.computed = min(request.computed, request.max_length - 1)
        plan.entries += decoding
        return had_room

    def _preempt(self, request: Request) -> None:
        self._drop(request)
        self._waiting.add(request)
        request.queued_in_step = self._planned_steps
        self._totals.preemptions += 1
        if self.host:
            self.host.note_preemption()

    def _plan_prompts(self, plan: StepPlan, may_admit: bool) -> None:
        """Fill the rest of the step with prompt chunks."""
        decode_seconds = self._pacer.decode_pass_seconds
        self._chunks.begin(plan, self._prefilling, len(self._waiting), decode_seconds, self._prompt_tokens)
        most = self._limits.max_step_tokens
        if self._microbatches:
            most = min(most, plan.token_count + self._microbatches.prompt_tokens(plan, self._admission.backlog()))
        while plan.token_count < most:
            admission = self._admission.next_prompt() if may_admit and self._waiting else None
            if admission and self.host and self.host.must_load(admission.hit):
                self.host.load(admission.request, admission.hit)
                self._waiting.note_load(admission.request)
                continue
            if admission:
                request, start = admission.request, admission.hit.tokens
            elif self._prefilling:
                request, start = self._prefilling[-1], self._prefilling[-1].computed
            else:
                return
            tokens = self._chunks.fit(plan, start, min(len(request.tokens) - start, most - plan.token_count))
            if tokens and request.images:
                tokens = self._images.fit(plan, request, start, tokens, self._limits.max_step_tokens - plan.token_count)
            if not tokens:
                return
            if self._limits.whole_prompts and tokens < len(request.tokens):
                return
            if admission:
                self._place(plan, request, admission.hit)
                self._prefilling.append(request)
            self._plan_chunk(plan, request, tokens)
            if _is_prefilling(request):
                return
            self._prefilling.pop()

    def _plan_chunk(self, plan: StepPlan, request: Request, tokens: int) -> None:
        if not (tokens := self._cache.reserve_chunk(plan, request, tokens)):
            return
        messages.plan_scoring(plan, request, tokens)
        if request.images:
            self._images.add(plan, request, tokens)
        plan.chunk_pairs += causal_pairs(request.computed, tokens)
        self._prompt_tokens += tokens
        request.computed += tokens
        plan.entries.append(request)
        plan.prefill_counts.append(tokens)

    def _place(self, plan: StepPlan, request: Request, hit: Hit) -> None:
        self._running.append(request)
        request.row = self._free_rows.pop()
        request.added_in_step = plan.serial
        request.computed, request.deadline = hit.tokens, prompt_order.deadline(request, hit)
        if self.host:
            self.host.note_start(request)
        self._waiting.start(request, plan.id)
        plan.new_rows.append(messages.encode_new_row(request))
        self._cache.start(plan, request, hit)
        if request.cached_tokens is None:
            request.cached_tokens, request.scheduled_at = request.computed, time.monotonic()
            if self._limits.prefix_caching:
                self._totals.prefix_query_tokens += request.prompt_length
                self._totals.prefix_hit_tokens += request.computed

    def _remove(self, request: Request) -> None:
        if self._replies:
            self._replies.add(request)
        self._drop(request)
        self._matchers.release(request)
        self.adapters.release(request)

    def _drop(self, request: Request) -> None:
        """Take back a running request's row and blocks. Results still in flight for it will be ignored."""
        self._waiting.stop(request, self._cache.release(request))
        self._running.remove(request)
        if request in self._prefilling:
            self._prefilling.remove(request)
        if self._microbatches:
            replays = bool(self._gate and self._limits.groups.state_blocks) and not request.ended
            self._microbatches.forget(request, replays)
        self._free_rows.append(request.row)
        request.added_in_step = NOT_RUNNING
        request.computed = 0


def _is_prefilling(request: Request) -> bool:
    """Whether more than one known token is left to compute. A single one is planned like any decode."""
    return request.computed < len(request.tokens) - 1
