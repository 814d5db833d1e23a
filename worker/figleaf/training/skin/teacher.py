"""Labels photos for the segmenter, with a small head on DINOv2's patch features.

Only street fashion has part labels, and a segmenter fitted on those alone takes a bare torso for
clothes. A head that is fitted on the same labels does carry over to other photos.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import cv2
import numpy as np
from numpy.random import Generator
from scipy.special import softmax
from sklearn.decomposition import PCA

from figleaf.detectors.skin.convnet import ConvNet, Operation
from figleaf.detectors.skin.model import SkinModel
from figleaf.detectors.skin.segmenter import DESCRIPTOR_DEPTH
from figleaf.media.pixels import Floats, Rgb
from figleaf.runtime import parallel, terminal
from figleaf.training import convnet, edits
from figleaf.training.datasets import Photo
from figleaf.training.skin import dinov2
from figleaf.training.skin.crops import BACKGROUND, BODY, CLOTHES, FACE, UNKNOWN, Labels, Source
from figleaf.training.skin.dinov2 import Tokens

CLASSES = np.arange(BACKGROUND, CLOTHES + 1)
IS_SKIN = np.isin(CLASSES, (FACE, BODY))
CELL_COUNT = 2  # along each side of a patch; each cell gets its own probabilities
LAYOUT = (Operation.DENSE, 96), (Operation.DENSE, CELL_COUNT**2 * len(CLASSES))
STEP_COUNT, BATCH_SIZE, WEIGHT_DECAY = 1500, 256, 0.5
LAYER_DROPOUT = 0.2  # the probability of hiding one of DINOv2's output layers from the head
SKINLESS_SETS = ("nature", "food")  # teach the head what is background
UNCERTAIN_RANGE = (0.25, 0.55)  # probabilities of skin for which a pixel gets no label
EDGE_SIDE = 7  # nor does one with possible skin in such a square, since the teacher misses fingers
DESCRIPTOR_MEAN, DESCRIPTOR_STD = 2, 0.7  # keep the targets above the segmenter's ReLU
MAX_ZOOM = 2.5  # the labels are too coarse for more


def label_photos(
    figures: Sequence[Source], photos: Sequence[Photo], tfom: SkinModel, jobs: int | None
) -> list[Source]:
    """Return `photos` with the labels and descriptors of a teacher that is fitted on `figures`."""
    rng = np.random.default_rng(0)
    crops, crop_labels = zip(*(_crop_figure(figure, rng) for figure in figures), strict=True)
    tokens = compute_tokens(
        [*crops, *(x.pixels for x in photos)], dinov2.download_checkpoint(), jobs
    )
    examples, photo_tokens = list(zip(tokens, crop_labels, strict=False)), tokens[len(crops) :]
    for photo, each in zip(photos, photo_tokens, strict=True):
        if photo.kind in SKINLESS_SETS:
            examples.append((each[::2, ::2], np.full((1, 1), BACKGROUND, np.uint8)))
    head = Head(examples, rng)
    probabilities = [head.compute_probabilities(each) for each in photo_tokens]
    weights = map(partial(_weight_patches, tfom), photos, photo_tokens, probabilities, strict=True)
    descriptors = _compute_descriptors(photo_tokens, list(weights), rng)
    return [
        Source(photo.pixels, assign_labels(each, photo.pixels), MAX_ZOOM, 1, descriptor)
        for photo, each, descriptor in zip(photos, probabilities, descriptors, strict=True)
    ]


def compute_tokens(images: Sequence[Rgb], checkpoint: Path, jobs: int | None) -> list[Tokens]:
    results = parallel.map_in_processes(dinov2.Encoder(checkpoint).compute_tokens, images, jobs)
    return list(terminal.track_progress(results, "Labelling photos", len(images)))


class Head:
    """An MLP from a patch's tokens to its cells' classes, fitted on (tokens, labels) `examples`."""

    def __init__(self, examples: Sequence[tuple[Tokens, Labels]], rng: Generator) -> None:
        inputs = np.concatenate([tokens.reshape(-1, *tokens.shape[2:]) for tokens, _ in examples])
        targets = np.concatenate([_compute_class_fractions(*example) for example in examples])
        sample = inputs[::20].astype(np.float32)
        self._mean, self._std = sample.mean(axis=0), sample.std(axis=0)
        weights = 1 + 4 * targets[..., IS_SKIN].sum(axis=2, dtype=float).mean(axis=1)
        batches = rng.choice(len(inputs), (STEP_COUNT, BATCH_SIZE), p=weights / weights.sum())

        def iter_batches() -> Iterator[convnet.Batch]:
            for indices in batches:
                is_kept = rng.random((BATCH_SIZE, inputs.shape[1], 1)) > LAYER_DROPOUT
                rows = (inputs[indices] - self._mean) / self._std * is_kept / (1 - LAYER_DROPOUT)
                yield (
                    rows.reshape(1, 1, BATCH_SIZE, -1),
                    partial(_differentiate_loss, targets[indices]),
                )

        self._network: ConvNet = convnet.create_network(LAYOUT, self._mean.size, rng)
        convnet.fit_network(self._network, iter_batches(), STEP_COUNT, WEIGHT_DECAY)

    def compute_probabilities(self, tokens: Tokens) -> Floats:
        """Return the probabilities of CLASSES: (rows × CELL_COUNT, columns × CELL_COUNT, 5)."""
        inputs = ((tokens - self._mean) / self._std).reshape(1, *tokens.shape[:2], -1)
        logits = convnet.compute_batch_activations(self._network, inputs)[0][-1]
        return np.asarray(softmax(convnet.split_blocks(logits, CELL_COUNT)[0], axis=2), np.float32)


def _differentiate_loss(targets: Floats, activations: list[Floats]) -> dict[int, Floats]:
    logits = activations[-1]
    return {-1: (softmax(logits.reshape(targets.shape), axis=2) - targets).reshape(logits.shape)}


def _compute_class_fractions(tokens: Tokens, labels: Labels) -> Floats:
    """Return the area fractions of CLASSES in `labels`: (patches, CELL_COUNT², len(CLASSES))."""
    size = CELL_COUNT * tokens.shape[1], CELL_COUNT * tokens.shape[0]
    masks = ((labels == value).astype(np.float32) for value in CLASSES)
    cells = np.dstack([cv2.resize(mask, size, interpolation=cv2.INTER_AREA) for mask in masks])
    return convnet.merge_blocks(cells[None], CELL_COUNT).reshape(-1, CELL_COUNT**2, len(CLASSES))


def _crop_figure(figure: Source, rng: Generator) -> tuple[Rgb, Labels]:
    """Return the pixels and labels of `figure`, usually of a square around some of its skin."""
    pixels, labels = figure.pixels, figure.labels
    points = np.argwhere(np.isin(labels, (FACE, BODY) if rng.random() < 0.4 else BODY))
    if len(points) and rng.random() < 0.85:
        side = round(edits.sample_log_uniform(0.2, 1, rng) * min(labels.shape))
        corner = rng.choice(points) + rng.normal(-side / 2, 0.12 * side, 2)
        top, left = corner.clip(0, np.array(labels.shape) - side).astype(int)
        window = np.s_[top : top + side, left : left + side]
        pixels, labels = pixels[window], labels[window]
    if rng.random() < 0.3:
        pixels = (255 * (pixels / 255) ** rng.uniform(1, 1.9)).astype(np.uint8)
    turn_count = int(rng.choice([0, 1, 3], p=[0.85, 0.075, 0.075]))
    return np.rot90(pixels, turn_count).copy(), np.rot90(labels, turn_count).copy()


def assign_labels(probabilities: Floats, pixels: Rgb) -> Labels:
    """Return the label of each of `pixels`, or UNKNOWN where it is uncertain whether it is skin."""
    size = pixels.shape[1::-1]
    resized = np.dstack([cv2.resize(probabilities[..., i], size) for i in range(len(CLASSES))])
    skin, (low, high) = resized[..., IS_SKIN].sum(axis=2), UNCERTAIN_RANGE
    labels = CLASSES[(resized * ((skin[..., None] > low) == IS_SKIN)).argmax(axis=2)]
    may_be_skin = cv2.dilate((skin > low).view(np.uint8), np.ones((EDGE_SIDE, EDGE_SIDE), np.uint8))
    return np.where((may_be_skin > 0) & (skin < high), UNKNOWN, labels).astype(np.uint8)


def _weight_patches(tfom: SkinModel, photo: Photo, tokens: Tokens, probabilities: Floats) -> Floats:
    """Return how much each patch matters to the descriptors: skin, its look-alikes, and people."""
    person, skin = 1 - probabilities[..., 0], probabilities[..., IS_SKIN].sum(axis=2)
    planes = 0.05 + 0.3 * person + 2 * skin, tfom.compute_map(photo.pixels) / np.float32(255)
    first, second = (cv2.resize(x, tokens.shape[1::-1], None, 0, 0, cv2.INTER_AREA) for x in planes)
    return np.asarray(first + second, np.float32).ravel()


def _compute_descriptors(
    tokens: Sequence[Tokens], weights: Sequence[Floats], rng: Generator
) -> list[Floats]:
    """Return the principal components of the last layer of `tokens`, sampled by `weights`."""
    rows = [each[:, :, -1].reshape(-1, each.shape[-1]) for each in tokens]
    odds = np.concatenate(weights, dtype=float)
    sample = rng.choice(np.concatenate(rows), 60_000, p=odds / odds.sum()).astype(np.float32)
    pca = PCA(DESCRIPTOR_DEPTH, svd_solver="covariance_eigh").fit(sample)
    # Half whitening: the first components are both the most useful and the easiest to predict.
    scales = DESCRIPTOR_STD / (pca.explained_variance_ * pca.explained_variance_.mean()) ** 0.25
    return [
        (pca.transform(x.astype(np.float32)) * scales + DESCRIPTOR_MEAN).reshape(*y.shape[:2], -1)
        for x, y in zip(rows, tokens, strict=True)
    ]
