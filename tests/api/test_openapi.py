import subprocess

from figleaf.api import polling
from tests import needs
from tests.api.clients import create_moderated_image, run_http_server, sqlite_only
from tests.servers import HANG_TIMEOUT
from tests.service import FIGLEAF, KEY


def test_schemathesis_finds_no_error_or_schema_violation(client, database, tmp_path, monkeypatch):
    """No worker runs, so none of the URLs that it generates is fetched."""
    needs.require_servers()
    monkeypatch.setattr(polling, "MAX_WAIT_SECONDS", 0.001)
    # The API itself would fetch a report's URL.
    monkeypatch.setattr(
        "figleaf.services.review.complaints._download_file", lambda _, url, file: file
    )
    for outcome in ("allow", "review", "block"):
        create_moderated_image(client, database, outcome, skin_map=b"png")
    options = [
        f"--header=Authorization: Bearer {KEY}",
        "--phases=examples,coverage,fuzzing",
        "--max-examples=10",
        "--seed=1",
        f"--request-timeout={HANG_TIMEOUT}",
        "--suppress-health-check=all",
        # No schema can express which policies exist or which hosts may be reached.
        "--exclude-checks=positive_data_acceptance",
    ]
    with run_http_server(database) as url:
        command = [FIGLEAF.with_name("schemathesis"), "run", f"{url}/openapi.json", *options]
        run = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout


@sqlite_only
def test_docs_page_shows_every_operation_and_loads_from_no_other_host(browser, client, database):
    operation_count = sum(map(len, client.get("/openapi.json").json()["paths"].values()))
    with run_http_server(database) as url:
        page = browser.new_page()
        page.set_default_timeout(1000 * HANG_TIMEOUT)
        requested_urls = []
        page.on("request", lambda request: requested_urls.append(request.url))
        page.goto(f"{url}/docs")
        page.get_by_text("Submit Image").click()
        page.get_by_text("Idempotency-Key").wait_for()
        assert page.locator(".opblock").count() == operation_count
        assert page.locator(".errors-wrapper").count() == 0
        assert all(target.startswith((url, "data:")) for target in requested_urls)
