"""Reading YAML files that may hold keys, so no error quotes a value or a line."""

import re
from pathlib import Path

import yaml

from shardline.errors import ConfigError
from shardline.system.files import read_text

NULL = "tag:yaml.org,2002:null"
VARIABLE = re.compile(r"\$\{.*\}|\$\(.*\)|\$[A-Z_]+")  # As a secret, one that was not expanded is easy to guess.

_QUOTED = re.compile(r""" ?('.*'|".*")""")
_PASTED = {r"^ *\t|:\t": "a tab", ":\xa0|^ *\xa0": "a non-breaking space", "^```": "a Markdown code fence"}


def read_nodes(path: Path, entry: str) -> yaml.Node | None:
    """Nodes keep a value as it was typed. Loaded, 0123 would be 83. `entry` shows a line of the file, for errors."""
    text = read_text(path)
    try:
        root: yaml.Node | None = yaml.compose(text, yaml.SafeLoader)
        if isinstance(root, yaml.MappingNode):
            yaml.SafeLoader("").flatten_mapping(root)
    except yaml.MarkedYAMLError as error:
        line = f" at line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise ConfigError(
            f"{path} is not valid YAML{line}: {_QUOTED.sub('', error.problem or '')}. {_pasting_hint(text)}"
            f"Write one `{entry}` a line, indent with spaces, and quote values that hold punctuation."
        ) from None
    except (yaml.YAMLError, RecursionError):
        raise ConfigError(f"{path} is not YAML text. Save it as UTF-8, with one `{entry}` a line.") from None
    return None if root is None or root.tag == NULL else root


def untagged(node: yaml.Node) -> yaml.Node:
    """Other programs fill in `!env KEY`. Here the key would be that word."""
    if node.tag not in yaml.SafeLoader.yaml_constructors:
        raise ConfigError("YAML tags are not supported. Put quotes around a value that starts with punctuation.")
    return node


def _pasting_hint(text: str) -> str:
    """YAML's own messages do not name these, and an editor may not show them."""
    for number, line in enumerate(text.split("\n"), 1):
        for pattern, name in _PASTED.items():
            if re.search(pattern, line):
                return f"Line {number} has {name}. "
    return ""
