"""The command's Ray Data pipeline: read the parts that are not saved, answer them, and save each as it finishes.

To Ray Data a part is one row and one block, so that nothing on the way can split or merge it. Both ends run on the
driver's node, which is thus the only one that needs to see the files.
"""

import pickle
from collections.abc import Iterable, Iterator
from itertools import groupby
from pathlib import Path
from typing import Any

import pyarrow
import ray.data
from ray.data import Datasink, Datasource, ReadTask
from ray.data.block import BlockMetadata

from shardline.batch.inputs import Input
from shardline.batch.options import Options
from shardline.batch.output import save_part
from shardline.batch.pipeline import Answerer, beside_driver, configure, stage_arguments
from shardline.batch.rows import result_line


def answer_parts(board: Any, options: Options, source: Input, part_rows: int, saved: set[int], folder: Path) -> None:
    parts = ray.data.read_datasource(_ReadParts(source, part_rows, saved), override_num_blocks=1, **beside_driver())
    answered = configure(parts.map(_AnswerPart, **stage_arguments(board, options)))
    answered.context.target_max_block_size = 1
    answered.write_datasink(_SaveParts(folder), ray_remote_args=beside_driver(), concurrency=1)


class _ReadParts(Datasource):
    """One task reads it all, in order: line numbers and repeated ids need that, and it far outruns any model."""

    def __init__(self, source: Input, part_rows: int, saved: set[int]) -> None:
        super().__init__()
        self._source, self._part_rows, self._saved = source, part_rows, saved

    def estimate_inmemory_data_size(self) -> None:
        return None

    def get_read_tasks(self, *args: Any, **options: Any) -> list[ReadTask]:
        return [ReadTask(lambda: self._blocks(), BlockMetadata(num_rows=None, size_bytes=None, exec_stats=None))]

    def _blocks(self) -> Iterator[Any]:
        for number, group in groupby(self._source.rows(), lambda row: (row.number - 1) // self._part_rows):
            if number not in self._saved:
                rows = list(group)
                for file in {row.file for row in rows}:
                    self._source.check_unchanged(file)
                yield pyarrow.table({"part": [number], "rows": [pickle.dumps(rows)]})


class _AnswerPart(Answerer):
    def __call__(self, part: dict[str, Any]) -> dict[str, Any]:
        rows = pickle.loads(part["rows"])
        outcomes = self.answer([row.work for row in rows])
        return {"part": part["part"], "lines": b"".join(map(result_line, rows, outcomes))}


class _SaveParts(Datasink[None]):
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def write(self, blocks: Iterable[Any], ctx: Any) -> None:
        for block in blocks:
            for part in block.to_pylist():
                save_part(self._folder, part["part"], part["lines"])
