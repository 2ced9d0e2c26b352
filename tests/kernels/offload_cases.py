import torch

from shardline.kernels.layouts import ExpertCache
from tests.kernels.cases import DEVICE, ON_GPU

FIRST_SLOT = 3  # Earlier ones are another layer's.


def random_expert_cache(places, cached, widths=((4112, torch.int32), (1, torch.int32), (7, torch.uint8))):
    """The rank holds every other expert, and the first of them are cached."""
    generator = torch.Generator().manual_seed(0)
    stacks = [torch.randint(255, (places, width), dtype=dtype, generator=generator) for width, dtype in widths]
    pools = [stack.new_zeros(FIRST_SLOT + places, stack.shape[1], device=DEVICE) for stack in stacks]
    for stack, pool in zip(stacks, pools, strict=True):
        pool[FIRST_SLOT : FIRST_SLOT + cached] = stack[:cached]
    place = torch.arange(places, dtype=torch.int32, device=DEVICE)
    return ExpertCache(
        tuple(stack.pin_memory() if ON_GPU else stack for stack in stacks),
        tuple(pools),
        experts=2 * place + 1,
        slots=torch.where(place < cached, FIRST_SLOT + place, -1),
        last_used=torch.zeros_like(place, dtype=torch.int64),
        staging=FIRST_SLOT + cached,
        held=place.new_full((2 * places,), -1),
        misses=place.new_zeros(1 + 2 * places),
        fetched=place.new_zeros(1, dtype=torch.int64),
    )
