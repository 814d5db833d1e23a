"""Rename schema 0001's objects, add the new ones, and fill them from the existing rows."""

import re
from itertools import groupby
from typing import Any

import sqlalchemy as sa
from alembic import op

from figleaf.database.clock import UtcDateTime
from figleaf.database.counters import Counters
from figleaf.database.event_counts import count_history
from figleaf.database.tables import Reasons, changes

revision = "0002"
down_revision = "0001"

SERIAL = sa.BigInteger().with_variant(sa.Integer, "sqlite")
TIME = sa.DateTime(timezone=True)
PAGE_SIZE = 1_000  # images


def upgrade() -> None:
    for name in OBSOLETE_INDEXES:
        op.drop_index(name)
    for table in RENAMED_TABLES:
        _rename_table(table)
    _add_columns()
    _add_preview_views()  # reads the old findings
    _create_tables()
    _convert_all_findings()
    _fill_decisions()
    _fill_daily_totals()
    _create_indexes()  # last, so that the updates need not maintain them
    _replace_verdicts_view()
    _set_storage_options()


# Names

TABLE_NAMES = {
    "pictures": "image_records",
    "tallies": "metric_counters",
    "editions": "version_counters",
    "review_steps": "review_actions",
}
COLUMN_NAMES = {
    "picture": "image_seq",
    "person": "actor",
    "settled_at": "finalized_at",
    "analyser": "decoder_version",
}
# Listed, not reflected, since the database may also hold another application's tables.
RENAMED_TABLES = [*TABLE_NAMES, "skin_maps", "previews", "changes", "review_queue", "list_entries"]
OBSOLETE_INDEXES = (
    "changes_by_picture_revision",
    "review_queue_by_policy_picture",
    "review_queue_by_policy_safety_picture",
    "review_queue_by_reason_picture",
    "review_queue_by_reason_safety_picture",
    "review_queue_by_safety_picture",
)


def _rename_table(old_name: str) -> None:
    """Rename the table `old_name`, its columns, and the objects that are named after them.

    Both databases update the foreign keys, the `verdicts` view and the autoincrement state.
    """
    connection, table = op.get_bind(), TABLE_NAMES.get(old_name, old_name)
    column_names = COLUMN_NAMES | ({"person": "actor_id"} if table == "review_actions" else {})
    if table != old_name:
        op.rename_table(old_name, table)
    for column in sa.inspect(connection).get_columns(table):
        if new_name := column_names.get(column["name"]):
            op.execute(f"ALTER TABLE {table} RENAME COLUMN {column['name']} TO {new_name}")
    # "pictures" must precede "picture".
    name_parts = TABLE_NAMES | column_names | {"to_judge": "to_moderate"}
    if connection.dialect.name == "postgresql":
        _rename_postgresql_objects(table, name_parts)
    else:
        _rename_sqlite_indexes(table, name_parts)


def _rename_postgresql_objects(table: str, name_parts: dict[str, str]) -> None:
    """Rename the constraints, indexes and sequences of `table`."""
    connection = op.get_bind()
    # Constraints come first, since renaming one also renames its index.
    query = f"SELECT conname FROM pg_constraint WHERE conrelid = '{table}'::regclass"
    for name in connection.scalars(sa.text(query)).all():
        if (new_name := _translate_name(name, name_parts)) != name:
            op.execute(f"ALTER TABLE {table} RENAME CONSTRAINT {name} TO {new_name}")
    query = (
        "SELECT DISTINCT relname FROM pg_class JOIN pg_depend ON objid = oid "
        f"WHERE classid = 'pg_class'::regclass AND refobjid = '{table}'::regclass "
        "AND relkind IN ('i', 'S')"
    )
    for name in connection.scalars(sa.text(query)).all():
        if (new_name := _translate_name(name, name_parts)) != name:
            op.execute(f"ALTER TABLE {name} RENAME TO {new_name}")  # accepts any relation


