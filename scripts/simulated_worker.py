"""A rank with no model and no torch, for measuring a coordinator that runs with --load-format dummy.

It speaks the real protocol, takes --step-seconds over each forward pass, and draws tokens from the request's seed.
In a gang, rank 0 does that. As in a collective, it starts a step only when every rank has it, which they say by pipe.
With --stages, each rank is a pipeline stage that takes that long, and passes its steps' times round a ring of pipes.
"""

import argparse
import os
import queue
import select
import struct
import time
from array import array
from dataclasses import dataclass
from pathlib import Path

from shardline.checkpoint import hub
from shardline.checkpoint.fingerprint import config_digest
from shardline.contracts.sampling import NO_TOKEN
from shardline.contracts.worker import RankOptions
from shardline.v1 import worker_pb2 as pb
from shardline.worker.process.link import CoordinatorLink

FIRST_TOKEN, TOKENS = 300, 200  # In a byte-level vocabulary, these are pieces of words.
_DONE = struct.Struct("qd")  # A step's id, and when a stage ends it, on time.monotonic().


@dataclass(slots=True)
class Row:
    computed: int
    length: int
    max_length: int
    seed: int

    def advance(self, tokens: int) -> int:
        if self.length == self.max_length:
            return NO_TOKEN
        self.computed += tokens
        if self.computed < self.length:
            return NO_TOKEN
        self.length += 1
        return FIRST_TOKEN + (self.seed + self.length * 7919) % TOKENS


def join(link: CoordinatorLink, blocks: int) -> None:
    model = link.receive().model
    folder = hub.fetch_config(model.model, model.commit) if model.commit else Path(model.model)
    prepared = pb.Prepared(config_digest=config_digest(folder), rendezvous="127.0.0.1:1", kind="simulated")
    link.send(pb.WorkerMessage(prepared=prepared))
    assert link.receive().setup.rank == link.slot
    loaded = pb.Loaded(
        capacity_blocks=blocks, device="cpu", device_name="a simulation", dtype="float32", max_step_tokens=8192,
        windows=[0],
    )  # fmt: skip
    link.send(pb.WorkerMessage(loaded=loaded))
    link.receive()
    link.send(pb.WorkerMessage(ready=pb.Ready()))


def next_step(link: CoordinatorLink, pipes: list[int]) -> pb.Step:
    """Logs each time that any rank has none in hand."""
    start, waited = time.monotonic(), len(select.select(pipes, [], [], 0)[0]) < len(pipes)
    try:
        step = link.receive(0).step
    except queue.Empty:
        step, waited = link.receive().step, True
    for pipe in pipes:
        os.read(pipe, 1)
    if waited:
        print(f"Waited from {start:.6f} to {time.monotonic():.6f}", flush=True)
    return step


def follow(link: CoordinatorLink, pipe: int) -> None:
    while True:
        step = link.receive().step
        os.write(pipe, b".")
        link.finish_step(step.id, 0)


class SimulatedRing:
    """As on GPUs, it is a stage's device that waits for the stage before, while the host queues further steps."""

    def __init__(self, link: CoordinatorLink, previous: int, following: int) -> None:
        self._link, self._previous, self._following = link, previous, following
        self._heard_id, self._free_at = 0, 0.0

    def queue_step(self, pass_seconds: float) -> tuple[pb.Step, float]:
        """The next step, and when the device will have run it."""
        step = self._link.receive().step
        ready_at = 0.0 if self._link.slot else time.monotonic()
        while self._heard_id < (step.id if self._link.slot else step.awaited_step_id):
            self._heard_id, done_at = _DONE.unpack(os.read(self._previous, _DONE.size))
            ready_at = max(ready_at, done_at)
        self._free_at = max(self._free_at, ready_at) + pass_seconds
        os.write(self._following, _DONE.pack(step.id, self._free_at))
        return step, self._free_at


def run_steps(link: CoordinatorLink, pass_seconds: float, pipes: list[int], ring: SimulatedRing | None = None) -> None:
    rows: dict[int, Row] = {}
    while True:
        step, done_at = ring.queue_step(pass_seconds) if ring else (next_step(link, pipes), 0.0)
        busy_seconds = pass_seconds * step.repeat
        if ring and link.slot < link.options.slots - 1:
            link.finish_step(step.id, busy_seconds)
            continue
        done_at = done_at or time.monotonic() + busy_seconds
        for new in step.new_rows:
            rows[new.row] = Row(new.computed, len(new.tokens) // 4, new.max_length, new.seed)
        entries = [rows[row] for row in array("i", step.rows)]
        counts = array("i", step.token_counts) or [1] * len(entries)
        tokens = [row.advance(count) for _ in range(step.repeat) for row, count in zip(entries, counts, strict=True)]
        time.sleep(max(0, done_at - time.monotonic()))
        result = pb.StepResult(step_id=step.id, tokens=array("i", tokens).tobytes(), busy_seconds=busy_seconds)
        link.send(pb.WorkerMessage(result=result))
        link.finish_step(step.id, busy_seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--coordinator", required=True)
    parser.add_argument("--step-seconds", type=float, default=0.005)
    parser.add_argument("--blocks", type=int, default=8192)
    parser.add_argument("--supervisor", default=str(os.getpid()), help="the same for all ranks of a gang")
    parser.add_argument("--ranks", type=int, default=1)
    parser.add_argument("--slot", type=int, default=0)
    parser.add_argument("--pipes", type=int, nargs="*", default=[], help="to slot 0, or there from all others")
    parser.add_argument("--stages", action="store_true", help="--pipes are then from the last rank and to the next")
    args = parser.parse_args()
    token = os.environ.get("SHARDLINE_JOIN_TOKEN", "")
    options = RankOptions(args.coordinator, args.supervisor, args.ranks, token, name="simulated")
    link = CoordinatorLink(options, args.slot)
    join(link, args.blocks)
    if args.stages:
        run_steps(link, args.step_seconds, [], SimulatedRing(link, *args.pipes))
    elif args.slot:
        follow(link, *args.pipes)
    else:
        run_steps(link, args.step_seconds, args.pipes)


if __name__ == "__main__":
    main()
