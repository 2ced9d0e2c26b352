"""Which ranks form a gang and which are refused, with no processes."""

import hashlib
import re
from pathlib import Path

import pytest

from shardline.contracts.worker import PROTOCOL
from shardline.coordinator.cluster import lobby as lobby_module
from shardline.coordinator.cluster.lobby import Lobby, Offer
from shardline.coordinator.cluster.port import Member
from shardline.coordinator.cluster.restarts import Restarts
from shardline.v1.worker_pb2 import CoordinatorMessage, Hello, Holding, Model, Prepared, Setup, WorkerMessage

MODEL = Model(model="/model", settings_json="{}")
PROTO = Path(__file__).parents[2] / "proto" / "shardline" / "v1" / "worker.proto"
# Add a line for each new PROTOCOL. Never change one.
PROTO_DIGESTS = {
    3: "b90caf41763c495f",
    4: "22abecb93e682090",
    5: "dd18919432024adb",
    6: "dff5d015e5bbc43a",
    7: "bb2fd8bb2df16daa",
    8: "99c8a1e61a3b08b4",
    9: "168f92ddfa53e622",
    10: "372a89dd46ea8d6b",
}


def test_a_change_to_the_messages_raises_the_protocol_version():
    code = "".join(re.sub("//.*", "", PROTO.read_text()).split())
    digest = hashlib.sha256(code.encode()).hexdigest()[:16]
    assert PROTO_DIGESTS.get(PROTOCOL) == digest, f"raise PROTOCOL, and add {digest} for it above"


def open_lobby(gang_size, weights="w"):
    lobby = Lobby(gang_size, Restarts(), lambda: None, lambda member, error: lobby.refusals.append(str(error)))
    lobby.refusals = []
    lobby.open(Offer(MODEL, "c", weights))
    return lobby


def prepared(name, **changes):
    fields = {"config_digest": "c", "weights_digest": "w", "kind": "cpu", "host": name}
    return Prepared(**fields | {"rendezvous": f"192.0.2.{ord(name)}:1"} | changes)


def join(lobby, name, slots=1, label="", **changes):
    members = [Member(Hello(name=name, supervisor=name, slot=slot, slots=slots, label=label)) for slot in range(slots)]
    for member in members:
        lobby.admit(member)
        lobby.hear(member, WorkerMessage(prepared=prepared(name, **changes)))
    return members


def rejoin(lobby, name, rank, model=MODEL, **changes):
    holding = Holding(model=model, prepared=prepared(name, **changes), setup=Setup(gang_id="old", rank=rank))
    lobby.admit(member := Member(Hello(name=name, supervisor=name, slots=1, holding=holding)))
    return member


def take_gang(lobby, frozen=()):
    """All but the frozen answer their pings."""
    while not (members := lobby.take_gang()):
        pinged = [member for member in lobby if member.pong_at is None and member not in frozen]
        if not pinged:
            break
        for member in pinged:
            lobby.hear(member, WorkerMessage(pong={}))
    return members


def mail(member):
    messages = [member.outbox.get_nowait() for _ in range(member.outbox.qsize())]
    return [message for message in messages if message != CoordinatorMessage(ping={})]


def is_dismissed(member):
    return [message and message.WhichOneof("kind") for message in mail(member)] == ["dismiss", None]


def test_whole_workers_add_up_to_a_gang_and_watch_each_other():
    lobby = open_lobby(4)
    a, _ = join(lobby, "a", 3), join(lobby, "b", 2)
    assert take_gang(lobby) is None
    c = join(lobby, "c", 1)
    assert take_gang(lobby) == a + c and len(lobby) == 2
    watched = [[message.peer.name for message in mail(member) if message.HasField("peer")] for member in a + c]
    assert watched == [["c"], ["c"], ["c"], ["a"]]


def test_a_large_worker_forms_gangs_alone():
    lobby = open_lobby(2)
    join(lobby, "a", 1)
    ranks = join(lobby, "b", 4, rendezvous="127.0.0.1:1")
    assert [take_gang(lobby) for _ in range(3)] == [ranks[:2], ranks[2:], None]


@pytest.mark.parametrize("difference", [{"label": "other"}, {"kind": "cuda"}])
def test_unlike_workers_do_not_mix(difference):
    lobby = open_lobby(2)
    join(lobby, "a")
    b = join(lobby, "b", **difference)
    assert take_gang(lobby) is None
    c = join(lobby, "c", **difference)
    assert take_gang(lobby) == b + c


