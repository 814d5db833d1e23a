"""Routes that count and erase the records of one uploader."""

from typing import Annotated

from fastapi import Path
from pydantic import BaseModel, Field

from figleaf.api.auth import ADMIN_SCOPE, READ_SCOPE
from figleaf.api.dependencies import Context
from figleaf.api.routing import create_router
from figleaf.api.v1.schemas import Name
from figleaf.core.policy import Outcome
from figleaf.database import uploaders
from figleaf.services import retention

router = create_router("Uploaders")

_PATH = "/v1/uploaders/{uploader_id:path}"  # an id may contain slashes


class Uploader(BaseModel):
    """The numbers of an uploader's stored records. All are 0 for an unknown id."""

    uploader_id: str
    uploads: int
    outcomes: dict[Outcome, int] = Field(description="By current outcome.")
    pending: int = Field(description="Without a verdict yet.")
    held: int = Field(description="Blocked, and held against erasure.")


class UploaderErasure(BaseModel):
    uploader_id: str
    erased: int = Field(description="The number of records that this request erased.")
    held: list[str] = Field(description="The ids of the held records that keep the account's data.")


UploaderId = Annotated[Name, Path(description="Percent-encoded.")]


@router.get(_PATH, dependencies=[READ_SCOPE])
def read_uploader(context: Context, uploader_id: UploaderId) -> Uploader:
    """Return the uploader's counts. `GET /v1/images?uploader_id=` lists the records."""
    with context.database.read() as connection:
        counts = uploaders.count_uploads(connection, uploader_id)
    return Uploader(uploader_id=uploader_id, **vars(counts))


@router.delete(_PATH, dependencies=[ADMIN_SCOPE])
def erase_uploader(context: Context, uploader_id: UploaderId) -> UploaderErasure:
    """Erase every record of the uploader that is not held. It is safe to repeat."""
    erased_count, held_ids = retention.erase_uploader(context.database, context.blobs, uploader_id)
    return UploaderErasure(uploader_id=uploader_id, erased=erased_count, held=held_ids)
