import io
import os
import re
import uuid

import pytest

from figleaf.core.errors import UnavailableError
from figleaf.settings import Settings, load_settings
from figleaf.storage import blobs as blobs_module
from figleaf.storage.blobs import open_blob_store
from tests.servers import find_free_port
from tests.sites import StubServer, create_private_ca, respond_with


def use_s3(monkeypatch, variables):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("FIGLEAF_STORAGE_URL", f"s3://figleaf/{uuid.uuid4().hex}")


@pytest.fixture(params=["directory", "s3"])
def store(request, monkeypatch):
    if request.param == "s3":
        use_s3(monkeypatch, request.getfixturevalue("s3").variables)
    return open_blob_store(load_settings())


def test_a_blob_is_stored_read_listed_and_deleted(store):
    contents = {f"uploads/{n}": bytes([n]) * 1000 for n in range(9)}
    assert list(store.list("uploads")) == []
    for key, content in contents.items():
        store.put(key, io.BytesIO(content))
    store.put("models/other", io.BytesIO(b"model"))
    assert list(store.get_many([*contents, "uploads/absent"])) == [*contents.values(), None]
    store.delete([*list(contents)[1:], "uploads/absent"])
    assert [name for name, _ in store.list("uploads")] == ["0"]


def test_a_large_blob_is_streamed_in_both_directions(store, monkeypatch):
    monkeypatch.setattr("figleaf.storage.s3.MAX_BUFFERED_BYTES", 1000)
    content = bytes(range(256)) * 10_000
    store.put("uploads/video", io.BytesIO(content))
    with store.open("uploads/video") as file:
        assert file.read() == content
    assert store.open("uploads/absent") is None


def test_an_unreachable_store_is_not_reported_as_a_missing_key(s3, monkeypatch):
    use_s3(monkeypatch, s3.variables | {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{find_free_port()}"})
    with pytest.raises(UnavailableError, match="storage"):
        open_blob_store(load_settings()).get("uploads/a")


def test_a_missing_bucket_or_directory_is_not_reported_as_a_missing_key(
    s3, blobs, home, monkeypatch
):
    (home / "storage").rename(home / "unmounted")
    use_s3(monkeypatch, s3.variables)
    for store in (blobs, open_blob_store(Settings(storage_url="s3://absent"))):
        with pytest.raises(UnavailableError, match="storage"):
            store.get("uploads/a")
    with pytest.raises(UnavailableError, match="storage"):
        blobs.delete(["uploads/a"])


def test_a_nearly_full_disk_rejects_a_put(blobs, monkeypatch):
    monkeypatch.setattr(blobs_module, "MIN_FREE_BYTES", 2**62)
    with pytest.raises(UnavailableError, match="full"):
        blobs.put("uploads/a", io.BytesIO(b"bytes"))
    assert list(blobs.list("uploads")) == []


@pytest.mark.parametrize("status", [400, 403, 404, 405, 501])
def test_a_store_without_bulk_delete_deletes_singly(status, s3, monkeypatch):
    deleted_names = []

    def handle_delete(handler):
        name = handler.path.rpartition("/")[2]
        if handler.command == "POST" or name == "locked":
            return respond_with(403 if name == "locked" else status)(handler)
        deleted_names.append(name)
        respond_with(204)(handler)

    with StubServer(handle_delete) as server:
        use_s3(monkeypatch, s3.variables | {"AWS_ENDPOINT_URL": server.url})
        store = open_blob_store(load_settings())
        store.delete(["uploads/a", "uploads/b"])
        with pytest.raises(UnavailableError, match="locked"):
            store.delete(["uploads/locked", *(f"uploads/{name}" for name in "cdefghijk")])
    assert sorted(deleted_names) == list("abcdefghijk")


def test_an_undeletable_file_does_not_block_other_deletions(blobs, home):
    blobs.put("uploads/a", io.BytesIO(b"bytes"))
    (home / "storage/uploads/directory").mkdir()
    with pytest.raises(UnavailableError):
        blobs.delete(["uploads/directory", "uploads/a"])
    assert blobs.get("uploads/a") is None


def test_aws_profile_supplies_the_credentials_region_endpoint_and_ca(monkeypatch, tmp_path):
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    ca_file, context = create_private_ca(tmp_path)
    with StubServer(respond_with(body=b"bytes"), tls=context) as server:
        (tmp_path / "config").write_text(
            "[profile media]\naws_access_key_id=profile-key\naws_secret_access_key=test\n"
            f"region=eu-west-3\nendpoint_url={server.url}\nca_bundle={ca_file}\n"
        )
        variables = {
            "AWS_CONFIG_FILE": str(tmp_path / "config"),
            "AWS_PROFILE": "media",
            # If the profile were ignored, no request would leave the host.
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_METADATA_ENDPOINT": server.url,
        }
        use_s3(monkeypatch, variables)
        assert open_blob_store(load_settings()).get("uploads/a") == b"bytes"
        monkeypatch.setenv("AWS_PROFILE", "absent")
        with pytest.raises(UnavailableError, match="absent"):
            open_blob_store(load_settings())
    [request] = server.requests
    assert re.search(r"profile-key/\d+/eu-west-3/", request.headers["authorization"])


def test_an_untrusted_certificate_is_named_as_the_cause(s3, monkeypatch, tmp_path):
    with StubServer(respond_with(), tls=create_private_ca(tmp_path)[1]) as server:
        use_s3(monkeypatch, s3.variables | {"AWS_ENDPOINT_URL": server.url})
        with pytest.raises(UnavailableError, match="certificate was rejected: UnknownIssuer"):
            open_blob_store(load_settings()).get("uploads/a")
