"""The tables. Only the `verdicts` view is public; these may change with any migration."""

from functools import cache
from typing import Any, Literal

from pydantic import TypeAdapter
from sqlalchemy import (
    JSON,
    BigInteger,
    Boolean,
    CheckConstraint,
    Column,
    ColumnElement,
    Dialect,
    Float,
    ForeignKey,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    Table,
    Text,
    TypeDecorator,
    UniqueConstraint,
    false,
    text,
)

from figleaf.core.cases import CaseEvent
from figleaf.core.findings import Findings, Reason
from figleaf.database.clock import NOW, UtcDateTime

Status = Literal["queued", "running", "done"]
# "copy" is a change that followed from an action on another record, or on the block list.
EventKind = Literal["verdict", "allow", "block", "escalate", "release", "undo", "copy"]
Lane = Literal["live", "backfill"]
LANES: tuple[Lane, ...] = ("live", "backfill")  # in order of priority
LEASE_SECONDS = 15  # of a running job's `due_at`, and of a worker's heartbeat

metadata = MetaData(
    naming_convention={
        "ix": "%(table_name)s_by_%(column_0_N_name)s",
        "uq": "%(table_name)s_unique_%(column_0_N_name)s",
        "fk": "%(table_name)s_%(column_0_name)s_fkey",
        "pk": "%(table_name)s_pkey",
    }
)
Serial = BigInteger().with_variant(Integer, "sqlite")  # SQLite autoincrements only INTEGER
Json = JSON(none_as_null=True)


class LaneRank(TypeDecorator[Lane]):
    """A lane, stored as its index in `LANES`, so that an index yields live jobs first."""

    impl = Integer
    cache_ok = True

    def process_bind_param(self, value: Lane | None, dialect: Dialect) -> int | None:
        return None if value is None else LANES.index(value)

    def process_result_value(self, value: int | None, dialect: Dialect) -> Lane | None:
        return None if value is None else LANES[value]


class PolicyNames(TypeDecorator[tuple[str, ...]]):
    """Names of policies, separated by spaces. An empty tuple is stored as null."""

    impl = Text
    cache_ok = True

    def process_bind_param(self, value: tuple[str, ...] | None, dialect: Dialect) -> str | None:
        return " ".join(value) if value else None

    def process_result_value(self, value: str | None, dialect: Dialect) -> tuple[str, ...]:
        return tuple(value.split()) if value else ()


class TypedJson[T](TypeDecorator[T]):
    """A JSON column that holds values of `value_type`, without their default fields."""

    impl = Json
    cache_ok = True

    def __init__(self, value_type: type[T]) -> None:
        super().__init__()
        self.value_type: type = value_type

    def process_bind_param(self, value: T | None, dialect: Dialect) -> Any:
        if value is None:
            return None
        data = _get_adapter(self.value_type).dump_python(value, mode="json", exclude_defaults=True)
        # The `verdicts` view reads the scores from here.
        return data | {"scores": value.scores} if isinstance(value, Findings) else data

    def process_result_value(self, value: Any, dialect: Dialect) -> T | None:
        return None if value is None else _get_adapter(self.value_type).validate_python(value)

    def parse_text(self, json_text: str) -> T:
        """Return the value of a column that was selected as text. This is the faster way."""
        value: T = _get_adapter(self.value_type).validate_json(json_text)
        return value


@cache
def _get_adapter(value_type: type) -> TypeAdapter[Any]:
    """Build the adapter of `value_type` on first use, since most commands never need it."""
    return TypeAdapter(value_type)


Reasons = TypedJson(tuple[Reason, ...])
FindingsJson: TypedJson[Findings] = TypedJson(Findings)


def build_partial_index(name: str, *columns: str, where: str = "", unique: bool = False) -> Index:
    """Return an index on the rows that match `where`, or else whose first column is not null.

    A query uses it only if it contains the condition literally, with no bound parameter.
    """
    condition = text(where or f"{columns[0]} IS NOT NULL")
    return Index(name, *columns, unique=unique, sqlite_where=condition, postgresql_where=condition)


def match_indexed(column: ColumnElement[Any], value: object) -> ColumnElement[bool]:
    """Return `column = value` for a query that orders by `column` first, to use its index.

    Given `=`, PostgreSQL may scan by `seq` and filter, which reads the whole table when the
    matches are all old or all new. Given a list, only the column's index provides the order.
    """
    return column.in_([value, value])


