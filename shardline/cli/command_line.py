"""From a command line, its --config file and the environment to the arguments of a command."""

import inspect
import json
import logging
import os
from collections import defaultdict
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Annotated, Any, get_args

from shardline.cli.parser import Parser
from shardline.cli.vllm_flags import ALIASES, ALWAYS_ON, FOREIGN, VARIABLES
from shardline.config.flags import Flag, Shape, flag_of, flags_of
from shardline.config.settings import COORDINATOR_ONLY, Settings
from shardline.config.values import parse_object
from shardline.errors import ConfigError
from shardline.system.logs import configure_logging

log = logging.getLogger(__name__)

Texts = dict[str, list[str]]  # What each flag was given.

_SETTINGS = flags_of(Settings)
_CONFIG = Flag("Read flags from YAML. The command line wins.", group="Common", name="--config", kind=Path)
# A command with settings knows every flag of the server's and of vLLM's, so that one file suits all of them.
_KNOWN: dict[str, Shape] = {"--download-dir": "value", "--hf-token": "optional"}
_KNOWN |= {flag.name: flag.shape for flag in _SETTINGS.values()} | {name: each.shape for name, each in FOREIGN.items()}
_UNSET_BY_DEFAULT = [flag.name for flag in _SETTINGS.values() if flag.default is None or flag.kind is dict]
_SPELLINGS = "vLLM's spellings work too: --model NAME, underscores, and --JSON-FLAG.KEY VALUE."
# vLLM's other readers of the same files.
_SAFETENSORS_READERS = ("hf", "fastsafetensors", "instanttensor", "runai_streamer")


def parse_command(command: Callable[..., Any], words: list[str]) -> dict[str, Any]:
    """The arguments to call a command with. Besides its flags, it may have two parameters.

    `settings: Annotated[Settings, names]` adds the server's flags, but for those named. `given` gets the flags given.
    """
    own, parameters = flags_of(command), inspect.signature(command).parameters
    shared = {}
    if "settings" in parameters:
        left_out = {*get_args(parameters["settings"].annotation)[1], *own}
        shared = {name: flag for name, flag in _SETTINGS.items() if name not in left_out}
    flags = [*own.values(), *shared.values()]
    parser = _make_parser(command, flags, bool(shared))
    if {"-h", "--help"} & {*(words[: words.index("--")] if "--" in words else words)}:
        parser.print_help()
        parser.exit()
    if shared:
        texts = _read_with_config(parser, words)
        if texts.get("--log-format") == ["json"]:
            configure_logging("json")
        _translate(texts)
        _drop_others(command.__name__, texts, {flag.name for flag in flags})
    else:
        texts = _read(parser, words, [flag for flag in flags if flag.positional])
    arguments = _values(own, texts)
    if shared:
        arguments["settings"] = Settings(**_values(shared, texts))
    return arguments | ({"given": list(texts)} if "given" in parameters else {})


def parse_settings(words: list[str]) -> Settings:
    """What `shardline serve` would make of these arguments."""

    def serve(settings: Annotated[Settings, COORDINATOR_ONLY]) -> Settings:
        return settings

    return serve(**parse_command(serve, words))


def _make_parser(command: Callable[..., Any], flags: list[Flag], has_settings: bool) -> Parser:
    options, positionals = ([flag for flag in flags if flag.positional == wanted] for wanted in (False, True))
    names = {flag.metavar or flag.name[2:].upper(): flag.help for flag in positionals}
    text = {
        "usage": " ".join(["shardline", command.__name__, "[FLAGS]", *names]),
        "description": " ".join([command.__doc__ or "", *(f"{name}: {about}" for name, about in names.items())]),
    }
    if has_settings:
        return Parser([*options, _CONFIG], _KNOWN, ALIASES, epilog=_SPELLINGS, **text)
    return Parser(options, {}, {}, **text)


def _values(flags: dict[str, Flag], texts: Texts) -> dict[str, Any]:
    values = {}
    for name, flag in flags.items():
        if flag.name in texts:
            values[name] = flag.read(texts[flag.name])
            flag.check(values[name])
        elif flag.fallback:
            values[name] = flag.fallback()
        elif flag.default is inspect.Parameter.empty:
            raise ConfigError(f"{flag.name[2:].upper() if flag.positional else flag.name} is missing: {flag.help}")
    return values


