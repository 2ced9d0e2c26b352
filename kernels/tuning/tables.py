"""Tuned tables on disk: one JSON file a GPU, shipped in `kernels/tuned` or written to the cache by `shardline tune`."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from shardline.errors import ConfigError
from shardline.kernels.dispatch import Tuned
from shardline.kernels.matmul import BLAS, GEMM
from shardline.kernels.matmul.shapes import TABLE_FIELDS, Matmul, MatmulTiles
from shardline.kernels.platform import Platform
from shardline.system.files import cache_folder, read_json_object

FORMAT_VERSION = 2
SHIPPED = Path(__file__).parents[1] / "tuned"

MatmulTable = dict[Matmul, Tuned]


def table_path(platform: Platform, folder: Path | None = None) -> Path:
    return (folder or cache_folder() / "tuned") / f"{re.sub(r'[^a-z0-9]+', '-', platform.name.lower()).strip('-')}.json"


def load_tables(platform: Platform) -> MatmulTable:
    """The user's own measurements win over the shipped ones."""
    table = read_table(table_path(platform, SHIPPED))
    for matmul, (name, tiles) in read_table(table_path(platform)).items():
        # A version 1 entry was never timed against the CUDA kernels. It beats them where the shipped entry does.
        if name is None and table.get(matmul, Tuned()).implementation in (GEMM.name, BLAS.name):
            name = GEMM.name if tiles else BLAS.name
        table[matmul] = Tuned(name, tiles)
    return table


def read_table(path: Path) -> MatmulTable:
    if not path.exists():
        return {}
    stored = read_json_object(path)
    advice = "Move it away; `shardline tune` can write a new one."
    if (version := stored.get("version")) not in (1, FORMAT_VERSION):
        raise ConfigError(f"{path} has format {version!r}; this release reads 1 and {FORMAT_VERSION}. {advice}")
    try:
        entries = _migrate_version_1(stored["products"]) if version == 1 else stored["matmuls"]
        table = {Matmul(*key): Tuned(name, tiles and MatmulTiles(*tiles)) for key, name, tiles in entries}
        impossible = [matmul for matmul, (_, tiles) in table.items() if not _possible(matmul, tiles)]
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise ConfigError(f"{path} is not a table of tiles ({error!r}). {advice}") from error
    for matmul in impossible:
        tiles = list(table[matmul].tiles or ())
        raise ConfigError(f"{path} gives {list(matmul[:TABLE_FIELDS])} the impossible tiles {tiles}. {advice}")
    return table


def write_table(path: Path, table: MatmulTable) -> None:
    """One matmul a line, so that tables diff well. The file is replaced whole or not at all."""
    columns = [Matmul._fields[:TABLE_FIELDS], "implementation", MatmulTiles._fields]
    header = json.dumps({"version": FORMAT_VERSION, "columns": columns})
    lines = ",\n".join(json.dumps([matmul[:TABLE_FIELDS], *table[matmul]]) for matmul in sorted(table))
    partial = path.with_suffix(".partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        partial.write_text(f'{header[:-1]}, "matmuls": [\n{lines}\n]}}\n')
        partial.replace(path)
    except OSError as error:
        raise ConfigError(
            f"Cannot write {path}: {error.strerror}. Set SHARDLINE_CACHE_DIR to a writable folder."
        ) from error


def _migrate_version_1(entries: list[Any]) -> Iterator[tuple[Matmul, None, Any]]:
    """It named no implementations, wrote BLAS as tiles of zeros, and had one bucket for 129 to 256 tokens."""
    renamed: dict[Any, Any] = {"fp8-widened": "w8a16", "fp8-widened-32": "w8a32"}
    for (role, arithmetic, *sizes), tiles in entries:
        matmul = Matmul(role, renamed.get(arithmetic, arithmetic), *sizes)
        for tokens in (192, 256) if matmul.tokens == 256 else (matmul.tokens,):
            yield matmul._replace(tokens=tokens), None, tiles if any(tiles[:4]) else None


def _possible(matmul: Matmul, tiles: MatmulTiles | None) -> bool:
    if tiles is None:
        return matmul.suits_blas
    positive = all(type(size) is int and size > 0 for size in tiles)
    return positive and all(size.bit_count() == 1 for size in (tiles.tokens, tiles.outputs, tiles.inputs, tiles.warps))
