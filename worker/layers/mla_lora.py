"""LoRA on MLA's `kv_b_proj`, in the absorbed form.

The expanded form would need other keys and values for each adapter. But a token attends only to its own request's keys,
so its adapter can move to the query's side as the base weights do: a head's absorbed query gains `q B A`, and its
output gains `B A` times its weighted sum of latents.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from shardline.kernels.layouts import Batch, MlaCache, MlaWeights, Rope
from shardline.kernels.lora_layouts import UNGROUPED_MOE_TOKENS, Lora, LoraRows
from shardline.kernels.mla import MlaShape
from shardline.kernels.ops import Ops

_Factor = tuple[Lora, LoraRows]


class KvUpLora:
    """One layer's, for one step. LoRA's kernels get a row for each token and head, and take B's heads as experts."""

    def __init__(self, ops: Ops, lora: Lora, slots: Tensor, latent: MlaWeights) -> None:
        self._ops, self._latent = ops, latent
        heads, up_rows, _ = latent.up.shape
        by_slot = slots[:, None].expand(-1, heads).contiguous()
        by_head = (by_slot * heads + torch.arange(heads, dtype=slots.dtype, device=slots.device)).clamp_(min=-1)

        def factor(weights: Tensor, groups: Tensor) -> _Factor:
            """weights: [slots, most ranks, experts, width]. Each factor shrinks one side and expands the other."""
            rows = LoraRows(groups.flatten())
            if len(slots) > UNGROUPED_MOE_TOKENS:
                rows = LoraRows.tiled(rows.groups, len(weights) * weights.shape[2])
            return Lora(weights.unsqueeze(3), weights, lora.ranks, (weights.shape[3],)), rows

        self._a = factor(lora.a.squeeze(3), by_slot)
        self._b = factor(torch.unflatten(lora.b.squeeze(2), 2, (heads, up_rows)), by_head)

    @classmethod
    def of(cls, ops: Ops, batch: Batch, latent: MlaWeights) -> "KvUpLora | None":
        if batch.lora is None or (lora := batch.lora.loras.get(latent.up.data_ptr())) is None:
            return None
        return cls(ops, lora, batch.lora.slots, latent)

    def attend(self, q: Tensor, kv: Tensor, batch: Batch, cache: MlaCache, rope: Rope, chosen: Tensor | None) -> Tensor:
        """As `mla_attention`, but through the split cache's ops, which expose the queries and latents to adapt."""
        ops, latent = self._ops, self._latent
        shape = MlaShape.of(q, kv, batch, cache, latent)
        absorbed, rotated = ops.mla_absorb(shape, q, kv, batch, cache, latent, rope, len(q))
        absorbed = self.adapt_queries(absorbed, q)
        mixed, lse = ops.mla_attend_part(shape, absorbed, rotated, batch, cache, latent.scale, chosen)
        return self.adapt_outputs(*ops.mla_join_parts(shape, mixed[None], lse[None], latent))

    def adapt_queries(self, absorbed: Tensor, q: Tensor) -> Tensor:
        """absorbed: [tokens, heads, rank], which may be overwritten. q: as projected."""
        (heads, up_rows, _), nope_dim = self._latent.up.shape, self._latent.nope_dim
        unrotated = torch.unflatten(q, 1, (heads, -1))[..., :nope_dim]
        return self._add(absorbed, F.pad(unrotated, (0, up_rows - nope_dim)), self._b, self._a)

    def adapt_outputs(self, out: Tensor, mixed: Tensor) -> Tensor:
        """out: [tokens, heads * value_dim], the base weights' projection of `mixed`, [tokens, heads, rank]."""
        nope_dim = self._latent.nope_dim
        padded = F.pad(torch.unflatten(out, 1, (mixed.shape[1], -1)), (nope_dim, 0))
        return self._add(padded, mixed, self._a, self._b)[..., nope_dim:].contiguous().flatten(1)

    def _add(self, y: Tensor, x: Tensor, shrink: _Factor, expand: _Factor) -> Tensor:
        x = x.flatten(0, 1)
        shrunk = self._ops.lora_shrink(x, x, None, *shrink)[2]
        return self._ops.lora_expand(y.flatten(0, 1), shrunk, *expand).view(y.shape)
