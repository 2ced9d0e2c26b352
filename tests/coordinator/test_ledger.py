"""Tenants' limits, on a clock that the test moves."""

import pytest

from shardline.config.tenants import Tenant
from shardline.coordinator.engine.ledger import Ledger
from shardline.errors import InvalidRequestError, RateLimitError


class Rig:
    def __init__(self, **limits):
        self.now = 1000.0
        self.ledger = Ledger([Tenant("a", **limits)], lambda: self.now)

    def wait_for(self, choices=1, in_flight=0) -> int:
        try:
            self.ledger.check("a", choices, lambda: in_flight)
        except RateLimitError as refusal:
            return refusal.retry_after
        return 0


def test_a_client_that_obeys_retry_after_is_never_refused_twice_and_gets_its_rate():
    rig, tokens = Rig(max_tokens_per_minute=600), 0
    rig.now += 3600  # Idle time saves up only a minute's worth.
    end = rig.now + 600
    while rig.now < end:
        if seconds := rig.wait_for():
            rig.now += seconds - 1
            assert rig.wait_for() == 1
            rig.now += 1
        assert rig.wait_for() == 0
        rig.ledger.admit("a", 30)
        rig.ledger.record({"a": {"prompt_tokens": 30, "generation_tokens": 40}})
        tokens += 70
    assert 6600 <= tokens <= 6600 + 2 * 70


def test_a_reload_changes_the_rate_and_forgives_no_debt():
    rig = Rig()
    rig.ledger.admit("a", 10**6)  # With no limit, there is none.
    rig.ledger.configure([Tenant("a", max_tokens_per_minute=60)])
    assert rig.wait_for() == 0
    rig.ledger.admit("a", 159)
    assert rig.wait_for() == 100
    rig.ledger.configure([Tenant("a", max_tokens_per_minute=120)])
    assert rig.wait_for() == 50
    rig.ledger.configure([Tenant("a")])
    assert rig.wait_for() == 0


def test_each_choice_is_a_request_in_flight():
    rig = Rig(max_requests_in_flight=4)
    assert [rig.wait_for(1, 3), rig.wait_for(1, 4), rig.wait_for(4, 0), rig.wait_for(2, 3)] == [0, 1, 0, 1]
    with pytest.raises(InvalidRequestError, match="5 choices"):
        rig.wait_for(5)
    assert rig.ledger.totals() == {"a": {"refused_in_flight": 2}}
