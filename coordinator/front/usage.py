"""Telling the coordinator what each tenant has used. Only a front knows it: a stop string drops drawn tokens."""

import asyncio
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping

from shardline.coordinator.engine.ledger import Usage
from shardline.coordinator.front.reply import Reply

_REPORT_SECONDS = 0.5  # A long reply counts against its tenant's limit while it runs.


class UsageMeter:
    def __init__(self, send: Callable[[Mapping[str, Usage]], None]) -> None:
        self._send = send
        self._open: dict[Reply, tuple[str, Counter[str]]] = {}  # Each one's tenant, and what has been reported of it.
        self._timer: asyncio.TimerHandle | None = None

    def open(self, reply: Reply, tenant: str) -> None:
        self._open[reply] = tenant, Counter()
        self._timer = self._timer or asyncio.get_running_loop().call_later(_REPORT_SECONDS, self._report_all)

    def close(self, reply: Reply) -> None:
        self._report([reply])
        del self._open[reply]

    def _report_all(self) -> None:
        self._report(self._open)
        self._timer = asyncio.get_running_loop().call_later(_REPORT_SECONDS, self._report_all) if self._open else None

    def _report(self, replies: Iterable[Reply]) -> None:
        news = defaultdict[str, Counter[str]](Counter)
        for reply in replies:
            if not reply.first_token_at:  # A request that leaves from the queue has used nothing.
                continue
            tenant, reported = self._open[reply]
            for name, tokens in (
                ("prompt_tokens", reply.prompt_tokens),
                ("cached_tokens", reply.cached_tokens),
                ("generation_tokens", reply.completion_tokens),
            ):
                news[tenant][name] += tokens - reported[name]
                reported[name] = tokens
        if news:
            self._send(news)
