"""The input as a whole: its files, its rows in order, and what can be known of it before a model loads."""

import hashlib
import logging
import os
import sqlite3
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass
from typing import Any

from shardline.batch.formats import READERS, read_records
from shardline.batch.objects import Location
from shardline.batch.output import is_output
from shardline.batch.records import AmbiguousRows, Record
from shardline.batch.rows import POOLING_ROUTES, BadRow, Outcome, Request, Row, known_fields, read_id, read_request
from shardline.errors import ConfigError
from shardline.system.files import reading
from shardline.system.progress import byte_progress

log = logging.getLogger(__name__)

_MOST_NAMES = 20  # Of models and unused fields. The input chooses them, so they must not grow with it.


@dataclass(frozen=True)
class Survey:
    rows: int
    digest: str
    models: list[str]  # Those that the rows name, commonest first.
    pooling_rows: int = 0
    generating_rows: int = 0


class Input:
    def __init__(self, path: Location, defaults: Mapping[str, Any], has_adapters: bool = False) -> None:
        self._path, self._defaults, self._has_adapters = path, defaults, has_adapters
        self.version_1 = False  # Whether the job resumes from a version 1 record. See `read_request`.
        with reading(path):
            self._files = {file: _stamp(file) for file in _list_files(path)}
        self.size_bytes = sum(size for size, _ in self._files.values())

    def rows(self, note: Callable[[Location, Record], None] = lambda file, record: None) -> Iterator[Row]:
        number = 0
        # The ids go in a temporary database, which has a cache of fixed size and no name on disk to leave behind.
        with closing(sqlite3.connect("")) as seen:
            seen.execute("CREATE TABLE seen (id BLOB PRIMARY KEY, place BLOB) WITHOUT ROWID")
            for file in self._files:
                name = file.name if file == self._path else str(file).removeprefix(str(self._path)).lstrip("/")
                for record in read_records(file):
                    line, fields, fault = record[:3]
                    number += 1
                    note(file, record)
                    custom_id = None
                    work: Request | Outcome
                    try:
                        custom_id = read_id(fields)
                        if fault is not None:
                            raise fault
                        custom_id = custom_id or f"row-{number}"
                        work = read_request(fields, self._defaults, self.version_1, self._has_adapters)
                        _claim_id(seen, custom_id, f"{name}, line {line}")
                    except BadRow as bad:
                        work = Outcome(code=bad.code, message=str(bad))
                    yield Row(number, name, line, custom_id, work)
                self.check_unchanged(name)  # If it has lost rows, those that follow would take their numbers.

    def check_unchanged(self, name: str) -> None:
        """Raise if the file that `Row.file` calls `name` has changed since the job began."""
        file = self._path if self._path in self._files else self._path / name
        if not file.exists() or _stamp(file) != self._files[file]:
            raise ConfigError(f"{file} changed while the job ran. Put it back, or run again with another --output.")

    def survey(self) -> Survey:
        """Read it all once, so that a file that cannot be used is refused before a model loads."""
        unused: set[str] = set()
        models: Counter[str] = Counter()
        remarks: dict[str, str] = {}  # The first of each kind, about lines that are not rows.

        def note(file: Location, record: Record) -> None:
            # A job that has begun must be able to finish, so there it is an error row.
            if isinstance(record.fault, AmbiguousRows) and not self.version_1:
                raise ConfigError(f"{file}, line {record.line}: {record.fault}")
            if record.title_lines:
                remarks.setdefault("title", f"Skipping {record.title_lines} line(s) above the header of {file}.")
            if record.last_line > record.line:
                lines = f"lines {record.line} to {record.last_line} of {file}"
                remarks.setdefault("lines", f"Quoted cells hold line breaks: {lines} are the first such row.")
            if len(unused) < _MOST_NAMES:
                unused.update(name[:50] for name in record.fields.keys() - known_fields(record.fields))

        rows, bad, pooling, first_bad = 0, 0, 0, ""
        digest = self._digest()
        for row in self.rows(note):
            rows += 1
            if isinstance(row.work, Outcome):
                bad += 1
                first_bad = first_bad or f"{row.file}, line {row.line}: {row.work.message}"
            elif row.work.model in models or len(models) < _MOST_NAMES:
                models[row.work.model] += 1
            pooling += isinstance(row.work, Request) and row.work.url in POOLING_ROUTES
        if not rows:
            raise ConfigError(f"{self._path} has no rows.")
        if bad == rows:
            raise ConfigError(f"No row of {self._path} can be used. {first_bad}")
        if bad:
            log.warning("%d of %d rows cannot be sent and will be error rows. The first is %s", bad, rows, first_bad)
        for remark in remarks.values():
            log.info("%s", remark)
        if unused := unused - {"model"} if self._has_adapters else unused:
            log.info("Ignoring the fields %s.", ", ".join(map(repr, sorted(unused)[:_MOST_NAMES])))
        return Survey(rows, digest, [name for name, _ in models.most_common()], pooling, rows - bad - pooling)

    def _digest(self) -> str:
        """A hash of the contents alone, so that the input may move between runs."""
        whole, done = hashlib.sha256(), 0
        with byte_progress("Reading the input") as report:
            for path, (size, _) in self._files.items():
                with reading(path), path.open("rb") as file:
                    whole.update(hashlib.file_digest(file, "sha256").digest())
                report(done := done + size, self.size_bytes)
        return whole.hexdigest()


def _claim_id(seen: sqlite3.Connection, custom_id: str, place: str) -> None:
    key = custom_id.encode(errors="surrogatepass")
    try:
        seen.execute("INSERT INTO seen VALUES (?, ?)", (key, os.fsencode(place)))
    except sqlite3.IntegrityError:
        (first,) = seen.execute("SELECT place FROM seen WHERE id = ?", (key,)).fetchone()
        raise BadRow(f"The id is already that of {os.fsdecode(first)}.", "duplicate_custom_id") from None
    except sqlite3.OperationalError as error:
        raise ConfigError(f"Cannot keep the ids on disk: {error}. Set TMPDIR to a folder with room.") from None


def _stamp(file: Location) -> tuple[int, int]:
    status = file.stat()
    return status.st_size, status.st_mtime_ns


def _list_files(path: Location) -> list[Location]:
    kinds = ", ".join(READERS)
    if path.is_file():
        if path.suffix.lower() not in READERS:
            raise ConfigError(f"Cannot tell the format of {path}. Its name must end in one of {kinds}.")
        return [path]
    if not path.is_dir():
        problem = "is a pipe or a device, which cannot be read twice" if path.exists() else "does not exist"
        raise ConfigError(f"--input {path} {problem}. Give a file or a folder.")
    found = list(_walk(path))
    if others := [file for file in found if file.suffix.lower() not in READERS]:
        log.warning("Skipping %d file(s) whose names end in none of %s, such as %s.", len(others), kinds, others[0])
    if len(others) == len(found):
        raise ConfigError(f"The folder {path} has no file whose name ends in one of {kinds}.")
    return [file for file in found if file.suffix.lower() in READERS]


def _walk(folder: Location) -> Iterator[Location]:
    paths: list[Location] = list(folder.iterdir())
    for path in sorted(paths, key=lambda path: path.name):
        # Spark's markers and Excel's lock files start like this.
        if not path.name.startswith((".", "_", "~$")) and not is_output(path):
            yield from _walk(path) if path.is_dir() else [path]
