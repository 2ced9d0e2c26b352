"""The command's Ray Data pipeline: read the parts that are not saved, answer them, and save each as it finishes.

To Ray Data a part is one row and one block, so that nothing on the way can split or merge it. Both stages run on the
driver's node, which is thus the only one that needs to see the files.
"""

import pickle
import time
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from typing import Any

import pyarrow
import ray.data
from ray.data import Datasource, ReadTask
from ray.data.block import BlockMetadata

from shardline.batch.inputs import Input
from shardline.batch.options import Options
from shardline.batch.output import part_path, save_part, saved_parts
from shardline.batch.pipeline import Answerer, beside_driver, configure, open_blocks, stage_arguments
from shardline.batch.rows import result_line
from shardline.errors import ShardlineError

_SPARE_PARTS = 8  # On their way to the Answerer.


def answer_parts(board: Any, options: Options, source: Input, part_rows: int, folder: Path) -> None:
    ray.get(board.await_reader.remote(True))
    reader = _ReadParts(board, source, part_rows, folder, open_blocks(options) + _SPARE_PARTS)
    # An actor has no max_calls, so Ray cannot fuse this stage and the next into one task that takes parts in turn.
    parts = ray.data.read_datasource(reader, override_num_blocks=1, max_calls=1, **beside_driver())
    saved = configure(parts.map(_AnswerAndSave, fn_args=(folder,), **stage_arguments(board, options)))
    saved.context.target_max_block_size = 1
    for _ in saved.iter_internal_ref_bundles():
        pass


class _ReadParts(Datasource):
    """One task reads it all, in order: line numbers and repeated ids need that, and it far outruns any model."""

    def __init__(self, board: Any, source: Input, part_rows: int, folder: Path, most_unsaved: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._source, self._part_rows, self._folder, self._most_unsaved = source, part_rows, folder, most_unsaved
        self._board = board
        self._saved = saved_parts(folder)  # Now, so that a task that Ray runs again yields the same parts.

    def estimate_inmemory_data_size(self) -> None:
        return None

    def get_read_tasks(self, *args: Any, **options: Any) -> list[ReadTask]:
        return [ReadTask(lambda: self._blocks(), BlockMetadata(num_rows=None, size_bytes=None, exec_stats=None))]

    def _blocks(self) -> Iterator[Any]:
        self._board.await_reader.remote(False)
        unsaved: list[Path] = []
        for number, group in groupby(self._source.rows(), lambda row: (row.number - 1) // self._part_rows):
            if number in self._saved:
                continue
            rows = list(group)
            for file in {row.file for row in rows}:
                self._source.check_unchanged(file)
            yield pyarrow.table({"part": [number], "rows": [pickle.dumps(rows)]})
            unsaved.append(part_path(self._folder, number))
            # Left to itself, Ray reads ahead until a share of the machine's memory is full.
            while len(unsaved) >= self._most_unsaved:
                time.sleep(0.1)
                unsaved = [path for path in unsaved if not path.exists()]


class _AnswerAndSave(Answerer):
    """A write stage of its own would be tasks, and Ray starts a process anew for each that comes after a pause."""

    def __call__(self, part: dict[str, Any], folder: Path) -> dict[str, Any]:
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
