"""Typed access to the objects of `config.json`, with errors that name the key."""

import math
from collections.abc import Mapping
from typing import Any, TypeVar

from shardline.errors import ConfigError

_Value = TypeVar("_Value", int, float, bool, str)


class Fields:
    """One JSON object. `null` means absent."""

    def __init__(self, values: Mapping[str, Any], where: str) -> None:
        self.values = {key: value for key, value in values.items() if value is not None}
        self.nulls = values.keys() - self.values.keys()
        self.where = where

    def get(self, key: str, kind: type[_Value], default: _Value | None = None) -> _Value:
        value = self.values.get(key, default)
        if value is None:
            raise ConfigError(f"{self.where} has no '{key}'. Add it there or with --hf-overrides.")
        if kind in (int, float):
            valid = type(value) in (int, float) and 0 < value < math.inf and kind(value) == value
        else:
            valid = isinstance(value, kind)
        if not valid:
            wanted = {int: "a positive whole number", float: "a positive number", bool: "true or false"}
            raise self.refuse(key, f"it must be {wanted.get(kind, 'a string')}")
        return kind(value)

    def count(self, key: str, default: int) -> int:
        """A whole number that may be 0."""
        return 0 if self.values.get(key, default) == 0 else self.get(key, int, default)

    def counts(self, key: str) -> list[int]:
        values = self.values.get(key, [])
        if not isinstance(values, list) or not all(type(n) in (int, float) and n >= 0 and n % 1 == 0 for n in values):
            raise self.refuse(key, "it must be a list of whole numbers")
        return [int(n) for n in values]

    @property
    def layers(self) -> int:
        return self.get("num_hidden_layers", int)

    def marks(self, key: str, layer: int, mark: str, other: str) -> bool:
        """Whether a list with one of two words for each layer has `mark` for this one. It may be longer."""
        marks = self.values.get(key)
        if not isinstance(marks, list | str) or len(marks) < self.layers:
            raise self.refuse(key, f"it must give '{mark}' or '{other}' for each of the {self.layers} layers")
        if marks[layer] not in (mark, other):
            raise ConfigError(
                f"'{key}' in {self.where} gives {marks[layer]!r} for layer {layer}; it must be '{mark}' or '{other}'."
            )
        return bool(marks[layer] == mark)

    def section(self, key: str) -> "Fields":
        values = self.values.get(key, {})
        if not isinstance(values, dict):
            raise self.refuse(key, "it must be an object")
        return Fields(values, f"'{key}' of {self.where}")

    def spelling(self, *keys: str) -> str:
        """The first of these keys that is present, or else the first."""
        return next((key for key in keys if key in self.values), keys[0])

    def require(self, **supported: object) -> None:
        for key, value in supported.items():
            if self.values.get(key, value) != value:
                raise self.refuse(key, f"only {value!r} is supported in this architecture")

    def refuse_biases(self) -> None:
        for key in ("attention_bias", "qkv_bias", "mlp_bias"):
            if self.get(key, bool, False):
                raise self.refuse(key, "biases are not supported in this architecture")

    def refuse(self, key: str, reason: str) -> ConfigError:
        return ConfigError(f"'{key}' in {self.where} is {self.values.get(key)!r}; {reason}.")


def parse_token_ids(value: Any, what: str) -> tuple[int, ...]:
    """Configs give special tokens as null, one id or a list."""
    ids = [] if value is None else value if isinstance(value, list) else [value]
    if not all(type(token) is int and token >= 0 for token in ids):
        raise ConfigError(f"{what} is {value!r}; it must be a token id or a list of them.")
    return tuple(ids)
