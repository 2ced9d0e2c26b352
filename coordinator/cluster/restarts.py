"""Back-off and a limit for forming gangs again.

The record is kept for each restart group: the ranks of one supervisor that go into a gang together. It outlasts their
processes, and a `shardline worker` that is started again has a clean one.
"""

import time
from collections.abc import Iterable
from dataclasses import dataclass

from shardline.v1.worker_pb2 import Hello

RestartGroup = tuple[str, int]

_LONGEST_BACK_OFF_SECONDS = 30
_KEPT_GROUPS = 4096


def restart_group_of(hello: Hello, gang_size: int) -> RestartGroup:
    return hello.supervisor, hello.slot // gang_size


@dataclass
class _Record:
    losses: int = 0  # In a row.
    lost_at: float | None = None  # None while it is in a gang.
    refusal: str | None = None


class Restarts:
    def __init__(self) -> None:
        self._records: dict[RestartGroup, _Record] = {}

    def record_loss(self, groups: Iterable[RestartGroup], had_worked: bool) -> int:
        """Returns how many losses in a row this makes."""
        records = [self._record(group) for group in groups]
        losses = 1 if had_worked else 1 + max(record.losses for record in records)
        for record in records:
            record.losses, record.lost_at = losses, time.monotonic()
        return losses

    def has_losses(self, groups: Iterable[RestartGroup]) -> bool:
        return any(self._record(group).losses for group in groups)

    def record_forming(self, groups: Iterable[RestartGroup]) -> None:
        for group in groups:
            self._record(group).lost_at = None

    def give_up(self, groups: Iterable[RestartGroup], reason: str) -> None:
        for group in groups:
            self._record(group).refusal = reason

    def refusal(self, group: RestartGroup) -> str | None:
        return self._records.get(group, _Record()).refusal

    def may_form(self, group: RestartGroup) -> bool:
        record = self._records.get(group, _Record())
        return record.lost_at is None or time.monotonic() - record.lost_at >= back_off_seconds(record.losses)

    def any_expected(self, within_seconds: float) -> bool:
        """Whether a lost group may yet come back."""
        since = time.monotonic() - within_seconds
        return any(not each.refusal and each.lost_at and each.lost_at > since for each in self._records.values())

    def _record(self, group: RestartGroup) -> _Record:
        record = self._records[group] = self._records.pop(group, _Record())
        if len(self._records) > _KEPT_GROUPS:
            del self._records[next(iter(self._records))]
        return record


def back_off_seconds(losses: int) -> float:
    return 0 if losses < 2 else min(_LONGEST_BACK_OFF_SECONDS, 1 << (losses - 2))
