"""Draft models with a checkpoint of their own: DFlash and EAGLE-3."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from shardline.checkpoint.inventory import Inventory
from shardline.checkpoint.tensors import Linear
from shardline.errors import ConfigError
from shardline.kernels.formats import Matrix
from shardline.kernels.layouts import Batch, Cache, Norm, Output
from shardline.models.attention import Attention
from shardline.models.draft import DraftSpec
from shardline.models.sharding import split
from shardline.worker.layers.attention import AttentionLayer
from shardline.worker.layers.context import BuildContext
from shardline.worker.layers.embedding import Embedding, Head
from shardline.worker.layers.layer import Ffn, build_layer
from shardline.worker.layers.residual import AllReduceAddNorm, HiddenStates
from shardline.worker.layers.taps import Taps


class MappedHead(Head):
    """A head over a smaller vocabulary. Its logits are laid out by the target's ids, and so get the same noise."""

    def __init__(self, build: BuildContext, norm: AllReduceAddNorm, matrix: Matrix, vocab: int) -> None:
        super().__init__(build, norm, matrix)
        self._group, self._widths = build.group, [len(run) for run in split(vocab, build.shard.ranks)]
        held, columns = build.shard.vocab, np.full(build.spec.vocab, vocab, np.int32)  # The last column is padding.
        columns[_target_ids(build.weights.inventory, vocab, build.spec.vocab)] = np.arange(vocab)
        self._columns = torch.from_numpy(columns[held.start : held.stop]).to(build.weights.device)

    def logits(self, hidden: Tensor) -> Tensor:
        own = self._group.gather_columns(super().logits(hidden), self._widths)
        return F.pad(own, (0, 1), value=-math.inf).index_select(1, self._columns)


def _target_ids(inventory: Inventory, vocab: int, target_vocab: int) -> NDArray[np.int64]:
    ids = np.arange(vocab)
    inventory.claim("d2t", (vocab,), dtypes=("I64", "I32"))
    if stored := inventory.stored.get("d2t"):  # It holds offsets.
        ids += np.frombuffer(inventory.content("d2t"), np.int64 if stored.dtype == "I64" else np.int32)
        if ids.min() < 0 or ids.max() >= target_vocab or len(np.unique(ids)) < vocab:
            raise ConfigError(
                f"Tensor d2t in {stored.file} does not map to distinct token ids below {target_vocab}. "
                "Download it again."
            )
    return ids


class DraftModel:
    """What both kinds have. The target's `embedding` and `head` serve unless the checkpoint stores others."""

    def __init__(self, target: BuildContext, spec: DraftSpec, taps: Taps, embedding: Embedding, head: Head) -> None:
        inventory = Inventory(spec.folder if target.weights.inventory.stored else None, spec.model.quantization)
        shard, weights = spec.model.shards(target.shard.ranks)[target.shard.rank], target.weights.beside(inventory)
        self._build = build = replace(target, spec=spec.model, shard=shard, weights=weights)
        self.spec, self.ops, self.taps, root = spec, build.ops, taps, spec.model.scope(shard, inventory)
        self._held = held = weights.declare(tensors := spec.tensors(root))
        fc = tensors["fc"]
        assert isinstance(fc, Linear)
        self._fc_inputs = fc.matrices[0][0].columns
        self.attentions: list[AttentionLayer] = []
        self._ffns: list[Ffn] = []
        self._kv: list[Matrix] = []
        for index, layer in enumerate(spec.model.layers):
            attention, ffn, _ = build_layer(build, layer, spec.layer_scope(root, index), None, None, self._input_norm)
            assert isinstance(attention, AttentionLayer)
            self.attentions.append(attention)
            self._ffns.append(ffn)
            self._kv.append(weights.declare({"kv": spec.kv_projection(root, index)})["kv"])
        self._embedding = Embedding(build, held["embedding"]) if "embedding" in held else embedding
        self._hidden_norm, norm = AllReduceAddNorm(build, held["hidden_norm"]), AllReduceAddNorm(build, held["norm"])
        if spec.vocab < target.spec.vocab:
            self.head: Head = MappedHead(build, norm, held["head"], spec.vocab)
        else:
            self.head = Head(build, norm, held["head"]) if "head" in held else Head(target, norm, head.matrix)
            inventory.skip("d2t")
        inventory.skip("t2d")

    def _input_norm(self, norm: AllReduceAddNorm) -> AllReduceAddNorm:
        return norm

    def _fc(self, features: Tensor, form: Output = Output.WHOLE) -> tuple[Tensor, Tensor]:
        """Returns the projection after `hidden_norm`, and before."""
        own = features[:, self._fc_inputs.start : self._fc_inputs.stop].contiguous()
        return self._hidden_norm.complete(HiddenStates(self.ops.linear(own, self._held["fc"], form)))


