"""Draws the skin map, regions, scores and features of one image, for `figleaf explain`."""

import io
import math
import textwrap
import warnings
from dataclasses import dataclass
from typing import Self

import matplotlib
import numpy as np
from matplotlib import patches, patheffects
from matplotlib.axes import Axes
from matplotlib.colors import to_rgba_array
from matplotlib.figure import Figure
from numpy.typing import NDArray

from figleaf.core.findings import Findings
from figleaf.core.policy import Policy
from figleaf.core.score_ranking import rank_scores
from figleaf.core.views import WHOLE
from figleaf.media.pixels import Rgb, SkinMap
from figleaf.pipeline import Moderation
from figleaf.runtime.terminal import escape_text
from figleaf.scanning.scanner import MemberScores, ScanResult, extract_member_scores

INK, MUTED, TRACK, PANEL = "#1c2321", "#68716d", "#e6e9e7", "#141a22"
OUTCOME_COLOURS = {"allow": "#2b7a4b", "review": "#b96a00", "block": "#b3261e"}
ELLIPSE_STYLES = {"global": ("#5ec8ff", "all regions"), "local": ("#ff7ab8", "largest region")}
REGION_COLOURS = [PANEL, "#f6e3c5", "#8d8577"]  # none, the largest, the others

# In inches, measured from the top left.
WIDTH, MARGIN, GAP, LINE_HEIGHT, SCORE_HEIGHT = 12.0, 0.5, 0.25, 0.26, 0.95
SCORE_COLUMNS = 3  # of the scores that have no bar
COLUMN_WIDTH = (WIDTH - 2 * MARGIN - 2 * GAP) / 3


@dataclass(frozen=True)
class ViewLayers:
    """The output of each stage of the skin detector, for the decision's primary view."""

    pixels: Rgb
    skin_map: SkinMap
    regions: NDArray[np.int32]
    members: MemberScores

    @classmethod
    def from_moderation(cls, moderation: Moderation) -> Self:
        features = moderation.get_skin_features(moderation.verdict.decision.view)
        regions = features.regions.to_label_image()
        return cls(features.colours, features.skin_map, regions, extract_member_scores(moderation))


def draw_explanation(
    result: ScanResult, findings: Findings, policy: Policy, *, show_image: bool
) -> bytes:
    """Return a PNG that explains `result`, whose `extract` must be a `ViewLayers`."""
    layers: ViewLayers = result.extract
    panel_count = 3 if show_image else 2
    width = (WIDTH - 2 * MARGIN - (panel_count - 1) * GAP) / panel_count
    height = width * min(max(layers.pixels.shape[0] / layers.pixels.shape[1], 0.4), 1.15)
    details = (escape_text(reason.detail) for reason in result.decision.reasons)
    reasons = [line for detail in details for line in textwrap.wrap(detail, 125)]
    reasons = reasons or ["No score is at or above a threshold."]
    top = 1.5 + LINE_HEIGHT * len(reasons)
    scores_top = top + height + 0.85
    prominent, others = rank_scores(findings, policy.resolve_rules(findings.thresholds))
    line_count = sum(len(layers.members.get(name, {})) for name in prominent)
    line_count += math.ceil(len(others) / SCORE_COLUMNS)
    scores_height = SCORE_HEIGHT * len(prominent) + LINE_HEIGHT * line_count
    bottom = scores_top + max(scores_height, LINE_HEIGHT * len(findings.features))

    # Names must not be parsed as TeX, and may contain glyphs that the font lacks.
    style = matplotlib.rc_context({"text.parse_math": False, "text.usetex": False})
    with style, warnings.catch_warnings(action="ignore", category=UserWarning):
        canvas = _Canvas(bottom + 1.0)
        _draw_heading(canvas, result, findings, reasons)
        offsets = (MARGIN + index * (width + GAP) for index in range(panel_count))
        panels = [canvas.add_panel(left, top, width, height) for left in offsets]
        if show_image:
            title = "Image" if findings.view == WHOLE else f"Image: {findings.view.label}"
            _draw_image(panels[0], layers.pixels, title)
        _draw_skin_map(canvas, panels[-2], layers.skin_map)
        _draw_regions(canvas, panels[-1], layers.regions, findings)
        _draw_scores(canvas, scores_top, findings, policy, layers.members)
        _draw_features(canvas, scores_top, findings)
        provenance = f"{', '.join(findings.models)}  ·  policy {policy.id}"
        canvas.draw_text(MARGIN, bottom + 0.65, escape_text(provenance), 8.5, MUTED)
        buffer = io.BytesIO()
        canvas.figure.savefig(buffer, format="png", dpi=130, facecolor="white")
    return buffer.getvalue()


