"""Fits the linear terms of a category head."""

from dataclasses import replace

import numpy as np
from scipy.optimize import minimize

from figleaf.detectors.categories.heads import Floats, Head, compute_sigmoid
from figleaf.training.categories.background import Background

SHRINKAGE = 2.0  # added to each variance, as a multiple of their mean
SCREENING_SHRINKAGE = 20.0
# A component of the background is omitted from this fraction of the examples' median projection,
RESEMBLANCE_FRACTION = 0.7
MIN_RESEMBLANCE = 1.0  # if that is at least this many standard deviations.
# The score is 0.5 at this fraction of the way from the background's mean to the examples' median,
BOUNDARY_FRACTION = 0.65
MIN_BOUNDARY = 3.5  # but at least this many of the background's standard deviations from its mean.
BOUNDARY_LOGIT = 8.0  # the logit's increase from the background's mean to the boundary
DECISION_PENALTY = 20.0  # on the mean square of the decision term over the background
POSITIVE_WEIGHT = 2.0  # a miss costs more than a needless review


def fit_example_term(examples: Floats, background: Background) -> tuple[Floats, Floats]:
    """Return the linear discriminant of `examples` against `background`, with its bias last.

    Also return the logit of each example under a discriminant that was fitted without it.
    """
    # The background may contain the category itself, which would hide it from the discriminant.
    direction, distances = _fit_direction(examples, background, SCREENING_SHRINKAGE)
    projections = (background.centres - background.mean) @ direction
    limit = max(RESEMBLANCE_FRACTION * float(np.median(distances)), MIN_RESEMBLANCE)
    background = background.select_components(projections < limit)
    direction, distances = _fit_direction(examples, background, SHRINKAGE)
    boundary = max(BOUNDARY_FRACTION * float(np.median(distances)), MIN_BOUNDARY)
    weights = direction * BOUNDARY_LOGIT / boundary
    term = np.append(weights, -weights @ background.mean - BOUNDARY_LOGIT)
    return term, BOUNDARY_LOGIT * (distances / boundary - 1)


def fit_decision_term(
    head: Head, embeddings: Floats, labels: Floats, threshold: float, background: Background
) -> Head:
    """Return `head` with a decision term that is fitted to `labels` at the score `threshold`.

    This is a logistic regression on top of the other terms. Moderators see mostly flagged images,
    so the penalty keeps the term near zero on the images of `background`, which they do not see.
    """
    base = replace(head, decision_term=np.zeros_like(head.decision_term))
    offsets = base.compute_logits(embeddings) - np.log(threshold / (1 - threshold))
    # In these coordinates, the penalty is the squared length of the parameters.
    whitening = np.linalg.inv(np.linalg.cholesky(_regularize_covariance(background, SHRINKAGE)))
    inputs = np.column_stack([(embeddings - background.mean) @ whitening.T, np.ones(len(labels))])
    positive_fraction = labels.mean()
    weights = np.where(labels, POSITIVE_WEIGHT / positive_fraction, 1 / (1 - positive_fraction))

    def compute_loss(parameters: Floats) -> tuple[float, Floats]:
        logits = offsets + inputs @ parameters
        loss = weights @ (np.logaddexp(0, logits) - labels * logits)
        gradient = inputs.T @ (weights * (compute_sigmoid(logits) - labels))
        penalty_gradient = DECISION_PENALTY * parameters
        return loss + penalty_gradient @ parameters / 2, gradient + penalty_gradient

    fitted = minimize(compute_loss, np.zeros(inputs.shape[1]), jac=True, method="L-BFGS-B").x
    direction = whitening.T @ fitted[:-1]
    term = np.append(direction, fitted[-1] - direction @ background.mean)
    return replace(head, decision_term=term)


def _fit_direction(
    examples: Floats, background: Background, shrinkage: float
) -> tuple[Floats, Floats]:
    """Return a discriminant, in standard deviations of `background` from its mean.

    Also return the projection of each example on the discriminant of the other examples.
    """
    offsets = examples - background.mean
    whitened = np.linalg.solve(_regularize_covariance(background, shrinkage), offsets.T).T
    total = whitened.sum(axis=0)
    directions = np.vstack([total, total - whitened])
    variances = ((directions @ background.covariance) * directions).sum(axis=1)
    directions /= np.sqrt(np.maximum(variances, 1e-12))[:, None]
    return directions[0], (directions[1:] * offsets).sum(axis=1)


def _regularize_covariance(background: Background, shrinkage: float) -> Floats:
    covariance = background.covariance
    variance = shrinkage * float(covariance.diagonal().mean())
    return np.asarray(covariance + variance * np.eye(len(covariance)))
