"""The results of evaluating a skin model pixel by pixel, and their tables."""

from dataclasses import dataclass

from figleaf.evaluation.tables import Table
from figleaf.training.skin.evaluation import FALSE_POSITIVE_RATE, Roc, SkinEvaluation


@dataclass(frozen=True)
class SkinResults:
    """`figleaf evaluate --json` prints these fields, so their names are public."""

    source: str
    models: list[str]
    skin: SkinEvaluation

    @property
    def curves(self) -> dict[str, Roc]:
        """The ROC curves of the model and its ablations, by title."""
        skin = self.skin
        fine = {} if skin.tfom == skin.model else {"Without its coarse scale": skin.tfom}
        return {"This model": skin.model, **fine, "Each pixel's colour alone": skin.per_pixel}

    def format_caption(self) -> str:
        return (
            f"The pixels of {self.skin.pictures:,} images, pooled. Each map is thresholded at the "
            f"lowest grey level with at most {FALSE_POSITIVE_RATE:.0%} false positives."
        )

    def build_method_table(self) -> Table:
        """Return one row for each of `curves`, and one for the Fleck–Forsyth baseline."""
        rule, rows = self.skin.fleck_forsyth, []
        for name, roc in self.curves.items():
            rate = roc.false_positives[256 - roc.level]
            rows.append((name, f"{roc.found:.1%}", f"{rate:.1%}", str(roc.level), f"{roc.auc:.3f}"))
        last = "Fleck–Forsyth rule", f"{rule.found:.1%}", f"{rule.false_positives:.1%}", "-", "-"
        return Table(("", "Skin found", "False positives", "Grey level", "AUC"), [*rows, last])

    def build_tone_table(self) -> Table:
        """Return each skin tone's recall, and its difference from the overall recall."""
        rows = []
        for tone in self.skin.tones:
            recall, baseline = f"{tone.found:.1%}", f"{tone.found_per_pixel:.1%}"
            difference = f"{100 * (tone.found - self.skin.model.found):+.1f}"
            rows.append((tone.name, f"{tone.pictures:,}", recall, difference, baseline))
        return Table(("Tone", "Images", "Skin found", "Points from overall", "Per pixel"), rows)
