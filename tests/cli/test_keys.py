import json

import pytest
from typer.testing import CliRunner

from figleaf.cli.main import app
from figleaf.core.errors import FigleafError
from figleaf.database import keys, tables
from figleaf.settings import Settings


def run_keys(*arguments):
    return CliRunner().invoke(app, ["keys", *arguments], catch_exceptions=False).stdout.strip()


def test_a_key_is_stored_hashed_and_replaced_under_the_same_name(database):
    def find_key(secret):
        return keys.find_key(database, Settings(), keys.hash_secret(secret))

    old = run_keys("create", "alice", "--scope", "Review, read")
    assert (find_key(old).name, find_key(old).scopes) == ("alice", ("read", "review"))
    with database.read() as connection:
        assert old not in str(connection.execute(tables.api_keys.select()).all())
    with pytest.raises(FigleafError, match="already"):
        run_keys("create", "alice")
    run_keys("revoke", "alice")
    new = run_keys("create", "alice")
    assert (find_key(old), find_key(new).scopes) == (None, ("submit", "read"))
    listed = [json.loads(line) for line in run_keys("list", "--json").splitlines()]
    assert [bool(key["revoked_at"]) for key in listed] == [True, False]
    assert run_keys("list").count("revoked") == 1


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["create", "a", "--scope", "write"], "no scope 'write'"),
        (["create", "a", "--scope", ""], "no scope ''"),
        (["create", "\x1b[31m"], "printable"),
        (["create", "environment"], "FIGLEAF_API_KEY"),
        (["revoke", "nobody"], "no valid key named 'nobody'"),
    ],
)
def test_invalid_argument_is_named_in_the_error(arguments, cause):
    with pytest.raises(FigleafError, match=cause):
        run_keys(*arguments)
