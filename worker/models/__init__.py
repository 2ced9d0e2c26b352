"""Models. A file here only wires layers and names tensors."""

from shardline.kernels.layouts import Rope
from shardline.worker.layers import Rank
from shardline.worker.layers.decoder import Llama
from shardline.worker.models.deepseek import DeepSeek
from shardline.worker.models.moe import MixtureLlama
from shardline.worker.models.pangu import Pangu


def build_model(rank: Rank, rope: Rope) -> Llama:
    if rank.spec.latent:
        return DeepSeek(rank, rope)
    if rank.spec.is_pangu:
        return Pangu(rank, rope)
    return (MixtureLlama if rank.spec.mixture else Llama)(rank, rope)
