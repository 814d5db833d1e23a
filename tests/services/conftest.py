import pytest

from tests.database.reviews import Moderator


@pytest.fixture
def ada(database):
    return Moderator(database, "ada")


@pytest.fixture
def admin(database):
    return Moderator(database, "root", "admin")