def _rename_sqlite_indexes(table: str, name_parts: dict[str, str]) -> None:
    """Recreate the indexes of `table` under their new names, since SQLite cannot rename one."""
    query = "SELECT name, sql FROM sqlite_master WHERE type = 'index' AND tbl_name = :table"
    for name, definition in op.get_bind().execute(sa.text(query), {"table": table}).all():
        if definition and (new_name := _translate_name(name, name_parts)) != name:
            op.drop_index(name)
            op.execute(definition.replace(name, new_name, 1))


def _translate_name(name: str, name_parts: dict[str, str]) -> str:
    """Return `name` with its `name_parts` replaced, unless it is not a plain SQL identifier."""
    if not re.fullmatch("[a-z0-9_]+", name):  # an operator's own index
        return name
    return re.sub("|".join(name_parts), lambda match: name_parts[match[0]], name)


# Columns, tables and indexes


def _add_columns() -> None:
    new_columns: dict[str, list[sa.Column[Any]]] = {
        "image_records": [
            _build_flag("has_video"),
            _build_flag("held_as_copy"),
            sa.Column("caption", sa.Text),
            sa.Column("uploader_id", sa.Text),
            sa.Column("metadata", sa.JSON),
            sa.Column("rule", sa.Text),
            _build_flag("by_moderator"),
        ],
        "changes": [
            sa.Column("kind", sa.Text, nullable=False, server_default="verdict"),
            sa.Column("rule", sa.Text),
            _build_flag("by_moderator"),
            sa.Column("actor_id", sa.Text),
            sa.Column("note", sa.Text),
            sa.Column("ordinal", sa.Integer, nullable=False, server_default="0"),
            sa.Column("case_event", sa.JSON),
        ],
        "list_entries": [
            sa.Column("derived", sa.LargeBinary),
            _build_flag("escalated"),
            sa.Column("policies", sa.Text),
        ],
        "review_queue": [
            sa.Column("rank", sa.Integer, nullable=False, server_default="0"),
            _build_flag("has_appeal"),
            sa.Column("decider_id", sa.Text),
        ],
        "metric_counters": [sa.Column("daily_counts", sa.JSON)],
    }
    for table, columns in new_columns.items():
        for column in columns:
            op.add_column(table, column)


def _add_preview_views() -> None:
    """Add `view` to the primary key of `previews`. Each old preview shows the primary view."""
    if op.get_bind().dialect.name == "postgresql":  # in place, which keeps the table's grants
        op.add_column("previews", sa.Column("view", sa.Text))
        op.execute(
            "UPDATE previews SET view = findings ->> 'view' "
            "FROM image_records WHERE seq = image_seq"
        )
        op.drop_constraint("previews_pkey", "previews")
        op.create_primary_key("previews_pkey", "previews", ["image_seq", "view"])
        return
    op.rename_table("previews", "old_previews")  # SQLite cannot change a primary key
    op.create_table(
        "previews",
        _build_image_key(primary_key=True),
        sa.Column("view", sa.Text, primary_key=True),
        sa.Column("finalized_at", TIME),
        sa.Column("content", sa.LargeBinary, nullable=False),
    )
    op.execute(
        "INSERT INTO previews SELECT image_seq, json_extract(findings, '$.view'), finalized_at, "
        "content FROM old_previews JOIN image_records ON seq = image_seq"
    )
    op.drop_table("old_previews")
    _create_index("previews", "finalized_at")


