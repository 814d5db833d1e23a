import re

import pytest

from figleaf.core.findings import SKIPPED
from figleaf.core.hashes import Hash, HashMatches, Match
from figleaf.core.policy import Policy
from figleaf.database import policies
from tests.api.clients import sqlite_only
from tests.database.reviews import (
    Moderator,
    build_upload,
    create_moderated_image,
    create_secret,
    store_result,
)
from tests.findings import ABSTAINED

pytestmark = sqlite_only


@pytest.fixture(autouse=True)
def admin_session(client, database):
    client.post("/review/sign-in", data={"key": create_secret(database, "root", "admin")})


def get_page_text(client, path):
    return " ".join(re.sub("<[^>]*>", " ", client.get(path).text).split())


@pytest.mark.parametrize("is_hold_cached", [True, False])
def test_copy_of_a_held_image_has_a_preview_or_an_explanation(is_hold_cached, client, database):
    """A hold that only the verdict's transaction detects comes too late for a preview."""
    original = create_moderated_image(database)
    Moderator(database, "ada").decide(original, "escalate")
    match = Match(Hash.from_hex("sha256", original.sha256)) if is_hold_cached else None
    upload = build_upload(sha256=original.sha256, policy="strict")
    copy = store_result(database, upload, {"bare_skin": 0.1}, matches=HashMatches(held=match))
    html = client.get("/review").text
    assert "It matches an escalated image" in html
    assert (f"{copy.id}/preview" in html) == is_hold_cached
    assert ("No preview of this copy is stored" in html) != is_hold_cached


def test_requeued_copy_shows_the_reasons_for_its_review(client, database):
    moderator = Moderator(database, "ada")
    allowed = moderator.decide(create_moderated_image(database), "allow")
    copy = create_moderated_image(database, sha256=allowed.sha256)
    moderator.decide(allowed, "undo")
    assert "Reasons It seems to show much bare skin" in get_page_text(
        client, f"/review/pictures/{copy.id}"
    )


@pytest.mark.parametrize("scores", [{}, {"gore": ABSTAINED}], ids=["no model", "abstention"])
def test_required_score_without_a_value_is_marked_unavailable(scores, client, database):
    with database.write() as connection:
        policy, _ = policies.store_policy(connection, Policy("a", scores={"gore": {"block": 0.9}}))
    store_result(database, build_upload(policy="a"), {"bare_skin": 0.1} | scores, policy=policy)
    text = get_page_text(client, "/review")
    assert re.search(r"Gore Unavailable .*Block from 0\.90 The policy needs this score", text)
    assert text.count("The policy needs this score") == 1
    assert ("A score that the policy needs is unavailable" in text) == (not scores)
    assert ("Score unavailable 1" in text) == (not scores)  # the queue's filter


def test_score_that_the_policy_skipped_is_not_marked_unavailable(client, database):
    create_moderated_image(database, bare_skin=0.6, gore=SKIPPED)
    text = get_page_text(client, "/review")
    assert "Gore not computed" in text
    assert "The policy needs this score" not in text


@pytest.mark.parametrize("path", ["/review/search", "/review/held"])
def test_record_table_links_to_the_next_page(path, client, database, monkeypatch):
    for module in ("images", "search"):
        monkeypatch.setattr(f"figleaf.api.pages.{module}.PAGE_SIZE", 2)
    moderator = Moderator(database, "ada")
    images = [moderator.decide(create_moderated_image(database), "escalate") for _ in range(3)]
    first_page = client.get(path).text
    (cursor,) = re.findall(r"before=(\d+)", first_page)
    pages = [first_page, client.get(f"{path}?before={cursor}").text]
    listed = [[image.id in page for image in images] for page in pages]
    assert listed == [[False, True, True], [True, False, False]]
    assert "before=" not in pages[1]
