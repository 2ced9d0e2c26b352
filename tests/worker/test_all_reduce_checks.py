"""What the trial's check of our sums can catch."""

import pytest

from shardline.worker.collectives.checks import check_peers
from shardline.worker.collectives.rendezvous import RankInfo
from shardline.worker.failures import PeerAccessError

INFO = RankInfo(0, 2, "", "cpu", 16, "bfloat16")
CALLS = 5


class Peers:
    """Goes wrong in one call, and only if nothing waited for the call before it."""

    def __init__(self, faulty_call):
        self._faulty_call, self._calls, self._queued = faulty_call, 0, 0

    def reduce_add_norm(self, x, residual, norm, algorithm):
        summed = x + x.roll(1, 1) + residual  # The other rank's part is this one's, rolled by one.
        if self._calls == self._faulty_call and self._queued:
            summed[-1, -1] += 1
        self._calls, self._queued = self._calls + 1, self._queued + 1
        return summed, summed

    def watch(self):
        self._queued = 0
        return lambda: None


def test_right_sums_pass():
    check_peers(INFO, Peers(None))


@pytest.mark.parametrize("faulty_call", range(1, CALLS))
def test_a_fault_that_needs_calls_back_to_back_is_caught(faulty_call):
    with pytest.raises(PeerAccessError, match="wrong sum"):
        check_peers(INFO, Peers(faulty_call))