class _Canvas:
    """A figure that is laid out in inches from its top left corner."""

    def __init__(self, height: float) -> None:
        self.figure = Figure((WIDTH, height))
        self.height = height
        self.page = self.figure.add_axes((0, 0, 1, 1), xlim=(0, WIDTH), ylim=(height, 0))
        self.page.set_axis_off()

    def draw_text(
        self, x: float, y: float, text: str, size: float = 10, color: str = INK, **style: str
    ) -> None:
        self.page.text(x, y, text, {"size": size, "color": color, "va": "center"} | style)

    def draw_box(self, x: float, y: float, width: float, height: float, colour: str) -> None:
        self.page.add_patch(patches.Rectangle((x, y), width, height, color=colour, linewidth=0))

    def add_panel(self, x: float, y: float, width: float, height: float) -> Axes:
        bottom = 1 - (y + height) / self.height
        axes = self.figure.add_axes((x / WIDTH, bottom, width / WIDTH, height / self.height))
        axes.set_axis_off()
        axes.set_anchor("SW")
        return axes

    def get_legend_origin(self, axes: Axes) -> tuple[float, float]:
        """Return the position, in inches, at which the legend below `axes` starts."""
        bounds = axes.get_position()
        return bounds.x0 * WIDTH, (1 - bounds.y0) * self.height + 0.2


def _draw_heading(
    canvas: _Canvas, result: ScanResult, findings: Findings, reasons: list[str]
) -> None:
    outcome, image = result.decision.outcome, findings.image
    canvas.draw_box(MARGIN, 0.38, 1.25, 0.5, OUTCOME_COLOURS[outcome])
    canvas.draw_text(MARGIN + 0.625, 0.64, outcome, 15, "white", ha="center", weight="bold")
    name = escape_text(result.file.path.name)
    name = name if len(name) < 64 else f"{name[:40]}…{name[-20:]}"
    canvas.draw_text(2, 0.51, name, 14, weight="bold")
    canvas.draw_text(2, 0.79, f"{image.format}, {image.width:,} × {image.height:,}", 9.5, MUTED)
    for index, line in enumerate(reasons):
        canvas.draw_text(MARGIN, 1.17 + LINE_HEIGHT * index, line, 10.5)


def _draw_image(axes: Axes, pixels: NDArray[np.generic], title: str) -> None:
    axes.imshow(pixels)
    axes.set_title(escape_text(title), loc="left", size=10.5, weight="bold", color=INK)


def _draw_skin_map(canvas: _Canvas, axes: Axes, skin_map: SkinMap) -> None:
    colours = matplotlib.colormaps["magma"]
    _draw_image(axes, colours(skin_map), "Skin map")
    x, y = canvas.get_legend_origin(axes)
    canvas.draw_text(x, y, "Probability of skin:  0", 8.5, MUTED)
    canvas.add_panel(x + 1.35, y - 0.05, 1.2, 0.1).imshow([range(256)], cmap=colours, aspect="auto")
    canvas.draw_text(x + 2.62, y, "1", 8.5, MUTED)


