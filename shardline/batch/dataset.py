"""From a Ray dataset to the same rows with their answers."""

import json
import math
from typing import Any, cast

import pyarrow
from ray.data import Dataset

from shardline.batch.answers import pooled_columns, text_and_finish_reason, token_counts
from shardline.batch.formats import table_rows
from shardline.batch.options import Options
from shardline.batch.output import rows_in_a_part
from shardline.batch.pipeline import Answerer, configure, execute, stage_arguments
from shardline.batch.progress import Progress
from shardline.batch.records import check_columns
from shardline.batch.rows import CONTENT_FIELDS, BadRow, Outcome, Request, field_name, read_request
from shardline.errors import ConfigError

_COLUMNS = pyarrow.schema(
    {
        "generated_text": pyarrow.string(),
        "finish_reason": pyarrow.string(),
        "prompt_tokens": pyarrow.int64(),
        "completion_tokens": pyarrow.int64(),
        "response": pyarrow.string(),
        "error": pyarrow.string(),
    }
)


def _new_columns(columns: list[str]) -> Any:
    if not (names := set(map(field_name, columns))).isdisjoint(CONTENT_FIELDS):
        return _COLUMNS
    pooled = pyarrow.field("embedding" if "input" in names else "scores", pyarrow.list_(pyarrow.float32()))
    return pyarrow.schema([pooled, *map(_COLUMNS.field, ("prompt_tokens", "error"))])


def answer_dataset(dataset: Dataset, options: Options) -> Dataset:
    # Whatever makes the rows runs first: it may fail, or need the CPUs and GPUs that the gangs are about to hold.
    dataset = cast(Dataset, dataset.materialize())
    if not (rows := dataset.count()):
        return dataset
    check_columns("The dataset", columns := dataset.columns() or [])
    if taken := [name for name in _new_columns(columns).names if name in columns]:
        raise ConfigError(f"The dataset already has the columns {taken}, which the answers need. Rename or drop them.")
    blocks = dataset.repartition(math.ceil(rows / rows_in_a_part(rows, dataset.size_bytes()))).materialize()

    def pipeline(board: Any) -> Dataset:
        stage = stage_arguments(board, options)
        answered = configure(blocks.map_batches(_AnswerTable, batch_size=None, batch_format="pyarrow", **stage))
        return cast(Dataset, answered.materialize())

    with Progress(rows, saved=0) as progress:
        return execute(options, pipeline, progress)


class _AnswerTable(Answerer):
    def __call__(self, table: Any) -> Any:
        outcomes = self.answer([self._read(fields) for fields in table_rows(table)])
        schema = _new_columns(table.schema.names)
        answers = pyarrow.Table.from_pylist([_answer_columns(each, schema) for each in outcomes], schema=schema)
        for name in schema.names:
            table = table.append_column(name, answers[name])
        return table

    def _read(self, fields: dict[str, Any]) -> Request | Outcome:
        if isinstance(fields.get("input"), list) and not all(type(each) is int for each in fields["input"]):
            return Outcome(code="invalid_row", message="'input' must be one text, or a list of token ids.")
        try:
            return read_request(
                fields, self.options.request_defaults, has_adapters=bool(self.options.settings.lora_modules)
            )
        except BadRow as bad:
            return Outcome(code=bad.code, message=str(bad))


def _answer_columns(outcome: Outcome, schema: Any) -> dict[str, Any]:
    if outcome.code is not None:
        return {"error": outcome.message}
    pooled = pooled_columns(outcome.body)
    if schema is not _COLUMNS:
        return token_counts(outcome.body) | pooled
    text, finish_reason = (None, None) if pooled else text_and_finish_reason(outcome.body)
    return {
        **token_counts(outcome.body),
        "generated_text": text,
        "finish_reason": finish_reason,
        "response": json.dumps(outcome.body),
    }
