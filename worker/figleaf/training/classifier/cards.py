"""The metrics of a trained classifier, and its model card."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from figleaf.core.findings import Thresholds
from figleaf.detectors.models import Model
from figleaf.detectors.skin.layers import sigmoid
from figleaf.media.pixels import Floats
from figleaf.training.classifier.fitting import TrainingConfig
from figleaf.training.measures import Estimate, estimate_auc, estimate_flag_rate


@dataclass(frozen=True)
class ScoreMetrics:
    """One score's results on images that neither its members nor its combiner were fitted on."""

    score: str
    thresholds: Thresholds
    positive_logits: Floats
    negative_logits: Floats
    member_aucs: dict[str, Estimate]

    def format_rows(self) -> list[tuple[str, str]]:
        """Return the (label, value) rows that the terminal and the model card show."""
        positives, negatives = self.positive_logits, self.negative_logits
        review, block = self.thresholds.nominal, self.thresholds.block
        return [
            ("Held out", f"{len(positives):,} of the category, {len(negatives):,} harmless"),
            ("AUC", f"{estimate_auc(positives, negatives)}"),
            *((f"AUC of {name}", f"{auc}") for name, auc in self.member_aucs.items()),
            ("Review threshold", f"{review:g}"),
            ("Category caught there", f"{estimate_flag_rate(sigmoid(positives), review):.1%}"),
            ("Harmless flagged there", f"{estimate_flag_rate(sigmoid(negatives), review):.1%}"),
            ("Block threshold", f"{block:g}" if block else "none: not shown to be safe"),
        ]


def floor_threshold(threshold: float) -> float:
    """Round `threshold` down to three decimals, but not to 0, which would flag every image."""
    return max(math.floor(threshold * 1000), 1) / 1000


def format_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Return `header` and `rows` as a Markdown table."""
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))


def render_classifier_card(
    name: str, skin: Model, config: TrainingConfig, metrics: Sequence[ScoreMetrics], summary: str
) -> str:
    """Return the Markdown card of the classifier `name`. `summary` gives its image counts."""
    introduction = f"""\
# {name}

A Figleaf classifier, trained by `figleaf train classifier` with seed {config.seed}.

- Images: {summary}.
- Members: {", ".join(config.members)}. Combiner: {config.method}.
- Skin model: `{skin.id}`. Train again if that changes.

A score is a probability, calibrated for a category that is as common as harmless images. The
metrics come from held-out images, and the thresholds were chosen on those same images. They apply
only to similar uploads: confirm them on new images with `figleaf evaluate`."""
    sections = (
        f"## {result.score}\n\n{format_table(('', '95% intervals'), result.format_rows())}"
        for result in metrics
    )
    return "\n\n".join([introduction, *sections]) + "\n"
