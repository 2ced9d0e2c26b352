"""The layers' views of one pool, for released models and for awkward shapes."""

import pytest
import torch

from shardline.checkpoint.inventory import Inventory
from shardline.config.settings import Settings
from shardline.kernels.layouts import StateCache
from shardline.kernels.ops import Ops
from shardline.kernels.platform import Platform
from shardline.models.cache_layout import lay_out_cache
from shardline.models.families import load_model_spec, parse_model_spec
from shardline.worker.assembly import assemble
from shardline.worker.collectives import Group
from shardline.worker.layers.cache_pool import CachePool
from tests.checkpoints import tiny_shape
from tests.configs import LLAMA
from tests.models.test_costs import RELEASED


@pytest.mark.parametrize("folder", RELEASED, ids=lambda folder: folder.name)
def test_no_group_of_a_released_model_wastes_a_quarter_of_its_blocks(folder):
    spec = load_model_spec(folder, {})
    for ranks, cache_bytes in ((1, 2), (2, 1), (8, 2)):
        layout, scope = lay_out_cache(spec, ranks, False, spec.max_context, 64, cache_bytes, 2), spec.shards(ranks)[0]
        (block_bytes, _, state), windows, mixers = (
            layout.ranks[0],
            layout.groups.windows,
            [x.mixer for x in spec.layers],
        )
        for window in set(windows):
            own = [mixer for mixer, table in zip(mixers, layout.tables, strict=True) if windows[table] == window]
            used = 64 * sum(mixer.cache(spec.scope(scope)).bytes(cache_bytes, 2) for mixer in own)
            assert 0.75 < used / (windows.count(window) * block_bytes) <= 1
        if state:
            used = sum(mixer.state_bytes(spec.scope(scope)) for mixer in mixers if not any(mixer.cache(spec.scope())))
            assert 0.75 < used / (layout.groups.state_blocks * block_bytes) <= 1


def test_a_window_that_covers_the_context_needs_no_group():
    spec = parse_model_spec(LLAMA | {"architectures": None, "model_type": "mistral", "sliding_window": 100})
    assert [lay_out_cache(spec, 1, False, context, 16, 2, 2).groups.windows for context in (100, 101)] == [(0,), (100,)]


@pytest.mark.parametrize("family", ["gemma4_text", "gpt_oss", "qwen3_next"])
@pytest.mark.parametrize(("ranks", "cache_dtype"), [(1, "auto"), (4, "fp8"), (7, "auto")])
def test_layers_of_one_table_do_not_overlap_and_a_state_fits_its_blocks(family, ranks, cache_dtype):
    spec = parse_model_spec(tiny_shape(family) | {"model_type": family})
    settings = Settings("", tensor_parallel_size=ranks, kv_cache_dtype=cache_dtype)
    for rank in range(ranks):
        place = (Group(rank, ranks), Ops(), Platform("nvidia", "H100", 90), torch.device("meta"), Inventory(None, None))
        pool = CachePool(*assemble(settings, spec, rank, *place), 64, 16)
        pool.allocate(1)
        ends = dict.fromkeys(pool.layout.tables, 0)
        for cache, table in zip(pool.caches, pool.layout.tables, strict=True):
            if isinstance(cache, StateCache):
                rows = cache.first_row + pool.layout.ranks[rank].state.rows
                assert rows <= cache.block_rows * pool.layout.groups.state_blocks and cache.block_rows
                continue
            for pages in cache[:2]:
                assert pages.stride(0) * pages.itemsize == pool.block_bytes
                assert pages.stride(0) % pages.stride(1) == pages.storage_offset() % pages.stride(1) == 0
                assert ends[table] <= pages.storage_offset() * pages.itemsize
                ends[table] = (pages.storage_offset() + pages.numel()) * pages.itemsize
        assert max(ends.values()) <= pool.block_bytes
