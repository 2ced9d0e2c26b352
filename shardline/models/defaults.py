"""The defaults that depend on the device or the model. Workers, `plan` and `tune` must agree on them."""

from dataclasses import replace
from typing import Protocol

from shardline.config.settings import Settings
from shardline.errors import ConfigError
from shardline.models.context_parallel import cache_ranks
from shardline.models.costs import total
from shardline.models.mla import MOST_UNGATHERED_TOKENS, Mla
from shardline.models.moe import Moe
from shardline.models.sharding import Shard
from shardline.models.spec import ModelSpec
from shardline.models.stages import cut_stages
from shardline.models.sublayer import Values

GRAPH_BYTES = 2**28  # The driver's own copies of the graphs, and library kernels that load on first use.
SCRATCH_SLACK = 1.1  # For the gaps between the tensors of an eager step.
LARGE_GPU_STEP_TOKENS = 8192
LEAST_GRAPH_TOKENS = 1536
# Filters need two float32 copies of the logits, which a graph would keep from the KV pool for good. With more rows than
# this, the forward pass outlasts the sampler's few launches, so they run eagerly.
MOST_GRAPHED_FILTERS = 64
_LAUNCH_MACS = 3 * 10**11  # The multiplications that an H100 does while Python launches one layer.
_SAVED_MACS = 2**26  # Those that it does without tensor cores in the time that fewer launches save a layer.


class Device(Protocol):
    @property
    def vendor(self) -> str: ...

    @property
    def capability(self) -> int: ...


def choose_dtype(wanted: str, stored: str, device: Device) -> str:
    if wanted != "auto":
        return wanted
    if device.vendor == "cpu":
        return "float32"  # Most CPUs have no fast 16-bit matmuls.
    if stored == "bfloat16" and device.vendor == "nvidia" and device.capability < 80:
        return "float16"
    return stored


def model_dtype(settings: Settings, spec: ModelSpec, device: Device) -> str:
    dtype = choose_dtype(settings.dtype, spec.dtype, device)
    if dtype != "float16" or not spec.overflows_float16:
        return dtype
    if settings.dtype == "float16":
        raise ConfigError("--dtype is float16, which this model's activations overflow. Use bfloat16 or float32.")
    return "bfloat16" if choose_dtype("auto", "bfloat16", device) == "bfloat16" else "float32"


def context_length(settings: Settings, spec: ModelSpec) -> int:
    """What workers allocate for. Without --max-model-len, a small KV cache may then cut it short."""
    return settings.max_model_len or spec.max_context


def encoder_blocks(settings: Settings, spec: ModelSpec) -> int:
    """An encoder's blocks take no memory, so the scheduler gets all that its rows could hold."""
    every_row = (settings.max_num_seqs + 1) * -(-spec.max_context // settings.block_size)
    return settings.num_gpu_blocks_override or every_row


def loads_mtp_head(settings: Settings) -> bool:
    return bool(settings.speculation and settings.speculation.method == "mtp")


def captures_graphs(settings: Settings, graphable: bool) -> bool:
    """`graphable` is false if any op runs its reference: those wait for the device, which a CUDA graph cannot."""
    return graphable and not settings.enforce_eager


def plan_shards(settings: Settings, spec: ModelSpec) -> list[Shard]:
    """Those of a gang's ranks, stage by stage."""
    placement = settings.expert_placement_strategy if settings.enable_expert_parallel else None
    shards = spec.shards(settings.tensor_parallel_size, placement)
    stages = cut_stages(spec, settings.pipeline_parallel_size, loads_mtp_head(settings))
    split = cache_ranks(settings, spec)
    return [replace(shard, stage=stage, cache_ranks=split) for stage in stages for shard in shards]


def default_step_tokens(gpu_bytes: int | None) -> int:
    """Enough to keep a GPU (or with None, a CPU) busy, and few enough that a long prompt stalls no other stream."""
    if gpu_bytes is None:
        return 512
    return LARGE_GPU_STEP_TOKENS if gpu_bytes > 60 * 2**30 else 2048


def largest_graph_tokens(spec: ModelSpec, ranks: int, device: Device, splits_cache: bool = False) -> int:
    """Past this, the GPU takes longer over a step than Python does to launch it."""
    if splits_cache:  # Only an eager step can gather a prompt's keys, which are far fewer bytes than its queries.
        return MOST_UNGATHERED_TOKENS
    # An MoE's scratch would take too much from the KV pool, and MLA has a faster form outside graphs.
    # Most other GPUs are slower than an H100, so padding a step would cost them more than its launches do.
    if spec.has(Moe, Mla) or not 90 <= device.capability < 120:
        return LEAST_GRAPH_TOKENS
    tokens = _LAUNCH_MACS * ranks // _dense_weights(spec)
    return max(LEAST_GRAPH_TOKENS, min(LARGE_GPU_STEP_TOKENS, tokens // 512 * 512))


def gemv_tokens(spec: ModelSpec, ranks: int) -> int:
    """The longest step for which the GEMV pays: it saves launches, but each token costs it arithmetic."""
    tokens = 1 + _SAVED_MACS * ranks // _dense_weights(spec)
    if spec.has_format("int4") or spec.has_format("fp4"):  # Their GEMMs dequantise every weight, and GEMVs do not.
        tokens = max(tokens, 2)
    return tokens if spec.has(Moe) else min(tokens, 3)  # With no routing, there are fewer launches to save.


def _dense_weights(spec: ModelSpec) -> int:
    """Of the mean layer, without its experts."""
    scope = spec.scope()
    weights = total(spec, lambda each: Values() if isinstance(each, Moe) else each.weights_read(scope, 1))
    return int(weights.quantisable) // len(spec.layers)
