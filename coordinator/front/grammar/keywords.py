"""JSON schema's keywords, for the syntaxes whose arguments are not JSON: llguidance knows schemas only as JSON."""

from collections.abc import Mapping
from typing import Any

from shardline.coordinator.front.grammar.lark import ANY_TEXT, quoted, regex
from shardline.coordinator.front.text.schemas import Schema, UnsupportedSchemaError

CONDITIONS = {"allOf", "not", "if", "$ref"}
_OBJECT_RULES = {"patternProperties", "propertyNames", "minProperties", "maxProperties", "dependentRequired"}
_OBJECT_RULES |= {"dependentSchemas", "dependencies", "enum", "const", *CONDITIONS}
_DATE = (
    r"[1-9]\d{3}-((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
    r"|[1-9]\d(0[48]|[2468][048]|[13579][26])-02-29"
)
_TIME = r"([01]\d|2[0-3]):[0-5]\d:[0-5]\d(\.\d{1,9})?(Z|[+-]([01]\d|2[0-3]):[0-5]\d)"
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"({_DATE})T{_TIME}",
    "uuid": r"[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
    "email": r"[\w+-]+(\.[\w+-]+)*@[a-zA-Z0-9]+([.-][a-zA-Z0-9]+)*\.[a-zA-Z]{2,}",
}


def members(schema: Schema, strict: bool) -> tuple[dict[str, Any], set[str], Any]:
    """An object's properties, those that are required, and the schema of any others."""
    refuse(_OBJECT_RULES & schema.keys(), strict)
    properties, required = schema.get("properties", {}), schema.get("required", [])
    if not isinstance(properties, Mapping) or not isinstance(required, list):
        raise UnsupportedSchemaError("'properties' must be an object, and 'required' a list")
    needed = [key for key in required if isinstance(key, str)]
    listed = {key: properties.get(key, True) for key in (*properties, *needed)}
    return listed, set(needed), schema.get("additionalProperties", "properties" not in schema)


def unlisted_key(listed: Mapping[str, Any]) -> str:
    """The body of a lexeme."""
    return r"/[\w.-]{1,64}/" + "".join(f" & ~{quoted(key)}" for key in listed)


def unescaped_string(schema: Schema, strict: bool) -> str:
    """The body of a lexeme."""
    refuse(CONDITIONS & schema.keys(), strict)
    least, most = schema.get("minLength", 0), schema.get("maxLength")
    pattern, form = schema.get("pattern"), schema.get("format")
    if type(least) is not int or type(most) not in (int, type(None)) or not isinstance(pattern, str | None):
        raise UnsupportedSchemaError("'minLength' and 'maxLength' must be integers, and 'pattern' a string")
    parts = [f"/(?s:.{{{least},{'' if most is None else most}}})/" if least or most is not None else ANY_TEXT]
    if pattern:  # Unless it is anchored, it may match anywhere in the string.
        ends = pattern.endswith("$") and not pattern.endswith("\\$")
        core = regex((pattern[:-1] if ends else pattern).removeprefix("^"))
        parts.append(f"({'' if pattern[0] == '^' else ANY_TEXT} {core} {'' if ends else ANY_TEXT})")
    if isinstance(form, str) and form in _FORMATS:
        parts.append(regex(_FORMATS[form]))
    elif form is not None:
        refuse({f"format: {form}"}, strict)
    return " & ".join(parts)


def refuse(keywords: set[str], strict: bool) -> None:
    if keywords and strict:
        raise UnsupportedSchemaError(f"{min(keywords)!r} cannot be enforced in this model's syntax for calls")
