"""The input as a whole: its files, its rows in order, and what can be known of it before a model loads."""

import hashlib
import logging
import os
import sqlite3
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from shardline.batch.formats import READERS, read_records
from shardline.batch.output import is_output
from shardline.batch.records import AmbiguousRows, Record
from shardline.batch.rows import KNOWN_FIELDS, BadRow, Outcome, Request, Row, read_id, read_request
from shardline.errors import ConfigError
from shardline.system.progress import byte_progress

log = logging.getLogger(__name__)

_MOST_NAMES = 20  # Of models and unused fields. The input chooses them, so they must not grow with it.


@dataclass(frozen=True)
class Survey:
    rows: int
    size_bytes: int
    digest: str
    models: list[str]  # Those that the rows name, commonest first.


class Input:
    def __init__(self, path: Path, defaults: Mapping[str, Any]) -> None:
        self._path, self._defaults = path, defaults
        self.version_1 = False  # Whether the job resumes from a version 1 record. See `read_request`.
        try:
            self._files = {file: _stamp(file) for file in _list_files(path)}
        except OSError as error:
            raise ConfigError(f"Cannot read {error.filename}: {error.strerror}.") from error

    def rows(self, note: Callable[[Path, Record], None] = lambda file, record: None) -> Iterator[Row]:
        number = 0
        with closing(_SeenIds()) as seen:
            for file in self._files:
                name = file.name if file == self._path else str(file.relative_to(self._path))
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
                        work = read_request(fields, self._defaults, self.version_1)
                        seen.add(custom_id, name, line)
                    except BadRow as bad:
                        work = Outcome(code=bad.code, message=str(bad))
                    yield Row(number, name, line, custom_id, work)
                self.check_unchanged(name)  # If it has lost rows, those that follow would take their numbers.

    def check_unchanged(self, name: str) -> None:
        """`name` is a row's `file`."""
        file = self._path if self._path in self._files else self._path / name
        if not file.exists() or _stamp(file) != self._files[file]:
            raise ConfigError(f"{file} changed while the job ran. Put it back, or run again with another --output.")

    def survey(self) -> Survey:
        """Read it all once, so that a file that cannot be used is refused before a model loads."""
        unused: set[str] = set()
        models: Counter[str] = Counter()
        remarks: dict[str, str] = {}  # The first of each kind, about lines that are not rows.

        def note(file: Path, record: Record) -> None:
            # A job that has begun must be able to finish, so there it is an error row.
            if isinstance(record.fault, AmbiguousRows) and not self.version_1:
                raise ConfigError(f"{file}, line {record.line}: {record.fault}")
            if record.title_lines:
                remarks.setdefault("title", f"Skipping {record.title_lines} line(s) above the header of {file}.")
            if record.last_line > record.line:
                lines = f"lines {record.line} to {record.last_line} of {file}"
                remarks.setdefault("lines", f"Quoted cells hold line breaks: {lines} are the first such row.")
            if len(unused) < _MOST_NAMES:
                unused.update(name[:50] for name in record.fields.keys() - KNOWN_FIELDS)

        rows, bad, first_bad = 0, 0, ""
        digest = self._digest()
        for row in self.rows(note):
            rows += 1
            if isinstance(row.work, Outcome):
                bad += 1
                first_bad = first_bad or f"{row.file}, line {row.line}: {row.work.message}"
            elif row.work.model in models or len(models) < _MOST_NAMES:
                models[row.work.model] += 1
        if not rows:
            raise ConfigError(f"{self._path} has no rows.")
        if bad == rows:
            raise ConfigError(f"No row of {self._path} can be used. {first_bad}")
        if bad:
            log.warning("%d of %d rows cannot be sent and will be error rows. The first is %s", bad, rows, first_bad)
        for remark in remarks.values():
            log.info("%s", remark)
        if unused:
            log.info("Ignoring the fields %s.", ", ".join(map(repr, sorted(unused)[:_MOST_NAMES])))
        return Survey(rows, self._size_bytes(), digest, [name for name, _ in models.most_common()])

    def _size_bytes(self) -> int:
        return sum(size for size, _ in self._files.values())

    def _digest(self) -> str:
        """Of the contents alone, so that the input may move between runs."""
        whole, done, total = hashlib.sha256(), 0, self._size_bytes()
        with byte_progress("Reading the input") as report:
            for path, (size, _) in self._files.items():
                try:
                    with path.open("rb") as file:
                        whole.update(hashlib.file_digest(file, "sha256").digest())
                except OSError as error:
                    raise ConfigError(f"Cannot read {path}: {error.strerror}.") from error
                report(done := done + size, total)
        return whole.hexdigest()


class _SeenIds:
    """In a temporary database, which has a cache of fixed size and no name on disk to leave behind."""

    def __init__(self) -> None:
        self._database = sqlite3.connect("")
        self._database.execute("CREATE TABLE seen (id BLOB PRIMARY KEY, place BLOB) WITHOUT ROWID")

    def add(self, custom_id: str, file: str, line: int) -> None:
        key = custom_id.encode(errors="surrogatepass")
        try:
            self._database.execute("INSERT INTO seen VALUES (?, ?)", (key, os.fsencode(f"{file}, line {line}")))
        except sqlite3.IntegrityError:
            (place,) = self._database.execute("SELECT place FROM seen WHERE id = ?", (key,)).fetchone()
            raise BadRow(f"The id is already that of {os.fsdecode(place)}.", "duplicate_custom_id") from None
        except sqlite3.OperationalError as error:
            raise ConfigError(f"Cannot keep the ids on disk: {error}. Set TMPDIR to a folder with room.") from None

    def close(self) -> None:
        self._database.close()


def _stamp(file: Path) -> tuple[int, int]:
    status = file.stat()
    return status.st_size, status.st_mtime_ns


def _list_files(path: Path) -> list[Path]:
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


def _walk(folder: Path) -> Iterator[Path]:
    for path in sorted(folder.iterdir()):
        # Spark's markers and Excel's lock files start like this.
        if not path.name.startswith((".", "_", "~$")) and not is_output(path):
            yield from _walk(path) if path.is_dir() else [path]
