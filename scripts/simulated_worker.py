"""A rank with no model and no torch, for measuring a coordinator that runs with --load-format dummy.

It speaks the real protocol, takes --step-seconds over each forward pass, and draws tokens from the request's seed.
In a gang, rank 0 does that. As in a collective, it starts a step only when every rank has it, which they say by pipe.
With --stages, each rank is a pipeline stage that takes that long, and passes its steps' ids round a ring of pipes.
"""

import argparse
import os
import queue
import select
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


class Ring:
    def __init__(self, link: CoordinatorLink, previous: int, following: int) -> None:
        self._link, self._previous, self._following, self._heard = link, previous, following, 0

    def next_step(self) -> pb.Step:
        step = self._link.receive().step
        while self._heard < (step.id if self._link.slot else step.awaited_step_id):
            self._heard = int.from_bytes(os.read(self._previous, 8))
        return step

    def pass_on(self, step: pb.Step) -> None:
        os.write(self._following, step.id.to_bytes(8))


def run_steps(link: CoordinatorLink, pass_seconds: float, pipes: list[int], ring: Ring | None = None) -> None:
    rows: dict[int, Row] = {}
    while True:
        step = ring.next_step() if ring else next_step(link, pipes)
        busy_seconds = pass_seconds * step.repeat
        done_at = time.monotonic() + busy_seconds
        for new in step.new_rows:
            rows[new.row] = Row(new.computed, len(new.tokens) // 4, new.max_length, new.seed)
        entries = [rows[row] for row in array("i", step.rows)]
        counts = array("i", step.token_counts) or [1] * len(entries)
        tokens = [row.advance(count) for _ in range(step.repeat) for row, count in zip(entries, counts, strict=True)]
        time.sleep(max(0, done_at - time.monotonic()))
        result = pb.StepResult(step_id=step.id, tokens=array("i", tokens).tobytes(), busy_seconds=busy_seconds)
        if ring:
            ring.pass_on(step)
        if not ring or link.slot == link.options.slots - 1:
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
        run_steps(link, args.step_seconds, [], Ring(link, *args.pipes))
    elif args.slot:
        follow(link, *args.pipes)
    else:
        run_steps(link, args.step_seconds, args.pipes)


if __name__ == "__main__":
    main()
