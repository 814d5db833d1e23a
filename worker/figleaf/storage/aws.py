"""The botocore client, which resolves the AWS configuration and takes any key literally."""

import os
import re
import ssl
from collections.abc import Iterator
from typing import Any

from botocore.client import BaseClient
from botocore.config import Config
from botocore.credentials import Credentials
from botocore.exceptions import BotoCoreError, ClientError, NoCredentialsError
from botocore.session import Session

from figleaf.runtime.tls import describe_tls_error

# botocore raises ValueError for an invalid endpoint, and OSError for a missing token file.
AWS_ERRORS = (BotoCoreError, ClientError, OSError, ValueError)


class Bucket:
    """A botocore client for the bucket `name`, configured from the AWS variables and profile."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._session = Session()
        self.ca_file: str | None = self._session.get_config_variable("ca_bundle")
        # botocore does not read AWS_REGION, nor obstore's AWS_ENDPOINT and AWS_VIRTUAL_HOSTED_…,
        # with which the endpoint includes the bucket. Ignoring them would send requests elsewhere.
        endpoint = os.getenv("AWS_ENDPOINT_URL_S3") or os.getenv("AWS_ENDPOINT_URL")
        endpoint = endpoint or os.getenv("AWS_ENDPOINT")
        virtual_host_setting = os.getenv("AWS_VIRTUAL_HOSTED_STYLE_REQUEST", "").lower()
        self.is_virtual_hosted = virtual_host_setting in ("1", "true", "on", "yes", "y")
        if endpoint and self.is_virtual_hosted:
            endpoint = endpoint.replace(f"//{name}.", "//", 1)
        self.client: BaseClient = self._session.create_client(
            "s3",
            region_name=os.getenv("AWS_REGION") or None,
            endpoint_url=endpoint or None,
            verify=self.ca_file or ssl.get_default_verify_paths().cafile,
            config=Config(
                signature_version="s3v4",
                # With "auto", presigned URLs name the global endpoint, which newer regions lack.
                s3={"addressing_style": "virtual" if self.is_virtual_hosted else "path"},
                request_checksum_calculation="when_required",  # many compatible stores lack it
                connect_timeout=5,
                retries={"total_max_attempts": 2},  # callers retry
            ),
        )

    def get_credentials(self) -> Credentials:
        if (credentials := self._session.get_credentials()) is None:
            raise NoCredentialsError
        return credentials

    def list_objects(self, prefix: str, limit: int | None = None) -> Iterator[dict[str, Any]]:
        """Yield the ListObjectsV2 entries whose key starts with `prefix`, in key order."""
        pages = self.client.get_paginator("list_objects_v2").paginate(
            Bucket=self.name, Prefix=prefix, PaginationConfig={"MaxItems": limit, "PageSize": limit}
        )
        for page in pages:
            yield from page.get("Contents", ())


def describe_error(error: BaseException) -> str:
    """Return a one-line description of a botocore or obstore `error`."""
    # The lines after the first are obstore's debug dump, its only report of a certificate error.
    summary, _, dump = str(error).partition("\n")
    if match := re.search(r"InvalidCertificate\(\s*(\w+)", dump):
        return f"the TLS certificate was rejected: {match[1]}"
    return describe_tls_error(error) or summary
