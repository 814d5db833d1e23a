"""Runs `figleaf evaluate` on images or masks: measures, prints the results and writes a report."""

import json
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path

from figleaf.core.errors import FigleafError
from figleaf.detectors.models import MANIFEST, Model
from figleaf.detectors.skin.model import SkinModel
from figleaf.evaluation import rendering
from figleaf.evaluation.images import evaluate_images, render_skin_maps
from figleaf.evaluation.measurement import Targets
from figleaf.evaluation.results import Evaluation
from figleaf.evaluation.skin import SkinResults
from figleaf.registry.catalog import BUNDLED_STACK
from figleaf.runtime.paths import write_output_file
from figleaf.runtime.terminal import print_stderr
from figleaf.scanning.scanner import FileScanner
from figleaf.training.labels import LabelledImage
from figleaf.training.skin.dataset import find_examples
from figleaf.training.skin.evaluation import evaluate_skin_model


@dataclass(frozen=True)
class OutputOptions:
    as_json: bool
    report: Path | None
    maps: bool  # include the skin maps of the worst misclassified images in the report

    def __post_init__(self) -> None:
        if self.maps and not self.report:
            raise FigleafError("--maps adds skin maps to the report, so it needs --report FILE")
        if self.report and self.report.suffix.lower() not in (".html", ".htm"):
            raise FigleafError("the name after --report must end in .html")


def run_image_evaluation(
    images: Sequence[LabelledImage],
    source: str,
    scanner: FileScanner,
    targets: Targets,
    output: OutputOptions,
    jobs: int | None,
) -> None:
    """Evaluate the models of `scanner` on `images`. `source` names the images in headings."""
    results = evaluate_images(images, source, scanner, targets, jobs)
    names = {image.name for m in results.measurements for image in m.misses + m.false_alarms}
    misclassified = [image for image in images if output.maps and image.name in names]
    skin_maps = render_skin_maps(misclassified, scanner, jobs)
    render = partial(rendering.render_report, skin_maps=skin_maps)
    _write_results(results, rendering.print_summary, render, output)


def check_skin_model(model_option: str, skin: Model) -> None:
    """Raise `FigleafError` unless `model_option`, the value of --model, selected `skin`."""
    if Path(model_option, MANIFEST).is_file():
        is_skin = Model.read(Path(model_option)).kind == "skin"
    else:
        names = BUNDLED_STACK, skin.name.lower(), skin.id.lower()
        is_skin = model_option.lower().removesuffix("/") in names
    if not is_skin:
        raise FigleafError(f"masks evaluate only a skin model; --model {model_option} is not one")


def run_skin_evaluation(source: Path, skin: Model, output: OutputOptions, jobs: int | None) -> None:
    """Evaluate the model `skin` on the images and masks in the directory `source`."""
    evaluation = evaluate_skin_model(SkinModel.load(skin.directory), find_examples(source), jobs)
    results = SkinResults(str(source), [skin.id], evaluation)
    _write_results(results, rendering.print_skin_summary, rendering.render_skin_report, output)


def _write_results[T: (Evaluation, SkinResults)](
    results: T, summarize: Callable[[T], None], render: Callable[[T], str], output: OutputOptions
) -> None:
    """Print `results` as JSON or with `summarize`, and write the report that `render` returns."""
    try:
        if output.as_json:
            print(json.dumps(asdict(results)), flush=True)
        else:
            summarize(results)
    finally:  # a closed pipe must not lose the report, nor an unwritable report the summary
        if output.report:
            write_output_file(output.report, render(results).encode())
    if output.report:
        print_stderr(f"The report is in {output.report}.")
    elif not output.as_json:
        print_stderr("For curves and details, add --report FILE.html.")
