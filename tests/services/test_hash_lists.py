import random
from dataclasses import replace

import pytest

from figleaf.core.decision import Decision
from figleaf.core.findings import Reason
from figleaf.core.hashes import Fingerprint, Hash, HashSet
from figleaf.core.views import WHOLE, Box, ViewLocation
from figleaf.database import list_entries, search
from figleaf.services import hash_lists, retention
from figleaf.services.review import listing
from tests.database.rows import (
    claim_batch,
    enqueue_images,
    finish_batch,
    read_record,
    record_statements,
)
from tests.findings import FINDINGS
from tests.hashing import compute_sha256

SKY, ROAD = ViewLocation(box=Box(0, 40, 0, 90)), ViewLocation(box=Box(40, 90, 0, 90))
FRAME, FRAME_PANEL = ViewLocation(8), ViewLocation(8, box=Box(0, 40, 0, 90))
LOCATIONS = WHOLE, SKY, ROAD, FRAME, FRAME_PANEL
VIEWS = {view.label: random.Random(view.label).randbytes(256) for view in LOCATIONS}


def store_image(database, intake, content=b"bytes", flagged=(WHOLE,)):
    (image_id,) = enqueue_images(intake, content=content)
    findings = replace(FINDINGS, views=LOCATIONS, results={}, view=flagged[0] if flagged else WHOLE)
    decision = Decision("allow")
    if flagged:
        decision = Decision("review", (Reason("bare_skin", "", flagged[0], flagged[1:]),))
    pdq = Fingerprint(VIEWS).to_bytes()
    finish_batch(database, claim_batch(database), decision, findings=findings, pdq=pdq)
    return read_record(database, image_id)


def read_block_list(database):
    return set(hash_lists.iter_hashes(database, "block"))


@pytest.mark.parametrize(
    ("flagged", "expected"),
    [
        ((SKY,), (WHOLE, SKY)),
        ((SKY, ROAD, FRAME), (WHOLE, SKY, ROAD, FRAME)),
        ((FRAME_PANEL,), (FRAME, FRAME_PANEL)),  # the first frame may be anybody's photo
        ((), (WHOLE, FRAME)),
    ],
)
def test_image_is_listed_by_its_flagged_views_and_their_whole_frames(
    database, intake, flagged, expected
):
    image = store_image(database, intake, flagged=flagged)
    with database.write() as connection:
        listing.block_image(connection, image, "ada")
    pdq_hashes = {Hash("pdq", VIEWS[view.label][:32]) for view in expected}
    assert read_block_list(database) == {compute_sha256(b"bytes"), *pdq_hashes}


def test_unblocking_keeps_entries_from_other_sources(database, intake):
    first, second = store_image(database, intake), store_image(database, intake)
    with database.write() as connection:
        list_entries.add_hashes(connection, "block", [compute_sha256(b"bytes")])
        listing.block_image(connection, first, "ada")
        listing.block_image(connection, second, "bob")
        assert list_entries.remove_source(connection, first.id)
        assert not list_entries.remove_source(connection, first.id)
    assert len(read_block_list(database)) == 2
    with database.write() as connection:
        list_entries.remove_source(connection, second.id)
    assert read_block_list(database) == {compute_sha256(b"bytes")}


def test_erasing_a_record_keeps_its_list_entries(database, blobs, intake):
    image = store_image(database, intake)
    with database.write() as connection:
        listing.block_image(connection, image, "ada")
    retention.erase_image(database, blobs, image.id)
    assert len(read_block_list(database)) == 2


def test_pdq_hash_fails_the_whole_import_to_the_allow_list(database):
    with pytest.raises(listing.NotListableError, match="SHA-256 only"):
        hash_lists.import_hashes(database, "allow", [compute_sha256(b"a"), Hash("pdq", bytes(32))])
    assert list(list_entries.iter_entries(database)) == []


def test_import_is_idempotent_across_pages(database, monkeypatch):
    monkeypatch.setattr(list_entries, "PAGE_SIZE", 3)
    hashes = [compute_sha256(bytes([index])) for index in range(9)]
    assert hash_lists.import_hashes(database, "block", hashes[:4]) == 4
    assert hash_lists.import_hashes(database, "block", hashes) == 5
    assert list(hash_lists.iter_hashes(database, "block")) == hashes


def test_search_matches_any_view_in_any_orientation(database, intake, monkeypatch):
    monkeypatch.setattr(search, "PAGE_SIZE", 2)
    ids = [store_image(database, intake, bytes([index])).id for index in range(4)]
    (queued_id,) = enqueue_images(intake, content=b"\1")

    def search_ids(*hashes):
        return [
            match.id for _, match in hash_lists.search_images(database, HashSet(hashes)) if match
        ]

    assert search_ids(Hash("pdq", VIEWS["frame 9"][-32:])) == ids[::-1]
    assert search_ids(compute_sha256(b"\1")) == [queued_id, ids[1]]
    assert search_ids(compute_sha256(b"\1"), Hash("pdq", bytes(32))) == [queued_id, ids[1]]
    assert search_ids() == []


def test_export_merges_the_sources_of_a_hash_across_pages(database, monkeypatch):
    monkeypatch.setattr(list_entries, "PAGE_SIZE", 2)
    hashes = [Hash("pdq", bytes([number]) * 32, policies=("strict",)) for number in range(5)]
    hash_lists.import_hashes(database, "block", hashes)
    repeated = [replace(each, policies=("default",)) for each in hashes[::2]]
    hash_lists.import_hashes(database, "block", repeated, source="record")
    exported = hash_lists.iter_distinct_hashes(database, "block")
    with record_statements(database) as statements:
        entries = [next(exported)]
    assert len(statements) == 2
    entries += exported
    assert entries == hashes
    assert [len(each.policies) for each in entries] == [2, 1, 2, 1, 2]
    assert list(hash_lists.iter_distinct_hashes(database, "block", "default")) == repeated
