"""Measure one coordinator, with simulated workers. It needs no GPU, torch or network. See docs/scaling.md."""

import argparse
import asyncio
import json
import multiprocessing
import os
import random
import resource
import statistics
import sys
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from http.client import HTTPConnection
from itertools import pairwise

import aiohttp
import grpc
import psutil
import uvloop
from simulated_cluster import WORDS, Chat, Cluster, caller, simulated_cluster, until

from shardline.contracts.rpc import MAX_REQUEST_BYTES
from shardline.sdk.base import CHANNEL_OPTIONS
from shardline.v1.inference_pb2 import GenerateRequest

ROWS, QUEUE, STEP_SECONDS = 256, 1024, 0.005
PROMPT_WORDS, REPLY_TOKENS = 128, range(256, 769)
STREAMS, STREAMS_TARGET, STREAMS_STEP_SECONDS = 512, 20_000, 0.023  # The gangs can draw 22,260 tokens a second.
FRONTS_TARGET, STALL_TARGET_SECONDS = 250_000, 0.05
_LINGER_SECONDS = 0.5  # Clients go on this long, so that the last scrape still sees their load.
_GENERATE = f"/{GenerateRequest.DESCRIPTOR.file.package}.Inference/Generate"
_CPU = "process_cpu_seconds_total"
_ENDED = 'requests_total{outcome="length"}'
_HELD_BODY: list[bytes] = []  # In the process that sends huge requests.


def fresh_text(words: int = PROMPT_WORDS) -> str:
    return " ".join(random.choices(WORDS, k=words))


def targets(cluster: Cluster) -> dict[str, str]:
    return {"HTTP": cluster.http_url, "gRPC": cluster.grpc_address}


@dataclass(frozen=True)
class Stage:
    """Clients that each send their next request when their last has ended."""

    target: str
    clients: int
    reply_tokens: range
    streamed: bool
    start: float  # Of the time that counts, on time.monotonic(), which processes share.
    end: float


def run_clients(stage: Stage) -> list[float]:
    """In the time that counts: the chunks that came, the words in them, and the CPU seconds."""

    async def run() -> list[float]:
        async with caller(stage.target) as door, asyncio.TaskGroup() as group:

            async def client() -> None:
                # Of replies that vary, the first are cut to a random part, as they would be found in a steady state.
                tokens = random.choice(stage.reply_tokens)
                tokens = random.randint(1, tokens) if len(stage.reply_tokens) > 1 else tokens
                while True:
                    outcome = await door.send(Chat(fresh_text(), tokens, stage.streamed))
                    assert outcome.tokens == tokens, outcome
                    tokens = random.choice(stage.reply_tokens)

            clients = [group.create_task(client()) for _ in range(stage.clients)]
            await asyncio.sleep(stage.start - time.monotonic())
            before = door.chunks, door.words, time.process_time()
            await asyncio.sleep(stage.end - time.monotonic())
            after = door.chunks, door.words, time.process_time()
            await asyncio.sleep(_LINGER_SECONDS)
            for task in clients:
                task.cancel()
            return [late - early for early, late in zip(before, after, strict=True)]

    return uvloop.run(run())


@dataclass(frozen=True)
class Rates:
    """Each a second, but for the last two."""

    scheduler_cpu: float
    front_cpus: list[float]
    requests: float
    chunks: float
    tokens: float  # That the fronts wrote. They may wait in a socket's buffer.
    words: float  # That the clients read. With the tiny model, each token is one.
    client_cpu: float
    busy: float  # Of the mean gang.
    running: float
    waits: list[float]

    @property
    def cpu(self) -> float:
        return self.scheduler_cpu + sum(self.front_cpus)


def front_cpus(metrics: dict[str, float]) -> list[float]:
    return [value for name, value in metrics.items() if name.startswith("front_cpu_seconds_total")]


def cpu_seconds(cluster: Cluster) -> float:
    return (metrics := cluster.metrics())[_CPU] + sum(front_cpus(metrics))


