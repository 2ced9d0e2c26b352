"""A worker with a toy model, which follows worker.proto to the letter.

A KV slot holds a digest of the tokens up to its position, and a draw depends on every slot of its row.
So a block that is stale, misplaced or never written changes the output.
A draft head's slot holds the model's and the next token, and the head asserts that all of a row's are right.
"""

from array import array
from dataclasses import dataclass, field

from shardline.config.speculation import Speculation
from shardline.contracts.sampling import MAX_TOP_LOGPROBS, NO_TOKEN, NOT_FINITE, REJECTED, Sampling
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
    drafts: list[int] = field(default_factory=list)


class FakeWorker:
    def __init__(self, block_size: int, pass_seconds: float = 0.01, speculation: Speculation | None = None):
        self.block_size = block_size
        self.pass_seconds = pass_seconds
        self.speculation = speculation
        self.right_drafts = 0.7  # The chance that a draft is what will be drawn.
        self.drafting_cost = 1.3  # Of a pass that speculates, in plain ones.
        self._head_kv: dict[tuple[int, int], tuple[int, int] | None] = {}
        self._rows: dict[int, _Row] = {}
        self._tables: dict[tuple[int, int], int] = {}
        self._kv: dict[tuple[int, int], int] = {}
        self._last_step_id = 0
        self.grammars: dict[int, str] = {}  # By slot, once compiled.

    def run(self, step: worker_pb2.Step) -> worker_pb2.StepResult:
        assert step.id == self._last_step_id + 1
        self._last_step_id = step.id
        for new in step.new_rows:
            self._rows[new.row] = _Row(new, list(array("i", new.tokens)), new.computed)
            assert new.computed < len(self._rows[new.row].tokens) < new.max_length
            self._tables = {place: block for place, block in self._tables.items() if place[0] != new.row}
        triples = array("i", step.new_blocks)
        new_blocks = dict(zip(zip(triples[::3], triples[1::3], strict=True), triples[2::3], strict=True))
        assert len(new_blocks) * 3 == len(triples)
        self._tables |= new_blocks
        self._begin(step)
        rows = [self._rows[row] for row in array("i", step.rows)]
        assert rows and len(rows) == len({row.options.row for row in rows})
        full = [row for row in rows if len(row.tokens) == row.options.max_length and not self._stopped(row)]
        assert self.speculation or not full  # Only accepted drafts can fill a row sooner than planned.
        slots = [row.options.matcher for row in rows if row.options.HasField("matcher")]
        assert self.grammars.keys() >= set(slots)
        assert step.repeat >= 1 and not (step.token_counts and (step.repeat > 1 or step.speculate))
        counts = array("i", step.token_counts) or [1] * len(rows)

        flat = [token for row, n in zip(rows, counts, strict=True) for token in [*row.tokens, 0][row.computed :][:n]]
        scored = [
            pair for run in step.scorings for pair in zip(array("i", run.next_tokens), flat[run.first :], strict=False)
        ]
        tokens = []
        for _ in range(step.repeat):
            starts, spans = [row.computed for row in rows], []
            for row, count in zip(rows, counts, strict=True):
                row.drafts = row.drafts if step.speculate else []
                spans += [] if row.frozen else [(row, row.computed, row.computed + count + len(row.drafts))]
                self._write_kv(row, count)
            tokens += [token for row in rows for token in (self._verify(row) if step.speculate else [self._draw(row)])]
            for row, start in zip(rows, starts, strict=True):
                self._fill_head(row, start)
            for row in rows if step.speculate else ():
                self._draft(row)
            self._end_pass(step, spans)
        seconds = self.pass_seconds * step.repeat * (self.drafting_cost if step.speculate else 1)
        result = worker_pb2.StepResult(step_id=step.id, tokens=array("i", tokens).tobytes(), busy_seconds=seconds)
        if any(row.options.HasField("logprobs") for row in rows):
            ids = [token + place for token in tokens for place in range(1 + MAX_TOP_LOGPROBS)]
            result.logprob_ids = array("i", ids).tobytes()
            result.logprobs = array("f", [-token for token in ids]).tobytes()
        # A prompt token's logprob is its id negated, and each of its alternatives is the token before it.
        ids = [each for token, before in scored for each in (token, *[before] * MAX_TOP_LOGPROBS)]
        result.prompt_logprob_ids = array("i", ids).tobytes()
        result.prompt_logprobs = array("f", [-token for token in ids]).tobytes()
        return result

    def _begin(self, step: worker_pb2.Step) -> None:
        assert not step.copies and not step.snapshots

    def _end_pass(self, step: worker_pb2.Step, spans: list[tuple[_Row, int, int]]) -> None:
        """`spans` are the rows that ran, and the positions from and to which they wrote."""

    def _stopped(self, row: _Row) -> bool:
        return row.frozen and row.tokens[-1] in row.options.stop_token_ids

    def _slot(self, row: _Row, position: int) -> tuple[int, int]:
        index, offset = divmod(position, self.block_size)
        return self._tables[row.options.row, index], offset

    def _write_kv(self, row: _Row, count: int) -> None:
        if row.frozen:
            return
        assert 0 < count <= len(row.tokens) - row.computed
        tokens = row.tokens + row.drafts
        for position in range(row.computed, row.computed + count + len(row.drafts)):
            before = [self._kv[self._slot(row, position - 1)]] if position else []
            self._kv[self._slot(row, position)] = hash((*before, tokens[position]))
        row.computed += count

    def _verify(self, row: _Row) -> list[int]:
        drawn, drafts, row.drafts = [self._draw(row)], row.drafts, []
        for draft in drafts:
            kept = draft == drawn[-1] and not row.frozen
            row.computed += kept
            drawn.append(self._draw(row) if kept else REJECTED)
        return drawn + [NO_TOKEN] * (self.speculation.width - len(drawn))

    def _fill_head(self, row: _Row, start: int) -> None:
        if self.speculation and self.speculation.method == "mtp":
            for position in range(start, min(row.computed, len(row.tokens) - 1)):
                self._head_kv[self._slot(row, position)] = self._head_value(row, position)

    def _head_value(self, row: _Row, position: int) -> tuple[int, int]:
        return self._kv[self._slot(row, position)], row.tokens[position + 1]

    def _draft(self, row: _Row) -> None:
        if row.frozen:
            return
        slots, token = [self._kv[self._slot(row, at)] for at in range(row.computed)], row.tokens[-1]
        for _ in range(min(self.speculation.drafts, row.options.max_length - 1 - len(row.tokens))):
            slots.append(hash((*slots[-1:], token)))
            token = (draw(slots, row.options.seed) + (hash((slots[-1], 1)) % 100 >= 100 * self.right_drafts)) % VOCAB
            row.drafts.append(token)
        if self.speculation.method == "mtp":
            assert all(self._head_kv[self._slot(row, at)] == self._head_value(row, at) for at in range(row.computed))
            for place in range(min(len(row.drafts), self.speculation.drafts - 1)):
                self._head_kv[self._slot(row, row.computed + place)] = None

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
