"""Hands queued images to moderators' sessions, so that no two decide the same one."""

from collections.abc import Sequence
from functools import partial

from figleaf.database import (
    holds,
    keys,
    review_actions,
    review_queue,
    standing_decisions,
)
from figleaf.database.connection import Database
from figleaf.database.keys import ApiKey, Session
from figleaf.database.records import Record
from figleaf.database.review_queue import QueueFilter
from figleaf.services.review.revisions import lock_revision

MAX_CLAIMS = 2  # for each request: the displayed image, and the next
MAX_WITHHELD = 500  # for each request, so that many copies cannot keep the database locked


def claim_images(
    database: Database, session: Session, queue_filter: QueueFilter, keep_ids: Sequence[str] = ()
) -> list[Record]:
    """Claim up to `MAX_CLAIMS` images for `session`, and return those.

    The images in `keep_ids` come first, if they are still queued and no other key has claimed
    them. Earlier claims are left to expire, since another tab may display them. Copies of held
    images are withheld from all but admins.
    """
    claimed: list[Record] = []
    with database.write() as connection:
        standing_decisions.lock_decisions(connection, shared=True)
        matcher = None if session.key.has_scope("admin") else holds.HoldMatcher(connection)
        lock_image = partial(
            review_queue.lock_claimable_image,
            connection,
            session,
            queue_filter,
            is_sole_moderator=not keys.has_other_moderator(connection, session.key),
        )
        for image_id in (*keep_ids, *[None] * (MAX_CLAIMS + MAX_WITHHELD)):
            record = lock_image(image_id, claimed, should_take_over=bool(image_id))
            # The key's other session may be a lost one, or a colleague's, so its claims come last.
            if not (record or image_id or claimed):
                record = lock_image(None, claimed, should_take_over=True)
            if record and matcher and matcher.matches_record(record):
                review_queue.withhold_image(connection, record)
            elif record and any(_is_identical(record, other) for other in claimed):
                break  # the decision on the displayed image will cover it
            elif record:
                review_queue.claim_image(connection, session, record)
                claimed.append(record)
            if len(claimed) == MAX_CLAIMS or not (record or image_id):
                break
    return claimed


def _is_identical(record: Record, other: Record) -> bool:
    return all(getattr(record, x) == getattr(other, x) for x in ("sha256", "policy", "caption"))


def skip_image(database: Database, image_id: str, revision: int, key: ApiKey) -> Record:
    """Exclude the image `image_id` from the claims of `key`, leaving it to other moderators."""
    with database.write() as connection:
        record = lock_revision(connection, image_id, revision)
        review_actions.add_action(connection, record, key.id, "skip")
        review_queue.release_claim(connection, key, record)
    return record
