"""Fits an ensemble by stacking: the combiner is fitted on the members' held-out logits."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from numpy.typing import NDArray
from threadpoolctl import threadpool_limits

from figleaf.detectors.models import Model
from figleaf.detectors.skin import classifier
from figleaf.detectors.skin.classifier import NEUTRAL_LOGIT, Combiner, Ensemble, FittedMember
from figleaf.detectors.skin.features import SkinFeatures
from figleaf.detectors.skin.layers import Layers
from figleaf.detectors.skin.member import AREA_OFFSET, Member
from figleaf.media.pixels import Floats
from figleaf.runtime import parallel, terminal
from figleaf.training.classifier import encoder, learners
from figleaf.training.classifier.learners import CombinerMethod, Labels, Weights
from figleaf.training.duplicates import FOLD_COUNT

NEGATIVE_DONOR_ODDS = 0.03  # that a silhouette's colour logits are imputed from a negative
MAX_PATCHES = 200_000  # the sample size for a patch model

type Observations = dict[str, Floats]  # of one example, by member name


@dataclass(frozen=True)
class TrainingConfig:
    members: dict[str, Member]
    method: CombinerMethod = "boosting"
    parts: Layers | None = None  # the part detector, for the `parts` member
    seed: int = 0
    jobs: int | None = None

    def observe_members(self, features: SkinFeatures) -> Observations:
        """Return each member's observation of `features`.

        A part detector is already fitted, so its many windows are pooled here and not stored.
        """
        return {
            name: self.members[name].build_inputs(observation, self.get_pretrained_detector(name))
            for name, observation in classifier.collect_observations(self.members, features).items()
        }

    def get_manifest_fields(self, skin: Model) -> dict[str, object]:
        """Return the fields that a classifier fitted on the maps of `skin` adds to its manifest."""
        return {"members": list(self.members), "combiner": self.method, "skin": skin.id}

    def get_pretrained_detector(self, member_name: str) -> Layers | None:
        stage = self.members[member_name].patch_stage
        return self.parts if stage and stage.kind == "parts" else None

    def run_tasks[T, R](self, run: Callable[[T], R], tasks: Sequence[T], title: str) -> Iterable[R]:
        """Yield `run(task)` for each of `tasks` from `jobs` processes, with a progress bar."""
        results = parallel.map_in_processes(run, tasks, self.jobs)
        return terminal.track_progress(results, title, len(tasks))


@dataclass(frozen=True)
class Examples:
    """A training set. Augmented copies and near duplicates of an image must share its fold."""

    observations: Sequence[Observations]
    labels: Labels
    weights: Weights
    folds: NDArray[np.intp]


@dataclass(frozen=True)
class MemberLogits:
    """Each member's out-of-fold logit for each example."""

    values: dict[str, Floats]  # NaN where a member could not observe the example
    is_held_out: Labels  # the examples that have any logit


@dataclass(frozen=True)
class EnsembleFit:
    ensemble: Ensemble
    member_logits: MemberLogits
    logits: Floats  # out-of-fold for members and combiner; NaN if the example was not held out


def fit_ensemble(
    examples: Examples, config: TrainingConfig, *, single_split: bool = False
) -> EnsembleFit:
    """Fit the members and the combiner of `config` on `examples`.

    Each fold is held out in turn, and the returned members are fitted on all folds. With
    `single_split`, which suits large sets, the members are fitted once, on two folds.
    """
    members, member_logits = fit_members(examples, config, single_split=single_split)
    combiner, logits = fit_combiner(examples, member_logits, config.method)
    return EnsembleFit(Ensemble(members, combiner), member_logits, logits)


def fit_members(
    examples: Examples, config: TrainingConfig, *, single_split: bool = False
) -> tuple[dict[str, FittedMember], MemberLogits]:
    """Return the calibrated members of `config`, and their out-of-fold logits on `examples`."""
    splits = [(2, 3)] if single_split else [*((fold,) for fold in range(FOLD_COUNT)), ()]
    tasks = [(name, test_folds) for test_folds in splits for name in config.members]
    logits = {name: np.full(len(examples.labels), np.nan, np.float32) for name in config.members}
    members = {}
    with threadpool_limits(1):  # so that the result does not depend on the number of cores
        results = config.run_tasks(partial(_fit_member, examples, config), tasks, "Fitting")
        for (name, _), (member, test_logits) in zip(tasks, results, strict=True):
            members[name] = member  # the last split's fit is the final one
            logits[name][list(test_logits)] = list(test_logits.values())
    for name, member in members.items():
        mask = ~np.isnan(logits[name])
        labels, weights = examples.labels[mask], examples.weights[mask]
        slope, bias = learners.fit_calibration(logits[name][mask], labels, weights)
        members[name] = replace(
            member, learner=learners.rescale_output(member.learner, slope, bias)
        )
        logits[name] = logits[name] * slope + bias
    return members, MemberLogits(logits, np.isin(examples.folds, sum(splits, ())))


