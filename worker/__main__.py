"""A worker process: join the coordinator, load the shard, then run steps until the stream ends."""

import argparse
import gc
import os
import socket
import sys
from collections.abc import Callable
from pathlib import Path
from queue import SimpleQueue

from shardline.settings import Settings
from shardline.v1.worker_pb2 import Hello, LoadProgress, Ready, WorkerMessage
from shardline.worker.link import Link


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--coordinator", required=True)
    parser.add_argument("--rank", type=int, required=True)
    parser.add_argument("--ranks", type=int, required=True)
    parser.add_argument("--device", required=True)
    args = parser.parse_args()
    # The threads that talk to the coordinator must not wait long behind the one that launches kernels.
    sys.setswitchinterval(0.001)
    hello = Hello(rank=args.rank, join_token=os.environ.get("SHARDLINE_JOIN_TOKEN", ""))
    listener = None
    if args.rank == 0 and args.ranks > 1:
        # Bound here because torch, left to itself, would listen on every interface.
        listener = socket.create_server(("127.0.0.1", 0), backlog=socket.SOMAXCONN)
        hello.rendezvous = f"127.0.0.1:{listener.getsockname()[1]}"
    link = Link(args.coordinator, WorkerMessage(hello=hello))
    link.guard(lambda: _serve(link, args.rank, args.ranks, args.device, listener))


def _serve(link: Link, rank: int, ranks: int, device: str, listener: socket.socket | None) -> None:
    gc.disable()  # Importing torch makes millions of objects and no garbage.
    # Imported after joining, so that a broken install is reported once, by the coordinator.
    import torch

    from shardline.worker.device import count_gpus
    from shardline.worker.results import PendingResult, report_results
    from shardline.worker.startup import Startup

    def report_progress(loaded: int, total: int) -> None:
        link.send(WorkerMessage(load_progress=LoadProgress(loaded_bytes=loaded, total_bytes=total)))

    torch.set_grad_enabled(False)
    count_gpus(device, ranks)
    setup = link.receive().setup
    startup = Startup(Settings.from_json(setup.settings_json), Path(setup.model_folder), rank)
    group = startup.connect(setup.rendezvous, listener)
    link.send(WorkerMessage(loaded=startup.load(report_progress)))
    summary = startup.finish(link.receive().allocate.num_blocks)
    if group.size > 1:
        summary += f"\n{group.start_serving()}"
    gc.freeze()
    gc.enable()
    link.send(WorkerMessage(ready=Ready(summary=summary)))

    pending: SimpleQueue[tuple[PendingResult, Callable[[], None]]] = SimpleQueue()
    link.spawn(lambda: report_results(pending, link, startup.device, sends_tokens=rank == 0))
    while True:
        result = startup.runner.run(link.receive().step)
        pending.put((result, group.watch()))


if __name__ == "__main__":
    main()
