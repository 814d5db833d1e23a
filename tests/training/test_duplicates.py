import cv2
import numpy as np

from figleaf.media.stream import decode_first_view
from figleaf.training import duplicates
from figleaf.training.datasets import list_photos


def group_images(images):
    return duplicates.group_duplicates(
        np.array([duplicates.compute_fingerprint(image) for image in images])
    )


def test_resized_compressed_mirrored_brightened_and_cropped_copies_are_grouped(data):
    images = []
    for path in list_photos(data, "everyday")[:20]:
        photo = decode_first_view(path.read_bytes())
        compressed = cv2.imdecode(cv2.imencode(".jpg", photo, [cv2.IMWRITE_JPEG_QUALITY, 20])[1], 1)
        small, bright = (
            cv2.resize(photo, None, fx=0.4, fy=0.4),
            cv2.convertScaleAbs(photo, alpha=1.1),
        )
        images += [photo, compressed, small, bright, photo[:, ::-1], photo[4:-4, 6:-6]]
    groups = group_images(images).reshape(20, 6)
    assert (groups == groups[:, :1]).all() and len(set(groups[:, 0])) == 20


def test_portraits_in_one_pose_do_not_all_count_as_copies(data):
    groups = group_images(
        decode_first_view(path.read_bytes()) for path in list_photos(data, "portraits")
    )
    assert len(set(groups)) > 0.8 * len(groups)


def test_a_chain_of_copies_is_one_group_across_blocks(monkeypatch):
    monkeypatch.setattr(duplicates, "BLOCK_SIZE", 2)
    angles = np.array([0, 1.2, 0.4, 3, 0.8])
    fingerprints = np.zeros((5, 64), np.float32)
    fingerprints[:, 2], fingerprints[:, 4] = np.cos(angles), np.sin(angles)
    groups = duplicates.group_duplicates(fingerprints)
    assert (groups == groups[0]).tolist() == [True, True, True, False, True]


def test_folds_keep_groups_together_and_are_stratified():
    group = np.arange(120) // 3
    strata = np.where(group < 8, "rare", "common")
    folds = duplicates.assign_folds(group, strata, seed=1)
    assert (folds.reshape(40, 3) == folds[::3, None]).all()
    assert np.bincount(folds[strata == "rare"]).tolist() == [6, 6, 6, 6]
    assert not np.array_equal(folds, duplicates.assign_folds(group, strata, seed=2))
