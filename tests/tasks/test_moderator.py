"""Hash lists, policies and the result cache, through a `WorkerProcess` on real databases."""

import hashlib
import io
from contextlib import closing

import pytest
from PIL import Image, ImageOps

from figleaf.cli.scan import load_scanner
from figleaf.core import hashes
from figleaf.core.limits import Limits
from figleaf.core.policy import Policy
from figleaf.database import list_entries, policies, records
from figleaf.database.tables import previews, skin_maps
from figleaf.detectors.loading import compute_decoder_version
from figleaf.media import files
from figleaf.media.stream import ViewStream
from figleaf.services import hash_lists
from figleaf.services.review import listing
from figleaf.services.submissions import Submission
from figleaf.settings import load_settings
from figleaf.tasks.worker_process import WorkerProcess
from tests.database.rows import enqueue_images, read_record
from tests.hashing import (
    compute_fingerprint,
    compute_pdq,
    compute_sha256,
    create_skinless_image,
    encode_file,
)
from tests.media.images import measure_distance
from tests.registry import networks
from tests.shapes import GREY, create_png

IMAGE = encode_file(create_skinless_image(1))


@pytest.fixture
def worker(database, notifier):
    with closing(WorkerProcess(load_settings(), "test", notifier)) as worker:
        yield worker


@pytest.fixture
def moderate_upload(database, intake, worker):
    def moderate_upload(data, policy="default"):
        (accepted,) = intake.accept([Submission(io.BytesIO(data), policy=policy)], "live")
        worker.drain()
        return read_record(database, accepted.id)

    return moderate_upload


@pytest.fixture
def count_decodes(monkeypatch):
    """A function that returns how many times its argument was decoded."""
    calls, iterate = [], ViewStream.__iter__

    def count_call(self):
        calls.append(hashlib.sha256(self._data).digest())
        return iterate(self)

    monkeypatch.setattr(ViewStream, "__iter__", count_call)
    return lambda data: calls.count(hashlib.sha256(data).digest())


def store_policy(database, name, **definition):
    with database.write() as connection:
        policies.store_policy(connection, Policy(name, **definition))


def read_thumbnails(database, record):
    with database.read() as connection:
        return [records.get_thumbnail(connection, table, record) for table in (skin_maps, previews)]


def test_the_worker_and_scan_give_the_same_verdicts(database, moderate_upload, tmp_path):
    store_policy(database, "sensitive", scores={"bare_skin": {"review": 0.0}})
    hash_lists.import_hashes(database, "block", [compute_pdq(IMAGE), compute_sha256(b"junk")])
    hash_lists.import_hashes(
        database, "allow", [compute_sha256(create_png(GREY)), compute_sha256(b"more junk")]
    )
    expected = {
        encode_file(ImageOps.mirror(create_skinless_image(1)), "JPEG"): ("block", "block_list"),
        hashes.TEST_IMAGE_PATH.read_bytes(): ("block", "test_picture"),
        b"junk": ("block", "block_list"),
        create_png(GREY): ("allow", "allow_list"),
        encode_file(create_skinless_image(2)): ("review", "bare_skin"),
    }
    paths = [tmp_path / f"{number}.png" for number in range(len(expected))]
    for path, data in zip(paths, expected, strict=True):
        path.write_bytes(data)
    scanned = list(load_scanner("sensitive").scan_files(files.walk_paths(paths), 1))
    for scan_result, (data, verdict) in zip(scanned, expected.items(), strict=True):
        stored = moderate_upload(data, "sensitive")
        assert (stored.outcome, stored.reasons[0].code) == verdict
        assert (stored.outcome, stored.reasons) == (
            scan_result.decision.outcome,
            scan_result.decision.reasons,
        )
    assert moderate_upload(b"more junk").outcome == "error"


def test_uploads_that_name_no_policy_follow_the_stored_default(database, moderate_upload):
    assert moderate_upload(IMAGE).policy == "default@1"
    store_policy(database, "default", scores={"bare_skin": {"review": 0.0}})
    changed = moderate_upload(IMAGE)
    assert (changed.outcome, changed.policy) == ("review", "default@2")


