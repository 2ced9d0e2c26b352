"""Why a model does not fit, and what would. Every remedy has been planned again, and fits."""

import logging
import math
import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from shardline.checkpoint.config_fields import Fields
from shardline.checkpoint.formats import Quantization
from shardline.checkpoint.formats.fp4 import Fp4
from shardline.checkpoint.quantization import QUANTISE_WHILE_LOADING
from shardline.config.flags import flag_of
from shardline.config.settings import Settings
from shardline.errors import ConfigError
from shardline.models.context_parallel import most_cache_ranks
from shardline.models.defaults import LARGE_GPU_STEP_TOKENS
from shardline.models.moe import Moe
from shardline.models.spec import ModelSpec
from shardline.planning.cards import CATALOGUE, GIB, card_of
from shardline.planning.memory import CONTEXT_BYTES, USEFUL_CONTEXT, Layout
from shardline.system.gpus import find_gpus, installed_gpus, why_torch_cannot_use
from shardline.system.host_memory import total_host_bytes

log = logging.getLogger(__name__)

_SHORTEST_CONTEXT = 1024
RANK_COUNTS = (*range(1, 9), 12, 16, 24, 32, 48, 64)

Changes = dict[str, Any]  # To fields of Settings.


@dataclass(frozen=True)
class Remedy:
    flags: list[str]  # To add to the same command.
    gpus: int
    kv_tokens: int
    longest_context: int


def check_fit(settings: Settings, spec: ModelSpec) -> ModelSpec:
    """Refuse what this machine's GPUs surely cannot hold. Whatever is in doubt is left to the workers, who measure.

    Returns the spec to serve, which may have lost its tower.
    """
    gpus = find_gpus() if settings.device != "cpu" else []
    if not gpus or why_torch_cannot_use(gpus[0]):
        return spec
    # The largest card, empty: CUDA may number mixed cards otherwise, and other programs may end during a download.
    card = replace(card_of(max(installed_gpus() or gpus, key=lambda gpu: gpu.memory_bytes)), taken_bytes=0)
    layout = fit_tower(Layout(settings, spec, card, check_count(settings, len(gpus)), total_host_bytes()))
    # The config does not say whether a checkpoint's head is quantised.
    least: float = layout.value_bytes
    if spec.quantization and not spec.quantization.while_loading and not spec.tied_embeddings:
        least = min(each.weight_bytes for each in spec.quantization.formats)
    for rank, shard in zip(layout.ranks, layout.shards, strict=True):
        doubt = rank.working + CONTEXT_BYTES + len(shard.vocab) * spec.hidden * (layout.value_bytes - least)
        if rank.left + doubt + layout.draft_copy_bytes(shard) < layout.needed_blocks * layout.block_bytes(shard):
            raise ConfigError(explain_misfit(layout, len(gpus), find_remedies(layout, len(gpus))))
    return layout.spec


def fit_tower(layout: Layout) -> Layout:
    """Leave out a tower that no flag asks for, if it would cost a useful context or force experts off the GPU."""
    settings, wanted = layout.settings, _wanted_context(layout)
    flags = ("limit_mm_per_prompt", "mm_processor_kwargs", "allowed_media_domains", "allowed_local_media_path")
    if layout.spec.tower is None or any(getattr(settings, name) for name in flags):
        return layout

    def contexts(given: Layout) -> list[int]:
        return [min(each.longest_context, wanted) * each.fits for each in (_resident(given), given)]

    if contexts(layout) >= contexts(text_only := replan(layout, {"language_model_only": True})):
        return layout
    log.warning(
        "Images are refused, and only text is served: the vision tower leaves too little memory for a context of %d "
        "tokens. To take images, lower --max-model-len, pass --quantization fp8 or use more GPUs.",
        wanted,
    )
    return text_only


def check_count(settings: Settings, gpus: int) -> int | None:
    """Refuse more ranks than GPUs, unless they may share. Returns `Layout.shared_cards`."""
    gang, replicas, stages = settings.gang_size, settings.data_parallel_size, settings.pipeline_parallel_size
    if gang * replicas <= gpus:
        return None
    if os.environ.get("SHARDLINE_SHARE_GPUS") != "1":
        wanted = f"--tensor-parallel-size is {settings.tensor_parallel_size}"
        wanted += f" and --pipeline-parallel-size is {stages}" * (stages > 1)
        wanted += f" and --data-parallel-size is {replicas}" * (replicas > 1)
        gang = min(gang, gpus)
        fix = f"--tensor-parallel-size {gang}" + (f" --data-parallel-size {gpus // gang}" * (replicas > 1))
        fix += " --pipeline-parallel-size 1" * (stages > 1)
        if settings.enable_expert_parallel:
            wanted += " (with --enable-expert-parallel, that is -tp times -dp)"
            fix += " --data-parallel-size 1"
        raise ConfigError(f"{wanted}, but {gpus} GPU(s) are visible. Pass {fix}.")
    return gpus


