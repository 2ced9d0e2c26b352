"""One rank's model, wired but not yet filled."""

import torch

from shardline.checkpoint.inventory import Inventory
from shardline.defaults import choose_dtype
from shardline.kernels.ops import Ops
from shardline.kernels.platform import Platform
from shardline.models.sharding import plan_shards
from shardline.models.spec import ModelSpec
from shardline.settings import Settings
from shardline.worker.collectives import Group
from shardline.worker.layers import Rank
from shardline.worker.layers.decoder import Llama
from shardline.worker.layers.rope import build_rope
from shardline.worker.loading.weights import Weights
from shardline.worker.models import build_model


def assemble(
    settings: Settings,
    spec: ModelSpec,
    index: int,
    group: Group,
    ops: Ops,
    platform: Platform,
    device: torch.device,
    inventory: Inventory,
) -> tuple[Llama, Rank]:
    """On the meta device this takes no memory, which is how a model is sized and its products are listed."""
    placement = settings.expert_placement_strategy if settings.enable_expert_parallel else None
    shard = plan_shards(spec, settings.tensor_parallel_size, placement)[index]
    dtype = getattr(torch, choose_dtype(settings.dtype, spec.dtype, platform))
    weights = Weights(device, dtype, inventory, getattr(torch, platform.fp8_dtype))
    fp8_cache, drafts = settings.kv_cache_dtype != "auto", bool(settings.speculation and settings.speculation.has_head)
    rank = Rank(spec, shard, group, ops, weights, fp8_cache, drafts)
    # Arithmetic on meta tensors would import torch's compiler, which takes seconds.
    rope_place = (
        (0, torch.device("cpu")) if device.type == "meta" else (settings.max_model_len or spec.max_context, device)
    )
    return build_model(rank, build_rope(spec.rope, spec.head_dim, *rope_place)), rank
