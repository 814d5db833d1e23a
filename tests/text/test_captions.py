"""Captions and stored text in the service: copies, lists, replay and erasure."""

import io
from contextlib import closing
from dataclasses import replace

import pytest

from figleaf.core.hashes import Hash
from figleaf.core.policy import Policy
from figleaf.core.text.rules import TextRule
from figleaf.core.upload_options import UploadOptions
from figleaf.database import list_entries, tables
from figleaf.detectors.text import ocr
from figleaf.services import policy_file, retention
from figleaf.services.reevaluation import Reevaluation
from figleaf.services.replay import replay_policy
from figleaf.services.submissions import Submission
from figleaf.settings import load_settings
from figleaf.tasks.worker_process import WorkerProcess
from tests.database import rows
from tests.database.reviews import Moderator
from tests.media.images import encode_image
from tests.text.drawing import POLICY, draw_text

IMAGE = encode_image(draw_text("Quokka"))
TEXT_POLICY = replace(POLICY, name="default")
BAD, WORSE = "free bitcoin", "call 202-555-0143"


@pytest.fixture
def upload(database, intake, notifier, monkeypatch):
    """Yield a function that moderates `IMAGE` once with each caption, and returns the records."""
    monkeypatch.setattr(ocr, "BASE_PIXELS", 10_000)
    with closing(WorkerProcess(load_settings(), "test", notifier)) as worker:

        def upload_with_captions(*captions):
            options = (UploadOptions(caption=caption) for caption in captions)
            accepted = intake.accept(
                [Submission(io.BytesIO(IMAGE), options=x) for x in options], "live"
            )
            while rows.read_record(database, accepted[-1].id).status != "done":
                worker.drain()  # it returns after a fixed time
            return [rows.read_record(database, record.id) for record in accepted]

        yield upload_with_captions


def list_codes(database, *records):
    current = (rows.read_record(database, record.id) for record in records)
    return [(record.outcome, *(reason.code for reason in record.reasons)) for record in current]


def test_allow_covers_the_file_but_only_its_own_caption(database, upload):
    policy_file.apply_policy(database, TEXT_POLICY)
    first, same, other = upload(BAD, BAD, WORSE)
    ada = Moderator(database, "ada")
    ada.decide(first, "allow")
    expected = [("allow", "copy_of_allowed"), ("review", "scam")]
    assert list_codes(database, same, other) == expected
    assert list_codes(database, *upload(BAD, WORSE)) == expected


def test_allow_list_does_not_cover_a_caption(database, upload):
    policy_file.apply_policy(database, TEXT_POLICY)
    (record,) = upload(None)
    with database.write() as connection:
        list_entries.add_hashes(connection, "allow", [Hash.from_hex("sha256", record.sha256)])
    assert list_codes(database, *upload("hi", BAD)) == [("allow", "allow_list"), ("review", "scam")]


def test_block_for_a_caption_spares_other_captions(database, upload):
    policy_file.apply_policy(database, TEXT_POLICY)
    first, same, other = upload(BAD, BAD, WORSE)
    ada = Moderator(database, "ada")
    ada.decide(first, "block")
    expected = [("block", "copy_of_blocked", "scam"), ("review", "scam")]
    assert list_codes(database, same, other) == expected
    later = upload(BAD, WORSE, "hi", None)
    assert list_codes(database, *later) == [*expected, ("allow",), ("allow",)]
    ada.decide(other, "allow")
    assert list_codes(database, same, *upload(BAD)) == [expected[0]] * 2
    ada.decide(later[2], "block")  # no rule matched its caption, so this is about the image
    assert upload("bye")[0].outcome == "block"


def test_replay_covers_stored_text_and_allows_no_unread_text(database, upload):
    upload(None, "a quokka")
    policy_file.apply_policy(database, TEXT_POLICY)
    upload(None)
    policy = Policy("default", text_rules=(TextRule("animal", ("quokka",), outcome="block"),))
    result = replay_policy(database, policy, None, None)
    assert (result.outcomes, result.without_text) == ({("allow", "block"): 2}, 1)


def test_reevaluation_applies_text_rules_and_allows_no_unread_text(database, upload):
    unread = upload(None)
    policy_file.apply_policy(database, TEXT_POLICY)
    read = upload(None, "a wombat", BAD)
    policy_file.apply_policy(
        database, Policy("default", text_rules=(TextRule("pet", ("wombat",)),))
    )
    list(Reevaluation(load_settings(), database, None, dry_run=False).run())
    expected = [("review", "text_unavailable"), ("allow",), ("review", "pet"), ("allow",)]
    assert list_codes(database, *unread, *read) == expected


def test_erasure_leaves_no_text_in_the_database_or_the_log(database, blobs, upload, caplog):
    caplog.set_level("INFO")
    policy_file.apply_policy(database, TEXT_POLICY)
    (record,) = upload(WORSE)
    assert record.to_public_dict()["ocr_text"] == "Quokka"
    Moderator(database, "ada").decide(record, "block")
    retention.erase_image(database, blobs, record.id)
    with database.read() as connection:
        dump = repr([connection.execute(x.select()).all() for x in tables.metadata.sorted_tables])
    assert not any(text in dump + caplog.text for text in ("Quokka", "555-0143"))
