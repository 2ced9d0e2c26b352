"""Each tenant's usage and limits. The coordinator holds them, so that they count over all fronts."""

import math
import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field

from shardline.config.tenants import Tenant
from shardline.errors import InvalidRequestError, RateLimitError

Usage = Mapping[str, int]  # By the names of front/usage.py, and those of the two kinds of refusal.


@dataclass(slots=True)
class _Account:
    tenant: Tenant
    usage: Counter[str] = field(default_factory=Counter)
    # A token bucket that holds a minute's worth. A reply's length is not known ahead, so it may go into debt.
    balance: float = math.inf
    filled_at: float = 0.0


class Ledger:
    """A tenant that is removed keeps its account: its requests may still run, and its usage is yet to be scraped."""

    def __init__(self, tenants: Iterable[Tenant], clock: Callable[[], float] = time.monotonic) -> None:
        self._accounts: dict[str, _Account] = {}
        self._clock = clock
        self.configure(tenants)

    def configure(self, tenants: Iterable[Tenant]) -> None:
        for tenant in tenants:
            self._accounts.setdefault(tenant.name, _Account(tenant))
            self._refilled(tenant.name).tenant = tenant

    def check(self, name: str, choices: int, count_in_flight: Callable[[], int]) -> None:
        """Raises RateLimitError, or InvalidRequestError if no wait would help."""
        account = self._refilled(name)
        if most := account.tenant.max_requests_in_flight:
            limit = f"The limit of tenant {name} is {most} in flight."
            if choices > most:
                raise InvalidRequestError(f"The request has {choices} choices. {limit} Ask for fewer.", "n")
            if count_in_flight() + choices > most:
                account.usage["refused_in_flight"] += 1
                raise RateLimitError(f"Too many requests. {limit} Retry when one has ended.", 1)
        if (rate := account.tenant.max_tokens_per_minute) and account.balance < 1:
            account.usage["refused_tokens"] += 1
            seconds = math.ceil((1 - account.balance) * 60 / rate)
            raise RateLimitError(f"Tenant {name} has used its {rate} tokens a minute. Retry in {seconds} s.", seconds)

    def admit(self, name: str, prompt_tokens: int) -> None:
        """Prompts are charged at once, so that a burst of them cannot pass the limit."""
        account = self._refilled(name)
        account.balance -= prompt_tokens
        account.usage["requests"] += 1

    def record(self, usages: Mapping[str, Usage]) -> None:
        for name, usage in usages.items():
            account = self._refilled(name)
            account.balance -= usage.get("generation_tokens", 0)
            account.usage.update(usage)

    def totals(self) -> dict[str, Counter[str]]:
        return {name: account.usage.copy() for name, account in self._accounts.items()}

    def _refilled(self, name: str) -> _Account:
        account, now = self._accounts[name], self._clock()
        rate = account.tenant.max_tokens_per_minute
        account.balance = min(rate, account.balance + (now - account.filled_at) * rate / 60) if rate else math.inf
        account.filled_at = now
        return account
