import pytest
import torch

from shardline.contracts.sampling import NO_TOKEN, REJECTED
from shardline.kernels.gdn import batched, chunked, recurrent
from tests.kernels.cases import DEVICE, ON_GPU, REFERENCE, assert_close, on_gpu, randn
from tests.kernels.gdn_cases import LAYERS, ONE_HEAD, QWEN_27B, QWEN_35B, TINY, WIDE_KEYS, gdn_step, stored_state
from tests.serving import full

HALF = torch.bfloat16 if ON_GPU else torch.float16
# Each entry's (position, tokens), and where some take snapshots. Entry 1 is frozen in the tests.
DECODES = [(0, 1), (9, 1), (2, 1), (31, 1), (40, 1)], {3: 32, 4: 48}
# Snapshots one token into a chunk, at its end, behind it, and deep inside it.
MIXED = [(31, 1), (5, 9), (15, 4), (1, 2), (27, 5), (20, 3), (0, 100)], {0: 32, 2: 16, 4: 32, 5: 16, 6: 80}
SHORT_CHUNKS = [(15, 20), (5, 2), (0, 2)], {0: 16}
LONG = [(7, 1)] * 18 + [(0, 400), (300, 130)], {18: 336, 19: 368}
MANY = [(at, 1) for at in range(35)], {15: 16, 31: 32}
MANY_MIXED = [*MANY[0][:18], (0, 2)], {15: 16}


@pytest.fixture(autouse=True)
def small_heads_are_split_too(monkeypatch):
    if not ON_GPU:
        monkeypatch.setattr(batched, "_VALUES", 16)


def error(actual, exact):
    return (actual.double() - exact.double()).norm() / exact.double().norm()


