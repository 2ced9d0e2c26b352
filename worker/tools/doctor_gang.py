"""One rank of the doctor's gang. It runs the trial that `serve` would, times every size, and caches nothing."""

import threading
from collections.abc import Callable, Iterator
from dataclasses import replace

from shardline.config.defaults import choose_dtype
from shardline.doctor.findings import Finding, run_as_check
from shardline.errors import ConfigError
from shardline.worker.collectives.choice import weigh_evidence
from shardline.worker.collectives.probe import Job, Outcome
from shardline.worker.collectives.rank_info import Meeting, Seat
from shardline.worker.collectives.table import LIBRARY, sizes
from shardline.worker.collectives.topology import describe_rank, find_obstacle
from shardline.worker.collectives.trial import run_trial
from shardline.worker.device import claim_device, count_gpus, describe_device

_PEER_ADVICE = (
    "Serving works, through NCCL alone. On PCIe, the usual causes are ACS or the IOMMU, which the firmware can turn "
    "off, and a virtual machine. --disable-custom-all-reduce saves serve from trying at every start."
)
_HOST_ADVICE = (
    "Serving works, through gloo alone. Ours needs memfd_create, and access to the other workers' /proc/PID/fd."
)


def examine_gang(
    rank: int, ranks: int, rendezvous: str, listener: int, device_type: str, hidden: int, seconds: float
) -> Iterator[Finding]:
    device, gpus = claim_device(device_type, rank, ranks), count_gpus(device_type, ranks)
    gpu = describe_device(device)
    has_kernels = gpu.vendor == "amd" or gpu.capability >= 80
    dtype = choose_dtype("auto", "bfloat16", gpu)
    seat = Seat(rank, ranks, rendezvous, str(device), hidden, dtype)
    meeting = Meeting(seat, "doctor", listener if rank == 0 else None)
    obstacle = meeting.first_complaint(find_obstacle(seat, meeting.exchange(describe_rank(seat)), has_kernels))
    findings = list(judge_gang(seat, obstacle, lambda job: run_trial(seat, job, seconds), 0 < gpus < ranks))
    meeting.store.set(f"done/{rank}", "")
    if rank:
        threading.Event().wait()  # The doctor ends us once rank 0 has reported.
    meeting.store.wait([f"done/{other}" for other in range(ranks)])  # The store ends with this process.
    yield from findings


def judge_gang(seat: Seat, obstacle: str | None, trial: Callable[[Job], Outcome], shared: bool) -> Iterator[Finding]:
    outcomes: dict[Job, Outcome] = {}

    def survey(job: Job) -> Outcome:
        job = replace(job, survey=True)
        outcomes[job] = outcomes.get(job) or trial(job)
        return outcomes[job]

    library = seat.library
    try:
        table, _ = weigh_evidence(seat, obstacle, False, survey)
    except ConfigError:
        table = None
    job, outcome = list(outcomes.items())[-1]
    if outcome.failure and outcome.stage == "start":
        advice = "Nothing was learnt of the collectives. If the machine is only slow, raise --timeout."
        yield Finding("all-reduce", "warning", f"The trial did not start: {outcome.failure}.", advice)
        return
    if table is None or (outcome.failure and outcome.stage == "library"):
        advice = "Check the shared memory above, and run the doctor with NCCL_DEBUG=INFO. " * seat.on_gpu
        text = f"{library} cannot sum over {seat.ranks} ranks: {outcome.failure}."
        yield Finding("all-reduce", "error", text, f"{advice}One rank (-tp 1) does not need it.")
        return
    if job.workarounds:
        variables = " ".join(job.workarounds)
        text = f"{library} sums only with {variables}: {table.library_failure}."
        yield Finding("peer access", "warning", text, f"Set {variables} to save serve that wait at every start.")
    if obstacle:
        yield Finding("peer access", "warning", f"Not tried: {obstacle}.", f"Serving works, through {library} alone.")
    elif outcome.failure:
        text = f"{table.reason[0].upper()}{table.reason[1:]}."
        yield Finding("peer access", "warning", text, _PEER_ADVICE if seat.on_gpu else _HOST_ADVICE)
        outcome = survey(Job("library", job.workarounds))
    else:
        yield Finding("peer access", "ok", f"{seat.ranks} ranks summed through each other's memory, bit for bit.")
    timings = [
        {"tokens": tokens} | {library if name == LIBRARY else name: round(time * 1e6, 1) for name, time in row.items()}
        for tokens, row in zip(sizes(seat), outcome.seconds or [], strict=False)
    ]
    shape = f"{seat.ranks} ranks, hidden size {seat.hidden}, {seat.dtype_name}"
    text = f"With {shape}, serve would use {table.describe(library).removeprefix('All-reduce: ')}"
    if shared:
        advice = "Ranks that share a GPU take turns on it, so the times mean nothing."
        yield Finding("all-reduce", "warning", text, advice, timings)
    else:
        yield Finding("all-reduce", "ok", text, timings=timings)


if __name__ == "__main__":
    run_as_check(examine_gang)
