"""What a checkpoint folder holds, from its safetensors headers."""

import json
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from safetensors import SafetensorError, safe_open

from shardline.errors import ConfigError
from shardline.system.files import read_json_object

INDEX_FILE = "model.safetensors.index.json"
SINGLE_FILE = "model.safetensors"
ITEM_BYTES = {"F64": 8, "F32": 4, "I32": 4, "F16": 2, "BF16": 2, "F8_E4M3": 1, "F8_E8M0": 1, "U8": 1}
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"


class StoredTensor(NamedTuple):
    file: Path
    shape: tuple[int, ...]
    dtype: str  # As safetensors spells it: BF16, F16, F32, ...
    span: range  # Its bytes in the file.


def read_headers(folder: Path) -> dict[str, StoredTensor]:
    """List every tensor by name. Fails on a missing, truncated or corrupt file."""
    tensors: dict[str, StoredTensor] = {}
    for file in weight_files(folder):
        held = read_header(file)
        if name := min(held.keys() & tensors.keys(), default=None):
            raise ConfigError(f"Tensor {name} is in both {tensors[name].file} and {file.name}. Remove the stale file.")
        tensors |= held
    return tensors


def read_index(folder: Path) -> list[str]:
    """The names of the weight files that the folder's index lists."""
    return sorted(set(read_weight_map(folder).values()))


def read_weight_map(folder: Path) -> dict[str, str]:
    """Each tensor's file, by the folder's index."""
    files = read_json_object(folder / INDEX_FILE).get("weight_map")
    if not (isinstance(files, dict) and files and all(isinstance(name, str) for name in files.values())):
        raise ConfigError(f"{folder / INDEX_FILE} has no valid 'weight_map'. Download it again.")
    return files


def refuse_adapter(model: str, names: Collection[str]) -> None:
    """Refuse a model whose file `names` include an adapter: transformers would apply it, and we would not."""
    if ADAPTER_CONFIG in names and (ADAPTER_WEIGHTS in names or "adapter_model.bin" in names):
        raise ConfigError(
            f"{model} holds a PEFT adapter ({ADAPTER_CONFIG}). Give its base model, in a folder without the "
            f"adapter_* files, and pass --lora-modules NAME={model}. Or merge it with PEFT's merge_and_unload()."
        )


def weight_files(folder: Path) -> list[Path]:
    """The files to load, chosen as transformers does."""
    refuse_adapter(str(folder), [file.name for file in folder.glob("adapter_*")])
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


def read_header(file: Path) -> dict[str, StoredTensor]:
    try:
        with safe_open(file, framework="numpy"), file.open("rb") as raw:  # It checks the header, but gives no offsets.
            start = 8 + int.from_bytes(raw.read(8), "little")
            header = json.loads(raw.read(start - 8))
        header.pop("__metadata__", None)
        return {
            name: StoredTensor(file, tuple(entry["shape"]), entry["dtype"], range(start + first, start + last))
            for name, entry in header.items()
            for first, last in [entry["data_offsets"]]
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
