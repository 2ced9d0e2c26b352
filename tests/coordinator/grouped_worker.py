"""The fake worker for a model with several cache groups, which asserts that every read of the pool finds its content.

A block holds what was last written to it, for one block table or one part of a state. All of a pass's writes come
before its reads of keys and values, so a block that has two uses in one step fails.
"""

from array import array
from itertools import accumulate

from tests.coordinator.fake_worker import FakeWorker


def digests(tokens: list[int]) -> list[int]:
    """Of each prefix, as FakeWorker's slots hold them."""
    return list(accumulate(tokens[1:], lambda before, token: hash((before, token)), initial=hash((tokens[0],))))


class GroupedWorker(FakeWorker):
    def __init__(self, limits, pass_seconds: float = 0.01):
        super().__init__(limits.block_size, pass_seconds, limits.speculation)
        self._groups, self._size = limits.groups, limits.num_blocks
        self._has_head = bool(limits.speculation and limits.speculation.method == "mtp")
        self._memory: dict[int, tuple[object, dict]] = {}
        self._snapshots: dict[int, tuple[int, array]] = {}

    def _slot(self, row, position):
        """The draws come from a cache of the row's own."""
        return row.options.row, position

    def _begin(self, step):
        for new in step.new_rows:
            row = self._rows[new.row]
            self._snapshots.pop(new.row, None)
            for position, digest in enumerate(digests(row.tokens)[: row.computed]):
                self._kv[new.row, position] = digest
                self._head_kv[new.row, position] = self._head_value(row, position)
        assert len({snapshot.row for snapshot in step.snapshots}) == len(step.snapshots)
        self._snapshots |= {each.row: (each.tokens, array("i", each.blocks)) for each in step.snapshots}
        sources, targets = array("i", step.copies)[::2], array("i", step.copies)[1::2]
        assert len(set(targets) - set(sources)) == len(targets)
        for source, target in zip(sources, targets, strict=True):
            use, content = self._memory[source]
            self._memory[target] = use, dict(content)

    def _end_pass(self, step, spans):
        for row, start, _ in spans:
            blocks = array("i", row.options.state_blocks)
            assert len(blocks) == self._groups.state_blocks
            for part, block in enumerate(blocks if start else ()):
                assert self._read(block, ("state", part), None) == self._digest(row, start - 1)
        for row, start, stop in spans:
            self._write_row(step, row, start, stop)
        for row, start, stop in spans:
            for table, window in enumerate(self._groups.windows):
                for position in range(max(0, start - window + 1) if window else 0, stop):
                    block, offset = self._place(row, table, position)
                    assert self._read(block, table, offset) == self._digest(row, position)
                    if self._has_head and table == 0 and position < min(row.computed, len(row.tokens) - 1):
                        assert self._read(block, table, ("head", offset)) == self._head_value(row, position)

    def _write_row(self, step, row, start, stop):
        for table in range(len(self._groups.windows)):
            for position in range(start, stop):
                block, offset = self._place(row, table, position)
                self._write(block, table, offset, self._digest(row, position))
        if self._has_head:
            drafted = row.computed + min(len(row.drafts), self.speculation.drafts - 1)
            for position in range(start, max(stop, drafted)):
                block, offset = self._place(row, 0, position)
                known = position < min(row.computed, len(row.tokens) - 1)
                self._write(block, 0, ("head", offset), self._head_value(row, position) if known else None)
        states = [(row.computed, array("i", row.options.state_blocks))]
        at, blocks = self._snapshots.get(row.options.row, (0, ()))
        if start < at <= stop:
            assert not step.speculate and at % self.block_size == 0
            states.append((at, blocks))
        for tokens, blocks in states:
            for part, block in enumerate(blocks):
                self._write(block, ("state", part), None, self._digest(row, tokens - 1))

    def _digest(self, row, position):
        return self._kv[row.options.row, position]

    def _place(self, row, table, position):
        column, offset = divmod(position, self.block_size)
        return self._tables[row.options.row, column * len(self._groups.windows) + table], offset

    def _write(self, block, use, key, value):
        assert 0 <= block < self._size
        if self._memory.get(block, (None,))[0] != use:
            self._memory[block] = use, {}
        self._memory[block][1][key] = value

    def _read(self, block, use, key):
        assert self._memory[block][0] == use
        return self._memory[block][1][key]