def build_image_key(*, primary_key: bool = False) -> Column[int]:
    """Return the `image_seq` column of a table whose rows are deleted with their image."""
    owner = ForeignKey("image_records.seq", ondelete="CASCADE")
    return Column("image_seq", Serial, owner, primary_key=primary_key, nullable=False)


# Each of these conditions has a partial index.
TO_MODERATE = "status = 'queued' AND url IS NULL"
TO_MODERATE_WITHOUT_VIDEO = f"{TO_MODERATE} AND NOT has_video"
TO_FETCH = "status = 'queued' AND url IS NOT NULL"
RUNNING = "status = 'running'"
IN_REVIEW = "outcome = 'review'"
QUEUED_STATES = TO_MODERATE, TO_FETCH
UNFINISHED_STATES = *QUEUED_STATES, RUNNING
# The fields of a `Decision` that both `images` and `changes` store.
DECISION_COLUMNS = "outcome", "reasons", "rule", "by_moderator"

images = Table(
    "image_records",
    metadata,
    Column("seq", Serial, primary_key=True),
    Column("id", Text, nullable=False),
    # The request.
    Column("external_id", Text),
    Column("idempotency_key", Text),
    Column("request_hash", Text),  # distinguishes a retry from another use of the same key
    Column("url", Text),  # may be signed, so it is kept only until it is fetched
    Column("sha256", Text),
    Column("policy", Text, nullable=False),  # the requested name
    Column("lane", LaneRank, nullable=False),
    Column("has_video", Boolean, nullable=False, server_default=false()),  # also a motion photo
    # The job.
    Column("status", Text, nullable=False),
    Column("attempts", Integer, nullable=False, default=0),  # claims, except released ones
    Column("faults", Integer, nullable=False, default=0),  # deferrals after a transient error
    Column("lease", Text),
    Column("due_at", UtcDateTime),  # queued: not before then; running: when the lease ends
    Column("retry_until", UtcDateTime),  # after an error that the file did not cause
    # The verdict.
    Column("outcome", Text),
    Column("revision", Integer, nullable=False, default=0),
    Column("reasons", Reasons),
    Column("findings", FindingsJson),
    Column("policy_id", Text),  # name and version, as applied
    Column("decoder_version", Text),  # a hash of the code, models and limits behind the findings
    Column("pdq", LargeBinary),
    Column("held", Boolean, nullable=False, default=False),  # escalated: nothing may erase it
    Column("created_at", UtcDateTime, nullable=False, default=NOW),
    Column("updated_at", UtcDateTime, nullable=False, default=NOW),
    Column("held_as_copy", Boolean, nullable=False, server_default=false()),  # implies `held`
    # The request's `UploadOptions`.
    Column("caption", Text),
    Column("uploader_id", Text),
    Column("metadata", Json),
    Column("rule", Text),  # see `Decision`
    Column("by_moderator", Boolean, nullable=False, server_default=false()),
    UniqueConstraint("id"),  # keeps its name from schema 0001 in SQLite, which cannot rename it
    CheckConstraint("status IN ('queued', 'running', 'done')", name="known_status"),
    CheckConstraint("lane IN (0, 1)", name="known_lane"),
    CheckConstraint("outcome IN ('allow', 'review', 'block', 'error')", name="known_outcome"),
    CheckConstraint("(status = 'done') = (outcome IS NOT NULL)", name="outcome_when_done"),
    CheckConstraint("(status = 'running') = (lease IS NOT NULL)", name="lease_when_running"),
    CheckConstraint("(status = 'done') = (due_at IS NULL)", name="due_until_done"),
    build_partial_index("image_records_to_moderate", "lane", "seq", where=TO_MODERATE),
    build_partial_index(
        "image_records_to_moderate_without_video", "lane", "seq", where=TO_MODERATE_WITHOUT_VIDEO
    ),
    build_partial_index("image_records_to_fetch", "lane", "seq", where=TO_FETCH),
    build_partial_index("image_records_running", "seq", where=RUNNING),
    build_partial_index("image_records_by_outcome", "outcome", "seq"),
    build_partial_index("image_records_by_external_id", "external_id", "seq"),
    build_partial_index("image_records_by_uploader", "uploader_id", "seq"),
    build_partial_index(
        "image_records_by_uploader_and_outcome", "uploader_id", "outcome", "seq", "updated_at"
    ),
    build_partial_index("image_records_by_idempotency_key", "idempotency_key", unique=True),
    build_partial_index("image_records_to_retry", "retry_until"),
    build_partial_index("image_records_by_outcome_and_time", "outcome", "created_at"),
    build_partial_index(
        "image_records_by_wait_for_review", "outcome", "updated_at", where=IN_REVIEW
    ),
    build_partial_index("image_records_held", "seq", where="held"),
    # An error has no decoder version. With this index, a file that was uploaded a million times
    # costs one index lookup in the result cache.
    build_partial_index(
        "image_records_to_reuse",
        "sha256",
        "decoder_version",
        "seq",
        where="decoder_version IS NOT NULL",
    ),
    Index(None, "sha256", "seq"),
    Index(None, "created_at"),
    sqlite_autoincrement=True,  # a `seq` is never reused after an erasure
)
REASONS_TEXT = images.c.reasons.cast(Text)  # the JSON, for a search in either database


