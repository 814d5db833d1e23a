"""Dependencies of routes: the application's shared objects, and the record that a path names."""

import re
from dataclasses import dataclass
from typing import Annotated

from fastapi import Depends, Path, Request

from figleaf.api.polling import VerdictPoller
from figleaf.api.problems import Problem
from figleaf.database import records
from figleaf.database.connection import Database
from figleaf.database.records import ID_PATTERN, Record
from figleaf.services.intake import Intake
from figleaf.settings import Settings
from figleaf.storage.blobs import BlobStore


@dataclass(frozen=True)
class AppContext:
    """The objects that all requests share."""

    settings: Settings
    database: Database
    blobs: BlobStore
    intake: Intake
    verdict_poller: VerdictPoller


async def get_context(request: Request) -> AppContext:
    """Return the application's context. FastAPI would run a synchronous function in a thread."""
    context: AppContext = request.app.state.context
    return context


Context = Annotated[AppContext, Depends(get_context)]


def load_record(
    context: Context, image_id: Annotated[str, Path(alias="id", description="The record's id.")]
) -> Record:
    """Return the record with `image_id`, or raise a 404."""
    if re.fullmatch(ID_PATTERN, image_id):
        with context.database.read() as connection:
            if record := records.get_record(connection, image_id):
                return record
    raise Problem(404, "there is no such image")


PathRecord = Annotated[Record, Depends(load_record)]
