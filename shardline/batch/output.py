"""The output and the state from which a job resumes.

Results are saved in parts of a fixed number of rows. A part appears whole, by a rename or as one object, so the parts
that exist are the only record of progress. Beside them is a manifest of the job, which a later run must match.
"""

import fcntl
import hashlib
import json
import os
import re
import secrets
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from errno import EDQUOT, ENOSPC
from pathlib import Path
from typing import Any

from shardline.batch.objects import Location, ObjectPath, lease
from shardline.errors import ConfigError
from shardline.system.files import reading

STATE_VERSION = 2  # Version 1 had other defaults for rows, which its jobs keep: see `read_request`.

_MANIFEST, _LOCK, _SUCCESS = ".shardline-batch", ".shardline-lock", "_SUCCESS"
_UNFINISHED = ".shardline-unfinished-"
_PART = re.compile(r"part-(\d{8})\.jsonl")
_LEAST_PART_ROWS, _MOST_PART_ROWS = 8, 500
_ENOUGH_PARTS = 60
_PART_BYTES = 2**20


def is_output(path: Location) -> bool:
    """Whether a job wrote this file or folder, which makes it no job's input."""
    return (path / _MANIFEST if path.is_dir() else _state_folder(path) / _MANIFEST).exists()


def rows_in_a_part(rows: int, size_bytes: int) -> int:
    """The size of a part: small, since a crash loses unsaved parts, but not tiny, since each is a task and a file."""
    wanted = min(rows // _ENOUGH_PARTS, _PART_BYTES * rows // max(size_bytes, 1), _MOST_PART_ROWS)
    return max(wanted, _LEAST_PART_ROWS)


def part_path(folder: Location, number: int) -> Location:
    return folder / f"part-{number:08d}.jsonl"


def saved_parts(folder: Location) -> set[int]:
    return {int(match[1]) for path in folder.iterdir() if (match := _PART.fullmatch(path.name))}


def save_part(folder: Location, number: int, lines: bytes) -> None:
    _write_whole(part_path(folder, number), [lines])


class Output:
    """A job's output. Call `claim`, then `begin`, and `finish` once every part is saved in `folder`."""

    def __init__(self, path: Location) -> None:
        self.path = path
        self._single = path.suffix.lower() == ".jsonl"
        self.folder = _state_folder(path) if self._single else path
        self._manifest: dict[str, Any] = {}

    @contextmanager
    def claim(self) -> Iterator[None]:
        """Keep other runs out."""
        self._check_ours()
        with self._lease(self.folder) if isinstance(self.folder, ObjectPath) else self._lock(self.folder):
            self._read_manifest()
            yield

    @contextmanager
    def _lease(self, folder: ObjectPath) -> Iterator[None]:
        with lease(folder) as claim:
            if claim is None:
                raise self._busy()
            assert isinstance(self.path, ObjectPath)
            self.path, self.folder = replace(self.path, claim=claim), replace(folder, claim=claim)
            try:
                yield
            finally:
                with suppress(ConfigError):
                    self._tidy()

    @contextmanager
    def _lock(self, folder: Path) -> Iterator[None]:
        """The system drops the lock however this process ends."""
        made = not folder.exists()
        with _writing(folder):
            folder.mkdir(parents=True, exist_ok=True)
            lock = (folder / _LOCK).open("a")
        with lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                held = os.path.samestat(os.fstat(lock.fileno()), (folder / _LOCK).stat())
            except (BlockingIOError, FileNotFoundError):
                held = False
            except OSError as error:
                raise ConfigError(f"Cannot lock {folder}: {error.strerror}. Use another file system.") from error
            if not held:
                raise self._busy()
            try:
                yield
            finally:
                with suppress(OSError):
                    if self._tidy():
                        (folder / _LOCK).unlink()
                        if made:
                            folder.rmdir()

    def begin(self, job: Mapping[str, Any], part_rows: int) -> int:
        """`job` names everything that decides the results. Returns the rows in a part, which a resumed job keeps."""
        if self._has_results():
            before = self._manifest["job"]
            for name in (*job, *before):
                if before.get(name) != job.get(name):
                    raise self.mismatch(f"another {name}{_contrast(before.get(name), job.get(name))}")
        else:
            self._manifest = {"version": STATE_VERSION, "job": job, "part_rows": part_rows}
            self._write_manifest()
            (self.folder / _SUCCESS).unlink(missing_ok=True)
        return int(self._manifest["part_rows"])

    def pin_server(self, fingerprint: str | None) -> None:
        """Record the server's `system_fingerprint`, or refuse a server whose answers would differ from those saved."""
        before = self._manifest.get("system_fingerprint")
        if before is not None and before != fingerprint:
            raise self.mismatch(f"another checkpoint or other server settings{_contrast(before, fingerprint)}")
        if before != fingerprint:
            self._manifest["system_fingerprint"] = fingerprint
            self._write_manifest()

    @property
    def is_pinned(self) -> bool:
        return "system_fingerprint" in self._manifest

    @property
    def resumes_version_1(self) -> bool:
        return self._manifest.get("version") == 1 and self._has_results()

    def mismatch(self, difference: str) -> ConfigError:
        return ConfigError(
            f"{self.path} holds the results of a job with {difference}. Resume that job as it was, choose another "
            f"--output, or start over by deleting {self.path if self.complete else self.folder}."
        )

    @property
    def complete(self) -> bool:
        """Whether the one file of results is already there. A folder is complete when it has all its parts."""
        return self._single and self.path.exists()

    def finish(self, parts: int) -> list[Location]:
        """Returns the files of results, in order."""
        files = [part_path(self.folder, number) for number in range(parts)]
        if not self.complete and (lost := set(range(parts)) - saved_parts(self.folder)):
            raise ConfigError(f"{files[min(lost)]} was removed while the job ran. Run the same command again.")
        if not self._single:
            _write_whole(self.folder / _SUCCESS, [])
            return files
        if self.complete:
            self._check_joined()  # Somebody may have put a file there in the meantime.
        else:
            self._join(files)
        for file in files:
            file.unlink(missing_ok=True)
        return [self.path]

    def _join(self, files: list[Location]) -> None:
        folder = self.folder
        with nullcontext(folder) if isinstance(folder, Path) else tempfile.TemporaryDirectory() as scratch:
            joined = Path(scratch) / "joined.jsonl"
            _write_whole(joined, (file.read_bytes() for file in files))
            # Recorded first, so that after a crash the file is known to be ours.
            self._manifest["output_sha256"] = _digest(joined)
            self._write_manifest()
            if isinstance(self.path, ObjectPath):
                self.path.upload(joined)
                return
            with _writing(self.path):
                shutil.move(joined, self.path)
                _sync_folder(self.path.parent)

    def _check_ours(self) -> None:
        if self._single and self.path.is_dir():
            raise ConfigError(f"{self.path} is a folder. Choose another --output.")
        if self.complete and not (self.folder / _MANIFEST).exists():
            raise self._would_overwrite()
        if self.folder.exists() and not self.folder.is_dir():
            raise ConfigError(f"{self.folder} is a file. Give --output a new folder, or a new name ending in .jsonl.")
        with _writing(self.folder):
            others = self.folder.exists() and any(not path.name.startswith(".") for path in self.folder.iterdir())
        if others and not (self.folder / _MANIFEST).exists():
            raise ConfigError(f"The folder {self.folder} already holds other files. Give --output a new or empty one.")

    def _read_manifest(self) -> None:
        if (self.folder / _MANIFEST).exists():
            with reading(self.folder / _MANIFEST), suppress(ValueError):
                self._manifest = json.loads((self.folder / _MANIFEST).read_bytes())
            has_fields = isinstance(self._manifest, dict) and self._manifest.keys() >= {"job", "part_rows"}
            if not has_fields or self._manifest.get("version") not in (1, STATE_VERSION):
                self._manifest = {}
                raise ConfigError(
                    f"{self.folder / _MANIFEST} is damaged, or is from a later Shardline. "
                    "Resume with the release that wrote it, or choose another --output."
                )
        if self.complete:
            self._check_joined()

    def _check_joined(self) -> None:
        if _digest(self.path) != self._manifest.get("output_sha256"):
            raise self._would_overwrite()

    def _busy(self) -> ConfigError:
        return ConfigError(f"Another run is writing {self.path}. Wait for it, or choose another --output.")

    def _would_overwrite(self) -> ConfigError:
        return ConfigError(f"{self.path} exists and is not as this job wrote it. Move it, or choose another --output.")

    def _has_results(self) -> bool:
        return self.complete or bool(saved_parts(self.folder))

    def _write_manifest(self) -> None:
        _write_whole(self.folder / _MANIFEST, [json.dumps(self._manifest, indent=2).encode()])

    def _tidy(self) -> bool:
        """Remove temporary files, and the manifest too if no result was saved. Returns whether the job is gone."""
        for stale in [path for path in self.folder.iterdir() if path.name.startswith(_UNFINISHED)]:
            stale.unlink(missing_ok=True)
        if self._has_results() or (not self._manifest and (self.folder / _MANIFEST).exists()):
            return False
        (self.folder / _MANIFEST).unlink(missing_ok=True)
        return True


def _state_folder(file: Location) -> Location:
    return file.with_name(f"{file.name}.state")


def _contrast(before: object, now: object) -> str:
    shown = [json.dumps(value) if value is not None else "not set" for value in (before, now)]
    return "" if "sha256:" in "".join(shown) else f" ({shown[0]} then, {shown[1]} now)"


def _digest(path: Location) -> str:
    with _writing(path), path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _write_whole(path: Location, pieces: Iterable[bytes]) -> None:
    """Write atomically: after a crash or a power cut, `path` is as it was or has all the pieces."""
    if isinstance(path, ObjectPath):
        path.write_bytes(b"".join(pieces))
        return
    unfinished = path.with_name(f"{_UNFINISHED}{secrets.token_hex(8)}")
    with _writing(path):
        with unfinished.open("xb") as file:
            file.writelines(pieces)
            file.flush()
            os.fsync(file.fileno())
        unfinished.replace(path)
        _sync_folder(path.parent)


def _sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    with suppress(OSError):  # Some network file systems cannot, and need not.
        os.fsync(descriptor)
    os.close(descriptor)


@contextmanager
def _writing(path: Location) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        fix = " Free some space, and run the same command again." if error.errno in (ENOSPC, EDQUOT) else ""
        raise ConfigError(f"Cannot write {path}: {error.strerror or error}.{fix}") from error
