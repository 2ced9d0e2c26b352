"""Measure a gang's memory bandwidth and peak rate, for `shardline bench`. Prints JSON."""

import json
import sys
import time
from collections.abc import Callable

import torch

from shardline.config.settings import Settings
from shardline.models.defaults import choose_dtype
from shardline.worker.device import claim_device, describe_device


def main(settings: Settings, checkpoint_dtype: str) -> None:
    device = claim_device(settings.device)
    platform = describe_device(device)
    dtype = choose_dtype(settings.dtype, checkpoint_dtype, platform)
    on_gpu = device.type == "cuda"
    devices = min(settings.gang_size, torch.cuda.device_count()) if on_gpu else 1
    side = 8192 if on_gpu else 1024
    matrix = torch.randn(side, side, device=device, dtype=getattr(torch, dtype))
    found = {
        "device": platform.name,
        "dtype": dtype,
        "bytes_per_second": devices * bytes_per_second(device),
        "flops": devices * 2 * side**3 / _best_seconds(lambda: matrix @ matrix.T, on_gpu),
    }
    print(json.dumps(found))


def bytes_per_second(device: torch.device) -> float:
    on_gpu = device.type == "cuda"
    data = torch.rand(2**30 if on_gpu else 2**27, device=device)
    return data.nbytes / _best_seconds(data.sum, on_gpu)


def _best_seconds(work: Callable[[], object], on_gpu: bool) -> float:
    times = []
    for _ in range(5):
        start = time.perf_counter()
        for _ in range(4):
            work()
        if on_gpu:
            torch.cuda.synchronize()
        times.append((time.perf_counter() - start) / 4)
    return min(times)


if __name__ == "__main__":
    main(Settings.from_coordinator("", sys.argv[1]), sys.argv[2])
