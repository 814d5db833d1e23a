import random
from datetime import UTC, datetime, timedelta
from itertools import product

import pytest

from figleaf.core.policy import OUTCOMES
from figleaf.database.tables import LANES, images
from tests.api.clients import parse_problem, post_image, sqlite_only

START = datetime(2027, 1, 1, tzinfo=UTC)


@pytest.fixture
def image_rows(database):
    """Insert rows in every state, with repeated times that are not strictly in `seq` order."""
    rng, rows = random.Random(1), []
    for index in range(120):
        status = rng.choice(["queued", "running", "done", "done"])
        rows.append(
            {
                "id": f"{index:032x}",
                "external_id": rng.choice(["a", "b", None]),
                "sha256": rng.choice("ab") * 64,
                "url": rng.choice([None, "https://images.example/a"]),
                "policy": "default",
                "lane": rng.choice(LANES),
                "status": status,
                "outcome": rng.choice(OUTCOMES) if status == "done" else None,
                "lease": "token" if status == "running" else None,
                "due_at": None if status == "done" else START,
                "created_at": START + timedelta(seconds=index // 4 + rng.randrange(3)),
            }
        )
    with database.write() as connection:
        connection.execute(images.insert(), rows)
    return rows


def iter_listed_ids(client, **query):
    query = {name: value for name, value in query.items() if value}
    while True:
        page = client.get("/v1/images", params=query).json()
        yield from (record["id"] for record in page["items"])
        if not page["next_cursor"]:
            return
        query["cursor"] = page["next_cursor"]


def test_pagination_returns_each_match_once_for_any_filter_combination(client, image_rows):
    early, late = (START + timedelta(seconds=seconds) for seconds in (8, 22))
    for status, outcomes, (name, sha256), (since, until) in product(
        (None, "queued", "running", "done"),
        ([], ["review"], ["block", "error", "block"]),
        ((None, None), ("a", None), (None, "A" * 64), ("b", "b" * 64)),
        ((None, None), (early, None), (early, late)),
    ):
        expected = [
            row["id"]
            for row in image_rows
            if status in (None, row["status"])
            and (not outcomes or row["outcome"] in outcomes)
            and name in (None, row["external_id"])
            and sha256 in (None, row["sha256"], row["sha256"].upper())
            and (since or START) <= row["created_at"] < (until or START + timedelta(1))
        ]
        filters = {"status": status, "outcome": outcomes, "external_id": name, "sha256": sha256}
        listed_ids = list(iter_listed_ids(client, limit=7, since=since, until=until, **filters))
        assert sorted(listed_ids) == expected
        assert since or listed_ids == expected[::-1]


def test_cursor_survives_its_records_erasure_and_ignores_newer_records(client):
    ids = [post_image(client) for _ in range(3)]
    cursor = client.get("/v1/images?limit=1").json()["next_cursor"]
    client.delete(f"/v1/images/{ids[2]}")
    post_image(client)
    assert list(iter_listed_ids(client, cursor=cursor)) == [ids[1], ids[0]]


def test_equivalent_time_formats_select_the_same_records(client, image_rows):
    def count_records(since):
        return len(client.get(f"/v1/images?limit=1000&since={since}").json()["items"])

    spellings = ["T00:00:10Z", "T00:00:10", "T02:00:10%2B02:00", "T02:00:10+02:00", "%2000:00:10"]
    expected = sum(row["created_at"] >= START + timedelta(seconds=10) for row in image_rows)
    assert {count_records(f"2027-01-01{spelling}") for spelling in spellings} == {expected}
    assert (
        count_records("2027-01-01")
        == count_records("0001-01-01T00:00:00%2B23:00")
        == len(image_rows)
    )


@sqlite_only
def test_invalid_filter_is_rejected(client):
    invalid_queries = (
        "outcom=allow",
        "outcome=fine",
        "external_id=",
        "since=2027",
        "since=01/02/2027",
    )
    for query in (*invalid_queries, "status=done&status=queued"):
        assert parse_problem(client.get(f"/v1/images?{query}"))[0] == 422
