"""How a gang comes to one table: from its topology, from the cache, or from a trial."""

import os
from collections.abc import Callable
from dataclasses import asdict, replace
from functools import partial

from shardline.errors import ConfigError
from shardline.worker.collectives.cache import load_table, save_table
from shardline.worker.collectives.probe import Job, Outcome
from shardline.worker.collectives.seat import Meeting, Seat
from shardline.worker.collectives.table import Table, fastest_table, forced_table
from shardline.worker.collectives.topology import describe_rank, find_obstacle
from shardline.worker.collectives.trial import run_trial

FORCE = "SHARDLINE_FORCE_CUSTOM_ALL_REDUCE"
_TRIED = {"start": "starting the trial", "library": "the trial", "sums": "peer access", "timing": "timing ours"}


def agree_on_table(seat: Seat, meeting: Meeting, disabled: bool, has_kernels: bool) -> Table:
    gang = meeting.exchange(describe_rank(seat))
    obstacle = meeting.first_complaint(
        "--disable-custom-all-reduce" if disabled else find_obstacle(seat, gang, has_kernels)
    )
    if obstacle and not seat.on_gpu:
        return Table(obstacle)  # Unlike NCCL, gloo has no peer transport that needs trying.
    forced = any(meeting.exchange(os.environ.get(FORCE) == "1"))
    key = {"gang": gang, "obstacle": obstacle, "forced": forced}
    # Only rank 0 reads, so that a file that changes meanwhile cannot split the gang.
    found = load_table(seat, key) if seat.rank == 0 else None
    if cached := meeting.exchange(found and asdict(found))[0]:
        return Table(**cached | {"reason": f"{cached['reason']}; cached"})
    table, clean = weigh_evidence(seat, obstacle, forced, partial(run_trial, seat))
    # A failure may be a passing one, such as a busy machine, and must not slow every later start's serving.
    if clean and seat.rank == 0:
        save_table(key, table)
    return table


def weigh_evidence(
    seat: Seat, obstacle: str | None, forced: bool, trial: Callable[[Job], Outcome]
) -> tuple[Table, bool]:
    """Returns the table, and whether nothing failed on the way to it."""
    job = Job("library" if obstacle else "sums" if forced else "timing", peer_transport=True)
    outcome = trial(job)
    if seat.on_gpu and outcome.failure and outcome.stage == "library":
        job = replace(job, peer_transport=False)
        outcome = trial(job)
        if outcome.failure and outcome.stage == "library":
            raise ConfigError(
                f"NCCL cannot sum over these GPUs, with or without its peer transport: {outcome.failure}. "
                "Set NCCL_DEBUG=INFO to see why, or pass --tensor-parallel-size 1."
            )
    if outcome.failure:
        table = Table(f"{_TRIED[outcome.stage]} failed: {outcome.failure}")
    elif obstacle:
        table = Table(obstacle)
    elif outcome.seconds:
        table = fastest_table(seat, outcome.seconds)
    else:
        table = forced_table(seat, f"{FORCE}=1, and the sums are right")
    return replace(table, peer_transport=job.peer_transport), job.peer_transport and not outcome.failure
