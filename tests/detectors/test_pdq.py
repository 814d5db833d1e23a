import numpy as np
import pdqhash
import pytest
from PIL import Image, ImageEnhance, ImageOps

from benchmarks.lists import COPIES, compute_distance, compute_reference_hash, open_upright
from figleaf.core.hashes import Fingerprint, HashSet
from figleaf.detectors import pdq
from figleaf.media.pixels import reduce_image
from tests.hashing import compute_fingerprint, compute_pdq, create_skinless_image, encode_file


@pytest.fixture(scope="module")
def everyday(data):
    files = [path.read_bytes() for path in sorted((data / "photos" / "everyday").iterdir())]
    return [(open_upright(item), compute_fingerprint(item)) for item in files]


def test_hashes_agree_with_the_reference_implementation(everyday):
    distances = [
        compute_distance(
            fingerprint.get_upright_hash("whole").value, compute_reference_hash(image).value
        )
        for image, fingerprint in everyday
    ]
    assert np.median(distances) <= 10
    assert np.mean(np.array(distances) <= 31) >= 0.99


@pytest.mark.parametrize(
    "copy", ["Recompressed at quality 50", "Halved", "Mirrored", "Turned left", "Turned right"]
)
def test_a_listed_photo_is_matched_in_its_copies(everyday, copy):
    listed = HashSet(fingerprint.get_upright_hash("whole") for _, fingerprint in everyday)
    matches = [
        (listed.match(None, compute_fingerprint(COPIES[copy](image))), fingerprint)
        for image, fingerprint in everyday[3::4]
    ]
    assert (
        np.mean(
            [
                bool(m and m.listed == fingerprint.get_upright_hash("whole"))
                for m, fingerprint in matches
            ]
        )
        >= 0.95
    )


def test_no_photo_matches_another(everyday):
    hashes = [fingerprint.get_upright_hash("whole") for _, fingerprint in everyday]
    for index, (_, fingerprint) in enumerate(everyday):
        assert HashSet(hashes[:index] + hashes[index + 1 :]).match(None, fingerprint) is None


def test_the_eight_hashes_are_those_of_the_eight_orientations():
    image = create_skinless_image(1, (250, 190))
    hashes = pdq.hash_view(np.asarray(image)).regions
    orientations = [image, *map(image.transpose, Image.Transpose)]
    upright_hashes = {pdq.hash_view(np.asarray(item)).regions[:32] for item in orientations}
    assert {hashes[index : index + 32] for index in range(0, 256, 32)} == upright_hashes
    assert len(upright_hashes) == 8


@pytest.mark.parametrize("contrast", [0.05, 0.1, 0.2, 0.3, 1])
def test_quality_follows_the_reference(contrast):
    pixels = np.asarray(
        ImageEnhance.Contrast(create_skinless_image(2, (640, 480))).enhance(contrast)
    )
    assert pdq.compute_quality(pdq.sample_luminance(reduce_image(pixels))) == pytest.approx(
        pdqhash.compute(pixels)[1], abs=5
    )


def create_stripes():
    line = np.arange(256) // 32 % 2 * 255
    return Image.fromarray(np.tile(line.astype(np.uint8), (200, 1)))


@pytest.mark.parametrize(
    "image",
    [
        Image.new("RGB", (300, 200), "white"),
        Image.linear_gradient("L"),
        ImageEnhance.Contrast(create_skinless_image(3)).enhance(0.05),
        create_stripes(),
        create_skinless_image(3, (4, 200)),
        create_skinless_image(3, (1, 1)),
    ],
    ids=["flat", "gradient", "faint", "stripes", "sliver", "dot"],
)
def test_featureless_image_has_no_hash(image):
    assert pdq.hash_view(reduce_image(np.asarray(image.convert("RGB")))) is None


def test_listed_image_is_matched_in_a_border_and_in_a_late_frame():
    listed = HashSet([compute_pdq(encode_file(create_skinless_image(4)))])
    frames = [create_skinless_image(5), create_skinless_image(6), create_skinless_image(4)]
    animation = encode_file(
        frames[0], "WEBP", save_all=True, append_images=frames[1:], duration=500
    )
    bordered = encode_file(ImageOps.expand(create_skinless_image(4), 120, "white"), "JPEG")
    assert listed.match(None, compute_fingerprint(bordered))
    assert listed.match(None, compute_fingerprint(animation)).view_label == "frame 3"


def test_fingerprint_round_trips_through_bytes():
    stored = Fingerprint({"whole": bytes(256), "frame 2": bytes(range(256))})
    assert Fingerprint.from_bytes(stored.to_bytes()) == stored
    assert Fingerprint.from_bytes(None) == Fingerprint({})
    bordered = compute_fingerprint(encode_file(ImageOps.expand(create_skinless_image(4), 9)))
    restored = Fingerprint.from_bytes(bordered.to_bytes())
    assert restored.views == bordered.views
    assert [grid.levels for grid in restored.grids["whole"]] == [
        grid.levels for grid in bordered.grids["whole"]
    ]


def test_fingerprint_in_the_released_format_is_read_and_listed():
    stored = Fingerprint.from_bytes(b"whole\0" + bytes(256) + b"frame 2\0" + bytes(range(256)))
    assert stored == Fingerprint({"whole": bytes(256), "frame 2": bytes(range(256))})
    assert stored.build_entries(stored.views) == stored.get_upright_hashes()
