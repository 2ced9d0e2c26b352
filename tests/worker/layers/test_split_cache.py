"""An MLA cache that ranks split by position."""

import pytest

from shardline.worker.layers import split_cache
from tests.checkpoints import TINY_LATENTS, save_random_checkpoint
from tests.e2e.reference import LOGPROB_TOLERANCE
from tests.serving import full
from tests.worker.threaded_gang import ThreadedGang, expected_logprobs

SHARED_TOP_K = {"indexer_types": ["full", "shared", "full"]}


@pytest.mark.parametrize(
    ("family", "config", "ranks", "options"),
    [
        ("glm_moe_dsa", SHARED_TOP_K, 4, {}),  # Four hold unequal numbers of heads.
        full("glm_moe_dsa", {}, 4, {"cache_ranks": 2, "offloaded": 0.3}),
        *(full(family, {}, ranks, {}) for family in TINY_LATENTS for ranks in (2, 3, 4)),
    ],
)
def test_it_matches_transformers(tmp_path, monkeypatch, family, config, ranks, options):
    monkeypatch.setattr(split_cache, "SPLIT_TOKENS_AT_ONCE", 16)
    folder = save_random_checkpoint(tmp_path, family, **config)
    gang = ThreadedGang(folder, ranks, **{"cache_ranks": ranks} | options)
    assert (gang.logprobs(chunk=23) - expected_logprobs(folder)).abs().max() <= LOGPROB_TOLERANCE
