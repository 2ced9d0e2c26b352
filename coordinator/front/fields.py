"""Reading a client's JSON, with errors that name the field, the bound and the value."""

import math
import reprlib
from collections.abc import Mapping, Sequence
from typing import Any, Self, TypeVar

from shardline.coordinator.front.limits import MAX_DEPTH
from shardline.errors import InvalidRequestError

_Value = TypeVar("_Value")
_KIND_NAMES = {bool: "true or false", str: "a string", list: "a list", dict: "an object"}

_BRIEF = reprlib.Repr()
_BRIEF.maxlevel, _BRIEF.maxstring = 1, 100


def brief(value: object) -> str:
    """A client's value, short and escaped, so that it is safe in a message or a log."""
    return _BRIEF.repr(value)


def invalid(name: str, value: object, requirement: str) -> InvalidRequestError:
    shown = "missing" if value is None else brief(value)
    return InvalidRequestError(f"'{name}' is {shown}; it must be {requirement}.", name)


def check_text(name: str, text: str) -> str:
    if not text.isascii():
        try:
            text.encode()
        except UnicodeEncodeError as error:
            message = f"'{name}' holds {brief(text[error.start])}, a lone surrogate. Send whole characters."
            raise InvalidRequestError(message, name) from None
    return text


def check_tree(name: str, value: object, depth: int = 1) -> None:
    """For JSON whose shape is the client's own, such as a schema: rule out what other libraries would choke on."""
    if isinstance(value, str):
        check_text(name, value)
    elif isinstance(value, float) and not math.isfinite(value):
        raise InvalidRequestError(f"'{name}' holds {value}; its numbers must be finite.", name)
    elif isinstance(value, list | dict):
        if depth > MAX_DEPTH:
            raise InvalidRequestError(f"'{name}' is nested over {MAX_DEPTH} levels deep. Flatten it.", name)
        for part in (*value, *value.values()) if isinstance(value, dict) else value:
            check_tree(name, part, depth + 1)


class Fields:
    """One JSON object. Each read takes its field out, so `unread` ends up holding the unknown ones.

    `null` means absent, and an absent field reads as None.
    """

    def __init__(self, values: Mapping[str, Any], prefix: str = "") -> None:
        self.unread = {name: value for name, value in values.items() if value is not None}
        self.prefix = prefix

    @classmethod
    def of(cls, name: str, value: object) -> Self:
        """The fields of an object that must be there."""
        if not isinstance(value, dict):
            raise invalid(name, value, "an object")
        return cls(value, f"{name}.")

    def raw(self, name: str) -> Any:
        return self.unread.pop(name, None)

    def typed(self, name: str, kind: type[_Value]) -> _Value | None:
        value = self.raw(name)
        if value is not None and not isinstance(value, kind):
            raise invalid(self.prefix + name, value, _KIND_NAMES[kind])
        if isinstance(value, str):
            check_text(self.prefix + name, value)
        return value

    def text(self, name: str) -> str:
        """A string that must be there."""
        if (value := self.typed(name, str)) is None:
            raise invalid(self.prefix + name, value, "a string")
        return value

    def inner(self, name: str) -> "Fields":
        return Fields(self.typed(name, dict) or {}, f"{self.prefix}{name}.")

    def tree(self, name: str) -> dict[str, Any] | None:
        value = self.typed(name, dict)
        check_tree(self.prefix + name, value)
        return value

    def items(self, name: str, most: int) -> list[Any]:
        values = self.typed(name, list) or []
        if len(values) > most:
            name = self.prefix + name
            raise InvalidRequestError(f"'{name}' has {len(values)} entries; the limit is {most}.", name)
        return values

    def one_of(self, name: str, choices: Sequence[str], default: str | None = None) -> str:
        """With no default, the field must be there."""
        value = self.raw(name)
        if (chosen := default if value is None else value) not in choices:
            raise invalid(self.prefix + name, value, " or ".join(map(repr, choices)))
        return str(chosen)

    def flag(self, name: str, default: bool) -> bool:
        value = self.typed(name, bool)
        return default if value is None else value

    def number(self, name: str, least: float, most: float) -> float | None:
        value = self.raw(name)
        if value is None:
            return None
        if type(value) not in (int, float) or not least <= value <= most:  # NaN fails this too.
            raise invalid(self.prefix + name, value, f"a number from {least:g} to {most:g}")
        return float(value)

    def integer(self, name: str, least: int, most: int | None = None) -> int | None:
        value = self.raw(name)
        if value is None:
            return None
        if type(value) is float and value.is_integer():
            value = int(value)
        if type(value) is not int or value < least or (most is not None and value > most):
            bounds = f"of at least {least}" if most is None else f"from {least} to {most}"
            raise invalid(self.prefix + name, value, f"a whole number {bounds}")
        return value

    def refuse(self, harmless_values: Mapping[str, tuple[Any, ...]]) -> None:
        """Refuse each of these fields, except at the values at which it would change nothing."""
        for name, harmless in harmless_values.items():
            if (value := self.raw(name)) is not None and value not in harmless:
                name = self.prefix + name
                raise InvalidRequestError(f"'{name}' is {brief(value)}, which is not supported. Leave it out.", name)
