"""A rank's model, of any family: all layers, or those of one pipeline stage."""

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from torch import Tensor

from shardline.kernels.formats import DenseMatrix
from shardline.kernels.layouts import Batch, Cache
from shardline.models.moe import Moe
from shardline.models.sharding import WHOLE_MODEL
from shardline.models.spec import ModelSpec
from shardline.models.sublayer import Scope
from shardline.worker.layers.context import BuildContext
from shardline.worker.layers.draft import build_draft_model
from shardline.worker.layers.embedding import Embedding, Head
from shardline.worker.layers.layer import Ffn, Mixer, build_layer
from shardline.worker.layers.mtp import MtpHead
from shardline.worker.layers.residual import AllReduceAddNorm, HiddenStates
from shardline.worker.layers.taps import Taps

if TYPE_CHECKING:
    from shardline.worker.layers.boundary import Boundary
    from shardline.worker.layers.towers import ImageEncoder


class Decoder:
    def __init__(self, build: BuildContext) -> None:
        spec, weights, inventory = build.spec, build.weights, build.weights.inventory
        root, built = spec.scope(build.shard, inventory), spec.built_layers(build.drafts)
        has_experts = any(isinstance(layer.ffn, Moe) for layer in built)
        # Router.usage, which all layers share.
        self.expert_usage = torch.zeros(2, dtype=torch.int64, device=weights.device) if has_experts else None
        tensors, post_norm, stage = spec.tensors(root, build.drafts), None, build.shard.stage
        self.embedding = Embedding(build, weights.declare({"weight": tensors.pop("embedding")})["weight"])
        self.attentions: list[Mixer] = []
        self.mlps: list[Ffn] = []
        self.taps = taps = Taps(build)
        for index in stage.indices(len(spec.layers)):
            scope, tapped = spec.layer_scope(root, index), partial(taps.at, index)
            mixer, ffn, post_norm = build_layer(build, spec.layers[index], scope, post_norm, self.expert_usage, tapped)
            self.attentions.append(mixer)
            self.mlps.append(ffn)
        # Whether each draft token is verified as a decode of its own.
        self.verifies_singly = any(mixer.verifies_singly for mixer in self.attentions)
        held = weights.declare(tensors)
        matrix = held.get("head", DenseMatrix(self.embedding.weight))
        self.head = Head(build, taps.at(len(spec.layers), AllReduceAddNorm(build, held["norm"], post_norm)), matrix)
        drafts = build.drafts and stage.is_last
        self.draft = MtpHead(build, root, self.embedding, self.head, self.expert_usage) if drafts else None
        has_draft_model = spec.draft and stage.is_last
        self.draft_model = build_draft_model(build, taps, self.embedding, self.head) if has_draft_model else None
        # The cuts before and after a pipeline stage. Its runner sets them.
        self.inlet: Boundary | None = None
        self.outlet: Boundary | None = None
        if stage != WHOLE_MODEL:
            _skip_other_stages(spec, root, len(built))
        inventory.skip("model.rotary_emb.inv_freq")
        self.tower = _build_tower(build) if spec.tower and stage.is_first else None
        for module in spec.skipped:
            inventory.skip_module(module)
        if spec.mtp and spec.mtp.module and not build.drafts:
            inventory.skip_module(spec.mtp.module)
        for index, layer in enumerate(spec.draft_layers[build.drafts :], len(built)):
            scope = spec.layer_scope(root, index)
            is_draft = spec.mtp and (spec.mtp.module or scope.first_stored(f"{spec.mtp.token_norm}.weight"))
            # Otherwise it is an ordinary layer that `num_hidden_layers` leaves out.
            if is_draft or not scope.first_stored(f"{layer.norms.pre_mixer}.weight"):
                inventory.skip_module(scope.prefix.removesuffix("."))

    def forward(self, x: Tensor, batch: Batch, caches: list[Cache], tables: Sequence[int] = ()) -> Tensor:
        """From embeddings, which it may overwrite, to the head's inputs: at the logits indices, or else for all.

        `tables` are the layers' block tables, if not all the first.
        """
        runs = batch.images.runs if batch.images else ()
        for first, run in runs:
            x[first : first + len(run)] = run[:, 0]
        states, whole = self.inlet.read(x) if self.inlet else HiddenStates(x), batch._replace(logits_indices=None)
        batch = whole if self.outlet else batch
        del x  # So that its memory is free after the first layer.
        for layer, (mixer, ffn, cache) in enumerate(zip(self.attentions, self.mlps, caches, strict=True), 1):
            # Later tokens need only the last layer's cache, so that layer can drop the tokens that need no logits.
            attended, fed = (batch, _after_selection(batch)) if layer == len(caches) else (whole, whole)
            states = mixer(states, attended.in_table(tables[layer - 1] if tables else 0), cache)
            states = ffn(states, fed)
            if runs and layer < runs[0][1].shape[1] and attended.logits_indices is None:
                _add_deepstack(states.x, runs, layer)
        normed, stream = self.head.norm.complete(states)
        if self.outlet:
            self.outlet.write(stream, states)
        return normed


def _skip_other_stages(spec: ModelSpec, root: Scope, layers: int) -> None:
    """Each stage accounts for its own tensors."""
    stage, inventory = root.shard.stage, root.inventory
    modules = [
        spec.layer_scope(root, index).prefix[:-1] for index in range(layers) if index not in stage.indices(layers)
    ]
    if not stage.is_last:
        modules += [spec.stored_names(inventory.stored).head, spec.mtp_scope(root).prefix[:-1]]
    if spec.tower and not stage.is_first:
        modules += spec.tower.stored_modules
    inventory.skip_module(*modules)


def _build_tower(build: BuildContext) -> "ImageEncoder":
    from shardline.worker.layers.towers import build_encoder  # Only for a model that takes images.

    return build_encoder(build)


def _add_deepstack(x: Tensor, runs: Sequence[tuple[int, Tensor]], layers_done: int) -> None:
    """x is a sublayer's output, in any of the forms of Output."""
    for first, run in runs:
        (x[:, 0] if x.dim() == 3 else x)[first : first + len(run)] += run[:, layers_done]


def _after_selection(batch: Batch) -> Batch:
    """The batch cut down to the tokens at its logits indices. Padding gets slot -1, and so no experts.

    Call it before the mixer: under PDL, the MoE's kernels read the slots before the previous kernel ends.
    """
    if (indices := batch.logits_indices) is None:
        return batch
    contexts = F.pad(batch.context_lens, (0, len(indices) - len(batch.context_lens)))
    slots = batch.slots.index_select(0, indices).masked_fill_(contexts == 0, -1)
    return batch._replace(slots=slots, logits_indices=None)
