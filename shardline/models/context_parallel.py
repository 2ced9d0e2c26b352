"""Decode context parallelism (DCP): how many ranks split an MLA cache by position."""

from shardline.config.settings import Settings
from shardline.errors import ConfigError
from shardline.models.mla import Mla
from shardline.models.spec import ModelSpec

FLAG = "--decode-context-parallel-size"


def cache_ranks(settings: Settings, spec: ModelSpec) -> int:
    asked, ranks = settings.decode_context_parallel_size, settings.tensor_parallel_size
    if asked is None or asked == 1:
        return 1
    most = most_cache_ranks(settings, spec)
    if not asked:
        return most
    if not spec.has(Mla):
        raise ConfigError(
            f"{FLAG} splits an MLA cache, and this model has none. Leave it out: -tp already splits its KV heads."
        )
    if ranks % asked or asked > most:
        raise ConfigError(
            f"{FLAG} is {asked}. It must divide --tensor-parallel-size ({ranks}) and be at most --block-size "
            f"({settings.block_size}), and every rank needs a head. Use {most}."
        )
    return asked


def most_cache_ranks(settings: Settings, spec: ModelSpec) -> int:
    ranks = settings.tensor_parallel_size
    if ranks > min((each.heads for each in spec.sublayers if isinstance(each, Mla)), default=0):
        return 1
    return max(count for count in range(1, settings.block_size + 1) if ranks % count == 0)
