"""The workloads that `plan` predicts and `bench` measures."""

import re
from dataclasses import dataclass, replace
from typing import Literal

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


WORKLOADS = {
    "chat": Workload([(128, 257)], "ms/token", 3),
    "long": Workload([(30000, 257)], "ms/token", 2),
    "prefill": Workload([(8192, 1)], "ms", 3),
    "batch64": Workload([(1024, 256)] * 64, "tokens/s", 2),
    "mixed": Workload([(100 + 397 * i % 925, 100 + 631 * i % 925) for i in range(256)], "tokens/s", 1),
}


def find_workload(name: str) -> Workload:
    if name in WORKLOADS:
        return WORKLOADS[name]
    if size := re.fullmatch(r"chat=([1-9]\d{0,7})", name):
        return replace(WORKLOADS["chat"], shapes=[(int(size[1]), 257)])
    if size := re.fullmatch(r"users=([1-9]\d{0,3})", name):
        return Workload([(1000, 250)] * int(size[1]), "tokens/s", 1, closed_loop=True)
    raise ConfigError(f"--workloads has '{name}'; it must list some of {','.join(WORKLOADS)},start,chat=N,users=N.")
