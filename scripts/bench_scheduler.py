"""Time the scheduler at a steady number of running requests, with results made up on the spot."""

import argparse
import gc
import random
import statistics
import time
from array import array
from collections import deque

from shardline.contracts.sampling import NO_TOKEN, Sampling
from shardline.coordinator.scheduling.request import Request
from shardline.coordinator.scheduling.scheduler import Limits, Scheduler
from shardline.v1 import worker_pb2

VOCAB = 150_000
STEP_SECONDS = 0.008  # As for a large batch on a GPU.


def new_request(index: int) -> Request:
    """Lengths as in the `mixed` workload."""
    prompt = random.choices(range(VOCAB), k=100 + 397 * index % 925)
    return Request(prompt, Sampling(max_tokens=100 + 631 * index % 925, seed=index))


def made_up_result(step: worker_pb2.Step, unread_prompt: dict[int, int]) -> worker_pb2.StepResult:
    for new in step.new_rows:
        unread_prompt[new.row] = new.prompt_length - new.computed
    rows = array("i", step.rows)
    tokens = array("i")
    for row, count in zip(rows, array("i", step.token_counts) or [1] * len(rows), strict=True):
        unread_prompt[row] -= count
        tokens.append(NO_TOKEN if unread_prompt[row] > 0 else random.randrange(VOCAB))
    return worker_pb2.StepResult(step_id=step.id, tokens=tokens.tobytes() * step.repeat, busy_seconds=STEP_SECONDS)


def measure(running: int, steps: int) -> dict[str, list[float]]:
    scheduler = Scheduler(Limits(running * 160, block_size=16, max_rows=running, max_step_tokens=8192))
    seconds: dict[str, list[float]] = {"plan and encode": [], "decode and record": []}
    results: deque[bytes] = deque()
    unread_prompt: dict[int, int] = {}
    submitted = 0
    gc.freeze()
    for _ in range(steps):
        while scheduler.stats().running + scheduler.waiting < running:
            scheduler.add(new_request(submitted))
            submitted += 1
        planned = []
        start = time.perf_counter()
        while step := scheduler.plan():
            step.SerializeToString()
            planned.append(step)
        seconds["plan and encode"].append(time.perf_counter() - start)
        results.extend(made_up_result(step, unread_prompt).SerializeToString() for step in planned)
        start = time.perf_counter()
        scheduler.record(worker_pb2.StepResult.FromString(results.popleft()))
        seconds["decode and record"].append(time.perf_counter() - start)
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--running", type=int, default=256, help="requests that run at once")
    parser.add_argument("--steps", type=int, default=5000)
    options = parser.parse_args()
    random.seed(0)
    print(f"{options.running} running requests, {options.steps} steps; ms a step")
    print(f"{'':18}{'median':>8}{'mean':>8}{'p99':>8}")
    for name, seconds in measure(options.running, options.steps).items():
        figures = (
            statistics.median(seconds),
            statistics.mean(seconds),
            statistics.quantiles(seconds, n=100)[-1],
        )
        print(f"{name:18}" + "".join(f"{figure * 1000:8.3f}" for figure in figures))


if __name__ == "__main__":
    main()
