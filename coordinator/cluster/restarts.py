"""Back-off and a limit for forming gangs again.

The record is a squad's: the ranks of one supervisor that go into a gang together. It outlasts their processes, and a
`shardline worker` that is started again has a clean one.
"""

import time
from collections.abc import Iterable
from dataclasses import dataclass

from shardline.v1.worker_pb2 import Hello

Squad = tuple[str, int]

_LONGEST_BACK_OFF_SECONDS = 30
_KEPT_SQUADS = 4096


def squad_of(hello: Hello, gang_size: int) -> Squad:
    return hello.supervisor, hello.slot // gang_size


@dataclass
class _Record:
    losses: int = 0  # In a row.
    lost_at: float | None = None  # None while it is in a gang.
    refusal: str | None = None


class Restarts:
    def __init__(self) -> None:
        self._records: dict[Squad, _Record] = {}

    def record_loss(self, squads: Iterable[Squad], had_worked: bool) -> int:
        """Returns how many losses in a row this makes."""
        records = [self._record(squad) for squad in squads]
        losses = 1 if had_worked else 1 + max(record.losses for record in records)
        for record in records:
            record.losses, record.lost_at = losses, time.monotonic()
        return losses

    def has_losses(self, squads: Iterable[Squad]) -> bool:
        return any(self._record(squad).losses for squad in squads)

    def record_forming(self, squads: Iterable[Squad]) -> None:
        for squad in squads:
            self._record(squad).lost_at = None

    def give_up(self, squads: Iterable[Squad], reason: str) -> None:
        for squad in squads:
            self._record(squad).refusal = reason

    def refusal(self, squad: Squad) -> str | None:
        return self._records.get(squad, _Record()).refusal

    def may_form(self, squad: Squad) -> bool:
        record = self._records.get(squad, _Record())
        return record.lost_at is None or time.monotonic() - record.lost_at >= back_off_seconds(record.losses)

    def any_expected(self, within_seconds: float) -> bool:
        """Whether a lost squad may yet come back."""
        since = time.monotonic() - within_seconds
        return any(not each.refusal and each.lost_at and each.lost_at > since for each in self._records.values())

    def _record(self, squad: Squad) -> _Record:
        record = self._records[squad] = self._records.pop(squad, _Record())
        if len(self._records) > _KEPT_SQUADS:
            del self._records[next(iter(self._records))]
        return record


def back_off_seconds(losses: int) -> float:
    return 0 if losses < 2 else min(_LONGEST_BACK_OFF_SECONDS, 1 << (losses - 2))
