"""The lives of gangs, with scripted ranks at a real worker port."""

import asyncio
import logging
import time
from contextlib import AsyncExitStack
from types import SimpleNamespace

import pytest

from shardline.config.settings import Settings
from shardline.contracts.sampling import Sampling
from shardline.coordinator.cluster import restarts
from shardline.coordinator.cluster.cluster import Cluster
from shardline.coordinator.cluster.faults import Evidence, Fault, root_cause
from shardline.coordinator.cluster.gang import Deadlines
from shardline.coordinator.cluster.lobby import Offer
from shardline.errors import InvalidRequestError, UnavailableError
from shardline.models.families import parse_model_spec
from shardline.v1.worker_pb2 import Hello, Model, Step, Vocabulary
from tests.configs import LLAMA
from tests.coordinator.cluster.scripted_worker import BLOCK_SIZE, ScriptedRank
from tests.coordinator.fake_worker import expected_output
from tests.coordinator.replicas import read_all, submit

pytestmark = pytest.mark.timeout(60)

SAMPLING = Sampling(20, seed=0)
ONE_SECOND_STALL = {"noticing": 2.3, "other_faults": 0.3}


class Rig:
    def __init__(self, cluster: Cluster, address: str):
        self.cluster, self.engine, self._address = cluster, cluster.engine, address
        self.ranks = []

    def join(self, *behaviours: str, worker: str = "a") -> list[ScriptedRank]:
        """One rank for each behaviour. Unnamed, as those of `serve` are."""
        for slot, behaviour in enumerate(behaviours):
            hello = Hello(supervisor=worker, slot=slot, slots=len(behaviours), pid=len(self.ranks) + 1)
            self.ranks.append(ScriptedRank(self._address, hello, behaviour))
        return self.ranks[-len(behaviours) :]

    async def serve(self, *behaviours: str, worker: str = "a") -> list[ScriptedRank]:
        before, ranks = self.states().count("serving"), self.join(*behaviours, worker=worker)
        await until(lambda: self.states().count("serving") > before or ranks[0].ending.done())
        return ranks

    def states(self) -> list[str]:
        return [gang.state for gang in self.cluster.status().gangs]

    def ask(self) -> asyncio.Task:
        return asyncio.create_task(read_all(submit(self.engine, [1], SAMPLING)))


async def until(condition) -> None:
    while not condition():
        await asyncio.sleep(0.005)


@pytest.fixture
async def start():
    async def start(ranks: int = 1, deadlines: dict | None = None, **settings) -> Rig:
        options = Settings("model", tensor_parallel_size=ranks, worker_port=0, block_size=BLOCK_SIZE, **settings)
        cluster = Cluster(options, Deadlines(**{"other_faults": 0.3 if ranks > 1 else 0} | (deadlines or {})))
        rig = Rig(cluster, await cluster.port.open(own_workers=True))
        cleanup.push_async_callback(lambda: asyncio.gather(*(rank.ending for rank in rig.ranks)))
        cleanup.push_async_callback(cluster.close)
        cluster.offer(
            Offer(Model(), "", ""),
            SimpleNamespace(max_context=64, tower=None, pooler=None, encoder=None),
            Vocabulary(tokenizer_json="{}"),
        )
        return rig

    async with AsyncExitStack() as cleanup:
        yield start


@pytest.fixture
def log(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("shardline"), "propagate", True)
    caplog.set_level(logging.INFO, "shardline")
    return caplog


@pytest.fixture
def no_back_off(monkeypatch):
    monkeypatch.setattr(restarts, "back_off_seconds", lambda losses: 0)


