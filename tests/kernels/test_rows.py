import math

import pytest
import torch

from shardline.contracts.sampling import NO_TOKEN, NOT_FINITE
from shardline.kernels.sampling.reference import pack_candidates
from tests.kernels.cases import DEVICE, REFERENCE, make_state, new_row


def test_prepare_batch(fused):
    rows = [new_row(3, range(700), computed=90), new_row(0, range(40), computed=39), new_row(1, range(9), computed=8)]
    table, entries, _ = make_state(rows, [600, 1, 1], padding=2)
    table.frozen[0], table.rope_shift[1] = 1, -3
    batch, expected = (ops.prepare_batch(table, entries, 610, 16, 1) for ops in (fused, REFERENCE))
    assert batch.token_ids.tolist() == batch.positions.tolist() == [*range(90, 690), 0, 8, *[0] * 8]
    assert batch.context_lens.tolist() == [690, 0, 9, 0, 0]
    assert batch.slots[600:].tolist() == [-1, table.blocks[1, 0].item() * 16 + 8, *[-1] * 8]
    assert batch.rope_positions.tolist() == [*range(90, 690), 0, 5, *[0] * 8]
    for field in ("token_ids", "positions", "rope_positions", "slots", "context_lens"):
        assert torch.equal(getattr(batch, field), getattr(expected, field))


def test_copy_blocks(fused):
    before = torch.arange(4 * 8200, dtype=torch.int32, device=DEVICE).view(4, -1)  # Each is more than one span.
    for ops in (fused, REFERENCE):
        ops.copy_blocks(memory := before.clone(), before.new_tensor([[3, 0], [3, 2]]))
        assert torch.equal(memory, before[[3, 1, 3, 3]])


@pytest.mark.parametrize("version", ["fused", "reference"])
def test_commit_tokens(fused, version):
    rows = [
        new_row(0, [1, 2, 3], presence_penalty=1),
        new_row(1, [1, 2, 3], stop_token_ids=[5, 7]),
        new_row(2, [1, 2, 3], max_length=4),
        new_row(3, [1, 2, 3]),  # Inside its prompt.
        new_row(4, [1, 2, 3]),  # Frozen.
        new_row(5, [1, 2, 3]),  # NaN logits.
    ]
    table, entries, _ = make_state(rows, [3, 3, 3, 2, 3, 3], padding=1)
    table.frozen[4] = 1
    scores = torch.tensor([[-3.0, -1.0, -1.0]] * 7, device=DEVICE)
    scores[5, 0] = math.inf
    candidates = pack_candidates(scores, torch.tensor([4, 9, 7], device=DEVICE))
    drawn = (fused if version == "fused" else REFERENCE).commit_tokens(candidates, table, entries)
    assert drawn.tolist() == [7, 7, 7, NO_TOKEN, NO_TOKEN, NOT_FINITE, NO_TOKEN]
    assert table.frozen[:6].tolist() == [0, 1, 1, 0, 1, 1]
    assert table.length[:6].tolist() == [4, 4, 4, 3, 3, 3]
    assert table.computed[:6].tolist() == [3, 3, 3, 2, 0, 3]
    assert table.token_ids[:6, 3].tolist() == [7, 7, 7, 0, 0, 0]
    assert table.seen[0, :8].tolist() == [0, 1, 1, 1, 0, 0, 0, 2]