def _create_tables() -> None:
    op.create_table(
        "embeddings",
        _build_image_key(primary_key=True),
        sa.Column("model", sa.Text, nullable=False),
        sa.Column("content", sa.LargeBinary, nullable=False),
    )
    op.create_table(
        "standing_decisions",
        sa.Column("seq", SERIAL, primary_key=True),
        sa.Column("image_seq", SERIAL, sa.ForeignKey("image_records.seq", ondelete="SET NULL")),
        sa.Column("sha256", sa.Text, nullable=False),
        sa.Column("policy", sa.Text, nullable=False),
        sa.Column("outcome", sa.Text, nullable=False),
        sa.Column("last_entry_seq", sa.BigInteger, nullable=False),
        sa.Column("overrides_hold", sa.Boolean, nullable=False),
        _build_flag("is_for_caption"),
        sa.Column("rule", sa.Text),
        sa.Column("actor_id", sa.Text),
    )
    op.create_table(
        "copy_updates",
        sa.Column("seq", SERIAL, primary_key=True),
        sa.Column("kind", sa.Text, nullable=False),
        sa.Column("subject", sa.Text, nullable=False),
        sa.Column("actor", sa.Text),
        sa.Column("before_seq", sa.BigInteger, nullable=False),
        sqlite_autoincrement=True,
    )
    op.create_table(
        "complaints",
        sa.Column("seq", SERIAL, primary_key=True),
        sa.Column("id", sa.Text, nullable=False),
        _build_image_key(),
        sa.Column("kind", sa.Text, nullable=False),
        sa.Column("text", sa.Text),
        sa.Column("reporter_id", sa.Text),
        sa.Column("idempotency_key", sa.Text),
        sa.Column("created_at", TIME, nullable=False),
        sa.Column("resolution", sa.Text),
        sa.Column("resolved_revision", sa.Integer),
        sa.Column("resolved_at", TIME),
        sa.Column("decider_id", sa.Text),
    )
    op.create_table(
        "preview_jobs",
        _build_image_key(primary_key=True),
        sa.Column("attempts", sa.Integer, nullable=False),
        sa.Column("due_at", TIME, nullable=False),
    )
    op.create_table(
        "audit_entries",
        sa.Column("seq", SERIAL, primary_key=True),
        sa.Column("created_at", TIME, nullable=False),
        sa.Column("action", sa.Text, nullable=False),
        sa.Column("subject", sa.Text, nullable=False),
        sa.Column("actor", sa.Text, nullable=False),
        sa.Column("actor_id", sa.Text, nullable=False),
        sa.Column("details", sa.JSON, nullable=False),
        sqlite_autoincrement=True,
    )
    op.create_table(
        "daily_totals",
        sa.Column("seq", SERIAL, primary_key=True),
        sa.Column("day", sa.Text, nullable=False),
        sa.Column("counts", sa.JSON, nullable=False),
    )
    op.create_table(
        "reevaluations",
        sa.Column("inputs", sa.Text, primary_key=True),
        sa.Column("before_seq", sa.BigInteger, nullable=False),
    )


def _create_indexes() -> None:
    table, where = "image_records", "status = 'queued' AND url IS NULL AND NOT has_video"
    _create_index(table, "lane seq", "to_moderate_without_video", where)
    where = "uploader_id IS NOT NULL"
    _create_index(table, "uploader_id seq", "by_uploader", where)
    _create_index(table, "uploader_id outcome seq updated_at", "by_uploader_and_outcome", where)

    _create_index("changes", "image_seq revision ordinal", unique=True)
    _create_index("changes", "actor_id image_seq", "by_actor", "actor_id IS NOT NULL")

    table = "complaints"
    _create_index(table, "image_seq resolved_revision kind seq")
    _create_index(table, "image_seq kind idempotency_key", unique=True)
    _create_index(table, "kind created_at", "open", "resolved_revision IS NULL")
    _create_index(table, "resolved_at", "to_redact", "text IS NOT NULL")
    _create_index(table, "reporter_id image_seq", "by_reporter", "reporter_id IS NOT NULL")

    for order, suffix in (("image_seq", "appeals"), ("safety image_seq", "riskiest_appeals")):
        for prefix in ("", "reason ", "policy "):
            _create_index("review_queue", f"{prefix}rank {order}")
        _create_index("review_queue", f"rank {order}", suffix, "has_appeal")

    for columns in ("image_seq", "sha256"):
        _create_index("standing_decisions", columns)
    for columns in ("created_at", "subject", "actor", "actor_id", "action seq"):
        _create_index("audit_entries", columns)
    _create_index("daily_totals", "day")


