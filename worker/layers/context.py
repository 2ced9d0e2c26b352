"""What layers are built from."""

from collections.abc import Callable
from dataclasses import dataclass

from shardline.kernels.layouts import Rope
from shardline.kernels.ops import Ops
from shardline.models.rope import RopeSpec
from shardline.models.sharding import Shard
from shardline.models.spec import ModelSpec
from shardline.worker.collectives import Group
from shardline.worker.layers.offload import ExpertPools
from shardline.worker.layers.split_cache import SplitCache
from shardline.worker.loading.weights import Weights


@dataclass(frozen=True)
class BuildContext:
    spec: ModelSpec
    shard: Shard
    group: Group
    ops: Ops
    weights: Weights
    rope: Callable[[RopeSpec], Rope]  # Layers with equal specs get the same table.
    fp8_cache: bool = False
    drafts: bool = False  # Build the checkpoint's multi-token-prediction head too.
    expert_pools: ExpertPools | None = None
    split_cache: SplitCache | None = None  # If the shard's `cache_ranks` are several.