def test_queued_upload_keeps_a_policy_that_was_removed(database, intake, worker):
    store_policy(database, "mine")
    (accepted,) = intake.accept([Submission(io.BytesIO(IMAGE), policy="mine")], "live")
    with database.write() as connection:
        policies.remove_policy(connection, "mine")
    worker.drain()
    assert read_record(database, accepted.id).policy == "mine@1"


def test_identical_uploads_are_decoded_once_and_each_gets_thumbnails(
    database, intake, worker, count_decodes
):
    ids = enqueue_images(intake, 9, content=create_png(GREY))
    worker.drain()
    first, *others = (read_record(database, image_id) for image_id in ids)
    assert count_decodes(create_png(GREY)) == 1
    assert all(read_thumbnails(database, first))
    for record in others:
        assert (record.outcome, record.findings) == ("review", first.findings)
        assert read_thumbnails(database, record) == read_thumbnails(database, first)


def test_hash_lists_apply_to_cached_results_and_only_flagged_images_have_previews(
    database, moderate_upload, count_decodes
):
    def get_outcome_and_preview():
        record = moderate_upload(IMAGE)
        return record.outcome, bool(read_thumbnails(database, record)[1])

    listed = [compute_pdq(IMAGE)]
    assert get_outcome_and_preview() == ("allow", False)
    hash_lists.import_hashes(database, "block", listed)
    assert get_outcome_and_preview() == ("block", True)
    decode_count = count_decodes(IMAGE)
    assert get_outcome_and_preview() == ("block", True)
    with database.write() as connection:
        list_entries.remove_hashes(connection, "block", listed)
    assert get_outcome_and_preview() == ("allow", False)
    assert count_decodes(IMAGE) == decode_count


def test_errors_are_not_cached(moderate_upload, count_decodes):
    assert [moderate_upload(b"junk").outcome for _ in range(2)] == ["error", "error"]
    assert count_decodes(b"junk") == 2


def test_cache_misses_for_a_new_model_or_a_policy_that_needs_a_skipped_network(
    database, moderate_upload, count_decodes
):
    moderate_upload(IMAGE)
    networks.install_network()
    store_policy(database, "cheap", skip_network_below=0.9)
    store_policy(database, "cheaper", skip_network_below=1.0)
    assert "sexual" not in moderate_upload(IMAGE, "cheap").findings.scores
    assert "sexual" not in moderate_upload(IMAGE, "cheaper").findings.scores
    assert count_decodes(IMAGE) == 2
    assert "sexual" in moderate_upload(IMAGE).findings.scores
    assert count_decodes(IMAGE) == 3


def test_decoder_version_depends_on_the_limits_and_min_side():
    version = compute_decoder_version(Limits(), 0)
    assert version == compute_decoder_version(Limits(), 0)
    assert version != compute_decoder_version(Limits(max_frames=1), 0)
    assert version != compute_decoder_version(Limits(), 300)


def test_preview_and_listed_hash_are_those_of_the_view_that_the_reason_names(
    database, moderate_upload
):
    networks.install_network()
    frames = [
        create_skinless_image(1),
        Image.blend(create_skinless_image(2), Image.new("RGB", (320, 240), networks.SEXUAL), 0.7),
    ]
    data = encode_file(frames[0], "PNG", save_all=True, append_images=frames[1:])
    store_policy(database, "low", scores={"sexual": {"review": 0.2}})
    stored = moderate_upload(data, "low")
    assert stored.reasons[0].view.label == stored.to_public_dict()["view"] == "frame 2"
    assert (
        measure_distance(Image.open(io.BytesIO(read_thumbnails(database, stored)[1])), frames[1])
        < 6
    )
    with database.read() as connection:
        listed = listing.get_image_hashes(connection, "block", stored)
    assert listed[1] == compute_fingerprint(data).get_upright_hash("frame 2")
