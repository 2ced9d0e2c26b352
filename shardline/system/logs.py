"""The log on stderr: plain text, or one JSON object a line."""

import json
import logging
import os
import re
import sys
from datetime import UTC, datetime

from shardline.errors import ConfigError

# Every control character but tab and newline, Unicode's line separators, the marks that reorder a line, and
# the surrogates that stand for a name's bytes that are not UTF-8.
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_STANDARD_FIELDS = frozenset({*vars(logging.makeLogRecord({})), "message", "asctime"})


def printable(text: str) -> str:
    """Escape whatever could drive a terminal."""
    return _CONTROLS.sub(lambda control: control[0].encode("unicode_escape").decode(), text)


def configure_logging(log_format: str = "text") -> None:
    """Send Shardline's log, and the warnings of libraries, to stderr. A later call changes the format."""
    if log_format not in _FORMATTERS:
        raise ConfigError(f"--log-format is {log_format!r}; it must be one of {', '.join(_FORMATTERS)}.")
    ours, theirs = _StderrHandler(), _StderrHandler(logging.WARNING)
    ours.formatter = theirs.formatter = _FORMATTERS[log_format]()
    for name in ("shardline", "py.warnings"):
        log = logging.getLogger(name)
        log.setLevel(logging.INFO)
        log.handlers, log.propagate = [ours], False
    logging.lastResort = theirs
    # gRPC writes to stderr itself, in neither format, for every failed handshake. It reads this when it is imported.
    os.environ.setdefault("GRPC_VERBOSITY", "ERROR")
    logging.captureWarnings(log_format == "json")


class _StderrHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        try:
            # Looked up each time: a progress bar swaps sys.stderr to print above itself.
            sys.stderr.write(f"{self.format(record)}\n")
        except OSError:
            self.handleError(record)


class _TextFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        prefix = f"{record.levelname.capitalize()}: " if record.levelno > logging.INFO else ""
        # Only an entry's first line starts at the margin, so quoted text cannot pass for another entry.
        return prefix + printable(super().format(record)).replace("\n", "\n  ")


class _JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "message": record.getMessage(),
        }
        entry |= {name: value for name, value in vars(record).items() if name not in _STANDARD_FIELDS}
        if record.exc_info:
            entry["traceback"] = self.formatException(record.exc_info)
        return json.dumps(entry, default=str)  # All ASCII, so no control character is left as it is.


_FORMATTERS: dict[str, type[logging.Formatter]] = {"text": _TextFormatter, "json": _JsonFormatter}
