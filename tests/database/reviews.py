"""Moderated images and moderators for tests, without a worker or the review page."""

import io
import secrets
from dataclasses import replace
from functools import cache

from PIL import Image

from figleaf.core.decision import decide_outcome
from figleaf.core.findings import Ellipse, Thresholds
from figleaf.core.hashes import NO_MATCHES
from figleaf.core.policy import DEFAULT_POLICY, FLAGGED
from figleaf.core.views import WHOLE
from figleaf.database import jobs, keys, review_queue
from figleaf.database.jobs import JobResult
from figleaf.services import verdicts
from figleaf.services.review import claims, decisions
from figleaf.settings import load_settings
from tests import shapes
from tests.database import rows
from tests.findings import build_findings, build_verdict

THRESHOLDS = {"bare_skin": Thresholds(0.4, 0.2), "gore": Thresholds(0.5, 0.3, 0.98)}
SKIN_MAP = shapes.create_png(shapes.GREY, (64, 48))


@cache
def build_preview():
    file = io.BytesIO()
    Image.open(io.BytesIO(shapes.create_png(shapes.BLUE))).save(file, "JPEG")
    return file.getvalue()


def build_result(job, scores, pdq=None, view=WHOLE, policy=DEFAULT_POLICY, matches=NO_MATCHES):
    """Return the result of `job` with `scores`, a skin map and, if it is flagged, a preview."""
    ellipses = dict.fromkeys(("global", "local"), Ellipse(32, 24, 30, 20, 0.5))
    findings = build_findings(scores, thresholds=THRESHOLDS, views=(view,))
    findings = replace(findings, ellipses=ellipses, view=view)
    decision = decide_outcome(findings, policy, matches)
    preview = build_preview() if decision.outcome in FLAGGED else None
    verdict = build_verdict(
        decision, findings, policy, pdq, skin_map=SKIN_MAP, preview=preview, matches=matches
    )
    return JobResult(job, verdict)


def build_upload(name=None, sha256=None, policy="default"):
    return {
        "id": secrets.token_hex(16),
        "external_id": name,
        "sha256": sha256 or secrets.token_hex(32),
        "policy": policy,
        "lane": "live",
    }


def create_moderated_image(
    database, name=None, *, sha256=None, policy="default", pdq=None, view=WHOLE, **scores
):
    """Store an image with the `external_id` `name`. Without `scores`, its outcome is "review"."""
    upload = build_upload(name, sha256, policy)
    return store_result(database, upload, scores or {"bare_skin": 0.6}, pdq=pdq, view=view)


def store_result(database, upload, scores, **options):
    """Enqueue `upload`, finish it with `build_result`, and return its record."""
    with database.write() as connection:
        (row,) = jobs.enqueue_jobs(connection, [upload])
        lease = jobs.claim_jobs(connection, 1, seqs=[row.seq])
        verdicts.finish_jobs(connection, lease, [build_result(lease.jobs[0], scores, **options)])
    return rows.read_record(database, upload["id"])


def create_secret(database, name, scope="review"):
    with database.write() as connection:
        return keys.create_key(connection, name, [scope])


class Moderator:
    """A key with a session, which calls the review service directly."""

    def __init__(self, database, name, scope="review"):
        self.database, settings = database, load_settings()
        digest = keys.hash_secret(create_secret(database, name, scope))
        self.key = keys.find_key(database, settings, digest)
        self.session = keys.find_session(database, settings, keys.start_session(database, self.key))

    def decide(self, record, action, **options):
        return decisions.apply_decision(
            self.database, record.id, record.revision, action, self.key, **options
        )

    def skip(self, record):
        claims.skip_image(self.database, record.id, record.revision, self.key)

    def claim(self, keep=(), **filters):
        """Claim images, starting with the records in `keep`, and return their `external_id`s."""
        queue_filter, keep_ids = review_queue.QueueFilter(**filters), [record.id for record in keep]
        claimed = claims.claim_images(self.database, self.session, queue_filter, keep_ids)
        return [record.external_id for record in claimed]
