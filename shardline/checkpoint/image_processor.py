"""The config of a checkpoint's image processor."""

from pathlib import Path
from typing import Any

from shardline.system.files import read_json_object

PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json")


def read_image_processor(folder: Path) -> dict[str, Any]:
    """transformers 5 saves it inside the first file, and earlier versions as the second. Empty if there is none."""
    outer, own = (read_json_object(folder / name) if (folder / name).exists() else {} for name in PROCESSOR_FILES)
    return inner if isinstance(inner := outer.get("image_processor"), dict) else own
