"""On PYTHONPATH, this breaks worker 1's peer access in the way that TEST_FAULT names. Its probe inherits the fault."""

import itertools
import os
import sys
import time
from pathlib import Path


def missing(peers):
    def attach(self, handles):
        raise PermissionError("not permitted")

    peers.attach = attach


def corrupting(peers):
    real = peers._meet

    def meet(self):
        self._parts[1][:, 0, 5] += 1
        real(self)

    peers._meet = meet


def hanging(peers):
    peers.attach = lambda self, handles: time.sleep(3600)


def hanging_for_good(peers):
    def attach(self, handles):
        Path(os.environ["TEST_PROBE_PID"]).write_text(str(os.getpid()))
        time.sleep(3600)

    peers.attach = attach


def crashing(peers):
    peers.attach = lambda self, handles: os._exit(1)


def slow(peers):
    real = peers._meet
    peers._meet = lambda self: (time.sleep(0.2), real(self))


def stalling(peers):
    """Past the trial and a few steps."""
    real, calls = peers._meet, itertools.count()
    peers._meet = lambda self: real(self) if next(calls) < 30 else time.sleep(3600)


if "shardline.worker" in sys.orig_argv:
    from shardline.worker.collectives import group, host_peers, trial

    fault = os.environ["TEST_FAULT"]
    if fault == "hanging":
        trial._STAGE_SECONDS["sums"] = 2
    if fault == "stalling":
        group._PATIENCE_SECONDS["cpu"] = 2
    if sys.orig_argv[sys.orig_argv.index("--slot") + 1] == "1":
        globals()[fault](host_peers.HostPeers)