def _set_storage_options() -> None:
    """Keep PostgreSQL from compressing or splitting rows of the usual size, to save CPU time."""
    if op.get_bind().dialect.name == "postgresql":
        op.execute("ALTER TABLE previews ALTER content SET STORAGE EXTERNAL")
        for table in ("image_records", "skin_maps"):
            op.execute(f"ALTER TABLE {table} SET (toast_tuple_target = 4080)")  # two rows a page


def _replace_verdicts_view() -> None:
    if op.get_bind().dialect.name == "sqlite":
        op.execute("DROP VIEW verdicts")
        create, metadata = "CREATE", "metadata"
        scores, score = (
            "json_extract(findings, '$.scores')",
            "json_extract(findings, '$.scores.{}')",
        )
        codes = "(SELECT json_group_array(json_extract(value, '$.code')) FROM json_each(reasons))"
    else:
        # Replacing it keeps the platform's grants, and the views that depend on it.
        create, metadata = "CREATE OR REPLACE", "metadata::jsonb"
        scores, score = "(findings -> 'scores')::jsonb", "(findings -> 'scores' ->> '{}')::float8"
        codes = "jsonb_path_query_array(coalesce(reasons::jsonb, '[]'), '$[*].code')"
    decided_by = (
        "(SELECT actor FROM changes WHERE image_seq = image_records.seq "
        "AND changes.revision = image_records.revision AND ordinal = 0 AND status = 'done')"
    )
    named = ", ".join(f"{score.format(name)} AS {name}" for name in ("bare_skin", "sexual", "gore"))
    op.execute(
        f"{create} VIEW verdicts AS SELECT id, external_id, sha256, status, outcome, revision, "
        f"{named}, {scores} AS scores, created_at, updated_at, uploader_id, "
        f"{metadata} AS metadata, coalesce(policy_id, policy) AS policy, "
        f"{codes} AS reason_codes, {decided_by} AS decided_by FROM image_records"
    )


def _build_flag(name: str) -> sa.Column[bool]:
    return sa.Column(name, sa.Boolean, nullable=False, server_default=sa.false())


def _build_image_key(*, primary_key: bool = False) -> sa.Column[int]:
    owner = sa.ForeignKey("image_records.seq", ondelete="CASCADE")
    return sa.Column("image_seq", SERIAL, owner, primary_key=primary_key, nullable=False)


def _create_index(
    table: str, columns: str, suffix: str = "", where: str = "", *, unique: bool = False
) -> None:
    """Index `table` by the space-separated `columns`, which name the index unless `suffix` does."""
    name = f"{table}_{suffix or 'by_' + columns.replace(' ', '_')}"
    condition = sa.text(where) if where else None
    options: dict[str, Any] = {"sqlite_where": condition, "postgresql_where": condition}
    op.create_index(name, table, columns.split(), unique=unique, **options)


# Decisions and totals

