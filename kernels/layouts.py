"""The tensors that ops share. Integers are int32 unless noted.

Axis names: `rows` are the worker's request slots, `entries` the rows in one step, `tokens` their flat run.
These are named tuples because Triton kernels take those whole.
"""

from collections.abc import Callable
from enum import Enum, auto
from typing import NamedTuple

from torch import Tensor

from shardline.kernels.formats import DenseMatrix, Matrix
from shardline.kernels.lora_layouts import LoraBatch
from shardline.models.activations import Activation


class RowTable(NamedTuple):
    """All that a worker knows of its requests. Each field is [rows] unless noted."""

    length: Tensor  # Tokens held: the prompt and the output so far.
    computed: Tensor  # How many of those have their KV cached.
    frozen: Tensor  # 1 once finished.
    drafts: Tensor  # Draft tokens, which follow the row's own in `token_ids`.
    min_length: Tensor
    max_length: Tensor
    seed_low: Tensor
    seed_high: Tensor
    top_k: Tensor
    logprobs: Tensor  # Alternatives wanted, or -1 for no logprobs.
    adjusted: Tensor  # 1 if the row has a penalty, a bias or a ban. Only then are `seen` and `bias` defined.
    constrained: Tensor  # 1 if the row draws only the tokens in its `masks`.
    stop_count: Tensor
    prompt_length: Tensor
    rope_shift: Tensor  # M-RoPE: added to the positions after the row's last image, which has fewer than tokens.
    bad_word_count: Tensor  # Of several tokens. Words of one are banned in `bias`.
    # A pass that takes a row's recurrent state to exactly this many tokens, at an entry's end or on the way, also
    # writes it to `snapshot_blocks`. A multiple of the block size, or 0 for none. No pass with drafts gets there.
    snapshot_at: Tensor
    temperature: Tensor  # float32, as are the next five.
    top_p: Tensor
    min_p: Tensor
    repetition_penalty: Tensor
    presence_penalty: Tensor
    frequency_penalty: Tensor
    stop_ids: Tensor  # [rows, MAX_STOP_TOKENS]
    token_ids: Tensor  # [rows, context]
    blocks: Tensor  # [rows or more, context / block size]. No Batch has more entries than this has rows.
    tables: Tensor  # [block tables, *blocks.shape], of which `blocks` is the first.
    state_blocks: Tensor  # [rows, blocks of a state]: see StateCache.
    snapshot_blocks: Tensor  # As `state_blocks`.
    seen: Tensor  # [rows, vocab]: twice a token's count in the output, plus 1 if it is in the prompt.
    bias: Tensor  # [rows, vocab], float32
    bad_words: Tensor  # [rows, MAX_BAD_WORDS, MAX_BAD_WORD_TOKENS]: each from its last token back, then -1.
    masks: Tensor  # [draws, vocab / 32]: a bit for each token, lowest first. In the order of the pass's logits.


class Entries(NamedTuple):
    """What the coordinator says of a step. An entry with no tokens is padding."""

    rows: Tensor  # [entries]
    starts: Tensor  # [entries + 1]: entry i owns tokens starts[i] to starts[i + 1].


class Prompts(NamedTuple):
    """What the host knows of the end of a step, from its first entry with several tokens on."""

    first_entry: int
    first_token: int
    keys: int  # At least the sum of those entries' contexts.


class ImageInputs(NamedTuple):
    """A step's images, as runs of its tokens."""

    # Each run's first token, and [count, outputs, hidden]: this rank's partial sums of its embeddings, and then of
    # what DeepStack adds after each of the first layers.
    runs: list[tuple[int, Tensor]]
    next_runs: list[tuple[int, Tensor]]  # For a draft head: [count, hidden], the embeddings of the tokens that follow.
    bidirectional: Tensor | None  # The `runs` of `attend_within_images`.
    longest: int  # Of the runs.
    cos_sin: Tensor | None = None  # M-RoPE: replaces Rope.cos_sin.


