"""JSONL, CSV and Parquet, read as a stream of numbered records."""

import codecs
import csv
import json
import re
import reprlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path
from typing import Any, TextIO

from shardline.batch.rows import (
    CONTENT_FIELDS,
    FRACTION_OPTIONS,
    ID_FIELDS,
    KNOWN_FIELDS,
    OPTIONS,
    WHOLE_NUMBER_OPTIONS,
    BadRow,
    field_name,
)
from shardline.errors import ConfigError

# A line's number, the fields on it by their known names, and what is wrong with it.
Record = tuple[int, dict[str, Any], BadRow | None]

_UNDECODED = re.compile("[\udc80-\udcff]")
_HEADER_LINES = 20  # Reports put a title above the header.
_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"
_NO_CONTENT = "has no column named prompt, messages or body."


def _open_text(path: Path) -> TextIO:
    """As `files.read_text` reads, but a line at a time, so that one bad byte need not spoil the rest."""
    with path.open("rb") as raw:
        wide = raw.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
    return path.open(encoding="utf-16" if wide else "utf-8-sig", errors="surrogateescape")


def _undecoded(text: str) -> bool:
    return not text.isascii() and _UNDECODED.search(text) is not None


def _read_jsonl(path: Path) -> Iterator[Record]:
    first = True
    with _open_text(path) as file:
        for number, line in enumerate(file, 1):
            text = line.lstrip("\ufeff").strip()  # Files joined with `cat` keep their byte-order marks.
            if text in ("", "\x1a"):  # Windows' `copy` ends a file with Ctrl-Z.
                continue
            if first and (text in ("[", "{") or text.startswith("[{")):
                raise ConfigError(
                    f"{path} is one JSON document, not one object a line. "
                    f"Convert it: jq -c '{'.' if text == '{' else '.[]'}' IN.json > IN.jsonl"
                )
            first = False
            try:
                yield number, _parse_line(text), None
            except BadRow as fault:
                yield number, {}, fault


def _parse_line(text: str) -> dict[str, Any]:
    if _undecoded(text):
        raise BadRow("The line is not UTF-8 text. Save the file as UTF-8.", "invalid_json")
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        cause = f"{error.msg.removesuffix(' at')} at column {error.colno}" if hasattr(error, "colno") else error  # type: ignore[union-attr]
        raise BadRow(f"The line is not valid JSON: {cause}.", "invalid_json") from None
    if not isinstance(value, dict):
        raise BadRow(f"The line holds {reprlib.repr(value)}; it must be a JSON object.", "invalid_json")
    return value if value.keys() <= KNOWN_FIELDS else {field_name(name): item for name, item in value.items()} | value


def _read_csv(path: Path) -> Iterator[Record]:
    csv.field_size_limit(2**30)  # The default is less than a long prompt.
    with _open_text(path) as file:
        header = _find_header(path, file)
        if header is None:
            return
        header_line, delimiter, padded, names = header
        reader = csv.reader(file, delimiter=delimiter, skipinitialspace=padded, strict=True)
        while True:
            line = header_line + reader.line_num + 1
            try:
                cells = next(reader, None)
            except csv.Error as error:
                if header_line + reader.line_num > line:  # Whether the lines that it swallowed are rows is unknown.
                    raise ConfigError(
                        f"{path}, line {line}: a quotation mark is never closed. Close it, or double it if it is text."
                    ) from None
                yield line, {}, BadRow(f"The quotation marks do not pair up ({error}). Double those that are text.")
                continue
            if cells is None:
                return
            text = "".join(cells)
            if _undecoded(text):
                raise ConfigError(f"{path} is not UTF-8 text (line {line}); save it as CSV UTF-8.")
            if text.strip() not in ("", "\x1a") and not _repeats_header(cells, names):
                yield line, *_read_cells(names, cells)


def _find_header(path: Path, file: TextIO) -> tuple[int, str, bool, list[str]] | None:
    """Its line, its delimiter, whether it pads that with spaces, and its names. None if the file is blank.

    Unless the header is padded, a space that starts a cell is part of the text, as in indented code.
    """
    lines = list(islice(iter(file.readline, ""), _HEADER_LINES))
    found = [(number, *header) for number, line in enumerate(lines, 1) if (header := _as_header(line))]
    if not found:
        if not any(line.strip() for line in chain(lines, file)):
            return None
        raise ConfigError(f"{path} {_NO_CONTENT} Name the columns in its first line.")
    number, delimiter, names = found[0]
    # A title, or a cell of a row, may be a word such as "Prompt". Two known names together are no accident.
    if _count_known(names) == 1:
        width = sum(map(bool, names))
        following = next((n for n, line in enumerate(lines, 1) if n > number and line.strip(f"{_DELIMITERS} \n")), 0)
        if width == 1 and found[1:] and found[1][0] == following and _count_known(found[1][2]) > 1:
            number, delimiter, names = found[1]
        for above, line in enumerate(lines[: number - 1], 1):
            if sum(map(bool, _names(line, delimiter))) == width > 1:
                raise ConfigError(
                    f"{path} {_NO_CONTENT} Line {number} has such a name, but line {above} looks like the header. "
                    "Rename a column, or remove the lines above the header."
                )
    _check_names(path, names)
    file.seek(0)
    for _ in range(number):
        file.readline()
    return number, delimiter, lines[number - 1].count(f"{delimiter} ") == len(names) - 1 > 0, names