async def test_start_up_then_steps_in_order_however_large(start, log):
    rig = await start(2)
    ranks = await rig.serve("echoes", "stuck")
    assert [(rank.setup.rank, rank.setup.rendezvous) for rank in ranks] == [(0, "127.0.0.1:1"), (1, "127.0.0.1:1")]
    assert rig.cluster.loaded_bytes == (2, 20) and "8 blocks" in log.messages and rig.cluster.started.done()
    gang, results, sizes = rig.cluster._lives[0].gang, asyncio.Queue(), [4, 8_000_000, 12]
    gang.start_stepping(results.put_nowait)
    for step_id, size in enumerate(sizes, 1):
        gang.send_step(Step(id=step_id, rows=bytes(size)))
    assert [len((await results.get()).tokens) for _ in sizes] == sizes
    assert not gang.lost.done()


@pytest.mark.parametrize(
    ("behaviours", "deadlines", "message"),
    [
        (["bad checkpoint"] * 3, {}, "A tensor is missing."),
        (["healthy", "bad checkpoint"], {}, "Worker 1 failed: A tensor is missing."),
        (["dies loading"], {}, "Worker 0 closed its connection."),
        (["freezes loading"], {"silence_while_starting": 1}, "Worker 0 is frozen or cut off: it has sent nothing for"),
        (["never loads"], {"start_up_phase": 0.3}, "Worker 0 made no progress loading for 0.3 s."),
    ],
)
async def test_a_failed_start_names_its_cause(start, behaviours, deadlines, message):
    rig = await start(len(behaviours), deadlines, max_restarts=0)
    rig.join(*behaviours)
    error = await rig.cluster.failed
    assert str(error).startswith(message) and not error.traceback


@pytest.mark.parametrize(
    ("behaviours", "message", "traceback"),
    [
        (["loses peer", "dies"], "Worker 1 closed its connection.", ""),
        (["loses peer", "crashes"], "Worker 1 failed: KeyError: 7", "Traceback: line 1"),
        (["waits for peer", "freezes"], "Worker 1 is frozen or cut off: it has sent nothing for 1 s.", ""),
        (["waits for peer", "stuck"], "Worker 1 is stuck: step 1 has made no progress for 1 s.", ""),
    ],
)
async def test_a_failure_while_serving_names_its_root_cause(start, behaviours, message, traceback):
    rig = await start(2, ONE_SECOND_STALL, max_restarts=0)
    await rig.serve(*behaviours)
    with pytest.raises(UnavailableError, match=message):
        await rig.ask()
    assert rig.cluster.failed.result().traceback == traceback


async def test_of_stages_that_are_at_one_step_the_first_is_blamed(start):
    """Their counts of progress say nothing, since they have different numbers of layers."""
    rig = await start(1, ONE_SECOND_STALL, max_restarts=0, pipeline_parallel_size=2)
    rig.cluster._spec = parse_model_spec(LLAMA)
    await rig.serve("waits for peer", "stuck")
    with pytest.raises(UnavailableError, match="Worker 0 is stuck"):
        await rig.ask()


async def test_neither_idleness_nor_a_stalled_coordinator_nor_a_long_step_is_blamed_on_the_workers(start):
    rig = await start(1, ONE_SECOND_STALL)
    await rig.serve("slow")
    await asyncio.sleep(1.2)
    stream = submit(rig.engine, [1], Sampling(1, seed=0))
    await asyncio.sleep(0)
    time.sleep(1.2)
    await stream.read()
    assert rig.cluster.status().last_failure is None


async def test_a_bug_in_handling_a_result_ends_the_service(start):
    rig = await start()
    await rig.serve("miscounts")
    with pytest.raises(UnavailableError, match="The coordinator failed"):
        await rig.ask()
    assert "result out of step" in rig.cluster.failed.result().traceback


async def test_the_limit_counts_losses_in_a_row(start, no_back_off):
    rig = await start(max_restarts=2)
    await rig.serve("dies")
    reply = rig.ask()
    await until(lambda: not rig.states())
    await rig.join("dies loading")[0].ending
    (rank,) = await rig.serve("healthy")
    assert await reply == expected_output([1], SAMPLING)
    rank.behaviour, reply = "crashes", rig.ask()
    assert await rank.ending == await rig.join("crashes")[0].ending == "dismissed"
    assert await rig.join("crashes")[0].ending == "Gang 0 was lost 3 times in a row. Worker 0 failed: KeyError: 7"
    with pytest.raises(UnavailableError, match="3 times in a row"):
        await reply
    assert rig.cluster.failed.done() and rig.engine.stats().gang_restarts == 5


