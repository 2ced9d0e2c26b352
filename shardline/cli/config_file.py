"""The YAML file of --config. It may hold keys, so no error quotes a value or a line of it."""

import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from shardline.cli.parser import Parser, read_switch
from shardline.config.flags import Shape
from shardline.errors import ConfigError
from shardline.system.files import read_text

VERSION = 1

_NULL = "tag:yaml.org,2002:null"
_QUOTED = re.compile(r""" ?('.*'|".*")""")
_PASTED = {r"^ *\t|:\t": "a tab", ":\xa0|^ *\xa0": "a non-breaking space", "^```": "a Markdown code fence"}
_SECRETS = ("--api-key", "--join-token", "--hf-token")
_VARIABLE = re.compile(r"\$\{.*\}|\$\(.*\)|\$[A-Z_]+")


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
    """Nodes keep a value as it was typed. Loaded, the revision 0123 would be 83, and the name 1.10 would be 1.1."""
    text = read_text(path)
    try:
        root = yaml.compose(text, yaml.SafeLoader)
        if isinstance(root, yaml.MappingNode):
            yaml.SafeLoader("").flatten_mapping(root)
    except yaml.MarkedYAMLError as error:
        line = f" at line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise ConfigError(
            f"{path} is not valid YAML{line}: {_QUOTED.sub('', error.problem or '')}. {_pasting_hint(text)}"
            "Write one `flag: value` a line, indent with spaces, and quote values that hold punctuation."
        ) from None
    except (yaml.YAMLError, RecursionError):
        raise ConfigError(f"{path} is not YAML text. Save it as UTF-8, with one `flag: value` a line.") from None
    if root is None or root.tag == _NULL:
        return {}
    if not isinstance(root, yaml.MappingNode) or not all(isinstance(key.value, str) for key, _ in root.value):
        raise ConfigError(f"{path} must hold one `flag: value` a line, such as `tensor-parallel-size: 2`.")
    entries: dict[str, tuple[yaml.Node, yaml.Node]] = {}
    for key, node in root.value:
        name, dot, keys = key.value.strip().lstrip("-").partition(".")
        entries[name.replace("_", "-") + dot + keys] = key, node  # The last of a name wins, as in vLLM.
    return entries


def _pasting_hint(text: str) -> str:
    """YAML's own messages do not name these, and an editor may not show them."""
    for number, line in enumerate(text.split("\n"), 1):
        for pattern, name in _PASTED.items():
            if re.search(pattern, line):
                return f"Line {number} has {name}. "
    return ""


def _texts(flag: str, shape: Shape, node: yaml.Node) -> list[str]:
    items = node.value if isinstance(node, yaml.SequenceNode) and shape == "list" else [node]
    items = [_untagged(item) for item in items if item.tag != _NULL]
    if not items:
        if flag == "--api-key":  # Such as from a template whose secret was unset.
            raise ConfigError("api-key is empty, which would leave the server open. Give it a key, or remove it.")
        return []
    is_nested = shape == "object" and not isinstance(node, yaml.ScalarNode)
    if (is_nested or "." in flag) and not isinstance(value := _as_json(node), str):
        return [json.dumps(value)]
    if not all(isinstance(item, yaml.ScalarNode) for item in items):
        wanted = "a value or a list of them" if shape == "list" else "one value"
        raise ConfigError(f"{flag} takes {wanted}. Put quotes around one that holds brackets or a colon.")
    if flag in _SECRETS and any(_VARIABLE.fullmatch(item.value) for item in items):
        raise ConfigError(
            f"Variables are not expanded, so {flag} would be a name that anyone can guess. "
            "Write the value itself, or remove the line and set it in the environment."
        )
    return [item.value for item in items]


def _untagged(node: yaml.Node) -> yaml.Node:
    """Other programs fill in `!env KEY`. Here the key would be that word."""
    if node.tag not in yaml.SafeLoader.yaml_constructors:
        raise ConfigError("YAML tags are not supported. Put quotes around a value that starts with punctuation.")
    return node


def _as_json(node: yaml.Node) -> Any:
    _untagged(node)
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
