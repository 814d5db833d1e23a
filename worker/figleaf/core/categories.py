"""Which model provides each category. The built-in ones come with the embedding model, and a
model of the kind "categories" holds all of the operator's changes to them.
"""

from collections.abc import Sequence

from figleaf.core.manifest import Manifest

CATEGORY_KINDS = "embedding", "categories"


def find_category_models[T: Manifest](members: Sequence[T]) -> dict[str, T]:
    """Return the model among `members` that has the head of each active category, by name.

    A classifier or a network takes precedence over a category with the same score name.
    """
    models: dict[str, T] = {}
    for model in (each for kind in CATEGORY_KINDS for each in members if each.kind == kind):
        models = {name: each for name, each in models.items() if name not in model.removed}
        models |= dict.fromkeys(model.thresholds, model)
    taken = {name for x in members if x.kind not in CATEGORY_KINDS for name in x.thresholds}
    return {name: model for name, model in models.items() if name not in taken}
