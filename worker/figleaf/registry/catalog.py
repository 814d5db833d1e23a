"""The installed models and the active set: one skin model, and one model for each score.

Every process reads the active set from the database. The database modules are imported on first
use, so that a scan without a database does not load SQLAlchemy.
"""

import os
from collections.abc import Iterable, Sequence
from contextlib import closing
from functools import cache
from pathlib import Path
from stat import S_ISREG
from typing import TYPE_CHECKING, get_args

from figleaf.core.categories import CATEGORY_KINDS, find_category_models
from figleaf.core.errors import FigleafError
from figleaf.core.findings import SEXUAL, Thresholds
from figleaf.core.manifest import Manifest, ModelEntry, ModelKind
from figleaf.detectors.models import MANIFEST, Model, ModelSet, load_bundled_skin_models
from figleaf.registry.cache import build_entry, load_local_model
from figleaf.runtime.paths import get_file_mode
from figleaf.settings import Settings

if TYPE_CHECKING:
    from figleaf.database.connection import Database

BUNDLED_STACK = "bundled"  # the name that selects the bundled models and no others


def load_active_models(settings: Settings, database: Database | None = None) -> ModelSet:
    """Return the active set, with all of its files verified on this host, or raise."""
    if database is None and not settings.has_database:
        return ModelSet.load_bundled()
    members = list_active(settings, database)
    return _build_model_set(load_local_model(settings, entry) for entry in members)


def get_active_ids(database: Database) -> tuple[str, ...]:
    """Return the ids of the active set, in the order of `ModelSet.members`, with one query."""
    from figleaf.database.models import list_models

    with database.read() as connection:
        return tuple(x.id for x in select_active(list_models(connection, active_only=True)))


def load_named_models(settings: Settings, name_or_directory: str | Path) -> ModelSet:
    """Return the set that activating `name_or_directory` would give, without changing anything."""
    installed, path = list_installed(settings), Path(name_or_directory)
    name = str(name_or_directory)
    is_known = name.lower() == BUNDLED_STACK or _match_entries(installed, name)
    try:
        has_manifest = S_ISREG(get_file_mode(path / MANIFEST))
    except PermissionError:
        if not is_known:
            raise
        has_manifest = False
    if has_manifest:
        from figleaf.registry.directories import read_model_files  # slow to import

        added = build_entry(read_model_files(path))
        return _build_model_set(
            Model.read(path) if entry is added else load_local_model(settings, entry)
            for entry in add_member(select_active(installed), added)
        )
    if os.path.lexists(path) and not is_known:
        raise FigleafError(
            f"{path} is not a directory with a {MANIFEST}. Name one that `figleaf train` wrote, "
            "or an installed model; `figleaf models add` installs an ONNX file"
        )
    return _build_model_set(load_local_model(settings, x) for x in select_named(installed, [name]))


def list_installed(settings: Settings, database: Database | None = None) -> list[ModelEntry]:
    """Return the installed models, oldest first. A missing database is not created."""
    from figleaf.database.models import list_models
    from figleaf.database.schema import open_database

    if database:
        with database.read() as connection:
            return list_models(connection)
    if not settings.has_database:
        return []
    with closing(open_database(settings)) as opened:
        return list_installed(settings, opened)


def list_active(settings: Settings, database: Database | None = None) -> list[ModelEntry]:
    """Return the entries of the active set, without loading their files."""
    return select_active(list_installed(settings, database))


@cache
def list_bundled() -> tuple[ModelEntry, ...]:
    manifests = (model.directory / MANIFEST for model in ModelSet.load_bundled().members)
    return tuple(ModelEntry.model_validate_json(file.read_bytes()) for file in manifests)


def select_active(installed: Iterable[ModelEntry]) -> list[ModelEntry]:
    """Return the active models of `installed`, and the bundled models that they do not replace."""
    return _fill_with_bundled([entry for entry in installed if entry.is_active])


def add_member(members: Iterable[ModelEntry], entry: ModelEntry) -> list[ModelEntry]:
    """Return `members` with `entry` in place of the models that conflict with it."""
    kept = [other for other in members if other.id != entry.id and not _has_conflict(other, entry)]
    return _fill_with_bundled([*kept, entry])


