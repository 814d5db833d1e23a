import re
from html import unescape

import pytest

from figleaf.core.limits import DEFAULT_LIMITS
from figleaf.core.policy import DEFAULT_POLICY
from figleaf.detectors.models import ModelSet
from figleaf.evaluation.images import evaluate_images
from figleaf.evaluation.measurement import Targets
from figleaf.evaluation.rendering import render_report
from figleaf.scanning.scanner import FileScanner
from figleaf.services.policy_file import read_policy
from figleaf.training.labels import read_labels
from tests.database.reviews import THRESHOLDS
from tests.scanning.commands import save_image
from tests.shapes import GREY


def test_pasted_policy_line_gives_the_predicted_review_load(tmp_path):
    root, models = tmp_path / "set", ModelSet.load_bundled()
    for index, name in enumerate(["shapes/a.png", "safe/b.png", "safe/c.png"]):
        save_image(root / name, size=(320, 240 + index))
    save_image(root / "safe/grey.png", GREY)

    def evaluate_policy(policy):
        scanner = FileScanner(models, DEFAULT_LIMITS, policy)
        return evaluate_images(read_labels(root), "set", scanner, Targets(), jobs=1)

    evaluation = evaluate_policy(DEFAULT_POLICY)
    sweep = evaluation.measurements[0].sweep
    lines = re.findall(
        r"scores\.bare_skin\.review = [^<\s]+", unescape(render_report(evaluation, {}))
    )
    assert len(lines) == len(sweep) > 100
    assert (sweep[0].review_load, sweep[-1].review_load, sweep[-1].abstention_load) == (
        1,
        0.25,
        0.25,
    )
    for index in (0, -1):
        (file := tmp_path / "pasted.toml").write_text(lines[index])
        labels = evaluate_policy(read_policy(file, THRESHOLDS)).labels
        review_count = sum(row.flagged + row.abstained for row in labels)
        assert review_count / 4 == pytest.approx(sweep[index].review_load)
