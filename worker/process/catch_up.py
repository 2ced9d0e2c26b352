"""A coordinator that dies in the middle of sending a step leaves some ranks waiting in it for the others."""

from base64 import b64decode, b64encode
from collections.abc import Callable, Sequence
from typing import Any

from shardline.v1.worker_pb2 import Step

Exchange = Callable[[object], list[Any]]  # Gives every rank's value, once all have called it.


def missed_steps(recent: Sequence[Step], exchange: Exchange) -> list[Step]:
    """The steps that another rank received and this one did not, in order. All ranks call this together."""
    mine = recent[-1].id if recent else 0
    slowest = min(exchange(mine))
    offers = exchange([b64encode(step.SerializeToString()).decode() for step in recent if step.id > slowest])
    steps = (Step.FromString(b64decode(text)) for text in max(offers, key=len))
    return [step for step in steps if step.id > mine]
