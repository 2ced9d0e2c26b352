"""The scheduler on a simulated clock, with a device whose step times follow Qwen3-8B's on an H100."""

import heapq
import math
from array import array
from collections import deque
from dataclasses import dataclass, field
from functools import partial
from itertools import count, pairwise

from shardline.contracts.sampling import NO_TOKEN, Sampling
from shardline.coordinator.scheduling.request import Request
from shardline.coordinator.scheduling.scheduler import Limits, Scheduler
from shardline.v1.worker_pb2 import StepResult
from shardline.worker.step.graphs import bucket_for, token_buckets

H100 = Limits(num_blocks=6000, block_size=64, max_rows=256, max_step_tokens=8192)
GRAPHS = token_buckets(1536)


def step_seconds(decode_keys, chunks, tokens):
    """`chunks` are pairs (start, tokens). Unlike the scheduler's model, it has padding, a roofline and whole waves."""
    padded = (bucket_for(tokens, GRAPHS) or tokens) if chunks else tokens
    gemms = math.hypot(4.9e-3, 20e-6 * padded) + 2.5e-3 * min(1, padded / 1024)
    pairs = sum(size * (start + size / 2) for start, size in chunks)
    longest = max((math.ceil(size / 528) * 528 * start for start, size in chunks), default=0)
    return gemms + 0.95e-9 * max(pairs, longest) + decode_keys * 147_456 / 3e12


@dataclass
class Stream:
    request: Request
    sent: float
    times: list[float] = field(default_factory=list)

    @property
    def first(self):
        return self.times[0] - self.sent

    @property
    def gaps(self):
        return [later - earlier for earlier, later in pairwise(self.times)]


class Link:
    """Copies take 50 GB/s each way, and pinning is reported twice a second."""

    def __init__(self, host, limits, pinning):
        self._host, self._limits, self._pinning, self._order = host, limits, pinning, count()
        self._free_at, self.step_ends, self.events = {True: 0.0, False: 0.0}, [0.0], []

    def begin_transfers(self, now):
        for transfer in self._host.plan_transfers() if self._host else ():
            each_beat = math.ceil(self._pinning / 2 / self._limits.block_bytes)
            for beat, blocks in enumerate(range(each_beat, transfer.host_blocks + each_beat, each_beat), 1):
                self._add(now + beat / 2, self._host.grow, min(blocks, transfer.host_blocks))
            if transfer.id:
                start = max(now, self._free_at[transfer.to_host], self.step_ends[transfer.after_step])
                end = self._free_at[transfer.to_host] = (
                    start + len(transfer.blocks) / 4 * self._limits.block_bytes / 50e9
                )
                self._add(end + 1e-3, self._host.record, transfer.id)

    def _add(self, time, action, argument):
        heapq.heappush(self.events, (time, next(self._order), partial(action, argument)))


def serve(clients, limits=H100, streamed=True, seconds=step_seconds, pinning=2e9):
    """A client is a list of (pause, prompt, tokens out), sent in turn. Returns the streams and each step's tokens."""
    scheduler, order, streams, sizes = Scheduler(limits), count(), {}, []
    link = Link(scheduler.host, limits.host, pinning)
    rest, rows, results, now = {}, {}, deque(), 0.0
    due = [(jobs[0][0], next(order), jobs) for jobs in clients]
    heapq.heapify(due)
    while due or results or scheduler.waiting:
        next_due, next_result = (each[0][0] if each else math.inf for each in (due, results))
        if link.events and link.events[0][0] < min(next_due, next_result):
            now, _, happen = heapq.heappop(link.events)
            happen()
        elif next_due < next_result:
            now, _, ((_, prompt, out), *others) = heapq.heappop(due)
            request = Request(prompt, Sampling(out, seed=0))
            request.is_streamed, streams[request], rest[request] = streamed, Stream(request, now), others
            scheduler.add(request)
        else:
            now, result = results.popleft()
            for request in scheduler.record(result):
                streams[request].times.append(now)
                if request.ended and (jobs := rest[request]):
                    heapq.heappush(due, (now + jobs[0][0], next(order), jobs))
        while step := scheduler.plan():
            rows |= {new.row: [new.computed, len(new.tokens) // 4] for new in step.new_rows}
            entries = [rows[row] for row in array("i", step.rows)]
            counts = array("i", step.token_counts) or [1] * len(entries)
            chunks = [(row[0], size) for row, size in zip(entries, counts, strict=True) if size > 1]
            keys = sum(row[0] for row, size in zip(entries, counts, strict=True) if size == 1)
            busy = seconds(keys, chunks, sum(counts)) * step.repeat
            for row, size in zip(entries, counts, strict=True):
                row[0] += size * step.repeat
            drawn = array("i", [0 if computed >= length else NO_TOKEN for computed, length in entries] * step.repeat)
            result = StepResult(step_id=step.id, tokens=drawn.tobytes(), busy_seconds=busy)
            results.append(((results[-1][0] if results else now) + busy, result))
            link.step_ends.append(results[-1][0])
            sizes.append(sum(counts))
        link.begin_transfers(now)
    return list(streams.values()), sizes


def quantile(values, q):
    return sorted(values)[min(len(values) - 1, int(q * len(values)))]