@contextmanager
def client_processes(count: int) -> Iterator[ProcessPoolExecutor]:
    with ProcessPoolExecutor(count, multiprocessing.get_context("spawn")) as pool:
        list(pool.map(time.sleep, [0.5] * count))  # Their imports must not count.
        yield pool


def measure(cluster: Cluster, pool: ProcessPoolExecutor, processes: int, stage: Stage) -> Rates | None:
    """None if the coordinator was too busy to be scraped in time."""
    shares = [len(range(process, stage.clients, processes)) for process in range(processes)]
    loads = [pool.submit(run_clients, replace(stage, clients=share)) for share in shares]
    time.sleep(stage.start - time.monotonic())
    before, began = cluster.metrics(), time.monotonic()
    time.sleep(max(0, stage.end - began))
    after, seconds = cluster.metrics(), time.monotonic() - began
    totals = zip(*(load.result() for load in loads), strict=True)
    chunks, words, client_cpu = (sum(each) / (stage.end - stage.start) for each in totals)
    while (state := cluster.metrics())["requests_running"] + state["requests_waiting"]:
        time.sleep(0.05)
    if abs(seconds - (stage.end - stage.start)) > _LINGER_SECONDS:
        return None
    names = (_CPU, _ENDED, "generation_tokens_total", "busy_seconds_total")
    cpu, requests, tokens, busy = ((after[name] - before[name]) / seconds for name in names)
    waits = cluster.waits(stage.start, stage.end)
    fronts = [(late - early) / seconds for early, late in zip(front_cpus(before), front_cpus(after), strict=True)]
    busy /= after['gangs{state="serving"}']
    return Rates(
        cpu, fronts, requests, chunks, tokens, words, client_cpu / processes, busy, after["requests_running"], waits
    )


