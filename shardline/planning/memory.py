"""Where each rank's memory goes. worker/step/memory.py measures what this predicts."""

from collections import Counter
from dataclasses import dataclass, replace
from functools import cached_property

from shardline.config.settings import Settings
from shardline.config.speculation import REPLY_TOKENS
from shardline.contracts.sampling import MAX_BAD_WORD_TOKENS, MAX_BAD_WORDS
from shardline.models.cache_layout import lay_out_cache
from shardline.models.costs import draft_bytes, tower_working_bytes, weight_bytes
from shardline.models.defaults import (
    GRAPH_BYTES,
    LARGE_GPU_STEP_TOKENS,
    MOST_GRAPHED_FILTERS,
    SCRATCH_SLACK,
    captures_graphs,
    context_length,
    default_step_tokens,
    largest_graph_tokens,
    loads_mtp_head,
    model_dtype,
    plan_shards,
)
from shardline.models.lora import slot_values
from shardline.models.moe import Moe
from shardline.models.offload import Offload, Stacks, asked_bytes, expert_stacks, fit_offload, least_host_bytes
from shardline.models.recurrent import Recurrent
from shardline.models.sharding import WHOLE_MODEL, Shard
from shardline.models.spec import DTYPE_BYTES, ModelSpec
from shardline.models.stages import shared_top_k, taps_before
from shardline.models.sublayer import StepSize
from shardline.planning.cards import GIB, Card
from shardline.system.host_memory import HostBudget

CONTEXT_BYTES = GIB // 2  # The CUDA context. It exists before a worker measures, so it reduces only free memory.
_LIBRARY_BYTES = GIB // 4  # Loaded kernels, cuBLAS's workspace and the allocator's rounding.
_COLLECTIVE_BYTES = GIB // 2  # NCCL's buffers and ours. An estimate.
_MOST_SLOTS = 2**31 - 1
USEFUL_CONTEXT = 4096  # Offload turns on without room for this much, and a remedy must leave it.
_OFFLOAD_KV_SHARE = 0.2  # Of the memory that cached experts and the KV cache compete for.
_OFFLOAD_MARGIN = 0.02  # Of the allowance, for the error of the estimates.


@dataclass(frozen=True)
class RankMemory:
    """In bytes. The KV cache gets what is left of the allowance."""

    allowance: int
    weights: int  # On the GPU.
    tables: int  # Each request's row, and the RoPE tables.
    working: int  # Scratch, graphs and libraries: the only part that is estimated.
    kv_per_token: int
    offloaded: int = 0  # The experts that are not among `weights`.
    pinned: int = 0  # The host memory that offloading them takes.

    @property
    def left(self) -> int:
        return self.allowance - self.weights - self.tables - self.working