EVENT_KINDS = {  # by the code of the event's first reason
    "moderator_allowed": "allow",
    "moderator_blocked": "block",
    "escalated": "escalate",
    "released": "release",
    "undone": "undo",
}
# A revoked key frees its name, so the actor is the last key of that name at the time.
# The key in FIGLEAF_API_KEY has no row, and its name is its id.
SET_ACTOR_IDS = """
    UPDATE {table} SET actor_id = coalesce((
        SELECT substr(digest, 1, 16) FROM api_keys
        WHERE name = {table}.{name} AND api_keys.created_at <= {table}.created_at
        ORDER BY api_keys.created_at DESC LIMIT 1), {name})
    WHERE {name} IS NOT NULL
"""
MARK_CHANGES = """
    UPDATE changes SET by_moderator = true
    WHERE kind IN ('allow', 'block', 'escalate', 'release') OR (kind = 'undo' AND (
        CAST(reasons AS TEXT) LIKE '%"moderator_allowed"%'
        OR CAST(reasons AS TEXT) LIKE '%"moderator_blocked"%'
        OR CAST(reasons AS TEXT) LIKE '%"released"%'))
"""
MARK_IMAGES = """
    UPDATE image_records SET by_moderator = true
    WHERE (seq, revision) IN (SELECT image_seq, revision FROM changes WHERE by_moderator)
"""
MARK_ESCALATED = """
    UPDATE list_entries SET escalated = true WHERE source IN (
        SELECT id FROM image_records JOIN changes ON image_seq = image_records.seq
        WHERE kind = 'escalate')
"""
# Earlier allows stay with their records: the moderator saw only one view of the file.
INSERT_BLOCKS = """
    INSERT INTO standing_decisions
        (image_seq, sha256, policy, outcome, last_entry_seq, overrides_hold, actor_id)
    SELECT seq, sha256, policy, 'block', 0, false, (
        SELECT actor_id FROM changes WHERE image_seq = blocked.seq AND kind IN ('block', 'escalate')
        ORDER BY changes.revision DESC LIMIT 1)
    FROM image_records AS blocked
    WHERE outcome = 'block' AND sha256 IS NOT NULL
        AND (CAST(reasons AS TEXT) LIKE '%"moderator_blocked"%'
            OR CAST(reasons AS TEXT) LIKE '%"escalated"%'
            OR CAST(reasons AS TEXT) LIKE '%"released"%')
        AND NOT EXISTS (
            SELECT 1 FROM image_records AS allowed
            WHERE allowed.sha256 = blocked.sha256 AND allowed.policy = blocked.policy
                AND allowed.updated_at > blocked.updated_at
                AND CAST(allowed.reasons AS TEXT) LIKE '%"moderator_allowed"%')
    ORDER BY updated_at
"""


def _fill_decisions() -> None:
    """Derive the kind, actor and rule of each decision from its reasons, and let blocks stand."""
    first_code = sa.column("reasons", sa.JSON)[0, "code"].as_string()
    update = sa.table("changes", sa.column("kind")).update().where(sa.text("actor IS NOT NULL"))
    op.execute(update.values(kind=sa.case(EVENT_KINDS, value=first_code)))
    op.execute(SET_ACTOR_IDS.format(table="changes", name="actor"))
    op.execute(SET_ACTOR_IDS.format(table="review_actions", name="actor_id"))
    for statement in (MARK_CHANGES, MARK_IMAGES, MARK_ESCALATED, INSERT_BLOCKS):
        op.execute(statement)
    is_automatic_block = sa.text("outcome = 'block' AND NOT by_moderator")
    for table in ("image_records", "changes"):
        update = sa.table(table, sa.column("rule")).update().where(is_automatic_block)
        op.execute(update.values(rule=first_code))


def _fill_daily_totals() -> None:
    """Count the history of every image, which is read in pages."""
    connection, counts = op.get_bind(), Counters()
    images = sa.table("image_records", sa.column("seq"), sa.column("created_at", UtcDateTime))
    # Columns are named, since a later revision may add others. Only a block's reasons count.
    names = "image_seq", "kind", "outcome", "rule", "by_moderator", "case_event", "created_at"
    reasons = sa.type_coerce(sa.case((changes.c.outcome == "block", changes.c.reasons)), Reasons)
    query = (
        sa.select(
            *changes.c[names], reasons.label("reasons"), images.c.created_at.label("accepted")
        )
        .join(images, images.c.seq == changes.c.image_seq)
        .order_by(*changes.c["image_seq", "revision", "ordinal"])
    )
    last_seq = connection.scalar(sa.select(sa.func.max(images.c.seq))) or 0
    for start in range(0, last_seq + 1, PAGE_SIZE):
        bounds = start, start + PAGE_SIZE - 1
        page = query.where(changes.c.image_seq.between(*bounds), images.c.seq.between(*bounds))
        for _, rows in groupby(connection.execute(page), lambda row: row.image_seq):
            events: list[Any] = list(rows)
            count_history(counts, events, events[0].accepted)
    totals = sa.table("daily_totals", sa.column("day"), sa.column("counts", sa.JSON))
    op.bulk_insert(totals, [{"day": day, "counts": x} for day, x in counts.daily.items()])


