"""Reading the form that a reply must have, in OpenAI's spelling and in vLLM's two."""

from collections.abc import Iterator

from shardline.coordinator.front.fields import Fields, check_tree, invalid
from shardline.coordinator.front.json_text import parse_json
from shardline.coordinator.front.limits import MAX_FORMAT_CHOICES
from shardline.coordinator.front.text.reply_options import ChoiceFormat, JsonFormat, OutputFormat, RegexFormat
from shardline.errors import InvalidRequestError

_ANY_OBJECT = {"type": "object"}
_UNSUPPORTED = {
    "grammar": (),
    "structural_tag": (),
    "whitespace_pattern": (),
    "disable_additional_properties": (False,),
}


def read_output_format(fields: Fields) -> OutputFormat | None:
    outputs = fields.inner("structured_outputs")
    outputs.refuse(_UNSUPPORTED)
    formats = [*_read_response_format(fields), *_read_vllms(outputs, ""), *_read_vllms(fields, "guided_")]
    if outputs.flag("json_object", False):
        formats.append(JsonFormat(_ANY_OBJECT, "structured_outputs.json_object"))
    if len(formats) > 1 and all(isinstance(format, JsonFormat) for format in formats):
        # Clients ask for JSON in one spelling, and give its schema in another.
        formats = [f for f in formats if isinstance(f, JsonFormat) and f.schema != _ANY_OBJECT] or formats[:1]
    if len(formats) > 1:
        first, second = formats[0].field, formats[1].field
        raise InvalidRequestError(f"'{first}' and '{second}' both give the reply a format. Keep one.", second)
    return formats[0] if formats else None


def _read_response_format(fields: Fields) -> Iterator[OutputFormat]:
    if (value := fields.raw("response_format")) is None:
        return
    format = Fields.of("response_format", value)
    kind = format.one_of("type", ("text", "json_object", "json_schema"))
    if kind == "json_object":
        yield JsonFormat(_ANY_OBJECT, "response_format")
    elif kind == "json_schema":
        schema = Fields.of("response_format.json_schema", format.raw("json_schema")).tree("schema")
        if schema is None:
            raise invalid("response_format.json_schema.schema", schema, "a JSON schema")
        yield JsonFormat(schema, "response_format.json_schema.schema")


def _read_vllms(fields: Fields, stem: str) -> Iterator[OutputFormat]:
    where = fields.prefix + stem
    if (schema := fields.raw(f"{stem}json")) is not None:
        if isinstance(schema, str):
            schema = parse_json(schema, f"'{where}json'", f"{where}json")
        elif not isinstance(schema, dict):
            raise invalid(f"{where}json", schema, "a JSON schema, or its text")
        check_tree(f"{where}json", schema)
        yield JsonFormat(schema, f"{where}json")
    if (pattern := fields.typed(f"{stem}regex", str)) is not None:
        yield RegexFormat(pattern, f"{where}regex")
    if f"{stem}choice" in fields.unread:
        choices = fields.items(f"{stem}choice", MAX_FORMAT_CHOICES)
        if not choices or not all(isinstance(choice, str) for choice in choices):
            raise invalid(f"{where}choice", choices, "a list of at least one string")
        check_tree(f"{where}choice", choices)
        yield ChoiceFormat(tuple(choices), f"{where}choice")
