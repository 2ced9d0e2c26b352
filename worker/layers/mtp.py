"""The multi-token-prediction (MTP) head: a layer that guesses the token after next."""

import torch
from torch import Tensor

from shardline.checkpoint.tensors import Linear
from shardline.config.speculation import NGRAM_EXAMPLE
from shardline.errors import ConfigError
from shardline.kernels.layouts import Batch, Cache
from shardline.models.spec import Mtp
from shardline.models.sublayer import Scope
from shardline.worker.layers.context import BuildContext
from shardline.worker.layers.embedding import Embedding, Head
from shardline.worker.layers.layer import build_layer
from shardline.worker.layers.residual import AllReduceAddNorm, HiddenStates


class MtpHead:
    def __init__(
        self, build: BuildContext, root: Scope, embedding: Embedding, head: Head, expert_usage: Tensor | None
    ) -> None:
        """The model's `embedding` and `head` serve unless the checkpoint stores others for this one."""
        spec, self.ops = build.spec, build.ops
        mtp, scope = spec.mtp or Mtp(), spec.mtp_scope(root)
        if not spec.draft_layers or (scope.inventory.stored and not scope.first_stored(f"{mtp.token_norm}.weight")):
            raise ConfigError(
                f"This checkpoint has no multi-token-prediction head (no {scope.prefix}{mtp.join} or "
                f"{mtp.token_norm}). N-gram lookup works with any model: {NGRAM_EXAMPLE}"
            )
        tensors = mtp.tensors(scope)
        held, join = build.weights.declare(tensors), tensors["eh_proj"]
        scope = spec.layer_scope(root, len(spec.layers))
        self.attention, self._ffn, post_norm = build_layer(build, spec.draft_layers[0], scope, None, expert_usage)
        self._embedding = Embedding(build, held["embedding"]) if "embedding" in held else embedding
        norm = AllReduceAddNorm(build, held["shared_head.norm"], post_norm)
        self.head = Head(build, norm, held.get("head", head.matrix))
        self._token_norm, self._hidden_norm = AllReduceAddNorm(build, held["enorm"]), held["hnorm"]
        assert isinstance(join, Linear)
        self._join, inputs = held["eh_proj"], join.matrices[0][0].columns
        self._held = [slice(max(inputs.start - first, 0), max(inputs.stop - first, 0)) for first in (0, spec.hidden)]
        self._chains_normed, self._masks_first_token = mtp.chains_normed, mtp.masks_first_token

    def forward(self, next_token_ids: Tensor, hidden: Tensor, batch: Batch, cache: Cache) -> tuple[Tensor, Tensor]:
        """`hidden` is the input of the model's head at each token, or what an earlier call chained.

        Returns the input of this one's head and the state to chain, both [tokens, hidden].
        """
        normed, summed = self.head.norm.complete(self._ffn(self.attend(next_token_ids, hidden, batch, cache), batch))
        return normed, normed if self._chains_normed else summed

    def attend(self, next_token_ids: Tensor, hidden: Tensor, batch: Batch, cache: Cache) -> HiddenStates:
        """The first half of `forward`, which is enough to fill the KV cache."""
        if self._masks_first_token:  # As in vLLM. No rank holds id -1, so it embeds as zeros.
            next_token_ids = torch.where(batch.positions == 0, -1, next_token_ids)
        embedded = self._embedding.of_next(next_token_ids, batch)
        token = self._token_norm.complete(HiddenStates(embedded))[0]
        state = self.ops.add_rms_norm(hidden, None, self._hidden_norm)[0]
        x = self.ops.linear(torch.cat([token[:, self._held[0]], state[:, self._held[1]]], 1), self._join)
        return self.attention(HiddenStates(x), batch, cache)
