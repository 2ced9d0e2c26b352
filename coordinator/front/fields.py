"""The base of the pydantic models of requests, and the wording of their errors: the field, the value and the bound.

A validator raises ValueError with the words that follow the field's name, and may add the name of a field inside it.
"""

import math
import reprlib
from collections.abc import Callable, Mapping
from typing import Annotated, Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, ValidationError, WrapValidator, model_validator
from pydantic_core import ErrorDetails

from shardline.coordinator.front.limits import MAX_DEPTH
from shardline.errors import InvalidRequestError

Validate = Callable[[Any], Any]

_REQUIREMENTS = {
    "bool_type": "true or false",
    "string_type": "a string",
    "list_type": "a list",
    **dict.fromkeys(("dict_type", "model_type"), "an object"),
    **dict.fromkeys(("int_type", "int_parsing"), "a whole number"),
    **dict.fromkeys(("float_type", "float_parsing"), "a number"),
    "greater_than_equal": "at least {ge}",
    "less_than_equal": "at most {le}",
    "too_short": "a list of at least {min_length}",
    "literal_error": "{expected}",
}
_LONE_SURROGATE = "holds a lone surrogate, which is half a character. Send whole characters."

_BRIEF = reprlib.Repr()
_BRIEF.maxlevel, _BRIEF.maxstring = 1, 100


class RequestModel(BaseModel):
    """A JSON object from a client. `null` means absent, 7.0 is a whole number, and unknown fields are ignored."""

    # pydantic looks for lone surrogates only in strings that have a constraint.
    model_config = ConfigDict(strict=True, frozen=True, str_min_length=0)
    # Fields that are refused, each with the values at which it would change nothing and so is let through.
    unsupported: ClassVar[Mapping[str, tuple[Any, ...]]] = {}

    @classmethod
    def read(cls, values: Mapping[str, Any]) -> Self:
        """Raises InvalidRequestError."""
        try:
            return cls.model_validate(dict(values))
        except ValidationError as error:
            raise _explain(error.errors()[0]) from None

    @model_validator(mode="before")
    @classmethod
    def _normalise(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        given, unsupported = {}, cls.unsupported
        for name, value in values.items():
            if value is not None:
                if name in unsupported and value not in unsupported[name]:
                    raise ValueError(f"is {brief(value)}, which is not supported. Leave it out.", name)
                given[name] = int(value) if type(value) is float and value.is_integer() else value
        return given


def up_to(most: int) -> Any:
    """Bounds a list or a map. Validation stops at its first bad entry, since there may be millions."""
    return Field(max_length=most, fail_fast=True)


def must_be(requirement: str, choose: Callable[[Any], Validate | None] | None = None) -> WrapValidator:
    """Makes one error of those inside a value, such as the one for each member of a union.

    `choose` may tell from a value's shape which member is meant. Errors are then that member's own.
    """

    def reword(value: object, validate: Validate) -> object:
        if choose and (member := choose(value)):
            return member(value)
        try:
            return validate(value)
        except ValidationError as error:
            errors = error.errors()
        if any(each["type"] == "string_unicode" for each in errors):
            raise ValueError(_LONE_SURROGATE)
        culprit = max(errors, key=lambda each: len(each["loc"]))["input"]
        raise ValueError(f"{'is' if culprit is value else 'holds'} {brief(culprit)}; it must be {requirement}.")

    return WrapValidator(reword)


def by_type(models: Mapping[str, type[RequestModel]], otherwise: type[RequestModel]) -> WrapValidator:
    """For a union of objects that are told apart by their "type"."""

    def choose(value: Any) -> Validate:
        kind = value.get("type") if isinstance(value, dict) else None
        return (models.get(kind, otherwise) if isinstance(kind, str) else otherwise).model_validate

    return must_be("an object", choose)


def text_or_list(part: Any, described: str) -> Any:
    """The type of a content: a string, or a list of `part`."""
    listed: Any = Annotated[list[part], Field(fail_fast=True)]
    validate = TypeAdapter(listed, config=RequestModel.model_config).validate_python
    return Annotated[
        str | listed, must_be(f"a string or {described}", lambda given: validate if type(given) is list else None)
    ]


def texts_of(content: Any) -> list[str]:
    """Of a `text_or_list` whose parts have a `text`."""
    return [content] if isinstance(content, str) else [part.text for part in content]


def _check_json(value: object, depth: int = 1) -> None:
    if isinstance(value, str) and not value.isascii():
        try:
            value.encode()
        except UnicodeEncodeError:
            raise ValueError(_LONE_SURROGATE) from None
    elif isinstance(value, float) and not math.isfinite(value):
        raise ValueError(f"holds {value}; its numbers must be finite.")
    elif isinstance(value, list | dict):
        if depth > MAX_DEPTH:
            raise ValueError(f"is nested over {MAX_DEPTH} levels deep. Flatten it.")
        for part in (*value, *value.values()) if isinstance(value, dict) else value:
            _check_json(part, depth + 1)


def _validate_json(value: object, validate: Validate) -> object:
    validated = validate(value)
    _check_json(value)
    return validated


# For JSON whose shape is the client's own, such as a schema: rules out what other libraries would choke on.
FREE_FORM = WrapValidator(_validate_json)
JsonObject = Annotated[dict[Any, Any], FREE_FORM]


def _explain(error: ErrorDetails) -> InvalidRequestError:
    path, value, context = list(error["loc"]), error["input"], error.get("ctx", {})
    match error["type"]:
        case "value_error":
            words, *inner = context["error"].args
            path += inner
        case "missing":
            words = "is missing; it must be given."
        case "string_unicode":
            words = _LONE_SURROGATE
        case "too_long" | "string_too_long":
            unit = "characters" if isinstance(value, str) else "entries"
            words = f"has {len(value)} {unit}; the limit is {context['max_length']}. Send fewer."
        case kind:
            requirement = _REQUIREMENTS.get(kind, "valid").format_map(context).removesuffix(".0")
            words = f"is {brief(value)}; it must be {requirement}."
    field = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in path).removeprefix(".")
    return InvalidRequestError(f"'{field}' {words}", field)


def invalid(name: str, value: object, requirement: str) -> InvalidRequestError:
    """For a rule that spans fields, or depends on the model."""
    shown = "missing" if value is None else brief(value)
    return InvalidRequestError(f"'{name}' is {shown}; it must be {requirement}.", name)


def brief(value: object) -> str:
    """A client's value, short and escaped, so that it is safe in a message or a log."""
    return _BRIEF.repr(value)
