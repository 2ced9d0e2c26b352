"""What each rank would choose for its own GPU, but a gang must choose alike, or its collectives would not match."""

from collections.abc import Sequence
from typing import NamedTuple

from shardline.errors import ConfigError


class Terms(NamedTuple):
    card: str
    vendor: str
    dtype: str
    has_kernels: bool  # Without them a rank neither warms up to compile them nor pads its steps to graphs.
    step_tokens: int
    graph_tokens: int


def agree(gang: Sequence[Terms]) -> tuple[int, int]:
    """The most tokens in a step and in a graph, from every rank's own terms."""
    first = gang[0]
    for rank, other in enumerate(gang):
        if remedy := _remedy(first, other):
            raise ConfigError(
                f"Worker 0 ({_describe(first)}) and worker {rank} ({_describe(other)}) cannot form a gang. {remedy}"
            )
    return min(each.step_tokens for each in gang), min(each.graph_tokens for each in gang)


def _remedy(one: Terms, other: Terms) -> str | None:
    keep_apart = "Keep unlike GPUs apart with CUDA_VISIBLE_DEVICES or `shardline worker --gang`"
    if one.vendor != other.vendor:
        return f"{keep_apart}."
    flags = ["--dtype float16"] * (one.dtype != other.dtype)
    flags += ["--kernels reference"] * (one.has_kernels != other.has_kernels)
    return f"{keep_apart}, or pass {' '.join(flags)}." if flags else None


def _describe(terms: Terms) -> str:
    return f"{terms.card}, {terms.dtype}, {'Triton' if terms.has_kernels else 'reference'} kernels"
