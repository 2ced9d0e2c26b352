"""A throwaway process that takes a rank's seat and tries what may hang. Its worker kills it: see trial.py."""

import json
from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import partial
from typing import Literal

import torch

from shardline.kernels.dispatch import Dispatcher
from shardline.kernels.elementwise import reference
from shardline.worker.collectives.backend import start_library
from shardline.worker.collectives.evidence import check_library, check_peers, time_by_size
from shardline.worker.collectives.peers import open_peers
from shardline.worker.collectives.rank_info import Meeting, Seat
from shardline.worker.collectives.table import LIBRARY, algorithms, sizes
from shardline.worker.device import describe_device
from shardline.worker.failures import headline

# In order. A trial's goal is the last stage that it runs.
Stage = Literal["start", "library", "sums", "timing"]
STAGE_KEY, OUTCOME_KEY = "stage", "outcome"
_PATIENCE_SECONDS = 20


@dataclass(frozen=True)
class Job:
    goal: Stage
    workarounds: tuple[str, ...] = ()  # From library.next_workaround.
    survey: bool = False  # Time every size, and the library even where it is the goal.

    @property
    def meeting_name(self) -> str:
        return f"trial/{self.goal}/{','.join(self.workarounds)}"


@dataclass(frozen=True)
class Outcome:
    stage: Stage  # The last that was begun.
    failure: str | None = None
    seconds: list[dict[str, float]] | None = None  # From time_by_size.


def settle(meeting: Meeting, outcome: Outcome) -> None:
    """The first word from any probe or worker stands for the whole gang."""
    meeting.store.compare_set(OUTCOME_KEY, "", json.dumps(asdict(outcome)))


def probe(seat: Seat, job: Job) -> None:
    meeting = Meeting(seat, job.meeting_name)
    stages: list[Stage] = ["start"]

    def begin(stage: Stage) -> None:
        meeting.exchange()
        meeting.store.set(STAGE_KEY, stage)
        stages.append(stage)

    try:
        seconds = _run_stages(seat, job, meeting, begin)
        meeting.exchange()
        settle(meeting, Outcome(job.goal, seconds=seconds))
    except Exception as error:
        settle(meeting, Outcome(stages[-1], headline(error)))


def _run_stages(
    seat: Seat, job: Job, meeting: Meeting, begin: Callable[[Stage], None]
) -> list[dict[str, float]] | None:
    launcher, add_rms_norm = None, reference.add_rms_norm
    if seat.on_gpu:
        torch.cuda.set_device(seat.device)
        torch.cuda.set_stream(torch.cuda.Stream())  # type: ignore[no-untyped-call]  # Graphs need their own.
    if seat.on_gpu and job.goal != "library":
        from shardline.kernels.elementwise import rms_norm
        from shardline.kernels.runtime.launcher import Launcher

        launcher = Launcher(Dispatcher(describe_device(seat.device)), seat.device)
        add_rms_norm = partial(rms_norm.add_rms_norm, launcher)

    begin("library")
    start_library(seat, meeting, job.workarounds)
    check_library(seat)
    if job.goal == "library":
        return list(time_by_size(seat, meeting, None, None)) if job.survey else None

    begin("sums")
    peers = open_peers(seat, meeting, sizes(seat)[-1], launcher)
    peers.set_patience(_PATIENCE_SECONDS)
    check_peers(seat, peers)
    if job.goal == "sums":
        return None

    begin("timing")
    timings = []
    for seconds in time_by_size(seat, meeting, peers, add_rms_norm):
        timings.append(seconds)
        if not job.survey and seconds[LIBRARY] < min(seconds[algorithm] for algorithm in algorithms(seat)):
            break
    return timings


def main(arguments: str) -> None:
    seat, job = json.loads(arguments)
    probe(Seat(**seat), Job(**job))
