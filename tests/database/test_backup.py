"""Run the backup commands of docs/operations.md verbatim."""

import re
import shutil
import subprocess
from contextlib import closing
from pathlib import Path

from figleaf.database import records
from figleaf.database.schema import open_database
from figleaf.registry import catalog
from figleaf.settings import load_settings
from tests import needs
from tests.database.rows import claim_batch, enqueue_images, finish_batch, read_record
from tests.registry import networks

OPERATIONS_PAGE = Path(__file__).parents[2] / "docs/operations.md"


def run_script(title, directory):
    (script,) = re.findall(rf"```sh\n# {title}\n(.*?)```", OPERATIONS_PAGE.read_text(), re.DOTALL)
    subprocess.run(["bash", "-euc", script], cwd=directory, check=True)


def test_a_restored_backup_has_the_records_the_models_and_the_queue(
    database, intake, home, tmp_path, request, monkeypatch
):
    backend = "SQLite" if database.is_sqlite else "PostgreSQL"
    needs.require_program("sqlite3" if database.is_sqlite else "pg_dump")
    network = networks.install_network()
    (moderated,) = enqueue_images(intake)
    finish_batch(database, claim_batch(database), "review")
    (queued,) = enqueue_images(intake)
    expected_record = read_record(database, moderated)
    installation_id = records.get_installation_id(database)

    run_script(f"Back up {backend}", tmp_path)
    run_script("Back up the models", tmp_path)
    shutil.rmtree(home)
    if not database.is_sqlite:
        empty_url = request.getfixturevalue("postgres").create_database()
        monkeypatch.setenv("FIGLEAF_DATABASE_URL", empty_url)
    run_script(f"Restore {backend}", tmp_path)
    run_script("Restore the models", tmp_path)

    with closing(open_database(load_settings())) as restored:
        assert read_record(restored, moderated) == expected_record
        assert records.get_installation_id(restored) == installation_id
        models = catalog.load_active_models(load_settings())
        assert [model.id for model in models.networks] == [network]
        finish_batch(restored, claim_batch(restored))
        assert read_record(restored, queued).outcome == "allow"
