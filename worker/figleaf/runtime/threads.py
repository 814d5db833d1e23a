"""Background threads that call a function periodically and survive its exceptions."""

import logging
import threading
from collections.abc import Callable

from figleaf.core.errors import FigleafError
from figleaf.runtime.logs import OutageLogger

log = logging.getLogger(__name__)


def run_periodically(
    interval: float, function: Callable[[], object], stop: threading.Event
) -> threading.Thread:
    """Start and return a daemon thread that calls `function` until `stop` is set.

    The first call is immediate. Each later one starts `interval` seconds after the previous ended.
    """

    def run_loop() -> None:
        outage_log = OutageLogger(log)
        while not stop.is_set():
            try:
                function()
                outage_log.reset()
            except FigleafError as error:
                outage_log.warn_once(str(error))
            except Exception:
                log.exception("a periodic task failed")
            stop.wait(interval)

    thread = threading.Thread(target=run_loop, daemon=True)
    thread.start()
    return thread
