"""Logs as the JSON lines that Nomad reads from a plugin's stderr."""

import json
import logging
import sys
from datetime import UTC, datetime

_LEVELS = {logging.DEBUG: "debug", logging.INFO: "info", logging.WARNING: "warn"}
_STANDARD = {*vars(logging.makeLogRecord({})), "message"}
_LONGEST_VALUE = 4000  # Nomad demotes a line of 64 KiB to debug


class Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        # Nomad wants exactly six decimals, and panics on an "@" value that is not a string.
        moment = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="microseconds")
        line = {
            "@level": _LEVELS.get(record.levelno, "error"),
            "@message": record.getMessage()[:_LONGEST_VALUE],
            "@timestamp": moment,
        }
        details = {key: value for key, value in vars(record).items() if key not in _STANDARD}
        if record.exc_info:
            details["traceback"] = self.formatException(record.exc_info)
        return json.dumps(line | {key: _plain(value) for key, value in details.items()})


def _plain(value: object) -> int | str:
    return value if isinstance(value, int) else str(value)[-_LONGEST_VALUE:]


def install() -> None:
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(Formatter())
    logging.basicConfig(level=logging.INFO, handlers=[handler])
    logging.captureWarnings(True)
    logging.raiseExceptions = False  # an orphan's stderr is a broken pipe
