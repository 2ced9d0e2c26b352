"""Decode and prefill with offloaded experts, beside their floor: missed bytes at the link's rate, plus the rest.

python scripts/bench_offload.py FOLDER_WITH_CONFIG --gpu-gb 20

The rest is the time that the same model takes with all its experts on the GPU, so that must have room for them.
"""

import argparse
import gc
import random
import time
from collections import deque
from dataclasses import replace
from pathlib import Path
from unittest import mock

import torch

from shardline.config.settings import Settings
from shardline.contracts.sampling import Sampling
from shardline.coordinator.scheduling.request import Request
from shardline.coordinator.scheduling.scheduler import Limits, Scheduler
from shardline.worker.device import describe_device
from shardline.worker.process import startup

PROMPT, CHAT_IN, CHAT_OUT = 8192, 128, 65


class Replica:
    """The real scheduler and runner, with random weights. Sampled tokens keep the routing from repeating itself."""

    def __init__(self, settings: Settings):
        start = time.perf_counter()
        self.started = started = startup.Startup(settings, Path(settings.model), 0, 0, 1)
        blocks, groups = started.load(lambda *_: None).capacity_blocks, started.runner.pool.layout.groups
        blocks = min(blocks, groups.blocks_for(2 * PROMPT, settings.block_size))
        self.summary = f"{started.finish(blocks).splitlines()[-1]} Ready in {time.perf_counter() - start:.0f} s."
        self._scheduler = Scheduler(Limits(blocks, settings.block_size, 1, PROMPT, prefix_caching=False, groups=groups))
        self._random = random.Random(0)
        self.tokens: list[int] = []

    def run(self, tokens_in: int, tokens_out: int) -> tuple[float, int]:
        """One request's seconds and missed bytes."""
        sampling = Sampling(tokens_out, seed=self._random.getrandbits(32))
        request, pools = Request(self._random.choices(range(30000), k=tokens_in), sampling), self.started.expert_pools
        scheduler, pending, before = self._scheduler, deque(), pools.fetched_bytes if pools else 0
        start = time.perf_counter()
        scheduler.add(request)
        while pending or not request.ended:
            pending += map(self.started.runner.run, iter(scheduler.plan, None))
            scheduler.record(pending.popleft().wait())
        seconds = time.perf_counter() - start
        assert request.finish_reason == "length", "the logits were not finite"
        self.tokens.extend(request.tokens[tokens_in:])
        return seconds, pools.fetched_bytes - before if pools else 0

    def measure(self) -> dict[str, tuple[float, float]]:
        self.run(CHAT_IN, 8)
        whole, first = self.run(CHAT_IN, CHAT_OUT), self.run(CHAT_IN, 1)
        seconds, missed = ((a - b) / (CHAT_OUT - 1) for a, b in zip(whole, first, strict=True))
        return {"decode": (seconds, missed), "prefill": min(self.run(PROMPT, 1) for _ in range(2))}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--gpu-gb", type=float, help="hold the server to this much of the GPU")
    parser.add_argument("--cpu-offload-gb", type=float)
    parser.add_argument("--as-sm-89", action="store_true", help="use only the kernels that an L40S may")
    options = parser.parse_args()
    torch.set_grad_enabled(False)
    resident = Settings(
        str(options.model), load_format="dummy", max_model_len=2 * PROMPT, max_num_seqs=1, max_num_batched_tokens=PROMPT
    )
    offloaded = replace(resident, cpu_offload_gb=options.cpu_offload_gb)
    if options.gpu_gb:
        offloaded = replace(offloaded, gpu_memory_utilization=options.gpu_gb * 1e9 / torch.cuda.mem_get_info()[1])
    platform = describe_device(torch.device("cuda", 0))
    if options.as_sm_89:
        platform = replace(platform, name="as sm_89", capability=89, shared_memory_bytes=99 * 1024)
    with mock.patch.object(startup, "describe_device", lambda _: platform):
        replica = Replica(offloaded)
        print(replica.summary, flush=True)
        figures, link, tokens = replica.measure(), replica.started.expert_pools.link_bytes_per_second, replica.tokens
        for name, (seconds, missed) in figures.items():
            print(f"  {name}: {seconds * 1e3:.2f} ms, {missed / 1e9:.3f} GB missed", flush=True)
        del replica
        gc.collect()
        torch.cuda.empty_cache()
        replica = Replica(resident)
    for name, (rest, _) in replica.measure().items():
        seconds, missed = figures[name]
        floor = missed / link + rest
        print(
            f"{options.model.name} {name}: {seconds * 1e3:.2f} ms; floor {floor * 1e3:.2f} ms ({missed / 1e9:.3f} GB "
            f"at {link / 1e9:.1f} GB/s, plus {rest * 1e3:.2f} ms); {seconds / floor:.2f} times that"
        )
    print(f"The same tokens as with all experts on the GPU: {tokens == replica.tokens}")


if __name__ == "__main__":
    main()