async def test_a_repeated_failure_is_told_once_whichever_ranks_report_it(start, no_back_off, log):
    rig = await start(2, max_restarts=2)
    ranks = await rig.serve("crashes", "crashes")
    reply = rig.ask()
    for behaviours in (["crashes", "stuck"], ["stuck", "crashes"]):
        await asyncio.gather(*(rank.ending for rank in ranks))
        ranks = rig.join(*behaviours)
    with pytest.raises(UnavailableError, match="KeyError"):
        await reply
    assert log.text.count("Traceback") == 1 and not rig.cluster.failed.result().traceback


async def test_a_death_outside_any_gang_is_logged_unless_it_is_part_of_a_teardown(start, log):
    rig = await start()
    (rank,) = await rig.serve("healthy")
    rig.cluster.note_exit(0, rank.hello.pid, "exited with status 3.")
    await rank.ending
    rig.cluster.note_exit(0, rank.hello.pid, "was killed.")
    rig.cluster.note_exit(0, rank.hello.pid + 1, "exited with status 4.")
    assert [record.message for record in log.records if record.levelname == "WARNING"] == [
        "Gang 0 is lost, and will be formed again. Worker 0 exited with status 3.",
        "Before it had joined a gang, the worker in slot 0 exited with status 4.",
    ]


async def test_a_gang_waits_out_its_back_off(start, monkeypatch):
    now = [1.0]
    monkeypatch.setattr(restarts, "time", SimpleNamespace(monotonic=lambda: now[0]))
    rig = await start()
    for losses in (1, 2):
        rig.join("dies loading")
        await until(lambda losses=losses: rig.engine.stats().gang_restarts == losses)
    rig.join("healthy")
    await until(lambda: rig.cluster.status().idle_ranks)
    await asyncio.sleep(0.3)
    assert not rig.states()
    now[0] += 1
    await until(lambda: rig.states() == ["serving"])


def test_the_back_off_doubles_up_to_a_ceiling():
    assert [restarts.back_off_seconds(losses) for losses in (*range(1, 9), 5000)] == [0, 1, 2, 4, 8, 16, 30, 30, 30]


async def test_a_given_up_worker_is_refused_while_another_serves_on(start):
    rig = await start(1, {"other_faults": 1}, max_restarts=0)
    (doomed,) = await rig.serve("dies")
    await rig.serve("healthy", worker="b")
    reply = rig.ask()
    await doomed.ending
    (early,) = rig.join("downloads")  # Its supervisor is quicker than the coordinator.
    assert await early.ending == await rig.join("healthy")[0].ending == "Worker 0 closed its connection."
    assert await reply == expected_output([1], SAMPLING)
    assert rig.states() == ["serving"] and not rig.cluster.failed.done()


async def test_one_bad_worker_does_not_end_a_cluster_whose_others_are_getting_ready(start):
    rig = await start()
    (slow,) = rig.join("downloads", worker="b")
    await until(lambda: rig.cluster.status().idle_ranks)
    assert await rig.join("bad checkpoint")[0].ending == "A tensor is missing."
    slow.behaviour = "healthy"
    slow.send(prepared={"rendezvous": "127.0.0.1:1"})
    await until(lambda: rig.states() == ["serving"] or rig.cluster.failed.done())
    assert await rig.ask() == expected_output([1], SAMPLING)


async def test_requests_leave_a_draining_gang_when_its_time_is_up(start):
    rig = await start(drain_timeout=0.3)
    (leaver,) = await rig.serve("stuck")
    reply = rig.ask()
    await rig.serve("healthy", worker="b")
    leaver.send(leave={})
    await until(lambda: rig.states() == ["draining", "serving"])
    assert await rig.ask() == await reply == expected_output([1], SAMPLING)
    assert await leaver.ending == "dismissed"
    assert (rig.engine.stats().gang_restarts, rig.engine.stats().resumed_requests) == (0, 1)


