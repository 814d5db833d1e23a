"""Recall and false positives of the built-in categories, and their thresholds."""

import numpy as np
from scipy.special import expit

from benchmarks.harness import print_table
from benchmarks.siglip import embed_directories, load_models
from figleaf.detectors.categories.heads import load_heads
from figleaf.detectors.embedding.prompts import load_built_in_categories

MEASURED = ("firearms", "knives", "alcohol", "smoking", "drugs", "gambling")
ORDINARY = tuple(f"photos/{name}" for name in ("everyday", "nature", "portraits", "food", "sport"))
LOOK_ALIKES, BOXING = "categories/harmless", "photos/boxing"
DIRECTORIES = (*ORDINARY, LOOK_ALIKES, BOXING, *(f"categories/{name}" for name in MEASURED))
FOLD_COUNT = 5
FALSE_POSITIVE_RATE = 0.003  # on the training folds
MIN_THRESHOLD = 0.3
MIN_UNMEASURED_THRESHOLD = 0.5  # nothing shows that a lower one would catch more


class ImageSets:
    """The embeddings of every file's views, with masks over the files."""

    def __init__(self, embeddings):
        self.paths = np.array(list(embeddings))
        self.views = np.concatenate(list(embeddings.values()))
        self.starts = np.cumsum([0, *map(len, embeddings.values())])[:-1]
        directories = [path.rpartition("/")[0] for path in embeddings]
        self.indices = np.array([i - directories.index(x) for i, x in enumerate(directories)])
        self.is_test_only = self.select("photos/") & (self.indices % 4 == 3)

    def select(self, *prefixes):
        return np.array([path.startswith(prefixes) for path in self.paths])

    def compute_logits(self, head):
        """Return each file's highest logit over its views."""
        return np.maximum.reduceat(head.compute_logits(self.views), self.starts)


def choose_threshold(negative_scores, minimum):
    """Return the lowest threshold from `minimum` on that keeps `FALSE_POSITIVE_RATE`."""
    quantile = np.quantile(negative_scores, 1 - FALSE_POSITIVE_RATE, method="higher")
    return max(minimum, np.floor(quantile * 100 + 1) / 100)


def compute_held_out_flags(sets, scores, is_negative, minimum):
    """Return whether each file is flagged at a threshold that was chosen without its fold."""
    folds, is_training = sets.indices % FOLD_COUNT, is_negative & ~sets.is_test_only
    thresholds = [
        choose_threshold(scores[is_training & (folds != k)], minimum) for k in range(FOLD_COUNT)
    ]
    return scores >= np.array(thresholds)[folds]


def format_rate(is_flagged):
    if not len(is_flagged):
        return "unmeasured"
    return f"{is_flagged.mean():.1%} ({is_flagged.sum()} of {len(is_flagged):,})"


def report_built_in(sets, heads):
    is_ordinary, is_boxing = sets.select(*ORDINARY), sets.select(BOXING)
    is_negative = is_ordinary | sets.select(LOOK_ALIKES)
    by_default, by_strict = np.zeros((2, len(sets.paths)), bool)
    rows, flagged_rows = [], []
    for category in load_built_in_categories().categories:
        name, levels = category.name, category.thresholds
        scores = expit(sets.compute_logits(heads[name]))
        minimum = MIN_THRESHOLD if name in MEASURED else MIN_UNMEASURED_THRESHOLD
        held_out = compute_held_out_flags(sets, scores, is_negative, minimum)
        shipped = scores >= levels.review
        is_positive = sets.select(f"categories/{name}/")
        chosen = choose_threshold(scores[is_negative & ~sets.is_test_only], minimum)
        rates = held_out[is_positive], held_out[is_negative], held_out[sets.select(LOOK_ALIKES)]
        rates += shipped[is_positive], shipped[is_negative], shipped[is_boxing]
        rows.append([name, f"{chosen:.2f}", levels.review, *map(format_rate, rates)])
        flagged_rows.append([name, " ".join(sets.paths[shipped & is_negative])])
        by_default |= shipped & category.is_reviewed_by_default
        by_strict |= scores >= levels.strict
    header = (
        "Category|Chosen threshold|Shipped|Caught, held out|Negatives, held out"
        "|Look-alikes, held out|Caught, shipped|Negatives, shipped|Boxing, shipped"
    )
    print_table("Built-in categories", header.split("|"), rows)
    print_table("Flagged negatives", ["Category", "Files"], flagged_rows)
    masks = {"ordinary": is_ordinary, **{x: sets.select(x) for x in (*ORDINARY, BOXING)}}
    rows = [[x, format_rate(by_default[m]), format_rate(by_strict[m])] for x, m in masks.items()]
    print_table("Flagged by any category", ["Photos", "default", "strict"], rows)


def run_benchmark(data):
    sets, model = ImageSets(embed_directories(data, DIRECTORIES)), load_models().embedding
    report_built_in(sets, load_heads(dict.fromkeys(model.thresholds, model)))
