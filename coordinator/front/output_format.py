"""Reading the format that a reply must have, in OpenAI's spelling and in vLLM's two."""

from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from shardline.coordinator.front.fields import JsonObject, RequestModel, invalid, must_be, up_to
from shardline.coordinator.front.json_text import parse_json
from shardline.coordinator.front.limits import MAX_FORMAT_CHOICES
from shardline.coordinator.front.text.reply_options import (
    ChoiceFormat,
    GrammarFormat,
    JsonFormat,
    OutputFormat,
    RegexFormat,
)
from shardline.errors import InvalidRequestError

_ANY_OBJECT = {"type": "object"}


def _parse_schema(schema: object) -> object:
    try:
        return parse_json(schema, "It") if isinstance(schema, str) else schema
    except InvalidRequestError as error:
        raise ValueError(str(error).removeprefix("It ")) from None


_SchemaOrText = Annotated[JsonObject, BeforeValidator(_parse_schema, json_schema_input_type=dict[str, Any] | str)]
_Choices = Annotated[
    list[str], Field(min_length=1), up_to(MAX_FORMAT_CHOICES), must_be(f"a list of 1 to {MAX_FORMAT_CHOICES} strings")
]


class JsonSchemaFormat(RequestModel):
    json_schema: JsonObject | None = Field(None, alias="schema")


class ResponseFormat(RequestModel):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchemaFormat | None = None


class StructuredOutputs(RequestModel):
    unsupported = dict.fromkeys(("structural_tag", "whitespace_pattern"), ()) | {
        "disable_additional_properties": (False,)
    }

    json_schema: _SchemaOrText | None = Field(None, alias="json")
    regex: str | None = None
    grammar: str | None = None
    choice: _Choices | None = None
    json_object: bool = False


class FormatFields(RequestModel):
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    guided_json: _SchemaOrText | None = None
    guided_regex: str | None = None
    guided_grammar: str | None = None
    guided_choice: _Choices | None = None


def read_output_format(values: Mapping[str, Any]) -> OutputFormat | None:
    if values.keys().isdisjoint(FormatFields.model_fields):
        return None
    formats = list(_formats(FormatFields.read(values)))
    if len(formats) > 1 and all(isinstance(format, JsonFormat) for format in formats):
        # Clients ask for JSON in one spelling, and give its schema in another.
        formats = [f for f in formats if isinstance(f, JsonFormat) and f.schema != _ANY_OBJECT] or formats[:1]
    if len(formats) > 1:
        first, second = formats[0].field, formats[1].field
        raise InvalidRequestError(f"'{first}' and '{second}' both give the reply a format. Keep one.", second)
    return formats[0] if formats else None


def _formats(given: FormatFields) -> Iterator[OutputFormat]:
    match given.response_format:
        case ResponseFormat(type="json_object"):
            yield JsonFormat(_ANY_OBJECT, "response_format")
        case ResponseFormat(type="json_schema", json_schema=JsonSchemaFormat(json_schema=dict(wanted))):
            yield JsonFormat(wanted, "response_format.json_schema.schema")
        case ResponseFormat(type="json_schema", json_schema=inner):
            raise invalid(f"response_format.json_schema{'.schema' if inner else ''}", None, "an object")
    outputs = given.structured_outputs or StructuredOutputs.read({})
    for stem, schema, regex, grammar, choices in (
        ("structured_outputs.", outputs.json_schema, outputs.regex, outputs.grammar, outputs.choice),
        ("guided_", given.guided_json, given.guided_regex, given.guided_grammar, given.guided_choice),
    ):
        if schema is not None:
            yield JsonFormat(schema, f"{stem}json")
        if regex is not None:
            yield RegexFormat(regex, f"{stem}regex")
        if grammar is not None:
            yield GrammarFormat(grammar, f"{stem}grammar")
        if choices:
            yield ChoiceFormat(tuple(choices), f"{stem}choice")
    if outputs.json_object:
        yield JsonFormat(_ANY_OBJECT, "structured_outputs.json_object")
