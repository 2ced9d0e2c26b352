"""The start-up trial of the all-reduces: each rank runs it in a throwaway probe process, under deadlines.

A hung CUDA context cannot be rescued, but a process can be killed.
"""

import json
import os
import signal
import sys
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from functools import partial
from typing import Literal, NoReturn, cast

import torch

from shardline.kernels.dispatch import Dispatcher
from shardline.kernels.elementwise import reference
from shardline.system.process import die_with_parent
from shardline.worker.collectives.checks import check_backend, check_peers, time_by_size
from shardline.worker.collectives.peers import open_peers
from shardline.worker.collectives.rendezvous import GangStore, RankInfo, start_backend
from shardline.worker.collectives.table import BACKEND, algorithms, sizes
from shardline.worker.device import describe_device
from shardline.worker.failures import headline

Stage = Literal["start", "backend", "sums", "timing"]  # In order. A trial's goal is the last stage that it runs.
Timings = list[dict[str, float]]  # From time_by_size.
# Starting imports torch and NCCL maps the GPUs' links, both slow on a cold machine; the sums include a compile.
_STAGE_SECONDS: dict[Stage, float] = {"start": 300, "backend": 150, "sums": 60, "timing": 60}
_STAGE_KEY, _OUTCOME_KEY = "stage", "outcome"
_PATIENCE_SECONDS = 20
_REAP_SECONDS = 10.0
_TICK_SECONDS = 0.01
_PROGRAM = "import sys; from shardline.worker.collectives.trial import main; main(sys.argv[1])"


@dataclass(frozen=True)
class TrialPlan:
    goal: Stage
    workarounds: tuple[str, ...] = ()  # NCCL variables, as NAME=VALUE.
    survey: bool = False  # Time every size, and the backend even where it is the goal.

    @property
    def store_prefix(self) -> str:
        return f"trial/{self.goal}/{','.join(self.workarounds)}"


@dataclass(frozen=True)
class Outcome:
    stage: Stage  # The last that was begun.
    failure: str | None = None
    seconds: Timings | None = None


def _settle(store: GangStore, outcome: Outcome) -> None:
    """The first outcome that any probe or worker stores counts for the whole gang."""
    store.raw.compare_set(_OUTCOME_KEY, "", json.dumps(asdict(outcome)))


def _probe(info: RankInfo, plan: TrialPlan) -> None:
    store = GangStore(info, plan.store_prefix)
    stage: Stage = "start"
    timings: Timings = []
    try:
        for following in _run_stages(info, plan, store, timings):
            store.exchange()
            store.raw.set(_STAGE_KEY, stage := following)
        store.exchange()
        _settle(store, Outcome(plan.goal, seconds=timings))
    except Exception as error:
        _settle(store, Outcome(stage, headline(error)))


def _run_stages(info: RankInfo, plan: TrialPlan, store: GangStore, timings: Timings) -> Iterator[Stage]:
    """Yields each stage before it runs it, and appends to `timings`."""
    launcher, add_rms_norm = None, reference.add_rms_norm
    if info.on_gpu:
        torch.cuda.set_device(info.device)
        torch.cuda.set_stream(torch.cuda.Stream())  # type: ignore[no-untyped-call]  # Graphs need their own.
    if info.on_gpu and plan.goal != "backend":
        from shardline.kernels.elementwise import rms_norm
        from shardline.kernels.runtime.launcher import Launcher

        launcher = Launcher(Dispatcher(describe_device(info.device)), info.device)
        add_rms_norm = partial(rms_norm.add_rms_norm, launcher)

    yield "backend"
    start_backend(info, store, plan.workarounds)
    check_backend(info)
    if plan.goal == "backend":
        timings += time_by_size(info, store, None, None) if plan.survey else ()
        return

    yield "sums"
    peers = open_peers(info, store, sizes(info)[-1], launcher)
    peers.set_patience(_PATIENCE_SECONDS)
    check_peers(info, peers)
    if plan.goal == "sums":
        return

    yield "timing"
    for seconds in time_by_size(info, store, peers, add_rms_norm):
        timings.append(seconds)
        if not plan.survey and seconds[BACKEND] < min(seconds[algorithm] for algorithm in algorithms(info)):
            break


def main(arguments: str) -> None:
    info, plan = json.loads(arguments)
    _probe(RankInfo(**info), TrialPlan(**plan))


def run_trial(info: RankInfo, plan: TrialPlan, stage_seconds: float | None = None) -> Outcome:
    """All ranks call this together, from their main threads, and get the same outcome."""
    store = GangStore(info, plan.store_prefix)
    worker = os.getpid()
    child = os.fork()
    if child == 0:
        _become_probe(info, plan, worker)
    try:
        return _await_outcome(info, store, child, stage_seconds)
    finally:
        os.kill(child, signal.SIGKILL)
        # Its GPU memory is free only once it has gone. One that is stuck in the driver may never go.
        deadline = time.monotonic() + _REAP_SECONDS
        while not os.waitpid(child, os.WNOHANG)[0] and time.monotonic() < deadline:
            time.sleep(_TICK_SECONDS)


def _become_probe(info: RankInfo, plan: TrialPlan, worker: int) -> NoReturn:
    try:
        die_with_parent()
        if os.getppid() == worker:  # Or it died before we could ask to die with it.
            silence = os.open(os.devnull, os.O_WRONLY)
            for output in () if "NCCL_DEBUG" in os.environ else (1, 2):
                os.dup2(silence, output)
            if info.on_gpu:  # CUDA does not survive a fork. On the CPU, the fork saves importing torch again.
                os.execv(
                    sys.executable, [sys.executable, "-P", "-c", _PROGRAM, json.dumps([asdict(info), asdict(plan)])]
                )
            torch.set_num_threads(1)  # OpenMP's threads do not survive it either.
            _probe(info, plan)
    finally:
        os._exit(0)


def _await_outcome(info: RankInfo, store: GangStore, child: int, stage_seconds: float | None) -> Outcome:
    stage: Stage = "start"
    began = time.monotonic()
    while not store.raw.check([_OUTCOME_KEY]):
        time.sleep(_TICK_SECONDS)
        if store.raw.check([_STAGE_KEY]) and (latest := store.raw.get(_STAGE_KEY).decode()) != stage:
            stage, began = cast(Stage, latest), time.monotonic()
        if os.waitid(os.P_PID, child, os.WEXITED | os.WNOHANG | os.WNOWAIT):
            _settle(store, Outcome(stage, f"the probe of worker {info.rank} crashed"))
        elif time.monotonic() - began > (allowed := stage_seconds or _STAGE_SECONDS[stage]):
            _settle(store, Outcome(stage, f"it hung for {allowed:g} s"))
    return Outcome(**json.loads(store.raw.get(_OUTCOME_KEY)))
