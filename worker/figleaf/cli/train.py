"""`figleaf train`: fits classifiers, part detectors and skin models."""

import re
import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from figleaf.cli.common import (
    LABELS_HELP,
    JobCount,
    NegativeLabels,
    load_settings,
)
from figleaf.runtime.terminal import escape_text

if TYPE_CHECKING:
    from figleaf.detectors.models import Model

app = typer.Typer(help="Fit a model on your own images.")

DEFAULT_MEMBERS = "tfom_mlp,skin_shape,skin_texture,palette"
CROPS_HELP = "One directory of roughly square crops per part, and one named harmless for the rest."
MASKS_HELP = "Contains images/, masks/ (white is skin) and optionally no-skin/."
PARTS_HELP = "Add the `parts` member, with this model from `train parts`."
OUTPUT_HELP = "The directory to write the model to."

Output = Annotated[Path, typer.Option("--output", "-o", metavar="DIR", help=OUTPUT_HELP)]
Name = Annotated[
    str | None,
    typer.Option("--name", metavar="NAME", help="The model's name.", show_default="DIR's name"),
]
Seed = Annotated[
    int, typer.Option(min=0, max=2**32 - 1, metavar="N", help="The same seed gives the same model.")
]


@app.command("classifier")
def fit_classifier(
    source: Annotated[Path, typer.Argument(metavar="DIR|CSV", help=LABELS_HELP)],
    output: Output = Path("classifier"),
    name: Name = None,
    members: Annotated[
        str, typer.Option(metavar="A,B,…", help="The weak classifiers, or `all`.")
    ] = DEFAULT_MEMBERS,
    combiner: Annotated[
        Literal["boosting", "vote"], typer.Option(help="How their logits are combined.")
    ] = "boosting",
    parts: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help=PARTS_HELP, show_default="the bundled face detector"),
    ] = None,
    negative_labels: NegativeLabels = None,
    seed: Seed = 0,
    job_count: JobCount = None,
) -> None:
    """Fit a classifier, with a score for each of your categories."""
    from figleaf.detectors.models import BUNDLED
    from figleaf.detectors.skin.member import list_member_names, load_member
    from figleaf.detectors.skin.model import SkinModel
    from figleaf.registry import catalog
    from figleaf.training.classifier.categories import train_classifier
    from figleaf.training.classifier.fitting import TrainingConfig
    from figleaf.training.classifier.parts import load_part_detector
    from figleaf.training.labels import read_labels

    images = read_labels(source, negative_labels or ())
    names = re.findall(r"[^,\s]+", members.lower().replace("-", "_")) or [members]
    skin = catalog.load_active_models(load_settings()).skin
    if names == ["all"]:
        has_parts = SkinModel.load(skin.directory).network is not None
        names = [x for x in list_member_names() if has_parts or not load_member(x).reads_parts]
    elif parts:
        names.append("parts")
    loaded = {member: load_member(member) for member in names}
    detector = load_part_detector(parts or BUNDLED / "faces") if "parts" in loaded else None
    config = TrainingConfig(loaded, combiner, detector, seed, job_count)
    model, results = train_classifier(images, output, _resolve_name(name, output), skin, config)
    for result in results:
        print(result.score)
        for label, value in result.format_rows():
            print(f"  {label:<26}{value}")
    _print_usage(model, "figleaf models add")


@app.command("parts")
def fit_part_detector(
    source: Annotated[Path, typer.Argument(metavar="DIR", help=CROPS_HELP)],
    output: Output = Path("parts-model"),
    name: Name = None,
    negative_labels: NegativeLabels = None,
    seed: Seed = 0,
    job_count: JobCount = None,
) -> None:
    """Fit a part detector on image crops, for use in a classifier."""
    from figleaf.training.classifier.parts import train_part_detector
    from figleaf.training.labels import read_labels

    crops = read_labels(source, negative_labels or ())
    model, aucs = train_part_detector(crops, output, _resolve_name(name, output), seed, job_count)
    for part, auc in aucs.items():
        print(escape_text(f"{part}: AUC {auc} on held-out crops"))
    _print_usage(model, "figleaf train classifier DIR --parts")


@app.command("skin")
def fit_skin_model(
    source: Annotated[Path, typer.Argument(metavar="DIR", help=MASKS_HELP)],
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="DIR", help=OUTPUT_HELP, show_default="./NAME"),
    ] = None,
    name: Annotated[str, typer.Option(metavar="NAME", help="The model's name.")] = "my-skin",
    depth: Annotated[
        int, typer.Option(min=0, max=5, help="Sweeps of belief propagation; 0 is colour alone.")
    ] = 2,
    seed: Seed = 0,
    job_count: JobCount = None,
) -> None:
    """Fit a skin model on images with skin masks."""
    from figleaf.training.skin import dataset, training

    output = output or Path(name)
    examples = dataset.find_examples(source)
    trained = training.train_skin_model(
        examples, output, name, depth=depth, seed=seed, jobs=job_count
    )
    print(f"Fitted on {trained.training_image_count:,} images.")
    print(f"Skin found at 5% false positives, in {trained.held_out.pictures:,} images held out:")
    for label, value in training.summarize_evaluation(trained.held_out):
        print(f"  {label:<42}{value:>6}")
    _print_usage(trained.model, "figleaf models add")


@app.command("bundled")
def rebuild_bundled_models(
    data: Annotated[
        Path, typer.Argument(metavar="DATA", help="The data sets that the model cards describe.")
    ],
    output: Output = Path("bundled-models"),
    job_count: JobCount = None,
) -> None:
    """Rebuild the bundled models: skin, colour, faces and bare_skin, each in its own directory."""
    from figleaf.training.classifier.bundled import train_bundled_models

    for model in train_bundled_models(data, output, job_count):
        print(escape_text(f"Wrote {model.id} to {model.directory}."))


def _resolve_name(name: str | None, output: Path) -> str:
    """Return `name`, or if it is None the name of `output` with hyphens for whitespace."""
    return re.sub(r"\s+", "-", output.resolve().name) if name is None else name


def _print_usage(model: Model, next_command: str) -> None:
    print(escape_text(f"Wrote {model.id} to {model.directory}."))
    print(escape_text(f"To use it: {next_command} {shlex.quote(str(model.directory))}"))
