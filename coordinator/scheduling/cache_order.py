"""Which of a client's waiting requests is next. When blocks are short, those whose prefix is cached go first: they need
little work, and would otherwise lose that prefix to the requests before them.
"""

from collections import deque
from itertools import islice, takewhile

from shardline.coordinator.scheduling.cache.index import GPU, HOST
from shardline.coordinator.scheduling.cache.manager import CacheManager
from shardline.coordinator.scheduling.request import Request

MOST_PASSED = 32  # No request is passed by more later ones than this.
WINDOW = 64  # The waiting requests that are looked at.
_OVERDUE, _BEGUN, _RESIDENT, _ON_HOST, _LOADING, _UNCACHED = range(6)
_STANDINGS = {GPU: _RESIDENT, HOST: _ON_HOST, None: _UNCACHED}


def choose_next(cache: CacheManager, waiting: deque[Request]) -> Request:
    """If that is a request whose blocks are being loaded, none of the others may start."""
    first = waiting[0]
    if len(waiting) == 1:
        return first
    peers = list(takewhile(lambda each: each.sampling.priority == first.sampling.priority, islice(waiting, WINDOW)))
    if cache.could_hold(peers) and not any(each.loads for each in peers):
        return first
    return min(peers, key=lambda each: _standing(cache, each))


def _standing(cache: CacheManager, request: Request) -> int:
    if request.passed >= MOST_PASSED:
        return _OVERDUE
    if request.load_id is not None:
        return _LOADING
    if request.loads or request.cached_tokens is not None:
        return _BEGUN
    return _STANDINGS[cache.medium_of(request)]
