"""Qwen3-MoE and GLM-4.5: Llama, with a mixture of experts in place of most MLPs."""

import torch

from shardline.kernels.layouts import Rope
from shardline.worker.layers import Rank
from shardline.worker.mixture import Mixture
from shardline.worker.models.llama import FeedForward, Llama


class MixtureLlama(Llama):
    def __init__(self, rank: Rank, rope: Rope) -> None:
        self.expert_usage = torch.zeros(2, dtype=torch.int64, device=rank.weights.device)
        super().__init__(rank, rope)

    def _feed_forward(self, rank: Rank, index: int, name: str, norm: str) -> FeedForward:
        assert rank.spec.mixture and self.expert_usage is not None
        if index in rank.spec.mixture.layers:
            return Mixture(rank, name, norm, self.expert_usage)
        return super()._feed_forward(rank, index, name, norm)
