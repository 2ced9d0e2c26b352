import pytest

from shardline.bench.sse import Event, EventParser

STREAM = '\ufeffdata: {"é":\ndata:1}\n\n: ping\n\nid: 7\nevent: error\ndata: a\u2028b\n\n\ndata: [DONE]\n\n'
EVENTS = [Event("", '{"é":\n1}'), Event("error", "a\u2028b"), Event("", "[DONE]")]


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_events_do_not_depend_on_line_ends_or_on_where_the_bytes_are_split(newline):
    raw = STREAM.replace("\n", newline).encode()
    for size in range(1, len(raw) + 1):
        parser = EventParser()
        assert [event for at in range(0, len(raw), size) for event in parser.feed(raw[at : at + size])] == EVENTS
        assert parser.finish() == []


@pytest.mark.parametrize(("tail", "events"), [(b"data: x\n", ["x"]), (b"data: x\r", ["x"]), (b'data: {"cut', [])])
def test_a_last_event_needs_its_line_to_be_whole(tail, events):
    parser = EventParser()
    assert parser.feed(tail) == []
    assert [event.data for event in parser.finish()] == events
