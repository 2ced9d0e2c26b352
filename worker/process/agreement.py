"""Settings that depend on the GPU, and on which all ranks must agree or their collectives would not match."""

from collections.abc import Sequence
from typing import NamedTuple

from shardline.errors import ConfigError


class RankConfig(NamedTuple):
    card: str
    vendor: str
    dtype: str
    has_kernels: bool  # Without them a rank neither warms up to compile them nor pads its steps to graphs.
    step_tokens: int
    graph_tokens: int

    def __str__(self) -> str:
        return f"{self.card}, {self.dtype}, {'Triton' if self.has_kernels else 'reference'} kernels"


def agree(gang: Sequence[RankConfig]) -> tuple[int, int]:
    """The most tokens in a step and in a graph, given what each rank would choose alone."""
    first = gang[0]
    for rank, other in enumerate(gang):
        flags = ["--dtype float16"] * (first.dtype != other.dtype)
        flags += ["--kernels reference"] * (first.has_kernels != other.has_kernels)
        if flags or first.vendor != other.vendor:
            otherwise = f", or pass {' '.join(flags)}" if first.vendor == other.vendor else ""
            raise ConfigError(
                f"Worker 0 ({first}) and worker {rank} ({other}) cannot form a gang. "
                f"Keep unlike GPUs apart with CUDA_VISIBLE_DEVICES or `shardline worker --gang`{otherwise}."
            )
    return min(each.step_tokens for each in gang), min(each.graph_tokens for each in gang)