@dataclass
class Layout:
    """One replica of a model, on cards of one kind."""

    settings: Settings
    spec: ModelSpec
    card: Card
    shared_cards: int | None = None  # Under SHARDLINE_SHARE_GPUS, the number of GPUs that all ranks share.
    host_bytes: int = 0  # All of a host's memory, for offloading experts. 0 if unknown.
    allowance: int | None = None  # A rank's, where a worker has measured it.

    def __post_init__(self) -> None:
        settings, spec = self.settings, self.spec
        self.dtype = model_dtype(settings, spec, self.card)
        self.value_bytes = DTYPE_BYTES[self.dtype]
        self.cache_bytes = self.value_bytes if settings.kv_cache_dtype == "auto" else 1
        self.context = context_length(settings, spec)
        self.step_tokens = settings.max_num_batched_tokens or default_step_tokens(self.card.memory_bytes)
        self.drafts = loads_mtp_head(settings)
        self.layers = Counter(spec.cached_layers(self.drafts))
        self.shards = plan_shards(settings, spec)
        self.cache_ranks = self.shards[0].cache_ranks
        sizes = (self.context, settings.block_size, self.cache_bytes, self.value_bytes)
        self._caches = {
            each.stage: lay_out_cache(spec, each.ranks, self.drafts, *sizes, each.stage, each.cache_ranks)
            for each in self.shards
        }
        self.groups = self._caches[self.shards[0].stage].groups
        self.host = HostBudget(
            min(len(self.shards) * settings.data_parallel_size, self.card.gpus_in_a_host), self.host_bytes
        )
        if self.host.share and not settings.max_num_batched_tokens and self._wants_offload():
            self.step_tokens = LARGE_GPU_STEP_TOKENS  # A step of any length fetches all that is not cached.

    def draft_copy_bytes(self, shard: Shard) -> int:
        """The MTP head's own copies of the embedding and the LM head."""
        stored = self.settings.load_format != "dummy" and bool(self.spec.mtp and self.spec.mtp.stores_vocab)
        # A last stage of several needs no embedding of the model's then, though one is counted.
        copies = (2 if shard.stage.is_first or self.spec.tied_embeddings else 1) * shard.stage.is_last
        return (self.drafts and stored) * copies * len(shard.vocab) * self.spec.hidden * self.value_bytes

    def adapter_bytes(self, shard: Shard) -> int:
        """Of the slots for LoRA adapters."""
        slots, rank = self.settings.max_loras, self.settings.max_lora_rank
        if not (slots and rank):
            return 0
        return slots * slot_values(self.spec, shard, self.settings.lora_target_modules, rank) * self.value_bytes

    @cached_property
    def ranks(self) -> list[RankMemory]:
        return [
            replace(rank, weights=rank.weights - each.saved_bytes, offloaded=each.saved_bytes, pinned=each.host_bytes)
            for rank, each in zip(self.resident_ranks, self.offloads, strict=True)
        ]

    @cached_property
    def offloads(self) -> list[Offload]:
        return [
            fit_offload(self.stacks(shard), wanted, self.host.share) if wanted else Offload()
            for shard, (_, wanted) in zip(self.shards, self.bytes_to_offload, strict=True)
        ]

    @cached_property
    def bytes_to_offload(self) -> list[tuple[int, int]]:
        """For each rank: the least that will do, and what is wanted, which leaves the KV cache its share."""
        if not self._wants_offload():
            return [(0, 0)] * len(self.shards)
        settings, amounts = self.settings, []
        one_context = self.groups.blocks_for(self.context, settings.block_size)
        most_blocks = settings.num_gpu_blocks_override or settings.max_num_seqs * one_context
        for rank, shard in zip(self.resident_ranks, self.shards, strict=True):
            if settings.cpu_offload_gb:
                amounts.append((asked_bytes(self.stacks(shard), settings.cpu_offload_gb),) * 2)
                continue
            experts, block = sum(stack.bytes for _, stack in self.stacks(shard)), self.block_bytes(shard)
            least = self.needed_blocks * block - rank.left
            kv_bytes = min(most_blocks * block, int(_OFFLOAD_KV_SHARE * (rank.left + experts)))
            wanted = max(least, kv_bytes - rank.left) + int(_OFFLOAD_MARGIN * rank.allowance)
            amounts.append((max(0, least), max(0, wanted)))
        return amounts

    @property
    def least_host_bytes(self) -> int | None:
        """The smallest host with which offloading leaves a useful context, if it can. None if it cannot fit at all."""
        useful = self.groups.blocks_for(min(self.context, USEFUL_CONTEXT), self.settings.block_size)
        shares = []
        for rank, shard, (least, wanted) in zip(self.resident_ranks, self.shards, self.bytes_to_offload, strict=True):
            spare = max(0, useful - self.needed_blocks) * self.block_bytes(shard) + _OFFLOAD_MARGIN * rank.allowance
            if least:
                stacks, ample = self.stacks(shard), min(wanted, least + int(spare))
                shares.append(least_host_bytes(stacks, ample) or least_host_bytes(stacks, least))
        return None if None in shares or not shares else self.host.total_for(max(filter(None, shares)))

    def stacks(self, shard: Shard) -> Stacks:
        return expert_stacks(self.spec, shard, self.value_bytes, self.drafts)

    def _wants_offload(self) -> bool:
        """By itself, only where a shorter context is no remedy."""
        if self.settings.cpu_offload_gb is not None or not self.spec.has(Moe):
            return bool(self.settings.cpu_offload_gb)
        blocks = self.groups.blocks_for(min(self.context, USEFUL_CONTEXT), self.settings.block_size)
        blocks = min(blocks, self.settings.num_gpu_blocks_override or blocks)
        ranks = zip(self._size_ranks(), self.shards, strict=True)
        return any(rank.left < blocks * self.block_bytes(shard) for rank, shard in ranks)

    @cached_property
    def resident_ranks(self) -> list[RankMemory]:
        """As if no expert were offloaded."""
        return self._size_ranks()

    def _size_ranks(self) -> list[RankMemory]:
        card, count = self.card, len(self.shards)
        sharers = -(-count * self.settings.data_parallel_size // self.shared_cards) if self.shared_cards else 1
        free = max(0, card.memory_bytes - card.taken_bytes - CONTEXT_BYTES * sharers)
        allowance = min(int(card.memory_bytes * self.settings.gpu_memory_utilization), free) // sharers
        return [
            RankMemory(
                allowance if self.allowance is None else self.allowance,
                self._weight_bytes(shard),
                self._table_bytes(),
                self._working_bytes(shard),
                self.block_bytes(shard) * self.groups.growing_tables // self.settings.block_size,
            )
            for shard in self.shards
        ]

    @property
    def room_blocks(self) -> int:
        """The KV blocks that the tightest rank has room for."""
        ranks = zip(self.ranks, self.shards, strict=True)
        blocks = min(max(0, rank.left) // max(1, self.block_bytes(shard)) for rank, shard in ranks)
        return min(blocks, _MOST_SLOTS // self.settings.block_size)

    @property
    def blocks(self) -> int:
        return min(self.room_blocks, self.settings.num_gpu_blocks_override or _MOST_SLOTS)

    @property
    def kv_tokens(self) -> int:
        return 0 if self.spec.encoder else self.groups.kv_tokens(self.blocks, self.settings.block_size)

    @property
    def needed_blocks(self) -> int:
        """The smallest KV cache with which `serve` starts."""
        blocks = self.groups.blocks_for(self.settings.max_model_len or 1, self.settings.block_size)
        return max(blocks, self.settings.num_gpu_blocks_override or 1)

    @property
    def fits(self) -> bool:
        needs = zip(self.ranks, self.bytes_to_offload, strict=True)
        return self.blocks >= self.needed_blocks and all(rank.offloaded >= least for rank, (least, _) in needs)

    @property
    def longest_context(self) -> int:
        return self.groups.longest_context(self.blocks, self.settings.block_size, self.context)

    def block_bytes(self, shard: Shard) -> int:
        return self._caches[shard.stage].ranks[shard.rank].block_bytes

    def _weight_bytes(self, shard: Shard) -> int:
        total = (
            weight_bytes(self.spec, shard, self.value_bytes, self.drafts)
            + self.draft_copy_bytes(shard)
            + self.adapter_bytes(shard)
        )
        if (draft := self.spec.draft) and shard.stage.is_last:
            total += draft_bytes(draft, shard.rank, shard.ranks, self.value_bytes, self.settings.load_format == "dummy")
        return total

    def _table_bytes(self) -> int:
        """As worker/step/row_state.py and worker/layers/rope.py allocate them, in 32 bits."""
        settings, spec, context = self.settings, self.spec, self.context
        if spec.encoder:
            return 0
        row = 2 * spec.vocab + context + len(self.groups.windows) * -(-context // settings.block_size)
        row += MAX_BAD_WORDS * MAX_BAD_WORD_TOKENS
        ropes = {layer.mixer.rope for layer in self.layers if not isinstance(layer.mixer, Recurrent)}
        return 4 * (settings.max_num_seqs * row + context * sum(2 * rope.rotated_pairs for rope in ropes))

    def _working_bytes(self, shard: Shard) -> int:
        settings = self.settings
        total = self._scratch_bytes(shard, self.step_tokens, eager=True) + _LIBRARY_BYTES + GRAPH_BYTES
        if captures_graphs(settings, graphable=settings.kernels == "auto"):
            largest = largest_graph_tokens(self.spec, shard.ranks, self.card, shard.cache_ranks > 1)
            graphed = min(self.step_tokens, max(largest, settings.max_num_seqs))
            total += self._scratch_bytes(shard, graphed, eager=False)
        stage = shard.stage
        draft = self.spec.draft  # Drafting keeps some hidden states of every token of a step.
        kept = len(draft.taps) + (not draft.is_dflash) if draft else self.drafts and stage.is_last
        total += 12 * REPLY_TOKENS * bool(settings.speculation and settings.speculation.most_replies)
        total += kept * self.step_tokens * self.spec.hidden * self.value_bytes
        total += tower_working_bytes(self.spec, shard, self.step_tokens, self.context, self.dtype)
        if state := self._caches[stage].ranks[shard.rank].state:
            layers = sum(isinstance(layer.mixer, Recurrent) for layer in self.spec.layers[stage.start : stage.stop])
            by_row = settings.max_num_seqs * settings.speculation.width if settings.speculation else 0
            total += 4 * layers * (self._verified_tokens() + by_row * (not stage.is_last)) * state.record_width
        for cut, buffers in ((stage.start, 1), (stage.stop, 2)):
            width = self.spec.hidden * self.value_bytes // shard.ranks + 4 * shared_top_k(self.spec, cut)
            width += len(taps_before(self.spec, cut)) * self.spec.hidden * self.value_bytes
            total += bool(cut) * buffers * self.step_tokens * width
        return total + ((shard.ranks > 1) + (stage != WHOLE_MODEL)) * _COLLECTIVE_BYTES

    def _verified_tokens(self) -> int:
        rows, speculation = self.settings.max_num_seqs, self.settings.speculation
        return speculation.most_rows(rows, self.step_tokens) * speculation.width if speculation else 0

    def _sampler_bytes(self, shard: Shard, tokens: int, eager: bool) -> int:
        rows, verified, vocab = self.settings.max_num_seqs, self._verified_tokens(), self.spec.vocab
        draws = 0 if self.spec.pooler else min(tokens, max(rows, verified))
        filtered = draws if eager else min(draws, max(MOST_GRAPHED_FILTERS, verified))
        gathered = 2 * vocab * self.value_bytes if shard.ranks > 1 else 0
        # Filtering makes two float32 copies of the logits, but one reuses freed memory.
        return draws * len(shard.vocab) * self.value_bytes + filtered * (gathered + 4 * vocab)

    def _scratch_bytes(self, shard: Shard, tokens: int, eager: bool) -> int:
        """One layer's outputs and the sampler's."""
        spec, scope, value = self.spec, self.spec.scope(shard), self.value_bytes
        fp8_inputs = spec.quantization and all(each.fp8_inputs for each in spec.quantization.formats)
        step = StepSize(tokens, self.context, eager, value, 1 if fp8_inputs else value)
        stream = 4 * spec.hidden * value  # A sublayer's input, its norm, and the residual before and after.
        stages = (
            max(layer.mixer.scratch_bytes(scope, step) for layer in self.layers),
            max(layer.ffn.scratch_bytes(scope, step) for layer in self.layers),
            self._sampler_bytes(shard, tokens, eager) * shard.stage.is_last,
        )
        if eager and self.settings.kernels == "auto":  # They take turns in one block.
            return int(SCRATCH_SLACK * (tokens * stream + max(stages)))
        return tokens * stream + sum(stages)  # torch keeps freed memory in its first sizes.
