"""Reads and changes the active categories. Each change installs a new version of one model."""

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass

from figleaf.core.categories import find_category_models
from figleaf.core.errors import FigleafError
from figleaf.core.findings import BARE_SKIN, Thresholds
from figleaf.core.manifest import SCORE_NAME_PATTERN, CategorySpec, ModelEntry
from figleaf.core.verdict import RESERVED_CODES
from figleaf.database import audit
from figleaf.detectors.categories.heads import HEADS, Head, HeadStack, load_heads
from figleaf.detectors.models import MANIFEST
from figleaf.registry import cache, catalog, changes
from figleaf.settings import Settings

MODEL_NAME = "categories"
MAX_CATEGORIES = 500
RESERVED_NAMES = RESERVED_CODES | {BARE_SKIN, "harmless", "other"}  # and two labels


@dataclass(frozen=True)
class Category:
    spec: CategorySpec
    thresholds: Thresholds
    head: Head


def get_embedding_model(members: Sequence[ModelEntry]) -> ModelEntry:
    """Return the embedding model of the active set `members`. Raises if there is none."""
    for entry in members:
        if entry.kind == "embedding":
            return entry
    raise FigleafError("categories need an embedding model: run `figleaf models pull siglip2`")


def check_new_name(members: Sequence[ModelEntry], name: str) -> None:
    """Raise unless a category `name` can be added to the active set `members`."""
    get_embedding_model(members)
    if not re.fullmatch(SCORE_NAME_PATTERN, name):
        raise FigleafError(
            f"{name[:80]!r} is not a valid name: use up to 64 lower-case letters, digits and "
            "underscores, starting with a letter"
        )
    active_names = find_category_models(members)
    if name in active_names:
        raise FigleafError(f"the name {name} is taken by a category; remove that one first")
    if name in catalog.merge_thresholds(members):
        raise FigleafError(f"the name {name} is taken by a score of an active model")
    if name in RESERVED_NAMES:
        raise FigleafError(f"the name {name} is reserved for another score, a reason or a label")
    if len(active_names) >= MAX_CATEGORIES:
        raise FigleafError(f"there are already {MAX_CATEGORIES} categories, which is the limit")


def load_category(settings: Settings, members: Sequence[ModelEntry], name: str) -> Category:
    """Return the category `name` of the active set `members`. Raises if there is none."""
    entry = _find_source(members, name)
    head = load_heads({name: cache.load_local_model(settings, entry)})[name]
    return Category(entry.categories[name], entry.thresholds[name], head)


def add_category(settings: Settings, name: str, category: Category) -> str:
    """Activate `category` as `name`, and return the id of the new version of the categories."""
    return _apply_change(
        settings, "category.add", name, category, lambda members: check_new_name(members, name)
    )


def remove_category(settings: Settings, name: str) -> str:
    """Remove the category `name`, unless a policy needs it. Return the id of the new version."""
    return _apply_change(
        settings, "category.remove", name, None, lambda members: _find_source(members, name)
    )


def replace_category(settings: Settings, name: str, old: Category, new: Category) -> str:
    """Replace the category `name`, if it is still `old`. Return the id of the new version."""

    def check_unchanged(members: Sequence[ModelEntry]) -> None:
        if _find_source(members, name).categories[name] != old.spec:
            raise FigleafError(f"the category {name} was changed meanwhile; try again")

    return _apply_change(settings, "category.retrain", name, new, check_unchanged)


def _find_source(members: Sequence[ModelEntry], name: str) -> ModelEntry:
    get_embedding_model(members)
    if name not in (sources := find_category_models(members)):
        raise FigleafError(f"there is no category {name[:80]!r}; see `figleaf categories list`")
    return sources[name]


def _apply_change(
    settings: Settings,
    action: audit.Action,
    name: str,
    category: Category | None,
    check: Callable[[Sequence[ModelEntry]], object],
) -> str:
    """Set `name` to `category`, or remove it for None, if `check` accepts the active set."""

    def pack_next_version(members: Sequence[ModelEntry]) -> cache.ModelFiles:
        check(members)
        embedding, categories, removed = get_embedding_model(members), {}, set()
        if current := next((entry for entry in members if entry.kind == "categories"), None):
            model, removed = cache.load_local_model(settings, current), set(current.removed)
            for key, head in load_heads(dict.fromkeys(model.thresholds, model)).items():
                categories[key] = Category(model.categories[key], model.thresholds[key], head)
        if category:
            categories[name] = category
            removed.discard(name)
        else:
            categories.pop(name, None)
            removed |= {name} & embedding.score_names
        return pack_categories(embedding.name, categories, sorted(removed))

    return changes.supersede_model(settings, pack_next_version, action, name).id


def pack_categories(
    embedding_name: str, categories: dict[str, Category], removed: list[str]
) -> cache.ModelFiles:
    """Return the files of a model that adds `categories`, and hides the built-in `removed`."""
    heads = {name: category.head for name, category in categories.items()}
    files = {HEADS: HeadStack.from_heads(heads).encode()} if heads else {}
    fields = {
        "embedding": embedding_name,
        "thresholds": {name: asdict(each.thresholds) for name, each in categories.items()},
        "categories": {name: each.spec.model_dump() for name, each in categories.items()},
        "removed": removed,
    }
    version = cache.compute_checksum(json.dumps(fields).encode() + files.get(HEADS, b""))[:12]
    manifest = {"kind": "categories", "name": MODEL_NAME, "version": version, **fields}
    return {MANIFEST: json.dumps(manifest, indent=2).encode(), **files}
