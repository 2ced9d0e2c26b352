"""CSV and TSV, as spreadsheets export them and as people type them."""

import csv
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, islice
from typing import Any, NamedTuple

from shardline.batch.objects import Location
from shardline.batch.records import NO_CONTENT, AmbiguousRows, Record, check_columns, has_undecoded_bytes
from shardline.batch.rows import (
    CONTENT_FIELDS,
    ID_FIELDS,
    POOLING_CONTENT,
    BadRow,
    field_name,
    known_fields,
    parse_json_or_keep,
)
from shardline.errors import ConfigError
from shardline.system.files import open_text

_HEADER_LINES = 20  # Reports put a title above the header.
_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"
_SNIFF_CHARACTERS = 500  # The time of csv.Sniffer is far from linear.
# A delimiter, here "\n", that follows an open bracket or separates thousands.
_INSIDE_TEXT = re.compile(r"[(\[{][^)\]}]*\n|\s\W?\d{1,3}\n\d{3}\b")


class _Header(NamedTuple):
    line: int
    text: str
    delimiter: str
    padded: bool  # A space follows each delimiter. Otherwise a cell's leading space is text, as in indented code.
    names: list[str]


def _count_known(names: list[str]) -> int:
    return len(known_fields(names) & set(names))


def read_csv(path: Location) -> Iterator[Record]:
    csv.field_size_limit(2**30)  # The default is less than a long prompt.
    with open_text(path, errors="surrogateescape") as file:
        top = list(islice(file, _HEADER_LINES))
        content = POOLING_CONTENT if _is_for_pooling(top) else CONTENT_FIELDS
        if (header := _find_header(path, top, content)) is None:
            if any(line.strip() for line in chain(top, file)):
                raise ConfigError(f"{path} {NO_CONTENT} Name the columns in its first line.")
            return
        title_lines = header.line - 1 if any(line.strip() for line in top[: header.line - 1]) else 0
        lines = chain(top[header.line :], file)
        reader = csv.reader(lines, delimiter=header.delimiter, skipinitialspace=header.padded, strict=True)
        while True:
            line = header.line + reader.line_num + 1
            try:
                cells = next(reader, None)
            except csv.Error as error:
                if header.line + reader.line_num > line:  # Whether the lines that it swallowed are rows is unknown.
                    raise ConfigError(
                        f"{path}, line {line}: a quotation mark is never closed. Close it, or double it if it is text."
                    ) from None
                fault = BadRow(f"The quotation marks do not pair up ({error}). Double those that are text.")
                yield Record(line, {}, fault)
                continue
            if cells is None:
                return
            text = "".join(cells)
            if has_undecoded_bytes(text):
                raise ConfigError(f"{path} is not UTF-8 text (line {line}); save it as CSV UTF-8.")
            # Files joined with `cat` keep their headers, and Windows' `copy` ends a file with Ctrl-Z.
            if text.strip() in ("", "\x1a") or (names := _as_names(cells)) == header.names:
                continue
            last = header.line + reader.line_num
            record = _read_cells(header.names, cells, line, content)
            if last > line and _hides_rows(header, cells, path.suffix.lower() == ".tsv"):
                message = (
                    f"A quotation mark joins lines {line} to {last} into one row, but they look like separate rows. "
                    'If the mark is text, write its cell like """Hi"" there". '
                    "If they are one row, put the header's names in quotation marks."
                )
                record = record._replace(fault=AmbiguousRows(message))
            elif _count_known(names) > 1 and not set(names).isdisjoint(CONTENT_FIELDS + content):
                message = f"This header differs from the one in line {header.line}. Give its rows a file of their own."
                record = record._replace(fault=AmbiguousRows(message))
            elif title_lines and cells == ["```"]:
                record = record._replace(fault=BadRow("The line is a Markdown code fence. Remove it."))
            yield record._replace(last_line=last, title_lines=title_lines)


def _is_for_pooling(lines: list[str]) -> bool:
    """A title may be a word such as "Input", and a text to embed may be one such as "body"."""
    prompts, pooled = (next(_headers(lines, content), None) for content in (CONTENT_FIELDS, POOLING_CONTENT))
    if not prompts or not pooled or prompts.line <= pooled.line or _count_known(prompts.names) > 1:
        return not prompts
    has_rows_between = any(line.strip(f"{_DELIMITERS} \n") for line in lines[pooled.line : prompts.line - 1])
    return has_rows_between or sum(map(bool, pooled.names)) == sum(map(bool, prompts.names)) > 1


def _headers(lines: list[str], content: tuple[str, ...]) -> Iterator[_Header]:
    return (header for number, line in enumerate(lines, 1) if (header := _as_header(number, line, content)))


