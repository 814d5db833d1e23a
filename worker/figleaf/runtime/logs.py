"""Logging to standard error, one line per record: JSON, or plain text on a terminal."""

import json
import logging
import sys
from dataclasses import dataclass
from datetime import UTC, datetime

# An allowlist for `extra=`, because Celery passes task arguments, and so signed URLs, that way.
_EXTRA_FIELDS = ("picture", "outcome")
# At INFO these log URLs, which may be signed, or every message and every migration.
_HTTP_LOGGERS = ("botocore", "httpcore", "httpx", "httpx2", "urllib3", "uvicorn")
_VERBOSE_LOGGERS = (*_HTTP_LOGGERS, "alembic", "celery", "kombu")


class _JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        fields = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(),
            "level": record.levelname.lower(),
            "logger": record.name,
            "process": record.process,
            "message": record.getMessage(),
        } | _get_extra_fields(record)
        if record.exc_info:
            fields["exception"] = self.formatException(record.exc_info)
        return json.dumps(fields)


class _TextFormatter(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        fields = "".join(f" {name}={value}" for name, value in _get_extra_fields(record).items())
        return f"{self.formatTime(record, '%X')} {record.message}{fields}"


def _get_extra_fields(record: logging.LogRecord) -> dict[str, object]:
    return {name: getattr(record, name) for name in _EXTRA_FIELDS if hasattr(record, name)}


def configure_logging() -> None:
    """Replace the root logger's handlers with one that writes INFO and above to standard error."""
    handler = logging.StreamHandler()
    handler.setFormatter(_TextFormatter() if sys.stderr.isatty() else _JsonFormatter())
    logging.basicConfig(level=logging.INFO, handlers=[handler], force=True)
    logging.captureWarnings(True)
    for name in _VERBOSE_LOGGERS:
        logging.getLogger(name).setLevel(logging.WARNING)


@dataclass
class OutageLogger:
    """Drops consecutive duplicate warnings, so that an outage is not logged on every retry."""

    logger: logging.Logger
    last_message: str | None = None

    def warn_once(self, message: str) -> None:
        if message != self.last_message:
            self.logger.warning("%s", message)
        self.last_message = message

    def reset(self) -> None:
        """Mark the outage as over, so that the next warning is logged."""
        self.last_message = None
