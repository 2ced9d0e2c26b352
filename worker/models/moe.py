"""Qwen3-MoE and GLM-4.5: Llama, with a mixture of experts in place of most MLPs."""

import torch

from shardline.kernels.layouts import Rope
from shardline.worker.layers import BlockEntry, FeedForward, Rank
from shardline.worker.layers.decoder import Llama
from shardline.worker.layers.moe import Mixture


class MixtureLlama(Llama):
    def __init__(self, rank: Rank, rope: Rope) -> None:
        if rank.spec.mixture:
            self.expert_usage = torch.zeros(2, dtype=torch.int64, device=rank.weights.device)
        super().__init__(rank, rope)

    def _feed_forward(self, rank: Rank, index: int, name: str, entry: BlockEntry) -> FeedForward:
        if not rank.spec.has_experts_at(index):
            return super()._feed_forward(rank, index, name, entry)
        assert self.expert_usage is not None
        return Mixture(rank, name, entry, self.expert_usage)
