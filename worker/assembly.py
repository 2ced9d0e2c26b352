"""One rank's model, wired but not yet filled."""

from dataclasses import replace
from functools import cache, partial

import torch

from shardline.checkpoint.inventory import Inventory
from shardline.config.settings import Settings
from shardline.kernels.ops import Ops
from shardline.kernels.platform import Platform
from shardline.models.defaults import context_length, loads_mtp_head, model_dtype, plan_shards
from shardline.models.offload import Offload
from shardline.models.spec import ModelSpec
from shardline.worker.collectives import Group
from shardline.worker.collectives.subgroup import Subgroup
from shardline.worker.layers.context import BuildContext
from shardline.worker.layers.decoder import Decoder
from shardline.worker.layers.offload import ExpertPools
from shardline.worker.layers.rope import build_rope
from shardline.worker.layers.split_cache import SplitCache
from shardline.worker.loading.weights import Weights


def assemble(
    settings: Settings,
    spec: ModelSpec,
    index: int,
    group: Group,
    ops: Ops,
    platform: Platform,
    device: torch.device,
    inventory: Inventory,
    offload: Offload | None = None,
) -> tuple[Decoder, BuildContext]:
    """On the meta device this takes no memory, which is how a model is sized and its matmuls are listed."""
    dtype = getattr(torch, model_dtype(settings, spec, platform))
    weights = Weights(device, dtype, inventory, getattr(torch, platform.fp8_dtype))
    fp8_cache, drafts = settings.kv_cache_dtype != "auto", loads_mtp_head(settings)
    # Arithmetic on meta tensors would import torch's compiler, which takes seconds.
    positions, place = (0, torch.device("cpu")) if device.type == "meta" else (context_length(settings, spec), device)
    rope = cache(partial(build_rope, positions=positions, device=place))
    build = BuildContext(spec, plan_shards(settings, spec)[index], group, ops, weights, rope, fp8_cache, drafts)
    if offload and offload.pools:
        build = replace(build, expert_pools=ExpertPools(offload, spec, ops, weights))
    if (shard := build.shard).cache_ranks > 1:
        build = replace(build, split_cache=SplitCache(ops, Subgroup(shard.cache_ranks), shard))
    return Decoder(build), build
