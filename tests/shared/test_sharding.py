import pytest

from shardline.model_spec import parse_model_spec
from shardline.sharding import plan_shards, split
from tests.configs import LLAMA


@pytest.mark.parametrize(("heads", "kv_heads"), [(9, 3), (32, 8), (4, 4), (6, 1), (14, 2)])
def test_shards_cover_the_model_once_at_any_rank_count(heads, kv_heads):
    shape = {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "head_dim": 64, "vocab_size": 1001}
    spec = parse_model_spec(LLAMA | shape)
    for ranks in range(1, 20):
        shards = plan_shards(spec, ranks)
        assert len(shards) == ranks
        for part in ("heads", "intermediate", "vocab"):
            assert [index for shard in shards for index in getattr(shard, part)] == [*range(getattr(spec, part))]
        for shard in shards:
            assert set(shard.kv_heads) == {head // (heads // kv_heads) for head in shard.heads}


def test_cuts_are_aligned_unless_that_would_leave_a_rank_empty():
    assert split(1000, 3) == [range(384), range(384, 768), range(768, 1000)]
    assert all(split(200, 4))
