"""`figleaf lists`: administration of the block list and the allow list."""

import os
import re
import sys
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from figleaf.cli.common import connect_database, load_settings, print_notes
from figleaf.core.errors import FigleafError, ModerationError
from figleaf.core.hashes import TEST_IMAGE_PATH, Hash, HashKind, HashSet, ListName
from figleaf.runtime.paths import get_file_mode, write_output_file
from figleaf.runtime.terminal import escape_text, print_stderr

if TYPE_CHECKING:
    from figleaf.database.connection import Database

app = typer.Typer(help="Block and allow images by their hashes.")

Name = Annotated[ListName, typer.Argument(metavar="block|allow", case_sensitive=False)]
Items = Annotated[
    list[str],
    typer.Argument(metavar="ITEM...", help="An image file, a record's id, sha256:HEX or pdq:HEX."),
]
DefaultKind = Annotated[
    HashKind | None, typer.Option(case_sensitive=False, help="The kind of unprefixed hashes.")
]
Note = Annotated[str | None, typer.Option(help="The reason for the entry, or its source.")]
Policies = Annotated[
    list[str] | None,
    typer.Option(
        "--policy", metavar="NAME", help="Only for uploads under this policy. Repeatable."
    ),
]
Search = Annotated[bool, typer.Option(help="Report the earlier records that match.")]


@app.command("add")
def add_items(
    name: Name,
    items: Items,
    kind: DefaultKind = None,
    note: Note = None,
    policies: Policies = None,
    search: Search = True,
) -> None:
    """Add images or hashes to a list. Earlier records keep their outcomes."""
    database = connect_database()
    hashes = chain(*(_resolve_item(database, name, item, kind) for item in items))
    _add_hashes(database, name, list(hashes), policies or [], note, search)


@app.command("import")
def import_file(
    name: Name,
    file: Annotated[typer.FileBinaryRead, typer.Argument(help="One hash per line; - for stdin.")],
    kind: DefaultKind = None,
    note: Note = None,
    policies: Policies = None,
    search: Search = True,
) -> None:
    """Add the hashes in a text or CSV file to a list."""
    from figleaf.services import hash_files

    try:
        hashes = hash_files.parse_hashes(file.read(hash_files.MAX_BYTES + 1), kind)
    except FigleafError as error:
        raise FigleafError(f"{file.name}: {error}. Nothing was added.") from None
    _add_hashes(connect_database(), name, hashes, policies or [], note, search)


@app.command("export")
def export_list(
    name: Name,
    kind: Annotated[
        HashKind | None, typer.Option(case_sensitive=False, help="Only this kind, unprefixed.")
    ] = None,
    policy: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="Only the entries that apply under this policy."),
    ] = None,
) -> None:
    """Print a list, one hash per line."""
    from figleaf.services import hash_files, hash_lists

    hashes = hash_lists.iter_distinct_hashes(connect_database(), name, policy)
    sys.stdout.writelines(hash_files.format_hashes(hashes, kind))


@app.command("remove")
def remove_items(name: Name, items: Items, kind: DefaultKind = None) -> None:
    """Remove images or hashes from a list."""
    from figleaf.services import hash_lists

    database = connect_database()
    by_item = {item: _resolve_item(database, name, item, kind, is_removal=True) for item in items}
    removed = hash_lists.remove_hashes(database, name, list(chain(*by_item.values())))
    for removed_hash in removed:
        print(f"Removed {removed_hash}.")
    if absent := [item for item, hashes in by_item.items() if set(hashes).isdisjoint(removed)]:
        hint = "a verdict's reason names the hash that it matched"
        raise FigleafError(f"not on the {name} list: {', '.join(absent)}; {hint}")


@app.command("show")
def show_lists(
    name: Annotated[
        ListName | None, typer.Argument(metavar="[block|allow]", case_sensitive=False)
    ] = None,
) -> None:
    """Print the lists' sizes, or a list's entries: hash, time, key, record, note and policies."""
    from figleaf.database import list_entries

    with connect_database().read() as connection:
        if name is None:
            sizes = list_entries.count_hashes(connection)
            print(f"block: {sizes['block', 'sha256']:,} SHA-256, {sizes['block', 'pdq']:,} PDQ")
            print(f"allow: {sizes['allow', 'sha256']:,} SHA-256")
            return
        last_seq = 0
        while rows := list_entries.get_entry_page(
            connection, name, last_seq, list_entries.PAGE_SIZE
        ):
            for row in rows:
                fields = (escape_text(text or "-") for text in (row.actor, row.source, row.note))
                timestamp = row.added_at.isoformat(timespec="seconds")
                print(Hash(row.kind, row.hash), timestamp, *fields, *row.policies, sep="\t")
            last_seq = rows[-1].seq


