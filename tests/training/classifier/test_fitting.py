import numpy as np
import pytest
from sklearn.naive_bayes import MultinomialNB

from figleaf.detectors.skin.classifier import KNOTS
from figleaf.detectors.skin.layers import sigmoid
from figleaf.detectors.skin.member import Member
from figleaf.training import measures
from figleaf.training.classifier import fitting, learners
from figleaf.training.classifier.learners import fit_combiner_curves

all_methods = pytest.mark.parametrize("method", ["boosting", "vote"])


def make_examples(strengths, count=1200, width=1):
    """Return `count` examples, 25% positive, with one noisy feature for each of `strengths`."""
    rng = np.random.default_rng(0)
    labels = np.arange(count) < count // 4
    observations = [
        {
            name: np.float32(rng.normal(strength * label, 1, width))
            for name, strength in strengths.items()
        }
        for label in labels
    ]
    return fitting.Examples(observations, labels, np.ones(count), np.arange(count) % 4)


def fit_logistic_ensemble(examples, method="boosting", **options):
    members = {name: Member(None, "logistic") for name in examples.observations[-1]}
    return fitting.fit_ensemble(
        examples, fitting.TrainingConfig(members, method, jobs=1), **options
    )


def compute_auc(values, labels):
    return measures.estimate_auc(values[labels], values[~labels]).value


@all_methods
def test_ensemble_outperforms_its_best_member_and_is_calibrated(method):
    examples = make_examples({"a": 1.5, "b": 1.2, "c": 1.0})
    result = fit_logistic_ensemble(examples, method)
    best = max(
        compute_auc(logits, examples.labels) for logits in result.member_logits.values.values()
    )
    assert compute_auc(result.logits, examples.labels) > best + 0.04
    scores, weights = (
        sigmoid(result.logits),
        learners.balance_weights(examples.labels, examples.weights),
    )
    for mask in (scores < 0.2, abs(scores - 0.5) < 0.3, scores > 0.8):
        predicted, observed = (
            np.average(values[mask], weights=weights[mask]) for values in (scores, examples.labels)
        )
        assert predicted == pytest.approx(observed, abs=0.05)


def test_overfitted_noise_has_chance_level_held_out_auc():
    examples = make_examples({"noise": 0}, count=240, width=200)
    assert compute_auc(fit_logistic_ensemble(examples).logits, examples.labels) < 0.62


def test_single_split_holds_out_two_folds():
    examples = make_examples({"a": 2})
    assert np.array_equal(
        np.isfinite(fit_logistic_ensemble(examples, single_split=True).logits), examples.folds >= 2
    )


def test_missing_colour_logits_do_not_leak_the_label():
    examples = make_examples({"shape": 0, "colour": 0})
    for observation in examples.observations[:200]:
        del observation["colour"]
    assert compute_auc(fit_logistic_ensemble(examples).logits, examples.labels) < 0.6


def test_vote_weights_each_member_by_the_other_members_errors():
    labels = np.arange(100) % 2 == 0
    logits = np.float32([np.where(labels ^ (np.arange(100) < n), 5, -5) for n in (10, 20, 30)])
    spans = np.ptp(fit_combiner_curves("vote", logits, labels, np.ones(100)).curves, axis=1)
    assert spans / spans.sum() == pytest.approx([50 / 120, 40 / 120, 30 / 120], abs=1e-4)


@all_methods
def test_combiner_curves_are_monotonic_and_smooth(method):
    curves = fit_logistic_ensemble(
        make_examples({"a": 2, "b": 0.5}), method
    ).ensemble.combiner.curves
    slopes = np.diff(curves) / np.diff(KNOTS)
    assert slopes.min() >= 0 and slopes.max() < 2


def test_naive_bayes_layers_match_scikit_learn_logits():
    counts = np.float32(np.random.default_rng(0).poisson(2, (40, 6)))
    labels = np.arange(40) % 2 == 0
    expected = np.diff(MultinomialNB().fit(counts, labels).predict_log_proba(counts))
    layers = learners.fit_learner("naive_bayes", counts, labels, np.ones(40), 0)
    assert layers(counts) == pytest.approx(expected, abs=1e-4)


def test_mlp_layers_separate_nonlinear_classes_at_any_input_scale():
    points = np.float32(np.random.default_rng(0).normal(size=(400, 2)))
    labels = np.hypot(*points.T) < 1.2
    rows = points * np.float32([1000, 0.1]) + 50
    layers = learners.fit_learner("mlp", rows, labels, np.ones(400), 0)
    assert compute_auc(layers(rows)[:, 0], labels) > 0.97


def test_largest_cluster_output_is_the_nearest_centre():
    rows = np.float32(np.random.default_rng(0).normal(size=(300, 3)))
    clusters = learners.fit_clusters(rows, 0)
    distances = np.linalg.norm(rows[:, None] - clusters.weights[0].T, axis=2)
    assert np.array_equal(clusters(rows).argmax(axis=1), distances.argmin(axis=1))
