"""Tuned tables on disk: one JSON file a GPU, shipped in `tuned/` or written to the cache by `shardline tune`."""

import json
import re
from pathlib import Path

from shardline.errors import ConfigError
from shardline.files import cache_folder, read_json_object
from shardline.kernels.matmul.shapes import LIBRARY, Matmul, MatmulTiles
from shardline.kernels.platform import Platform

FORMAT_VERSION = 1
SHIPPED = Path(__file__).parents[1] / "tuned"

Table = dict[Matmul, MatmulTiles]


def table_path(platform: Platform, folder: Path | None = None) -> Path:
    return (folder or cache_folder() / "tuned") / f"{re.sub(r'[^a-z0-9]+', '-', platform.name.lower()).strip('-')}.json"


def load_tables(platform: Platform) -> Table:
    """The user's own measurements win over the shipped ones."""
    return read_table(table_path(platform, SHIPPED)) | read_table(table_path(platform))


def read_table(path: Path) -> Table:
    if not path.exists():
        return {}
    stored = read_json_object(path)
    advice = "Move it away; `shardline tune` can write a new one."
    if stored.get("version") != FORMAT_VERSION:
        raise ConfigError(f"{path} has format {stored.get('version')!r}; this release reads {FORMAT_VERSION}. {advice}")
    try:
        table = {Matmul(*matmul): MatmulTiles(*tiles) for matmul, tiles in stored["products"]}
    except (KeyError, TypeError, ValueError) as error:
        raise ConfigError(f"{path} is not a table of tiles ({error!r}). {advice}") from error
    for matmul, tiles in table.items():
        if tiles != LIBRARY and not _possible(tiles):
            raise ConfigError(f"{path} gives {list(matmul)} the impossible tiles {list(tiles)}. {advice}")
    return table


def _possible(tiles: MatmulTiles) -> bool:
    positive = all(type(size) is int and size > 0 for size in tiles)
    return positive and all(size.bit_count() == 1 for size in (tiles.tokens, tiles.outputs, tiles.inputs, tiles.warps))


def write_table(path: Path, table: Table) -> None:
    """One matmul a line, so that tables diff well. The file is replaced whole or not at all."""
    header = {"version": FORMAT_VERSION, "columns": [Matmul._fields, MatmulTiles._fields]}
    lines = ",\n".join(json.dumps(entry) for entry in sorted(table.items()))
    partial = path.with_suffix(".partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        partial.write_text(f'{json.dumps(header)[:-1]}, "products": [\n{lines}\n]}}\n')
        partial.replace(path)
    except OSError as error:
        raise ConfigError(
            f"Cannot write {path}: {error.strerror}. Set SHARDLINE_CACHE_DIR to a writable folder."
        ) from error