def _read(parser: Parser, words: list[str], positionals: list[Flag]) -> Texts:
    uses, others = parser.read(words)
    texts = {name: [text for use in each for text in use] for name, each in uses.items()}
    for flag in positionals:
        if taken := others[: None if flag.kind is list else 1]:
            texts[flag.name], others = taken, others[len(taken) :]
    if others:
        raise ConfigError("There are words that belong to no flag. Put quotes around a value with spaces. See --help.")
    return texts


def _drop_others(command: str, values: Texts, honoured: Collection[str]) -> None:
    """Refuse the flags that this command cannot honour, all at once, and note those that it need not."""
    ignored, refused = defaultdict(list), defaultdict(list)
    for flag in [flag for flag in values if flag not in honoured]:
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


def _read_with_config(parser: Parser, words: list[str]) -> Texts:
    """Each flag's final texts. The command line wins over the file."""
    uses, others = parser.read(words)
    stored: Texts = {}
    if files := uses.pop("--config", []):
        from shardline.cli.config_file import read_config

        if files[1:]:
            raise ConfigError("--config is given more than once. Put the flags in one file.")
        stored = read_config(Path(os.path.expanduser(files[0][0])), parser)
    model = _find_model(uses, others, stored)
    typed = {name: [text for use in each for text in use] for name, each in uses.items()}
    texts = {}
    for name, given in (stored | typed).items():
        flag, dot, _ = name.partition(".")
        if dot and not (flag in FOREIGN and FOREIGN[flag].harmless is None):
            texts[flag] = [_join_object(flag, stored, typed)]
        elif flag not in texts and (given[-1] != "None" or flag not in _UNSET_BY_DEFAULT):  # vLLM's word for unset.
            texts[flag] = given if parser.shapes[flag] == "list" else given[-1:]
    return texts | {"--model": [model]}


def _find_model(uses: dict[str, list[list[str]]], others: list[str], stored: Texts) -> str:
    named = others + uses.get("--model", [[]])[-1]
    if len(set(named)) > 1:
        # They are not shown, since one may be a key.
        raise ConfigError(
            f"{len(named)} words on the command line could be the model. Give one model, put quotes around JSON and "
            "around values with spaces, and give a switch no value."
        )
    if named := named or stored.get("--model", []):
        return named[0]
    # In `--served-model-name a b MODEL`, the flag took the model too.
    lists = [(flag, use) for flag, each in uses.items() for use in each if use[1:]]
    if lists[1:]:
        lists = [(flag, use) for flag, use in lists if "/" in use[-1] or os.path.isdir(use[-1])]
    match lists:
        # A key can look like a Hub name. Taken for one, it would be logged and sent to the Hub.
        case [(flag, use)] if flag != "--api-key" or os.path.isdir(use[-1]):
            return use.pop()
    raise ConfigError("Name the model first, as in `shardline serve MODEL`, or with --model, or in --config.")


def _join_object(flag: str, stored: Texts, typed: Texts) -> str:
    """The last whole object, and every dotted key. Keys win over the object, and the command line over the file."""
    joined: dict[str, Any] = {}
    for source in (stored, typed):
        if flag in source and (source is typed or flag not in typed):
            _merge(joined, parse_object(flag, source[flag][-1]))
        for name, texts in source.items():
            for text in texts if name.startswith(f"{flag}.") else ():
                _set_key(joined, name.split(".")[1:], text)
    return json.dumps(joined)


def _set_key(target: dict[str, Any], keys: list[str], text: str) -> None:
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


def _translate(values: Texts) -> None:
    """Act on the flags of vLLM that come to something else here, or to nothing."""
    for flag, variable in VARIABLES.items():
        if (given := values.pop(flag, None)) and given[0].strip().lower() not in ("", "none", "true", "false"):
            value = given[0].strip()
            os.environ[variable] = os.path.abspath(os.path.expanduser(value)) if flag == "--download-dir" else value
    if os.path.normpath(values.get("--tokenizer", [""])[0]) == os.path.normpath(values["--model"][0]):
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
