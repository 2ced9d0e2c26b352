"""The real scheduler over pipeline stages that take simulated time."""

import heapq
import random
from array import array
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from shardline.contracts.sampling import NO_TOKEN, Sampling
from shardline.coordinator.scheduling.request import Request
from shardline.coordinator.scheduling.scheduler import Limits, Scheduler
from shardline.v1.worker_pb2 import StepResult

HOP_SECONDS = 0.0005  # Between the coordinator and a rank, each way.


def dense(tokens: int) -> float:
    """A stage reads its weights in 8 ms, and from 160 tokens on is bound by arithmetic."""
    return max(0.008 + 1e-5 * tokens, 0.0016 + 5e-5 * tokens)


def moe(tokens: int) -> float:
    """Each token takes 8 of 256 experts."""
    return 0.002 + 0.025 * (1 - (31 / 32) ** tokens) + 2e-5 * tokens


@dataclass
class Outcome:
    busy: float  # The share of the time, once the load is steady.
    tokens_per_second: float
    first_token_seconds: list[float]


class Pipeline:
    """Stages run steps in order. The first starts one once the step that it awaits has left the last."""

    def __init__(self, stages: int, seconds: Callable[[int], float], step_tokens: int = 2048):
        self.scheduler = Scheduler(Limits(2**15, 64, 256, step_tokens, False, stages=stages))
        self._seconds, self._free_at, self._ended_at = seconds, [0.0] * stages, [0.0]
        self._rows, self._results = {}, deque()

    def serve(self, clients: int, shape: Callable[[random.Random], tuple[int, int]], requests: int) -> Outcome:
        """Each client sends its next request as soon as it has a reply."""
        rng, sent, now = random.Random(0), {}, 0.0
        arrivals = [client * 1e-3 for client in range(clients)]
        done, waits, marks, busy, drawn = 0, [], [], 0.0, 0
        while done < requests:
            now = min(arrivals[:1] + [at for at, _ in list(self._results)[:1]])
            if arrivals and arrivals[0] == now:
                heapq.heappop(arrivals)
                prompt, out = shape(rng)
                sent[request := Request([0] * prompt, Sampling(out, seed=0))] = now
                request.is_streamed = True
                self.scheduler.add(request)
            else:
                result = self._results.popleft()[1]
                busy += result.busy_seconds
                for request in self.scheduler.record(result):
                    drawn += 1
                    waits += [now - sent.pop(request)] if request in sent else []
                    if request.ended:
                        done += 1
                        heapq.heappush(arrivals, now + 2 * HOP_SECONDS)
                        marks.append((now, busy, drawn))
            for step in iter(self.scheduler.plan, None):
                self._run(step, now + HOP_SECONDS)
        seconds, busy, drawn = (end - start for start, end in zip(marks[requests // 3], marks[-1], strict=True))
        return Outcome(busy / seconds, drawn / seconds, waits[len(waits) // 3 :])

    def _run(self, step, at: float) -> None:
        self._rows |= {new.row: len(new.tokens) // 4 - new.computed for new in step.new_rows}
        rows = array("i", step.rows)
        counts = array("i", step.token_counts) or [1] * len(rows)
        for row, count in zip(rows, counts, strict=True):
            self._rows[row] -= count
        seconds, at = step.repeat * self._seconds(sum(counts)), max(at, self._ended_at[step.awaited_step_id])
        for stage, free_at in enumerate(self._free_at):
            at = self._free_at[stage] = max(at, free_at) + seconds
        self._ended_at.append(at)
        tokens = array("i", [NO_TOKEN if self._rows[row] > 0 else 1 for row in rows] * step.repeat)
        self._results.append(
            (at + HOP_SECONDS, StepResult(step_id=step.id, tokens=bytes(tokens), busy_seconds=seconds))
        )
