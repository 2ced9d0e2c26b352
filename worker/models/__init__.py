"""Models. A file here only wires layers and names tensors."""

from shardline.kernels.layouts import Rope
from shardline.worker.layers import Rank
from shardline.worker.models.llama import Llama
from shardline.worker.models.moe import MixtureLlama


def build_model(rank: Rank, rope: Rope) -> Llama:
    return (MixtureLlama if rank.spec.mixture else Llama)(rank, rope)