class DFlash(DraftModel):
    """Fills in a block of mask tokens in one pass. Its cache is made from the target's features, by no layer."""

    def cache_context(self, batches: Sequence[Batch], caches: Sequence[Cache]) -> None:
        """For the tokens of the target's last pass. `batches` are that pass's, in each layer's block table."""
        form = Output.PARTIALS if self._build.group.size == 1 else Output.WHOLE
        context = self._fc(self.taps.features[: len(batches[0].token_ids)], form)[0]
        for attention, kv, batch, cache in zip(self.attentions, self._kv, batches, caches, strict=True):
            attention.fill_cache(self.ops.linear(context, kv, Output.PARTIALS), batch, cache)

    def forward(self, batches: Sequence[Batch], block_ends: Tensor, caches: Sequence[Cache]) -> Tensor:
        """Returns the head's inputs. Each token is an entry, so attending both ways only takes a longer context."""
        states, spec = HiddenStates(self._embedding(batches[0].token_ids)), self.spec
        layers = zip(spec.model.layers, self.attentions, self._ffns, batches, caches, strict=True)
        for (mixer, *_), attention, ffn, batch, cache in layers:
            is_causal = spec.causal_windows and isinstance(mixer, Attention) and mixer.window
            seen = batch if is_causal else batch._replace(context_lens=block_ends)
            states = ffn(attention(states, seen, cache), batch)
        return self.head.norm.complete(states)[0]


class _JoinedNorms(AllReduceAddNorm):
    """The input of EAGLE-3's attention, from an embedding as x and a state as the residual stream."""

    def __init__(self, build: BuildContext, token_norm: AllReduceAddNorm, state_norm: Norm, spec: DraftSpec) -> None:
        super().__init__(build, state_norm)
        self._token_norm, self._norms_residual = token_norm, spec.norm_before_residual

    def __call__(self, states: HiddenStates) -> tuple[Tensor, Tensor | None, Norm | None]:
        assert states.residual is not None
        token = self._token_norm.complete(HiddenStates(states.x))[0]
        state = self._ops.add_rms_norm(states.residual, None, self._norm)[0]
        return torch.cat([token, state], 1), state if self._norms_residual else states.residual, None


class Eagle3(DraftModel):
    """It is called as an MtpHead is, with `states` in place of the target's last hidden states."""

    def states(self, tokens: int) -> Tensor:
        """[tokens, hidden], from the features of the target's last pass."""
        features, held, norm = self.taps.features[:tokens], self._held, self.ops.add_rms_norm
        if self.spec.norm_before_fc:
            features = norm(features, None, held["input_norm"])[0]
        if self.spec.fc_norm:
            parts = enumerate(features.chunk(len(self.spec.taps), 1))
            features = torch.cat([norm(part, None, held[f"fc_norm.{index}"])[0] for index, part in parts], 1)
        return self._fc(features)[1]

    def forward(self, next_token_ids: Tensor, hidden: Tensor, batch: Batch, cache: Cache) -> tuple[Tensor, Tensor]:
        states = self.attentions[0](HiddenStates(self._embedding(next_token_ids), hidden), batch, cache)
        normed, summed = self.head.norm.complete(self._ffns[0](states, batch))
        return normed, normed if self.spec.norm_output else summed

    def attend(self, next_token_ids: Tensor, hidden: Tensor, batch: Batch, cache: Cache) -> None:
        """Only fills the KV cache."""
        joined = self._joined(HiddenStates(self._embedding.of_next(next_token_ids, batch), hidden))[0]
        self.attentions[0].fill_cache(self.ops.linear(joined, self._kv[0], Output.PARTIALS), batch, cache)

    def _input_norm(self, norm: AllReduceAddNorm) -> AllReduceAddNorm:
        self._joined = _JoinedNorms(self._build, norm, self._held["hidden_norm"], self.spec)
        return self._joined


def build_draft_model(build: BuildContext, taps: Taps, embedding: Embedding, head: Head) -> DFlash | Eagle3:
    spec = build.spec.draft
    assert spec
    return (DFlash if spec.is_dflash else Eagle3)(build, spec, taps, embedding, head)
