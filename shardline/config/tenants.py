"""Who may call a server: the keys of --api-key, and the tenants of --api-key-file. No error quotes the file."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from hashlib import sha256
from pathlib import Path
from typing import Any, Literal, get_args

import yaml

from shardline.errors import ConfigError
from shardline.system.keys import clean_key
from shardline.system.yaml_files import VARIABLE, read_nodes, untagged

VERSION = 1

Role = Literal["client", "metrics", "operator"]

_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.@-]{0,62}")
_SHORTEST_KEY = 16  # This also refuses what a template leaves of an unset secret, such as "null".
_FIELDS = ("keys", "role", "weight", "max-requests-in-flight", "max-tokens-per-minute")


@dataclass(frozen=True)
class Tenant:
    name: str
    key_digests: frozenset[bytes] = field(default=frozenset(), repr=False)
    role: Role = "client"
    weight: float = 1.0
    max_requests_in_flight: int | None = None
    max_tokens_per_minute: int | None = None


def key_digest(key: str) -> bytes:
    return sha256(key.encode(errors="backslashreplace")).digest()


def read_tenants(keys: Sequence[str], key_file: str | None) -> list[Tenant]:
    """Each of `keys` is an operator, named by its place. Raises ConfigError."""
    source = "of --api-key (or SHARDLINE_API_KEY, or VLLM_API_KEY)"
    digests = dict.fromkeys(key_digest(clean_key(key, f"Key {n} {source}")) for n, key in enumerate(keys, 1))
    tenants = [Tenant(f"key-{n}", frozenset([digest]), "operator") for n, digest in enumerate(digests, 1)]
    if key_file == "":  # Such as from a variable that was unset.
        raise ConfigError("--api-key-file is empty, which would leave the server open. Give it a path, or remove it.")
    return tenants if key_file is None else _KeyFile(Path(os.path.expanduser(key_file)), tenants).read()


class _KeyFile:
    def __init__(self, path: Path, others: list[Tenant]) -> None:
        self._path, self._others = path, others
        self._taken = {digest for tenant in others for digest in tenant.key_digests}

    def read(self) -> list[Tenant]:
        root = read_nodes(self._path, "field: value")
        entries = self._fields(root) if isinstance(root, yaml.MappingNode) else {}
        if "version" in entries and entries["version"][1].value != str(VERSION):
            raise ConfigError(f"The version in {self._path} must be {VERSION}, the only one that this release reads.")
        if entries.keys() != {"version", "tenants"}:
            raise ConfigError(f"{self._path} must hold `version: {VERSION}` and `tenants:`, and nothing else.")
        with self._at(listing := entries["tenants"][1]):
            if not (isinstance(listing, yaml.MappingNode) and listing.value):
                raise ConfigError("Under `tenants:`, give at least one `NAME: {keys: [KEY]}`.")
        named = self._entries(listing).values()
        tenants = [self._tenant(name, node) for name, node in named]
        for name, _ in named:
            with self._at(name):
                if key_digest(name.value) in self._taken:
                    raise ConfigError("This name is also a key, and names are logged. Choose another.")
        return self._others + tenants

    def _tenant(self, name: yaml.Node, node: yaml.Node) -> Tenant:
        entries = self._fields(node) if isinstance(node, yaml.MappingNode) else {}
        with self._at(name):
            if not _NAME.fullmatch(name.value):
                raise ConfigError("A name is up to 63 letters, digits and _.@-, and starts with a letter or a digit.")
            if any(other.name == name.value for other in self._others):
                raise ConfigError("A key of --api-key has this name. Choose another.")
        fields: dict[str, Any] = {}
        for spelling, (label, value) in entries.items():
            with self._at(label):
                if spelling not in _FIELDS:
                    raise ConfigError(f"A tenant's fields are {', '.join(_FIELDS)}. Check the spelling and the indent.")
                if spelling != "keys":
                    fields[spelling.replace("-", "_")] = _setting(spelling, _text(value))
        with self._at(name):
            if "keys" not in entries:
                raise ConfigError("This tenant needs `keys: [KEY]`, indented below its name.")
        keys = entries["keys"][1]
        digests = frozenset(map(self._key, keys.value if isinstance(keys, yaml.SequenceNode) else [keys]))
        self._taken |= digests
        return Tenant(name.value, digests, **fields)

    def _key(self, node: yaml.Node) -> bytes:
        with self._at(node):
            key = clean_key(_text(node), "A key")
            if VARIABLE.fullmatch(key):
                raise ConfigError("Variables are not expanded, so anyone could guess this key. Write the key itself.")
            if len(key) < _SHORTEST_KEY:
                raise ConfigError(f"A key needs {_SHORTEST_KEY} characters. `openssl rand -hex 32` prints a good one.")
            if "," in key:  # YAML would make one key of two.
                raise ConfigError("A key cannot hold a comma. Write several as [FIRST, SECOND].")
            if (digest := key_digest(key)) in self._taken:
                raise ConfigError("This key belongs to another tenant, or to --api-key. Give each its own.")
            return digest

    def _fields(self, node: yaml.Node) -> dict[str, tuple[yaml.Node, yaml.Node]]:
        return self._entries(node, underscore="-")

    def _entries(self, node: yaml.Node, underscore: str = "_") -> dict[str, tuple[yaml.Node, yaml.Node]]:
        entries = {}
        for label, value in node.value:
            with self._at(label):
                if (text := _text(label).replace("_", underscore)) in entries:
                    raise ConfigError("This repeats an earlier entry. Keep one of them.")
            entries[text] = label, value
        return entries

    @contextmanager
    def _at(self, node: yaml.Node) -> Iterator[None]:
        try:
            yield
        except ConfigError as error:
            raise ConfigError(f"{self._path}, line {node.start_mark.line + 1}: {error}") from None


def _text(node: yaml.Node) -> str:
    if not isinstance(text := untagged(node).value, str):
        raise ConfigError("One value belongs here. Put quotes around one that holds brackets or a colon.")
    return text


def _setting(name: str, text: str) -> str | float:
    if name == "role":
        if text not in get_args(Role):
            raise ConfigError(f"role must be one of {', '.join(get_args(Role))}.")
        return text
    if name == "weight":
        if not (re.fullmatch(r"[0-9]*\.?[0-9]+", text) and 0.001 <= float(text) <= 1000):
            raise ConfigError("weight must be a number from 0.001 to 1000, such as 3 or 0.5.")
        return float(text)
    if not re.fullmatch(r"[1-9][0-9]{0,14}", digits := text.replace("_", "")):
        raise ConfigError(f"{name} must be a whole number from 1, such as 60000. For no limit, leave it out.")
    return int(digits)
