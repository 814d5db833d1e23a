from figleaf.core.errors import ModerationError
from figleaf.database import holds
from figleaf.database.jobs import JobResult
from figleaf.database.records import Record
from figleaf.database.tables import changes, images, previews, skin_maps
from figleaf.services import verdicts
from figleaf.storage.blobs import UPLOADS
from tests.api.clients import create_key_header, create_moderated_image, parse_problem, post_image
from tests.database import rows


def mark_all_held(database):
    with database.write() as connection:
        for row in connection.execute(images.select()).all():
            holds.set_held(connection, Record.from_row(row), held=True)


def create_skin_map_path(client, database):
    image_id = create_moderated_image(client, database, "review", skin_map=b"png")
    return f"/v1/images/{image_id}/skin-map"


def test_unknown_or_malformed_id_is_not_found(client):
    for name in ("0" * 32, "a%00b", "%ff", "x" * 5000):
        assert parse_problem(client.get(f"/v1/images/{name}"))[0] == 404


def test_skin_map_is_not_cached_and_requires_admin_when_held(client, database):
    path = create_skin_map_path(client, database)
    moderator = create_key_header(database, "alice", "review")
    response = client.get(path, headers=moderator)
    assert (response.content, response.headers["content-type"]) == (b"png", "image/png")
    assert response.headers["cache-control"] == "no-store"
    mark_all_held(database)
    assert parse_problem(client.get(path, headers=moderator))[0] == 403
    assert client.get(path, headers=create_key_header(database, "root", "admin")).content == b"png"
    copy_path = create_skin_map_path(client, database)
    assert parse_problem(client.get(copy_path, headers=moderator))[0] == 403
    assert (
        "no verdict yet"
        in parse_problem(client.get(f"/v1/images/{post_image(client)}/skin-map"))[1]
    )


def test_delete_erases_everything_even_during_moderation(client, database, blobs):
    done = create_moderated_image(client, database, "review", skin_map=b"png", preview=b"jpeg")
    running, lease = post_image(client), rows.claim_batch(database)
    for image_id in (done, running):
        assert client.delete(f"/v1/images/{image_id}").status_code == 204
        assert client.delete(f"/v1/images/{image_id}").status_code == 404
    assert rows.finish_batch(database, lease) == []
    assert not any(
        rows.count_rows(database, table) for table in (images, changes, previews, skin_maps)
    )
    assert list(blobs.list(UPLOADS)) == []


def test_held_image_cannot_be_erased(client, database):
    path = f"/v1/images/{create_moderated_image(client, database, 'block')}"
    mark_all_held(database)
    assert parse_problem(client.delete(path))[0] == 409
    assert client.get(path).json()["outcome"] == "block"


def test_only_retryable_errors_are_listed_and_retried(client, database):
    def create_failed_image(is_retryable):
        image_id, lease = post_image(client), rows.claim_batch(database)
        error = ModerationError("code", "detail", is_retryable=is_retryable)
        with database.write() as connection:
            verdicts.finish_jobs(connection, lease, [JobResult.from_error(lease.jobs[0], error)])
        return image_id

    def list_error_ids():
        return [record["id"] for record in client.get("/v1/errors").json()["items"]]

    first, second, damaged = map(create_failed_image, (True, True, False))

    assert list_error_ids() == [second, first]
    assert parse_problem(client.post(f"/v1/images/{damaged}/retry"))[0] == 409
    assert client.post(f"/v1/images/{first}/retry").json() == {"queued": 1}
    assert list_error_ids() == [second]
    assert client.post("/v1/errors/retry").json() == {"queued": 1}
    assert [rows.read_record(database, image_id).status for image_id in (first, second)] == [
        "queued"
    ] * 2
