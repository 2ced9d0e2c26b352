"""On PYTHONPATH, this makes peer access hang in the doctor's gang."""

import os
import sys
import time

if "shardline.worker.tools.doctor_gang" in sys.orig_argv:
    from shardline.worker.collectives import peers, trial

    peers.HostPeers.attach = lambda self, handles: time.sleep(3600)
    if seconds := os.environ.get("TEST_STAGE_SECONDS"):
        run = trial.run_trial
        trial._STAGE_SECONDS["sums"] = float(seconds)
        trial.run_trial = lambda info, plan, _: run(info, plan)
