"""`figleaf models`: installation and activation of models."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from figleaf.cli.common import JsonLines, load_settings, print_notes
from figleaf.core.errors import FigleafError

if TYPE_CHECKING:
    from figleaf.core.manifest import ModelEntry
    from figleaf.detectors.onnx_classifier.preset import Preset
    from figleaf.registry.changes import ActiveSetChange

app = typer.Typer(help="Install models, and choose the active ones.")

PRESET_HELP = "A preset's name (see `list`), or your own preset's TOML file."


@app.command("pull")
def pull_models(
    presets: Annotated[
        list[str] | None, typer.Argument(help=f"{PRESET_HELP} Default: the recommended one.")
    ] = None,
    source_directory: Annotated[
        Path | None,
        typer.Option(
            "--from",
            exists=True,
            file_okay=False,
            help="A directory with the hub's files, to install without a download.",
        ),
    ] = None,
) -> None:
    """Download models from the Hugging Face hub, validate them and activate them."""
    from figleaf.detectors.onnx_classifier.preset import RECOMMENDED
    from figleaf.registry import pulling

    names = presets or [RECOMMENDED]
    change, notes, errors = pulling.pull_presets(load_settings(), names, source_directory)
    if change:
        _print_change(change)
    print_notes(*notes)
    if errors:
        for other in errors[1:]:
            errors[0].add_note(f"figleaf: {other}")
        raise errors[0]


@app.command("add")
def add_model(
    path: Annotated[
        Path, typer.Argument(exists=True, help="An ONNX file, or a directory from `train`.")
    ],
    preset: Annotated[str | None, typer.Option(help=f"For an ONNX file. {PRESET_HELP}")] = None,
) -> None:
    """Install a local model, validate it and activate it."""
    from figleaf.detectors.onnx_classifier.preset import find_preset
    from figleaf.registry import changes, directories, packing

    if path.is_dir():
        if preset:
            raise FigleafError(
                f"{path} is a directory; with --preset, name the ONNX file itself, "
                "or use `figleaf models pull PRESET --from DIR`"
            )
        _print_change(changes.add_model(load_settings(), packing.pack_trained_model(path)))
        return
    graph = directories.read_file(path, packing.MAX_GRAPH_BYTES)
    _add_network(graph, find_preset(preset) if preset else packing.find_pinning_preset(graph))


@app.command("use")
def use_models(
    names: Annotated[
        list[str],
        typer.Argument(help="Names or ids. `bundled` deactivates every model not named."),
    ],
) -> None:
    """Activate installed models, replacing any that compute the same scores."""
    from figleaf.registry import changes

    _print_change(changes.use_models(load_settings(), names))


@app.command("remove")
def remove_model(name: Annotated[str, typer.Argument(help="A name or an id.")]) -> None:
    """Delete a model that is not active."""
    from figleaf.registry import changes

    print(f"Removed {changes.remove_model(load_settings(), name).id}.")


@app.command("list")
def list_models(as_json: JsonLines = False) -> None:
    """Show the installed models with their thresholds, and the presets."""
    from figleaf.detectors.onnx_classifier.preset import RECOMMENDED, load_bundled_presets
    from figleaf.registry import catalog
    from figleaf.registry.siglip.preset import load_embedding_preset

    installed = catalog.list_installed(load_settings())
    active = catalog.select_active(installed)
    inactive = [entry for entry in (*catalog.list_bundled(), *installed) if entry not in active]
    if as_json:
        for entry in (*active, *inactive):
            fields = entry.model_dump(include={"kind", "name", "thresholds"})
            print(json.dumps({"id": entry.id, "active": entry in active, **fields}))
        return
    _print_models("Active", active)
    _print_models("Not active", inactive)
    print("Presets:")
    embedding = load_embedding_preset()
    descriptions = {name: preset.description for name, preset in load_bundled_presets().items()}
    for name, description in (descriptions | {embedding.name: embedding.description}).items():
        print(f"  {name} (recommended)" if name == RECOMMENDED else f"  {name}")
        print(f"      {description}")
    print_notes(*catalog.list_warnings(active))


def _add_network(graph: bytes, preset: Preset) -> None:
    from figleaf.registry import changes, packing

    files, notes = packing.pack_network(graph, preset)
    _print_change(changes.add_model(load_settings(), files))
    print_notes(*notes)


def _print_change(change: ActiveSetChange) -> None:
    """Print the active and the deactivated models of `change`, and warn of lost scores."""
    from figleaf.registry import catalog

    active_ids = {entry.id for entry in change.after}
    deactivated = [entry for entry in change.before if entry.id not in active_ids]
    _print_models("Active", change.after)
    _print_models("No longer active", deactivated)
    active_scores = {score for entry in change.after for score in entry.score_names}
    lost_scores = {score for entry in deactivated for score in entry.score_names} - active_scores
    if lost_scores:
        print_notes(f"No model scores {', '.join(sorted(lost_scores))} any more.")
    print_notes(*catalog.list_warnings(change.after))


def _print_models(title: str, entries: list[ModelEntry]) -> None:
    from figleaf.registry import catalog

    if entries:
        print(f"{title}:")
    for entry in entries:
        print(f"  {entry.id} ({entry.kind}{'' if entry.files else ', bundled'})")
        for score, thresholds in catalog.merge_thresholds([entry]).items():
            print(f"      {score}: {thresholds.describe()}")
        if entry.removed:
            print(f"      removes {', '.join(entry.removed)}")
