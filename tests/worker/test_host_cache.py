"""The host KV cache under a real scheduler and runner, in float32. Nothing may change a reply, or a bit of a block."""

import random
import threading
from collections import Counter
from dataclasses import replace
from functools import cache
from queue import SimpleQueue
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from shardline.coordinator.scheduling.cache.host import HostLimits
from shardline.coordinator.scheduling.scheduler import Scheduler
from shardline.v1.worker_pb2 import Transfer
from shardline.worker.__main__ import _start_host_cache
from shardline.worker.step import host_cache
from shardline.worker.step.host_cache import HostPool
from tests.checkpoints import save_random_checkpoint
from tests.draft_models import drafting, save_draft
from tests.kernels.cases import DEVICE, REFERENCE, fused_ops
from tests.serving import full
from tests.worker.test_cache_groups import HYBRID, WINDOWED, Gang, ask, assert_undisturbed, text
from tests.worker.test_runner import own_stream  # noqa: F401
from tests.worker.test_speculation import VOCAB, mtp, ngram

GQA, MLA = "qwen3_moe", "glm_moe_dsa"


def start_cache(planes, slots) -> tuple[HostPool, SimpleQueue]:
    answers = SimpleQueue()
    host = HostPool(planes, slots, DEVICE, lambda work: threading.Thread(target=work, daemon=True).start(), answers.put)
    host.grow(0, pytest.fail)
    return host, answers


def transfer(to_host, blocks, slots, after_step=0) -> Transfer:
    blocks, slots = (np.array(ids, np.int32).tobytes() for ids in (blocks, slots))
    return Transfer(id=1, to_host=to_host, blocks=blocks, slots=slots, after_step=after_step)


class TieredGang(Gang):
    def _start(self):
        super()._start()
        limits, runner = self.scheduler._limits, self.runner
        self.scheduler = Scheduler(replace(limits, host=HostLimits(slots := 8 * limits.num_blocks)))
        self.scheduler.host.grow(slots)
        (self._host, self._answers), self._transfers = start_cache(runner.pool.planes, slots), 0
        for plane in runner.pool.planes:
            plane.fill_(255)

    def count(self):
        super().count()
        self.seen += Counter(host_hits=self.scheduler.stats().host_hit_tokens)

    def advance(self) -> bool:
        """Transfers are sent before the step's result is awaited, and answered only after it."""
        scheduler, earlier = self.scheduler, self._transfers
        for step in iter(scheduler.plan, None):
            self._pending.append((step, self.runner.run(step)))
            self._host.note_step(step.id)
        for each in scheduler.host.plan_transfers():
            if each.id:
                self._host.submit(each)
                self._transfers += 1
        if busy := bool(self._pending or self._transfers):
            for _ in range(earlier):
                scheduler.host.record(self._answers.get(timeout=60))
            self._transfers -= earlier
        if self._pending:
            step, pending = self._pending.popleft()
            result = pending.wait()
            result.busy_seconds = 0.002 * step.repeat
            scheduler.record(result)
        scheduler.check()
        return busy


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    @cache
    def save(family):
        options = {HYBRID: {"draft": True}, WINDOWED: {"final_logit_softcapping": None}}.get(family, {})
        return save_random_checkpoint(tmp_path_factory.mktemp(family), family, vocab_size=VOCAB, **options)

    return save


def converse(folder, drafts, ops=REFERENCE) -> Counter:
    """Five conversations take turns in a pool for two. One request is aborted in its load, and later a worker dies."""
    rng, gang = random.Random(0), TieredGang(folder, drafts, room=2, ops=ops)
    histories, requests, aborted = [text(16) + text(20, seed) for seed in range(1, 6)], [], []
    for turn in range(3):
        asked = [ask(each + text(3, turn), 14, rng.randrange(100), temperature=1) for each in histories]
        for request in asked:
            gang.scheduler.add(request)
        while gang.advance():
            if not aborted and (loading := [each for each in asked if each.load_id]):
                aborted.append(loading[0])
                gang.scheduler.abort(loading[0])
            if (
                turn == 2
                and not gang.seen["kills"]
                and gang.scheduler.running
                and sum(each.ended for each in asked) >= 3
            ):
                gang.seen["kills"] += 1
                gang.kill_worker()
        histories, requests = [list(each.tokens) for each in asked], requests + asked
    gang.count()
    pool = gang.scheduler.host.pool
    assert (pool.free, pool.host.free) == (pool.size, pool.host.size)
    assert [each for each in requests if not each.finish_reason] == aborted
    assert_undisturbed(folder, *requests)
    return gang.seen + Counter(aborts=len(aborted))


