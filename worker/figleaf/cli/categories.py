"""`figleaf categories`: scores that are defined by prompts or by example images."""

import json
import re
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from figleaf.cli.common import JsonLines, connect_database, load_settings, print_notes
from figleaf.core.errors import FigleafError
from figleaf.runtime.terminal import escape_text, print_stderr

if TYPE_CHECKING:
    from figleaf.core.manifest import ModelEntry
    from figleaf.evaluation.retraining import Retraining
    from figleaf.registry.categories import Category

app = typer.Typer(help="Add scores from prompts or example images, and refit them.")

UNFLAGGED_ROWS = 5  # in a preview, to show what is just below the threshold

Prompts = Annotated[
    list[str] | None,
    typer.Argument(metavar="[PROMPT]...", help="What the images show, such as 'a dog'."),
]
Negatives = Annotated[
    list[str] | None,
    typer.Option("--negative", metavar="PROMPT", help="A look-alike to not flag. Repeatable."),
]
Examples = Annotated[
    Path | None,
    typer.Option(metavar="DIR", exists=True, file_okay=False, help="About ten example images."),
]


@app.command("add")
def add_category(
    name: Annotated[str, typer.Argument(help="The name of the new score.")],
    prompts: Prompts = None,
    negatives: Negatives = None,
    examples: Examples = None,
) -> None:
    """Create the score NAME. Every worker uses it at once, and the built-in policies review it."""
    from figleaf.registry import categories

    members = _list_active_models()
    categories.check_new_name(members, name)
    category = _build_category(members, prompts or [], negatives or [], examples)
    version = categories.add_category(load_settings(), name, category)
    print(f"Added {name}: {category.thresholds.describe()}. Active: {version}")


@app.command("preview")
def preview_category(
    name: Annotated[str, typer.Argument(help="A category, or else the arguments of `add`.")],
    prompts: Prompts = None,
    negatives: Negatives = None,
    examples: Examples = None,
    threshold: Annotated[
        float | None, typer.Option(min=0, max=1, help="Default: the category's.")
    ] = None,
    limit: Annotated[int, typer.Option(min=1, help="The most flagged uploads to print.")] = 20,
    as_json: JsonLines = False,
) -> None:
    """Show what a category would flag among recent uploads. Nothing is changed."""
    from figleaf.core.categories import find_category_models
    from figleaf.core.manifest import SCORE_NAME_PATTERN
    from figleaf.registry import categories
    from figleaf.services.categories import preview_head

    members = _list_active_models()
    model = categories.get_embedding_model(members)
    # A preview needs no name, so a phrase is a prompt, and so is a lone word that is no category.
    is_lone_word = not (prompts or examples) and name not in find_category_models(members)
    if is_lone_word or not re.fullmatch(SCORE_NAME_PATTERN, name):
        print_stderr(f"Previewing the prompt {name[:80]!r}.")
        prompts = [name, *(prompts or [])]
    if prompts or negatives or examples:
        category = _build_category(members, prompts or [], negatives or [], examples)
    else:
        category = categories.load_category(load_settings(), members, name)
    threshold = category.thresholds.nominal if threshold is None else threshold
    preview = preview_head(connect_database(), model.name, category.head, threshold)
    flagged_count = len(preview.flagged)
    if as_json:
        for upload in preview.flagged[:limit]:
            print(json.dumps(asdict(upload)))
        print_stderr(preview.summarize())
        return
    print(preview.summarize())
    below = preview.uploads[flagged_count : flagged_count + UNFLAGGED_ROWS]
    for title, uploads in (("Flagged", preview.flagged[:limit]), ("Highest of the rest", below)):
        if uploads:
            print(f"{title}:")
        for each in uploads:
            external_id = escape_text(each.external_id or "")
            print(f"  {each.score:.2f}  {each.outcome:6}  {each.id}  {external_id}".rstrip())


@app.command("list")
def list_categories(as_json: JsonLines = False) -> None:
    """Show the active categories with their default thresholds."""
    from figleaf.core.categories import find_category_models

    sources = find_category_models(_list_active_models())
    for name, model in sources.items():
        spec, thresholds = model.categories[name], model.thresholds[name]
        if as_json:
            fields = {"name": name, "model": model.id, "thresholds": asdict(thresholds)}
            print(json.dumps(fields | spec.model_dump()))
        else:
            print(f"{name} ({model.id}): {thresholds.describe()}")
            print(f"    {escape_text(spec.describe())}")
    if not sources:
        print_notes("No category is active. For the built-in ones: figleaf models pull siglip2")