def fit_combiner(
    examples: Examples, member_logits: MemberLogits, method: CombinerMethod
) -> tuple[Combiner, Floats]:
    """Return the combiner, and each example's logit from a combiner fitted on the other folds."""
    is_held_out = member_logits.is_held_out
    inputs = np.stack(list(member_logits.values.values()))
    train_inputs = _impute_missing(inputs, examples)
    test_inputs = np.nan_to_num(inputs, nan=NEUTRAL_LOGIT)

    def fit_subset(mask: Labels) -> Combiner:
        labels, weights = examples.labels[mask], examples.weights[mask]
        return learners.fit_combiner_curves(method, train_inputs[:, mask], labels, weights)

    logits = np.full(len(is_held_out), np.nan, np.float32)
    with threadpool_limits(1):
        for fold in np.unique(examples.folds[is_held_out]):
            is_test = examples.folds == fold
            logits[is_test] = fit_subset(is_held_out & ~is_test)(test_inputs[:, is_test])
        return fit_subset(is_held_out), logits


def _impute_missing(logits: Floats, examples: Examples) -> Floats:
    """Fill each silhouette's missing colour `logits` from a random photo, usually a positive.

    Any constant would identify the silhouettes. The few that are filled from a negative teach the
    combiner that a body's shape is evidence even if the colour members disagree.
    """
    is_complete = ~np.isnan(logits).any(axis=0)
    labels, weights = examples.labels[is_complete], examples.weights[is_complete]
    odds = learners.balance_weights(labels, weights) * np.where(labels, 1, NEGATIVE_DONOR_ODDS)
    rng = np.random.default_rng(0)
    donors = rng.choice(np.flatnonzero(is_complete), is_complete.size, p=odds / odds.sum())
    return np.where(np.isnan(logits), logits[:, donors], logits)


def _fit_member(
    examples: Examples, config: TrainingConfig, task: tuple[str, tuple[int, ...]]
) -> tuple[FittedMember, dict[int, float]]:
    """Fit a member without the test folds of `task`. Also return its logits on them, by index."""
    name, test_folds = task
    member, pretrained = config.members[name], config.get_pretrained_detector(name)
    is_observed = np.array([name in observations for observations in examples.observations])
    is_test = np.isin(examples.folds, test_folds)
    train, test = (np.flatnonzero(is_observed & mask).tolist() for mask in (~is_test, is_test))
    inputs = [examples.observations[index][name] for index in train]
    labels, weights = examples.labels[train], examples.weights[train]
    patch_model = None
    if (stage := member.patch_stage) and not pretrained:
        patch_model = _fit_patch_model(stage.kind, inputs, labels, weights, config.seed)
    rows = np.stack([member.build_inputs(observation, patch_model) for observation in inputs])
    learner = learners.fit_learner(member.learner, rows, labels, weights, config.seed)
    fitted = FittedMember(member, learner, patch_model)
    logits = {index: fitted.compute_logit(examples.observations[index][name]) for index in test}
    return replace(fitted, patch_model=pretrained or patch_model), logits


def _fit_patch_model(
    kind: str, observations: Sequence[Floats], labels: Labels, weights: Weights, seed: int
) -> Layers:
    """Fit a model of `kind` on patches. Each has its image's label and a fraction of its weight."""
    if kind == "encoder":
        return encoder.fit_patch_encoder(observations, labels, weights, seed)
    step = sum(map(len, observations)) // MAX_PATCHES + 1
    samples = [rows[index % step :: step] for index, rows in enumerate(observations)]
    patches, counts = np.concatenate(samples), [len(rows) for rows in samples]
    if kind == "clusters":
        return learners.fit_clusters(patches[:, 1:], seed)
    # An image with very little skin is uninformative, so the offset withholds part of its weight.
    totals = np.array([rows[:, 0].sum() + AREA_OFFSET for rows in observations])
    weights = patches[:, 0] * np.repeat(weights / totals, counts)
    return learners.fit_learner("mlp", patches[:, 1:], np.repeat(labels, counts), weights, seed)
