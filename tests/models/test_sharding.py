import pytest

from shardline.models.families import parse_model_spec
from shardline.models.sharding import ExpertShard, split
from tests.configs import BLOCK_FP8, LLAMA, QWEN3_MOE


@pytest.mark.parametrize(("heads", "kv_heads"), [(9, 3), (32, 8), (4, 4), (6, 1), (14, 2)])
def test_shards_cover_the_model_once_at_any_rank_count(heads, kv_heads):
    shape = {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "head_dim": 64, "vocab_size": 1001}
    spec = parse_model_spec(LLAMA | shape)
    for ranks in range(1, 20):
        shards = spec.shards(ranks)
        assert len(shards) == ranks
        held = [(shard.heads(heads, kv_heads)[0], shard.width(1536), shard.vocab) for shard in shards]
        for runs, size in zip(zip(*held, strict=True), (heads, 1536, 1001), strict=True):
            assert [index for run in runs for index in run] == [*range(size)]
        for queries, keys in (shard.heads(heads, kv_heads) for shard in shards):
            assert set(keys) == {head // (heads // kv_heads) for head in queries}


def test_cuts_are_aligned_unless_that_would_leave_a_rank_empty():
    assert split(1000, 3) == [range(384), range(384, 768), range(768, 1000)]
    assert all(split(200, 4))


@pytest.mark.parametrize(("ranks", "widths"), [(2, {384}), (4, {192}), (5, {160, 128}), (8, {96}), (32, {32, 0})])
def test_experts_are_sliced_evenly_where_fp8_scales_can_be_cut(ranks, widths):
    shards = [shard.experts(128, 768) for shard in parse_model_spec(QWEN3_MOE | BLOCK_FP8).shards(ranks)]
    assert {len(shard.width) for shard in shards} == widths
    assert [column for shard in shards for column in shard.width] == [*range(768)]
    assert {(shard.routed, shard.turn, shard.turns) for shard in shards} == {(range(128), 0, 1)}


@pytest.mark.parametrize(("placement", "second"), [("linear", range(15, 30)), ("round_robin", range(1, 72, 5))])
def test_whole_experts_are_each_on_one_rank(placement, second):
    shards = [shard.experts(72, 768) for shard in parse_model_spec(QWEN3_MOE).shards(5, placement)]
    assert sorted(expert for shard in shards for expert in shard.routed) == [*range(72)]
    assert [len(shard.routed) for shard in shards] == [15, 15, 14, 14, 14]
    assert shards[1] == ExpertShard(second, range(768), turn=1, turns=5)
