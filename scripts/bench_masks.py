"""What the host spends on the token masks of one step, with every row under the schema of `bench --json-schema`.

Rows draw evenly from what their masks allow. On a GPU this work runs beside the forward pass.
"""

import argparse
import time
from pathlib import Path
from queue import SimpleQueue

import numpy as np
import torch

from shardline.bench.workloads import CONTACTS_SCHEMA
from shardline.coordinator.front.grammar.lark import Lark
from shardline.models.families import load_model_spec
from shardline.v1.worker_pb2 import Compile, NewRow, Step, Vocabulary
from shardline.worker.step.masks import Masks
from shardline.worker.step.matchers import Matchers
from shardline.worker.step.row_state import RowState


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="It holds config.json and tokenizer.json.")
    parser.add_argument("--rows", type=int, default=256)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--threads", type=int, default=1)
    args = parser.parse_args()
    spec, lark = load_model_spec(args.folder, {}, None), Lark({})
    grammar = lark.finish(lark.json(CONTACTS_SCHEMA))
    definition = (args.folder / "tokenizer.json").read_text()
    vocabulary = Vocabulary(tokenizer_json=definition, size=spec.vocab, eos_token_ids=spec.eos_token_ids)
    state, matchers = RowState(args.rows, args.steps + 1, 16, spec.vocab, torch.device("cpu")), Matchers(args.threads)
    table, masks, replies = state.table, Masks(state.table, 1, matchers), SimpleQueue()
    for slot in range(args.rows):
        matchers.compile(Compile(slot=slot, grammar=grammar, vocabulary=None if slot else vocabulary), replies.put)
        assert not (error := replies.get().error), error
    rows, rng = np.arange(args.rows, dtype=np.int32), np.random.default_rng(0)
    step = Step(new_rows=[NewRow(row=row, tokens=bytes(4), prompt_length=1, matcher=row) for row in range(args.rows)])
    state.apply(step, rows, np.ones_like(rows))
    masks.apply(step, rows)
    times = []
    for position in range(1, args.steps + 1):
        started = np.array([time.perf_counter(), time.process_time()])
        masks.read_rows()
        assert not masks.fill(rows, 1)
        times.append([time.perf_counter(), time.process_time()] - started)
        allowed = np.unpackbits(table.masks.numpy().view(np.uint8), axis=1, bitorder="little").view(bool)
        table.token_ids[:, position] = torch.tensor([rng.choice(np.flatnonzero(row)) for row in allowed])
        table.length.add_(1)
    for name, each in zip(("elapsed", "CPU time"), np.array(times).T * 1e3, strict=True):
        print(f"{name}, ms a step: mean {each.mean():.1f}, median {np.median(each):.1f}, most {each.max():.1f}")


if __name__ == "__main__":
    main()
