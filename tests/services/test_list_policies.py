"""List entries that are limited to policies."""

import hashlib
import io
from contextlib import closing

from typer.testing import CliRunner

from figleaf.cli.main import app
from figleaf.services import hash_files
from figleaf.services.review import listing
from figleaf.services.submissions import Submission
from figleaf.settings import load_settings
from figleaf.tasks.worker_process import WorkerProcess
from tests.api.clients import open_client, parse_problem, sqlite_only
from tests.database.rows import read_record
from tests.hashing import encode_file
from tests.media.images import create_texture

FIRST, SECOND = "a" * 64, "b" * 64


def test_entry_applies_only_under_its_policies_until_it_is_extended(database, intake, notifier):
    image = create_texture(1, (300, 220))
    colour, grey = encode_file(image), encode_file(create_texture(2, (300, 220)).convert("L"))

    def moderate_upload(content):
        submissions = [Submission(io.BytesIO(content), policy=x) for x in ("default", "strict")]
        accepted = intake.accept(submissions, "live")
        worker.drain()
        return [read_record(database, record.id) for record in accepted]

    def get_outcomes(content):
        return [record.outcome for record in moderate_upload(content)]

    with (
        open_client(database) as client,
        closing(WorkerProcess(load_settings(), "test", notifier)) as worker,
    ):
        entry = {"image_id": moderate_upload(colour)[0].id, "policies": ["strict"]}
        assert client.post("/v1/lists/block", json=entry).json()["added"] == 2
        copies = moderate_upload(colour + b"another SHA-256")
        assert [record.outcome for record in copies] == ["allow", "block"]
        with database.read() as connection:
            assert [len(listing.find_matching_entries(connection, x)) for x in copies] == [0, 1]
        assert client.post("/v1/lists/block", json=entry | {"policies": []}).json()["added"] == 2
        assert client.post("/v1/lists/block", json=entry).json()["added"] == 0
        assert get_outcomes(colour) == ["block", "block"]
        entry = {"sha256": hashlib.sha256(grey).hexdigest(), "policies": ["default"]}
        client.post("/v1/lists/allow", json=entry)
        assert get_outcomes(grey) == ["allow", "review"]
        response = client.post("/v1/lists/allow", json=entry | {"policies": ["strct"]})
        assert parse_problem(response) == (422, "there is no policy named 'strct'")


@sqlite_only
def test_export_and_import_keep_the_policies(database):
    def run_lists(*arguments, **options):
        return (
            CliRunner().invoke(app, ["lists", *arguments], catch_exceptions=False, **options).stdout
        )

    run_lists("add", "block", f"pdq:{FIRST}", "--policy", "strict")
    run_lists("import", "block", "-", "--policy", "default", input=f"pdq:{FIRST}\n")
    run_lists("add", "block", f"pdq:{SECOND}", "--policy", "strict")
    exported = run_lists("export", "block")
    assert exported == f"pdq:{FIRST} # policies: default strict\npdq:{SECOND} # policies: strict\n"
    parsed = hash_files.parse_hashes(f"{exported}pdq:{SECOND}".encode())
    assert [entry.policies for entry in parsed] == [("default", "strict"), ()]
    assert run_lists("export", "block", "--kind", "pdq", "--policy", "default") == f"{FIRST}\n"
    assert run_lists("show", "block").endswith("\tstrict\n")
    with open_client(database) as client:
        client.post(
            "/v1/lists/allow/import?policies=strict&policies=default", content=f"sha256:{FIRST}"
        )
        assert client.get("/v1/lists/allow").json()["items"][0]["policies"] == ["default", "strict"]
        assert client.get("/v1/lists/block/export?policy=strct").status_code == 422
