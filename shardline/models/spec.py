"""A model as a list of layers. A file in `families` fills this in from `config.json`."""

from collections import Counter
from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

from shardline.checkpoint.config_fields import Fields
from shardline.checkpoint.formats import Quantization
from shardline.checkpoint.inventory import Inventory
from shardline.checkpoint.tensors import Linear, Plain, Tensors
from shardline.config.settings import ExpertPlacement
from shardline.models.attention import Attention
from shardline.models.encoder import Encoder
from shardline.models.gdn import GatedDeltaNet
from shardline.models.mla import Mla
from shardline.models.mlp import Mlp
from shardline.models.moe import Moe
from shardline.models.pooler import Pooler
from shardline.models.rope import RopeSpec
from shardline.models.sharding import Shard, split
from shardline.models.sublayer import Scope, Sublayer
from shardline.models.towers import Tower

if TYPE_CHECKING:
    from shardline.models.draft import DraftSpec

DTYPE_BYTES = {"bfloat16": 2, "float16": 2, "float32": 4}


class Norms(NamedTuple):
    """The names of a layer's norms. A post-norm applies to a sublayer's output, before the residual add."""

    pre_mixer: str = "input_layernorm"
    pre_ffn: str = "post_attention_layernorm"
    post_mixer: str | None = None
    post_ffn: str | None = None
    # For an MLP and experts side by side. `post_ffn` then applies to the sum of both.
    post_mlp: str | None = None
    post_experts: str | None = None


class LayerSpec(NamedTuple):
    mixer: Attention | Mla | GatedDeltaNet
    ffn: Mlp | Moe
    norms: Norms = Norms()
    output_scale: str | None = None  # A stored number that multiplies the whole residual stream after the layer.

    def norm_tensors(self, scope: Scope) -> Tensors:
        post_norm = scope.dummy_output_gain**2  # It undoes that gain, and magnifies what all tokens have in common.
        tensors: Tensors = {
            role: scope.norm(name, dummy_deviation=post_norm if role.startswith("post") else 0)
            for role, name in self.norms._asdict().items()
            if name
        }
        if self.output_scale:
            tensors["output_scale"] = scope.replicated(self.output_scale, 1, dummy_deviation=0)
        return tensors


class Names(NamedTuple):
    """The checkpoint's modules outside the layers."""

    embedding: str = "model.embed_tokens"
    layers: str = "model.layers"
    norm: str = "model.norm"
    head: str = "lm_head"

    @classmethod
    def under(cls, model: str, head: str = "lm_head") -> "Names":
        return cls(f"{model}.embed_tokens", f"{model}.layers", f"{model}.norm", head)


# Where multimodal checkpoints keep their text model. Which one depends on the transformers version that saved them.
INNER_TEXT_MODEL = Names.under("model.language_model")
OUTER_TEXT_MODEL = Names.under("language_model.model", "language_model.lm_head")
HEADLESS_MODEL = Names("embed_tokens", "layers", "norm")  # As embedding models are saved.


class Mtp(NamedTuple):
    """A multi-token-prediction head: one more layer, and the tensors around it."""

    chains_normed: bool = True  # A draft step passes on its state after its last norm, or else before.
    stores_vocab: bool = True  # Releases have its own embedding and output head. No config says so.
    masks_first_token: bool = True  # It does not see the token that follows position 0.
    count_key: str = "num_nextn_predict_layers"  # The config's number of its layers.
    module: str | None = None  # Holds its tensors and its `layers`. With None, all are stored as the next layer.
    token_norm: str = "enorm"
    hidden_norm: str = "hnorm"
    join: str = "eh_proj"  # Projects the normed token and hidden state, side by side.
    norm: str = "shared_head.norm"

    def tensors(self, scope: Scope) -> Tensors:
        """Those around its layer. Ranks split the join's inputs, so that layer starts from partial sums as all do."""
        inputs, shard = 2 * scope.hidden, scope.shard
        join = scope.row_parallel(self.join, inputs, split(inputs, shard.ranks)[shard.rank])
        norms = {"enorm": self.token_norm, "hnorm": self.hidden_norm, "shared_head.norm": self.norm}
        tensors: Tensors = {role: scope.norm(name) for role, name in norms.items()}
        tensors["eh_proj"] = Linear(join.matrices, quantisable=False)
        if scope.first_stored("embed_tokens.weight"):
            tensors["embedding"] = _embedding(scope, "embed_tokens")
        if scope.inventory.holds((head := _head(scope, "shared_head.head")).matrices[0][0]):
            tensors["head"] = head
        return tensors


