"""How many experts a rank offloads. That must be known before it loads and can measure, so it asks the planner."""

import math

from shardline.checkpoint.inventory import Inventory
from shardline.config.settings import Settings
from shardline.kernels.platform import Platform
from shardline.models.costs import total
from shardline.models.defaults import model_dtype, plan_shards
from shardline.models.moe import Moe
from shardline.models.offload import Offload, asked_bytes, expert_stacks, fit_offload, least_host_bytes
from shardline.models.spec import DTYPE_BYTES, ModelSpec
from shardline.planning.cards import Card
from shardline.planning.memory import Layout
from shardline.system.host_memory import HostBudget, free_host_bytes


class Offloading:
    """Create it before the gang connects, when none of its ranks has pinned memory yet."""

    def __init__(self, layout: Layout, rank: int, host: HostBudget) -> None:
        self._layout, self._rank, self._host, self.step_tokens = layout, rank, host, layout.step_tokens
        self._free_share = (free_host_bytes() - host.spare) // host.ranks

    def choose(self, inventory: Inventory) -> Offload:
        """For the experts as they are stored. It takes its host memory from the budget."""
        layout, host, asked = self._layout, self._host, self._layout.settings.cpu_offload_gb
        stacks = expert_stacks(layout.spec, layout.shards[self._rank], layout.value_bytes, layout.drafts, inventory)
        least, wanted = (asked_bytes(stacks, asked),) * 2 if asked else layout.bytes_to_offload[self._rank]
        if not layout.card.memory_bytes:  # On the CPU, all weights are in host memory anyway.
            return fit_offload(stacks, wanted, math.inf)
        if (needed := least_host_bytes(stacks, least)) is None:  # The check of the weights' size will say so.
            return Offload()
        offload = fit_offload(stacks, wanted, max(needed, min(host.left, self._free_share)))
        fix = "Lower --cpu-offload-gb" if asked else "The model fits only that way. Use more GPUs"
        host.take(offload.host_bytes, "Offloading experts", f"{fix}, or give the workers more memory.")
        return offload


def find_offloading(
    settings: Settings, spec: ModelSpec, platform: Platform, gpu_bytes: int | None, allowance: int, rank: int,
    host: HostBudget,
) -> Offloading | None:  # fmt: skip
    """None if the gang's experts all stay on their GPUs."""
    if settings.cpu_offload_gb == 0 or not spec.has(Moe):
        return None
    if settings.cpu_offload_gb is None:
        scope, value_bytes = (
            spec.scope(plan_shards(settings, spec)[0]),
            DTYPE_BYTES[model_dtype(settings, spec, platform)],
        )
        weights = total(spec, lambda each: each.weights_read(scope, 2**20)).bytes(value_bytes, value_bytes)
        if not gpu_bytes or weights < allowance / 2:  # Then it needs no plan.
            return None
    is_amd = platform.vendor == "amd"
    card = Card(platform.name, platform.capability, gpu_bytes or 0, vendor="amd" if is_amd else "nvidia")
    layout = Layout(settings, spec, card, host_bytes=host.total, allowance=allowance)
    is_wanted = settings.cpu_offload_gb or any(wanted for _, wanted in layout.bytes_to_offload)
    return Offloading(layout, rank, host) if is_wanted else None