def _find_header(path: Location, lines: list[str], content: tuple[str, ...]) -> _Header | None:
    if not (found := list(_headers(lines, content))):
        return None
    header = found[0]
    # A title, or a cell of a row, may be a word such as "Prompt". Two known names together are no accident.
    if _count_known(header.names) <= 1:
        width = sum(map(bool, header.names))
        filled = (number for number, line in enumerate(lines, 1) if line.strip(f"{_DELIMITERS} \n"))
        following = next((number for number in filled if number > header.line), 0)
        if width == 1 and found[1:] and found[1].line == following and _count_known(found[1].names) > 1:
            header = found[1]
        for above, line in enumerate(lines[: header.line - 1], 1):
            if sum(map(bool, _names(line, header.delimiter))) == width > 1:
                raise ConfigError(
                    f"{path} {NO_CONTENT} Line {header.line} has such a name, but line {above} looks like the header. "
                    "Rename a column, or remove the lines above the header."
                )
    check_columns(path, header.names)
    return header


def _as_header(number: int, line: str, content: tuple[str, ...]) -> _Header | None:
    """The line as a header, if it names a column of prompts. Only headers are sniffed: prompts are full of commas."""
    if not any(name in line.lower() for name in content):
        return None
    for delimiter, padded in chain([(_NO_DELIMITER, False)], _sniff(line[:_SNIFF_CHARACTERS])):
        if not set(names := _names(line, delimiter)).isdisjoint(content):
            return _Header(number, line, delimiter, padded, names)
    return None


def _sniff(line: str) -> Iterator[tuple[str, bool]]:
    """Each likely delimiter, best first, and whether a space follows it. A name may hold one, as in `Notes, other`."""
    delimiters = _DELIMITERS
    with suppress(csv.Error):
        while delimiters:
            dialect = csv.Sniffer().sniff(line, delimiters)
            yield dialect.delimiter, dialect.skipinitialspace
            delimiters = delimiters.replace(dialect.delimiter, "")


def _names(line: str, delimiter: str) -> list[str]:
    return [field_name(cell) for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))]


def _as_names(cells: list[str]) -> list[str]:
    """A row's cells as column names, to spot a repeated header. A row of one cell is never a header."""
    could_be = len(cells) > 1 and all(len(cell) < 100 for cell in cells)
    return [field_name(cell) for cell in cells] if could_be else []


def _hides_rows(header: _Header, cells: list[str], is_tsv: bool) -> bool:
    """Whether a quoted cell of several lines may be rows between two stray marks, as in `"Hello` ... `12"`."""
    if header.text.lstrip().startswith('"'):  # Whatever wrote this file knows how to quote.
        return False
    if header.delimiter == _NO_DELIMITER:  # In CSV, quoting is the standard. Most TSV has none.
        return is_tsv
    for column, cell in enumerate(cells):
        if lines := [line for line in cell.split("\n") if line.strip()]:
            # The first line lacks the cells before this column, and the last lacks those after it.
            rows = sum(_is_like_row(header, line, cells) for line in lines[bool(column) :])
            if 2 * rows > len(lines) - 1 > 0:
                return True
    return False


def _is_like_row(header: _Header, line: str, cells: list[str]) -> bool:
    """Whether a line of a quoted cell is like `cells`, the row that holds it."""
    parts = line.split(header.delimiter)
    if header.delimiter == "\t":  # In text, tabs come only as indentation.
        return len(parts) > 1 and (bool(parts[0].strip()) or len(parts) == len(header.names) > 2)
    if not 1 < len(parts) <= len(header.names) or not "".join(parts[1:]).strip():
        return False
    if (parts[1][:1] == " " and not header.padded) or _INSIDE_TEXT.search(f"{parts[0][-100:]}\n{parts[1][:4]}"):
        return False
    return all(
        part.strip().isdigit() if cell.strip().isdigit() else len(part.split()) <= 1
        for name, part, cell in zip(header.names, parts, cells, strict=False)
        if name in ID_FIELDS
    )


def _read_cells(names: list[str], cells: list[str], line: int, content: tuple[str, ...]) -> Record:
    fields: dict[str, Any] = {
        name: cell
        for name, cell in zip(names, cells, strict=False)
        if name and (cell if name in ("prompt", "stop") else cell.strip())
    }
    for name in fields.keys() & {*ID_FIELDS, "url", "method"}:
        fields[name] = fields[name].strip()
    if fields.get("stop", "").lstrip().startswith("["):
        fields["stop"] = parse_json_or_keep(fields["stop"])
    width = max((index for index, name in enumerate(names, 1) if name), default=0)
    # Empty cells too many are a stray delimiter, unless the cell after the prompt reads like the rest of it.
    texts = fields.keys() & {"prompt", *set(content).intersection(POOLING_CONTENT)}
    cut_short = len(cells) > len(names) and any(re.match(r" \S", cells[names.index(name) + 1]) for name in texts)
    if cut_short or any(cell.strip() for cell in cells[width:]):
        fault = BadRow(f"The row has more cells than the {width} in the header. Quote text that has commas.")
        return Record(line, fields, fault)
    return Record(line, fields)
