"""Image records, their ids and their thumbnails."""

import re
import secrets
import time
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, fields
from datetime import datetime
from typing import Annotated, Any, Self

from pydantic import Field
from sqlalchemy import (
    Connection,
    Row,
    Select,
    Table,
    bindparam,
    delete,
    exists,
    insert,
    select,
    true,
    type_coerce,
    update,
)

from figleaf.core.findings import Findings, Reason
from figleaf.core.policy import Outcome
from figleaf.core.verdict import (
    Analysis,
    PublicStatement,
    PublicVerdict,
    build_public_statement,
    build_public_verdict,
)
from figleaf.database import bulk
from figleaf.database.clock import NOW, Timestamp, UtcDateTime
from figleaf.database.complaints import has_open_complaint
from figleaf.database.connection import Database, build_upsert
from figleaf.database.tables import Status, images, installation, preview_jobs, previews, skin_maps

ID_PATTERN = "^[0-9a-f]{32}$"  # of `generate_image_id`

_image = images.c
# An error that a moderator has decided also has a `retry_until`, to keep its upload for an undo.
RETRIABLE = (_image.retry_until > NOW) & (_image.outcome == "error")
AWAITS_DECODING = (
    (_image.status != "done")
    | _image.retry_until.is_not(None)
    | exists().where(preview_jobs.c.image_seq == _image.seq).correlate(images)
)
NEEDS_UPLOAD = AWAITS_DECODING | _image.held

_BY_ID = select(images).where(_image.id == bindparam("id"))


IsoTime = Annotated[str, Field(json_schema_extra={"format": "date-time"})]


class ImageRecord(PublicVerdict, PublicStatement):
    """An image's state and verdict. Only the outcome `allow` means safe to publish."""

    id: str
    external_id: Annotated[str | None, Field(description="Your id for the image. Not unique.")]
    caption: Annotated[str | None, Field(description="The text posted with the image.")]
    uploader_id: Annotated[str | None, Field(description="Your id for the uploader's account.")]
    metadata: Annotated[dict[str, Any] | None, Field(description="Your own JSON, as submitted.")]
    status: Status
    revision: Annotated[int, Field(description="Increases with each change of outcome.")]
    created_at: IsoTime
    updated_at: IsoTime


@dataclass(frozen=True)
class Record:
    """An image's request, state and current verdict."""

    seq: int
    id: str
    external_id: str | None
    sha256: str | None
    status: Status
    outcome: Outcome | None
    revision: int
    reasons: tuple[Reason, ...]
    findings: Findings | None
    policy: str  # the applied policy's name and version, or else the requested name
    held: bool
    created_at: datetime
    updated_at: datetime
    caption: str | None = field(default=None, repr=False)
    uploader_id: str | None = field(default=None, repr=False)
    metadata: dict[str, Any] | None = field(default=None, repr=False, compare=False)
    rule: str | None = field(default=None, kw_only=True)  # see `Decision`
    by_moderator: bool = field(default=False, kw_only=True)

    @classmethod
    def from_row(cls, row: Row[Any]) -> Self:
        """Build a record from `row`, which has the columns of `images`."""
        values = {name: getattr(row, name) for name in _RECORD_FIELDS}
        values.update(reasons=row.reasons or (), policy=row.policy_id or row.policy)
        return cls(**values)

    @property
    def policy_name(self) -> str:
        return self.policy.partition("@")[0]

    def to_public_dict(self) -> ImageRecord:
        """Return the record as the API and webhooks send it."""
        return {
            "id": self.id,
            "external_id": self.external_id,
            "caption": self.caption,
            "uploader_id": self.uploader_id,
            "metadata": self.metadata,
            "status": self.status,
            "revision": self.revision,
            **build_public_verdict(
                self.outcome, self.reasons, self.findings, sha256=self.sha256, policy=self.policy
            ),
            **build_public_statement(self.outcome, self.reasons, self.rule, self.by_moderator),
            "created_at": self.created_at.isoformat(),
            "updated_at": self.updated_at.isoformat(),
        }


_RECORD_FIELDS = [column.name for column in fields(Record)]
# Long polls repeat it, and each selected column costs time even if there is no row.
_DONE = select(*_image[(*_RECORD_FIELDS, "policy_id")]).where(
    _image.id.in_(bindparam("ids")), _image.status == "done"
)


def get_record(connection: Connection, image_id: str) -> Record | None:
    row = connection.execute(_BY_ID, {"id": image_id}).first()
    return None if row is None else Record.from_row(row)


def get_done_records(connection: Connection, ids: Collection[str]) -> list[Record]:
    """Return the records among `ids` that have a verdict."""
    return [Record.from_row(row) for row in connection.execute(_DONE, {"ids": list(ids)})]


