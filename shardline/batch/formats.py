"""JSONL, CSV and Parquet, read as a stream of numbered records."""

import json
import reprlib
from collections.abc import Callable, Iterator
from decimal import Decimal
from typing import Any

from shardline.batch.csv_reader import read_csv
from shardline.batch.objects import Location
from shardline.batch.records import Record, check_columns, has_undecoded_bytes
from shardline.batch.rows import CONTENT_FIELDS, KNOWN_FIELDS, POOLING_CONTENT, BadRow, field_name, known_fields
from shardline.errors import ConfigError
from shardline.system.files import open_text, reading


def _read_jsonl(path: Location) -> Iterator[Record]:
    first = True
    with open_text(path, errors="surrogateescape") as file:
        for number, line in enumerate(file, 1):
            text = line.lstrip("\ufeff").strip()  # Files joined with `cat` keep their byte-order marks.
            if text in ("", "\x1a"):  # Windows' `copy` ends a file with Ctrl-Z.
                continue
            if first and (text == "{" or "".join(text[:50].split())[:2] in ("[", "[{")):
                raise ConfigError(
                    f"{path} is one JSON document, not one object a line. "
                    f"Convert it: jq -c '{'.' if text == '{' else '.[]'}' IN.json > IN.jsonl"
                )
            first = False
            try:
                yield Record(number, _parse_line(text))
            except BadRow as fault:
                yield Record(number, {}, fault)


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Refuse a second prompt on a line: `json` would keep it and lose the first."""
    value = dict(pairs)
    for name, item in pairs if len(value) < len(pairs) else ():
        is_content = name in (POOLING_CONTENT if value.keys().isdisjoint(CONTENT_FIELDS) else CONTENT_FIELDS)
        if is_content and item is not value[name]:
            raise BadRow(f"The line has '{name}' twice. Give each request a line of its own.", "invalid_json")
    return value


_DECODER = json.JSONDecoder(object_pairs_hook=_unique_keys)


def _parse_line(text: str) -> dict[str, Any]:
    if has_undecoded_bytes(text):
        raise BadRow("The line is not UTF-8 text. Save the file as UTF-8.", "invalid_json")
    try:
        value = _DECODER.decode(text)
    except (ValueError, RecursionError) as error:
        cause = f"{error.msg.removesuffix(' at')} at column {error.colno}" if hasattr(error, "colno") else error  # type: ignore[union-attr]
        raise BadRow(f"The line is not valid JSON: {cause}.", "invalid_json") from None
    if not isinstance(value, dict):
        raise BadRow(f"The line holds {reprlib.repr(value)}; it must be a JSON object.", "invalid_json")
    return value if value.keys() <= KNOWN_FIELDS else {field_name(name): item for name, item in value.items()} | value


def _read_parquet(path: Location) -> Iterator[Record]:
    import pyarrow
    import pyarrow.parquet

    try:
        with path.open("rb") as raw, pyarrow.parquet.ParquetFile(raw, buffer_size=2**20, pre_buffer=False) as file:
            check_columns(path, columns := file.schema_arrow.names)
            wanted = _known_columns(columns)
            unread = dict.fromkeys(field_name(column) for column in columns if column not in wanted)
            batches = file.iter_batches(batch_size=256, columns=wanted, use_threads=False)
            for number, row in enumerate((row for batch in batches for row in table_rows(batch)), 1):
                yield Record(number, row | unread)
    except (pyarrow.ArrowException, ValueError, OverflowError) as error:  # The last two are from damaged values.
        raise ConfigError(f"{path} is not a whole Parquet file: {error}") from error


def _known_columns(columns: list[str]) -> list[str]:
    known = known_fields(list(map(field_name, columns))) | {"model"}
    return [column for column in columns if field_name(column) in known]


def table_rows(table: Any) -> list[dict[str, Any]]:
    """The known fields of each row of an Arrow table or batch."""
    known = table.select(_known_columns(table.schema.names))
    return [
        {field_name(column.name): _as_written(row[column.name], column.type) for column in known.schema}
        for row in known.to_pylist(maps_as_pydicts="lossy")
    ]


def _as_written(value: Any, kind: Any) -> Any:
    """Arrow gives a column of objects one struct type, so each has every other row's keys as nulls. Drop them."""
    if isinstance(value, Decimal):
        return int(value) if value == int(value) else float(value)
    if not isinstance(value, list | dict):
        return value
    from pyarrow import types

    kind = getattr(kind, "storage_type", kind)
    if isinstance(value, list):
        return [_as_written(item, getattr(kind, "value_type", None)) for item in value]
    if kind is None or not types.is_struct(kind):  # A map has only its own keys.
        return {name: _as_written(item, getattr(kind, "item_type", None)) for name, item in value.items()}
    # In a JSON Schema, null means something under two keywords. If no row has another value there, it was written.
    meant = ("default", "const") if value.get("type") in (None, "null") else ("default",)
    return {
        field.name: _as_written(value[field.name], field.type)
        for field in kind
        if value[field.name] is not None or (field.name in meant and types.is_null(field.type))
    }


READERS: dict[str, Callable[[Location], Iterator[Record]]] = {
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), _read_jsonl),
    **dict.fromkeys((".csv", ".tsv"), read_csv),
    ".parquet": _read_parquet,
}


def read_records(path: Location) -> Iterator[Record]:
    try:
        with reading(path):
            yield from READERS[path.suffix.lower()](path)
    except UnicodeError as error:
        raise ConfigError(
            f"{path} starts as UTF-16 or UTF-32 text and goes on as something else; save it as UTF-8."
        ) from error
