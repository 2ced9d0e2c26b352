"""The command's Ray Data pipeline: read the parts that are not saved, answer them, and save each as it finishes.

To Ray Data a part is one row and one block, so that nothing on the way can split or merge it. Both stages run on the
driver's node, which is thus the only one that needs to see the files.
"""

import pickle
import time
from collections.abc import Iterator
from itertools import groupby
from typing import Any

import pyarrow
import ray.data

from shardline.batch.inputs import Input
from shardline.batch.objects import Location
from shardline.batch.options import Options
from shardline.batch.output import part_path, save_part, saved_parts
from shardline.batch.pipeline import Answerer, beside_driver, configure, open_blocks, stage_arguments
from shardline.batch.rows import result_line
from shardline.errors import ShardlineError

_SPARE_PARTS = 8  # On their way to the Answerer.


def answer_parts(board: Any, options: Options, source: Input, part_rows: int, folder: Location) -> None:
    saved = saved_parts(folder)  # Listed here, so that a task that Ray runs again yields the same parts.

    def read_parts(_: object) -> Iterator[Any]:
        """One task reads it all, in order: line numbers and repeated ids need that, and it far outruns any model."""
        board.await_reader.remote(False)
        unsaved: set[int] = set()
        pause = 0.1
        for number, group in groupby(source.rows(), lambda row: (row.number - 1) // part_rows):
            if number in saved:
                continue
            rows = list(group)
            for file in {row.file for row in rows}:
                source.check_unchanged(file)
            yield pyarrow.table({"part": [number], "rows": [pickle.dumps(rows)]})
            unsaved.add(number)
            # Left to itself, Ray reads ahead until a share of the machine's memory is full.
            while len(unsaved) >= open_blocks(options) + _SPARE_PARTS:
                time.sleep(pause)
                began = time.monotonic()
                unsaved -= saved_parts(folder)
                pause = max(0.1, 4 * (time.monotonic() - began))  # Listing an object store is slow, and is billed.

    ray.get(board.await_reader.remote(True))
    # An actor has no max_calls, so Ray cannot fuse this stage and the next into one task that takes parts in turn.
    parts: Any = ray.data.from_items([0]).map_batches(read_parts, batch_size=None, max_calls=1, **beside_driver())
    answered = configure(parts.map(_AnswerAndSave, fn_args=(folder,), **stage_arguments(board, options)))
    answered.context.target_max_block_size = 1
    for _ in answered.iter_internal_ref_bundles():
        pass


class _AnswerAndSave(Answerer):
    """Saves parts itself: a write stage would run as tasks, and Ray starts a new process for each after a pause."""

    def __call__(self, part: dict[str, Any], folder: Location) -> dict[str, Any]:
        number = int(part["part"])
        if not part_path(folder, number).exists():  # Ray may run a block again that was saved just before a crash.
            rows = pickle.loads(part["rows"])
            lines = b"".join(map(result_line, rows, self.answer([row.work for row in rows])))
            try:
                save_part(folder, number, lines)
            except ShardlineError as error:  # Ray Data would hand it to the driver as the text of a traceback.
                ray.get(self.board.fail.remote(error))
                raise
        return {"part": number}
