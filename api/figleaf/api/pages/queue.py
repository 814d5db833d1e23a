"""The queue page: the image to decide, the preloaded next one, and the counts for each filter."""

import math
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

from fastapi import BackgroundTasks, Depends, Query, Request, Response
from pydantic import BaseModel, Field
from sqlalchemy import Connection

from figleaf.api.dependencies import Context
from figleaf.api.pages.auth import REQUIRE_SESSION, CurrentSession
from figleaf.api.pages.cards import ActionForm, apply_action, build_cards
from figleaf.api.pages.filters import format_short_name
from figleaf.api.pages.rendering import Notice, build_page_url, create_router, render_page
from figleaf.api.v1.schemas import Name
from figleaf.core.cases import CaseKind
from figleaf.database import complaints, history, records, review_actions
from figleaf.database.connection import Database
from figleaf.database.records import ID_PATTERN
from figleaf.database.review_queue import Order, QueueFilter, QueueGroup, count_groups
from figleaf.services.review.claims import MAX_CLAIMS, claim_images

router = create_router(REQUIRE_SESSION)

MAX_UNCACHED_SIZE = 2_000  # a queue up to this size is counted for every request
FRESH_SECONDS = 5  # an older count of a longer queue is refreshed after the response is sent
STALE_SECONDS = 60  # an older count is refreshed before the response


class QueueCounter:
    """Caches the counts of a long queue, so that moderators do not wait for a scan of it."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._groups: list[QueueGroup] = []
        self._counted_at = -math.inf

    def get_groups(self, background_tasks: BackgroundTasks) -> list[QueueGroup]:
        """Return the counts, and refresh them now or in `background_tasks` if they are due."""
        now = time.monotonic()
        age = now - self._counted_at
        if age > STALE_SECONDS or sum(group.size for group in self._groups) <= MAX_UNCACHED_SIZE:
            self._counted_at = now
            self._refresh_groups()
        elif age > FRESH_SECONDS:
            self._counted_at = now
            background_tasks.add_task(self._refresh_groups)
        return self._groups

    def _refresh_groups(self) -> None:
        with self._database.read() as connection:
            self._groups = count_groups(connection)


class QueueQuery(BaseModel):
    order: Order = "oldest"
    reason: Name | None = None
    policy: Name | None = None
    case: CaseKind | None = None
    # The ids of the displayed and preloaded images, which a newer or riskier one must not displace.
    keep: list[Annotated[str, Field(pattern=ID_PATTERN)]] = Field([], max_length=MAX_CLAIMS)

    def build_url(self, **overrides: str | None) -> str:
        """Return the queue's URL with these filters and `overrides`, without `keep`."""
        values = self.model_dump(exclude={"keep"}, exclude_defaults=True) | overrides
        return build_page_url("/review", values)

    def build_filter_url(self, **filters: str) -> str:
        """Return the queue's URL in this order, with `filters` in place of the current ones."""
        return self.build_url(**dict.fromkeys(("reason", "policy", "case")) | filters)


@dataclass
class _QueuePage:
    """The dependencies that all routes of the queue share."""

    request: Request
    context: Context
    session: CurrentSession
    query: Annotated[QueueQuery, Query()]
    background_tasks: BackgroundTasks

    def render(self, notice: Notice | None = None, first_ids: Sequence[str] = ()) -> Response:
        """Claim images for the session, starting with `first_ids`, and render them."""
        query, session = self.query, self.session
        queue_filter = QueueFilter(query.order, query.reason, query.policy, query.case)
        keep_ids = [*first_ids, *query.keep]
        claimed = claim_images(self.context.database, session, queue_filter, keep_ids)
        with self.context.database.read() as connection:
            if keep_ids and keep_ids[0] not in [record.id for record in claimed]:
                notice = self._explain_absence(connection, keep_ids[0], notice)
            values = {
                "cards": build_cards(connection, session, *claimed),
                "undoable": review_actions.find_undoable_action(connection, session.key.id),
                "skip_count": review_actions.count_skips(connection, session.key.id),
            }
        counts = self._count_images()
        return render_page(self.request, "queue", notice, query=query, **values, **counts)

    def _explain_absence(
        self, connection: Connection, image_id: str, notice: Notice | None
    ) -> Notice | None:
        """Return `notice`, extended by why the requested image `image_id` is not displayed."""
        if notice and notice.status != 200:
            return notice
        key_id, record = self.session.key.id, records.get_record(connection, image_id)
        if record is None:
            text = "The image that you had open was erased."
        elif record.outcome != "review" and not complaints.count_open(connection, [record.seq]):
            event = history.get_history(connection, record.seq).events[-1]
            subject = "You" if event.actor_id == key_id else event.decided_by or "Figleaf"
            text = f"{subject} set {format_short_name(record)} to {record.outcome}."
        elif review_actions.is_skipped(connection, key_id, record):
            text = f"You skipped {format_short_name(record)}."
        else:
            text = f"{format_short_name(record)} went to another moderator."
        return Notice(f"{notice.text} {text}" if notice else text)

    def _count_images(self) -> dict[str, Counter[str] | int]:
        """Count the images visible to the session: by reason, policy and case, and as filtered."""
        query = self.query
        reasons, policies, cases, match_count = Counter[str](), Counter[str](), Counter[str](), 0
        for group in self.request.app.state.queue_counter.get_groups(self.background_tasks):
            if self.session.is_admin or not group.withheld:
                reasons[group.reason] += group.size
                policies[group.policy] += group.size
                cases.update(dict.fromkeys(group.case_kinds, group.size))
                if (
                    query.reason in (None, group.reason)
                    and query.policy in (None, group.policy)
                    and query.case in (None, *group.case_kinds)
                ):
                    match_count += group.size
        return {
            "reasons": reasons,
            "policies": policies,
            "cases": cases,
            "match_count": match_count,
        }


QueuePage = Annotated[_QueuePage, Depends()]


@router.get("")
def show_queue(page: QueuePage) -> Response:
    return page.render()


@router.post("")
def submit_queue_action(page: QueuePage, form: ActionForm) -> Response:
    notice = apply_action(page.context.database, page.session, form)
    return page.render(notice, [form.image_id] if form.action == "undo" else [])


@router.post("/unskip")
def clear_skips(page: QueuePage) -> Response:
    with page.context.database.write() as connection:
        image_ids = review_actions.clear_skips(connection, page.session.key.id, MAX_CLAIMS)
    return page.render(Notice("Restored the skipped images."), image_ids)