class Family(NamedTuple):
    architecture: str  # As in `architectures`.
    model_types: tuple[str, ...]  # The first selects the family if `architectures` is absent.
    layer: Callable[[Fields, int], LayerSpec]  # Reads the layer at an index. Those past the last are the MTP head's.
    defaults: Mapping[str, Any] = {}  # transformers' values for keys that are left out.
    aliases: tuple[str, ...] = ()  # Other spellings of the architecture.
    names: Names = Names()  # As released. Stored tensors may show one of the other usual prefixes.
    skipped: tuple[str, ...] = ()  # Modules that text does not need, such as vision towers. Also under `model.`.
    zero_centred_norms: bool = False  # RMSNorms multiply by 1 + w.
    overflows_float16: bool = False
    scales_embedding: bool = False  # By the square root of the hidden size.
    has_mxfp4_blocks: bool = False  # Its experts may be stored as `quant_method` mxfp4 has them.
    special_keys: tuple[str, ...] = ()  # Keys of the config that it reads, and that other families refuse or ignore.
    mtp: Mtp | None = None
    tool_syntax: str | None = None  # For a chat template that shows none.
    encoder: Callable[[Fields], Encoder] | None = None
    tower: Callable[[Fields, Fields], Tower] | None = None  # Reads the whole config, and the image processor's.


