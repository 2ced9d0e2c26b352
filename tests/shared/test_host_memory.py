from types import SimpleNamespace

import psutil
import pytest

from shardline.errors import ConfigError
from shardline.models.host_cache import default_bytes
from shardline.system.host_memory import GIB, HostBudget


def test_ranks_share_a_host_and_leave_some_of_it():
    assert [HostBudget(ranks, 200 * GIB).left // GIB for ranks in (1, 2, 8, 64)] == [177, 87, 19, 0]


def test_what_one_use_takes_is_not_left_for_the_next():
    budget = HostBudget(2, 200 * GIB)
    budget.take(80 * GIB, "The experts", "")
    with pytest.raises(ConfigError, match=r"The cache would pin 8.0 GiB .* only 7.0 GiB of the 200 GiB here. Less."):
        budget.take(8 * GIB, "The cache", "Less.")


def test_the_default_kv_cache_leaves_other_gpus_their_share_of_the_machine_but_not_of_a_container(monkeypatch):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=1600 * GIB))
    cases = [(1600, 1), (1600, 8), (100, 8)]
    assert [default_bytes(HostBudget(1, total * GIB), gpus) // GIB for total, gpus in cases] == [718, 88, 43]
