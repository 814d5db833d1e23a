"""`figleaf decide`: a moderator's decision from the command line."""

import json
from typing import Annotated, Literal

import typer

from figleaf.cli.common import connect_database, load_settings
from figleaf.core.errors import FigleafError

app = typer.Typer()


@app.command("decide")
def decide_image(
    image_id: Annotated[str, typer.Argument(metavar="ID", help="The record's id.")],
    action: Annotated[Literal["allow", "block", "escalate", "release", "undo"], typer.Argument()],
    rule: Annotated[str | None, typer.Option(help="The policy's rule behind a block.")] = None,
    note: Annotated[str | None, typer.Option(help="For other moderators only.")] = None,
    block_list: Annotated[
        bool, typer.Option("--block-list", help="With block: also block similar images.")
    ] = False,
    revision: Annotated[
        int | None, typer.Option(help="Fail if the record is no longer at this revision.")
    ] = None,
) -> None:
    """Decide an image as the moderator whose key is in FIGLEAF_API_KEY, and print the record."""
    from figleaf.database import keys, records
    from figleaf.services.review import decisions

    database = connect_database()
    key = keys.find_configured_key(database, load_settings())
    if key is None or key.revoked_at or not key.has_scope("review"):
        raise FigleafError("set FIGLEAF_API_KEY to a valid key that has the scope review")
    with database.read() as connection:
        record = records.get_record(connection, image_id)
    if record is None:
        raise FigleafError("there is no such image")
    revision = record.revision if revision is None else revision
    record = decisions.apply_decision(
        database, image_id, revision, action, key, block_list=block_list, rule=rule, note=note
    )
    print(json.dumps(record.to_public_dict()))
