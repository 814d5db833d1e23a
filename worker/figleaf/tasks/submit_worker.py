"""The Celery worker for submitted URLs: `python -m figleaf.tasks.submit_worker NAME`."""

import logging
import re
import sys
import time
from contextlib import suppress
from typing import Any

from celery import signals
from celery.exceptions import Reject
from pydantic import ConfigDict, ValidationError

from figleaf.broker.app import BACKFILL, SUBMIT, create_app
from figleaf.broker.notifier import WorkerNotifier
from figleaf.core.data_urls import is_data_url
from figleaf.core.errors import FigleafError
from figleaf.core.upload_options import (
    MAX_NAME_LENGTH,
    OPTION_NAMES,
    InvalidOptionError,
    UploadOptions,
)
from figleaf.database.connection import Database
from figleaf.database.tables import Lane
from figleaf.runtime import parsing
from figleaf.runtime.logs import OutageLogger
from figleaf.services import verdicts
from figleaf.services.fetching.urls import strip_signature
from figleaf.services.intake import Intake
from figleaf.services.submissions import RejectedError, Submission
from figleaf.settings import load_settings
from figleaf.storage.blobs import open_blob_store
from figleaf.tasks.celery_process import run_celery

REQUEUE_DELAY_SECONDS = 0.1  # before a message is returned to the end of its queue
MAX_DETAIL_LENGTH = 500

log = logging.getLogger("figleaf.tasks.submit_worker")  # `__name__` is `__main__` here


class SubmitArguments(UploadOptions):
    """The arguments of the `figleaf.submit` task."""

    model_config = ConfigDict(coerce_numbers_to_str=True)

    url: str
    idempotency_key: str
    external_id: str | None = None
    policy: str = "default"
    lane: Lane = "live"


_POSITIONAL_NAMES = [name for name in SubmitArguments.model_fields if name not in OPTION_NAMES]
_POSITIONAL_NAMES += OPTION_NAMES


class SubmitTask:
    """Turns each `figleaf.submit` message into a job, or into an `error` record if invalid."""

    def __init__(self, intake: Intake, database: Database) -> None:
        self._intake = intake
        self._database = database
        self._outage_log = OutageLogger(log)
        self._previous_succeeded = False

    def run(self, *args: Any, **kwargs: Any) -> None:
        """Store a record for the message, or raise `Reject` to requeue it.

        Celery acknowledges the message only when this returns.
        """
        try:
            self._submit(dict(zip(_POSITIONAL_NAMES, args, strict=False)) | kwargs)
            self._previous_succeeded = True
        except Exception as error:
            # Only a `FigleafError` is known not to contain the URL.
            cause = error if isinstance(error, FigleafError) else type(error).__name__
            self._outage_log.warn_once(f"{SUBMIT} was requeued: {cause}")
            if not self._previous_succeeded:  # otherwise a full lane would slow the other lane
                time.sleep(REQUEUE_DELAY_SECONDS)
            self._previous_succeeded = False
            raise Reject(requeue=True) from None

    def _submit(self, arguments: dict[str, Any]) -> None:
        try:
            call = SubmitArguments.model_validate(arguments)
        except ValidationError as error:
            return self._reject(arguments, parsing.format_validation_errors(error.errors()))
        submission = Submission(call.url, call.external_id, call.idempotency_key, call.policy, call)
        [result] = self._intake.accept([submission], call.lane)
        if isinstance(result, RejectedError):
            self._reject(arguments, str(result))

    def _reject(self, arguments: dict[str, Any], detail: str) -> None:
        """Record `detail` as an `error` verdict, because no caller waits for a task's result."""
        external_id = _sanitize_id(arguments.get("external_id"))
        if external_id is None and "://" not in str(key := arguments.get("idempotency_key")):
            external_id = _sanitize_id(key)  # never a URL, which may be signed
        detail = detail[:MAX_DETAIL_LENGTH]
        if isinstance(url := arguments.get("url"), str):  # a re-signed URL maps to the same record
            arguments = arguments | {"url": strip_signature(url)}
        options = _sanitize_options(arguments)
        arguments = {name: options.get(name, value) for name, value in arguments.items()}
        columns = options | {"external_id": external_id}
        with self._database.write() as connection:
            image_id = verdicts.record_rejection(connection, repr(arguments), columns, detail)
        log.info("rejected: %s", detail, extra={"picture": image_id, "outcome": "error"})


def _sanitize_options(arguments: dict[str, Any]) -> dict[str, Any]:
    """Return each upload option in `arguments`, or None for one that is absent or invalid."""
    options = dict.fromkeys(OPTION_NAMES)
    for name in OPTION_NAMES:
        with suppress(ValidationError, InvalidOptionError):
            options[name] = UploadOptions(**{name: arguments.get(name)}).to_columns()[name]
    return options


def _sanitize_id(value: object) -> str | None:
    """Return `value` cut to `MAX_NAME_LENGTH`, or None unless it is printable text or an int.

    A data: URL also gives None, since it holds the image.
    """
    if isinstance(value, str | int) and str(value).isprintable() and not is_data_url(str(value)):
        return str(value)[:MAX_NAME_LENGTH] or None
    return None


def _redact_log_record(record: logging.LogRecord) -> bool:
    """Strip the arguments from a Celery or kombu `record`. Return False to drop the record.

    Celery logs the whole of a message that it cannot decode or run, including a signed URL.
    """
    if record.name.partition(".")[0] not in ("celery", "kombu"):
        return True
    record.msg = re.sub("%[sr]", "...", str(record.msg).strip().partition("\n")[0])
    if record.exc_info and record.exc_info[0]:
        record.msg += f" ({record.exc_info[0].__name__})"
    record.args = record.exc_info = record.exc_text = None
    return record.name != "celery.app.trace"  # it logs each `Reject`, which `run` already did


def _install_log_filter(**_: object) -> None:
    for handler in logging.getLogger().handlers:
        handler.addFilter(_redact_log_record)


def main(name: str) -> None:
    settings = load_settings()
    app = create_app(settings)
    database = Database(settings)  # the solo pool never forks
    intake = Intake(
        settings, database, open_blob_store(settings), WorkerNotifier(create_app(settings))
    )
    app.task(name=SUBMIT, acks_late=True)(SubmitTask(intake, database).run)
    signals.celeryd_after_setup.connect(_install_log_filter)
    run_celery(app, f"--hostname=submit-{name}", f"--queues={SUBMIT},{BACKFILL}", "--pool=solo")


if __name__ == "__main__":
    main(*sys.argv[1:])
