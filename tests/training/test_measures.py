import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import norm
from sklearn.metrics import average_precision_score, roc_auc_score

from figleaf.training import measures

scores = st.lists(st.integers(0, 12).map(lambda n: n / 12), min_size=1, max_size=30)
fractions = st.integers(0, 100).map(lambda n: n / 100)


@given(scores, scores)
def test_the_areas_agree_with_scikit_learn(positives, negatives):
    labels, values = [1] * len(positives) + [0] * len(negatives), positives + negatives
    auc = measures.estimate_auc(positives, negatives)
    assert auc.value == pytest.approx(roc_auc_score(labels, values))
    assert 0 <= auc.low <= auc.value <= auc.high <= 1
    precision = measures.compute_curve(positives, negatives).average_precision
    assert precision == pytest.approx(average_precision_score(labels, values))


def test_curve_has_one_point_per_threshold_starting_at_zero_recall():
    curve = measures.compute_curve([0.9, 0.5, 0.5], [0.95, 0.5, 0.1, 0.1])
    assert curve.recall == pytest.approx([0, 0, 1 / 3, 1, 1])
    assert curve.false_positive_rate == pytest.approx([0, 0.25, 0.25, 0.5, 1])
    assert curve.precision == pytest.approx([0, 0, 0.5, 0.6, 3 / 7])


def test_auc_interval_has_95_percent_coverage():
    rng, true_auc = np.random.default_rng(0), norm.cdf(2 / 2**0.5)
    runs = [measures.estimate_auc(rng.normal(2, 1, 50), rng.normal(0, 1, 200)) for _ in range(600)]
    assert 0.92 < np.mean([run.low <= true_auc <= run.high for run in runs]) < 0.98


@pytest.mark.parametrize(("positive", "negative"), [(0.9, 0.1), (0.5, 0.5)])
def test_small_samples_give_a_wide_auc_interval(positive, negative):
    auc = measures.estimate_auc([positive] * 7, [negative] * 9)
    assert auc.high - auc.low > 0.3


@pytest.mark.parametrize(("count", "total"), [(0, 9), (3, 9), (9, 9), (180, 200)])
def test_proportion_has_wilson_interval(count, total):
    estimate = measures.estimate_proportion(count, total)
    # Wilson's bounds are the proportions at which the score statistic is exactly 1.96.
    assert estimate.low <= count / total <= estimate.high and estimate.low < estimate.high
    for bound in (estimate.low, estimate.high):
        expected = norm.ppf(0.975) ** 2 * bound * (1 - bound) / total
        assert (count / total - bound) ** 2 == pytest.approx(expected)


@given(scores, fractions.filter(bool))
def test_the_threshold_for_a_recall_is_the_highest_that_reaches_it(positives, recall):
    threshold = measures.find_recall_threshold(positives, recall)
    assert measures.estimate_flag_rate(positives, threshold).value >= recall
    assert measures.estimate_flag_rate(positives, threshold + 0.01).value < recall


@given(scores, fractions.filter(lambda fraction: fraction < 1))
def test_the_threshold_for_a_budget_is_the_lowest_within_it(negatives, budget):
    threshold = measures.find_budget_threshold(negatives, budget)
    assert measures.estimate_flag_rate(negatives, threshold).value <= budget
    assert measures.estimate_flag_rate(negatives, threshold - 0.01).value > budget
