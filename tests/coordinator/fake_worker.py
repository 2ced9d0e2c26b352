"""A worker with a toy model, which follows worker.proto to the letter.

A KV slot holds a digest of the tokens up to its position, and a draw depends on every slot of its row.
So a block that is stale, misplaced or never written changes the output.
"""

from array import array
from dataclasses import dataclass

from shardline.sampling import MAX_TOP_LOGPROBS, NO_TOKEN, NOT_FINITE, Sampling
from shardline.v1 import worker_pb2

VOCAB = 50
POISON = VOCAB  # A prompt token that makes the logits NaN.


def draw(slots: list[int], seed: int) -> int:
    return hash((seed, *slots)) % VOCAB


def expected_output(prompt: list[int], sampling: Sampling) -> list[int]:
    slots, output = [], []
    for token in prompt:
        slots.append(hash((*slots[-1:], token)))
    while len(output) < sampling.max_tokens and not (output and output[-1] in sampling.stop_token_ids):
        output.append(draw(slots, sampling.seed))
        slots.append(hash((slots[-1], output[-1])))
    return output


@dataclass
class _Row:
    options: worker_pb2.NewRow
    tokens: list[int]
    computed: int
    frozen: bool = False


class FakeWorker:
    def __init__(self, block_size: int, pass_seconds: float = 0.01):
        self.block_size = block_size
        self.pass_seconds = pass_seconds
        self._rows: dict[int, _Row] = {}
        self._tables: dict[tuple[int, int], int] = {}
        self._kv: dict[tuple[int, int], int] = {}
        self._last_step_id = 0

    def run(self, step: worker_pb2.Step) -> worker_pb2.StepResult:
        assert step.id == self._last_step_id + 1
        self._last_step_id = step.id
        for new in step.new_rows:
            self._rows[new.row] = _Row(new, list(array("i", new.tokens)), new.computed)
            assert new.computed < len(self._rows[new.row].tokens) < new.max_length
        triples = array("i", step.new_blocks)
        new_blocks = dict(zip(zip(triples[::3], triples[1::3], strict=True), triples[2::3], strict=True))
        assert len(new_blocks) * 3 == len(triples)
        self._tables |= new_blocks
        rows = [self._rows[row] for row in array("i", step.rows)]
        assert rows and len(rows) == len({row.options.row for row in rows})
        assert not any(len(row.tokens) == row.options.max_length and not self._stopped(row) for row in rows)
        assert step.repeat == 1 or (step.repeat > 1 and not step.token_counts)
        counts = array("i", step.token_counts) or [1] * len(rows)

        tokens = []
        for _ in range(step.repeat):
            for row, count in zip(rows, counts, strict=True):
                self._write_kv(row, count)
            tokens += [self._draw(row) for row in rows]
        result = worker_pb2.StepResult(
            step_id=step.id, tokens=array("i", tokens).tobytes(), busy_seconds=self.pass_seconds * step.repeat
        )
        if any(row.options.HasField("logprobs") for row in rows):
            ids = [token + place for token in tokens for place in range(1 + MAX_TOP_LOGPROBS)]
            result.logprob_ids = array("i", ids).tobytes()
            result.logprobs = array("f", [-token for token in ids]).tobytes()
        return result

    def _stopped(self, row: _Row) -> bool:
        return row.frozen and row.tokens[-1] in row.options.stop_token_ids

    def _slot(self, row: _Row, position: int) -> tuple[int, int]:
        index, offset = divmod(position, self.block_size)
        return self._tables[row.options.row, index], offset

    def _write_kv(self, row: _Row, count: int) -> None:
        if row.frozen:
            return
        assert 0 < count <= len(row.tokens) - row.computed
        for position in range(row.computed, row.computed + count):
            before = [self._kv[self._slot(row, position - 1)]] if position else []
            self._kv[self._slot(row, position)] = hash((*before, row.tokens[position]))
        row.computed += count

    def _draw(self, row: _Row) -> int:
        if row.frozen or row.computed < len(row.tokens):
            return NO_TOKEN
        if POISON in row.tokens:
            row.frozen = True
            return NOT_FINITE
        token = draw([self._kv[self._slot(row, at)] for at in range(row.computed)], row.options.seed)
        row.tokens.append(token)
        row.frozen = token in row.options.stop_token_ids or len(row.tokens) == row.options.max_length
        return token
