"""How fast a layout could be: the roofline, what its collectives add, and what to expect."""

from dataclasses import dataclass

from shardline.planning.memory import Layout
from shardline.planning.step_time import Detail, estimate
from shardline.planning.workloads import WORKLOADS

_PLANNED = ("chat", "prefill", "batch64")


@dataclass(frozen=True)
class Speed:
    workload: str  # As `shardline bench` names it.
    unit: str
    floor: float
    with_collectives: float
    predicted: float


def find_speeds(layout: Layout) -> list[Speed]:
    """The speed of each workload that fits the KV cache. Empty for a card whose peak rates are unknown."""
    return [speed for name in _PLANNED if (speed := _speed(layout, name))]


def _speed(layout: Layout, name: str) -> Speed | None:
    if layout.spec.encoder or (layout.spec.pooler and name != "prefill"):
        return None
    workload, card = WORKLOADS[name], layout.card
    blocks = sum(layout.groups.blocks_for(sum(shape), layout.settings.block_size) for shape in workload.shapes)
    has_room = workload.context <= layout.longest_context and blocks <= layout.blocks
    if not (has_room and len(workload.shapes) <= layout.settings.max_num_seqs and card.bytes_per_second and card.flops):
        return None
    return Speed(name, workload.unit, *(estimate(layout, workload, detail) for detail in Detail))
