"""`figleaf keys`: API key administration."""

import json
from typing import Annotated

import typer

from figleaf.cli.common import JsonLines, connect_database
from figleaf.core.errors import FigleafError
from figleaf.runtime.terminal import print_stderr

app = typer.Typer(help="Create, list and revoke API keys.")

Name = Annotated[str, typer.Argument(help="The key's holder, such as alice or website.")]


@app.command("create")
def create_key(
    name: Name,
    scope: Annotated[
        list[str] | None,
        typer.Option(
            help="submit, read, review, or admin for all. Repeat it, or use commas.",
            show_default="submit,read",
        ),
    ] = None,
) -> None:
    """Create a key and print it. It is stored hashed, and cannot be shown again."""
    from figleaf.database import keys

    requested = ",".join(scope or ["submit", "read"]).lower().replace(",", " ").split()
    scopes = [known for known in keys.SCOPES if known in requested]
    if unknown := [word for word in requested or [""] if word not in scopes]:
        raise FigleafError(f"there is no scope {unknown[0]!r}; there are {', '.join(keys.SCOPES)}")
    with connect_database().write() as connection:
        secret = keys.create_key(connection, name, scopes)
    print_stderr(f"The key of {name} ({', '.join(scopes)}), shown this once:")
    print(secret)


@app.command("list")
def list_keys(as_json: JsonLines = False) -> None:
    """Show each key's name and scopes, when it was created and revoked, and its id."""
    from figleaf.database import keys

    with connect_database().read() as connection:
        stored_keys = keys.list_keys(connection)
    width = max((len(key.name) for key in stored_keys), default=0)
    for key in stored_keys:
        if as_json:
            fields = {name: value for name, value in vars(key).items() if name != "digest"}
            print(json.dumps(fields | {"id": key.id}, default=lambda time: time.isoformat()))
        else:
            revoked = f", revoked {key.revoked_at:%Y-%m-%d %H:%M} UTC" if key.revoked_at else ""
            created = f"created {key.created_at:%Y-%m-%d %H:%M} UTC"
            print(f"{key.name:{width}}  {','.join(key.scopes):24}  {created}{revoked}  {key.id}")
    if not stored_keys:
        print_stderr("No key is stored. `figleaf keys create NAME` creates one.")


@app.command("revoke")
def revoke_key(name: Name) -> None:
    """Revoke a key, with immediate effect on every host."""
    from figleaf.database import keys

    with connect_database().write() as connection:
        keys.revoke_key(connection, name)
    print(f"Revoked the key of {name}.")
