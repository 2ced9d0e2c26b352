"""DeepSeek-V2 to V3.2, GLM-4.7-Flash and GLM-5: a mixture of experts with latent attention."""

from torch import Tensor

from shardline.kernels.layouts import Batch, Cache, Rope
from shardline.worker.layers import BlockEntry, Rank
from shardline.worker.layers.mla import LatentAttention
from shardline.worker.models.moe import MixtureLlama


class DeepSeek(MixtureLlama):
    def forward(self, x: Tensor, batch: Batch, caches: list[Cache]) -> Tensor:
        residual = chosen = None
        for layer, (attended, fed) in enumerate(self._batches(batch)):
            attention = self.attentions[layer]
            assert isinstance(attention, LatentAttention)
            x, residual, chosen = attention.attend(x, residual, attended, caches[layer], chosen)
            x, residual = self.mlps[layer](x, residual, fed)
        return self.head.normalise(x, residual)

    def _attention(self, rank: Rank, index: int, name: str, entry: BlockEntry, rope: Rope) -> LatentAttention:
        return LatentAttention(rank, name, entry, rope, index)
