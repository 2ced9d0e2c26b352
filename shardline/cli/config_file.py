"""The YAML file of --config. It may hold keys, so no error quotes a value or a line of it."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from shardline.cli.parser import Parser, read_switch
from shardline.config.flags import Shape
from shardline.errors import ConfigError
from shardline.system.yaml_files import NULL, VARIABLE, read_nodes, untagged

VERSION = 1

_SECRETS = ("--api-key", "--join-token", "--hf-token")


def read_config(path: Path, parser: Parser) -> dict[str, list[str]]:
    entries = _entries(path)
    if (version := entries.pop("version", None)) and version[1].value != str(VERSION):
        raise ConfigError(
            f"The version in {path} must be {VERSION}, the only one that this release reads. Upgrade Shardline."
        )
    flags: dict[str, list[str]] = {}
    for name, (key, node) in entries.items():
        try:
            if (flag := parser.look_up(f"--{name}")) == "--config":
                raise ConfigError("One config file cannot name another.")
            if (texts := _texts(flag, parser.shapes[flag], node)) and parser.shapes[flag] == "switch":
                flag, on = read_switch(flag, texts[0])
                texts = [str(on).lower()]
        except (ConfigError, yaml.YAMLError, RecursionError) as error:
            cause = error if isinstance(error, ConfigError) else "Its value cannot be written as JSON."
            raise ConfigError(f"{path}, line {key.start_mark.line + 1}: {cause}") from None
        if texts:
            flags[flag] = [*flags.get(flag, []), *texts]
    return flags


def _entries(path: Path) -> dict[str, tuple[yaml.Node, yaml.Node]]:
    if (root := read_nodes(path, "flag: value")) is None:
        return {}
    if not isinstance(root, yaml.MappingNode) or not all(isinstance(key.value, str) for key, _ in root.value):
        raise ConfigError(f"{path} must hold one `flag: value` a line, such as `tensor-parallel-size: 2`.")
    entries: dict[str, tuple[yaml.Node, yaml.Node]] = {}
    for key, node in root.value:
        name, dot, keys = key.value.strip().lstrip("-").partition(".")
        entries[name.replace("_", "-") + dot + keys] = key, node  # The last of a name wins, as in vLLM.
    return entries


def _texts(flag: str, shape: Shape, node: yaml.Node) -> list[str]:
    items = node.value if isinstance(node, yaml.SequenceNode) and shape == "list" else [node]
    items = [untagged(item) for item in items if item.tag != NULL]
    if not items:
        if flag in ("--api-key", "--api-key-file"):  # Such as from a template whose secret was unset.
            raise ConfigError(f"{flag[2:]} is empty, which would leave the server open. Give it a key, or remove it.")
        return []
    is_nested = shape == "object" and not isinstance(node, yaml.ScalarNode)
    if (is_nested or "." in flag) and not isinstance(value := _as_json(node), str):
        return [json.dumps(value)]
    if not all(isinstance(item, yaml.ScalarNode) for item in items):
        wanted = "a value or a list of them" if shape == "list" else "one value"
        raise ConfigError(f"{flag} takes {wanted}. Put quotes around one that holds brackets or a colon.")
    if flag in _SECRETS and any(VARIABLE.fullmatch(item.value) for item in items):
        raise ConfigError(
            f"Variables are not expanded, so {flag} would be a name that anyone can guess. "
            "Write the value itself, or remove the line and set it in the environment."
        )
    return [item.value for item in items]


def _as_json(node: yaml.Node) -> Any:
    untagged(node)
    if isinstance(node, yaml.SequenceNode):
        return [_as_json(item) for item in node.value]
    loader = yaml.SafeLoader("")
    if isinstance(node, yaml.MappingNode):
        loader.flatten_mapping(node)
        return {str(key.value): _as_json(value) for key, value in node.value}
    assert isinstance(node, yaml.ScalarNode)
    if node.style is None:
        with suppress(ValueError):
            return json.loads(node.value)  # YAML would take 1e6 for text.
        with suppress(ValueError):
            if isinstance(value := loader.construct_document(node), int | float | None):
                return value
    return node.value
