"""Point-to-point links between pipeline stages: from each rank to its like in the next stage, and round again."""

from collections import deque
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from shardline.worker.collectives.group import blaming_peers
from shardline.worker.collectives.rendezvous import DEADLINE, GangStore


class Ring:
    """Messages arrive in order. On GPUs, it is the current stream that waits, and never the host."""

    def __init__(self, store: GangStore, stage: int, stages: int, rank: int, device: torch.device) -> None:
        """`rank` is within the stage. All ranks of the gang must call it."""
        self.stage, self.stages = stage, stages
        self._sending: deque[tuple[int, Any, Tensor]] = deque()
        greeting = torch.zeros(1, device=device)

        def open_link(sender: int) -> Any:
            """A group of its own, so that a transfer never queues behind one in the other direction."""
            backend: Any = dist.ProcessGroupNCCL if device.type == "cuda" else dist.ProcessGroupGloo
            keys = dist.PrefixStore(f"ring/{rank}/{sender}", store.raw)  # type: ignore[attr-defined]
            link = backend(keys, int(sender != stage), 2, timeout=DEADLINE)
            # NCCL connects at the first message, and takes its memory then.
            (link.send([greeting], 1, 0) if sender == stage else link.recv([greeting], 0, 0)).wait()
            greeting.item()
            return link

        senders = [stage, (stage - 1) % stages]
        links = {sender: open_link(sender) for sender in (senders[::-1] if stage % 2 else senders)}
        self._next, self._previous = (links[sender] for sender in senders)

    def send(self, tensor: Tensor, step: int) -> None:
        """Start sending. The tensor must not change before `finish_sends` has covered its step."""
        with blaming_peers():
            self._sending.append((step, self._next.send([tensor], 1, 0), tensor))

    def finish_sends(self, last_step: float) -> None:
        with blaming_peers():
            while self._sending and self._sending[0][0] <= last_step:
                self._sending[0][1].wait()
                self._sending.popleft()

    def receive(self, tensor: Tensor) -> Tensor:
        with blaming_peers():
            self._previous.recv([tensor], 0, 0).wait()
        return tensor
