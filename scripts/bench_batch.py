"""Measures `shardline batch`. docs/batch.md has the figures.

scale:  time and memory at several sizes of input, with a real coordinator and a simulated worker as the endpoint.
engine: a real model's throughput in a job, against the same requests all queued at once in `serve` over gRPC.
        Flags after -- go to both, such as `-- --load-format dummy -tp 2` on GPUs.
"""

import argparse
import asyncio
import json
import random
import re
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
from simulated_cluster import WORDS, simulated_cluster

from shardline import AsyncClient

SHARDLINE = (sys.executable, "-m", "shardline")
SAMPLE_SECONDS = 2.0


class Meter:
    """Samples a process and all that it starts. Memory is proportional set size, so shared pages count once."""

    def __init__(self, pid: int) -> None:
        self._root = psutil.Process(pid)
        self._cpu_seconds: dict[psutil.Process, float] = {}
        self.peak_mib = 0.0

    def sample(self, memory: bool = True) -> float:
        """Returns the CPU seconds so far."""
        size = 0
        with suppress(psutil.Error):
            for process in (self._root, *self._root.children(recursive=True)):
                with suppress(psutil.Error):
                    self._cpu_seconds[process] = sum(process.cpu_times()[:2])
                    size += process.memory_full_info().pss if memory else 0
        self.peak_mib = max(self.peak_mib, size / 2**20)
        return sum(self._cpu_seconds.values())


def write_rows(path: Path, rows) -> Path:
    with path.open("w") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)
    return path


def run_batch(folder: Path, *args: object, sample=lambda meter: meter.sample()) -> tuple[str, float, Meter]:
    """Its log, its seconds and its meter."""
    began = time.monotonic()
    with (folder / "log").open("wb") as log:
        job = subprocess.Popen(
            [*SHARDLINE, "batch", *map(str, args), "-o", folder / "out.jsonl"], stderr=log, start_new_session=True
        )
    meter = Meter(job.pid)
    try:
        while job.poll() is None:
            sample(meter)
            with suppress(subprocess.TimeoutExpired):
                job.wait(SAMPLE_SECONDS)
    finally:
        job.kill()
    if job.returncode or " and 0 errors" not in (folder / "log").read_text():
        sys.exit((folder / "log").read_text())
    return (folder / "log").read_text(), time.monotonic() - began, meter


def scale(sizes: list[int]) -> None:
    print(f"{'rows':>10}{'seconds':>9}{'job CPU s':>11}{'job MiB':>9}{'server CPU s':>14}{'server MiB':>12}")
    for size in sizes:
        draw = random.Random(0)
        rows = ({"custom_id": f"{n:x}", "prompt": " ".join(draw.choices(WORDS, k=32))} for n in range(size))
        with (
            tempfile.TemporaryDirectory() as name,
            simulated_cluster(None, "--served-model-name", "tiny", step_seconds=0.005) as cluster,
        ):
            folder = Path(name)
            servers = [Meter(process.pid) for process in (cluster.coordinator, *cluster.workers)]
            flags = ("-i", write_rows(folder / "in.jsonl", rows), "--endpoint", cluster.http_url, "--max-tokens", 4)
            _, seconds, job = run_batch(
                folder, "tiny", *flags, sample=lambda job, servers=servers: [m.sample() for m in (job, *servers)]
            )
            with (folder / "out.jsonl").open() as lines:
                if not all(
                    json.loads(line)["custom_id"] == f"{n:x}" for n, line in zip(range(size), lines, strict=True)
                ):
                    sys.exit("The results are not the rows in order.")
            server_cpu, server_mib = sum(m.sample() for m in servers), sum(m.peak_mib for m in servers)
            print(
                f"{size:>10,}{seconds:>9.0f}{job.sample():>11.0f}{job.peak_mib:>9,.0f}"
                f"{server_cpu:>14.0f}{server_mib:>12,.0f}",
                flush=True,
            )


def serve_alone(model: str, flags: list[str], rows: list[dict]) -> tuple[float, float]:
    """The seconds that the requests take, and the CPU seconds of the server's whole life."""

    async def send_all(address: str) -> None:
        async with AsyncClient(address) as client:
            await asyncio.gather(*(client.generate(**row) for row in rows))

    ports = ["--port", "0", "--grpc-port", "0", "--max-queued-requests", str(len(rows))]
    with tempfile.NamedTemporaryFile() as log:
        server = subprocess.Popen([*SHARDLINE, "serve", model, *ports, *flags], stderr=log)
        try:
            while not (ready := re.search(r"Serving .* and grpc://(\S+)", Path(log.name).read_text())):
                if server.poll() is not None:
                    sys.exit(Path(log.name).read_text())
                time.sleep(0.1)
            began = time.monotonic()
            asyncio.run(send_all(ready[1]))
            return time.monotonic() - began, Meter(server.pid).sample(memory=False)
        finally:
            server.terminate()
            server.wait()


def engine(model: str, flags: list[str], requests: int, prompt_tokens: int, longest_reply: int) -> None:
    draw = random.Random(0)
    rows = [
        {
            "prompt": [draw.randrange(1000, 20000) for _ in range(prompt_tokens)],
            "max_tokens": min(longest_reply, 1 + int(draw.expovariate(5 / longest_reply))),  # A few are slow.
            "ignore_eos": True,
            "temperature": 0,
        }
        for _ in range(requests)
    ]
    tokens = sum(row["max_tokens"] for row in rows)
    alone, alone_cpu = serve_alone(model, flags, rows)
    print(
        f"serve: {tokens:,} tokens in {alone:.1f} s, {tokens / alone:,.1f} a second; {alone_cpu:.0f} CPU s", flush=True
    )
    with tempfile.TemporaryDirectory() as name:
        source = write_rows(Path(name) / "in.jsonl", rows)
        log, whole, job = run_batch(Path(name), model, "-i", source, *flags, sample=lambda job: job.sample(False))
    generated, seconds = (float(n.replace(",", "")) for n in re.search(r"generated (\S+) in (\S+) s", log).groups())
    print(
        f"batch: {generated:,.0f} tokens in {seconds:.1f} s, {generated / seconds:,.1f} a second; "
        f"{job.sample():.0f} CPU s; {whole:.0f} s with Ray's start and the loading"
    )
    print(f"batch reaches {generated / seconds / (tokens / alone):.0%} of serve")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("scale").add_argument("--rows", type=int, nargs="+", default=[100_000, 1_000_000])
    real = commands.add_parser("engine")
    real.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    real.add_argument("--requests", type=int, default=512)
    real.add_argument("--prompt-tokens", type=int, default=16)
    real.add_argument("--longest-reply", type=int, default=100)
    real.add_argument("flags", nargs="*")
    args = parser.parse_args()
    if args.command == "scale":
        scale(args.rows)
    else:
        engine(args.model, args.flags, args.requests, args.prompt_tokens, args.longest_reply)


if __name__ == "__main__":
    main()