async def test_with_no_gang_in_time_a_loss_is_fatal_and_a_departure_is_not(start):
    lost, left = await start(recovery_timeout=1), await start(recovery_timeout=1)
    await lost.serve("dies")
    (await left.serve("healthy"))[0].send(leave={})
    with pytest.raises(UnavailableError, match=r"No gang has come back in 1 s .* closed its connection"):
        await lost.ask()
    await until(lambda: left.engine.phase == "vacant")
    await left.serve("healthy")
    assert await left.ask() == expected_output([1], SAMPLING) and lost.cluster.failed.done()


@pytest.mark.parametrize("behaviour", ["bad checkpoint", "dies loading"])
async def test_a_replacement_that_never_serves_does_not_end_a_cluster_that_was_left_on_purpose(start, behaviour):
    rig = await start(recovery_timeout=1)
    (leaver,) = await rig.serve("healthy")
    leaver.send(leave={})
    await leaver.ending
    await rig.join(behaviour, worker="b")[0].ending
    await until(lambda: (rig.engine.phase == "vacant" and not rig.states()) or rig.cluster.failed.done())
    assert not rig.cluster.failed.done()
    await rig.serve("healthy", worker="c")
    assert await rig.ask() == expected_output([1], SAMPLING)


async def test_replacements_that_keep_failing_do_not_hold_requests_for_ever(start):
    rig = await start(recovery_timeout=1)
    (leaver,) = await rig.serve("healthy")
    leaver.send(leave={})
    await leaver.ending
    reply = rig.ask()
    while not reply.done():
        await rig.join("bad checkpoint", worker=f"restart {len(rig.ranks)}")[0].ending
        await asyncio.sleep(0.25)
    with pytest.raises(UnavailableError, match=r"No gang has come back in 1 s .* A tensor is missing"):
        await reply


async def test_serve_ends_with_a_cause_if_its_own_gang_leaves_and_does_not_come_back(start):
    rig = await start(recovery_timeout=1)
    rig.cluster.supervisor = SimpleNamespace()
    (await rig.serve("healthy"))[0].send(leave={})
    assert str(await rig.cluster.failed).endswith("(--recovery-timeout). The last was stopped by SIGTERM.")


async def test_a_lost_worker_that_is_refused_on_its_return_is_named_as_the_cause(start):
    rig = await start(recovery_timeout=2)
    await rig.serve("dies")
    reply = rig.ask()
    await until(lambda: rig.cluster.status().last_failure)
    (rank,) = rig.join("downloads")
    rank.send(failure={"message": "The folder is gone."})
    with pytest.raises(UnavailableError, match=r"No gang has come back .* The folder is gone"):
        await reply


async def test_a_trace_that_never_comes_ends_even_if_its_caller_hung_up(start, monkeypatch):
    monkeypatch.setattr("shardline.coordinator.cluster.gang.PROFILING_SECONDS", 0.2)
    rig = await start()
    (rank,) = await rig.serve("healthy")
    for gang, index in ((1, 0), (0, 1)):
        with pytest.raises(InvalidRequestError):
            await rig.cluster.profile(gang, index, 0)
    abandoned = asyncio.create_task(rig.cluster.profile(None, 0, 0))
    await asyncio.sleep(0)
    abandoned.cancel()
    with pytest.raises(UnavailableError, match="already"):
        await rig.cluster.profile(None, 0, 0)
    await asyncio.sleep(0.3)
    rank.send(trace={"content": b"trace"})
    assert await rig.cluster.profile(None, 0, 10) == b"trace"


def test_a_report_outranks_the_exit_that_follows_it_even_if_read_later():
    faults = [
        Fault(0, Evidence.SECONDARY, "Connection reset."),
        Fault(0, Evidence.DIED, "exited with status 1."),
        Fault(1, Evidence.DIED, "exited with status 1."),
        Fault(1, Evidence.REPORTED, "Out of memory."),
        Fault(2, Evidence.REPORTED, "Out of memory."),
    ]
    assert str(root_cause(faults, ["a", "b", "b"])) == "Workers 1, 2 on b failed: Out of memory."