@pytest.mark.parametrize(
    ("change", "reason"), [({"config_digest": "x"}, "config.json differs"), ({"weights_digest": "x"}, "weights differ")]
)
def test_another_checkpoint_is_refused_once_for_all_its_ranks(change, reason):
    lobby = open_lobby(2)
    for member in join(lobby, "a", 2, **change):
        assert reason in mail(member)[-1]
    assert len(lobby.refusals) == 1 and not len(lobby)


def test_a_restarted_rank_is_refused_if_its_own_hosts_files_were_modified():
    lobby = open_lobby(1)
    for name, stamp in [("a", "1"), ("b", "2"), ("a", "1")]:
        assert "were modified" not in str(mail(join(lobby, name, files_stamp=stamp)[0]))
    assert not lobby.refusals
    assert "were modified" in mail(join(lobby, "a", files_stamp="2")[0])[-1]


def test_all_workers_must_have_the_first_ones_draft_model():
    lobby = open_lobby(1)
    first = join(lobby, "a", draft_digest="x")
    assert "another draft model" in mail(join(lobby, "b", draft_digest="y")[0])[-1]
    assert take_gang(lobby) == first


def test_without_weights_at_the_coordinator_the_first_workers_stand():
    lobby = open_lobby(1, weights=None)
    first = join(lobby, "a", weights_digest="x")
    assert "weights differ" in mail(join(lobby, "b")[0])[-1]
    assert take_gang(lobby) == first


def test_a_loopback_address_is_refused_in_a_gang_of_several_hosts():
    lobby = open_lobby(2)
    (hidden,), b = join(lobby, "a", rendezvous="127.0.0.1:1"), join(lobby, "b")
    assert take_gang(lobby) is None and "--advertise-address" in mail(hidden)[-1]
    c = join(lobby, "c")
    assert take_gang(lobby) == b + c


def test_ranks_that_kept_their_weights_take_their_old_places():
    lobby = open_lobby(2)
    second = rejoin(lobby, "a", 1)
    join(lobby, "c")
    assert take_gang(lobby) is None
    first = rejoin(lobby, "b", 0)
    assert take_gang(lobby) == [first, second]


@pytest.mark.parametrize("change", [{"model": Model(model="/model", settings_json="1")}, {"weights_digest": "x"}])
def test_ranks_that_kept_something_else_start_again(change):
    assert is_dismissed(rejoin(open_lobby(1), "a", 0, **change))


def test_a_silent_rank_is_passed_over_until_it_is_heard_again():
    lobby = open_lobby(2)
    (frozen,) = join(lobby, "a")
    frozen.heard_at -= 10
    awake = join(lobby, "b") + join(lobby, "c")
    assert take_gang(lobby) == awake
    (last,) = join(lobby, "d")
    assert take_gang(lobby) is None
    lobby.hear(frozen, WorkerMessage(heartbeat={}))
    assert take_gang(lobby) == [frozen, last]


def test_a_frozen_rank_that_kept_its_weights_holds_up_no_other_gang():
    lobby = open_lobby(2)
    first, frozen = rejoin(lobby, "a", 0), rejoin(lobby, "b", 1)
    assert take_gang(lobby, [frozen]) is None
    others = join(lobby, "c", 2)
    assert take_gang(lobby, [frozen]) == others
    assert take_gang(lobby) == [first, frozen]


def test_a_whole_gang_that_waited_long_for_the_model_keeps_its_weights():
    lobby = open_lobby(1)
    member = rejoin(lobby, "a", 0)
    lobby._joined_at[member] -= 60
    lobby.hear(member, WorkerMessage(heartbeat={}))
    assert take_gang(lobby) == [member]


def test_half_a_gang_does_not_wait_for_ever(monkeypatch):
    lobby = open_lobby(2)
    member = rejoin(lobby, "a", 0)
    assert take_gang(lobby) is None and not mail(member)
    monkeypatch.setattr(lobby_module, "_REUNION_SECONDS", -1)
    assert take_gang(lobby) is None and is_dismissed(member)


def test_a_ranks_new_stream_replaces_its_old_one():
    lobby = open_lobby(2)
    old = rejoin(lobby, "a", 0)
    rejoin(lobby, "a", 0)
    assert take_gang(lobby) is None and is_dismissed(old)
