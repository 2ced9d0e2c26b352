import pytest

from shardline.coordinator.text.wishes import JsonFormat, ToolUse
from shardline.errors import InvalidRequestError
from tests.coordinator.text.dialects import TWO_CALLS, accepts, dialect, tool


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
        plan("^(?!x).*$", strict=True)


def test_alternatives_that_overlap_get_advice_that_a_client_can_follow():
    schema = {"oneOf": [{"type": "object", "properties": {"kind": {"const": kind}}} for kind in "ab"]}
    with pytest.raises(InvalidRequestError, match="use 'anyOf'"):
        dialect().plan(None, output_format=JsonFormat(schema, "format"))
