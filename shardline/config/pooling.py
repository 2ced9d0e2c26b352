"""What the flags say of a model's task and pooling. Whatever they leave open, the checkpoint's own files decide."""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple, cast

from shardline.errors import ConfigError

PoolingMode = Literal["cls", "mean", "last"]
RunnerName = Literal["auto", "generate", "pooling"]
Conversion = Literal["auto", "none", "embed", "classify"]

POOLER_EXAMPLE = '{"pooling_type": "MEAN"}'
TASK_NAMES = {"generate": "none", "embedding": "embed", "score": "classify"}  # Those of vLLM's older --task.

_MODE_KEYS = ("pooling_type", "seq_pooling_type")
_ACTIVATION_KEYS = ("use_activation", "normalize", "activation", "softmax")


class PoolingFlags(NamedTuple):
    runner: RunnerName = "auto"
    convert: Conversion = "auto"
    mode: PoolingMode | None = None
    activates: bool | None = None
    max_length: int | None = None


AUTO_POOLING = PoolingFlags()


def parse_pooling(runner: RunnerName, convert: Conversion, config: Mapping[str, Any]) -> PoolingFlags:
    if runner == "generate" and (config or convert in ("embed", "classify")):
        flag = "--pooler-config" if config else f"--convert {convert}"
        raise ConfigError(f"{flag} is for pooling, but --runner is generate. Leave one out.")
    flags = PoolingFlags("pooling" if config else runner, convert)
    for key, value in config.items():
        if value is None or (key == "enable_chunked_processing" and not value):
            continue
        if key in _MODE_KEYS:
            _require(str(value).lower() in ("cls", "mean", "last"), key, value, "CLS, MEAN or LAST")
            flags = flags._replace(mode=cast(PoolingMode, value.lower()))
        elif key in _ACTIVATION_KEYS:
            _require(isinstance(value, bool), key, value, "true or false")
            flags = flags._replace(activates=value)
        elif key == "max_seq_length":
            _require(type(value) is int and value > 1, key, value, "a whole number above 1")
            flags = flags._replace(max_length=value)
        else:
            raise ConfigError(
                f"'{key}' in --pooler-config is not supported. The keys are pooling_type, use_activation and "
                "max_seq_length."
            )
    return flags


def _require(holds: bool, key: str, value: object, wanted: str) -> None:
    if not holds:
        raise ConfigError(f"'{key}' in --pooler-config is {value!r}; it must be {wanted}.")
