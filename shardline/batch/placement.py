"""How gangs lie on a cluster's nodes. Arithmetic only."""

from collections.abc import Sequence


def gang_shapes(node_sizes: Sequence[int], ranks: int, replicas: int, stages: int = 1) -> list[list[int]]:
    """For each replica, how many of its ranks share each node. A node's size is its GPUs, or else its CPUs.

    Gangs span as few nodes as they can, and whole gangs are placed first. What no node has room for is shaped for
    more nodes like the largest, which an autoscaler may add. A pipeline stage stays on one node, if all of them can.
    """
    stage = ranks // stages
    whole = [size // stage for size in node_sizes]
    if stages > 1 and any(whole) and sum(whole) >= min(stages * replicas, sum(node_sizes) // stage):
        return [[stage * count for count in shape] for shape in gang_shapes(whole, stages, replicas)]
    free, shapes = sorted(node_sizes), []
    new_node = max(node_sizes, default=0) or ranks
    for _ in range(replicas):
        shape: list[int] = []
        while (left := ranks - sum(shape)) > 0:
            if not any(free):
                free.append(new_node)
            node = next((index for index, size in enumerate(free) if size >= left), len(free) - 1)
            shape.append(min(left, free[node]))
            free[node] -= shape[-1]
            free.sort()
        shapes.append(shape)
    return shapes
