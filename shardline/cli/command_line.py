"""From a command line written for vLLM, and its config file, to the plain flags of one of our commands."""

import json
import logging
import os
from collections import defaultdict
from dataclasses import fields
from pathlib import Path
from typing import Any

from shardline.cli.spelling import Given, Shape, Vocabulary
from shardline.cli.values import parse_object
from shardline.cli.vllm_flags import ALIASES, ALWAYS_ON, FOREIGN, VARIABLES
from shardline.config.settings import COORDINATOR_ONLY, Settings, flag_of
from shardline.errors import ConfigError
from shardline.system.logs import configure_logging

log = logging.getLogger(__name__)

_SHAPES: dict[type, Shape] = {bool: "switch", list: "list", dict: "object"}
_DEFAULTS = {flag_of(field.name): getattr(Settings(""), field.name) for field in fields(Settings)}
# vLLM's other readers of the same files.
_SAFETENSORS_READERS = ("hf", "fastsafetensors", "instanttensor", "runai_streamer")


def plain_flags(args: list[str], command: str | None, parameters: list[Any]) -> list[str]:
    """`parameters` are the command's, as typer made them."""
    options = {option.opts[0]: option for option in parameters if option.param_type_name == "option"}
    model, values = _read(args, _vocabulary(options))
    if values.get("--log-format") == ["json"]:
        configure_logging("json")
    _translate(values, model)
    _drop_others(command, values, options)
    plain = []
    for flag, given in values.items():
        if not getattr(options[flag], "is_flag", False):
            plain += [f"{flag}={value}" for value in given]
        else:
            plain += [flag] if given == ["true"] else options[flag].secondary_opts
    return [*plain, "--", model]


def _drop_others(command: str | None, values: dict[str, list[str]], options: dict[str, Any]) -> None:
    """Refuse the flags that this command cannot honour, all at once, and note those that it need not."""
    ignored, refused = defaultdict(list), defaultdict(list)
    for flag in [flag for flag in values if flag not in options]:
        given, foreign = values.pop(flag), FOREIGN.get(flag)
        if flag in map(flag_of, COORDINATOR_ONLY) and command == "serve":
            refused["It is for `shardline coordinator`, whose workers run elsewhere."].append(flag)
        elif foreign is None:
            ignored[f"`{command}` has no use for it"].append(flag)
        elif foreign.refuses(given):
            shown = foreign.harmless and any(foreign.harmless) and not given[0].startswith("{")
            refused[foreign.reason].append(f"{flag} {given[0]}" if shown else flag)
        elif foreign.harmless is None and not (flag in ALWAYS_ON and given == ["true"]):
            ignored[foreign.reason].append(f"--no-{flag[2:]}" if given == ["false"] else flag)
    if refused:
        raise ConfigError(
            "\n".join(
                f"{', '.join(flags)} {'are' if flags[1:] else 'is'} not supported. {fix}"
                for fix, flags in refused.items()
            )
        )
    if ignored:
        log.info("Ignoring %s.", "; ".join(f"{', '.join(flags)} ({why})" for why, flags in ignored.items()))


def _vocabulary(options: dict[str, Any]) -> Vocabulary:
    shapes: dict[str, Shape] = {"--config": "value", "--download-dir": "value", "--hf-token": "optional"}
    shapes |= {flag: "switch" if option.is_flag else "value" for flag, option in options.items()}
    shapes |= {flag: _SHAPES.get(type(default), "value") for flag, default in _DEFAULTS.items()}
    shapes |= {flag: foreign.shape for flag, foreign in FOREIGN.items()}
    return Vocabulary(shapes, ALIASES | {short: flag for flag, option in options.items() for short in option.opts[1:]})


def _read(words: list[str], vocabulary: Vocabulary) -> tuple[str, dict[str, list[str]]]:
    """The model, and each flag's final values."""
    typed, others = vocabulary.read(words)
    files = [given.values[0] for given in typed if given.flag == "--config"]
    stored = []
    if files[1:]:
        raise ConfigError("--config is given more than once. Put the flags in one file.")
    if files:
        from shardline.cli.config_file import read_config

        stored = read_config(Path(os.path.expanduser(files[0])), vocabulary)
    model = _find_model(typed, others, stored)
    values = {}
    for flag in dict.fromkeys(given.flag for given in stored + typed if given.flag not in ("--config", "--model")):
        old, new = ([given for given in source if given.flag == flag] for source in (stored, typed))
        last = (new or old)[-1]
        is_ignored = flag in FOREIGN and FOREIGN[flag].harmless is None
        if any(given.keys for given in old + new) and not is_ignored:
            values[flag] = [_join_object(old, new)]
        elif last.shape == "list":
            values[flag] = [value for given in new or old for value in given.values]
        elif last.values != ["None"] or _DEFAULTS.get(flag, "") not in (None, {}):  # vLLM's word for the default.
            values[flag] = last.values
    return model, values


