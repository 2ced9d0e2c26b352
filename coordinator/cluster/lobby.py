"""Ranks that have joined and have no gang yet."""

import logging
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from shardline.coordinator.cluster.faults import GangError, name_workers
from shardline.coordinator.cluster.port import Member
from shardline.coordinator.cluster.restarts import RestartGroup, Restarts, restart_group_of
from shardline.system.ports import host_of, is_loopback
from shardline.v1.worker_pb2 import CoordinatorMessage, Model, Peer, Ping, Prepared, WorkerMessage

log = logging.getLogger(__name__)

_REUNION_SECONDS = 20  # For the rest of a gang that has kept its weights to come back too.
_SILENT_SECONDS = 3  # Such a rank may be frozen, and would hold up the gang that took it.
_PONG_SECONDS = 1.0  # How long a Pong shows that its rank is awake.


@dataclass
class Offer:
    """The model, and how to know its checkpoint."""

    model: Model
    config_digest: str
    weights_digest: str | None  # None where the coordinator has no weights: the first rank's then stands.
    stamps: dict[str, str] = field(default_factory=dict)  # By supervisor, its first accepted files_stamp.
    draft_digest: str | None = None  # The first rank's.


class Lobby:
    def __init__(
        self,
        gang_size: int,
        restarts: Restarts,
        on_change: Callable[[], None],
        on_refusal: Callable[[Member, GangError], None],
    ) -> None:
        self._gang_size, self._restarts = gang_size, restarts
        self._on_change, self._on_refusal = on_change, on_refusal
        self._offer: Offer | None = None
        self._joined_at: dict[Member, float] = {}

    def __len__(self) -> int:
        return len(self._joined_at)

    def __iter__(self) -> Iterator[Member]:
        return iter(list(self._joined_at))

    def open(self, offer: Offer) -> None:
        self._offer = offer
        for member in self:
            self._brief(member, offer)
        self._on_change()

    def admit(self, member: Member) -> None:
        member.listener, hello = self, member.hello
        for other in self:  # Over a cut link, the end of its last stream may not have arrived.
            if (other.hello.supervisor, other.hello.slot) == (hello.supervisor, hello.slot):
                self._dismiss(other)
        if reason := self._restarts.refusal(restart_group_of(hello, self._gang_size)):
            member.refuse(reason)
            return
        self._joined_at[member] = time.monotonic()
        if hello.slots > self._gang_size and hello.slots % self._gang_size:
            usable = hello.slots - hello.slots % self._gang_size
            reason = f"It has {hello.slots} ranks, and a gang has {self._gang_size}. Pass --ranks {usable}."
            self._refuse(member, GangError(reason))
        elif self._offer:
            self._brief(member, self._offer)
            self._on_change()

    def hear(self, member: Member, message: WorkerMessage) -> None:
        if member not in self._joined_at:
            return
        member.heard_at = time.monotonic()
        match message.WhichOneof("kind"):
            case "prepared":
                if mismatch := self._mismatch(member, message.prepared):
                    self._refuse(member, GangError(mismatch))
                else:
                    member.prepared = message.prepared
                    self._on_change()
            case "failure":
                text, trace = message.failure.message, message.failure.traceback
                who = f"{name_workers([member.hello.slot], [])} failed: " if trace else ""
                self._refuse(member, GangError(who + text, trace))
            case "pong":
                member.pong_at = member.heard_at
                self._on_change()
            case "leave":
                self._dismiss(member)

    def part(self, member: Member) -> None:
        self._joined_at.pop(member, None)

    def take_gang(self) -> list[Member] | None:
        """Ranks that can form a gang now, in rank order."""
        members = self._reunited() or self._assembled()
        for member in members or ():
            del self._joined_at[member]
        return members

    def give_up(self, groups: set[RestartGroup], reason: str) -> None:
        """Refuse their ranks, now and later. A dead rank's successor can have joined before the loss is known."""
        self._restarts.give_up(groups, reason)
        for member in self:
            if restart_group_of(member.hello, self._gang_size) in groups:
                self.part(member)
                member.refuse(reason)

    def _brief(self, member: Member, offer: Offer) -> None:
        holding = member.hello.holding
        if not member.hello.HasField("holding"):
            member.send(CoordinatorMessage(model=offer.model))
        elif holding.model == offer.model and not self._mismatch(member, holding.prepared):
            member.prepared = holding.prepared
        else:
            if not member.hello.slot:
                log.info("The worker %s holds another model, or has other flags. It starts again.", member.hello.name)
            self._dismiss(member)

    def _mismatch(self, member: Member, prepared: Prepared) -> str | None:
        offer = self._offer
        assert offer is not None
        fix = f"Give it the same files as {offer.model.model}."
        if prepared.config_digest != offer.config_digest:
            return f"It has another checkpoint: its config.json differs from the coordinator's. {fix}"
        if offer.weights_digest is None:
            offer.weights_digest = prepared.weights_digest
        if prepared.weights_digest != offer.weights_digest:
            return f"It has another checkpoint: its weights differ from the cluster's. {fix}"
        if offer.draft_digest is None:
            offer.draft_digest = prepared.draft_digest
        if prepared.draft_digest != offer.draft_digest:
            return "It has another draft model than the cluster's. Give all workers the same files."
        if prepared.files_stamp != offer.stamps.setdefault(member.hello.supervisor, prepared.files_stamp):
            return "Its weight files were modified after it first read them. To serve them as they are now, restart."
        return None

    def _reunited(self) -> list[Member] | None:
        gangs: defaultdict[str, list[Member]] = defaultdict(list)
        for member in self:
            if member.prepared and member.hello.HasField("holding"):
                gangs[member.hello.holding.setup.gang_id].append(member)
        for members in gangs.values():
            since = self._joined_at[members[-1]]
            if len(members) == self._gang_size:
                if _have_answered(members):
                    return sorted(members, key=lambda member: member.hello.holding.setup.rank)
                since = max(since, min(member.heard_at for member in members))
            if time.monotonic() - since > _REUNION_SECONDS:
                for member in members:
                    self._dismiss(member)
        return None

    def _assembled(self) -> list[Member] | None:
        """A worker's ranks stay together, since they share its fast links."""
        groups: defaultdict[RestartGroup, list[Member]] = defaultdict(list)
        for member in sorted(self, key=lambda member: (member.hello.name, member.hello.supervisor, member.hello.slot)):
            is_awake = time.monotonic() - member.heard_at < _SILENT_SECONDS
            if member.prepared and is_awake and not member.hello.HasField("holding"):
                groups[restart_group_of(member.hello, self._gang_size)].append(member)
        pools: defaultdict[tuple[str, str], list[list[Member]]] = defaultdict(list)
        for group, members in groups.items():
            first = members[0]
            assert first.prepared is not None
            if len(members) == min(first.hello.slots, self._gang_size) and self._restarts.may_form(group):
                pools[first.hello.label, first.prepared.kind].append(members)
        for pool in pools.values():
            chosen = subset_summing_to([len(members) for members in pool], self._gang_size)
            members = [member for index in chosen for member in pool[index]]
            if members and self._can_meet(members) and _have_answered(members):
                _introduce(members)
                return members
        return None

    def _can_meet(self, members: list[Member]) -> bool:
        prepared = {member: member.prepared for member in members if member.prepared}
        if len({each.host for each in prepared.values()}) == 1:
            return True
        hidden = [member for member, each in prepared.items() if is_loopback(host_of(each.rendezvous))]
        for member in hidden:
            reason = (
                "It reaches the coordinator over loopback, so its address is of no use to the gang's other hosts. "
                "Pass --advertise-address, with one that they can reach."
            )
            self._refuse(member, GangError(reason))
        return not hidden

    def _dismiss(self, member: Member) -> None:
        self.part(member)
        member.dismiss()

    def _refuse(self, member: Member, error: GangError) -> None:
        """The rest of its restart group is of no use without it."""
        if member not in self._joined_at:
            return
        self.give_up({restart_group_of(member.hello, self._gang_size)}, str(error))
        self._on_refusal(member, error)


def _have_answered(members: list[Member]) -> bool:
    """Whether all have just answered a Ping. Sends one to those that have not."""
    for member in members:
        if member.pong_at is not None and time.monotonic() - member.pong_at > _PONG_SECONDS:
            member.pong_at = None
            member.send(CoordinatorMessage(ping=Ping()))
    return all(member.pong_at is not None for member in members)


def _introduce(members: list[Member]) -> None:
    peers = {
        member.hello.supervisor: Peer(name=member.hello.name, address=member.prepared.rendezvous)
        for member in members
        if member.prepared and not is_loopback(host_of(member.prepared.rendezvous))
    }
    for member in members:
        for supervisor, peer in peers.items():
            if supervisor != member.hello.supervisor:
                member.send(CoordinatorMessage(peer=peer))


def subset_summing_to(sizes: Sequence[int], total: int) -> list[int]:
    """The indices of the earliest sizes that add up to `total` exactly, or none."""
    reached: dict[int, list[int]] = {0: []}
    for index, size in enumerate(sizes):
        for subtotal, indices in list(reached.items()):
            if subtotal + size <= total:
                reached.setdefault(subtotal + size, [*indices, index])
        if total in reached:
            return reached[total]
    return []