def attach_categories(
    members: Sequence[ModelEntry], installed: Sequence[ModelEntry]
) -> list[ModelEntry]:
    """Return `members` with the operator's categories for its embedding model, and no others."""
    names = _get_embedding_names(members)
    versions = [
        x for x in (*installed, *members) if x.kind == "categories" and x.embedding in names
    ]
    return [entry for entry in members if entry.kind != "categories"] + versions[-1:]


def select_named(installed: Sequence[ModelEntry], names: Sequence[str]) -> list[ModelEntry]:
    """Return the active set, or the bundled set if `names` includes it, plus the models `names`."""
    members = select_active([] if BUNDLED_STACK in map(str.lower, names) else installed)
    named = [find_entries(installed, name)[-1] for name in names if name.lower() != BUNDLED_STACK]
    for entry in named:
        members = add_member(members, entry)
    members = attach_categories(members, installed)
    for entry in named:
        if entry.kind == "categories" and entry.embedding not in _get_embedding_names(members):
            raise FigleafError(f"{entry.id} needs the model {entry.embedding}; name that too")
    if replaced := [entry.id for entry in named if entry not in members]:
        raise FigleafError(f"{replaced[0]} conflicts with another of those models; name one")
    return members


def find_entries(installed: Sequence[ModelEntry], name: str) -> list[ModelEntry]:
    """Return the models whose name or id is `name`, oldest first. Raises if there is none."""
    if matches := _match_entries(installed, name):
        return matches
    ids = ", ".join(entry.id for entry in (*list_bundled(), *installed))
    raise FigleafError(
        f"no model {name!r} is installed; there are {ids}. "
        "`figleaf models pull` and `figleaf models add` install others"
    )


def merge_thresholds(members: Sequence[Manifest]) -> dict[str, Thresholds]:
    """Return the default thresholds of `members` by score name. A later model takes precedence."""
    models = {name: x for x in members if x.kind not in CATEGORY_KINDS for name in x.thresholds}
    models |= find_category_models(members)
    return {name: model.thresholds[name] for name, model in models.items()}


def list_warnings(members: Sequence[ModelEntry]) -> list[str]:
    """Return the warnings for an operator about the active set `members`."""
    skin_id = members[0].id
    warnings = [
        f"{entry.id} was fitted on the skin model {entry.skin}, but {skin_id} is active, "
        "so its scores and thresholds may not hold. Train it again, or use that skin model."
        for entry in members
        if entry.skin not in ("", skin_id, *load_bundled_skin_models())
    ]
    if SEXUAL not in merge_thresholds(members):
        warnings.append(
            "No active model gives the score sexual, so bare skin stands in for it. The skin "
            "stack cannot tell sport or food from pornography, and sees nothing in greyscale "
            "images, drawings or gore. To add a network: figleaf models pull"
        )
    return warnings


def _get_embedding_names(members: Iterable[ModelEntry]) -> set[str]:
    return {entry.name for entry in members if entry.kind == "embedding"}


def _build_model_set(members: Iterable[Model]) -> ModelSet:
    skin, *others = members
    classifiers = tuple(model for model in others if model.kind == "classifier")
    networks = tuple(model for model in others if model.kind == "network")
    embedding = next((model for model in others if model.kind == "embedding"), None)
    categories = next((model for model in others if model.kind == "categories"), None)
    return ModelSet(skin, classifiers, networks, embedding, categories)


def _fill_with_bundled(entries: Sequence[ModelEntry]) -> list[ModelEntry]:
    """Return `entries` and the non-conflicting bundled models, ordered as `ModelSet.members`."""
    defaults = [x for x in list_bundled() if not any(_has_conflict(x, y) for y in entries)]
    return sorted([*entries, *defaults], key=lambda x: (get_args(ModelKind).index(x.kind), x.id))


def _match_entries(installed: Sequence[ModelEntry], name: str) -> list[ModelEntry]:
    key = name.lower().removesuffix("/")  # shell completion appends a slash to a directory name
    return [x for x in (*list_bundled(), *installed) if key in (x.name.lower(), x.id.lower())]


def _has_conflict(first: ModelEntry, second: ModelEntry) -> bool:
    """Return whether `first` and `second` have a score, or a kind that is unique, in common."""
    if {first.kind, second.kind} & {"skin", *CATEGORY_KINDS}:  # a category yields its score name
        return first.kind == second.kind
    return bool(first.score_names & second.score_names)
