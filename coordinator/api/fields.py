"""Reading a client's JSON, with errors that name the field, the bound and the value."""

import json
import reprlib
from collections.abc import Mapping
from typing import Any, TypeVar

from shardline.errors import InvalidRequestError

_Value = TypeVar("_Value")
_KIND_NAMES = {bool: "true or false", str: "a string", list: "a list", dict: "an object"}

# The C parser keeps the GIL, and so stalls the event loop even from a thread, unless it calls into Python.
_LONG_JSON = 256 * 1024
_YIELDING_HOOKS: dict[str, Any] = {
    "parse_int": lambda digits: int(digits),
    "parse_float": lambda digits: float(digits),
    "object_hook": lambda fields: fields,
}

_BRIEF = reprlib.Repr()
_BRIEF.maxlevel, _BRIEF.maxstring = 1, 100


def brief(value: object) -> str:
    """A client's value, short and escaped, so that it is safe in a message or a log."""
    return _BRIEF.repr(value)


def invalid(name: str, value: object, requirement: str) -> InvalidRequestError:
    shown = "missing" if value is None else brief(value)
    return InvalidRequestError(f"'{name}' is {shown}; it must be {requirement}.", name)


def parse_json(text: str | bytes, what: str, field: str | None = None) -> dict[str, Any]:
    try:
        value = json.loads(text, **(_YIELDING_HOOKS if len(text) > _LONG_JSON else {}))
    except RecursionError:
        raise InvalidRequestError(f"{what} is nested too deeply.", field) from None
    except ValueError as error:
        raise InvalidRequestError(f"{what} is not valid JSON: {error}.", field) from None
    if not isinstance(value, dict):
        raise InvalidRequestError(f"{what} must be a JSON object, not {brief(value)}.", field)
    return value


class Fields:
    """One JSON object. Each read takes its field out, so `unread` ends up holding the unknown ones.

    `null` means absent, and an absent field reads as None.
    """

    def __init__(self, values: Mapping[str, Any], prefix: str = "") -> None:
        self.unread = {name: value for name, value in values.items() if value is not None}
        self._prefix = prefix

    def raw(self, name: str) -> Any:
        return self.unread.pop(name, None)

    def typed(self, name: str, kind: type[_Value]) -> _Value | None:
        value = self.raw(name)
        if value is None or isinstance(value, kind):
            return value
        raise invalid(self._prefix + name, value, _KIND_NAMES[kind])

    def flag(self, name: str, default: bool) -> bool:
        value = self.typed(name, bool)
        return default if value is None else value

    def number(self, name: str, least: float, most: float) -> float | None:
        value = self.raw(name)
        if value is None:
            return None
        if type(value) not in (int, float) or not least <= value <= most:  # NaN fails this too.
            raise invalid(self._prefix + name, value, f"a number from {least:g} to {most:g}")
        return float(value)

    def integer(self, name: str, least: int, most: int | None = None) -> int | None:
        value = self.raw(name)
        if value is None:
            return None
        if type(value) is float and value.is_integer():
            value = int(value)
        if type(value) is not int or value < least or (most is not None and value > most):
            bounds = f"of at least {least}" if most is None else f"from {least} to {most}"
            raise invalid(self._prefix + name, value, f"a whole number {bounds}")
        return value
