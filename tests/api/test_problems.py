import pytest

from tests.api.clients import create_moderated_image, parse_problem, sqlite_only


@sqlite_only
@pytest.mark.parametrize("path", ["/v1/lists/block", "/v1/images/{}/decision"])
@pytest.mark.parametrize(
    ("media_type", "body"),
    [("application/x-www-form-urlencoded", "{}"), ("application/json", "{broken")],
)
def test_body_that_is_not_json_gets_an_explanation(client, database, path, media_type, body):
    path = path.format(create_moderated_image(client, database))
    status, detail = parse_problem(
        client.post(path, content=body, headers={"Content-Type": media_type})
    )
    assert status == 422
    assert "valid JSON object, with `Content-Type: application/json`" in detail
