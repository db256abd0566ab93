"""The log as JSON, one object a line."""

import json
import logging

from msgflow.ops.times import timestamp

_FIELDS = {"id": "message_id", "type": "message_type", "key": "key", "attempt": "attempt", "queue": "queue"}


class JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": timestamp(record.created),
            "level": record.levelname,
            "logger": record.name,
            "message": record.getMessage(),
            **{name: getattr(record, extra) for name, extra in _FIELDS.items() if hasattr(record, extra)},
        }
        if record.exc_info:
            line["exception"] = self.formatException(record.exc_info)
        return json.dumps(line, default=str)


def log_as_json() -> None:
    """For every logger, the app's too."""
    handler = logging.StreamHandler()
    handler.setFormatter(JsonFormatter())
    logging.basicConfig(handlers=[handler], force=True)
    logging.captureWarnings(True)
    if not (log := logging.getLogger("msgflow")).level:
        log.setLevel(min(logging.INFO, log.getEffectiveLevel()))
