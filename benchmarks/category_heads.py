"""The accuracy of a new category, from one prompt or from ten examples, in a new installation."""

from fnmatch import fnmatch

import numpy as np

from benchmarks.harness import print_table
from benchmarks.siglip import HOME, embed_directories, load_models
from figleaf.detectors.categories.heads import BACKGROUND_PROMPTS, Head, compute_sigmoid
from figleaf.detectors.embedding.prompts import get_logit_scale
from figleaf.registry.siglip.prompts import encode_prompts
from figleaf.services.categories import DEFAULT_THRESHOLDS, combine_prompts
from figleaf.settings import Settings
from figleaf.training.categories.background import build_background
from figleaf.training.categories.bundled import STRIDES
from figleaf.training.categories.fitting import fit_example_term
from figleaf.training.measures import estimate_auc

# The constants were chosen on other kinds, such as dogs, birds, cups, hammers, chess and tennis.
KINDS = {
    "a power drill": "categories/harmless/drill-*",
    "a pen": "categories/harmless/pen-*",
    "scissors": "categories/harmless/scissors-*",
    "a stapler": "categories/harmless/stapler-*",
    "baseball": "photos/sport/baseball-*",
    "cricket": "photos/sport/cricket-*",
    "fencing": "photos/sport/fencing-*",
    "football": "photos/sport/football-*",
    "ice hockey": "photos/sport/ice_hockey-*",
    "table tennis": "photos/sport/table_tennis-*",
}
MAX_PHOTOS = 25  # of each kind
EXAMPLE_COUNT = 10
DRAW_COUNT = 10


def run_benchmark(data):
    """Measure each kind against the ordinary test photos, and against the other kinds."""
    ordinary_directories = [f"photos/{name}" for name in STRIDES]
    directories = *ordinary_directories, "categories/harmless", "photos/sport"
    model, embeddings = load_models().embedding, embed_directories(data, directories)

    def select_first_views(pattern):
        return np.array([views[0] for path, views in embeddings.items() if fnmatch(path, pattern)])

    ordinary = np.vstack([select_first_views(f"{name}/*")[3::4] for name in ordinary_directories])
    photos = {kind: select_first_views(pattern)[:MAX_PHOTOS] for kind, pattern in KINDS.items()}
    vectors = encode_prompts(model, list(KINDS), Settings(home=HOME))
    background_prompts = np.load(model.directory / BACKGROUND_PROMPTS)
    logit_scale = get_logit_scale(model)
    background, random = build_background("siglip2", ordinary[:0]), np.random.default_rng(0)
    prompt_rows, example_rows = [], []
    for kind, vector in zip(KINDS, vectors, strict=True):
        others = np.vstack([rows for name, rows in photos.items() if name != kind])
        head = combine_prompts(vector[None], ordinary[:0], background_prompts, logit_scale)
        prompt_rows.append(measure_head(head, photos[kind], ordinary, others))
        draws = []
        for _ in range(DRAW_COUNT):
            examples, rest = np.split(random.permutation(photos[kind]), [EXAMPLE_COUNT])
            head = Head.from_example_term(fit_example_term(examples, background)[0])
            draws.append(measure_head(head, rest, ordinary, others))
        example_rows.append(np.mean(draws, axis=0))
    header = "Kind", "AUC", "AUC against the other kinds", "Caught", "Ordinary flagged"
    for title, rows in (("one prompt", prompt_rows), ("ten examples", example_rows)):
        labelled = zip([*KINDS, "mean"], [*rows, np.mean(rows, axis=0)], strict=True)
        cells = [
            (x, f"{a:.3f}", f"{b:.3f}", f"{c:.0%}", f"{d:.1%}") for x, (a, b, c, d) in labelled
        ]
        print_table(f"From {title}, against {len(ordinary)} ordinary photos", header, cells)


def measure_head(head, *photo_sets):
    """Return two AUCs, the recall and the false positive rate of `head`."""
    positives, ordinary, others = map(head.compute_logits, photo_sets)
    areas = [estimate_auc(positives, negatives).value for negatives in (ordinary, others)]
    threshold = DEFAULT_THRESHOLDS.review
    return *areas, *((compute_sigmoid(x) >= threshold).mean() for x in (positives, ordinary))