class Batch(NamedTuple):
    """A step as the model sees it. Padding and the tokens of frozen rows have id 0, position 0, slot -1."""

    token_ids: Tensor  # [tokens]
    positions: Tensor  # [tokens]
    slots: Tensor  # [tokens]: block * block size + offset.
    context_lens: Tensor  # [entries]: keys visible to the entry's last token; 0 to skip the entry.
    entries: Entries
    blocks: Tensor  # One of RowTable.tables.
    # At least the number of entries with several tokens. A bound, so that one graph serves many steps.
    max_chunks: int
    prompts: Prompts | None = None  # Never in a graph. MLA's expanded form needs it.
    logits_indices: Tensor | None = None  # Each entry's last token, then padding, if only those need logits.
    # Above 1, the pass verifies drafts, and each of the step's rows owns this many tokens: its last, its drafts, then
    # padding. A model with recurrent layers has one entry for each token then.
    width: int = 1
    tables: tuple[tuple[Tensor, Tensor], ...] = ()  # The `blocks` and `slots` of each block table.
    # As in RowTable.
    state_blocks: Tensor | None = None
    snapshot_blocks: Tensor | None = None
    snapshot_at: Tensor | None = None
    rope_positions: Tensor | None = None  # [tokens]: M-RoPE's, if they may differ from `positions`.
    images: ImageInputs | None = None  # Never in a graph.
    lora: LoraBatch | None = None  # Only if a token has an adapter. There are no logits indices then.
    most_entries: int = 0  # What kernels are compiled for, if not the rows of `blocks`.
    prefixes: Tensor | None = None  # From `group_by_prefix`, for the layers without a window.

    @staticmethod
    def of(
        table: RowTable, token_ids: Tensor, positions: Tensor, slots: Tensor, context_lens: Tensor, entries: Entries,
        max_chunks: int, width: int = 1, rope_positions: Tensor | None = None,
    ) -> "Batch":  # fmt: skip
        """slots: [block tables, tokens]"""
        tables = tuple(zip(table.tables.unbind(), slots.unbind(), strict=True))
        return Batch(
            token_ids, positions, tables[0][1], context_lens, entries, table.blocks, max_chunks, None, None, width,
            tables, table.state_blocks, table.snapshot_blocks, table.snapshot_at, rope_positions=rope_positions,
        )  # fmt: skip

    def in_table(self, table: int) -> "Batch":
        """The batch for the layers of a block table."""
        return self._replace(blocks=self.tables[table][0], slots=self.tables[table][1]) if table else self


class KVCache(NamedTuple):
    """One layer's pages. Slots that are unwritten or stale may hold anything, NaN included.

    Blocks may lie apart, by a whole number of one head's pages that is the same for keys and values.
    """

    keys: Tensor  # [blocks, kv_heads, block size, key width]
    values: Tensor  # [blocks, kv_heads, block size, value width]
    # Pages are in the model's dtype, or are float8_e4m3fn and multiplied by these when read.
    key_scale: float = 1.0
    value_scale: float = 1.0
    # Every query also attends to these: [sinks, kv_heads, key or value width], in the model's dtype.
    # Both may be the same run of heads from wider tensors.
    sink_keys: Tensor | None = None
    sink_values: Tensor | None = None
    sink_logits: Tensor | None = None  # [heads], float32: one more score for each query, unscaled and with no value.
    window: int | None = None  # The keys that a query sees, its own included. Blocks wholly behind it are never read.

    @property
    def block_stride(self) -> int:
        """From one block to the next, in one head's pages."""
        (stride,) = {pages.stride(0) / (pages.shape[2] * pages.shape[3]) for pages in (self.keys, self.values)}
        assert stride.is_integer()
        return int(stride)

    def as_rows(self, pages: Tensor) -> Tensor:
        """The keys or the values as [rows, width], with whatever lies between their blocks."""
        blocks, kv_heads, block_size, width = pages.shape
        return pages.as_strided((((blocks - 1) * self.block_stride + kv_heads) * block_size, width), (width, 1))


class MlaCache(NamedTuple):
    """As KVCache, for MLA: every head reads the same rows."""

    rows: Tensor  # [blocks, block size, rank + rope width]: the normed latent, then the rotated key.
    index_keys: Tensor  # [blocks, block size, indexer's width or 0], always in the model's dtype.
    scale: float = 1.0  # Of rows in float8_e4m3fn.


class StateCache(NamedTuple):
    """One recurrent layer's states. After every pass, a row's is exactly that after `computed[row]` tokens.

    The layer's state row i is row n = first_row + i of the whole state, and starts at
    `memory[state_blocks[row, n // block_rows], n % block_rows * width]`. Nothing clears a block: an entry that starts
    at position 0 starts from zeros. Padding and frozen rows write nothing, and nor does a pass that verifies drafts.
    """

    memory: Tensor  # [blocks, floats], float32: the whole pool, so offsets need 64 bits.
    block_rows: int
    first_row: int
    records: Tensor  # [tokens or more, record width], float32: what a pass that verifies leaves for the replay.


Cache = KVCache | MlaCache | StateCache


