"""Moderates jobs with the models, policies and hash lists that are active in the database."""

import logging
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress

from figleaf.core.errors import FigleafError, ModerationError
from figleaf.core.verdict import Analysis, Verdict
from figleaf.database import result_cache, uploaders
from figleaf.database.connection import Database
from figleaf.database.jobs import Job, JobResult, Lease
from figleaf.media.content import Content
from figleaf.pipeline import ModerationPipeline
from figleaf.registry import catalog
from figleaf.services.policy_cache import PolicyCache
from figleaf.settings import Settings

type BlockCounts = Counter[tuple[str | None, str]]  # by uploader and policy

log = logging.getLogger(__name__)


class JobModerator:
    """Wraps the pipeline with the result cache. A batch starts with `refresh`, `prepare_batch`."""

    def __init__(self, settings: Settings, database: Database) -> None:
        self._settings = settings
        self._database = database
        self._policies = PolicyCache(with_removed=True)
        self._model_ids: tuple[str, ...] = ()
        self._models_version: int | None = None
        self._pipeline: ModerationPipeline
        self._cached: dict[str | None, Analysis] = {}  # by SHA-256, for the current batch
        self._block_counts: BlockCounts = Counter()

    def refresh(self, total_version: int | None = None) -> None:
        """Reload the models, policies and hash lists that changed. Raises if any cannot load.

        `total_version` is that of a new `Lease`. If it is unchanged, no query is needed.
        """
        self._cached = {}
        if total_version != self._policies.versions.total():
            self._policies.refresh(self._database)
        if (version := self._policies.versions["models"]) != self._models_version:
            self._models_version = None  # so that a failed load is repeated
            self._load_models()
            self._models_version = version

    def _load_models(self) -> None:
        if catalog.get_active_ids(self._database) != self._model_ids:
            models = catalog.load_active_models(self._settings, self._database)
            if self._model_ids:  # free the old models first, so that memory does not double
                self._model_ids = ()
                del self._pipeline
            self._pipeline = ModerationPipeline(models, self._settings.limits)
            self._model_ids = self._pipeline.model_ids

    def prepare_batch(self, lease: Lease) -> None:
        """Read what `moderate` needs for `lease`: cached analyses, and uploaders' block counts."""
        if lease.may_be_cached:
            decoder_version = self._pipeline.decoder_version
            with self._database.read() as connection:
                self._cached = result_cache.get_analyses(connection, lease.jobs, decoder_version)
        self._block_counts = self._count_blocks(lease.jobs)

    def _count_blocks(self, jobs: Sequence[Job]) -> BlockCounts:
        counts: BlockCounts = Counter()
        if pairs := {(x.uploader_id, x.policy) for x in jobs if x.uploader_id}:
            with self._database.read() as connection:
                for uploader_id, name in pairs:
                    with suppress(FigleafError):  # an unknown policy fails only its own jobs, later
                        policy = self._policies.get_policy(name)
                        count = uploaders.count_recent_blocks(connection, uploader_id, policy)
                        counts[uploader_id, name] = count
        return counts

    def moderate(self, job: Job, data: Content) -> JobResult:
        """Return the result for `job`, whose upload is `data`. An exception becomes a verdict."""
        block_count = self._block_counts[job.uploader_id, job.policy]
        hash_lists = self._policies.lists.bind_upload(job.policy, block_count)
        cached = self._cached.get(job.sha256)
        try:
            policy = self._policies.get_policy(job.policy)
            moderation = self._pipeline.moderate(
                data, policy, hash_lists, job.sha256, cached, job.caption
            )
            if exception := moderation.exception:
                log.error("moderation failed", exc_info=exception, extra={"picture": job.id})
            verdict = moderation.attach_thumbnails()
        except Exception as error:  # including MemoryError, which would stop the Celery process
            log.exception("moderation failed", extra={"picture": job.id})
            detail = f"moderation failed with {type(error).__name__}; see the worker's log"
            failure = ModerationError("internal_error", detail, is_retryable=True)
            verdict = Verdict.from_error(failure, hash_lists.match(job.sha256))
        if verdict.analysis and verdict.stage_seconds:
            self._cached[job.sha256] = verdict.analysis
        if verdict.decision.outcome == "block":  # it counts for the rest of this batch
            self._block_counts.update([x for x in self._block_counts if x[0] == job.uploader_id])
        return JobResult(job, verdict)