@app.command("remove")
def remove_category(name: Annotated[str, typer.Argument(help="A category.")]) -> None:
    """Remove a category, unless a policy has a threshold for it."""
    from figleaf.registry import categories

    categories.get_embedding_model(_list_active_models())
    print(f"Removed {name}. Active: {categories.remove_category(load_settings(), name)}")


@app.command("retrain")
def retrain_categories(
    names: Annotated[list[str] | None, typer.Argument(help="Default: every category.")] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Activate nothing.")] = False,
) -> None:
    """Refit categories to moderators' decisions. A new head is activated only if it is better."""
    from figleaf.core.categories import find_category_models
    from figleaf.evaluation import retraining
    from figleaf.evaluation.decisions import iter_reviewed_images
    from figleaf.registry import catalog, categories

    settings, members = load_settings(), _list_active_models()
    model, thresholds = categories.get_embedding_model(members), catalog.merge_thresholds(members)
    selected = names or find_category_models(members)
    current = {name: categories.load_category(settings, members, name) for name in selected}
    database = connect_database()
    labels = retraining.collect_labels(iter_reviewed_images(database), current, thresholds)
    for name, old in current.items():
        try:
            result = retraining.retrain_category(database, model.name, old, labels[name])
        except retraining.TooFewDecisionsError as error:
            print(f"{name}: unchanged: {error}.")
            continue
        _print_figures(name, result)
        if objection := result.after.find_objection(result.before):
            print(f"  Not activated: the new head {objection}.")
        elif dry_run:
            print("  The new head is better. Run this without --dry-run to activate it.")
        else:
            version = categories.replace_category(settings, name, old, result.category)
            print(f"  Activated: {version}")


def _list_active_models() -> list[ModelEntry]:
    from figleaf.registry import catalog

    return catalog.list_active(load_settings())


def _build_category(
    members: list[ModelEntry], prompts: list[str], negatives: list[str], directory: Path | None
) -> Category:
    """Return the category of `prompts`, `negatives` and the example images in `directory`."""
    from figleaf.core.manifest import CategorySpec
    from figleaf.registry.categories import Category, get_embedding_model
    from figleaf.registry.siglip.prompts import encode_prompts
    from figleaf.services.categories import DEFAULT_THRESHOLDS, build_prompt_head

    if not prompts and (negatives or not directory):
        raise FigleafError(
            "--negative needs a PROMPT to compete with"
            if negatives
            else "give a PROMPT that describes the images, such as 'a dog', or --examples DIR"
        )
    settings, model = load_settings(), get_embedding_model(members)
    spec = CategorySpec(prompts=tuple(prompts), negatives=tuple(negatives))
    head = (
        build_prompt_head(settings, model, prompts, negatives, encode_prompts) if prompts else None
    )
    if directory:
        from figleaf.training.categories.examples import build_example_head, embed_examples

        examples = embed_examples(settings, model, directory)
        head, scores = build_example_head(connect_database(), model.name, examples, head)
        spec = spec.model_copy(update={"example_count": len(examples)})
        flagged_count = (scores >= DEFAULT_THRESHOLDS.nominal).sum()
        print_stderr(f"Left out in turn, {flagged_count} of {len(scores)} examples are flagged.")
        if flagged_count < len(scores) / 2:
            print_notes("The examples have little in common. Add more of them, or a prompt.")
    assert head
    return Category(spec, DEFAULT_THRESHOLDS, head)


def _print_figures(name: str, result: Retraining) -> None:
    blocked_count, allowed_count = result.held_out_counts
    print(
        f"{name}: fitted on {result.category.spec.decision_count} decisions; "
        f"held out {blocked_count} blocked and {allowed_count} allowed images"
    )
    print(f"  {'':32}{'before':>8}{'after':>8}")
    for title, field, spec in (
        ("Held-out AUC", "auc", "8.3f"),
        ("Held-out blocked, flagged", "recall", "8.1%"),
        ("Held-out allowed, flagged", "false_positive_rate", "8.1%"),
        ("Other allowed uploads, flagged", "upload_flag_rate", "8.1%"),
    ):
        before, after = getattr(result.before, field), getattr(result.after, field)
        print(f"  {title:32}{before:{spec}}{after:{spec}}")
