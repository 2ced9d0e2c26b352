import datetime
import decimal
import ipaddress
import uuid
from pathlib import Path
from typing import Annotated, Literal

import pydantic
import pytest

from shardline.coordinator.front.text.reply_options import JsonFormat, Tool, ToolUse
from shardline.errors import InvalidRequestError
from tests.coordinator.front.text.dialects import TWO_CALLS, accepts, built, dialect, tool


def test_keywords_that_say_nothing_are_no_obstacle_and_the_others_still_hold():
    record = {"type": "object", "propertyNames": {"type": "string"}, "additionalProperties": {"type": "integer"}}
    properties = {"record": record, "uniqueItems": False, "default": {"const": None, "description": None}}
    model = dialect()
    plan = model.plan(None, output_format=JsonFormat({"properties": properties, "required": None}, "format"))
    assert accepts(model, plan, '{"record": {"a": 1}, "default": null}')
    for wrong in ('{"record": {"a": "b"}}', '{"uniqueItems": 1}', '{"default": 1}'):
        assert not accepts(model, plan, wrong)


@pytest.mark.parametrize("syntax", ["hermes", "glm47"])
def test_a_pattern_that_looks_ahead_stops_only_a_strict_tool(syntax):
    def plan(pattern, strict=False):
        properties = {"city": {"type": "string", "pattern": pattern}, "days": {"type": "integer"}}
        return model.plan("", ToolUse((tool("get_weather", properties, strict), tool("now")), "required"))

    model = dialect(syntax)
    assert accepts(model, plan("^(?!x).*$"), TWO_CALLS[syntax])
    assert not accepts(model, plan("^x.*$"), TWO_CALLS[syntax])
    with pytest.raises(InvalidRequestError, match="look-around"):
        model.grammars.build(plan("^(?!x).*$", strict=True).grammar)


def test_alternatives_that_overlap_get_advice_that_a_client_can_follow():
    schema = {"oneOf": [{"type": "object", "properties": {"kind": {"const": kind}}} for kind in "ab"]}
    with pytest.raises(InvalidRequestError, match="use 'anyOf'"):
        built(dialect(), None, output_format=JsonFormat(schema, "format"))


def schema_of(annotation):
    return pydantic.create_model("Model", a=(annotation, ...)).model_json_schema()


@pytest.mark.parametrize(
    ("annotation", "good", "bad"),
    [
        (Path, '"/tmp/a"', "1"),
        (pydantic.FilePath, '"a.txt"', "1"),
        (pydantic.DirectoryPath, '"a"', "1"),
        (pydantic.SecretStr, '"a"', "1"),
        (bytes, '"a"', "1"),
        (pydantic.Base64Str, '"YQ=="', '"YQ"'),
        (decimal.Decimal, "1.5", "true"),
        (float | Annotated[str, pydantic.Field(json_schema_extra={"pattern": "^(?!-$)"})], "1.5", '"-"'),
        (uuid.UUID, f'"{uuid.UUID(int=1)}"', '"a"'),
        (pydantic.UUID4, f'"{uuid.UUID(int=1, version=4)}"', f'"{uuid.UUID(int=1, version=1)}"'),
        (pydantic.HttpUrl, '"https://example.com/a"', '"a b"'),
        (datetime.datetime, '"2024-01-02T03:04:05Z"', '"2024"'),
        (datetime.timedelta, '"P1D"', '"1"'),
        (ipaddress.IPv4Address, '"10.0.0.1"', '"10"'),
        (tuple[int, str], '[1, "a"]', "[1]"),
        (dict[str, int], '{"b": 1}', '{"b": "1"}'),
        (pydantic.conint(gt=0, multiple_of=5), "10", "11"),
    ],
    ids=lambda value: ascii(value)[:24],
)
def test_what_pydantic_writes_for_an_ordinary_field_is_enforced(annotation, good, bad):
    model = dialect()
    plan = model.plan(None, output_format=JsonFormat(schema_of(annotation), "format"))
    assert accepts(model, plan, f'{{"a": {good}}}') and not accepts(model, plan, f'{{"a": {bad}}}')
    assert built(dialect("glm47"), "", ToolUse((Tool("f", schema_of(annotation), False, {}),), "required"))


@pytest.mark.parametrize(
    ("annotation", "keyword"),
    [
        (set[int], "uniqueItems"),
        (frozenset[str], "uniqueItems"),
        (dict[Literal["b", "c"], int], "propertyNames"),
        (ipaddress.IPv4Network, "format: ipv4network"),
    ],
)
def test_what_pydantic_writes_that_cannot_be_enforced_is_refused_by_its_keyword(annotation, keyword):
    with pytest.raises(InvalidRequestError, match=keyword):
        built(dialect(), None, output_format=JsonFormat(schema_of(annotation), "format"))
