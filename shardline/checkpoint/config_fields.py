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
        self._where = where

    def get(self, key: str, kind: type[_Value], default: _Value | None = None) -> _Value:
        value = self.values.get(key, default)
        if value is None:
            raise ConfigError(f"{self._where} has no '{key}'. Add it there or with --hf-overrides.")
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

    def layers_marked(self, key: str, layers: int, mark: str, other: str) -> frozenset[int]:
        """From a list with one of two words for each layer. It may be longer, as when overrides cut a model short."""
        marks = self.values.get(key)
        if not isinstance(marks, list | str) or len(marks) < layers:
            raise self.refuse(key, f"it must give '{mark}' or '{other}' for each of the {layers} layers")
        for layer, given in enumerate(marks):
            if given not in (mark, other):
                raise ConfigError(
                    f"'{key}' in {self._where} gives {given!r} for layer {layer}; it must be '{mark}' or '{other}'."
                )
        return frozenset(layer for layer in range(layers) if marks[layer] == mark)

    def section(self, key: str) -> "Fields":
        values = self.values.get(key, {})
        if not isinstance(values, dict):
            raise self.refuse(key, "it must be an object")
        return Fields(values, f"'{key}' of {self._where}")

    def spelling(self, *keys: str) -> str:
        """The first of these keys that is present, or else the first."""
        return next((key for key in keys if key in self.values), keys[0])

    def require(self, **supported: object) -> None:
        for key, value in supported.items():
            if self.values.get(key, value) != value:
                raise self.refuse(key, f"only {value!r} is supported in this architecture")

    def refuse(self, key: str, reason: str) -> ConfigError:
        return ConfigError(f"'{key}' in {self._where} is {self.values.get(key)!r}; {reason}.")
