"""Tables from earlier starts. Whatever is wrong with the cache, it only costs a new trial."""

import hashlib
import json
import os
from contextlib import suppress
from pathlib import Path

from shardline.system.files import cache_folder
from shardline.worker.collectives.rank_info import Seat
from shardline.worker.collectives.table import Table, algorithms, sizes

_VERSION = 1  # Raise it when the format, the trial or the kernel changes.


def load_table(seat: Seat, key: object) -> Table | None:
    with suppress(OSError, RuntimeError, ValueError, TypeError, KeyError):
        saved = json.loads(_path(key).read_text())
        fields = saved["table"]
        ours = [(most, algorithm) for most, algorithm in fields["ours"]]
        usable = all(most in sizes(seat) and algorithm in algorithms(seat) for most, algorithm in ours)
        if saved["version"] == _VERSION and usable and ours == sorted(ours):
            return Table(str(fields["reason"]), ours)
    return None


def save_table(key: object, table: Table) -> None:
    """Only a table from a trial in which nothing failed, so it has no workarounds."""
    fields = {"reason": table.reason, "ours": table.ours}
    with suppress(OSError, RuntimeError):  # The latter for a user with no home.
        path = _path(key)
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_suffix(f".{os.getpid()}")
        draft.write_text(json.dumps({"version": _VERSION, "key": key, "table": fields}, indent=1))
        draft.replace(path)


def forget_table(key: object) -> None:
    with suppress(OSError, RuntimeError):
        _path(key).unlink()


def _path(key: object) -> Path:
    folder = cache_folder()
    digest = hashlib.sha256(json.dumps(key, sort_keys=True).encode()).hexdigest()
    return folder / f"all-reduce-{digest[:16]}.json"