def _as_header(line: str) -> tuple[str, list[str]] | None:
    for delimiter in (_NO_DELIMITER, *_DELIMITERS):
        if not set(names := _names(line, delimiter)).isdisjoint(CONTENT_FIELDS):
            return delimiter, names
    return None


def _names(line: str, delimiter: str) -> list[str]:
    return [field_name(cell) for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))]


def _count_known(names: list[str]) -> int:
    return len(KNOWN_FIELDS.intersection(names))


def _check_names(path: Path, names: list[str]) -> None:
    for name in KNOWN_FIELDS:
        if names.count(name) > 1:
            raise ConfigError(f"{path} has two columns named {name}. Rename or remove one.")


def _repeats_header(cells: list[str], names: list[str]) -> bool:
    """Files joined with `cat` keep their headers. A row of one cell is taken at its word."""
    return len(cells) == len(names) > 1 and all(
        len(cell) < 100 and field_name(cell.lstrip("\ufeff")) == name for cell, name in zip(cells, names, strict=True)
    )


def _read_cells(names: list[str], cells: list[str]) -> tuple[dict[str, Any], BadRow | None]:
    fields: dict[str, Any] = {name: cell for name, cell in zip(names, cells, strict=False) if name and cell}
    for name in fields.keys() & {*ID_FIELDS, "url", "method"}:
        fields[name] = fields[name].strip()
    width = max((index for index, name in enumerate(names, 1) if name), default=0)
    # Empty cells too many are a stray delimiter, unless the cell after the prompt reads like the rest of it.
    cut_short = len(cells) > len(names) and "prompt" in fields and re.match(r" \S", cells[names.index("prompt") + 1])
    if cut_short or any(cell.strip() for cell in cells[width:]):
        return fields, BadRow(f"The row has more cells than the {width} in the header. Quote text that has commas.")
    try:
        return fields | {name: _read_option(name, fields[name]) for name in fields.keys() & OPTIONS}, None
    except BadRow as fault:
        return fields, fault


def _read_option(name: str, cell: str) -> Any:
    text = cell.strip()
    if (name == "guided_regex" and text) or (name == "stop" and not text.startswith("[")):
        return cell
    if name in WHOLE_NUMBER_OPTIONS and re.fullmatch(r"\d{1,3}[.,]\d{3}", text):
        raise BadRow(f"'{name}' is {text!r}, which may or may not be thousands. Write it in digits alone.")
    if name in (*WHOLE_NUMBER_OPTIONS, *FRACTION_OPTIONS):
        for number in (int, float):
            with suppress(ValueError):
                return number(text.replace(",", ".").replace("\N{MINUS SIGN}", "-"))
    with suppress(ValueError, RecursionError):
        return json.loads(text.lower() if text.lower() in ("true", "false") else text)
    return cell if text else None  # The server will say what it takes.


def _read_parquet(path: Path) -> Iterator[Record]:
    import pyarrow
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
            names = {column: field_name(column) for column in file.schema_arrow.names}
            if set(names.values()).isdisjoint(CONTENT_FIELDS):
                raise ConfigError(f"{path} {_NO_CONTENT} Rename one of {list(names)}.")
            _check_names(path, list(names.values()))
            wanted = [column for column, name in names.items() if name in KNOWN_FIELDS]
            unread = dict.fromkeys(name for name in names.values() if name not in KNOWN_FIELDS)
            batches = file.iter_batches(batch_size=256, columns=wanted, use_threads=False)
            for number, row in enumerate((row for batch in batches for row in table_rows(batch)), 1):
                yield number, row | unread, None
    except pyarrow.ArrowException as error:
        raise ConfigError(f"{path} is not a whole Parquet file: {error}") from error


def table_rows(table: Any) -> list[dict[str, Any]]:
    """The known fields of each row of an Arrow table or batch."""
    known = table.select([column for column in table.schema.names if field_name(column) in KNOWN_FIELDS])
    rows: list[dict[str, Any]] = known.rename_columns(list(map(field_name, known.schema.names))).to_pylist(
        maps_as_pydicts="lossy"
    )
    return rows


READERS: dict[str, Callable[[Path], Iterator[Record]]] = {
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), _read_jsonl),
    **dict.fromkeys((".csv", ".tsv"), _read_csv),
    ".parquet": _read_parquet,
}


def read_records(path: Path) -> Iterator[Record]:
    try:
        yield from READERS[path.suffix.lower()](path)
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror or error}.") from error
    except UnicodeError as error:
        raise ConfigError(f"{path} starts as UTF-16 text and goes on as something else; save it as UTF-8.") from error
