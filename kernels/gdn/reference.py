"""Gated DeltaNet in torch, one token at a time.

A layer's state, in state rows of the value width, is each value head's [key width, value width] matrix and then the
convolution's window, [taps, channels]. The window is a ring: position p's input is in slot p % taps. So a decode
writes the one slot that it does not read, and the value heads that share a key head need not wait for each other.

A record is a token's convolution input, its normalised keys, its updates, and each value head's decay.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from shardline.contracts.sampling import NOT_FINITE
from shardline.kernels.elementwise.reference import rms_norm
from shardline.kernels.gdn import GdnShape
from shardline.kernels.layouts import Batch, Entries, GdnWeights, Norm, RowTable, StateCache

L2_EPS = 1e-6


def gated_delta_net(
    shape: GdnShape, qkvz: Tensor, x: Tensor, norm: Norm | None, batch: Batch, cache: StateCache, weights: GdnWeights
) -> Tensor:
    """Advance each entry's state, or record the tokens that the batch verifies. Returns [tokens, values].

    qkvz: [tokens, channels + values], the projection of x after its `norm`, if it still needs one. The op projects
    the gates b and a itself, since they are too few for a launch of their own. Skipped tokens' outputs are undefined.
    """
    assert batch.state_blocks is not None and batch.snapshot_blocks is not None and batch.snapshot_at is not None
    b, a = F.linear(rms_norm(x, norm).to(x.dtype) if norm else x, weights.ba).chunk(2, 1)
    strengths, decays = b.sigmoid().float(), (-weights.a_log.exp() * F.softplus(a.float() + weights.dt_bias)).exp()
    inputs, z = qkvz.split_with_sizes([shape.channels, shape.values], 1)
    out = qkvz.new_zeros(len(qkvz), shape.value_heads, shape.value_dim)
    for row, start, tokens in _runs(batch):
        state = _State(shape, cache, batch.state_blocks[row], start)
        q, k, v = _convolve(shape, state.last_inputs(), inputs[tokens], weights.conv)
        snapshot_at = int(batch.snapshot_at[row])
        for index, token in enumerate(range(tokens.start, tokens.stop)):
            recalled = decays[token, :, None] * state.read(k[index])
            update = strengths[token, :, None] * (v[index] - recalled)
            record = torch.cat([inputs[token].float(), k[index].flatten(), update.flatten(), decays[token]])
            state.advance(record)
            out[token] = state.read(q[index])
            if batch.width > 1:
                cache.records[token, : len(record)] = record
            elif state.position == snapshot_at:
                state.store(batch.snapshot_blocks[row])
        if batch.width == 1:
            state.store(batch.state_blocks[row])
    return (rms_norm(out, weights.norm).flatten(1) * F.silu(z.float())).to(z.dtype)


def replay_gdn(
    shape: GdnShape, cache: StateCache, layer_rows: int, table: RowTable, entries: Entries, drawn: Tensor
) -> None:
    """After `commit_tokens`, advance all layers' states by the records of the places that drew.

    cache.records: [layers, tokens, record width]; drawn: [entries, width].
    """
    counts = ((drawn >= 0) | (drawn == NOT_FINITE)).sum(1).tolist()
    for entry, (row, count) in enumerate(zip(entries.rows.tolist(), counts, strict=True)):
        for layer, records in enumerate(cache.records if count else ()):
            own = cache._replace(first_row=cache.first_row + layer * layer_rows)
            state = _State(shape, own, table.state_blocks[row], int(table.computed[row]) - count)
            for record in records[entry * drawn.shape[1] :][:count]:
                state.advance(record)
            state.store(table.state_blocks[row])


def _runs(batch: Batch) -> list[tuple[int, int, slice]]:
    """Each live row, its first position and its tokens. A row that verifies has an entry for each of its places."""
    rows, starts, contexts = (each.tolist() for each in (*batch.entries, batch.context_lens))
    runs = []
    for first in range(0, len(rows), batch.width):
        if live := [entry for entry in range(first, first + batch.width) if contexts[entry]]:
            tokens = slice(starts[first], starts[live[-1] + 1])
            runs.append((rows[first], contexts[live[-1]] - (tokens.stop - tokens.start), tokens))
    return runs


def _convolve(shape: GdnShape, before: Tensor, inputs: Tensor, conv: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Queries, keys and values, as [tokens, heads, width] in float32."""
    windows = torch.cat([before, inputs.float()]).unfold(0, shape.taps, 1)
    mixed = F.silu((windows * conv.T).sum(2).to(inputs.dtype)).float()
    qk, v = mixed.split_with_sizes([2 * shape.keys, shape.values], 1)
    qk = qk.reshape(len(inputs), -1, shape.key_dim)
    q, k = (qk * (qk.square().sum(2, keepdim=True) + L2_EPS).rsqrt()).chunk(2, 1)
    return q * shape.key_dim**-0.5, k, v.reshape(len(inputs), -1, shape.value_dim)


class _State:
    """A copy of one layer's state for one request, after `position` tokens."""

    def __init__(self, shape: GdnShape, cache: StateCache, blocks: Tensor, position: int) -> None:
        self._shape, self.position, width = shape, position, shape.value_dim
        matrices, window = shape.value_heads * shape.key_dim, shape.taps * shape.channels
        rows = cache.first_row + torch.arange(matrices + -(-window // width), device=blocks.device)
        self._pool = torch.unflatten(cache.memory[:, : cache.block_rows * width], 1, (-1, width))
        self._block, self._row = rows // cache.block_rows, rows % cache.block_rows
        self._rows = self._pool[blocks[self._block], self._row]
        if not position:
            self._rows.zero_()
        self._matrices = self._rows[:matrices].view(shape.key_heads, shape.group, shape.key_dim, width)
        self._window = self._rows[matrices:].flatten()[:window].view(shape.taps, shape.channels)

    def last_inputs(self) -> Tensor:
        """[taps - 1, channels], oldest first. Before position 0 they are zeros."""
        positions = torch.arange(self.position + 1 - self._shape.taps, self.position, device=self._rows.device)
        return torch.where(positions[:, None] >= 0, self._window[positions % self._shape.taps], 0)

    def read(self, keys: Tensor) -> Tensor:
        """[key heads, key width] to [value heads, value width]."""
        return (self._matrices * keys[:, None, :, None]).sum(2).flatten(0, 1)

    def advance(self, record: Tensor) -> None:
        shape, heads = self._shape, self._shape.key_heads
        sizes = [shape.channels, shape.keys, shape.values, shape.value_heads]
        inputs, keys, updates, decays = record[: sum(sizes)].split_with_sizes(sizes)
        self._window[self.position % shape.taps] = inputs
        self._matrices.mul_(decays.view(heads, -1, 1, 1))
        self._matrices.addcmul_(keys.view(heads, 1, -1, 1), updates.view(heads, shape.group, 1, -1))
        self.position += 1

    def store(self, blocks: Tensor) -> None:
        self._pool[blocks[self._block], self._row] = self._rows
