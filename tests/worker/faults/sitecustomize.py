"""On PYTHONPATH, this breaks workers in the way that TEST_FAULT names.

A function that takes `peers` breaks worker 1's peer access, and its probe inherits the fault. One that takes `runner`
applies to every worker, and one that takes `startup` has that module.
"""

import itertools
import os
import signal
import sys
import time
from pathlib import Path

KILLING_SEED = 666


def missing(peers):
    def attach(self, handles):
        raise PermissionError("not permitted")

    peers.attach = attach


def corrupting(peers):
    real = peers._barrier

    def barrier(self):
        self._parts[1][:, 0, 5] += 1
        real(self)

    peers._barrier = barrier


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
    real = peers._barrier
    peers._barrier = lambda self: (time.sleep(0.2), real(self))


def stalling(peers):
    """Past the trial and a few steps."""
    real, calls = peers._barrier, itertools.count()
    peers._barrier = lambda self: real(self) if next(calls) < 30 else time.sleep(3600)


def on_cue(runner):
    """Worker 1 sticks once the file TEST_CUE appears. Any worker dies at a request with the killing seed."""
    real, cue = runner.run, Path(os.environ["TEST_CUE"])

    def run(self, step):
        if slot == "1" and cue.exists():
            cue.unlink()
            time.sleep(3600)
        if any(row.seed == KILLING_SEED for row in step.new_rows):
            os.kill(os.getpid(), signal.SIGKILL)
        return real(self, step)

    runner.run = run


def failing_to_load(runner):
    runner.__init__ = lambda *_: 1 / 0


def failing_every_step(runner):
    runner.run = lambda *_: 1 / 0


def smaller_gpu(startup):
    """Worker 1's. All warm up as on a GPU, where that runs the collectives before the coordinator has a say."""
    if slot == "1":
        startup.defaults.default_step_tokens, startup.defaults.largest_graph_tokens = lambda _: 64, lambda *_: 32
    real = startup.Runner.__init__

    def warming_up(self, *arguments):
        real(self, *arguments)
        startup.warmup.warm_up(self)
        startup.warmup.warm_up_graphs(self)

    startup.Runner.__init__ = warming_up


def modified_while_loading(startup):
    real = startup.Startup.load

    def load(self, on_progress):
        os.utime(self._folder / "model.safetensors", (0, time.time() + 60))
        return real(self, on_progress)

    startup.Startup.load = load


def other_dtype(startup):
    if slot == "1":
        startup.defaults.choose_dtype = lambda *_: "float16"


if "shardline.worker" in sys.orig_argv:
    from shardline.worker.collectives import group, peers, trial
    from shardline.worker.process import startup
    from shardline.worker.step.runner import Runner

    fault, slot = os.environ["TEST_FAULT"], sys.orig_argv[sys.orig_argv.index("--slot") + 1]
    if fault == "hanging":
        trial._STAGE_SECONDS["sums"] = 2
    if fault == "stalling":
        group._PATIENCE_SECONDS["cpu"] = 2
    if globals()[fault].__code__.co_varnames[0] == "runner":
        globals()[fault](Runner)
    elif globals()[fault].__code__.co_varnames[0] == "startup":
        globals()[fault](startup)
    elif slot == "1":
        globals()[fault](peers.HostPeers)
