"""One rank's fault soon fails all the others. This picks the root cause among them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import IntEnum

from shardline.errors import UnavailableError


class Evidence(IntEnum):
    """What shows that a rank is at fault, the most telling first."""

    REPORTED = 1  # It sent a Failure of its own.
    DIED = 2
    STALLED = 3
    DISCONNECTED = 4
    SECONDARY = 5  # It reported that a collective failed.


@dataclass(frozen=True)
class Fault:
    rank: int
    evidence: Evidence
    message: str  # A sentence if the rank wrote it; otherwise what follows "Worker N".
    traceback: str = ""


class GangError(UnavailableError):
    """The gang is lost. `traceback` is a worker's, and is empty unless the error was unexpected."""

    def __init__(self, message: str, traceback: str = "", reported: bool = False, who: str = "") -> None:
        super().__init__(f"{who} {message}" if who else message)
        self.cause = message  # Without `who`: which ranks get to report a shared failure is a matter of timing.
        self.traceback = traceback
        self.reported = reported  # By a rank, about itself: not a death, a stall or a broken link.


def root_cause(faults: Iterable[Fault], names: Sequence[str]) -> GangError:
    """`faults` come in the order in which they were noticed. `names` has each rank's worker's, or "" for our own."""
    by_rank: dict[int, Fault] = {}
    for fault in faults:
        known = by_rank.get(fault.rank)
        # A rank's own words stand, since it exits after saying them.
        if known is None or (not _is_own_report(known) and _explains_more(fault, known)):
            by_rank[fault.rank] = fault
    cause = min(by_rank.values(), key=lambda fault: max(fault.evidence, Evidence.DIED))
    if not _is_own_report(cause):
        return GangError(cause.message, who=name_workers([cause.rank], [names[cause.rank]]))
    reported = cause.evidence == Evidence.REPORTED
    alike = sorted(rank for rank, fault in by_rank.items() if fault.message == cause.message)
    if len(alike) == len(names) and not cause.traceback and not any(names):
        return GangError(cause.message, reported=reported)  # About the model or the flags, not about any one rank.
    who = name_workers(alike, [names[rank] for rank in alike])
    return GangError(f"failed: {cause.message}", cause.traceback, reported, who)


def name_workers(ranks: Sequence[int], names: Iterable[str]) -> str:
    hosts = ", ".join(dict.fromkeys(filter(None, names)))
    return f"Worker{'s' if len(ranks) > 1 else ''} {', '.join(map(str, ranks))}{f' on {hosts}' if hosts else ''}"


def _is_own_report(fault: Fault) -> bool:
    return fault.evidence in (Evidence.REPORTED, Evidence.SECONDARY)


def _explains_more(fault: Fault, known: Fault) -> bool:
    return _is_own_report(fault) or fault.evidence < known.evidence
