"""How a gang comes to one table: from its topology, from the cache, or from a trial."""

import os
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from shardline.errors import ConfigError
from shardline.worker.collectives.backend import next_workaround, start_library
from shardline.worker.collectives.cache import forget_table, load_table, save_table
from shardline.worker.collectives.probe import Job, Outcome
from shardline.worker.collectives.rank_info import Meeting, Seat
from shardline.worker.collectives.table import Table, fastest_table, forced_table
from shardline.worker.collectives.topology import describe_rank, find_obstacle
from shardline.worker.collectives.trial import run_trial
from shardline.worker.failures import PeerError, headline

FORCE = "SHARDLINE_FORCE_CUSTOM_ALL_REDUCE"
_TRIED = {"start": "starting the trial", "library": "the trial", "sums": "peer access", "timing": "timing ours"}


def agree_on_table(seat: Seat, meeting: Meeting, disabled: bool, has_kernels: bool) -> Table:
    """Also starts the library as the table says."""
    gang = meeting.exchange(describe_rank(seat))
    obstacle = meeting.first_complaint(
        "--disable-custom-all-reduce" if disabled else find_obstacle(seat, gang, has_kernels)
    )
    if obstacle and not seat.on_gpu:
        start_library(seat, meeting, ())  # Unlike NCCL, gloo has no transports that need trying.
        return Table(obstacle)
    forced = any(meeting.exchange(os.environ.get(FORCE) == "1"))
    key = {"gang": gang, "obstacle": obstacle, "forced": forced}
    # Only rank 0 reads, so that a file that changes meanwhile cannot split the gang.
    found = load_table(seat, key) if seat.rank == 0 else None
    if cached := meeting.exchange(found and [found.reason, found.ours])[0]:
        try:
            start_library(seat, meeting, ())
        except RuntimeError as error:  # NVLink SHARP can break within a boot, as when Fabric Manager restarts.
            forget_table(key)
            raise PeerError(
                f"{seat.library} no longer starts as it did here: {headline(error)}. "
                "Start again, and a new trial will look for a workaround."
            ) from error
        return Table(f"{cached[0]}; cached", cached[1])
    table, clean = weigh_evidence(seat, obstacle, forced, partial(run_trial, seat))
    # A failure may be a passing one, such as a busy machine, and must not slow every later start's serving.
    if clean and seat.rank == 0:
        save_table(key, table)
    start_library(seat, meeting, table.workarounds)
    return table


def weigh_evidence(
    seat: Seat, obstacle: str | None, forced: bool, trial: Callable[[Job], Outcome]
) -> tuple[Table, bool]:
    """Returns the table, and whether nothing failed on the way to it."""
    job = Job("library" if obstacle else "sums" if forced else "timing")
    outcome, library_failure = trial(job), ""
    while seat.on_gpu and outcome.failure and outcome.stage == "library":
        library_failure = library_failure or outcome.failure
        if not (workaround := next_workaround(job.workarounds, outcome.failure)):
            at_first = f" At first: {library_failure}." * (library_failure != outcome.failure)
            raise ConfigError(
                f"NCCL cannot sum over these GPUs, even with {' '.join(job.workarounds)}: {outcome.failure}. "
                f"Run `shardline doctor` with NCCL_DEBUG=INFO, or pass --tensor-parallel-size 1.{at_first}"
            )
        job = replace(job, workarounds=(*job.workarounds, workaround))
        outcome = trial(job)
    if outcome.failure:
        table = Table(f"{_TRIED[outcome.stage]} failed: {outcome.failure}")
    elif obstacle:
        table = Table(obstacle)
    elif outcome.seconds:
        table = fastest_table(seat, outcome.seconds)
    else:
        table = forced_table(seat, f"{FORCE}=1, and the sums are right")
    table = replace(table, workarounds=job.workarounds, library_failure=library_failure)
    return table, not library_failure and not outcome.failure
