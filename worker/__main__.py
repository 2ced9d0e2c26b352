"""One rank's process: join the coordinator, load the shard, then run steps. A supervisor starts it."""

import argparse
import gc
import sys
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import TYPE_CHECKING

from shardline.contracts.worker import RankOptions
from shardline.system.process import die_with_parent
from shardline.v1.worker_pb2 import Holding, LoadProgress, Ready, Transferred, WorkerMessage
from shardline.worker.process.link import CoordinatorLink

if TYPE_CHECKING:
    from shardline.worker.process.startup import Startup
    from shardline.worker.step.host_cache import HostPool


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--slot", type=int, required=True)
    slot = parser.parse_args().slot
    die_with_parent()
    # The threads that talk to the coordinator must not wait long behind the one that launches kernels.
    sys.setswitchinterval(0.001)
    link = CoordinatorLink(RankOptions.from_environment(), slot)
    link.leave_on_sigterm()
    link.guard(lambda: _run_steps(link, _start(link)))


def _start(link: CoordinatorLink) -> "Startup":
    gc.disable()  # Importing torch makes millions of objects and no garbage.
    # Imported after joining, so that a broken install is reported once, by the coordinator.
    import torch

    from shardline.models.host_cache import default_bytes
    from shardline.system import background
    from shardline.system.gpus import installed_gpus
    from shardline.worker.device import count_gpus, share_cores
    from shardline.worker.process import joining
    from shardline.worker.process.encoder_startup import startup_for

    def report_progress(loaded: int, total: int) -> None:
        link.send(WorkerMessage(load_progress=LoadProgress(loaded_bytes=loaded, total_bytes=total)))

    torch.set_grad_enabled(False)
    options = link.options
    if options.device != "auto" or options.belongs_to_serve:  # Otherwise the coordinator's --device has a say.
        count_gpus(options.device, options.slots)
    link.tell("running")
    gc.freeze()
    gc.enable()  # The coordinator may be days away, and each attempt to reach it leaves garbage.
    model = link.receive().model
    gc.disable()
    settings = joining.find_draft(link, joining.read_settings(options, model))
    candidate = joining.prepare(link, model, settings, "cuda" if count_gpus(settings.device, options.slots) else "cpu")
    link.send(WorkerMessage(prepared=candidate.prepared))
    if options.slots < settings.gang_size:
        link.note(
            f"A gang has {settings.gang_size} ranks, and this worker has {options.slots}. "
            "Waiting for others with the same --gang, kind of device and release."
        )

    setup = link.receive().setup
    link.note(f"Loading {model.model}.")
    hosts_rendezvous = setup.rank == 0 and settings.gang_size > 1
    if not hosts_rendezvous:
        candidate.listener.detach()  # It stays open, for the other workers to watch.
    share_cores(max(options.slots, setup.host_ranks))
    startup = startup_for(candidate.spec)(settings, candidate.folder, setup.rank, link.slot, options.slots)
    group = startup.connect(setup.rendezvous, candidate.listener if hosts_rendezvous else None)
    sizes_host_cache = startup.device.type == "cuda" and settings.kv_offloading_size is None
    gpus = background.start(installed_gpus) if sizes_host_cache else None  # NVML is slow to start.
    loaded = startup.load(report_progress)
    candidate.check_unchanged()
    if loaded.block_bytes:
        loaded.most_host_bytes = startup.host_budget.left
        if gpus:
            loaded.default_host_bytes = default_bytes(startup.host_budget, max(setup.host_ranks, len(gpus.result())))
    link.send(WorkerMessage(loaded=loaded))

    allocate = link.receive().allocate
    ready = Ready(summary=startup.finish(allocate.num_blocks))
    if group.size > 1:
        ready.summary += f"\n{group.start_serving()}"
    if network := startup.gang.describe_network():
        link.note(network)  # The coordinator logs only its first gang's summary.
        ready.summary += f"\n{network}"
    gc.freeze()
    gc.enable()
    holding = Holding(
        model=model, prepared=candidate.prepared, setup=setup, loaded=loaded, allocate=allocate, ready=ready
    )
    link.progress = group.progress
    link.hold(holding, startup.gang.exchange)
    link.send(WorkerMessage(ready=ready))
    return startup


def _run_steps(link: CoordinatorLink, startup: "Startup") -> None:
    from shardline.worker.process.reporter import report_results
    from shardline.worker.step.results import PendingResult
    from shardline.worker.step.tracing import Tracing

    pending: SimpleQueue[tuple[PendingResult, Callable[[], None]]] = SimpleQueue()
    link.spawn(lambda: report_results(pending, link, startup.device, startup.sends_tokens))
    runner = startup.stage or startup.runner
    receive = startup.stage.draining(link.receive) if startup.stage else link.receive
    tracing: Tracing | None = None
    host: HostPool | None = None
    while True:
        message = None
        with suppress(Empty):
            message = receive(tracing.seconds_left if tracing else None)
        if message and message.HasField("step"):
            pending.put((runner.run(message.step), startup.group.watch()))
            if host:
                host.note_step(message.step.id)
            if tracing:
                tracing.passes += message.step.repeat
        elif message and message.transfer.host_blocks:
            host = host or _start_host_cache(link, startup, message.transfer.host_blocks)
        elif message and message.HasField("transfer") and host:
            host.submit(message.transfer, after_all=bool(startup.stage and startup.stage.replay(message.transfer)))
        elif message and message.HasField("resume"):
            if host:
                host.drain()
        elif message and message.HasField("compile"):
            startup.runner.matchers.compile(message.compile, lambda done: link.send(WorkerMessage(compiled=done)))
        elif message and message.HasField("load_adapter") and (adapters := startup.runner.adapters):
            adapters.host.load(message.load_adapter, lambda done: link.send(WorkerMessage(adapter_loaded=done)))
        elif message and not tracing:
            link.profiling = True
            tracing = Tracing(message.profile.seconds, startup.device)
        if tracing and not tracing.seconds_left:
            link.send(WorkerMessage(trace=tracing.finish()))
            tracing, link.profiling = None, False


def _start_host_cache(link: CoordinatorLink, startup: "Startup", blocks: int) -> "HostPool | None":
    from shardline.worker.step.host_cache import HostPool

    def answer(transfer_id: int) -> None:
        link.send(WorkerMessage(transferred=Transferred(id=transfer_id)))

    try:
        host = HostPool(startup.runner.pool.planes, blocks, startup.device, link.spawn, answer)
    except OSError as error:  # It then reports no slots, so the coordinator asks for no copies.
        link.note(
            f"Serving without a host KV cache, since the system will not map its memory ({error.strerror}). "
            "Check `ulimit -v` and vm.overcommit_memory, or set a smaller --kv-offloading-size."
        )
        return None
    link.host_blocks = lambda: host.pinned_slots
    link.spawn(lambda: host.grow(startup.host_budget.spare, link.note))
    return host


if __name__ == "__main__":
    main()