def explain_misfit(layout: Layout, gpus: int, remedies: list[Remedy]) -> str:
    model = layout.settings.model
    if any(rank.weights > rank.allowance for rank in layout.resident_ranks):
        one = {"tensor_parallel_size": 1, "pipeline_parallel_size": 1, "speculative_config": {}}
        whole = replan(layout, one).resident_ranks[0]
        model += f" ({whole.weights / 1e9:,.0f} GB once loaded)"
    lines = [f"{model} does not fit {len(layout.ranks)} x {layout.card.name}: {shortfall(layout)}."]
    if remedies:
        lines.append("Any one of these would fit:")
    elif not suggest_host(layout):
        lines.append("Use larger GPUs or a smaller model.")
    for remedy in remedies:
        more = f"on {remedy.gpus} GPUs: " if remedy.gpus > gpus else ""
        lines.append(f"  {' '.join(remedy.flags)}  ({more}a context of {remedy.longest_context:,} tokens)")
    if not layout.shared_cards and all(remedy.gpus > gpus for remedy in remedies) and (cards := _larger_cards(layout)):
        lines.append(f"With the same flags, it would fit these GPUs: {', '.join(cards)}.")
    return "\n".join([*lines, *suggest_4_bits(layout), *suggest_host(layout)])


def suggest_host(layout: Layout) -> list[str]:
    """The host memory that offloading lacks."""
    if not (least := layout.least_host_bytes) or least <= layout.host_bytes:
        return []
    roomy = replace(layout, host_bytes=least)  # Its steps are longer, and so take more memory.
    if not (least := roomy.least_host_bytes):
        return []
    gb, has = math.ceil(least / 1e9), layout.host_bytes // 10**9
    if not layout.host_bytes:
        return [f"It would fit by offloading experts to {gb:,} GB of host memory. Plan that with --host-memory {gb}GB."]
    return [f"Offloading experts takes {gb:,} GB of host memory, and there is {has:,}: {gb - has:,} GB too little."]


def _resident(layout: Layout) -> Layout:
    """Offloading is far slower, so no other remedy may rely on it unless the user asked for it."""
    return layout if layout.settings.cpu_offload_gb else replace(layout, host_bytes=0)


def suggest_4_bits(layout: Layout) -> list[str]:
    """Suggest a 4-bit release, if one would fit the same GPUs. It is sized as NVFP4, whose scales take the most."""
    if layout.spec.has_4_bits:
        return []
    spec = replace(layout.spec, quantization=Quantization((Fp4.read(Fields({}, "NVFP4")),)))
    small = replace(_resident(layout), spec=spec)
    if not small.fits or small.longest_context < _wanted_context(layout):
        return []
    return [
        "A 4-bit release of the model (AWQ, GPTQ or NVFP4) would fit with the same flags, "
        f"with a context of about {small.longest_context:,} tokens."
    ]


def _larger_cards(layout: Layout) -> list[str]:
    """The three smallest kinds of GPU that the model would fit."""
    layout = _resident(layout)
    layouts = (replace(layout, card=card) for card in sorted(CATALOGUE, key=lambda card: card.memory_bytes))
    fitting = [each.card for each in layouts if each.fits and each.longest_context >= _wanted_context(layout)]
    return [f"{len(layout.ranks)} x {card.name}" for card in fitting[:3]]


def _wanted_context(layout: Layout) -> int:
    return layout.settings.max_model_len or min(layout.spec.max_context, USEFUL_CONTEXT)


def shortfall(layout: Layout) -> str:
    rank, taken = min(layout.ranks, key=lambda rank: rank.left), layout.card.taken_bytes
    others = f" (other programs hold {taken / GIB:.1f} GiB of a GPU)" if taken > GIB else ""
    if layout.blocks >= layout.needed_blocks:
        lack = "the host has no room for that" if layout.host_bytes else "--host-memory is not given"
        return f"--cpu-offload-gb is {layout.settings.cpu_offload_gb:g}, but {lack}"
    if layout.room_blocks:
        needed = layout.groups.kv_tokens(layout.needed_blocks, layout.settings.block_size)
        return f"the KV cache would hold {layout.kv_tokens:,} tokens, and {needed:,} are needed{others}"
    return (
        f"a rank may use {rank.allowance / GIB:.1f} GiB{others}, but needs {rank.weights / GIB:.1f} GiB for weights "
        f"and {(rank.tables + rank.working) / GIB:.1f} GiB to work in, before any KV cache"
    )