def _find_model(typed: list[Given], others: list[str], stored: list[Given]) -> str:
    named = others + [given.values[0] for given in typed if given.flag == "--model"][-1:]
    if len(set(named)) > 1:
        # They are not shown, since one may be a key.
        raise ConfigError(
            f"{len(named)} words on the command line could be the model. Give one model, put quotes around JSON and "
            "around values with spaces, and give a switch no value."
        )
    if named := named or [given.values[0] for given in stored if given.flag == "--model"]:
        return named[0]
    # In `--served-model-name a b MODEL`, the flag took the model too.
    lists = [given for given in typed if given.values[1:]]
    if lists[1:]:
        lists = [given for given in lists if "/" in given.values[-1] or os.path.isdir(given.values[-1])]
    # A key can look like a Hub name. Taken for one, it would be logged and sent to the Hub.
    if len(lists) != 1 or (lists[0].flag == "--api-key" and not os.path.isdir(lists[0].values[-1])):
        raise ConfigError("Name the model first, as in `shardline serve MODEL`, or with --model, or in --config.")
    return lists[0].values.pop()


def _join_object(stored: list[Given], typed: list[Given]) -> str:
    """The last whole object, and every dotted key. Keys win over the object, and the command line over the file."""
    whole = [given for given in stored + typed if not given.keys][-1:]
    joined: dict[str, Any] = {}
    for source in (stored, typed):
        for given in sorted(source, key=lambda given: bool(given.keys)):
            if given.keys:
                _set_key(joined, given.keys, given.values[0])
            elif given is whole[0]:
                _merge(joined, parse_object(given.flag, given.values[0]))
    return json.dumps(joined)


def _set_key(target: dict[str, Any], keys: tuple[str, ...], text: str) -> None:
    *outer, last = keys
    for key in outer:
        if not isinstance(target.get(key), dict):
            target[key] = {}
        target = target[key]
    if last.endswith("+"):
        held = target.get(last[:-1])
        target[last[:-1]] = [*(held if isinstance(held, list) else ()), *text.split(",")]
        return
    try:
        value = json.loads(text.lower() if text in ("True", "False") else text)
    except (ValueError, RecursionError):
        value = text
    _merge(target, {last: value})


def _merge(target: dict[str, Any], update: dict[str, Any]) -> None:
    for key, value in update.items():
        if isinstance(value, dict) and isinstance(target.get(key), dict):
            _merge(target[key], value)
        else:
            target[key] = value


def _translate(values: dict[str, list[str]], model: str) -> None:
    """Act on the flags of vLLM that come to something else here, or to nothing."""
    for flag, variable in VARIABLES.items():
        if (given := values.pop(flag, None)) and given[0].strip().lower() not in ("", "none", "true", "false"):
            value = given[0].strip()
            os.environ[variable] = os.path.abspath(os.path.expanduser(value)) if flag == "--download-dir" else value
    if os.path.normpath(values.get("--tokenizer", [""])[0]) == os.path.normpath(model):
        values.pop("--tokenizer", None)
    if values.get("--tokenizer-revision") == values.get("--revision", ["main"]):
        del values["--tokenizer-revision"]
    if values.get("--data-parallel-size-local") == values.get("--data-parallel-size", ["1"]):
        del values["--data-parallel-size-local"]
    if values.get("--load-format", [""])[0] in _SAFETENSORS_READERS:
        values["--load-format"] = ["safetensors"]
    if values.get("--kv-cache-dtype") == ["bfloat16"] and values.get("--dtype", ["auto"])[0] in ("auto", "bfloat16"):
        values["--kv-cache-dtype"] = ["auto"]
    if (flag := "--structured-outputs-config") in values:
        config = parse_object(flag, values[flag][0])
        if parser := config.pop("reasoning_parser", None):
            values.setdefault("--reasoning-parser", [str(parser)])
        values[flag] = [json.dumps({key: value for key, value in config.items() if value and key != "backend"})]
