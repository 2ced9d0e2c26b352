"""Which replica gets a request."""

from collections.abc import Iterator, Sequence

from shardline.coordinator.engine.replica import Replica
from shardline.coordinator.scheduling.request import Request

# One more request on a replica counts as this many prompt tokens to compute. A shared system prompt of 1,000 tokens
# then reaches every replica once the first has four more requests, while a long conversation stays where it is.
_TOKENS_A_REQUEST = 256
# Each step that a request has waited counts as this many, so that a cached prefix does not hold it for long.
_TOKENS_A_STEP = 16


def choose_replica(request: Request, replicas: Sequence[Replica]) -> Replica:
    if len(replicas) == 1:
        return replicas[0]  # Hashing a long prompt can then wait until its first step has left.
    wanted = min(request.max_length, max(each.context for each in replicas))
    roomy = (each for each in replicas if each.context >= wanted)
    return min(roomy, key=lambda each: each.load * _TOKENS_A_REQUEST - each.scheduler.cached_length(request))


def transfers(replicas: Sequence[Replica]) -> Iterator[tuple[Request, Replica, Replica]]:
    """Blocked requests that could start elsewhere, if that is worth their cached prefix: (request, from, to)."""
    for donor in replicas:
        if request := donor.scheduler.blocked_request():
            roomy = (each for each in replicas if each.context >= request.max_length)
            if takers := [each for each in roomy if each.scheduler.can_start(request)]:
                taker = choose_replica(request, takers)
                lost = donor.scheduler.cached_length(request) - taker.scheduler.cached_length(request)
                if lost <= donor.load * _TOKENS_A_REQUEST + donor.scheduler.steps_waited(request) * _TOKENS_A_STEP:
                    yield request, donor, taker