@pytest.mark.parametrize(
    ("family", "drafts"),
    [full(GQA, None), full(MLA, None), full(WINDOWED, ngram(3)), full(HYBRID, None), full(HYBRID, mtp(2))],
    ids=str,
)
def test_replies_from_the_host_are_the_undisturbed_ones(checkpoint, family, drafts):
    seen = converse(checkpoint(family), drafts)
    assert seen["host_hits"] >= 100 and seen["aborts"] == seen["kills"] == 1, seen


@pytest.mark.full
@pytest.mark.parametrize(("family", "method"), [(HYBRID, "dflash"), (MLA, "eagle3")])
def test_so_they_are_with_a_draft_model(checkpoint, tmp_path, family, method):
    folder = save_draft(tmp_path, checkpoint(family), method, window=9 * (method == "dflash"))
    assert converse(checkpoint(family), drafting(folder, 3, method))["host_hits"] >= 100


@pytest.mark.gpu
@pytest.mark.parametrize(("family", "drafts"), [(GQA, None), (HYBRID, mtp(2))], ids=str)
def test_so_they_are_with_kernels_in_graphs(own_stream, checkpoint, family, drafts):  # noqa: F811
    assert converse(checkpoint(family), drafts, fused_ops())["host_hits"] >= 100


@pytest.mark.parametrize(
    ("shapes", "max_pitch"),
    [
        pytest.param([(6, 40, 96), (3, 40, 16)], 0, id="small"),
        pytest.param([(72, 100, 2**17), (3, 100, 4608)], 2**31 - 1, marks=pytest.mark.gpu, id="strided DMA"),
        pytest.param([(1, 100, 2**20 + 512)], 0, marks=pytest.mark.gpu, id="one plane"),
        pytest.param([(72, 100, 2**17)], 0, marks=pytest.mark.gpu, id="torch"),
    ],
)
def test_blocks_come_back_bit_for_bit_under_load(own_stream, monkeypatch, shapes, max_pitch):  # noqa: F811
    """Each step writes its blocks only after long GEMMs, so a copy that did not wait for it would be caught."""
    monkeypatch.setattr(host_cache, "_MAX_PITCH", max_pitch)
    rng, count = random.Random(0), shapes[0][1]
    planes = [torch.zeros(shape, dtype=torch.uint8, device=DEVICE) for shape in shapes]
    (host, answers), work = (
        start_cache(planes, 3 * count),
        torch.ones((4096 if DEVICE.type == "cuda" else 8,) * 2, device=DEVICE),
    )

    def step(step_id):
        for _ in range(8):
            work @ work
        written = [plane.random_().clone() for plane in planes]
        host.note_step(step_id)
        return written

    for turn in range(1, 12, 2):
        blocks, slots, targets = (rng.sample(range(size), count // 2) for size in (count, 3 * count, count))
        stored = step(turn)
        host.submit(transfer(True, blocks, slots, after_step=turn))
        answers.get(timeout=60)
        expected = step(turn + 1)
        host.submit(transfer(False, targets, slots, after_step=turn + 1))
        work @ work
        answers.get(timeout=60)
        for plane, before, wanted in zip(planes, stored, expected, strict=True):
            wanted[:, targets] = before[:, blocks]
            assert torch.equal(plane, wanted)


def test_pinning_pauses_while_the_host_is_short_and_ends_when_the_driver_refuses(monkeypatch):
    host, _ = start_cache([torch.zeros(2, 1, 2048, dtype=torch.uint8, device=DEVICE)], 100)
    free, pieces, notes = iter([9, 1, 1, 9]), [], []

    def pin(memory):
        if len(pieces) == 10:
            raise RuntimeError("out of memory")
        pieces.append(memory.size)

    for name, fake in (
        ("pin", pin),
        ("free_host_bytes", lambda: next(free)),
        ("PIN_BYTES", 3 * 4096),
        ("_PAUSE_SECONDS", 0),
    ):
        monkeypatch.setattr(host_cache, name, fake)
    monkeypatch.setattr(torch.cuda, "set_device", lambda device: None)
    host.pinned_slots = 0
    host.grow(5, notes.append)
    assert pieces == [3 * 4096] * 10 and host.pinned_slots == 30
    assert ["memory is free" in note for note in notes] == [True, True, False] and "out of memory" in notes[-1]


def test_a_rank_goes_on_without_a_host_cache_if_the_system_will_not_map_it():
    """As under `ulimit -v` or strict overcommit. No address space holds this size."""
    notes, pool = [], SimpleNamespace(planes=[torch.zeros(1, 1, 4096, dtype=torch.uint8, device=DEVICE)])
    startup = SimpleNamespace(runner=SimpleNamespace(pool=pool), device=DEVICE)
    assert _start_host_cache(SimpleNamespace(note=notes.append, spawn=pytest.fail), startup, 2**48) is None
    assert "--kv-offloading-size" in notes[0]