def _build_thumbnail_table(name: str, *key_columns: Column[str]) -> Table:
    return Table(
        name,
        metadata,
        build_image_key(primary_key=True),
        *key_columns,
        # Its lifetime counts from here. Null while the image awaits review, or is held.
        Column("finalized_at", UtcDateTime, index=True),
        Column("content", LargeBinary, nullable=False),
    )


skin_maps = _build_thumbnail_table("skin_maps")  # PNG
# A JPEG of each view that a reason names, by its label. Only flagged images have any.
previews = _build_thumbnail_table("previews", Column("view", Text, primary_key=True))

embeddings = Table(
    "embeddings",
    metadata,
    build_image_key(primary_key=True),
    Column("model", Text, nullable=False),
    Column("content", LargeBinary, nullable=False),
)

changes = Table(
    "changes",
    metadata,
    Column("seq", Serial, primary_key=True),  # increases in commit order
    build_image_key(),
    Column("revision", Integer, nullable=False),
    Column("outcome", Text, nullable=False),
    Column("reasons", Reasons, nullable=False),
    Column("kind", Text, nullable=False, server_default="verdict"),  # or a `CaseEventKind`
    Column("actor", Text),  # the name of the key that decided; null if automatic
    Column("created_at", UtcDateTime, nullable=False, default=NOW),
    Column("rule", Text),  # see `Decision`
    Column("by_moderator", Boolean, nullable=False, server_default=false()),
    Column("actor_id", Text),  # `ApiKey.id`, since a name can be reused
    Column("note", Text),  # a moderator's, for other moderators
    # 0 for the event that made the revision. The events of cases follow it, and repeat its outcome.
    Column("ordinal", Integer, nullable=False, server_default="0"),
    Column("case_event", TypedJson(CaseEvent)),
    Index(None, "image_seq", "revision", "ordinal", unique=True),
    build_partial_index("changes_by_actor", "actor_id", "image_seq"),
    sqlite_autoincrement=True,
)
IS_REVISION = changes.c.ordinal == 0  # a query about outcomes or decisions needs this condition

complaints = Table(
    "complaints",
    metadata,
    Column("seq", Serial, primary_key=True),
    Column("id", Text, nullable=False),
    build_image_key(),
    Column("kind", Text, nullable=False),  # a `CaseKind`
    Column("text", Text),  # null once it is redacted, as is `reporter_id`
    Column("reporter_id", Text),
    Column("idempotency_key", Text),
    Column("created_at", UtcDateTime, nullable=False, default=NOW),
    Column("resolution", Text),  # these three are null while it is open
    Column("resolved_revision", Integer),
    Column("resolved_at", UtcDateTime),
    Column("decider_id", Text),  # of the key whose block an appeal contests
    Index(None, "image_seq", "resolved_revision", "kind", "seq"),
    Index(None, "image_seq", "kind", "idempotency_key", unique=True),
    build_partial_index("complaints_open", "kind", "created_at", where="resolved_revision IS NULL"),
    build_partial_index("complaints_to_redact", "resolved_at", where="text IS NOT NULL"),
    build_partial_index("complaints_by_reporter", "reporter_id", "image_seq"),
)

# The images whose file came with a complaint, and is stored as their upload until it has previews.
preview_jobs = Table(
    "preview_jobs",
    metadata,
    build_image_key(primary_key=True),
    Column("attempts", Integer, nullable=False, default=0),
    Column("due_at", UtcDateTime, nullable=False, default=NOW),
)

