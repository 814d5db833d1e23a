"""`python -m tests.test_settings` prints the table of docs/settings.md."""

from pathlib import Path

import pytest

from figleaf.core.errors import FigleafError
from figleaf.settings import Settings, list_misspelt_variables, load_settings


def render_table():
    rows = ["| Variable | Default | Meaning |", "| --- | --- | --- |"]
    for name, field in Settings.model_fields.items():
        default = field.default if isinstance(field.default, int | float | str) else ""
        rows.append(f"| `FIGLEAF_{name.upper()}` | {default} | {field.description} |")
    return "\n".join(rows)


def test_the_reference_page_matches_the_settings():
    assert render_table() in (Path(__file__).parents[1] / "docs/settings.md").read_text()


def test_an_empty_variable_is_unset(monkeypatch):
    monkeypatch.setenv("FIGLEAF_BROKER_URL", "")
    assert load_settings().broker_url is None


@pytest.mark.parametrize("value", ["hunter2", "-1", "nan", "inf"])
def test_the_error_names_the_variable_but_not_its_value(monkeypatch, value):
    monkeypatch.setenv("FIGLEAF_RECORD_DAYS", value)
    with pytest.raises(FigleafError, match="FIGLEAF_RECORD_DAYS") as exc_info:
        load_settings()
    assert value not in str(exc_info.value)


@pytest.mark.parametrize("name", ["figleaf.db", "figleaf.db/below"])
def test_a_home_that_is_a_file_is_rejected(monkeypatch, tmp_path, name):
    (tmp_path / "figleaf.db").touch()
    monkeypatch.setenv("FIGLEAF_HOME", str(tmp_path / name))
    with pytest.raises(FigleafError, match="FIGLEAF_HOME: it must name a directory"):
        load_settings()


def test_an_unexpanded_tilde_is_the_users_home_directory(monkeypatch):
    monkeypatch.setenv("FIGLEAF_HOME", "~/state")
    assert load_settings().home == Path.home() / "state"


if __name__ == "__main__":
    print(render_table())


def test_misspelt_variables_are_named_and_unrelated_ones_are_not(monkeypatch):
    for name in ("RECORDS_DAYS", "DATABSE_URL", "MAX_BYTES", "PORT", "SERVICE_HOST", "TEST_DATA"):
        monkeypatch.setenv(f"FIGLEAF_{name}", "1")
    assert list_misspelt_variables() == [
        "FIGLEAF_DATABSE_URL is no setting, and is ignored; did you mean FIGLEAF_DATABASE_URL?",
        "FIGLEAF_RECORDS_DAYS is no setting, and is ignored; did you mean FIGLEAF_RECORD_DAYS?",
    ]
