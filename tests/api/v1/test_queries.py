import pytest

from tests.api.clients import create_moderated_image, parse_problem, sqlite_only
from tests.database.rows import read_record

pytestmark = sqlite_only


@pytest.mark.parametrize(
    ("path", "name"),
    [
        ("/v1/images?status=done&status=queued", "status"),
        ("/v1/deliveries?status=pending&status=failed", "status"),
        ("/v1/changes?cursor=1&cursor=2", "cursor"),
        ("/v1/errors?limit=1&limit=2", "limit"),
        (f"/v1/lists/block/matches?pdq={'0' * 64}&pdq={'f' * 64}", "pdq"),
    ],
)
def test_repeated_parameter_is_rejected(client, path, name):
    assert parse_problem(client.get(path)) == (422, f"`{name}` takes one value")


def test_a_repeated_parameter_is_found_among_thousands(client):
    query = "&".join(f"p{index}" for index in range(2000))
    assert parse_problem(client.get(f"/v1/images?{query}&p7")) == (422, "`p7` takes one value")


@pytest.mark.parametrize("route", ["images", "batches"])
def test_upload_with_two_policies_is_rejected(client, route):
    response = client.post(f"/v1/{route}?policy=strict&policy=default", files={"file": b"bytes"})
    assert parse_problem(response) == (422, "`policy` takes one value")


@pytest.mark.parametrize(
    ("method", "path", "body"),
    [
        ("POST", "/v1/images/{}/decision?block_list=true", {"action": "block", "revision": 1}),
        ("POST", "/v1/lists/block?note=spam", {"sha256": "0" * 64}),
        ("POST", "/v1/errors/retry?id={}", None),
        ("POST", "/v1/deliveries/resend-failed?image_id={}", None),
        ("DELETE", "/v1/images/{}?dry_run=true", None),
    ],
)
def test_route_without_query_parameters_rejects_a_query(client, database, method, path, body):
    image_id = create_moderated_image(client, database)
    response = client.request(method, path.format(image_id), json=body)
    assert parse_problem(response) == (422, "this route takes no query")
    assert read_record(database, image_id).outcome == "allow"