class Rope(NamedTuple):
    cos_sin: Tensor  # [positions, 2, rotated pairs], float32.
    interleaved: bool  # Pair dimensions (2i, 2i + 1), not (i, i + pairs).
    query_scales: Tensor | None = None  # [positions], float32. Each multiplies the paired dimensions of queries.
    unrotated_pairs: int = 0  # Proportional RoPE: they follow those in the table. MLA's kernels take none.
    multimodal: bool = False  # M-RoPE.

    def angles(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """A table as `cos_sin`, and each token's row of it."""
        if not self.multimodal or batch.rope_positions is None:
            return self.cos_sin, batch.positions
        own = batch.images.cos_sin if batch.images else None
        return self.cos_sin if own is None else own, batch.rope_positions

    @property
    def pairs(self) -> int:
        """They make up a head's first 2 * pairs dimensions."""
        return self.cos_sin.shape[-1] + self.unrotated_pairs


class Norm(NamedTuple):
    weight: Tensor  # [width]
    eps: float


class QkvLayout(NamedTuple):
    """How a QKV projection differs from Llama's."""

    gated: bool = False  # Each query is followed by the logits of its head's output gate, which are as wide.
    k_eq_v: bool = False  # There are no values: the keys serve, as they are before their norm and RoPE.
    v_norm_eps: float | None = None  # Values get an RMSNorm without weights.


PLAIN_QKV = QkvLayout()


class PostNorm(NamedTuple):
    """The norm of a sublayer's output, before the residual add."""

    norm: Norm
    scale: Tensor | None = None  # [1]. Multiplies the whole residual stream after the add.
    branches: tuple[Norm, Norm] | None = None  # The output is the sum of two, each behind a norm of its own.


class MlaWeights(NamedTuple):
    norm: Norm  # Of the latent, [rank].
    # Makes each head's key and value from the latent: [heads, nope_dim + value_dim, rank], in the model's dtype.
    up: Tensor
    nope_dim: int  # The leading dimensions of a query or key, which RoPE leaves alone.
    scale: float  # Of the scores.


class Indexer(NamedTuple):
    norm: Norm  # With `bias`, the keys' LayerNorm.
    bias: Tensor
    top_k: int


class GdnWeights(NamedTuple):
    ba: Tensor  # [2 * value heads, hidden]: each head's update strength, then each head's decay, before activation.
    conv: Tensor  # [taps, channels], oldest tap first.
    a_log: Tensor  # [value heads], float32, as is the next.
    dt_bias: Tensor
    norm: Norm  # Of a head's output, [value width].


class Output(Enum):
    """The forms in which a caller can take a linear layer's output. Each allows those before it."""

    WHOLE = auto()  # [tokens, outputs]
    # Split-K partial sums, [tokens, splits, outputs], which saves the GEMM its reduction. `rope_and_cache` and every op
    # that takes a norm add them up.
    PARTIALS = auto()
    RESIDUAL = auto()  # Already added to the residual stream, in place. The op then returns (stream, None).


class Router(NamedTuple):
    """An MoE router. Shared experts are numbered after the routed ones, and every token takes them at weight 1."""

    weight: Tensor  # [routed experts, hidden]
    bias: Tensor | None  # [routed experts], float32. Steers the choice, not the weights.
    sigmoid: bool  # Or else softmax.
    top_k: int
    groups: int  # Experts are chosen from the `top_groups` runs whose two best score highest together.
    top_groups: int
    renormalise: bool
    scale: float  # Of the routed experts' weights.
    held: Tensor  # [routed + shared experts]: each one's place in this rank's stack, or -1.
    # Ranks that all hold the whole shared experts take turns: this one has tokens `turn`, `turn + turns`, ...
    turn: int
    turns: int
    usage: Tensor  # [2], int64. A call with a live token adds the distinct routed experts chosen, and 1.
    logit_bias: Tensor | None = None  # [routed experts]
    expert_scales: Tensor | None = None  # [routed experts]. Each multiplies its expert's weight, once renormalised.
    norm: Norm | None = None  # Of the residual stream, if the router does not read the experts' input.
    # `weight`, then one more row. The sigmoid of that row's logit is then the shared experts' weight.
    with_shared_gate: Tensor | None = None
    # Offloaded experts: called with the routed places before any expert is read. It replaces them by slots of the
    # matrices, and returns what stands for `held` from then on.
    fetch: Callable[[Tensor], Tensor] | None = None

    @property
    def matrix(self) -> DenseMatrix:
        return DenseMatrix(self.weight if self.with_shared_gate is None else self.with_shared_gate)


class ExpertCache(NamedTuple):
    """One layer's offloaded experts, and which of them are on the GPU. Each field is [places] unless noted."""

    stacks: tuple[Tensor, ...]  # Each [places, words]: the tensors of both matrices, most in pinned host memory.
    pools: tuple[Tensor, ...]  # Each [slots, words]: the same on the GPU. Layers share them.
    experts: Tensor  # The expert at each place.
    slots: Tensor  # Where it is cached, or -1.
    last_used: Tensor  # int64: the number of the call that last chose it.
    staging: int  # The first of the slots that hold, for one call, what the cache has no room for.
    held: Tensor  # As Router.held, with slots for places. Right for the experts of the last call.
    misses: Tensor  # [1 + 2 * places]: the number of the last call's, then each one's place and slot.
    fetched: Tensor  # [1], int64: all misses so far.


class Experts(NamedTuple):
    router: Router
    gate_up: Matrix
    down: Matrix
    activation: Activation = "silu"
