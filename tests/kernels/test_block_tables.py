"""The row table's kernels with several block tables."""

import torch

from tests.kernels.cases import REFERENCE, make_state, new_row


def test_each_block_table_gets_its_own_slots(fused):
    table, entries, _ = make_state([new_row(0, range(18), computed=15), new_row(1, range(9), computed=8)], [3, 1])
    tables = torch.stack([table.blocks + 100 * index for index in range(3)])
    table, decodes = (
        table._replace(blocks=tables[0], tables=tables),
        entries._replace(starts=entries.starts.new_tensor([0, 1, 2])),
    )
    for ops in (fused, REFERENCE):
        for batch in (
            ops.prepare_batch(table, entries, 5, 16, 1),
            ops.prepare_verification(table, decodes, 3, 16, True),
        ):
            assert batch.slots[0] == tables[0, 0, 0] * 16 + 15 and batch.slots[-1] == -1
            assert torch.equal(batch.in_table(2).slots, torch.where(batch.slots < 0, -1, batch.slots + 200 * 16))
            assert torch.equal(batch.in_table(2).blocks, tables[2])
