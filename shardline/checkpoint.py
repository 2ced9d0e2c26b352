"""What a checkpoint folder holds, from its safetensors headers alone."""

from dataclasses import dataclass
from pathlib import Path

from safetensors import SafetensorError, safe_open

from shardline.errors import ConfigError
from shardline.files import read_json_object

INDEX_FILE = "model.safetensors.index.json"
SINGLE_FILE = "model.safetensors"


@dataclass(frozen=True)
class StoredTensor:
    file: Path
    shape: tuple[int, ...]
    dtype: str  # As safetensors spells it: BF16, F16, F32, ...


def read_headers(folder: Path) -> dict[str, StoredTensor]:
    """List every tensor by name. Fails on a missing, truncated or corrupt file."""
    tensors: dict[str, StoredTensor] = {}
    for file in weight_files(folder):
        for name, stored in _read_header(file).items():
            if name in tensors:
                raise ConfigError(
                    f"Tensor {name} is in both {tensors[name].file} and {file.name}. Remove the stale file."
                )
            tensors[name] = stored
    return tensors


def read_index(folder: Path) -> list[str]:
    """The names of the weight files that the folder's index lists."""
    weight_map = read_json_object(folder / INDEX_FILE).get("weight_map")
    if not isinstance(weight_map, dict) or not all(isinstance(name, str) for name in weight_map.values()):
        raise ConfigError(f"{folder / INDEX_FILE} has no valid 'weight_map'. Download it again.")
    return sorted(set(weight_map.values()))


def weight_files(folder: Path) -> list[Path]:
    if (folder / SINGLE_FILE).exists():
        return [folder / SINGLE_FILE]
    if (folder / INDEX_FILE).exists():
        return [folder / name for name in read_index(folder)]
    if files := sorted(file for file in folder.glob("*.safetensors") if not file.name.startswith(".")):
        return files
    raise ConfigError(
        f"{folder} has no .safetensors file. Pickled weights (.bin, .pt) are never loaded: convert them, "
        "or pass --load-format dummy for random weights."
    )


def _read_header(file: Path) -> dict[str, StoredTensor]:
    try:
        with safe_open(file, framework="numpy") as opened:
            slices = {name: opened.get_slice(name) for name in opened.keys()}  # noqa: SIM118 (not a dict)
            return {
                name: StoredTensor(file, tuple(part.get_shape()), part.get_dtype()) for name, part in slices.items()
            }
    except FileNotFoundError as error:
        raise ConfigError(f"The weight file {file} is missing. Download it again.") from error
    except OSError as error:
        raise ConfigError(f"Cannot read {file}: {error}.") from error
    except SafetensorError as error:
        with file.open("rb") as raw:
            if raw.read(15) == b"version https:/":
                raise ConfigError(f"{file} is a Git LFS pointer, not weights. Run `git lfs pull`.") from error
        raise ConfigError(f"{file} is truncated or corrupt ({error}). Download it again.") from error