def _draw_regions(
    canvas: _Canvas, axes: Axes, regions: NDArray[np.int32], findings: Findings
) -> None:
    count = int(regions.max())
    title = f"{count or 'No'} region{'' if count == 1 else 's'} of skin"
    _draw_image(axes, to_rgba_array(REGION_COLOURS)[np.minimum(regions, 2)], title)
    axes.set_autoscale_on(False)
    x, y = canvas.get_legend_origin(axes)
    for name, ellipse in findings.ellipses.items():
        colour, label = ELLIPSE_STYLES[name]
        patch = patches.Ellipse(
            (ellipse.x, ellipse.y),
            2 * ellipse.semi_major,
            2 * ellipse.semi_minor,
            angle=math.degrees(ellipse.angle),
            fill=False,
            edgecolor=colour,
            linewidth=2.2,
            linestyle="-" if name == "global" else "--",  # they coincide for one region
            path_effects=[patheffects.withStroke(linewidth=3.6, foreground=PANEL)],
        )
        axes.add_patch(patch)
        canvas.draw_box(x, y - 0.02, 0.25, 0.04, colour)
        canvas.draw_text(x + 0.35, y, f"{name.capitalize()} ellipse: {label}", 8.5, MUTED)
        y += 0.2


def _draw_scores(
    canvas: _Canvas, top: float, findings: Findings, policy: Policy, members: MemberScores
) -> None:
    canvas.draw_text(MARGIN, top, "Scores", 10.5, weight="bold")
    left, length, y = MARGIN, 2 * COLUMN_WIDTH, top + 0.55
    rules, scores = policy.resolve_rules(findings.thresholds), findings.scores
    prominent, others = rank_scores(findings, rules)
    for name in prominent:
        rule, score = rules[name], scores.get(name)
        thresholds = rule.thresholds
        canvas.draw_text(left, y - 0.17, escape_text(name))
        canvas.draw_box(left, y, length, 0.18, TRACK)
        if score is None:
            canvas.draw_text(left + length, y - 0.17, "not computed", color=MUTED, ha="right")
        else:
            colour = OUTCOME_COLOURS[rule.classify(score)] if thresholds else MUTED
            canvas.draw_box(left, y, length * score, 0.18, colour)
            canvas.draw_text(left + length, y - 0.17, f"{score:.2f}", 12, ha="right", weight="bold")
        for threshold in thresholds.values():
            canvas.draw_box(left + length * threshold - 0.01, y - 0.04, 0.02, 0.26, INK)
        legend = ", ".join(f"{outcome} from {value:g}" for outcome, value in thresholds.items())
        canvas.draw_text(left, y + 0.35, legend or "no threshold in this policy", 8.5, MUTED)
        for member, value in members.get(name, {}).items():
            canvas.draw_text(left + 0.2, y + 0.62, member, 9.5, MUTED)
            canvas.draw_box(left + 2, y + 0.58, length - 2.6, 0.08, TRACK)
            canvas.draw_box(left + 2, y + 0.58, (length - 2.6) * value, 0.08, MUTED)
            canvas.draw_text(left + length, y + 0.62, f"{value:.2f}", 9.5, ha="right")
            y += LINE_HEIGHT
        y += SCORE_HEIGHT
    for index, name in enumerate(others):
        row, column = divmod(index, SCORE_COLUMNS)
        text = f"{scores[name]:.2f}" if name in scores else "–"
        x, line_y = left + column * length / SCORE_COLUMNS, y - 0.17 + LINE_HEIGHT * row
        canvas.draw_text(x, line_y, text, 9.5)
        canvas.draw_text(x + 0.4, line_y, name if len(name) <= 24 else f"{name[:23]}…", 9.5, MUTED)


def _draw_features(canvas: _Canvas, top: float, findings: Findings) -> None:
    left = WIDTH - MARGIN - COLUMN_WIDTH
    canvas.draw_text(left, top, "Features", 10.5, weight="bold")
    for index, (name, value) in enumerate(findings.features.items()):
        y = top + 0.38 + LINE_HEIGHT * index
        canvas.draw_text(left, y, name, 9.5, MUTED)
        canvas.draw_text(WIDTH - MARGIN, y, f"{value:.2f}".removesuffix(".00"), 9.5, ha="right")
        canvas.draw_box(left, y + LINE_HEIGHT / 2, WIDTH - MARGIN - left, 0.008, TRACK)