# Findings

UNCHANGED_KEYS = "image", "models", "scores", "features", "ellipses", "gaps"  # of the findings
PDQ_BYTES = 256  # for each view, after its label and a NUL
VIEW_LABEL = re.compile(
    r"(?:frame (\d+))?(?:, )?(on a dark page)?(?:, )?(?:(\d+)×(\d+) panel at (\d+),(\d+))?|whole"
)


def _convert_all_findings() -> None:
    connection = op.get_bind()
    images = sa.table(
        "image_records", sa.column("seq"), sa.column("findings", sa.JSON), sa.column("pdq")
    )
    models = sa.table("models", sa.column("kind"), sa.column("manifest", sa.JSON))
    manifests = connection.scalars(sa.select(models.c.manifest).where(models.c.kind == "network"))
    network_scores = {"sexual", "gore"}.union(*(manifest["thresholds"] for manifest in manifests))

    query = sa.select(images).where(images.c.findings.is_not(None)).order_by(images.c.seq)
    statement = sa.update(images).where(images.c.seq == sa.bindparam("row_seq"))
    cursor = 0
    while rows := connection.execute(query.where(images.c.seq > cursor).limit(PAGE_SIZE)).all():
        parameters = [
            {"row_seq": seq, "findings": _convert_findings(old, pdq or b"", network_scores)}
            for seq, old, pdq in rows
        ]
        connection.execute(statement, parameters)
        cursor = rows[-1].seq


def _convert_findings(old: dict[str, Any], pdq: bytes, network_scores: set[str]) -> dict[str, Any]:
    """Return `old` with one detector result for each score.

    Schema 0001 stored only each score's maximum and its view, so the score is `not_applicable` in
    other views. `pdq` supplies their labels. `network_scores` are those that a policy may skip.
    """
    labels = ["whole"]
    while pdq:
        label, _, rest = pdq.partition(b"\0")
        labels.append(label.decode())
        pdq = rest[PDQ_BYTES:]
    abstention, abstention_label = old["abstention"], "whole"
    if abstention:
        detail, _, suffix = abstention["detail"].removesuffix(")").rpartition(" (")
        if detail and VIEW_LABEL.fullmatch(suffix):
            abstention, abstention_label = abstention | {"detail": detail}, suffix
    labels = list(dict.fromkeys([*labels, *old["views"].values(), old["view"], abstention_label]))

    def build_detection(name: str, label: str) -> dict[str, Any]:
        if name in old["scores"] and label == old["views"].get(name, "whole"):
            score = old["scores"][name]
            is_screening = name == "bare_skin" and len(labels) == 1
            return {"scores": {name: score}, "screening_score": score if is_screening else None}
        if name in network_scores:
            return {"coverage": "skipped_by_policy" if old["network_skipped"] else "not_applicable"}
        if abstention and label == abstention_label:
            return {"coverage": "unavailable", "abstention": abstention}
        return {"coverage": "not_applicable"}

    results = {
        name: {
            "version": "",
            "thresholds": {name: thresholds},
            "detections": [build_detection(name, label) for label in labels],
            "is_skippable": name in network_scores,
        }
        for name, thresholds in old["thresholds"].items()
    }
    unchanged = {key: old[key] for key in UNCHANGED_KEYS}
    views = [_parse_view_label(label) for label in labels]
    return unchanged | {"views": views, "results": results, "view": _parse_view_label(old["view"])}


def _parse_view_label(label: str) -> dict[str, Any]:
    match = VIEW_LABEL.fullmatch(label)
    if match is None:
        raise ValueError(f"unknown view label {label!r}")
    frame_number, is_dark, *box = match.groups()
    location: dict[str, Any] = {"frame_index": int(frame_number or 1) - 1}
    if is_dark:
        location["background"] = "dark"
    if all(box):
        width, height, left, top = map(int, box)
        location["box"] = top, top + height, left, left + width
    return location
