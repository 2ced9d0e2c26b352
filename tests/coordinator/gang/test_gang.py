import asyncio
import sys
import time
from contextlib import asynccontextmanager
from pathlib import Path

import psutil
import pytest

from shardline.coordinator.gang.faults import Evidence, Fault, GangError, root_cause
from shardline.coordinator.gang.gang import Deadlines, Gang
from shardline.settings import Settings
from shardline.v1 import worker_pb2

SCRIPT = str(Path(__file__).with_name("scripted_worker.py"))


@asynccontextmanager
async def launched(*behaviours: str, **deadlines: float):
    gang = Gang(len(behaviours), Deadlines(exit=0.5, **deadlines))
    try:
        await gang.launch([sys.executable, SCRIPT, ",".join(behaviours)])
        workers = [child for child in psutil.Process().children() if SCRIPT in child.cmdline()]
        yield gang
    finally:
        await gang.stop()
    assert not any(worker.is_running() for worker in workers)


async def bring_up(gang: Gang) -> asyncio.Queue:
    await gang.load(Settings("model"), Path("folder"), lambda done, total: None)
    await gang.allocate(1)
    results = asyncio.Queue()
    gang.start_stepping(results.put_nowait)
    return results


async def test_start_up_then_steps_in_order_however_large():
    async with launched("healthy", "healthy") as gang:
        progress, results = [], asyncio.Queue()
        loaded = await gang.load(Settings("model"), Path("folder"), lambda *report: progress.append(report))
        assert [(rank.capacity_blocks, rank.device_name) for rank in loaded] == [(0, "rank0:1"), (1, "rank0:1")]
        assert progress[-1] == (2, 20)
        assert await gang.allocate(7) == "7 blocks"
        gang.start_stepping(results.put_nowait)
        sizes = [4, 8_000_000, 12]
        for step_id, size in enumerate(sizes, 1):
            gang.send_step(worker_pb2.Step(id=step_id, rows=bytes(size)))
        assert [len((await results.get()).tokens) for _ in sizes] == sizes
        assert not gang.lost.done()


@pytest.mark.parametrize(
    ("behaviours", "deadlines", "message"),
    [
        (["bad checkpoint"] * 3, {"other_faults": 2}, "A tensor is missing."),
        (["healthy", "bad checkpoint"], {}, "Worker 1 failed: A tensor is missing."),
        (["wrong token"], {}, "Worker 0 exited with status 1."),
        (["never joins"], {"silence_while_starting": 0.3}, "Worker 0 is frozen: it has sent nothing for 0.3 s."),
        (["never loads"], {"start_up_phase": 4}, "Worker 0 made no progress loading for 4 s."),
    ],
)
async def test_a_failed_start_names_its_cause(behaviours, deadlines, message):
    async with launched(*behaviours, **deadlines) as gang:
        with pytest.raises(GangError) as failure:
            await bring_up(gang)
    assert (str(failure.value), failure.value.traceback) == (message, "")


@pytest.mark.parametrize(
    ("behaviours", "deadlines", "message", "traceback"),
    [
        (["loses peer", "dies"], {"other_faults": 2}, "Worker 1 exited with status 3.", ""),
        (["loses peer", "crashes"], {}, "Worker 1 failed: KeyError: 7", "Traceback: line 1"),
        (["healthy", "freezes"], {"silence": 2}, "Worker 1 is frozen: it has sent nothing for 2 s.", ""),
        (["stuck"], {"cpu_step": 0.5}, "Worker 0 is stuck: step 1 has not finished after 0.5 s.", ""),
    ],
)
async def test_a_failure_while_serving_names_its_root_cause(behaviours, deadlines, message, traceback):
    async with launched(*behaviours, **deadlines) as gang:
        await bring_up(gang)
        gang.send_step(worker_pb2.Step(id=1))
        error = await gang.lost
    assert (str(error), error.traceback) == (message, traceback)


async def test_neither_idleness_nor_a_stalled_coordinator_is_blamed_on_the_workers():
    async with launched("healthy", silence=1, cpu_step=1, other_faults=0) as gang:
        results = await bring_up(gang)
        await asyncio.sleep(1.5)
        gang.send_step(worker_pb2.Step(id=1))
        time.sleep(1.5)
        await results.get()
        await asyncio.sleep(0.3)
        assert not gang.lost.done()


async def test_a_bug_in_handling_a_result_loses_the_gang():
    async with launched("healthy") as gang:
        await bring_up(gang)
        gang.start_stepping(lambda result: 1 / 0)
        gang.send_step(worker_pb2.Step(id=1))
        assert "ZeroDivisionError" in (await gang.lost).traceback


def test_a_report_outranks_the_exit_that_follows_it_even_if_read_later():
    faults = [
        Fault(0, Evidence.SECONDARY, "Connection reset."),
        Fault(0, Evidence.DIED, "exited with status 1."),
        Fault(1, Evidence.DIED, "exited with status 1."),
        Fault(1, Evidence.REPORTED, "Out of memory."),
        Fault(2, Evidence.REPORTED, "Out of memory."),
    ]
    assert str(root_cause(faults, ranks=3)) == "Workers 1, 2 failed: Out of memory."
