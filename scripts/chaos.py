"""Kills and freezes the workers of a real server under streamed requests, and compares replies with a calm run's.

Flags that it does not know go to `shardline serve`. docs/recovery.md describes the method.
"""

import argparse
import asyncio
import json
import random
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import aiohttp
import psutil

from shardline import AsyncClient, ShardlineError

TIE = 1e-4  # Rounding varies with the batch, so it may decide between tokens this close.
PATIENCE_SECONDS = 600
OPENINGS = ("", "", "You are a patient teacher, and you explain everything in short and simple sentences for a child. ")
TASKS = ("Here is a short story about", "Three facts about", "A poem on", "MaskQuery: why do people like")
TOPICS = ("the sea", "trains", "a lost cat", "prime numbers", "winter in Paris", "volcanoes", "bread", "the moon")
SIGNALS = {"kill": signal.SIGKILL, "freeze": signal.SIGSTOP}


@dataclass(frozen=True)
class Request:
    prompt: str
    options: dict[str, Any]
    over_http: bool


@dataclass
class Reply:
    token_ids: list[int] = field(default_factory=list)
    text: str = ""
    ending: str | None = None  # The finish reason, or an error.


class Strike(NamedTuple):
    kind: str  # Of SIGNALS.
    moment: str  # streaming, loading or resuming.


def make_request(rng: random.Random) -> Request:
    options: dict[str, Any] = {"max_tokens": rng.randint(6, 12), "temperature": 0}
    if rng.random() < 0.5:
        options |= {"temperature": rng.choice([0.7, 1.0]), "seed": rng.randrange(2**31)}
        options |= rng.choice([{}, {}, {"top_k": 40}, {"top_p": 0.9}])
    options |= rng.choice([{}, {}, {"frequency_penalty": 0.5}, {"repetition_penalty": 1.2}])
    return Request(f"{rng.choice(OPENINGS)}{rng.choice(TASKS)} {rng.choice(TOPICS)}", options, rng.random() < 0.5)


def make_waves(rng: random.Random, strikes: int) -> list[list[Strike]]:
    """Each wave's first strike cuts streams. Two waves in three have a second, during the recovery."""
    kinds = [list(SIGNALS)[number % 3 == 1] for number in range(strikes)]
    rng.shuffle(kinds)
    waves: list[list[Strike]] = []
    while kinds:
        moments = (["streaming", "resuming"], ["streaming", "loading"], ["streaming"])[len(waves) % 3]
        waves.append([Strike(kinds.pop(), moment) for moment in moments if kinds])
    return waves


class Server:
    def __init__(self, process: psutil.Popen, url: str, http: aiohttp.ClientSession, client: AsyncClient) -> None:
        self._process, self._url, self._http, self._client = process, url, http, client

    async def signal_worker(self, slot: int, number: int) -> bool:
        """Returns whether the slot had a process."""
        for child in self._process.children():
            with suppress(psutil.NoSuchProcess):
                if child.cmdline()[-2:] == ["--slot", str(slot)]:
                    child.send_signal(number)
                    return True
        return False

    async def status(self) -> dict[str, Any]:
        async with self._http.get(f"{self._url}/status") as response:
            return await response.json()

    async def count_gangs(self, state: str) -> int:
        return sum(gang["state"] == state for gang in (await self.status())["gangs"])

    async def resumed_requests(self) -> int:
        async with self._http.get(f"{self._url}/metrics") as response:
            return int(re.findall(r"^shardline_resumed_requests_total (\d+)", await response.text(), re.M)[0])

    async def ask(self, request: Request, reply: Reply | None = None) -> Reply:
        """`reply` is filled as the stream arrives."""
        reply = reply or Reply()
        try:
            async for token_ids, text, ending in (self._over_http if request.over_http else self._over_grpc)(request):
                reply.token_ids += token_ids
                reply.text += text
                reply.ending = ending
        except (ShardlineError, aiohttp.ClientError, TimeoutError) as error:
            reply.ending = repr(error)
        return reply

    async def _over_grpc(self, request: Request):
        async with self._client.stream(request.prompt, timeout=PATIENCE_SECONDS, **request.options) as stream:
            async for chunk in stream:
                yield chunk.token_ids, chunk.text, chunk.finish_reason

    async def _over_http(self, request: Request):
        body = {"model": "chaos", "prompt": request.prompt, "stream": True, "return_token_ids": True}
        async with self._http.post(f"{self._url}/v1/completions", json=body | request.options) as response:
            response.raise_for_status()
            async for line in response.content:
                if line.startswith(b"data: {"):
                    if "error" in (event := json.loads(line.removeprefix(b"data: "))):
                        raise ShardlineError(event["error"]["message"])
                    choice = event["choices"][0]
                    yield choice["token_ids"], choice["text"], choice["finish_reason"]


async def until(condition: Callable[[], Awaitable[object]], what: str) -> None:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not await condition():
        if time.monotonic() > deadline:
            raise SystemExit(f"Gave up waiting for {what}.")
        await asyncio.sleep(0.05)


