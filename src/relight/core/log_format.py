"""How the `relight` command words its log: as dated lines, or as one JSON object on each line."""

import json
import logging
import sys
from datetime import datetime
from typing import Any, Literal

from relight.core import logs

LogFormat = Literal["text", "json"]
FIELDS = "fields"  # a key of a record's `extra`: a dict whose items become keys of its JSON object


class TextFormatter(logging.Formatter):
    def __init__(self) -> None:
        super().__init__("%(asctime)s %(levelname)s %(message)s")

    def formatTime(self, record: logging.LogRecord, datefmt: str | None = None) -> str:
        return datetime.fromtimestamp(record.created).astimezone().isoformat(timespec="milliseconds")


class JsonFormatter(TextFormatter):
    def format(self, record: logging.LogRecord) -> str:
        entry: dict[str, Any] = {
            "time": self.formatTime(record),
            "level": record.levelname,
            "logger": record.name,
            "message": record.getMessage(),
            **getattr(record, FIELDS, {}),
        }
        if record.exc_info:
            entry["exception"] = self.formatException(record.exc_info)
        return json.dumps(entry, default=str)


class _QueueHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        try:
            logs.stderr.write_formatted(f"{self.format(record)}\n".encode())
        except Exception:
            self.handleError(record)


def use_text() -> None:
    """Log dated lines to standard error, unless the program has set up logging itself."""
    handler = logging.StreamHandler()
    handler.setFormatter(TextFormatter())
    logging.basicConfig(handlers=[handler])


def use_json() -> None:
    """Make a JSON object of every line on standard error: of records, and of what libraries and engines print."""
    handler, formatter = _QueueHandler(), JsonFormatter()
    handler.setFormatter(formatter)

    def wrap(line: str) -> str:
        return formatter.format(logging.makeLogRecord({"name": "stderr", "levelname": "WARNING", "msg": line}))

    logs.queue_stderr()
    logs.stderr.start()
    logs.stderr.wrap_line = wrap
    logging.basicConfig(handlers=[handler], force=True)


def show_fatal_error(error: Exception) -> None:
    """Write why the command ends. In JSON that is a record, since a printed line would pass for a warning."""
    if logs.stderr.wrap_line:
        logging.getLogger("relight").critical("%s", error)
    else:
        print(f"relight: error: {error}", file=sys.stderr)
