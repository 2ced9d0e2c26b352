"""A LoRA adapter's files, as PEFT saves them."""

import hashlib
import math
import re
from pathlib import Path
from typing import NamedTuple

from shardline.checkpoint.config_fields import Fields
from shardline.checkpoint.headers import ADAPTER_CONFIG, ADAPTER_WEIGHTS, StoredTensor, read_header
from shardline.checkpoint.inventory import FLOATS
from shardline.errors import ConfigError
from shardline.system.files import read_json_object, reading

MERGE_ADVICE = "Merge the adapter into the model with PEFT's merge_and_unload(), and serve that."

_FACTOR = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_([AB])\.weight")
_UNSUPPORTED = (
    *("use_dora", "modules_to_save", "lora_bias", "trainable_token_indices", "layer_replication"),
    *("alora_invocation_tokens", "use_qalora", "use_bdlora", "arrow_config", "kasa_config"),
)
_CHANGES_THE_BASE = ("pissa", "olora", "corda", "loftq", "lora_ga", "astra")  # Of `init_lora_weights`.


class Pair(NamedTuple):
    name: str  # A's.
    a: StoredTensor
    b: StoredTensor


class PeftAdapter:
    def __init__(self, folder: Path) -> None:
        """Reads the config and the tensors' headers, and refuses whatever is more than plain LoRA."""
        self.folder = folder
        self._config = config = Fields(read_json_object(folder / ADAPTER_CONFIG), str(folder / ADAPTER_CONFIG))
        if config.values.get("peft_type") != "LORA":
            raise config.refuse("peft_type", "only LORA is supported")
        unsupported = [key for key in _UNSUPPORTED if config.values.get(key)]
        unsupported += ["bias"] * (config.values.get("bias", "none") != "none")
        if unsupported:
            raise config.refuse(unsupported[0], f"that is not supported. {MERGE_ADVICE[:-1]}")
        if str(config.values.get("init_lora_weights")).lower().startswith(_CHANGES_THE_BASE):
            advice = "Save it with PEFT's path_initial_model_for_weight_conversion"
            raise config.refuse("init_lora_weights", f"such an adapter was trained on changed base weights. {advice}")
        if not (folder / ADAPTER_WEIGHTS).exists():
            raise ConfigError(f"{folder} has no {ADAPTER_WEIGHTS}. Pickled weights (.bin) are never loaded.")
        self.pairs = self._pair_up(read_header(folder / ADAPTER_WEIGHTS))  # By module, in the class that was trained.

    def rank_and_scale(self, *paths: str) -> tuple[int, float]:
        """Of a module, or of a parameter that was targeted by itself. The first path that has a pattern counts."""
        rank, alpha = self._patterned("r", "rank_pattern", paths), self._patterned("lora_alpha", "alpha_pattern", paths)
        return int(rank), alpha / (math.sqrt(rank) if self._config.get("use_rslora", bool, False) else rank)

    def unused(self, tensor: str, reason: str) -> ConfigError:
        return ConfigError(f"The tensor {tensor} of {self.folder} would go unused: {reason}")

    def _patterned(self, key: str, patterns_key: str, paths: tuple[str, ...]) -> float:
        patterns = self._config.section(patterns_key)
        for path in paths:
            for pattern in patterns.values:
                try:
                    if re.fullmatch(rf"(?:.*\.)?(?:{pattern})", path):
                        return patterns.get(pattern, float)
                except re.error as error:
                    raise patterns.refuse(pattern, f"the pattern is broken ({error})") from error
        return self._config.get(key, float, 8.0)

    def _pair_up(self, tensors: dict[str, StoredTensor]) -> dict[str, Pair]:
        pairs = {}
        for name, tensor in sorted(tensors.items()):
            if not (match := _FACTOR.fullmatch(name)):
                raise self.unused(name, f"it is not a linear layer's lora_A or lora_B. {MERGE_ADVICE}")
            if (other := f"{name[: match.start(2)]}{'B' if match[2] == 'A' else 'A'}.weight") not in tensors:
                raise self.unused(name, f"{other} is missing. Save the adapter again.")
            if tensor.dtype not in FLOATS:
                raise self.unused(name, f"it is {tensor.dtype}, and must be one of {', '.join(FLOATS)}.")
            if match[2] == "A":
                pairs[match[1]] = Pair(name, tensor, tensors[other])
        if not pairs:
            raise ConfigError(f"{self.folder / ADAPTER_WEIGHTS} holds no tensors. Save the adapter again.")
        return pairs


def is_zero(tensor: StoredTensor) -> bool:
    with reading(tensor.file), tensor.file.open("rb") as file:
        file.seek(tensor.span.start)
        return file.read(len(tensor.span)) == bytes(len(tensor.span))


def adapter_digest(folder: Path, weights: memoryview | None = None) -> bytes:
    """Of both files. `weights` is the content of the second, if that has been read."""
    with reading(folder / ADAPTER_CONFIG), (folder / ADAPTER_WEIGHTS).open("rb") as file:
        digest = hashlib.file_digest(file, "sha256") if weights is None else hashlib.sha256(weights)
        return hashlib.sha256(digest.digest() + (folder / ADAPTER_CONFIG).read_bytes()).digest()
