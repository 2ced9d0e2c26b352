"""DeepSeek-V2 to V3.2, GLM-4.7-Flash and GLM-5: a mixture of experts with latent attention."""

from torch import Tensor

from shardline.kernels.layouts import Batch, Cache, Rope
from shardline.worker.latent import LatentAttention
from shardline.worker.layers import BlockEntry, Rank
from shardline.worker.models.moe import MixtureLlama


class DeepSeek(MixtureLlama):
    def forward(self, x: Tensor, batch: Batch, caches: list[Cache]) -> Tensor:
        residual = chosen = None
        for attention, mlp, cache in zip(self.attentions, self._feed_forwards, caches, strict=True):
            assert isinstance(attention, LatentAttention)
            x, residual, chosen = attention.attend(x, residual, batch, cache, chosen)
            x, residual = mlp(x, residual, batch)
        return self.head.normalise(x, residual)

    def _attention(self, rank: Rank, index: int, name: str, entry: BlockEntry, rope: Rope) -> LatentAttention:
        return LatentAttention(rank, name, entry, rope, index)
