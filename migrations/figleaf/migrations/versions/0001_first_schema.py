"""The first schema."""

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None

Serial = sa.BigInteger().with_variant(sa.Integer, "sqlite")
Moment = sa.DateTime(timezone=True)


def upgrade() -> None:
    op.create_table(
        "pictures",
        sa.Column("seq", Serial, primary_key=True),
        sa.Column("id", sa.Text, nullable=False),
        sa.Column("external_id", sa.Text),
        sa.Column("idempotency_key", sa.Text),
        sa.Column("request_hash", sa.Text),
        sa.Column("url", sa.Text),
        sa.Column("sha256", sa.Text),
        sa.Column("policy", sa.Text, nullable=False),
        sa.Column("lane", sa.Integer, nullable=False),
        sa.Column("status", sa.Text, nullable=False),
        sa.Column("attempts", sa.Integer, nullable=False),
        sa.Column("faults", sa.Integer, nullable=False),
        sa.Column("lease", sa.Text),
        sa.Column("due_at", Moment),
        sa.Column("retry_until", Moment),
        sa.Column("outcome", sa.Text),
        sa.Column("revision", sa.Integer, nullable=False),
        sa.Column("reasons", sa.JSON),
        sa.Column("findings", sa.JSON),
        sa.Column("policy_id", sa.Text),
        sa.Column("analyser", sa.Text),
        sa.Column("pdq", sa.LargeBinary),
        sa.Column("held", sa.Boolean, nullable=False),
        sa.Column("created_at", Moment, nullable=False),
        sa.Column("updated_at", Moment, nullable=False),
        sa.CheckConstraint("(status = 'done') = (due_at IS NULL)", name="due_until_done"),
        sa.CheckConstraint("lane IN (0, 1)", name="known_lane"),
        sa.CheckConstraint(
            "outcome IN ('allow', 'review', 'block', 'error')", name="known_outcome"
        ),
        sa.CheckConstraint("status IN ('queued', 'running', 'done')", name="known_status"),
        sa.CheckConstraint("(status = 'running') = (lease IS NOT NULL)", name="lease_when_running"),
        sa.CheckConstraint("(status = 'done') = (outcome IS NOT NULL)", name="outcome_when_done"),
        sa.UniqueConstraint("id"),
        sqlite_autoincrement=True,
    )
    _index("pictures", "created_at")
    _index(
        "pictures",
        "external_id seq",
        name="pictures_by_external_id",
        where="external_id IS NOT NULL",
    )
    _index("pictures", "idempotency_key", where="idempotency_key IS NOT NULL", unique=True)
    _index("pictures", "outcome seq", name="pictures_by_outcome", where="outcome IS NOT NULL")
    _index(
        "pictures",
        "outcome created_at",
        name="pictures_by_outcome_and_time",
        where="outcome IS NOT NULL",
    )
    _index("pictures", "sha256 seq")
    _index(
        "pictures",
        "outcome updated_at",
        name="pictures_by_wait_for_review",
        where="outcome = 'review'",
    )
    _index("pictures", "seq", name="pictures_held", where="held")
    _index("pictures", "seq", name="pictures_running", where="status = 'running'")
    _index(
        "pictures",
        "lane seq",
        name="pictures_to_fetch",
        where="status = 'queued' AND url IS NOT NULL",
    )
    _index(
        "pictures", "lane seq", name="pictures_to_judge", where="status = 'queued' AND url IS NULL"
    )
    _index("pictures", "retry_until", name="pictures_to_retry", where="retry_until IS NOT NULL")
    _index(
        "pictures", "sha256 analyser seq", name="pictures_to_reuse", where="analyser IS NOT NULL"
    )

    op.create_table(
        "skin_maps",
        sa.Column("picture", Serial, _erased_with("pictures.seq"), primary_key=True),
        sa.Column("settled_at", Moment),
        sa.Column("content", sa.LargeBinary, nullable=False),
    )
    _index("skin_maps", "settled_at")

    op.create_table(
        "previews",
        sa.Column("picture", Serial, _erased_with("pictures.seq"), primary_key=True),
        sa.Column("settled_at", Moment),
        sa.Column("content", sa.LargeBinary, nullable=False),
    )
    _index("previews", "settled_at")

    op.create_table(
        "changes",
        sa.Column("seq", Serial, primary_key=True),
        sa.Column("picture", Serial, _erased_with("pictures.seq"), nullable=False),
        sa.Column("revision", sa.Integer, nullable=False),
        sa.Column("outcome", sa.Text, nullable=False),
        sa.Column("reasons", sa.JSON, nullable=False),
        sa.Column("person", sa.Text),
        sa.Column("created_at", Moment, nullable=False),
        sqlite_autoincrement=True,
    )
    _index("changes", "picture revision", unique=True)

    op.create_table(
        "tallies",
        sa.Column("seq", Serial, primary_key=True),
        sa.Column("counts", sa.JSON, nullable=False),
    )

    op.create_table(
        "workers",
        sa.Column("name", sa.Text, primary_key=True),
        sa.Column("problem", sa.Text),
        sa.Column("seen_at", Moment, nullable=False),
    )

    op.create_table(
        "installation",
        sa.Column("one", sa.Integer, primary_key=True, autoincrement=False),
        sa.Column("mark", sa.Text, nullable=False),
    )

    op.create_table(
        "models",
        sa.Column("id", sa.Text, primary_key=True),
        sa.Column("kind", sa.Text, nullable=False),
        sa.Column("name", sa.Text, nullable=False),
        sa.Column("manifest", sa.JSON, nullable=False),
        sa.Column("files", sa.JSON, nullable=False),
        sa.Column("active", sa.Boolean, nullable=False),
        sa.Column("added_at", Moment, nullable=False),
    )

    op.create_table(
        "editions",
        sa.Column("subject", sa.Text, primary_key=True),
        sa.Column("number", sa.BigInteger, nullable=False),
    )

    op.create_table(
        "policies",
        sa.Column("name", sa.Text, primary_key=True),
        sa.Column("version", sa.Integer, primary_key=True),
        sa.Column("definition", sa.JSON, nullable=False),
        sa.Column("removed", sa.Boolean, nullable=False),
        sa.Column("applied_at", Moment, nullable=False),
    )

    op.create_table(
        "list_entries",
        sa.Column("seq", Serial, primary_key=True),
        sa.Column("list", sa.Text, nullable=False),
        sa.Column("kind", sa.Text, nullable=False),
        sa.Column("hash", sa.LargeBinary, nullable=False),
        sa.Column("source", sa.Text, nullable=False),
        sa.Column("note", sa.Text),
        sa.Column("person", sa.Text),
        sa.Column("added_at", Moment, nullable=False),
        sa.CheckConstraint(
            "kind = 'sha256' OR (kind = 'pdq' AND list = 'block')", name="known_kind"
        ),
        sa.CheckConstraint("list IN ('block', 'allow')", name="known_list"),
        sa.UniqueConstraint("hash", "kind", "list", "source"),
        sqlite_autoincrement=True,
    )
    _index("list_entries", "source")

    op.create_table(
        "api_keys",
        sa.Column("digest", sa.Text, primary_key=True),
        sa.Column("name", sa.Text, nullable=False),
        sa.Column("scopes", sa.JSON, nullable=False),
        sa.Column("created_at", Moment, nullable=False),
        sa.Column("revoked_at", Moment),
    )
    _index("api_keys", "name", where="revoked_at IS NULL", unique=True)

    op.create_table(
        "delivery_cursor",
        sa.Column("one", sa.Integer, primary_key=True, autoincrement=False),
        sa.Column("change", Serial, nullable=False),
    )

    op.create_table(
        "deliveries",
        sa.Column("change", Serial, _erased_with("changes.seq"), primary_key=True),
        sa.Column("status", sa.Text, nullable=False),
        sa.Column("attempts", sa.Integer, nullable=False),
        sa.Column("result", sa.Text),
        sa.Column("tried_at", Moment),
        sa.Column("due_at", Moment),
        sa.Column("queued_at", Moment, nullable=False),
        sa.CheckConstraint("(status = 'pending') = (due_at IS NOT NULL)", name="due_while_pending"),
        sa.CheckConstraint(
            "status IN ('pending', 'delivered', 'failed')", name="known_delivery_status"
        ),
    )
    _index("deliveries", "queued_at")
    _index("deliveries", "status change")
    _index("deliveries", "due_at change", name="deliveries_due", where="due_at IS NOT NULL")

    op.create_table(
        "sessions",
        sa.Column("digest", sa.Text, primary_key=True),
        sa.Column("key_digest", sa.Text, nullable=False),
        sa.Column("expires_at", Moment, nullable=False),
    )

    op.create_table(
        "review_queue",
        sa.Column("picture", Serial, _erased_with("pictures.seq"), primary_key=True),
        sa.Column("reason", sa.Text, nullable=False),
        sa.Column("policy", sa.Text, nullable=False),
        sa.Column("safety", sa.Float, nullable=False),
        sa.Column("withheld", sa.Boolean, nullable=False),
        sa.Column("session", sa.Text, sa.ForeignKey("sessions.digest", ondelete="SET NULL")),
        sa.Column("claimed_until", Moment),
    )
    _index("review_queue", "policy picture")
    _index("review_queue", "policy safety picture")
    _index("review_queue", "reason picture")
    _index("review_queue", "reason safety picture")
    _index("review_queue", "safety picture")
    _index("review_queue", "session", where="session IS NOT NULL")

    op.create_table(
        "review_steps",
        sa.Column("seq", Serial, primary_key=True),
        sa.Column("picture", Serial, _erased_with("pictures.seq"), nullable=False),
        sa.Column("person", sa.Text, nullable=False),
        sa.Column("kind", sa.Text, nullable=False),
        sa.Column("revision", sa.Integer, nullable=False),
        sa.Column("was_listed", sa.Boolean, nullable=False),
        sa.Column("created_at", Moment, nullable=False),
    )
    _index("review_steps", "person seq")
    _index("review_steps", "picture person")

    _create_verdicts_view()


def _erased_with(owner: str) -> sa.ForeignKey:
    return sa.ForeignKey(owner, ondelete="CASCADE")


def _index(
    table: str, columns: str, *, name: str = "", where: str = "", unique: bool = False
) -> None:
    condition = sa.text(where) if where else None
    op.create_index(
        name or f"{table}_by_{columns.replace(' ', '_')}",
        table,
        columns.split(),
        unique=unique,
        sqlite_where=condition,
        postgresql_where=condition,
    )


def _create_verdicts_view() -> None:
    if op.get_bind().dialect.name == "sqlite":
        scores, score = (
            "json_extract(findings, '$.scores')",
            "json_extract(findings, '$.scores.{}')",
        )
    else:
        scores, score = "(findings -> 'scores')::jsonb", "(findings -> 'scores' ->> '{}')::float8"
    named = ", ".join(f"{score.format(name)} AS {name}" for name in ("bare_skin", "sexual", "gore"))
    op.execute(
        "CREATE VIEW verdicts AS SELECT id, external_id, sha256, status, outcome, revision, "
        f"{named}, {scores} AS scores, created_at, updated_at FROM pictures"
    )