def find_remedies(layout: Layout, gpus: int) -> list[Remedy]:
    """Flags that make the model fit: more ranks, and each memory saving that suffices, or else several combined."""
    offloading, layout = _offload_remedy(layout), _resident(layout)
    settings, spec = layout.settings, layout.spec
    wanted = _wanted_context(layout)

    def works(changes: Changes) -> bool:
        changed = replan(layout, changes)
        return changed.fits and changed.longest_context >= changes.get("max_model_len", wanted)

    def fewest_ranks(changes: Changes) -> Changes | None:
        for ranks in (count for count in RANK_COUNTS if count > settings.tensor_parallel_size):
            replicas = max(1, min(settings.data_parallel_size, gpus // ranks // settings.pipeline_parallel_size))
            if works(more := changes | {"tensor_parallel_size": ranks, "data_parallel_size": replicas}):
                return more
        return None

    def shorter(changes: Changes) -> Changes | None:
        # A shorter context has smaller tables, so there may be room for one where there was none.
        changed = replan(layout, changes)
        room = changed.groups.longest_context(changed.blocks, settings.block_size, 2 * layout.context)
        for context in (room, USEFUL_CONTEXT, _SHORTEST_CONTEXT):
            context = context * 19 // 20 // _SHORTEST_CONTEXT * _SHORTEST_CONTEXT or context  # The plan may be 5% off.
            useful = _SHORTEST_CONTEXT <= context < layout.context
            if useful and works(less := changes | {"max_model_len": context}):
                return less
        return None

    savings = list(_savings(layout))
    found = [shorter({}), *filter(works, savings)]
    if not any(found):
        runs = [{k: v for saving in savings[:end] for k, v in saving.items()} for end in range(1, len(savings) + 1)]
        found = [next(filter(works, runs), None) or next(filter(None, map(shorter, runs)), None)]
    plain = fewest_ranks({})
    quantised = None if spec.quantization or works({"quantization": "fp8"}) else fewest_ranks({"quantization": "fp8"})
    if plain and quantised and plain["tensor_parallel_size"] <= quantised["tensor_parallel_size"]:
        quantised = None
    remedies = [_remedy(layout, changes) for changes in (plain, quantised, *found) if changes]
    return sorted(remedies + offloading, key=lambda remedy: max(remedy.gpus, gpus))


def _offload_remedy(layout: Layout) -> list[Remedy]:
    """For a --cpu-offload-gb that is too low, or a --max-model-len that the KV cache cannot hold."""
    if not (layout.spec.has(Moe) and layout.host.share):
        return []
    if not layout.settings.max_model_len:
        automatic = {"cpu_offload_gb": None}
        return [_remedy(layout, automatic)] if replan(layout, automatic).fits else []
    probe = replan(layout, {"cpu_offload_gb": 1})
    ranks = zip(probe.resident_ranks, probe.shards, strict=True)
    lacking = max(probe.needed_blocks * probe.block_bytes(shard) - rank.left for rank, shard in ranks)
    changes = {"cpu_offload_gb": max(1, math.ceil(lacking / GIB + 0.5))}
    return [_remedy(layout, changes)] if replan(layout, changes).fits else []


def replan(layout: Layout, changes: Changes) -> Layout:
    spec = replace(layout.spec, quantization=QUANTISE_WHILE_LOADING) if "quantization" in changes else layout.spec
    if spec.tower and "language_model_only" in changes:
        spec = replace(spec, tower=None, skipped=(*spec.skipped, *spec.tower.stored_modules))
    return replace(layout, settings=replace(layout.settings, **_consistent(layout, changes)), spec=spec)


def _consistent(layout: Layout, changes: Changes) -> Changes:
    """The ranks that split a cache must divide all the ranks."""
    if changes.get("tensor_parallel_size", 0) % layout.cache_ranks:
        return changes | {"decode_context_parallel_size": 0}
    return changes


def _savings(layout: Layout) -> Iterator[Changes]:
    settings, spec, card = layout.settings, layout.spec, layout.card
    if (spec.dtype if settings.dtype == "auto" else settings.dtype) == "float32":
        yield {"dtype": "bfloat16" if card.capability >= 80 else "float16"}
    if spec.tower:
        yield {"language_model_only": True}
    if not spec.quantization:
        yield {"quantization": "fp8"}
    if settings.kv_cache_dtype == "auto":
        yield {"kv_cache_dtype": "fp8"}
    if (most := most_cache_ranks(settings, spec)) > layout.cache_ranks:
        yield {"decode_context_parallel_size": most}
    if settings.gpu_memory_utilization < 0.95:
        yield {"gpu_memory_utilization": 0.95}
    if settings.max_num_seqs > 32:
        yield {"max_num_seqs": 32}
    if (settings.max_num_batched_tokens or 0) > LARGE_GPU_STEP_TOKENS:
        yield {"max_num_batched_tokens": 2048}
    if settings.num_gpu_blocks_override and (blocks := Layout(settings, spec, card).room_blocks * 19 // 20):
        yield {"num_gpu_blocks_override": blocks}


def _remedy(layout: Layout, changes: Changes) -> Remedy:
    changed, changes = replan(layout, changes), _consistent(layout, changes)
    values = {name: value for name, value in changes.items() if value != getattr(layout.settings, name)}
    folds = layout.settings.enable_expert_parallel and "tensor_parallel_size" in values
    if folds:  # The command may have a -dp, which would multiply the new -tp.
        values["data_parallel_size"] = 1
    if (folds or "decode_context_parallel_size" in values) and changed.settings.decode_context_parallel_size == 0:
        values["decode_context_parallel_size"] = "auto"
    flags = [str(word) for name, value in values.items() for word in (flag_of(name), value) if word is not True]
    return Remedy(flags, changed.settings.total_ranks, changed.kv_tokens, changed.longest_context)
