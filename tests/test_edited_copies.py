"""The block list against bars, captions, negatives, crops and tilts, for every way of listing."""

import io
from contextlib import closing

import pytest
from PIL import Image, ImageDraw, ImageOps
from typer.testing import CliRunner

from benchmarks.edits import BAR_EDITS, GEOMETRIC_EDITS, add_caption, crop_sides
from benchmarks.lists import compute_reference_hash, copy_with_edit, encode_jpeg, open_upright
from figleaf.cli.main import app
from figleaf.core.hashes import HashSet
from figleaf.database import holds
from figleaf.services.submissions import Submission
from figleaf.settings import load_settings
from figleaf.tasks.worker_process import WorkerProcess
from tests.database.reviews import Moderator
from tests.database.rows import read_record
from tests.hashing import (
    compute_fingerprint,
    compute_pdq,
    compute_sha256,
    create_skinless_image,
    encode_file,
)

IMAGE = create_skinless_image(1)
ORIGINAL = encode_file(IMAGE)
CROPPED = encode_jpeg(crop_sides(IMAGE, [0.05] * 4))
IN_BARS = copy_with_edit(ImageOps.invert(IMAGE), add_caption, 1)


def build_entry(data):
    return compute_fingerprint(data).build_entries(["whole"])[0]


def run_lists(*arguments):
    return CliRunner().invoke(app, ["lists", *map(str, arguments)], catch_exceptions=False).stdout


@pytest.fixture(scope="module")
def photos(data):
    paths = sorted((data / "photos" / "everyday").iterdir())[3::8]
    return [open_upright(path.read_bytes()) for path in paths]


@pytest.fixture(scope="module")
def entries(photos):
    return [build_entry(encode_jpeg(photo)) for photo in photos]


@pytest.fixture
def moderate_upload(database, intake, notifier):
    def moderate_upload(data):
        (accepted,) = intake.accept([Submission(io.BytesIO(data))], "live")
        worker.drain()
        return read_record(database, accepted.id)

    with closing(WorkerProcess(load_settings(), "test", notifier)) as worker:
        yield moderate_upload


@pytest.mark.parametrize("name", BAR_EDITS | GEOMETRIC_EDITS)
def test_edited_photo_matches_its_own_entry_and_no_other(photos, entries, name):
    edit, hash_set = (BAR_EDITS | GEOMETRIC_EDITS)[name], HashSet(entries)
    match_count = 0
    for seed, (photo, entry) in enumerate(zip(photos, entries, strict=True)):
        if match := hash_set.match(None, compute_fingerprint(copy_with_edit(photo, edit, seed))):
            assert match.listed == entry
            match_count += 1
    assert match_count >= (0.95 if name in BAR_EDITS else 0.8) * len(photos)


def test_photo_listed_in_bars_matches_without_them_and_no_other_photo_in_them_does(photos):
    copies = [copy_with_edit(photo, add_caption, 5) for photo in photos]
    hash_set = HashSet(map(build_entry, copies[:10]))
    assert all(hash_set.match(None, compute_fingerprint(encode_jpeg(x))) for x in photos[:10])
    assert not any(hash_set.match(None, compute_fingerprint(copy)) for copy in copies[10:])


def test_nested_bars_of_different_colours_are_removed():
    page = ImageOps.expand(ImageOps.expand(IMAGE, (0, 20, 0, 0), "white"), 12, "red")
    assert HashSet([compute_pdq(ORIGINAL)]).match(None, compute_fingerprint(encode_jpeg(page)))


def test_image_whose_own_edge_has_the_colour_of_the_bar_is_matched():
    image = IMAGE.copy()
    ImageDraw.Draw(image).rectangle((0, 0, 320, 30), "white")
    page = ImageOps.expand(image, (0, 15, 0, 0), "white")
    hash_set = HashSet([build_entry(encode_file(image))])
    assert hash_set.match(None, compute_fingerprint(encode_jpeg(page)))


def test_flat_colour_in_bars_does_not_match_a_listed_image_in_the_same_bars():
    pages = (ImageOps.expand(x, 40) for x in (IMAGE, Image.new("RGB", IMAGE.size, "teal")))
    listed, flat = map(encode_jpeg, pages)
    assert HashSet([build_entry(listed)]).match(None, compute_fingerprint(flat)) is None


@pytest.mark.parametrize("method", ["file", "record", "moderator", "escalation"])
def test_every_way_of_listing_blocks_edited_copies(database, moderate_upload, tmp_path, method):
    record = moderate_upload(ORIGINAL)
    assert record.outcome == "allow"  # so it has neither an original nor a preview
    (tmp_path / "a.png").write_bytes(ORIGINAL)
    item = tmp_path / "a.png" if method == "file" else record.id
    if method == "moderator":
        Moderator(database, "ada").decide(record, "block", block_list=True)
    elif method == "escalation":
        Moderator(database, "ada").decide(record, "escalate")
    else:
        run_lists("add", "block", item)

    tilted = copy_with_edit(IMAGE, GEOMETRIC_EDITS["Tilted by 3°"], 0)
    for copy in map(moderate_upload, (CROPPED, tilted, IN_BARS)):
        assert copy.outcome == "block"
        assert str(compute_pdq(ORIGINAL)) in copy.reasons[0].detail
        with database.read() as connection:
            assert holds.HoldMatcher(connection).matches_record(copy) == (method == "escalation")
    assert run_lists("export", "block") == f"{compute_sha256(ORIGINAL)}\n{compute_pdq(ORIGINAL)}\n"
    if method in ("file", "record"):
        run_lists("remove", "block", item)
        assert moderate_upload(CROPPED).outcome == "allow"


def test_imported_hash_survives_bars_and_gains_crops_from_its_file(moderate_upload, tmp_path):
    run_lists("add", "block", compute_reference_hash(IMAGE))
    assert moderate_upload(IN_BARS).outcome == "block"
    run_lists("add", "block", compute_pdq(ORIGINAL))
    assert moderate_upload(CROPPED).outcome == "allow"
    (tmp_path / "a.png").write_bytes(ORIGINAL)
    run_lists("add", "block", tmp_path / "a.png")
    assert moderate_upload(CROPPED).outcome == "block"
