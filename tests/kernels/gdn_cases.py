"""Inputs for the Gated DeltaNet ops: a step over states that lie scattered in a pool."""

import math
from dataclasses import astuple
from typing import NamedTuple

import torch
from torch import Tensor

from shardline.kernels.gdn import GdnShape
from shardline.kernels.layouts import Batch, Entries, GdnWeights, Norm, RowTable, StateCache
from shardline.models.gdn import GatedDeltaNet
from shardline.models.sharding import Shard
from shardline.models.sublayer import Scope
from tests.kernels.cases import DEVICE, REFERENCE, make_state, new_row, randn, random_norm

# Each is a shape and a hidden size.
ONE_HEAD = GdnShape(1, 1, 16, 32, 4), 24
TINY, WIDE_KEYS = (GdnShape(2, 4, 16, 32, 4), 200), (GdnShape(1, 3, 32, 16, 3), 1100)
QWEN_27B, QWEN_35B = (GdnShape(16, 48, 128, 128, 4), 5120), (GdnShape(16, 32, 128, 128, 4), 2048)
LAYERS = 2


class GdnCall(NamedTuple):
    """The arguments of `gated_delta_net`."""

    shape: GdnShape
    qkvz: Tensor
    x: Tensor
    norm: Norm | None
    batch: Batch
    cache: StateCache
    weights: GdnWeights

    def copied(self, dtype=None):
        """With a pool and records of its own, and perhaps widened to `dtype`."""

        def widen(each):
            return each.to(dtype) if dtype else each

        cache = self.cache._replace(memory=self.cache.memory.clone(), records=self.cache.records.clone())
        weights = self.weights._replace(ba=widen(self.weights.ba), conv=widen(self.weights.conv))
        return self._replace(qkvz=widen(self.qkvz), x=widen(self.x), cache=cache, weights=weights)


def state_shape(shape):
    return GatedDeltaNet(*astuple(shape)).state_shape(Scope("", Shard(0, 1, range(0), None, 1), None, 0, 0, 0, 0))


def gdn_step(
    model, steps, dtype, snapshots=None, frozen=(), padding=0, width=1, rows=None, block_rows=40
) -> tuple[GdnCall, RowTable, Entries]:
    """A step of the second layer. `steps` holds each entry's (position, tokens), and `snapshots` their positions.

    With a `width`, the tokens after an entry's first are drafts. The state of an entry at position 0 is NaN.
    """
    (shape, hidden), (layer_rows, _, record_width) = model, state_shape(model[0])
    new_rows = [new_row(len(steps) - 1 - i, [0] * (at + count), computed=at) for i, (at, count) in enumerate(steps)]
    counts = [count if width == 1 else 1 for _, count in steps]
    table, entries, _ = make_state(new_rows, counts, padding=padding, rows=rows)
    each, listed = -(-LAYERS * layer_rows // block_rows), entries.rows.tolist()
    owners = len(steps) + len(snapshots or ())
    blocks = torch.randperm(owners * each, dtype=torch.int32, device=DEVICE).view(owners, each)
    own, copies = blocks.new_zeros(2, len(table.frozen), each)
    own[: len(steps)] = blocks[: len(steps)]
    for spare, (entry, at) in zip(blocks[len(steps) :], (snapshots or {}).items(), strict=True):
        table.snapshot_at[listed[entry]], copies[listed[entry]] = at, spare
    table = table._replace(state_blocks=own, snapshot_blocks=copies)
    memory = randn(blocks.numel(), block_rows * shape.value_dim + 16, scale=0.3)
    for entry, (at, count) in enumerate(steps):
        table.frozen[listed[entry]], table.drafts[listed[entry]] = entry in frozen, (count - 1) * (width > 1)
        if not at:
            memory[own[listed[entry]]] = math.nan
    if width > 1:
        batch = REFERENCE.prepare_verification(table, entries, width, 16, True)
    else:
        batch = REFERENCE.prepare_batch(table, entries, sum(counts) + padding, 16, sum(count > 1 for count in counts))
    tokens, heads = len(batch.positions), shape.value_heads
    weights = GdnWeights(
        randn(2 * heads, hidden, dtype=dtype, scale=hidden**-0.5),
        randn(shape.taps, shape.channels, dtype=dtype, scale=0.5),
        torch.linspace(-6, 1, heads, device=DEVICE),  # From heads that remember for hundreds of tokens to one or two.
        randn(heads),
        random_norm(shape.value_dim, dtype),
    )
    qkvz, x = randn(tokens, shape.channels + shape.values, dtype=dtype), randn(tokens, hidden, dtype=dtype, scale=3)
    qkvz[batch.slots < 0], x[batch.slots < 0] = math.nan, math.nan
    cache = StateCache(memory, block_rows, layer_rows, randn(tokens * (width > 1), record_width))
    return GdnCall(shape, qkvz, x, random_norm(hidden, torch.float32), batch, cache, weights), table, entries


def stored_state(call, blocks, position):
    """The call's layer of the state in `blocks`: each head's matrix, and the window's inputs that are still needed."""
    shape, (memory, block_rows, first, _) = call.shape, call.cache
    floats = memory[blocks, : block_rows * shape.value_dim].flatten()[first * shape.value_dim :]
    matrices = floats[: shape.values * shape.key_dim].view(shape.value_heads, -1)
    window = floats[matrices.numel() :][: shape.taps * shape.channels].view(shape.taps, -1)
    return matrices, window[[at % shape.taps for at in range(max(0, position + 1 - shape.taps), position)]]
