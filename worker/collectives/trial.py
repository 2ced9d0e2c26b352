"""Running a probe for each rank under deadlines. A hung CUDA context cannot be rescued, but a process can be killed."""

import json
import os
import signal
import sys
import time
from dataclasses import asdict
from typing import NoReturn, cast

import torch

from shardline.system.process import die_with_parent
from shardline.worker.collectives.probe import OUTCOME_KEY, STAGE_KEY, Job, Outcome, Stage, probe, settle
from shardline.worker.collectives.rank_info import Meeting, Seat

# Starting imports torch and NCCL maps the GPUs' links, both slow on a cold machine; the sums include a compile.
_STAGE_SECONDS: dict[Stage, float] = {"start": 300, "library": 150, "sums": 60, "timing": 60}
_REAP_SECONDS = 10.0
_TICK_SECONDS = 0.01
_PROGRAM = "import sys; from shardline.worker.collectives.probe import main; main(sys.argv[1])"


def run_trial(seat: Seat, job: Job, stage_seconds: float | None = None) -> Outcome:
    """All ranks call this together, from their main threads, and get the same outcome."""
    meeting = Meeting(seat, job.meeting_name)
    worker = os.getpid()
    child = os.fork()
    if child == 0:
        _become_probe(seat, job, worker)
    try:
        return _await_outcome(seat, meeting, child, stage_seconds)
    finally:
        os.kill(child, signal.SIGKILL)
        # Its GPU memory is free only once it has gone. One that is stuck in the driver may never go.
        deadline = time.monotonic() + _REAP_SECONDS
        while not os.waitpid(child, os.WNOHANG)[0] and time.monotonic() < deadline:
            time.sleep(_TICK_SECONDS)


def _become_probe(seat: Seat, job: Job, worker: int) -> NoReturn:
    try:
        die_with_parent()
        if os.getppid() == worker:  # Or it died before we could ask to die with it.
            silence = os.open(os.devnull, os.O_WRONLY)
            for output in () if "NCCL_DEBUG" in os.environ else (1, 2):
                os.dup2(silence, output)
            if seat.on_gpu:  # CUDA does not survive a fork. On the CPU, the fork saves importing torch again.
                os.execv(
                    sys.executable, [sys.executable, "-P", "-c", _PROGRAM, json.dumps([asdict(seat), asdict(job)])]
                )
            torch.set_num_threads(1)  # OpenMP's threads do not survive it either.
            probe(seat, job)
    finally:
        os._exit(0)


def _await_outcome(seat: Seat, meeting: Meeting, child: int, stage_seconds: float | None) -> Outcome:
    stage: Stage = "start"
    began = time.monotonic()
    while not meeting.store.check([OUTCOME_KEY]):
        time.sleep(_TICK_SECONDS)
        if meeting.store.check([STAGE_KEY]) and (latest := meeting.store.get(STAGE_KEY).decode()) != stage:
            stage, began = cast(Stage, latest), time.monotonic()
        if os.waitid(os.P_PID, child, os.WEXITED | os.WNOHANG | os.WNOWAIT):
            settle(meeting, Outcome(stage, f"the probe of worker {seat.rank} crashed"))
        elif time.monotonic() - began > (allowed := stage_seconds or _STAGE_SECONDS[stage]):
            settle(meeting, Outcome(stage, f"it hung for {allowed:g} s"))
    return Outcome(**json.loads(meeting.store.get(OUTCOME_KEY)))