def iter_retriable(connection: Connection) -> Iterator[Record]:
    """Yield the errors that the file did not cause and whose upload is kept, oldest first."""
    query = select(images).where(RETRIABLE).order_by(_image.retry_until)
    return map(Record.from_row, connection.execute(query))


def delete_records(connection: Connection, ids: Sequence[str]) -> tuple[list[str], list[str]]:
    """Delete the records `ids` that are not held, with their dependent rows.

    Return the deleted ids, and the held ones.
    """
    is_selected = _image.id.in_(ids)
    statement = delete(images).where(is_selected, ~_image.held).returning(_image.id)
    deleted_ids = list(connection.scalars(statement))
    return deleted_ids, list(connection.scalars(select(_image.id).where(is_selected)))


def insert_thumbnails(
    connection: Connection, entries: Sequence[tuple[int, datetime | None, Analysis]]
) -> None:
    """Insert the skin map and previews of each (`image_seq`, `finalized_at`, analysis) entry."""
    skin_map_rows, preview_rows = [], []
    for seq, finalized_at, analysis in entries:
        common = {"image_seq": seq, "finalized_at": finalized_at}
        skin_map_rows.append(common | {"content": analysis.skin_map})
        for label, preview in analysis.previews.items():
            preview_rows.append(common | {"view": label, "content": preview})
    bulk.insert_rows(connection, skin_maps, skin_map_rows)
    bulk.insert_rows(connection, previews, preview_rows)


def finalize_thumbnails(connection: Connection, seqs: Sequence[int], time: Timestamp) -> None:
    """Start the lifetime of the thumbnails of `seqs` at `time`. Review and holds suspend it."""
    is_final = (_image.outcome != "review") & ~_image.held
    for table in (previews, skin_maps):
        query = select(type_coerce(time, UtcDateTime)).where(
            _image.seq == table.c.image_seq, is_final
        )
        statement = update(table).where(table.c.image_seq.in_(seqs))
        connection.execute(statement.values(finalized_at=query.scalar_subquery()))


def copy_previews(connection: Connection, seqs: Sequence[int]) -> None:
    """Give each record in `seqs` that has no previews those of a record with the same bytes."""
    has_previews = exists().where(previews.c.image_seq == _image.seq)
    query = select(_image.sha256).where(_image.seq.in_(seqs), ~has_previews).distinct()
    columns = [column for column in previews.c if column.name != "image_seq"]
    for sha256 in connection.scalars(query).all():
        is_identical = _image.sha256 == sha256
        source_seq = connection.scalar(
            select(_image.seq).where(is_identical, has_previews).limit(1)
        )
        source = select(*columns).where(previews.c.image_seq == source_seq).subquery()
        rows = select(_image.seq, *source.c).join(source, true())
        rows = rows.where(_image.seq.in_(seqs), is_identical, ~has_previews)
        connection.execute(insert(previews).from_select(["image_seq", *source.c.keys()], rows))


def delete_previews(connection: Connection, seqs: Sequence[int]) -> None:
    """Delete the previews of the images `seqs`, except those that an open report needs."""
    is_reported = has_open_complaint(previews.c.image_seq, "report")
    connection.execute(delete(previews).where(previews.c.image_seq.in_(seqs), ~is_reported))


def get_thumbnail(
    connection: Connection, table: Table, record: Record, view_label: str | None = None
) -> bytes | None:
    """Return the content from `table`, which is `skin_maps` or `previews`.

    A preview is that of `view_label`, or else of the primary view.
    """
    query: Select[bytes] = select(table.c.content).where(table.c.image_seq == record.seq)
    if "view" in table.c and record.findings:
        query = query.where(table.c.view == (view_label or record.findings.view.label))
    return connection.scalar(query)


def get_installation_id(database: Database) -> str:
    """Return the 6 hex digits that identify `database`. They are generated once, on first use."""
    query = select(installation.c.mark)
    with database.read() as connection:
        if installation_id := connection.scalar(query):
            return str(installation_id)
    with database.write() as connection:
        statement = build_upsert(connection, installation).values(one=1, mark=secrets.token_hex(3))
        connection.execute(statement.on_conflict_do_nothing())
        return str(connection.scalar(query))


def generate_image_id(installation_id: str) -> str:
    """Return 12 hex digits of time, `installation_id`, and 14 random hex digits.

    The time keeps new ids adjacent in their index. `installation_id` lets the sweeper distinguish
    its own orphans from other files in the storage, such as another installation's uploads.
    """
    return f"{time.time_ns() // 10**6:012x}{installation_id}{secrets.token_hex(7)}"


def has_installation_id(installation_id: str, name: str) -> bool:
    """Return whether `name` starts with an image id that contains `installation_id`."""
    return re.match(f"[0-9a-f]{{12}}{installation_id}[0-9a-f]{{14}}", name) is not None
