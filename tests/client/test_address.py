import pytest

from figleaf.client.address import normalize_service_url, resolve_address
from figleaf.core.errors import FigleafError
from figleaf.settings import Settings
from tests.api.clients import sqlite_only
from tests.servers import HANG_TIMEOUT
from tests.service import Api


@pytest.mark.parametrize(
    ("text", "url"),
    [
        (" https://figleaf.example/moderation/ ", "https://figleaf.example/moderation"),
        ("localhost:8000", "http://localhost:8000"),
        ("[::1]:8000/", "http://[::1]:8000"),
        ("httpd", "http://httpd"),
    ],
)
def test_a_service_url_gains_a_scheme_and_loses_its_trailing_slash(text, url):
    assert normalize_service_url(text) == url


@pytest.mark.parametrize(
    "text",
    [
        "",
        "http://",
        "HTTPS:",
        "http:/host",
        ":8000",
        "ftp://host",
        "host:port",
        "host:80000",
        "xn--",
    ],
)
def test_an_invalid_service_url_is_rejected(text):
    with pytest.raises(FigleafError, match="must name the service"):
        normalize_service_url(text)


@sqlite_only
@pytest.mark.parametrize("stop_method", ["stop", "kill"])
def test_the_first_api_is_found_while_and_after_a_second_one_runs(stop_method, database):
    def find_url(url=None):
        with resolve_address(Settings(), url) as address:
            return address.url

    with Api() as first, Api() as second:
        assert (find_url(), find_url(first.url)) == (second.url, first.url)
        getattr(second, stop_method)()
        second.process.wait(HANG_TIMEOUT)
        assert find_url() == first.url
    with pytest.raises(FigleafError, match="no service runs"):
        find_url()