def outcomes(ops, call):
    """The live tokens' outputs, and the matrices and windows of the states and snapshots that the step must write."""
    batch, (memory, block_rows, first_row, _), written = call.batch, call.cache, []
    before, rows = memory.clone(), torch.arange(first_row, LAYERS * first_row, device=DEVICE)
    out = ops.gated_delta_net(*call)[batch.slots >= 0]
    changed = memory.view(torch.int32) != before.view(torch.int32)
    by_row, counts = (
        changed[:, : block_rows * call.shape.value_dim].unflatten(1, (block_rows, -1)),
        batch.entries.starts.diff(),
    )
    for row, count, context in zip(
        *(each.tolist() for each in (batch.entries.rows, counts, batch.context_lens)), strict=True
    ):
        for blocks, position in ((batch.state_blocks, context), (batch.snapshot_blocks, int(batch.snapshot_at[row]))):
            if context and context - count < position <= context:
                written.append(stored_state(call, blocks[row], position))
                by_row[blocks[row][rows // block_rows], rows % block_rows] = False
    assert not changed.any()
    return out, *map(torch.cat, zip(*written, strict=True))


# In blocks of 40 state rows, matrices straddle blocks.
@pytest.mark.parametrize(
    ("model", "step", "normed", "block_rows", "one_launch"),
    [(ONE_HEAD, DECODES, False, 40, True), (ONE_HEAD, DECODES, False, 40, False),
     (ONE_HEAD, SHORT_CHUNKS, False, 40, True), full(WIDE_KEYS, DECODES, True, 64, True),
     full(WIDE_KEYS, DECODES, True, 64, False), full(ONE_HEAD, MANY_MIXED, False, 64, False),
     full(WIDE_KEYS, MIXED, False, 40, True), full(TINY, MIXED, True, 64, False),
     on_gpu(QWEN_35B, MIXED, False, 200, True), on_gpu(QWEN_35B, MIXED, False, 200, False)],
)  # fmt: skip
def test_a_step_in_float32(fused, monkeypatch, model, step, normed, block_rows, one_launch):
    monkeypatch.setattr(recurrent, "_fits_one_wave", lambda *_: one_launch)
    call = gdn_step(model, step[0], torch.float32, step[1], frozen=[1], padding=2, block_rows=block_rows)[0]
    call = call._replace(norm=None) if normed else call
    actual, expected = outcomes(fused, call.copied()), outcomes(REFERENCE, call)
    assert_close(actual[0], expected[0])
    assert_close(actual[1], expected[1], 3e-5)  # One head's, after sums of log decays that reach a hundred.
    assert torch.equal(actual[2], expected[2])


@pytest.mark.parametrize("alike", [False, True], ids=["random keys", "keys alike"])
@pytest.mark.parametrize(
    ("model", "step", "one_launch"),
    [full(TINY, LONG, False), on_gpu(QWEN_27B, LONG, False), on_gpu(QWEN_35B, MIXED, True),
     on_gpu(QWEN_27B, DECODES, True), on_gpu(QWEN_27B, MANY, False)],
)  # fmt: skip
def test_16_bits_are_about_as_accurate_as_torch(fused, monkeypatch, model, step, one_launch, alike):
    monkeypatch.setattr(recurrent, "_fits_one_wave", lambda *_: one_launch)
    if not ON_GPU:  # Hopper's tiles are the largest, and so the least accurate.
        monkeypatch.setattr(chunked, "prefill_tiles", lambda *_: chunked.PrefillTiles())
    call = gdn_step(model, step[0], HALF, step[1], frozen=[1], padding=2, block_rows=256)[0]
    if alike:  # As in real models. A tile's triangular system is then far from the identity.
        call.qkvz.mul_(0.5).add_(randn(call.qkvz.shape[1], dtype=HALF))
    exact = outcomes(REFERENCE, call.copied(torch.float32))
    actual, plain = outcomes(fused, call.copied()), outcomes(REFERENCE, call)
    for index in range(2):
        assert error(actual[index], exact[index]) <= 1.5 * error(plain[index], exact[index])
    assert torch.equal(actual[2], exact[2])


@pytest.mark.parametrize("version", ["fused", "reference"])
@pytest.mark.parametrize("model", [ONE_HEAD, full(WIDE_KEYS), on_gpu(QWEN_27B)])
def test_verifying_and_replaying_is_as_running_the_accepted_tokens(fused, version, model):
    width = 6
    ops, steps, accepted = fused if version == "fused" else REFERENCE, [(0, 3), (9, 2), (7, 6), (30, 4)], [2, 0, 5, 1]
    call, table, entries = gdn_step(model, steps, torch.float32, frozen=[1], padding=1, width=width, block_rows=256)
    before = call.copied()
    out = ops.gated_delta_net(*call)
    assert torch.equal(call.cache.memory.view(torch.int32), before.cache.memory.view(torch.int32))

    def run_plainly(counts):
        tokens = [entry * width + place for entry, count in enumerate(counts) for place in range(count)]
        starts = torch.tensor([0, *counts, 0], device=DEVICE).cumsum(0).int()
        batch = REFERENCE.prepare_batch(table, entries._replace(starts=starts), len(tokens), 16, len(counts))
        plain = before.copied()._replace(qkvz=call.qkvz[tokens], x=call.x[tokens], batch=batch)
        return tokens, outcomes(REFERENCE, plain)

    tokens, (expected, _, _) = run_plainly([3, 0, 6, 4])
    assert_close(out[tokens], expected)
    _, (_, matrices, windows) = run_plainly(accepted)
    drawn = torch.full((len(steps) + 1, width), NO_TOKEN, dtype=torch.int32, device=DEVICE)
    for entry, count in enumerate(accepted):
        drawn[entry, : steps[entry][1] * (count > 0)], drawn[entry, :count] = REJECTED, 0
        table.computed[entries.rows[entry]] += count
    records = torch.stack([torch.zeros_like(call.cache.records), call.cache.records])
    every_layer = call.cache._replace(first_row=0, records=records)
    ops.replay_gdn(call.shape, every_layer, call.cache.first_row, table, entries, drawn)
    rows = entries.rows[[0, 2, 3]].tolist()
    replayed = [stored_state(call, table.state_blocks[row], int(table.computed[row])) for row in rows]
    assert_close(torch.cat([each for each, _ in replayed]), matrices)
    assert torch.equal(torch.cat([each for _, each in replayed]), windows)
    frozen = table.state_blocks[entries.rows[1]]
    assert torch.equal(call.cache.memory[frozen], before.cache.memory[frozen])