counters = Table(
    "metric_counters",
    metadata,
    Column("seq", Serial, primary_key=True),
    Column("counts", Json, nullable=False),
    Column("daily_counts", Json),  # by day; compaction moves them to `daily_totals`
)

# They outlive the records that they count. A day usually has one row, but may have several.
daily_totals = Table(
    "daily_totals",
    metadata,
    Column("seq", Serial, primary_key=True),
    Column("day", Text, nullable=False, index=True),  # in UTC, as in ISO 8601
    Column("counts", Json, nullable=False),  # see `event_counts`
)

workers = Table(
    "workers",
    metadata,
    Column("name", Text, primary_key=True),
    Column("problem", Text),  # why it claims no jobs
    Column("seen_at", UtcDateTime, nullable=False),
)

models = Table(
    "models",
    metadata,
    Column("id", Text, primary_key=True),
    Column("kind", Text, nullable=False),
    Column("name", Text, nullable=False),
    Column("manifest", Json, nullable=False),
    Column("files", Json, nullable=False),  # file name -> SHA-256
    Column("active", Boolean, nullable=False),
    Column("added_at", UtcDateTime, nullable=False, default=NOW),
)

deliveries = Table(
    "deliveries",
    metadata,
    Column("change", Serial, ForeignKey("changes.seq", ondelete="CASCADE"), primary_key=True),
    Column("status", Text, nullable=False),
    Column("attempts", Integer, nullable=False, default=0),
    Column("result", Text),  # of the last attempt
    Column("tried_at", UtcDateTime),
    Column("due_at", UtcDateTime),  # a claim postpones it, so that no other host sends meanwhile
    Column("queued_at", UtcDateTime, nullable=False, default=NOW, index=True),
    CheckConstraint("status IN ('pending', 'delivered', 'failed')", name="known_delivery_status"),
    CheckConstraint("(status = 'pending') = (due_at IS NOT NULL)", name="due_while_pending"),
    build_partial_index("deliveries_due", "due_at", "change"),
    Index(None, "status", "change"),
)

delivery_cursor = Table(
    "delivery_cursor",
    metadata,
    Column("one", Integer, primary_key=True, autoincrement=False),
    Column("change", Serial, nullable=False),  # the last change that has become a delivery
)

installation = Table(
    "installation",
    metadata,
    Column("one", Integer, primary_key=True, autoincrement=False),
    Column("mark", Text, nullable=False),  # the installation id
)

api_keys = Table(
    "api_keys",
    metadata,
    Column("digest", Text, primary_key=True),
    Column("name", Text, nullable=False),
    Column("scopes", Json, nullable=False),
    Column("created_at", UtcDateTime, nullable=False, default=NOW),
    Column("revoked_at", UtcDateTime),
    # A revoked key frees its name, so that its replacement can have the same name.
    build_partial_index("api_keys_by_name", "name", where="revoked_at IS NULL", unique=True),
)

list_entries = Table(
    "list_entries",
    metadata,
    Column("seq", Serial, primary_key=True),  # increases in commit order
    Column("list", Text, nullable=False),
    Column("kind", Text, nullable=False),
    Column("hash", LargeBinary, nullable=False),
    # The id of the record that it was taken from, or empty. A hash has an entry for each
    # source, so that undoing one decision keeps the entry of another.
    Column("source", Text, nullable=False, index=True),
    Column("note", Text),
    Column("actor", Text),  # the name of the key that added it
    Column("added_at", UtcDateTime, nullable=False, default=NOW),
    Column("derived", LargeBinary),  # see `Hash.derived`
    Column("escalated", Boolean, nullable=False, server_default=false()),  # by an escalation
    Column("policies", PolicyNames),  # see `Hash.policies`
    UniqueConstraint("hash", "kind", "list", "source"),
    CheckConstraint("list IN ('block', 'allow')", name="known_list"),
    CheckConstraint("kind = 'sha256' OR (kind = 'pdq' AND list = 'block')", name="known_kind"),
    sqlite_autoincrement=True,
)

policies = Table(
    "policies",
    metadata,
    Column("name", Text, primary_key=True),
    Column("version", Integer, primary_key=True),
    Column("definition", Json, nullable=False),
    Column("removed", Boolean, nullable=False, default=False),  # no new upload may request it
    Column("applied_at", UtcDateTime, nullable=False, default=NOW),
)

