"""`figleaf db`: schema migration."""

from contextlib import closing

import typer

from figleaf.cli.common import load_settings

app = typer.Typer(help="Maintain the database.")


@app.command("upgrade")
def upgrade_database() -> None:
    """Create the schema, or migrate it to this version of Figleaf."""
    from figleaf.database import schema

    database, old_version = schema.open_any_version(load_settings())
    with closing(database):
        schema.upgrade_schema(database)
    if old_version is None:
        print(f"Created schema {schema.VERSION}.")
    elif old_version == schema.VERSION:
        print(f"Schema {old_version} is the newest.")
    else:
        print(f"Upgraded schema {old_version} to {schema.VERSION}.")
