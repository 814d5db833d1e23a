"""Fits members' learners and combiners with scikit-learn, and converts them to plain arrays."""

import warnings
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from scipy.ndimage import gaussian_filter1d
from sklearn.cluster import KMeans
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from sklearn.naive_bayes import MultinomialNB
from sklearn.neural_network import MLPClassifier
from sklearn.svm import LinearSVC

from figleaf.detectors.skin.classifier import KNOTS, Combiner
from figleaf.detectors.skin.layers import Layers, sigmoid
from figleaf.detectors.skin.member import Learner
from figleaf.media.pixels import Floats

type Labels = NDArray[np.bool_]
type Weights = NDArray[np.float64]
type CombinerMethod = Literal["boosting", "vote"]

MLP_COUNT, HIDDEN_UNITS, MLP_SAMPLE_COUNT = 3, 24, 400_000  # units and samples are per MLP
CLUSTER_COUNT = 48

# Every fit here has a fixed number of iterations, and is meant to stop there.
warnings.filterwarnings("ignore", category=ConvergenceWarning)


def balance_weights(labels: Labels, weights: Weights) -> Weights:
    """Rescale `weights` so that both classes have the same total and the mean is 1."""
    totals = np.bincount(labels, weights, minlength=2)
    return np.asarray(weights / totals[labels.astype(int)] * len(weights) / 2)


def fit_learner(kind: Learner, rows: Floats, labels: Labels, weights: Weights, seed: int) -> Layers:
    """Fit a learner of `kind` on `rows`. Its one output rises with the evidence for a positive."""
    if labels.all() or not labels.any():  # for example, no negative image has a patch of skin
        return _to_layers(np.zeros((1, rows.shape[1])), np.array([4.0 if labels.any() else -4.0]))
    weights = balance_weights(labels, weights)
    if kind == "naive_bayes":
        log_probabilities = MultinomialNB().fit(rows, labels, weights).feature_log_prob_
        return _to_layers(np.diff(log_probabilities, axis=0), np.zeros(1))
    mean, std = rows.mean(axis=0), rows.std(axis=0) + 1e-3
    standardized = (rows - mean) / std
    if kind == "mlp":
        layers = _fit_mlps(standardized, labels, weights, seed)
    else:
        model = LinearSVC(C=0.002, dual=False) if kind == "svm" else LogisticRegression()
        model.fit(standardized, labels, weights)
        layers = _to_layers(model.coef_, model.intercept_)
    return fold_standardization(layers, mean, std)


def fold_standardization(layers: Layers, mean: Floats, std: Floats) -> Layers:
    """Convert `layers`, fitted on `(rows - mean) / std`, to layers that take `rows` directly."""
    weights = layers.weights[0] / std[:, None]
    bias = layers.biases[0] - mean @ weights
    return Layers((weights, *layers.weights[1:]), (bias, *layers.biases[1:]))


def fit_clusters(rows: Floats, seed: int) -> Layers:
    """Fit k-means on `rows`. There is one output per cluster, largest for the nearest centre."""
    centres = np.zeros((1, rows.shape[1]))
    if len(rows):
        sample = np.random.default_rng(seed).permutation(rows)[:10_000]
        model = KMeans(min(CLUSTER_COUNT, len(rows)), max_iter=20, random_state=seed)
        centres = model.fit(sample).cluster_centers_
    return _to_layers(centres, -np.square(centres).sum(axis=1) / 2)


def fit_calibration(values: Floats, labels: Labels, weights: Weights) -> tuple[float, float]:
    """Return the slope and intercept of Platt scaling, from held-out `values` to logits.

    Both are 0 if the slope would not be positive, so that calibration never inverts a ranking.
    """
    platt = fit_learner("logistic", values[:, None], labels, weights, seed=0)
    slope, intercept = platt.weights[0].item(), platt.biases[0].item()
    return (slope, intercept) if slope > 0 else (0.0, 0.0)


def rescale_output(layers: Layers, slope: float, intercept: float) -> Layers:
    """Return layers that compute `layers(rows) * slope + intercept`."""
    weights, biases = layers.weights[-1] * slope, layers.biases[-1] * slope + intercept
    return Layers((*layers.weights[:-1], weights), (*layers.biases[:-1], biases))


def _fit_mlps(rows: Floats, labels: Labels, weights: Weights, seed: int) -> Layers:
    """Fit `MLP_COUNT` MLPs, and return their mean as one wide MLP.

    Each is fitted on a fixed number of rows, sampled by `weights`, which bounds the training time.
    """
    rng = np.random.default_rng(seed)
    mlps = []
    for _ in range(MLP_COUNT):
        indices = rng.choice(len(rows), MLP_SAMPLE_COUNT, p=weights / weights.sum())
        mlp = MLPClassifier(
            (HIDDEN_UNITS,),
            "tanh",
            alpha=0.05,
            batch_size=256,
            learning_rate_init=0.006,
            shuffle=False,
            random_state=int(rng.integers(2**31)),
        )
        mlps.append(mlp.partial_fit(rows[indices], labels[indices], classes=[False, True]))
    hidden, output = zip(*(mlp.coefs_ for mlp in mlps), strict=True)
    hidden_bias, output_bias = zip(*(mlp.intercepts_ for mlp in mlps), strict=True)
    biases = np.hstack(hidden_bias), np.mean(output_bias, axis=0)
    return Layers((np.hstack(hidden), np.vstack(output) / MLP_COUNT), biases)


def _to_layers(coefficients: NDArray[Any], intercepts: NDArray[Any]) -> Layers:
    return Layers((coefficients.T.astype(np.float32),), (intercepts.astype(np.float32),))


def fit_combiner_curves(
    method: CombinerMethod, logits: Floats, labels: Labels, weights: Weights
) -> Combiner:
    """Fit a calibrated combiner on the members' held-out `logits`, shaped (members, examples)."""
    weights = balance_weights(labels, weights)
    curves = (_fit_boosting if method == "boosting" else _fit_vote)(logits, labels, weights)
    slope, intercept = fit_calibration(Combiner(curves)(logits), labels, weights)
    return Combiner((curves * slope + intercept / len(curves)).astype(np.float32))


def _fit_vote(logits: Floats, labels: Labels, weights: Weights) -> Floats:
    """Return the curves of Habis and Krsmanovic's weighted vote.

    A member's weight is the sum of the other members' error rates.
    """
    errors = np.average((logits > 0) != labels, axis=1, weights=weights)
    votes = errors.sum() - errors + 1e-6
    return np.outer(votes / votes.sum(), sigmoid(KNOTS)).astype(np.float32)


def _fit_boosting(logits: Floats, labels: Labels, weights: Weights) -> Floats:
    """Fit boosted stumps. Each reads one member, so their sum decomposes into a curve for each."""
    member_count = len(logits)
    stumps = HistGradientBoostingClassifier(
        max_iter=100,
        learning_rate=0.2,
        max_depth=1,
        min_samples_leaf=3,
        l2_regularization=1,
        max_bins=63,
        monotonic_cst=[1] * member_count,
        early_stopping=False,
        random_state=0,
    ).fit(logits.T, labels, weights)
    probes = np.kron(np.eye(member_count), KNOTS[:, None])
    steps = stumps.decision_function(probes).reshape(member_count, len(KNOTS))
    # Smoothing keeps a score from jumping when an image is re-encoded. The slope prevents ties.
    return np.asarray(gaussian_filter1d(steps, 2.5, mode="nearest") + 0.02 * KNOTS, np.float32)
