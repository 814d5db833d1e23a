"""Reading a long audit trail."""

from typer.testing import CliRunner

from figleaf.cli.main import app
from figleaf.database import audit
from tests.database.rows import record_statements


def test_entries_are_read_a_page_at_a_time(database, monkeypatch):
    monkeypatch.setattr(audit, "BATCH_SIZE", 2)
    with database.write() as connection:
        audit.add_entries(connection, "record.erase", list("abcde"))
    with record_statements(database) as statements:
        assert next(audit.iter_entries(database, audit.AuditFilters())).subject == "e"
    assert len(statements) == 1

    result = CliRunner().invoke(app, ["audit", "--limit", "4"])
    assert [line.split("\t")[5] for line in result.stdout.splitlines()] == list("edcb")
    assert result.stderr == "There are older entries: add --before 2\n"
    assert CliRunner().invoke(app, ["audit", "--limit", "5"]).stderr == ""