async def run_wave(
    server: Server, requests: list[Request], strikes: list[Strike], rng: random.Random, args: argparse.Namespace
) -> list[Reply]:
    """Sends the requests all at once, and returns when they have ended and every gang serves again."""
    replies, losses = [Reply() for _ in requests], (await server.status())["gang_restarts"]
    asking = asyncio.gather(*map(server.ask, requests, replies))
    first_tokens, gang = rng.randint(1, 3 * len(requests)), None

    async def is_time(moment: str) -> bool:
        if moment == "streaming":
            return asking.done() or sum(len(reply.token_ids) for reply in replies) >= first_tokens
        status = await server.status()
        states = [each["state"] for each in status["gangs"]]
        return status["gang_restarts"] > losses and ("loading" if moment == "loading" else "serving") in states

    async def has_recovered() -> bool:
        noticed = (await server.status())["gang_restarts"] >= losses + len(strikes)
        return noticed and await server.count_gangs("serving") == args.dp

    for kind, moment in strikes:
        await until(partial(is_time, moment), f"a gang to be {moment}")
        others = [other for other in range(args.dp) if other != gang]
        if moment != "loading" and others:  # Requests resume on another gang, if there is one.
            gang = rng.choice(others)
        slot = gang * args.tp + rng.randrange(args.tp)
        await until(partial(server.signal_worker, slot, SIGNALS[kind]), f"a worker in slot {slot}")
    await asking
    await until(has_recovered, "every gang to serve again")
    return replies


async def is_tie(ask: Callable[[Request], Awaitable[Reply]], request: Request, one: Reply, other: Reply) -> bool:
    """Whether each whole reply is what a calm server gives once its token at the fork gets a bias of TIE."""
    fork = next((pair for pair in zip(one.token_ids, other.token_ids, strict=False) if pair[0] != pair[1]), None)
    if fork is None:
        return False
    nudged = [replace(request, options=request.options | {"logit_bias": {token: TIE}}) for token in fork]
    return [await ask(each) for each in nudged] == [one, other]


async def compare_runs(server: Server, args: argparse.Namespace) -> bool:
    rng = random.Random(args.seed)
    requests, waves = [make_request(rng) for _ in range(args.requests)], make_waves(rng, args.strikes)
    shares = [requests[index :: len(waves)] for index in range(len(waves))]
    calm = [reply for share in shares for reply in await asyncio.gather(*map(server.ask, share))]
    if (await server.status())["gang_restarts"] or any(reply.ending not in ("stop", "length") for reply in calm):
        raise SystemExit(f"The calm run was not calm. Its replies ended with: {Counter(each.ending for each in calm)}")
    disturbed = []
    for number, (share, strikes) in enumerate(zip(shares, waves, strict=True), 1):
        disturbed += await run_wave(server, share, strikes, rng, args)
        told = ", ".join(f"{kind} while {moment}" for kind, moment in strikes)
        print(f"Wave {number} of {len(waves)}: {told}", file=sys.stderr, flush=True)

    verdicts: Counter[str] = Counter()
    for request, expected, got in zip((each for share in shares for each in share), calm, disturbed, strict=True):
        verdict = "equal" if got == expected else "tie" if await is_tie(server.ask, request, expected, got) else "wrong"
        verdicts[verdict] += 1
        if verdict != "equal":
            print(f"{verdict}: {request}\n  calm:      {expected}\n  disturbed: {got}")
    strikes, resumed = [strike for wave in waves for strike in wave], await server.resumed_requests()
    over_http, sampled = sum(each.over_http for each in requests), sum("seed" in each.options for each in requests)
    tokens = sum(len(reply.token_ids) for reply in disturbed)
    print(f"Requests: {len(requests)} ({over_http} over HTTP, {sampled} sampled), with {tokens} tokens in reply")
    print(f"Strikes: {len(strikes)} ({_tally(each.kind for each in strikes)}; {_tally(s.moment for s in strikes)})")
    print(f"Gangs lost: {(await server.status())['gang_restarts']}. Requests resumed: {resumed}")
    print(f"Replies: {verdicts['equal']} equal, {verdicts['tie']} tied within {TIE:g}, {verdicts['wrong']} wrong")
    return resumed > 0 and not verdicts["wrong"]


def _tally(words) -> str:
    return ", ".join(f"{count} {word}" for word, count in Counter(words).most_common())


async def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    for flag, default in (("--requests", 1000), ("--strikes", 30), ("--seed", 0), ("-tp", 2), ("-dp", 2)):
        parser.add_argument(flag, type=int, default=default, help=f"default: {default}")
    args, extra = parser.parse_known_args()
    if not 0 < args.strikes <= args.requests:
        parser.error("--strikes must be from 1 to --requests")
    flags = f"-tp {args.tp} -dp {args.dp} --device cpu --dtype float32 --port 0 --grpc-port 0 --block-size 16"
    flags += f" --max-restarts {args.strikes}"  # Chance may strike one gang in many waves in a row.
    command = [sys.executable, "-m", "shardline", "serve", args.model, *flags.split(), "--served-model-name", "chaos"]
    with tempfile.NamedTemporaryFile(prefix="chaos-", suffix=".log", delete=False) as output:
        process, log = psutil.Popen([*command, *extra], stdout=output, stderr=subprocess.STDOUT), Path(output.name)
    print(f"The server's log is {log}", file=sys.stderr, flush=True)
    try:
        while not (ready := re.search(r"Serving chaos at (\S+) and grpc://(\S+)", log.read_text())):
            if process.poll() is not None:
                raise SystemExit(log.read_text())
            await asyncio.sleep(0.1)
        timeout, connector = aiohttp.ClientTimeout(PATIENCE_SECONDS), aiohttp.TCPConnector(limit=0)
        async with (
            aiohttp.ClientSession(timeout=timeout, connector=connector) as http,
            AsyncClient(ready[2], resume_timeout=0) as client,
        ):
            return 0 if await compare_runs(Server(process, ready[1], http, client), args) else 1
    finally:
        if process.poll() is None:
            process.send_signal(signal.SIGINT)
            process.wait()


if __name__ == "__main__":
    sys.exit(asyncio.run(main()))
