"""The classifier: one ensemble of the same members for each score."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Self
from zipfile import BadZipFile

import numpy as np

from figleaf.core.errors import FigleafError
from figleaf.detectors.models import WEIGHTS, Model
from figleaf.detectors.skin.features import SkinFeatures
from figleaf.detectors.skin.layers import Layers, sigmoid
from figleaf.detectors.skin.member import Member, load_member
from figleaf.media.pixels import Floats

KNOTS = np.linspace(-10, 10, 41, dtype=np.float32)  # the curves' abscissae, in member logits
NEUTRAL_LOGIT = 0.0  # a probability of 0.5


@dataclass(frozen=True)
class Combiner:
    """Combines member logits as a sum of increasing piecewise-linear curves, one per member.

    Both the weighted vote and boosted stumps reduce to this form, so they differ only in training.
    """

    curves: Floats  # (members, knots)

    def __post_init__(self) -> None:
        if self.curves.shape[1:] != KNOTS.shape:
            raise ValueError(f"its combiner's curves do not have {len(KNOTS)} knots")

    def __call__(self, logits: Floats) -> Floats:
        """Return the combined logits, shape (...), of the member `logits`, (members, ...)."""
        pairs = zip(logits, self.curves, strict=True)
        total = np.asarray(sum(np.interp(x, KNOTS, curve) for x, curve in pairs), np.float32)
        if np.isnan(total).any():  # NaN reaches no threshold, so the image would be allowed
            raise ValueError("a member's logit is not a number")
        return total


@dataclass(frozen=True)
class FittedMember:
    """A member with the parameters that were fitted for one score."""

    member: Member
    learner: Layers
    patch_model: Layers | None = None

    def compute_logit(self, observation: Floats | None) -> float:
        """Return the logit of `observation` for equal class priors; NEUTRAL_LOGIT if it is None."""
        if observation is None:
            return NEUTRAL_LOGIT
        return float(self.learner(self.member.build_inputs(observation, self.patch_model))[0])


@dataclass(frozen=True)
class Ensemble:
    """The fitted members and the combiner of one score."""

    members: dict[str, FittedMember]
    combiner: Combiner

    def compute_logits(self, observations: Mapping[str, Floats]) -> Floats:
        """Return each member's logit, shape (members,), from `observations` by member name."""
        logits = [self.members[name].compute_logit(observations.get(name)) for name in self.members]
        return np.array(logits, np.float32)

    def to_arrays(self, score: str) -> dict[str, Floats]:
        """Return the parameters of `score` under their keys in `weights.npz`."""
        arrays = {f"{score}.combiner": self.combiner.curves}
        for name, fitted in self.members.items():
            arrays |= fitted.learner.to_arrays(f"{score}.{name}")
            if fitted.patch_model:
                arrays |= fitted.patch_model.to_arrays(f"{score}.{name}.detector")
        return arrays

    @classmethod
    def from_arrays(
        cls, arrays: Mapping[str, Floats], score: str, members: dict[str, Member]
    ) -> Self:
        """Read the parameters that `to_arrays` stored for `score` and `members`."""
        fitted = {}
        for name, member in members.items():
            key = f"{score}.{name}"
            patches = Layers.from_arrays(arrays, f"{key}.detector") if member.patch_stage else None
            fitted[name] = FittedMember(member, Layers.from_arrays(arrays, key), patches)
        return cls(fitted, Combiner(arrays[f"{score}.combiner"]))


@dataclass(frozen=True)
class Classifier:
    """The ensembles of one model. They share their members, so each observes an image once."""

    members: dict[str, Member]
    ensembles: dict[str, Ensemble]  # by score
    needs_skin: bool = False

    @classmethod
    def load(cls, directory: Path) -> Self:
        """Load the classifier in `directory`. Raises FigleafError if it is invalid."""
        try:
            manifest = Model.read(directory)
            members = {name: load_member(name) for name in manifest.members}
            with np.load(directory / WEIGHTS) as arrays:
                names = manifest.thresholds
                ensembles = {name: Ensemble.from_arrays(arrays, name, members) for name in names}
            return cls(members, ensembles, manifest.needs_skin)
        except (OSError, ValueError, KeyError, EOFError, BadZipFile) as error:
            raise FigleafError(f"{directory} contains no valid classifier: {error}") from error

    def compute_scores(self, features: SkinFeatures) -> dict[str, float]:
        """Return each score's probability for `features`, calibrated for equal class priors."""
        if self.needs_skin and not features.regions:
            return dict.fromkeys(self.ensembles, 0.0)
        observations = collect_observations(self.members, features)
        return {
            score: float(sigmoid(ensemble.combiner(ensemble.compute_logits(observations))))
            for score, ensemble in self.ensembles.items()
        }

    def compute_member_scores(self, features: SkinFeatures) -> dict[str, dict[str, float]]:
        """Return each member's own probability for `features`, by score and member name."""
        observations = collect_observations(self.members, features)
        scores = {}
        for score, ensemble in self.ensembles.items():
            probabilities = sigmoid(ensemble.compute_logits(observations)).tolist()
            scores[score] = dict(zip(self.members, probabilities, strict=True))
        return scores


def collect_observations(members: Mapping[str, Member], image: SkinFeatures) -> dict[str, Floats]:
    """Return the observation of each of `members` that can observe `image`, by name."""
    names = (name for name, member in members.items() if member.can_observe(image))
    return {name: members[name].observe(image) for name in names}
