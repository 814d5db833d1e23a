"""The real OpenAI and Rekognition clients behind one interface, aimed at a local Figleaf only."""

import base64
import json
from dataclasses import dataclass

import boto3
import openai
from botocore.config import Config
from botocore.exceptions import ClientError
from botocore.validate import validate_parameters

from tests.service import KEY


@dataclass
class CallResult:
    """`error` is the name of the client's exception class, and `code` is OpenAI's error code."""

    headers: dict
    is_clean: bool = False
    body: object = None
    error: str | None = None
    code: str | None = None
    message: str = ""

    @property
    def record_id(self):
        return self.headers["figleaf-record-id"]


def build_image_part(source):
    if isinstance(source, bytes):
        source = f"data:image/png;base64,{base64.b64encode(source).decode()}"
    return {"type": "image_url", "image_url": {"url": source}}


class OpenAiClient:
    def __init__(self, url, key=KEY, *, retries=0, headers=None):
        self.client = openai.OpenAI(
            base_url=f"{url}/v1",
            api_key=key,
            max_retries=retries,
            _strict_response_validation=True,
        )
        self._headers = headers  # the client would replace its own among `default_headers`

    def moderate(self, content):
        return self.call(input=[build_image_part(content)], model="omni-moderation-latest")

    def call(self, **parameters):
        parameters.setdefault("extra_headers", self._headers)
        try:
            response = self.client.moderations.with_raw_response.create(**parameters)
        except openai.APIStatusError as error:
            assert error.body.keys() == {"message", "type", "param", "code"}
            headers, name = dict(error.response.headers), type(error).__name__
            return CallResult(headers, error=name, code=error.code, message=error.body["message"])
        (result,) = response.parse().results
        return CallResult(dict(response.headers), not result.flagged, result)


class RekognitionClient:
    _session = boto3.Session("unused", "unused", region_name="us-east-1")  # caches the model

    def __init__(self, url, key=KEY, *, retries=0, headers=None):
        self.client = self._session.client(
            "rekognition",
            endpoint_url=url,
            aws_access_key_id=key,
            aws_secret_access_key="unused",
            config=Config(retries={"max_attempts": retries}, read_timeout=300, proxies={}),
        )
        events = self.client.meta.events
        events.register("before-call", lambda params, **_: params["headers"].update(headers or {}))
        events.register("after-call", self._validate_response)

    @staticmethod
    def _validate_response(http_response, model, **_):
        """Check the JSON against the service model, since botocore's parser checks nothing."""
        assert http_response.headers["content-type"] == "application/x-amz-json-1.1"
        if http_response.status_code == 200:
            validate_parameters(json.loads(http_response.content), model.output_shape)

    def moderate(self, content, **parameters):
        return self.call(Image={"Bytes": content}, **parameters)

    def call(self, **parameters):
        try:
            response = self.client.detect_moderation_labels(**parameters)
        except ClientError as error:
            headers = error.response["ResponseMetadata"]["HTTPHeaders"]
            return CallResult(headers, error=type(error).__name__, message=str(error))
        labels = response["ModerationLabels"]
        return CallResult(response["ResponseMetadata"]["HTTPHeaders"], not labels, labels)
