"""On PYTHONPATH, this makes workers take their GPU for an L40S: no CUDA kernels, TMA or overlap, and its tiles."""

import sys
from dataclasses import replace

if "shardline.worker" in sys.orig_argv:
    from shardline.worker import device

    describe = device.describe_device
    device.describe_device = lambda found: replace(
        describe(found), name="as sm_89", capability=89, shared_memory_bytes=99 * 1024
    )