async def test_a_grammar_waits_for_every_rank_and_fails_with_any(start):
    rig = await start(2)
    first, second = await rig.serve("works", "works")
    good, bad = (submit(rig.engine, [1], Sampling(3, seed=0, grammar=grammar)) for grammar in "ab")
    await until(lambda: len(first.compiles) == len(second.compiles) == 2)
    assert [order.HasField("vocabulary") for order in second.compiles] == [True, False]
    slots = [order.slot for order in first.compiles]
    for slot in (*slots, 1000):  # The last answers an earlier coordinator.
        first.send(compiled={"slot": slot})
    await rig.ask()
    assert rig.engine.stats().waiting == 2
    second.send(compiled={"slot": slots[0]})
    second.send(compiled={"slot": slots[1], "error": "no llguidance here"})
    assert len(await read_all(good)) == 3
    with pytest.raises(InvalidRequestError, match="no llguidance here"):
        await bad.read()


async def test_a_transfer_waits_for_every_rank_and_has_a_deadline(start, monkeypatch):
    rig = await start(2, kv_offloading_size=2**-4)
    first, second = await rig.serve("works", "works")
    await until(lambda: rig.cluster.status().gangs[0].host_kv_tokens == 31 * BLOCK_SIZE)  # The lesser of the two.
    for token in range(3):
        await read_all(submit(rig.engine, [token] * 32, Sampling(1, seed=0)))
    await until(lambda: len(first.transfers) == len(second.transfers) >= 2)
    for transfer_id in (1000, *(each.id for each in first.transfers)):  # The first answers an earlier coordinator.
        first.send(transferred={"id": transfer_id})
    await read_all(submit(rig.engine, [1], Sampling(1, seed=0)))
    assert rig.engine.stats().host_stored_bytes == 0
    second.send(transferred={"id": second.transfers[0].id})
    await until(lambda: rig.engine.stats().host_stored_bytes)
    monkeypatch.setattr("shardline.coordinator.cluster.gang._TRANSFER_PATIENCE", 0.01)
    await until(lambda: rig.cluster.status().last_failure)
    assert "Worker 1 is stuck: a copy of KV blocks" in rig.cluster.status().last_failure


async def test_a_rank_that_freezes_as_it_joins_is_not_taken_into_a_gang(start):
    rig = await start()
    (frozen,) = rig.join("freezes joining")
    await until(lambda: frozen.behaviour == "frozen")
    await asyncio.sleep(0.3)
    assert not rig.states()
    await rig.serve("healthy", worker="b")
    assert rig.states() == ["serving"] and frozen.setup is None


async def test_leaving_while_loading_is_no_loss(start):
    rig = await start(2, max_restarts=0)
    ranks = rig.join("healthy", "never loads")
    await until(lambda: ranks[0].setup)
    ranks[1].send(leave={})
    assert [await rank.ending for rank in ranks] == ["dismissed"] * 2
    await rig.serve("healthy", "healthy")
    assert await rig.ask() == expected_output([1], SAMPLING)
    assert rig.engine.stats().gang_restarts == 0 and rig.cluster.status().last_failure is None


@pytest.mark.parametrize(("pause", "ending", "losses"), [(1.1, "abandoned", 0), (0, "dismissed", 1)])
async def test_hanging_up_on_a_paused_coordinator_is_no_loss(start, pause, ending, losses):
    rig = await start(2, {"hang_up": 1})
    patient, impatient = await rig.serve("stuck", "stuck")
    reply = rig.ask()
    time.sleep(pause)
    impatient._outbox.put(None)
    assert await patient.ending == ending  # An abandoned rank keeps its weights.
    await rig.serve("healthy", "healthy")
    assert await reply == expected_output([1], SAMPLING) and rig.engine.stats().gang_restarts == losses