@dataclass(frozen=True)
class ModelSpec:
    architecture: str  # To show to users. Nothing branches on it.
    layers: tuple[LayerSpec, ...]
    draft_layers: tuple[LayerSpec, ...]  # The MTP head's. Only the first is ever run.
    hidden: int
    vocab: int
    max_context: int
    norm_eps: float
    tied_embeddings: bool
    dtype: str  # The checkpoint's; a key of DTYPE_BYTES.
    eos_token_ids: tuple[int, ...]  # From config.json alone; generation_config.json may add more.
    quantization: Quantization | None
    embedding_scale: float
    logit_cap: float | None  # Logits become cap * tanh(logit / cap).
    # The rest are the Family's.
    names: Names
    skipped: tuple[str, ...]  # By their whole names.
    zero_centred_norms: bool
    overflows_float16: bool
    mtp: Mtp | None
    tool_syntax: str | None
    draft: "DraftSpec | None" = None  # A draft model from another checkpoint: see `with_draft`.
    encoder: Encoder | None = None
    pooler: Pooler | None = None  # Of a model that embeds or scores, and so does not generate.
    tower: Tower | None = None  # Set by `with_tower`, if images are served.

    @property
    def task(self) -> str:
        return self.pooler.task if self.pooler else "generate"

    @property
    def pooled_width(self) -> int:
        return {"embed": self.hidden, "score": 1}.get(self.task, 0)

    @property
    def mrope(self) -> RopeSpec | None:
        """The layers' RoPE, if it is M-RoPE."""
        ropes = (each.rope for each in self.sublayers if isinstance(each, Attention))
        return next((rope for rope in ropes if rope.mrope_axes), None)

    @cached_property
    def sublayers(self) -> Counter[Sublayer]:
        """Each distinct one and how many layers have it, without the MTP head's."""
        return Counter(each for layer in self.layers for each in (layer.mixer, layer.ffn))

    def has(self, *kinds: type) -> bool:
        return any(isinstance(each, kinds) for each in self.sublayers)

    def has_format(self, name: str) -> bool:
        return any(each.name == name for each in self.quantization.formats) if self.quantization else False

    @property
    def has_4_bits(self) -> bool:
        return self.has_format("int4") or self.has_format("fp4")

    def built_layers(self, drafts: bool) -> tuple[LayerSpec, ...]:
        return self.layers + self.draft_layers[:drafts]

    def cached_layers(self, drafts: bool) -> tuple[LayerSpec, ...]:
        """All that share the pool of blocks."""
        return self.built_layers(drafts) + (self.draft.model.layers if self.draft else ())

    def shards(self, ranks: int, placement: ExpertPlacement | None = None) -> list[Shard]:
        unit = max(each.shard_unit for each in self.quantization.formats) if self.quantization else 1
        return [Shard(rank, ranks, vocab, placement, unit) for rank, vocab in enumerate(split(self.vocab, ranks))]

    def scope(self, shard: Shard | None = None, inventory: Inventory | None = None) -> Scope:
        """The checkpoint's root. By default, for the whole model and without stored tensors."""
        shard, inventory = shard or self.shards(1)[0], inventory or Inventory(None, self.quantization)
        root = Scope("", shard, inventory, self.hidden, self.vocab, self.norm_eps, (2 * len(self.layers)) ** -0.5)
        return root._replace(zero_centred_norms=self.zero_centred_norms)

    def stored_names(self, stored: Container[str]) -> Names:
        known = (self.names, Names(), INNER_TEXT_MODEL, OUTER_TEXT_MODEL, HEADLESS_MODEL)
        return next((names for names in known if f"{names.norm}.weight" in stored), self.names)

    def layer_scope(self, root: Scope, index: int) -> Scope:
        if index >= len(self.layers) and self.mtp and self.mtp.module:
            return root.within(f"{self.mtp.module}.layers.{index - len(self.layers)}")
        return root.within(f"{self.stored_names(root.inventory.stored).layers}.{index}")

    def mtp_scope(self, root: Scope) -> Scope:
        """Of the tensors around the MTP head's layer."""
        module = self.mtp and self.mtp.module
        return root.within(module) if module else self.layer_scope(root, len(self.layers))

    def tensors(self, root: Scope, drafts: bool = False) -> Tensors:
        """Those outside the layers. There is no head if the embedding serves as one, or before the last stage."""
        if self.encoder:
            return self.encoder.tensors(root, self.task == "score")
        names, stage = self.stored_names(root.inventory.stored), root.shard.stage
        head, name = _head(root, names.head), names.embedding
        if self.pooler:
            is_tied = self.tied_embeddings and not root.inventory.holds(head.matrices[0][0])
            scorer = {"head": self.pooler.head(root, name if is_tied else names.head)} if self.task == "score" else {}
            holder = root if stage.is_first else _with_one_row(root)
            return {"embedding": _embedding(holder, name), "norm": root.norm(names.norm), **scorer}
        is_tied = self.tied_embeddings and root.inventory.tie_head(f"{name}.weight", head.matrices[0][0])
        if is_tied and root.first_stored(f"{names.head}.weight") and not root.first_stored(f"{name}.weight"):
            name = names.head
        lends_it = is_tied or self.draft or (drafts and not self.mtp_scope(root).first_stored("embed_tokens.weight"))
        if not (stage.is_first or (stage.is_last and lends_it)):
            root = _with_one_row(root)
        # As the head, random weights must give mild logits.
        embedding = _embedding(root, name, self.hidden**-0.5 if is_tied else 1.0)
        tensors: Tensors = {"embedding": embedding, "norm": root.norm(names.norm)}
        return tensors | {"head": head} if stage.is_last and not is_tied else tensors


def _with_one_row(root: Scope) -> Scope:
    """For a stage that needs no embedding: see Boundary.read."""
    return root._replace(shard=replace(root.shard, vocab=range(1)))


def _embedding(scope: Scope, name: str, dummy_deviation: float = 1.0) -> Plain:
    return Plain({f"{scope.prefix}{name}.weight": (scope.vocab, scope.shard.vocab)}, (scope.hidden,), dummy_deviation)


def _head(scope: Scope, name: str) -> Linear:
    return scope.column_parallel({name: (scope.vocab, scope.shard.vocab)})._replace(quantisable=False)
