"""One rank of the doctor's gang. It runs the trial that `serve` would, times every size, and caches nothing."""

import threading
from collections.abc import Callable, Iterator
from dataclasses import replace

from shardline.doctor.findings import Finding, run_as_check
from shardline.errors import ConfigError
from shardline.models.defaults import choose_dtype
from shardline.worker.collectives.rendezvous import GangStore, RankInfo
from shardline.worker.collectives.selection import describe_rank, find_obstacle, table_from_trials
from shardline.worker.collectives.table import BACKEND, sizes
from shardline.worker.collectives.trial import Outcome, TrialPlan, run_trial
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
    has_kernels, dtype = not gpu.triton_obstacle, choose_dtype("auto", "bfloat16", gpu)
    info = RankInfo(rank, ranks, rendezvous, str(device), hidden, dtype)
    store = GangStore(info, "doctor", listener if rank == 0 else None)
    obstacle = store.first_error(find_obstacle(info, store.exchange(describe_rank(info)), has_kernels))
    findings = list(judge_gang(info, obstacle, lambda plan: run_trial(info, plan, seconds), 0 < gpus < ranks))
    store.raw.set(f"done/{rank}", "")
    if rank:
        threading.Event().wait()  # The doctor ends us once rank 0 has reported.
    store.raw.wait([f"done/{other}" for other in range(ranks)])  # The store ends with this process.
    yield from findings


def judge_gang(
    info: RankInfo, obstacle: str | None, trial: Callable[[TrialPlan], Outcome], shared: bool
) -> Iterator[Finding]:
    outcomes: dict[TrialPlan, Outcome] = {}

    def survey(plan: TrialPlan) -> Outcome:
        plan = replace(plan, survey=True)
        outcomes[plan] = outcomes.get(plan) or trial(plan)
        return outcomes[plan]

    backend = info.backend
    try:
        table, _ = table_from_trials(info, obstacle, False, survey)
    except ConfigError:
        table = None
    plan, outcome = list(outcomes.items())[-1]
    if outcome.failure and outcome.stage == "start":
        advice = "Nothing was learnt of the collectives. If the machine is only slow, raise --timeout."
        yield Finding("all-reduce", "warning", f"The trial did not start: {outcome.failure}.", advice)
        return
    if table is None or (outcome.failure and outcome.stage == "backend"):
        advice = "Check the shared memory above, and run the doctor with NCCL_DEBUG=INFO. " * info.on_gpu
        text = f"{backend} cannot sum over {info.ranks} ranks: {outcome.failure}."
        yield Finding("all-reduce", "error", text, f"{advice}One rank (-tp 1) does not need it.")
        return
    if plan.workarounds:
        variables = " ".join(plan.workarounds)
        text = f"{backend} sums only with {variables}: {table.backend_failure}."
        yield Finding("peer access", "warning", text, f"Set {variables} to save serve that wait at every start.")
    if obstacle:
        yield Finding("peer access", "warning", f"Not tried: {obstacle}.", f"Serving works, through {backend} alone.")
    elif outcome.failure:
        text = f"{table.reason[0].upper()}{table.reason[1:]}."
        yield Finding("peer access", "warning", text, _PEER_ADVICE if info.on_gpu else _HOST_ADVICE)
        outcome = survey(TrialPlan("backend", plan.workarounds))
    else:
        yield Finding("peer access", "ok", f"{info.ranks} ranks summed through each other's memory, bit for bit.")
    timings = [
        {"tokens": tokens} | {backend if name == BACKEND else name: round(time * 1e6, 1) for name, time in row.items()}
        for tokens, row in zip(sizes(info), outcome.seconds or [], strict=False)
    ]
    shape = f"{info.ranks} ranks, hidden size {info.hidden}, {info.dtype_name}"
    text = f"With {shape}, serve would use {table.describe(backend).removeprefix('All-reduce: ')}"
    if shared:
        advice = "Ranks that share a GPU take turns on it, so the times mean nothing."
        yield Finding("all-reduce", "warning", text, advice, timings)
    else:
        yield Finding("all-reduce", "ok", text, timings=timings)


if __name__ == "__main__":
    run_as_check(examine_gang)
