"""s3:// and gs:// through pyarrow's file systems: the part of `Path` that a job uses, and a lease for a lock."""

import io
import logging
import os
import re
import secrets
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path, PurePosixPath
from typing import Any, Literal, NamedTuple, Self, TypeAlias

from shardline.errors import ConfigError

log = logging.getLogger(__name__)

_URL = re.compile(r"(?P<scheme>s3|gs)://(?P<user>anonymous@)?(?P<bucket>[\w.-]+)(?P<key>/[^?]*)?(?P<options>\?.*)?")
_CLAIM, _HEARTBEAT = ".shardline-run-", ".shardline-heartbeat"
_BEAT_SECONDS = 4.0
_MISSED_BEATS = 5  # After which a run counts as dead.


class _Status(NamedTuple):
    st_size: int
    st_mtime_ns: int


@dataclass(frozen=True)
class ObjectPath:
    """An object, or a prefix as a folder. It holds no connection and no credentials, so Ray may pickle it."""

    key: PurePosixPath  # From the bucket's name on.
    store: str  # The bucket's URL with pyarrow's options.
    claim: "ObjectPath | None" = field(default=None, compare=False)  # Writes are refused once this object is gone.

    def __str__(self) -> str:
        return f"{self.store.partition(':')[0]}://{self.key}"

    def __truediv__(self, name: str) -> Self:
        return replace(self, key=self.key / name)

    @property
    def url(self) -> str:
        bucket, mark, options = self.store.partition("?")
        return "/".join([bucket, *self.key.parts[1:]]) + mark + options

    @property
    def name(self) -> str:
        return self.key.name

    @property
    def suffix(self) -> str:
        return self.key.suffix if self.key.parent.name else ""  # A bucket's name may have dots.

    def with_name(self, name: str) -> Self:
        return replace(self, key=self.key.with_name(name))

    def exists(self) -> bool:
        return bool(self._info().type.name != "NotFound")

    def is_file(self) -> bool:
        return bool(self._info().is_file)

    def is_dir(self) -> bool:
        return bool(self._info().type.name == "Directory")

    def stat(self) -> _Status:
        info = self._info()
        return _Status(info.size, info.mtime_ns)

    def iterdir(self) -> list[Self]:
        from pyarrow.fs import FileSelector

        # On gs://, pyarrow's plain listing leaves out the folders that have no marker object, as most have not.
        selector = FileSelector(str(self.key), allow_not_found=True, recursive=self.store.startswith("gs:"))
        with self._store("list") as store:
            keys = [PurePosixPath(entry.path) for entry in store.get_file_info(selector)]
        depth = len(self.key.parts)
        return [self / name for name in {name for key in keys for name in key.parts[depth : depth + 1]}]

    def open(self, mode: Literal["rb"]) -> "io.BufferedReader":
        with self._store("read") as store:
            return io.BufferedReader(store.open_input_file(str(self.key)), 2**20)  # Each read is a request.

    def read_bytes(self) -> bytes:
        with self._store("read") as store, store.open_input_file(str(self.key)) as file:
            return bytes(file.read())

    def write_bytes(self, content: Any) -> None:
        """The object appears whole or not at all. `content` is any buffer."""
        self._check_claim()

        def upload() -> None:
            with self._store("write") as store, store.open_output_stream(str(self.key), compression=None) as file:
                file.write(content)

        # pyarrow cannot abort an upload: on any exception it commits what it has. So it gets one write, out of
        # Ctrl-C's reach.
        with ThreadPoolExecutor(1) as thread:
            thread.submit(upload).result()

    def upload(self, file: Path) -> None:
        import pyarrow

        with pyarrow.memory_map(str(file)) as mapped:
            self.write_bytes(mapped.read_buffer())

    def unlink(self, missing_ok: Literal[True]) -> None:
        self._check_claim()
        with self._store("delete") as store, suppress(FileNotFoundError):
            store.delete_file(str(self.key))

    def _check_claim(self) -> None:
        if self.claim and not self.claim.exists():
            raise ConfigError(f"Another run has taken over the output, so this one leaves {self} alone.")

    def _info(self) -> Any:
        with self._store("read") as store:
            return store.get_file_info(str(self.key))

    @contextmanager
    def _store(self, action: str) -> Iterator[Any]:
        try:
            yield _file_system(self.store)
        except (OSError, ValueError) as error:  # The second is for an unknown option.
            advice = "Check the URL, the credentials and the endpoint."
            raise ConfigError(f"Cannot {action} {self}: {str(error).rstrip('. ')}. {advice}") from error


Location: TypeAlias = Path | ObjectPath


def parse_location(flag: str, text: str) -> Location:
    if text and "://" not in text:
        return Path(os.path.abspath(os.path.expanduser(text)))
    if not (url := _URL.fullmatch(text)) or (url["user"] and url["scheme"] != "gs"):
        # The text may hold a password, so it is not repeated.
        raise ConfigError(f"{flag} must be a path, s3://BUCKET/KEY or gs://BUCKET/KEY, with no credentials in it.")
    scheme, user, bucket, key, options = url.groups("")
    return ObjectPath(PurePosixPath(bucket + key), f"{scheme}://{user}{bucket}{options}")


def as_argument(location: Location) -> str:
    return location.url if isinstance(location, ObjectPath) else str(location)


@cache
def _file_system(store: str) -> Any:
    from pyarrow.fs import FileSystem

    if store.startswith("gs:") and "retry_limit_seconds=" not in store:  # By default it retries for 15 minutes.
        store += f"{'&' if '?' in store else '?'}retry_limit_seconds=60"
    return FileSystem.from_uri(store)[0]


@contextmanager
def lease(folder: ObjectPath) -> Iterator[ObjectPath | None]:
    """Yields this run's claim on the folder, or None if a live run has it.

    A run writes its claim and then lists the others, so of two runs at least one sees the other. It deletes their
    claims only if the heartbeat stands still, which stops their writes should they wake. No clocks are compared.
    """
    claim, stop = folder / f"{_CLAIM}{secrets.token_hex(8)}", threading.Event()
    heartbeat = replace(folder / _HEARTBEAT, claim=claim)

    def beat() -> None:
        while not stop.wait(_BEAT_SECONDS):
            with suppress(ConfigError):  # The job's own writes report a lost store or claim.
                heartbeat.write_bytes(secrets.token_bytes(8))

    claim.write_bytes(b"")
    beating = threading.Thread(target=beat, daemon=True)
    try:
        others = [path for path in folder.iterdir() if path.name.startswith(_CLAIM) and path != claim]
        if others and (_is_beating(heartbeat) or not claim.exists()):
            yield None
            return
        for other in others:
            other.unlink(missing_ok=True)
        beating.start()
        yield claim
    finally:
        stop.set()
        with suppress(ConfigError):
            if beating.ident:
                beating.join()
                heartbeat.unlink(missing_ok=True)
        with suppress(ConfigError):
            claim.unlink(missing_ok=True)


def _is_beating(heartbeat: ObjectPath) -> bool:
    def read() -> bytes | None:
        return heartbeat.read_bytes() if heartbeat.exists() else None

    log.info("Waiting up to %g s to see whether another run is still writing.", _MISSED_BEATS * _BEAT_SECONDS)
    first = read()
    for _ in range(_MISSED_BEATS):
        time.sleep(_BEAT_SECONDS)
        if read() != first:
            return True
    return False
