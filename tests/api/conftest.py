import pytest

from tests.api.clients import open_client


@pytest.fixture
def client(database):
    with open_client(database) as test_client:
        yield test_client
