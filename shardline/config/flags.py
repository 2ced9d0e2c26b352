"""A flag is declared once: as a parameter of a command or a field of Settings, annotated with a Flag."""

import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from types import UnionType
from typing import Any, Literal, Union, get_args, get_origin

from shardline.config.values import parse_object
from shardline.errors import ConfigError

Shape = Literal["switch", "value", "optional", "list", "object"]

_SHAPES: dict[Any, Shape] = {bool: "switch", list: "list", dict: "object"}
_METAVARS = {int: "N", float: "X", dict: "JSON", Path: "PATH"}


def flag_of(name: str) -> str:
    return f"--{name.replace('_', '-')}"


@dataclass(frozen=True)
class Flag:
    help: str
    short: str | None = None
    group: str = "Flags"  # Its heading in --help.
    metavar: str | None = None
    positional: bool = False
    least: float | None = None
    most: float = math.inf
    aliases: dict[str, Any] = field(default_factory=dict)  # Texts that stand for a value.
    parse: Callable[[str, Any], Any] | None = None  # From the name and the text, where the type does not say how.
    fallback: Callable[[], Any] | None = None  # Reads the value from the environment, if the flag is not given.
    workers: bool = False  # Workers are told it. A coordinator may change any other setting without a reload.
    # `flags_of` fills in the rest from the declaration.
    name: str = ""
    kind: Any = str
    choices: tuple[str, ...] = ()
    default: Any = None

    __hash__ = object.__hash__  # `Annotated[...] | None` hashes it.

    @property
    def shape(self) -> Shape:
        return _SHAPES.get(self.kind, "value")

    @property
    def placeholder(self) -> str:
        return self.metavar or "|".join(self.choices) or _METAVARS.get(self.kind, "TEXT")

    def read(self, texts: list[str]) -> Any:
        """The value of a flag that was given these texts. Unless it takes a list, the last counts."""
        text = texts[-1]
        if text in self.aliases:
            return self.aliases[text]
        if self.kind is list:
            return self.parse(self.name, texts) if self.parse else texts
        if self.kind is bool:
            return text == "true"
        if self.parse or self.kind is dict:
            return (self.parse or parse_object)(self.name, text)
        try:
            return self.kind(text)
        except ValueError:
            raise ConfigError(f"{self.name} must be a {'whole ' * (self.kind is int)}number.") from None

    def check(self, value: Any) -> None:
        if value is None:
            return
        if self.choices and value not in self.choices:
            raise ConfigError(f"{self.name} is {value!r}; it must be one of {', '.join(self.choices)}.")
        if self.least is not None and not self.least <= value <= self.most:
            bound = f"at least {self.least}" if self.most == math.inf else f"from {self.least} to {self.most}"
            raise ConfigError(f"{self.name} is {value}; it must be {bound}.")


@cache
def flags_of(owner: Callable[..., Any]) -> dict[str, Flag]:
    """The flags of a function or a dataclass, by parameter."""
    flags = {}
    for name, parameter in inspect.signature(owner).parameters.items():
        if isinstance(flag := getattr(parameter.annotation, "__metadata__", [None])[0], Flag):
            kind = get_args(parameter.annotation)[0]
            if get_origin(kind) in (Union, UnionType):
                kind, _ = get_args(kind)  # X | None
            choices = get_args(kind) if get_origin(kind) is Literal else ()
            kind = str if choices else get_origin(kind) or kind
            flags[name] = replace(
                flag, name=flag.name or flag_of(name), kind=kind, choices=choices, default=parameter.default
            )
    return flags
