"""Adds, activates and removes models, each in one transaction, so a failure has no effect."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from io import BytesIO

from filelock import FileLock
from sqlalchemy import Connection

from figleaf.core.errors import FigleafError
from figleaf.core.manifest import MODELS_DIRECTORY, ModelEntry
from figleaf.database import audit, models, policies
from figleaf.database.schema import open_database
from figleaf.detectors.models import CARD
from figleaf.registry import cache, catalog
from figleaf.runtime.paths import remove_stale_temp_directories
from figleaf.settings import Settings
from figleaf.storage.blobs import BlobStore, open_blob_store


@dataclass(frozen=True)
class ActiveSetChange:
    """The active set before and after a change."""

    before: list[ModelEntry]
    after: list[ModelEntry]


def add_model(settings: Settings, files: cache.ModelFiles) -> ActiveSetChange:
    """Install the model `files`, which come from `packing`, and activate it."""
    entry = cache.build_entry(files)
    _check_id(entry, catalog.list_installed(settings))
    blobs = open_blob_store(settings)
    remove_stale_temp_directories()
    # The lock ensures that no temporary blob belongs to a concurrent `add_model`.
    with FileLock(settings.ensure_directory() / "models.lock"):
        cache.delete_partial_uploads(blobs, datetime.now(UTC))
        for name, content in files.items():
            blobs.put(cache.get_blob_key(entry.files[name]), BytesIO(content))
    with _open_transaction(settings) as (connection, installed):
        _check_id(entry, installed)
        models.insert_model(connection, entry)
        audit.add_entry(connection, "model.install", entry.id, kind=entry.kind)
        members = catalog.add_member(catalog.select_active(installed), entry)
        members = catalog.attach_categories(members, installed)
        return _activate_models(connection, blobs, installed, members)


def supersede_model(
    settings: Settings,
    pack: Callable[[list[ModelEntry]], cache.ModelFiles],
    action: audit.Action,
    subject: str,
) -> ModelEntry:
    """Activate the small model that `pack` derives from the active set, under the table's lock.

    The version that it replaces stays installed, for a rollback. Older ones are deleted.
    `action` and `subject` describe the change in the audit trail.
    """
    blobs = open_blob_store(settings)
    lock = FileLock(settings.ensure_directory() / "models.lock")
    with lock, _open_transaction(settings) as (connection, installed):
        active = catalog.select_active(installed)
        entry = cache.build_entry(files := pack(active))
        _check_policies(connection, active, members := catalog.add_member(active, entry))
        for name, content in files.items():
            blobs.put(cache.get_blob_key(entry.files[name]), BytesIO(content))
        models.insert_model(connection, entry)
        models.set_active_models(connection, [member.id for member in members])
        audit.add_entry(connection, action, subject, model=entry.id)
    for old in installed:
        is_version = (old.kind, old.embedding) == (entry.kind, entry.embedding)
        if is_version and not old.is_active and old.id != entry.id:
            with suppress(FigleafError):  # another command has removed or activated it meanwhile
                remove_model(settings, old.id)
    return entry


def use_models(settings: Settings, names: Sequence[str]) -> ActiveSetChange:
    """Activate the installed models `names`, after verifying their files in the blob store."""
    blobs = open_blob_store(settings)
    # Other hosts will fetch these files, so a valid copy in this host's cache is not enough.
    for entry in catalog.select_named(catalog.list_installed(settings), names):
        if not entry.is_active:
            for name in entry.files:
                cache.fetch_file(blobs, entry, name)
    with _open_transaction(settings) as (connection, installed):
        members = catalog.select_named(installed, names)
        return _activate_models(connection, blobs, installed, members)


def remove_model(settings: Settings, name: str) -> ModelEntry:
    """Delete the inactive model `name`, and those of its files that no other model uses."""
    with _open_transaction(settings) as (connection, installed):
        entry = _find_removable(installed, name)
        models.delete_model(connection, entry.id)
        audit.add_entry(connection, "model.remove", entry.id)
        shared = {digest for x in installed if x is not entry for digest in x.files.values()}
        unshared = set(entry.files.values()) - shared
        open_blob_store(settings).delete([cache.get_blob_key(digest) for digest in unshared])
    cache.delete_local_copy(settings, entry)
    return entry


@contextmanager
def _open_transaction(settings: Settings) -> Iterator[tuple[Connection, list[ModelEntry]]]:
    """Lock the models table, and yield the connection and the installed models."""
    with closing(open_database(settings)) as database, models.lock_models(database) as connection:
        yield connection, models.list_models(connection)


def _activate_models(
    connection: Connection, blobs: BlobStore, installed: list[ModelEntry], members: list[ModelEntry]
) -> ActiveSetChange:
    """Make `members` the active set, unless a file or a score that a policy needs is missing."""
    # Checked under the lock, since a removal may just have deleted a file that two models share.
    stored = {name for name, _ in blobs.list(MODELS_DIRECTORY)}
    for entry in members:
        for name, digest in entry.files.items():
            if not entry.is_active and digest not in stored:
                raise cache.build_missing_error(entry, name)
    before = catalog.select_active(installed)
    _check_policies(connection, before, members)
    models.set_active_models(connection, [entry.id for entry in members])
    old_ids, new_ids = (sorted(entry.id for entry in entries) for entries in (before, members))
    if old_ids != new_ids:
        audit.add_entry(connection, "model.activate", before=[*old_ids], after=[*new_ids])
    return ActiveSetChange(before, members)


def _check_policies(
    connection: Connection, before: list[ModelEntry], after: list[ModelEntry]
) -> None:
    """Raise if a policy needs a score that the active set `before` has, and `after` lacks."""
    lost = catalog.merge_thresholds(before).keys() - catalog.merge_thresholds(after).keys()
    for policy in policies.get_latest_policies(connection).values():
        if names := ", ".join(sorted(lost & policy.get_required_scores())):
            raise FigleafError(
                f"the policy {policy.name} has a threshold for {names}, which no active model "
                "would compute, so none of its uploads could be allowed. Change that policy first"
            )


def _check_id(entry: ModelEntry, installed: list[ModelEntry]) -> None:
    """Raise if `entry` has a reserved name, or the id of a model with different files.

    Verdicts identify a model by its id, and workers reload only when an id changes.
    """
    if entry.name.lower() == catalog.BUNDLED_STACK:
        raise FigleafError(f"the name {entry.name!r} is reserved for the bundled models")
    for other in (*catalog.list_bundled(), *installed):
        is_identical = other.files | {CARD: ""} == entry.files | {CARD: ""}
        if other.id.lower() == entry.id.lower() and not is_identical:
            raise FigleafError(
                f"{other.id} is already the id of a model here. If you have changed that model, "
                'give it another "version" in its model.json'
            )


def _find_removable(installed: list[ModelEntry], name: str) -> ModelEntry:
    """Return the model `name`. Raises if it is bundled, ambiguous or active."""
    matches = [entry for entry in catalog.find_entries(installed, name) if entry.files]
    if not matches:
        raise FigleafError(f"{name} is bundled with Figleaf, and cannot be removed")
    if len(matches) > 1:
        raise FigleafError(f"name one of {', '.join(entry.id for entry in matches)}")
    if matches[0].is_active and matches[0].kind == "categories":
        raise FigleafError(f"{matches[0].id} is active; use `figleaf categories remove NAME`")
    if matches[0].is_active:
        active = (x for x in installed if x.is_active and x.kind != "categories")
        others = [other.id for other in active if other is not matches[0]]
        raise FigleafError(
            f"{matches[0].id} is active. First use another model, or go on without it: "
            f"figleaf models use {' '.join([catalog.BUNDLED_STACK, *others])}"
        )
    return matches[0]