@app.command("hash")
def print_hashes(paths: Annotated[list[Path], typer.Argument(metavar="IMAGE...")]) -> None:
    """Print the hashes of image files, in the format that `import` reads."""
    for path in paths:
        for file_hash in _hash_file(path):
            print(file_hash, "#", escape_text(path))


@app.command("test-picture")
def write_test_image(
    output: Annotated[Path, typer.Argument(metavar="OUT.png")] = Path("figleaf-test.png"),
) -> None:
    """Write the harmless test image, which is always blocked."""
    content = TEST_IMAGE_PATH.read_bytes()
    if output.is_file() and output.read_bytes() != content:
        raise FigleafError(f"{output} exists; name another file")
    write_output_file(output, content)
    print(escape_text(f"Wrote {output}. Figleaf always blocks it."))


def _add_hashes(
    database: Database,
    name: ListName,
    hashes: list[Hash],
    policies: list[str],
    note: str | None,
    search: bool,
) -> None:
    """Add `hashes` to the list `name` and, if `search` is set, print the records that match."""
    from figleaf.services import hash_files, hash_lists

    hashes = hash_lists.limit_hashes(hashes, policies)
    added_count = hash_lists.import_hashes(database, name, hashes, note=note and escape_text(note))
    print_stderr(f"Added {added_count:,} of {len(hashes):,} hashes to the {name} list.")
    if warning := hash_files.detect_wrong_kind(hashes):
        print_notes(warning)
    blocked = hash_lists.iter_hashes(database, "block") if name == "allow" else ()
    if conflicts := set(hashes).intersection(blocked):
        print_notes(f"the block list has {len(conflicts):,} of them too, and takes precedence.")
    if not search:
        return
    match_count = 0
    for _, image in hash_lists.search_images(database, HashSet(hashes)):
        if image:
            fields = image.id, escape_text(image.external_id or "-"), image.outcome or "waiting"
            print(*fields, image.match.listed, image.match.distance, sep="\t")
            match_count += 1
    print_stderr(f"Earlier records that match: {match_count:,}. Their outcomes are unchanged.")


def _resolve_item(
    database: Database,
    name: ListName,
    item: str,
    kind: HashKind | None,
    *,
    is_removal: bool = False,
) -> list[Hash]:
    """Return the hashes for the list `name` of `item`: a file, a literal hash or a record's id."""
    from figleaf.database.records import get_record
    from figleaf.services import hash_files
    from figleaf.services.review import listing

    if os.path.isfile(item):  # noqa: PTH113 (Path.is_file raises for a long name)
        hashes = _hash_file(Path(item), with_derived=name == "block" and not is_removal)
        return [h for h in hashes if name == "block" or h.kind == "sha256"]
    if os.path.isdir(item):  # noqa: PTH112
        raise FigleafError(f"{item} is a directory; name the images in it")
    if literal_hash := hash_files.parse_hash(item, kind):
        return [literal_hash]
    with database.read() as connection:
        if re.fullmatch(r"\w+", item, re.ASCII) and (record := get_record(connection, item)):
            if is_removal:
                return listing.get_all_image_hashes(connection, record)
            return listing.get_image_hashes(connection, name, record)
    get_file_mode(Path(item))  # raises if it is a path to which access is denied
    raise FigleafError(f"{item} is not a file, a record or a hash of 64 hexadecimal digits")


def _hash_file(path: Path, *, with_derived: bool = False) -> list[Hash]:
    """Return the SHA-256 of the image at `path`, and the PDQ hash of each detailed frame."""
    from figleaf.detectors import pdq
    from figleaf.media.content import compute_sha256, open_content
    from figleaf.media.stream import ViewStream

    limits, hint = load_settings().limits, ""
    try:
        with open_content(path, limits) as data:
            sha256 = Hash.from_hex("sha256", compute_sha256(data))
            hint = f". `import` reads a file of hashes; this file's own hash is {sha256}"
            frames = (view for view in ViewStream(data, limits) if view.location.box is None)
            fingerprint = pdq.compute_fingerprint(frames)
    except ModerationError as error:
        raise FigleafError(f"{path}: {str(error).rstrip('.')}{hint}") from None
    if not fingerprint.views:
        print_notes(f"{path} has too little detail for a PDQ hash.")
    if with_derived:
        return [sha256, *fingerprint.build_entries(fingerprint.views)]
    return [sha256, *fingerprint.get_upright_hashes()]