review_actions = Table(
    "review_actions",
    metadata,
    Column("seq", Serial, primary_key=True),
    build_image_key(),
    Column("actor_id", Text, nullable=False),
    Column("kind", Text, nullable=False),
    Column("revision", Integer, nullable=False),  # of the image, after the action
    Column("was_listed", Boolean, nullable=False),  # on the block list, before the action
    Column("created_at", UtcDateTime, nullable=False, default=NOW),
    Index(None, "image_seq", "actor_id"),
    Index(None, "actor_id", "seq"),
)

standing_decisions = Table(
    "standing_decisions",
    metadata,
    Column("seq", Serial, primary_key=True),  # the highest for a SHA-256 and a policy applies
    # Null after an erasure. The decision then lasts as long as another record has the same bytes.
    Column("image_seq", Serial, ForeignKey("image_records.seq", ondelete="SET NULL"), index=True),
    Column("sha256", Text, nullable=False, index=True),
    Column("policy", Text, nullable=False),  # the requested name
    Column("outcome", Text, nullable=False),
    Column("last_entry_seq", BigInteger, nullable=False),
    Column("overrides_hold", Boolean, nullable=False),
    # A block that applies only with the caption of its record, so only until that is erased.
    Column("is_for_caption", Boolean, nullable=False, server_default=false()),
    Column("rule", Text),
    Column("actor_id", Text),
)

copy_updates = Table(
    "copy_updates",
    metadata,
    Column("seq", Serial, primary_key=True),
    Column("kind", Text, nullable=False),
    Column("subject", Text, nullable=False),
    Column("actor", Text),
    Column("before_seq", BigInteger, nullable=False),
    sqlite_autoincrement=True,
)

# The checkpoint of an unfinished `figleaf reevaluate`.
reevaluations = Table(
    "reevaluations",
    metadata,
    Column("inputs", Text, primary_key=True),  # what it applies; a run with others starts anew
    Column("before_seq", BigInteger, nullable=False),
)

review_queue = Table(
    "review_queue",
    metadata,
    build_image_key(primary_key=True),
    Column("reason", Text, nullable=False),  # of the most severe reason; "" if only a case waits
    Column("policy", Text, nullable=False),
    Column("safety", Float, nullable=False),  # 1 − that reason's score: the riskiest sort first
    Column("withheld", Boolean, nullable=False, default=False),  # a copy of a held image
    Column("session", Text, ForeignKey("sessions.digest", ondelete="SET NULL")),
    Column("claimed_until", UtcDateTime),
    Column("rank", Integer, nullable=False, server_default="0"),  # −(open reports): most sort first
    Column("has_appeal", Boolean, nullable=False, server_default=false()),
    Column("decider_id", Text),  # that of the open appeal
    build_partial_index("review_queue_by_session", "session"),
    # One for each filter in each order, so that the next image is the first entry of an index.
    *(
        Index(None, *prefix, "rank", *order)
        for prefix in ([], ["reason"], ["policy"])
        for order in (["image_seq"], ["safety", "image_seq"])
    ),
    build_partial_index("review_queue_appeals", "rank", "image_seq", where="has_appeal"),
    build_partial_index(
        "review_queue_riskiest_appeals", "rank", "safety", "image_seq", where="has_appeal"
    ),
)

sessions = Table(
    "sessions",
    metadata,
    Column("digest", Text, primary_key=True),  # of the token, which only the browser has
    Column("key_digest", Text, nullable=False),
    Column("expires_at", UtcDateTime, nullable=False),
)

version_counters = Table(
    "version_counters",
    metadata,
    Column("subject", Text, primary_key=True),
    Column("number", BigInteger, nullable=False),
)

audit_entries = Table(
    "audit_entries",
    metadata,
    Column("seq", Serial, primary_key=True),
    Column("created_at", UtcDateTime, nullable=False, default=NOW, index=True),
    Column("action", Text, nullable=False),
    Column("subject", Text, nullable=False, index=True),
    Column("actor", Text, nullable=False, index=True),
    Column("actor_id", Text, nullable=False, index=True),
    Column("details", Json, nullable=False),
    Index(None, "action", "seq"),
    sqlite_autoincrement=True,
)
