"""The mixture-of-experts layer: which experts a rank holds, and where a checkpoint keeps them."""

import torch
from torch import Tensor

from shardline.checkpoint.inventory import Part
from shardline.kernels.layouts import Batch, Experts, Router
from shardline.models.moe import MixtureSpec
from shardline.models.sharding import split_width
from shardline.worker.layers import BlockEntry, Rank, mlp_matrices

_ExpertParts = tuple[list[Part], list[Part]]  # Gate and up; down.


class Mixture:
    def __init__(self, rank: Rank, name: str, entry: BlockEntry, usage: Tensor) -> None:
        spec, shard, weights = rank.spec.mixture, rank.shard.experts, rank.weights
        assert spec
        self._ops, self._entry = rank.ops, entry
        parts = _routed_parts(rank, spec, f"{name}.experts")
        shared_name, shared_width = f"{name}.shared_experts", spec.shared * spec.width
        shared = [_mlp_parts(rank, shared_name, shared_width, index * spec.width) for index in range(spec.shared)]
        self._shared_apart = None
        if shared and _fp8_parts(rank, shared[0]) != _fp8_parts(rank, parts[0]):
            # One stack has one dtype, and widening all the routed experts would double the model.
            columns = split_width(rank.spec, shared_width, rank.group.size)[rank.group.rank]
            self._shared_apart = mlp_matrices(rank, shared_name, shared_width, columns)
        else:
            parts += shared
        held = [*shard.routed, *range(spec.routed, len(parts))] if shard.width else []
        self._experts = Experts(
            _router(rank, spec, name, held, len(parts), usage),
            weights.stack([gate_up for gate_up, _ in parts], held),
            weights.stack([down for _, down in parts], held, rank.dummy_output_gain),
        )

    def __call__(self, x: Tensor, residual: Tensor | None, batch: Batch) -> tuple[Tensor, Tensor]:
        entered = self._entry(x, residual)
        out, summed = self._ops.fused_moe(*entered, self._experts, batch.slots)
        if self._shared_apart:
            out += self._ops.gated_mlp(*entered, *self._shared_apart)[0]
        return out, summed


def _router(rank: Rank, spec: MixtureSpec, name: str, held: list[int], experts: int, usage: Tensor) -> Router:
    weights, hidden = rank.weights, rank.spec.hidden
    places = {expert: place for place, expert in enumerate(held)}
    bias = None
    if spec.biased:  # In float32: rounding it changes the choice.
        spellings = (f"{name}.gate.e_score_correction_bias", f"{name}.e_score_correction_bias")
        bias = weights.whole(
            weights.inventory.first_present(*spellings) or spellings[0],
            spec.routed,
            dummy_deviation=1e-3,
            dtype=torch.float32,
        )
    return Router(
        weight=weights.whole(f"{name}.gate.weight", spec.routed, hidden, dummy_deviation=hidden**-0.5),
        bias=bias,
        sigmoid=spec.sigmoid,
        top_k=spec.top_k,
        groups=spec.groups,
        top_groups=spec.top_groups,
        renormalise=spec.renormalise,
        scale=spec.scale,
        held=torch.tensor([places.get(e, -1) for e in range(experts)], dtype=torch.int32, device=weights.device),
        turn=rank.shard.experts.turn,
        turns=rank.shard.experts.turns,
        usage=usage,
    )


def _routed_parts(rank: Rank, spec: MixtureSpec, name: str) -> list[_ExpertParts]:
    gate_up, down = f"{name}.gate_up_proj", f"{name}.down_proj"
    if gate_up not in rank.weights.inventory.stored:
        return [_mlp_parts(rank, f"{name}.{expert}", spec.width) for expert in range(spec.routed)]
    # transformers 5 can save all of a layer's experts in two tensors.
    hidden, held = rank.spec.hidden, rank.shard.experts.width
    halves = (held, range(spec.width + held.start, spec.width + held.stop))
    return [
        (
            [Part(gate_up, (spec.routed, 2 * spec.width, hidden), rows, range(hidden), (expert,)) for rows in halves],
            [Part(down, (spec.routed, hidden, spec.width), range(hidden), held, (expert,))],
        )
        for expert in range(spec.routed)
    ]


def _mlp_parts(rank: Rank, name: str, width: int, first: int = 0) -> _ExpertParts:
    """The expert that starts at `first` in an MLP. A wide MLP is the sum of its slices."""
    hidden, held = rank.spec.hidden, rank.shard.experts.width
    held, every = range(first + held.start, first + held.stop), range(hidden)
    return (
        [Part(f"{name}.{half}_proj.weight", (width, hidden), held, every) for half in ("gate", "up")],
        [Part(f"{name}.down_proj.weight", (hidden, width), every, held)],
    )


def _fp8_parts(rank: Rank, expert: _ExpertParts) -> list[bool]:
    return [rank.weights.inventory.claim_projection(part) is not None for parts in expert for part in parts]
