"""What is specific to Rekognition's protocol."""

import base64
import hashlib
import json

import pytest
from botocore.exceptions import ClientError

from figleaf.api.compat import rekognition
from figleaf.database.tables import images
from tests.api.clients import open_client, parse_problem, sqlite_only
from tests.api.compat.clients import RekognitionClient
from tests.database.rows import count_rows, read_record
from tests.service import KEY
from tests.shapes import BLUE, GREY, create_png

pytestmark = sqlite_only


def build_headers(key=KEY):
    scope = "20270101/eu-west-1/rekognition/aws4_request"
    authorization = f"AWS4-HMAC-SHA256 Credential={key}/{scope}, SignedHeaders=host, Signature=0"
    return {"Authorization": authorization, "X-Amz-Target": rekognition.TARGET}


def test_s3_object_is_read_only_under_a_listed_prefix(s3, start_service, monkeypatch, database):
    for name, value in (s3.variables | {"FIGLEAF_FETCH_BUCKETS": "platform/compat"}).items():
        monkeypatch.setenv(name, value)
    for key in ("compat/a b+c.png", "private.png"):
        s3.open_bucket("platform").put(key, create_png(BLUE))
    client = RekognitionClient(start_service())

    def moderate_object(bucket, name, **fields):
        return client.call(Image={"S3Object": {"Bucket": bucket, "Name": name, **fields}})

    assert moderate_object("platform", "compat/a b+c.png").is_clean
    for name in ("compat/missing.png", "compat/../private.png"):
        assert moderate_object("platform", name).error == "InvalidS3ObjectException"
    for bucket, name in (("platform", "private.png"), ("figleaf", "compat/a.png")):
        assert moderate_object(bucket, name).error == "InvalidS3ObjectException"
    assert moderate_object("platform/compat", "a b+c.png").error == "InvalidParameterException"
    assert "`Version`" in moderate_object("platform", "compat/a b+c.png", Version="1").message
    assert count_rows(database, images) == 3


def test_bytes_have_the_limit_of_the_service_model(start_service):
    client = RekognitionClient(start_service())
    limit = client.client.meta.service_model.shape_for("ImageBlob").metadata["max"]
    assert client.moderate(bytes(limit)).error == "InvalidImageFormatException"
    for byte_count in (limit + 1, 2 * limit):
        assert client.moderate(bytes(byte_count)).error == "ImageTooLargeException"


def test_highest_min_confidence_does_not_hide_a_review(start_service):
    result = RekognitionClient(start_service()).moderate(create_png(GREY), MinConfidence=100)
    assert [label["Name"] for label in result.body] == ["Figleaf Review"]


def test_other_operations_and_unsupported_parameters_are_rejected(start_service, database):
    client, image = RekognitionClient(start_service(has_worker=False)), {"Bytes": b"bytes"}
    with pytest.raises(ClientError, match="UnknownOperationException"):
        client.client.detect_labels(Image=image)
    for parameters in (
        {"Image": {}},
        {"Image": image | {"S3Object": {"Bucket": "abc", "Name": "a"}}},
        {"Image": {"S3Object": {"Bucket": "abc"}}},
        {"Image": image, "MinConfidence": 101},
        {"Image": image, "ProjectVersion": "x" * 20},
        {"Image": image, "HumanLoopConfig": {"HumanLoopName": "a", "FlowDefinitionArn": "b"}},
    ):
        assert client.call(**parameters).error == "InvalidParameterException", parameters
    assert count_rows(database, images) == 0


def test_bytes_are_decoded_from_any_spelling_of_the_json(client, database, monkeypatch):
    monkeypatch.setattr(rekognition.moderation, "WAIT_SECONDS", 0)
    content = bytes(range(256)) * 300
    body = json.dumps({"Image": {"Bytes": base64.b64encode(content).decode()}})
    for text in (body, body.replace("/", r"\/"), body.replace('"Bytes"', r'"\u0042ytes"')):
        response = client.post("/", content=text, headers=build_headers())
        record = read_record(database, response.headers["figleaf-record-id"])
        assert record.sha256 == hashlib.sha256(content).hexdigest()
    for text in ("", "{", body[:-9], '{"Image": {"Bytes": "!"}}', '{"Image": {"Bytes": ""}}'):
        response = client.post("/", content=text, headers=build_headers())
        assert response.status_code == 400
        assert response.json()["__type"] == "InvalidParameterException"


def test_key_may_contain_the_separators_of_sigv4(database):
    key = f"a/b+c=, d/20270101/{KEY}"
    with open_client(database, api_key=key) as client:
        assert client.post("/", headers=build_headers(key)).status_code == 400
        assert client.post("/", headers=build_headers("a")).status_code == 403
        assert client.post("/").json()["__type"] == "AccessDeniedException"


def test_other_methods_of_the_root_path_are_unchanged(client):
    assert client.get("/", follow_redirects=False).headers["location"] == "review"
    assert parse_problem(client.put("/"))[0] == 405
