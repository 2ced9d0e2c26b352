"""The files in which sentence-transformers says what follows a model: modules.json, and each module's config."""

import json
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

from shardline.checkpoint.config_fields import Fields
from shardline.errors import ConfigError
from shardline.system.files import read_json_object, read_text

MODULES_FILE = "modules.json"

_INPUT_FILES = ("tokenizer_config.json", "sentence_bert_config.json")
_MODEL_FILE = "config_sentence_transformers.json"
_MODULE_CONFIG = re.compile(r"\d+_\w+/config\.json")
_MODES = {"cls_token": "cls", "mean_tokens": "mean", "lasttoken": "last"}
_CHAINS = (["Transformer"], ["Transformer", "LogitScore"], ["Transformer", "Pooling"])


class Modules(NamedTuple):
    """The defaults are those of a checkpoint without these files."""

    mode: str | None = None  # Of its Pooling module.
    normalises: bool = True
    answers: tuple[int, ...] = ()  # Its LogitScore module's token for no, if any, and that for yes.
    activation: str | None = None  # A cross-encoder's, as the name of a torch class.
    max_length: int | None = None
    lower_case: bool = False


def module_files(names: Collection[str]) -> list[str]:
    """Those of a repository's files that `read_modules` needs."""
    known = (MODULES_FILE, _MODEL_FILE, *_INPUT_FILES)
    return [name for name in names if name in known or _MODULE_CONFIG.fullmatch(name)] if MODULES_FILE in names else []


def embedding_files(folder: Path) -> list[Path]:
    """Those that decide an embedding model's vectors, beside config.json. Other models have none."""
    pooling = sorted(folder.glob("*_Pooling/config.json"))
    others = (folder / name for name in (MODULES_FILE, "sentence_bert_config.json"))
    return [*pooling, *filter(Path.exists, others)] if pooling else []


def read_modules(folder: Path | None) -> Modules:
    if folder is None or not (listing := folder / MODULES_FILE).exists():
        return Modules()
    try:
        listed = [(each["type"].rpartition(".")[2], folder / each["path"]) for each in json.loads(read_text(listing))]
    except (ValueError, TypeError, KeyError, AttributeError):
        raise ConfigError(f"{listing} must list modules, each with a type and a path. Download it again.") from None
    kinds, paths = [kind for kind, _ in listed], dict(listed)
    if kinds not in (*_CHAINS, [*_CHAINS[-1], "Normalize"]):
        raise ConfigError(
            f"{listing} lists the modules {', '.join(kinds)}. Only a Transformer is supported, followed by "
            "Pooling and perhaps Normalize, or by LogitScore. Use another model."
        )
    tokenizer, inputs, model = (_optional(folder / name) for name in (*_INPUT_FILES, _MODEL_FILE))
    holder, key = (inputs, "max_seq_length") if "max_seq_length" in inputs.values else (tokenizer, "model_max_length")
    modules = Modules(
        activation=model.values.get("activation_fn"),
        max_length=holder.get(key, int) if key in holder.values else None,
        lower_case=inputs.get("do_lower_case", bool, False),
    )
    if "Pooling" in paths:
        return modules._replace(mode=_mode(_config(paths["Pooling"] / "config.json")), normalises="Normalize" in paths)
    if "LogitScore" in paths:
        score = _config(paths["LogitScore"] / "config.json")
        keys = ["false_token_id"] * ("false_token_id" in score.values) + ["true_token_id"]
        return modules._replace(answers=tuple(score.get(key, int) if score.values.get(key) != 0 else 0 for key in keys))
    return modules


def _mode(pooling: Fields) -> str:
    """Older files have a switch for each mode. Several modes are concatenated, and then match none of ours."""
    prefix = "pooling_mode_"
    switched = [key.removeprefix(prefix) for key, value in pooling.values.items() if key.startswith(prefix) and value]
    given: Any = pooling.values.get("pooling_mode", switched or "mean")
    mode = " and ".join(map(str, given)) if isinstance(given, list) else str(given)
    return _MODES.get(mode, mode)


def _config(path: Path) -> Fields:
    return Fields(read_json_object(path), str(path))


def _optional(path: Path) -> Fields:
    return _config(path) if path.exists() else Fields({}, str(path))
