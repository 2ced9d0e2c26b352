import json
import subprocess
import sys
from datetime import UTC, datetime

import pytest

from tests.serving import SHARDLINE

HOSTILE = "a\nError: forged\r\x1b[2J\x9b\u2028\u202eé"
PROGRAM = f"""
import logging, sys, warnings
from shardline.system.logs import configure_logging
configure_logging("text")
configure_logging(sys.argv[1])
logging.getLogger("shardline.part").info("%s", {HOSTILE!r}, extra={{"request_id": "r1"}})
logging.getLogger("library").info("Chatter.")
logging.getLogger("library").error("Broke.", exc_info=KeyError("k"))
if sys.argv[1] == "json":
    warnings.warn("Old.")
"""


def logged(*command):
    return subprocess.run(command, capture_output=True, timeout=120).stderr.decode().splitlines()


def test_text_cannot_forge_an_entry_or_drive_the_terminal():
    assert logged(sys.executable, "-c", PROGRAM, "text") == [
        "a",
        "  Error: forged\\r\\x1b[2J\\x9b\\u2028\\u202eé",
        "Error: Broke.",
        "  KeyError: 'k'",
    ]


def test_json_is_one_object_a_line_whoever_logs():
    lines = logged(sys.executable, "-c", PROGRAM, "json")
    assert all(line.isascii() and line.isprintable() for line in lines)
    ours, library, warning = map(json.loads, lines)
    assert datetime.fromisoformat(ours.pop("time")).tzinfo == UTC
    assert ours == {"level": "info", "message": HOSTILE, "request_id": "r1"}
    assert (library["level"], library["traceback"]) == ("error", "KeyError: 'k'")
    assert warning["level"] == "warning" and "Old." in warning["message"]


@pytest.mark.parametrize("flag", [["--log-format", "json"], ["--log-format=json"]])
def test_the_error_about_a_bad_flag_follows_the_format(flag):
    (line,) = logged(*SHARDLINE, "serve", "model", "--port", "-1", *flag)
    assert json.loads(line)["message"].startswith("--port is -1")
