"""The Celery worker for moderation: `python -m figleaf.tasks.moderation_worker NAME PROCESSES`."""

import gc
import os
import sys
from functools import cache

from figleaf.runtime.parallel import pause_gc

with pause_gc():
    from celery import signals

    from figleaf.broker.app import MODERATE, create_app
    from figleaf.broker.notifier import WorkerNotifier
    from figleaf.detectors.models import ModelSet
    from figleaf.detectors.warm_up import compile_kernels
    from figleaf.pipeline import ModerationPipeline
    from figleaf.runtime.logs import configure_logging
    from figleaf.settings import load_settings
    from figleaf.tasks.celery_process import run_celery
    from figleaf.tasks.worker_process import WorkerProcess


def load_kernels() -> None:
    """Load the numba kernels, compiling those that are not cached. The Dockerfile calls it too."""
    compile_kernels()
    ModerationPipeline(ModelSet.load_bundled())


def main(name: str, process_count: str) -> None:
    configure_logging()
    settings = load_settings()
    app = create_app(settings)
    # The sweeper replaces a lost notification, so Redis need not keep a copy until it is handled.
    app.conf.broker_transport_options["ack_emulation"] = False

    @cache
    def get_worker() -> WorkerProcess:
        notifier = WorkerNotifier(create_app(settings))
        return WorkerProcess(settings, f"{name}/{os.getpid()}", notifier)

    def drain_queue() -> None:
        get_worker().drain()

    app.task(name=MODERATE)(drain_queue)
    signals.worker_process_init.connect(lambda **_: get_worker().start_polling(), weak=False)
    signals.worker_process_shutdown.connect(lambda **_: get_worker().close(), weak=False)
    # Forked processes inherit the compiled kernels, so a replacement starts immediately.
    load_kernels()
    gc.freeze()
    run_celery(app, f"--hostname={name}", f"--queues={MODERATE}", f"--concurrency={process_count}")


if __name__ == "__main__":
    main(*sys.argv[1:])
