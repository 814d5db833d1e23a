from concurrent.futures import ThreadPoolExecutor

from figleaf.database import keys, review_actions, review_queue, tables
from figleaf.database.review_queue import QueueGroup
from figleaf.services import retention
from tests.database.reviews import Moderator, create_moderated_image
from tests.database.rows import backdate_column


def test_queue_is_ordered_filtered_and_counted(database, blobs):
    create_moderated_image(database, "allowed", bare_skin=0.1)
    create_moderated_image(database, "blocked", gore=0.99)
    create_moderated_image(database, "old", bare_skin=0.5)
    create_moderated_image(database, "gory", bare_skin=0.6, gore=0.7)
    create_moderated_image(database, "risky", bare_skin=0.9, policy="strict")
    erased = create_moderated_image(database, "erased", bare_skin=1.0)
    retention.erase_image(database, blobs, erased.id)
    ada = Moderator(database, "ada")
    assert ada.claim() == ["old", "gory"]
    assert ada.claim(order="riskiest") == ["risky", "gory"]
    assert ada.claim(order="riskiest", reason="bare_skin") == ["risky", "old"]
    assert ada.claim(policy="strict") == ["risky"]
    assert ada.claim(policy="strict", reason="gore") == []
    with database.read() as connection:
        assert set(review_queue.count_groups(connection)) == {
            QueueGroup("bare_skin", "default", False, False, False, 1),
            QueueGroup("bare_skin", "strict", False, False, False, 1),
            QueueGroup("gore", "default", False, False, False, 1),
        }


def test_concurrent_moderators_claim_different_images(database):
    names = [create_moderated_image(database, str(number)).external_id for number in range(12)]
    moderators = [Moderator(database, f"moderator {number}") for number in range(6)]
    with ThreadPoolExecutor(6) as pool:
        claims = list(pool.map(Moderator.claim, moderators))
    assert sorted(name for claimed_names in claims for name in claimed_names) == sorted(names)


def test_claim_ends_on_expiry_or_sign_out(database):
    image = create_moderated_image(database, "only")
    ada, ben = Moderator(database, "ada"), Moderator(database, "ben")
    assert (ada.claim(), ben.claim()) == (["only"], [])
    backdate_column(database, tables.review_queue.c.claimed_until, 1)
    assert (ben.claim(), ada.claim(keep=[image])) == (["only"], [])
    keys.delete_session(database, ben.session)
    assert ada.claim() == ["only"]


def test_riskier_image_does_not_displace_the_displayed_one(database):
    shown = create_moderated_image(database, "shown")
    create_moderated_image(database, "riskier", bare_skin=0.9)
    assert Moderator(database, "ada").claim([shown], order="riskiest") == ["shown", "riskier"]


def test_skip_hides_an_image_from_its_actor_until_it_expires(database):
    ada, ben = Moderator(database, "ada"), Moderator(database, "ben")
    ada.skip(create_moderated_image(database, "hard"))
    assert (ada.claim(), ben.claim()) == ([], ["hard"])
    keys.delete_session(database, ben.session)
    for seconds, claimed_names in (
        (review_actions.UNDO_SECONDS, []),
        (review_actions.SKIP_SECONDS, ["hard"]),
    ):
        backdate_column(database, tables.review_actions.c.created_at, seconds + 1)
        review_actions.expire_actions(database)
        assert ada.claim() == claimed_names