def streams(options: argparse.Namespace) -> None:
    """Exits with 1 unless the streams get their tokens at the target's rate and no worker ever waits."""
    flags = ("--max-num-seqs", ROWS)
    with (
        client_processes(options.processes) as pool,
        simulated_cluster(options.model, *flags, step_seconds=STREAMS_STEP_SECONDS) as cluster,
    ):
        cluster.grow_to(STREAMS // ROWS, STREAMS_STEP_SECONDS)
        start, seconds = time.monotonic() + 2 * options.warm_up, options.seconds or 20
        stage = Stage(cluster.http_url, STREAMS, REPLY_TOKENS, True, start, start + seconds)
        rates = measure(cluster, pool, options.processes, stage)
    if rates is None:
        sys.exit(f"Overloaded: a scrape took over {_LINGER_SECONDS} s.")
    print(f"{STREAMS} HTTP streams for {seconds:g} s, on gangs of {ROWS} rows and {STREAMS_STEP_SECONDS:g} s steps:")
    print(f"  {rates.tokens:,.0f} tokens/s in {rates.chunks:,.0f} chunks/s, and {rates.requests:,.0f} requests/s.")
    print(f"  A stream got a chunk every {STREAMS / rates.chunks * 1e3:.0f} ms.")
    each = f"{rates.cpu / rates.tokens * 1e6:.0f} us a token, {rates.cpu / rates.chunks * 1e6:.0f} us a chunk"
    print(f"  The coordinator took {rates.cpu:.0%} of a core: {each}.")
    print(f"  The workers waited for a step {len(rates.waits)} times, {sum(rates.waits) * 1e3:.1f} ms in all.")
    if rates.tokens < STREAMS_TARGET or rates.waits:
        sys.exit(f"That misses the target: {STREAMS_TARGET:,} tokens/s with no wait.")


def gang(options: argparse.Namespace) -> None:
    """One gang of several ranks, with one row and with all. Exits with 1 if it ever waits for a step."""
    seconds, step_seconds, starved = options.seconds or 10, options.step_seconds, False
    # One reply outlasts the measurement: between a lone client's requests there is no step to send.
    lasting = round((options.warm_up + seconds + 2 * _LINGER_SECONDS) / step_seconds)
    flags = ("--max-num-seqs", ROWS)
    print(
        f"A gang of {options.ranks} ranks and {step_seconds * 1e3:g} ms steps, streaming over gRPC for {seconds:g} s:"
    )
    with (
        client_processes(options.processes) as pool,
        simulated_cluster(options.model, *flags, step_seconds=step_seconds, ranks=options.ranks) as cluster,
    ):
        for clients, reply_tokens in ((1, range(lasting, lasting + 1)), (ROWS * 9 // 8, REPLY_TOKENS)):
            start = time.monotonic() + options.warm_up
            stage = Stage(cluster.grpc_address, clients, reply_tokens, True, start, start + seconds)
            if (rates := measure(cluster, pool, options.processes, stage)) is None:
                sys.exit(f"Overloaded: a scrape took over {_LINGER_SECONDS} s.")
            load = f"{rates.tokens:,.0f} tokens/s, and {rates.cpu:.0%} of a core for the coordinator"
            waits = f"{len(rates.waits)} times, {sum(rates.waits) * 1e3:.1f} ms in all"
            print(f"  Batch {min(clients, ROWS)}: {load}. The gang waited for a step {waits}.", flush=True)
            starved |= bool(rates.waits)
    if starved:
        sys.exit("That misses the target: no wait.")


def stages(options: argparse.Namespace) -> None:
    """A pipeline with as many clients as rows. Exits with 1 unless its stages are 90% busy."""
    seconds, flags = options.seconds or 10, ("--max-num-seqs", ROWS, "--pipeline-parallel-size", options.ranks)
    with (
        client_processes(options.processes) as pool,
        simulated_cluster(options.model, *flags, step_seconds=options.step_seconds, ranks=options.ranks) as cluster,
    ):
        start = time.monotonic() + options.warm_up
        stage = Stage(cluster.grpc_address, ROWS, REPLY_TOKENS, True, start, start + seconds)
        if (rates := measure(cluster, pool, options.processes, stage)) is None:
            sys.exit(f"Overloaded: a scrape took over {_LINGER_SECONDS} s.")
    print(
        f"{options.ranks} stages of {options.step_seconds * 1e3:g} ms steps, {ROWS} streams for {seconds:g} s: "
        f"{rates.busy:.1%} busy, and {rates.tokens:,.0f} tokens/s."
    )
    if rates.busy < 0.9:
        sys.exit("That misses the target: 90% busy.")


def ceiling(options: argparse.Namespace) -> None:
    def print_line(name: str, target: str, clients: int, reply_tokens: range, streamed: bool) -> None:
        gangs = len(cluster.workers)
        start = time.monotonic() + options.warm_up * (1 + gangs / 8)
        stage = Stage(target, clients, reply_tokens, streamed, start, start + (options.seconds or 4))
        if (rates := measure(cluster, pool, options.processes, stage)) is None:
            print(f"{name:18}{gangs:6}  overloaded: a scrape took over {_LINGER_SECONDS} s", flush=True)
            return
        counts = (rates.requests, rates.chunks, rates.tokens)
        columns = "".join(f"{rate:10,.0f}{rate / rates.cpu:11,.0f}" for rate in counts)
        gap = f"{rates.running / rates.chunks * 1e3:8.0f}" if rates.chunks and streamed else ""
        print(f"{name:18}{gangs:6}{rates.cpu:6.0%}{columns}{rates.busy:6.0%}{len(rates.waits):6}{gap}", flush=True)

    print(f"Gangs of {ROWS} rows and {options.step_seconds * 1e3:g} ms steps. CPU is the scheduler's and the fronts'.")
    headings = "".join(f"{unit + '/s':>10}{'/CPU s':>11}" for unit in ("requests", "chunks", "tokens"))
    print(f"{'':18}{'gangs':>6}{'CPU':>6}{headings}{'busy':>6}{'waits':>6}{'gap, ms':>8}")
    flags = ("--max-num-seqs", ROWS, "--max-queued-requests", 2 * ROWS * max(options.gangs), "-asc", options.fronts)
    with (
        client_processes(options.processes) as pool,
        simulated_cluster(options.model, *flags, step_seconds=options.step_seconds) as cluster,
    ):
        for api, target in targets(cluster).items():
            print_line(f"{api}, one token", target, ROWS, range(1, 2), streamed=False)
        for gangs in sorted(options.gangs):
            cluster.grow_to(gangs, options.step_seconds)
            for api, target in targets(cluster).items():
                # The extra clients wait in the queue, so that the rows stay full.
                print_line(f"{api}, streamed", target, gangs * ROWS * 9 // 8, REPLY_TOKENS, streamed=True)


async def burst(cluster: Cluster, api: str, target: str) -> None:
    """Every row holds a reply that outlasts the burst, so no refusal can have waited for one to end."""

    async def timed() -> tuple[str, float]:
        start = time.monotonic()
        return (await door.send(chat)).status, time.monotonic() - start

    chat = Chat(fresh_text(), 2)
    async with caller(target) as door:
        running = [asyncio.create_task(door.send(Chat("Hello", 2000))) for _ in range(ROWS)]
        await until(lambda: cluster.metrics()["requests_running"] == ROWS)
        cpu = cpu_seconds(cluster)
        sent = [asyncio.create_task(timed()) for _ in range(10 * QUEUE)]
        await until(lambda: sum(task.done() for task in sent) >= 9 * QUEUE)
        cpu = cpu_seconds(cluster) - cpu
        at_once = [task.result()[1] for task in sent if task.done()]
        in_turn = [(await timed())[1] for _ in range(500)]
        assert not any(task.done() for task in running), "the burst outlasted a reply"
        for task in running:
            task.cancel()
        counts = Counter(status for status, _ in await asyncio.gather(*sent))
    print(f"{api}: of {len(sent):,} at once, {counts['refused']:,} were refused and {counts['ok']:,} finished.")
    print(f"  The coordinator's CPU time: {cpu / len(sent) * 1e3:.2f} ms a request.")
    for name, seconds in (("in the burst, the client's own backlog included", at_once), ("one at a time", in_turn)):
        median, p99 = statistics.median(seconds) * 1e3, statistics.quantiles(seconds, n=100)[-1] * 1e3
        print(f"  A refusal {name}: median {median:,.2f} ms, p99 {p99:,.2f} ms.", flush=True)


def overload(options: argparse.Namespace) -> None:
    flags = ("--max-num-seqs", ROWS, "--max-queued-requests", QUEUE, "--worker-timeout", 600)
    with simulated_cluster(options.model, *flags, step_seconds=0.25) as cluster:
        for api, target in targets(cluster).items():
            uvloop.run(burst(cluster, api, target))


def huge_requests() -> dict[str, tuple[str, bytes]]:
    """Each is a path and a body, at or near a limit."""

    def listed(field: str, entry: str, size_bytes: int = MAX_REQUEST_BYTES - 100) -> bytes:
        return f'{{"{field}": [{",".join([entry] * (size_bytes // (len(entry) + 1)))}]}}'.encode()

    def body(**fields: object) -> bytes:
        return json.dumps(fields).encode()

    def message(**prompt: object) -> bytes:
        return GenerateRequest(prompt=prompt).SerializeToString()

    completions, chat, text = "/v1/completions", "/v1/chat/completions", fresh_text() * 43_800
    return {
        "nothing large": (completions, body(prompt="Hello")),
        "16 MiB of token ids": (completions, listed("prompt", "300")),
        "2 million token ids": (completions, listed("prompt", "300", 8_000_000)),
        "16 MiB of empty lists": (completions, listed("prompt", "[]")),
        "16 MiB of text": (completions, body(prompt=text)),
        "16 MiB, mostly ignored": (completions, body(prompt="Hello", user=text)),
        "80,000 messages": (chat, listed("messages", '{"role":"user","content":""}', 80_000 * 29)),
        "1,024 prompts": (completions, body(prompt=[fresh_text() for _ in range(1024)], max_tokens=1)),
        "2 million ids to text": ("/detokenize", listed("tokens", "300", 8_000_000)),
        "gRPC, 16 MiB of ids": (_GENERATE, message(token_ids={"ids": [300] * (MAX_REQUEST_BYTES // 2 - 50)})),
        "gRPC, 16 MiB of text": (_GENERATE, message(text=text)),
    }


async def stall_with(cluster: Cluster, sender: ProcessPoolExecutor) -> float:
    """Returns the longest gap."""

    async def watch(reply: aiohttp.ClientResponse) -> None:
        async for _ in reply.content.iter_any():
            arrivals.append(time.monotonic())

    arrivals: list[float] = []
    gaps = []
    print(f"{'':24}{'status':>17}{'took, ms':>10}{'longest gap, ms':>17}")
    async with aiohttp.ClientSession(cluster.http_url) as session:
        body = {"prompt": "Hello", "max_tokens": 8000, "stream": True}
        for name, (path, data) in huge_requests().items():
            target = cluster.grpc_address if path == _GENERATE else cluster.http_url
            await asyncio.wrap_future(sender.submit(hold_body, data))  # Before the stream, which copying would delay.
            async with session.post("/v1/completions", json=body) as reply:
                watching = asyncio.create_task(watch(reply))
                status, start, end = await asyncio.wrap_future(sender.submit(send_huge, target, path))
                assert status in ("200", "400", "INVALID_ARGUMENT"), f"{name} was refused unread: {status}"
                await asyncio.sleep(_LINGER_SECONDS)  # Freeing the request's memory counts too.
                assert not watching.done(), "the request outlasted the stream"
                watching.cancel()
            gap = max(later - earlier for earlier, later in pairwise(arrivals) if later > start)
            print(f"{name:24}{status:>17}{(end - start) * 1e3:10.0f}{gap * 1e3:17.0f}", flush=True)
            gaps.append(gap)
            arrivals.clear()
    return max(gaps)


def hold_body(data: bytes) -> None:
    _HELD_BODY[:] = [data]


def send_huge(target: str, path: str) -> tuple[str, float, float]:
    """Sends the held body. Returns the status, and the times of asking and of the answer."""
    start = time.monotonic()
    if path == _GENERATE:
        with grpc.insecure_channel(target, CHANNEL_OPTIONS) as channel:
            return channel.unary_stream(path)(_HELD_BODY[0]).code().name, start, time.monotonic()
    with closing(HTTPConnection(target.removeprefix("http://"))) as connection:
        connection.request("POST", path, _HELD_BODY[0])
        (reply := connection.getresponse()).read()
        return str(reply.status), start, time.monotonic()


def stall(options: argparse.Namespace) -> None:
    """What one huge request does to another client's stream on the same front. Exits with 1 if it stalls it."""
    flags = ("--max-num-seqs", ROWS, "--max-queued-requests", QUEUE, "--api-server-count", 1)
    with client_processes(1) as sender, simulated_cluster(options.model, *flags, step_seconds=STEP_SECONDS) as cluster:
        gap = uvloop.run(stall_with(cluster, sender))
    if gap >= STALL_TARGET_SECONDS:
        sys.exit(f"That misses the target: no gap of {STALL_TARGET_SECONDS * 1e3:g} ms.")


def fronts(options: argparse.Namespace) -> None:
    """Full gangs stream through several fronts, and then `stall` runs. Exits with 1 if either misses its target."""
    gangs, seconds = max(options.gangs), options.seconds or 10
    flags = ("--max-num-seqs", ROWS, "--max-queued-requests", 2 * ROWS * gangs, "--api-server-count", options.fronts)
    with (
        client_processes(options.processes) as pool,
        simulated_cluster(options.model, *flags, step_seconds=options.step_seconds) as cluster,
    ):
        cluster.grow_to(gangs, options.step_seconds)
        start = time.monotonic() + 2 * options.warm_up
        stage = Stage(cluster.http_url, gangs * ROWS * 9 // 8, REPLY_TOKENS, True, start, start + seconds)
        rates = measure(cluster, pool, options.processes, stage)
    print(
        f"{stage.clients} HTTP streams from {gangs} gangs of {ROWS} rows and {options.step_seconds * 1e3:g} ms steps:"
    )
    if rates is None:
        print(f"  Overloaded: a scrape took over {_LINGER_SECONDS} s.")
    else:
        print(f"  {rates.tokens:,.0f} tokens/s in {rates.chunks:,.0f} chunks/s, and {rates.requests:,.0f} requests/s.")
        gap = rates.running / rates.chunks
        print(f"  A stream got a chunk every {gap * 1e3:.0f} ms. Gangs were {rates.busy:.0%} busy.")
        for name, cpus in (("The scheduler", [rates.scheduler_cpu]), ("The fronts", rates.front_cpus)):
            shares = ", ".join(f"{cpu:.0%}" for cpu in cpus)
            print(f"  {name} took {shares} of a core: {sum(cpus) / rates.tokens * 1e6:.1f} us a token.")
        print(f"  The clients read {rates.words:,.0f} words/s, on {rates.client_cpu:.0%} of a core each.", flush=True)
    stall(options)
    if rates is None or (rates.tokens if options.model else rates.words) < FRONTS_TARGET:
        sys.exit(f"That misses the target: {FRONTS_TARGET:,} tokens/s.")


def mixed_chat() -> Chat:
    """One in 20 is invalid, and one in 20 is aborted. One in 100 is long enough to be tokenised in a thread."""
    text, kind = fresh_text(800 if random.random() < 0.01 else random.randint(4, 64)), random.random()
    if kind < 0.05:
        return Chat(text, 10**6)
    return Chat(text, 1000, abort=True) if kind < 0.1 else Chat(text, random.randint(1, 6), streamed=kind < 0.55)


async def soak(cluster: Cluster, requests: int) -> None:
    """Waves that are larger than the rows and the queue together, so that some are refused."""
    wave, counts = 125, Counter[str]()
    print(f"{'requests':>9}{'resident MiB':>14}{'open files':>12}")  # Of the scheduler and its fronts together.
    async with caller(cluster.http_url) as http, caller(cluster.grpc_address) as rpc:
        for sent in range(wave, requests + 1, wave):
            outcomes = await asyncio.gather(*(random.choice((http, rpc)).send(mixed_chat()) for _ in range(wave)))
            counts.update(outcome.status for outcome in outcomes)
            if sent % (requests // 10) < wave:
                family = [parent := psutil.Process(cluster.coordinator.pid), *parent.children()]
                resident, files = sum(p.memory_info().rss for p in family), sum(p.num_fds() for p in family)
                print(f"{sent:9,}{resident / 2**20:14.1f}{files:12}", flush=True)
    print(", ".join(f"{count:,} {status}" for status, count in counts.most_common()))
    assert len(counts) == 4, "a kind of request never came up"


def memory(options: argparse.Namespace) -> None:
    flags = ("--max-num-seqs", 16, "--max-queued-requests", 32, "--log-format", "json")
    with simulated_cluster(options.model, *flags, step_seconds=0.001) as cluster:
        uvloop.run(soak(cluster, options.requests))


def main() -> None:
    parts = {part.__name__: part for part in (streams, gang, stages, ceiling, fronts, stall, overload, memory)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--model", help="whose config and tokenizer to use, in place of tiny ones")
    parser.add_argument(
        "--gangs", type=int, nargs="+", default=[1, 2, 4, 8], help="ceiling: the sizes to try; fronts: the largest"
    )
    parser.add_argument("--fronts", type=int, default=4, help="ceiling, fronts: --api-server-count")
    parser.add_argument("--ranks", type=int, default=8, help="gang, stages: its size")
    parser.add_argument("--step-seconds", type=float, default=STEP_SECONDS, help="of a step, where it is free")
    parser.add_argument(
        "--seconds", type=float, help="to measure: 20 for streams; a line, 10 for gang and 4 for ceiling"
    )
    parser.add_argument("--warm-up", type=float, default=2, help="seconds before that; more with more gangs")
    parser.add_argument("--processes", type=int, default=max(1, (os.cpu_count() or 1) // 4), help="of clients")
    parser.add_argument("--requests", type=int, default=100_000, help="memory: how many to send")
    options = parser.parse_args()
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")  # Our children only exec.
    parts[options.part](options)


if __name__ == "__main__":
    main()
