"""The workloads that `plan` predicts and `bench` measures."""

import random
import re
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from shardline.errors import ConfigError

Shapes = list[tuple[int, int]]  # Tokens in and out, of requests that are sent at once.


@dataclass(frozen=True)
class Workload:
    shapes: Shapes
    unit: Literal["ms/token", "ms", "tokens/s"]
    runs: int  # The figure is from their median.
    closed_loop: bool = False  # Each shape is the mean of a client that sends a request when its last has ended.

    @property
    def clients(self) -> list[Shapes]:
        """What each client sends in turn. In a closed loop, lengths swing by up to a quarter, so none keep in step."""
        if not self.closed_loop:
            return [[shape] for shape in self.shapes]
        clients = []
        for index, (tokens_in, out) in enumerate(self.shapes):
            swing = (-1) ** index * (index + 1) / len(self.shapes) / 4
            clients.append([(tokens_in + round(tokens_in * by), out + round(out * by)) for by in (swing, -swing) * 2])
        return clients

    @property
    def context(self) -> int:
        return max(tokens_in + tokens_out for client in self.clients for tokens_in, tokens_out in client)

    def figure(self, seconds: float, first_token_seconds: float) -> float:
        tokens_out = sum(out for _, out in self.shapes)
        if self.unit == "ms/token":
            return (seconds - first_token_seconds) / (tokens_out - 1) * 1e3
        return seconds * 1e3 if self.unit == "ms" else tokens_out / seconds

    @property
    def first_token_shapes(self) -> Shapes:
        return [(tokens_in, 1) for tokens_in, _ in self.shapes]


class Turn(NamedTuple):
    pause: float  # Seconds before it is sent.
    new: int  # Tokens added to the last turn's prompt.
    out: int


@dataclass(frozen=True)
class Conversations:
    """Clients that start at once. Each sends a turn once its last has ended."""

    name: Literal["turn", "arrivals", "agents"]
    shared: int  # The tokens with which every prompt starts.
    clients: list[list[Turn]]

    @property
    def context(self) -> int:
        return self.shared + max(sum(turn.new for turn in turns) + turns[-1].out for turns in self.clients)


WORKLOADS = {
    "chat": Workload([(128, 257)], "ms/token", 3),
    "long": Workload([(30000, 257)], "ms/token", 2),
    "prefill": Workload([(8192, 1)], "ms", 3),
    "batch64": Workload([(1024, 256)] * 64, "tokens/s", 2),
    "mixed": Workload([(100 + 397 * i % 925, 100 + 631 * i % 925) for i in range(256)], "tokens/s", 1),
}


def _arrivals(rate: float) -> Conversations:
    """A Poisson process for 20 s, with log-normal lengths."""
    draws, clients = random.Random(0), []
    for at in sorted(draws.uniform(0, 20) for _ in range(max(1, round(20 * rate)))):
        new, out = min(24000, 1500 * draws.lognormvariate(0, 1)), min(600, 200 * draws.lognormvariate(0, 0.6))
        clients.append([Turn(at, round(new), round(out))])
    return Conversations("arrivals", 0, clients)


def _agents() -> Conversations:
    draws = random.Random(0)

    def turn(is_first: bool) -> Turn:
        pause, own = (0, 16000) if is_first else (draws.uniform(0, 2), 0)
        return Turn(pause, own + draws.randint(400, 2000), draws.randint(50, 150))

    return Conversations("agents", 4000, [[turn(index == 0) for index in range(4)] for _ in range(28)])


def find_workload(name: str) -> Workload | Conversations:
    if name in WORKLOADS:
        return WORKLOADS[name]
    if size := re.fullmatch(r"chat=([1-9]\d{0,7})", name):
        return replace(WORKLOADS["chat"], shapes=[(int(size[1]), 257)])
    if size := re.fullmatch(r"users=([1-9]\d{0,3})", name):
        return Workload([(1000, 250)] * int(size[1]), "tokens/s", 1, closed_loop=True)
    if rate := re.fullmatch(r"arrivals=([1-9]\d{0,2}(?:\.\d+)?|0\.\d*[1-9]\d*)", name):
        return _arrivals(float(rate[1]))
    if name == "turn":
        return Conversations("turn", 24000, [[Turn(0, 300, 1)] * 5])
    if name == "agents":
        return _agents()
    known = ",".join([*WORKLOADS, "start", "turn", "agents", "chat=N", "users=N", "arrivals=R"])
    raise ConfigError(f"--workloads has '{name}'; it must list some of {known}.")
