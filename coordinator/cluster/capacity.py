"""Sizing the KV pool and the context from the model, the flags and what the workers measured."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from shardline.config.cache_groups import CacheGroups
from shardline.config.settings import Settings
from shardline.coordinator.scheduling.cache.host import HostLimits
from shardline.errors import ConfigError
from shardline.models.cache_layout import lay_out_cache
from shardline.models.defaults import context_length
from shardline.models.host_cache import HostRoom, count_host_blocks
from shardline.models.spec import ModelSpec
from shardline.v1 import worker_pb2

_MORE_BLOCKS = "raise --num-gpu-blocks-override"


@dataclass(frozen=True)
class Capacity:
    num_blocks: int
    max_model_len: int
    groups: CacheGroups = field(default_factory=CacheGroups)
    host: HostLimits | None = None


def check_context(settings: Settings, spec: ModelSpec) -> None:
    """Refuse a --max-model-len that is known not to fit before anything is loaded."""
    blocks, size = settings.num_gpu_blocks_override, settings.block_size
    if blocks is not None and blocks * size < spec.max_context:
        # Any dtype shows whether there is one plain table. Other groups depend on the one that the workers choose.
        layout = lay_out_cache(spec, 1, False, context_length(settings, spec), size, cache_bytes=2, value_bytes=2)
        if layout.groups == CacheGroups():
            _check_pool(settings, blocks * size, _MORE_BLOCKS)
    if settings.max_model_len is not None and settings.max_model_len > spec.max_context:
        raise ConfigError(
            f"--max-model-len is {settings.max_model_len}, but the model's context is {spec.max_context} "
            f"tokens. Use --max-model-len {spec.max_context} or less{_how_to_extend(spec)}."
        )


def _how_to_extend(spec: ModelSpec) -> str:
    if spec.pooler and spec.pooler.max_length == spec.max_context:
        return ", or raise the checkpoint's max_seq_length in --pooler-config"
    return "" if spec.encoder else ", or extend the context with rope scaling in --hf-overrides"


def fit_capacity(settings: Settings, spec: ModelSpec, loaded: Sequence[worker_pb2.Loaded]) -> Capacity:
    tightest = min(loaded, key=lambda rank: rank.capacity_blocks)
    more_memory = "free some memory"
    if tightest.device == "cuda":
        more_memory = "raise --gpu-memory-utilization or --tensor-parallel-size"
    more_memory += ", or pass --language-model-only" * bool(spec.tower)
    groups = CacheGroups(tuple(tightest.windows), tightest.state_blocks)
    fewest = groups.blocks_for(1, settings.block_size)
    if tightest.capacity_blocks < fewest:
        raise ConfigError(
            f"No memory is left for the KV cache on {tightest.device_name} after "
            f"{tightest.weight_bytes / 2**30:.1f} GiB of weights. Lower --max-num-batched-tokens or "
            f"--max-num-seqs, or {more_memory}."
        )
    num_blocks = settings.num_gpu_blocks_override or tightest.capacity_blocks
    if num_blocks > tightest.capacity_blocks:
        raise ConfigError(
            f"--num-gpu-blocks-override is {num_blocks}, more than memory holds. "
            f"Use {tightest.capacity_blocks} or less, or {more_memory}."
        )
    if num_blocks < fewest:
        raise ConfigError(
            f"--num-gpu-blocks-override is {num_blocks}, but the shortest request of this model takes {fewest} blocks. "
            f"Use {fewest} or more."
        )
    # A chunk must hold a whole image that attends in both directions, besides the window before it.
    image = spec.tower.most_tokens if spec.tower and spec.tower.bidirectional else 0
    widened = groups._replace(windows=tuple(window and window + image for window in groups.windows))
    fitted = widened.longest_context(num_blocks, settings.block_size, spec.max_context)
    _check_pool(settings, fitted, more_memory if num_blocks == tightest.capacity_blocks else _MORE_BLOCKS)
    rooms = [HostRoom(rank.block_bytes, rank.most_host_bytes, rank.default_host_bytes) for rank in loaded]
    host_blocks = count_host_blocks(settings, spec, rooms, num_blocks)
    block_bytes = sum(rank.block_bytes for rank in loaded)
    host = HostLimits(host_blocks, block_bytes, settings.kv_offloading_size is not None) if host_blocks else None
    return Capacity(num_blocks, settings.max_model_len or fitted, groups, host)


def describe_memory(settings: Settings, loaded: Sequence[worker_pb2.Loaded], capacity: Capacity) -> str:
    weights, blocks = sum(rank.weight_bytes for rank in loaded), capacity.num_blocks
    groups, size, on_host = capacity.groups, settings.block_size, ""
    if host := capacity.host:
        tokens, gib = groups.kv_tokens(host.blocks, size), host.blocks * host.block_bytes / 2**30
        on_host = f" Host KV cache: up to {tokens:,} tokens ({gib:.2f} GiB)."
    if not any(rank.block_bytes for rank in loaded):  # An encoder.
        return f"Loaded {weights / 2**30:.2f} GiB of {loaded[0].dtype} weights on {loaded[0].device_name}."
    return (
        f"Loaded {weights / 2**30:.2f} GiB of {loaded[0].dtype} weights on {loaded[0].device_name}. "
        f"KV cache: {groups.kv_tokens(blocks, size):,} tokens in {plural(blocks, 'block')} "
        f"({blocks * sum(rank.block_bytes for rank in loaded) / 2**30:.2f} GiB). {groups.describe_request(size)}"
    ).rstrip() + on_host


def plural(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def _check_pool(settings: Settings, tokens: int, other_fix: str) -> None:
    if settings.max_model_len is not None and settings.max_model_len > tokens:
        raise ConfigError(
            f"--max-model-len is {settings.max_model_len}, but the KV cache holds {tokens} tokens. "
            f"Use --max-model-len {tokens} or less, or {other_fix}."
        )
