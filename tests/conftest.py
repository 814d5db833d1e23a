import os
import shutil
import signal
from contextlib import closing

import pytest
from hypothesis import HealthCheck, settings

from figleaf.broker.app import create_app
from figleaf.broker.notifier import WorkerNotifier
from figleaf.database.schema import open_database
from figleaf.services.intake import Intake
from figleaf.settings import Settings, load_settings
from figleaf.storage.blobs import open_blob_store
from tests import needs, servers

# The tests start hundreds of processes, which would otherwise each compile the source.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
# A shell starts background jobs with SIGINT ignored, which the commands under test would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=40,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")

TIME_BUDGETS = (
    "figleaf.api.pages.search.SEARCH_TIMEOUT_SECONDS",
    "figleaf.api.v1.lists.SEARCH_TIMEOUT_SECONDS",
    "figleaf.services.review.copies.REQUEST_SECONDS",
    "figleaf.services.review.copies.SWEEP_SECONDS",
)


def pytest_addoption(parser):
    parser.addoption(
        "--servers",
        action="store_true",
        default=needs.IS_CI,
        help="also run the tests that start a server or a browser (default under CI=true)",
    )


def pytest_configure(config):
    needs.allows_servers = config.getoption("--servers")


@pytest.fixture(autouse=True)
def home(tmp_path_factory, monkeypatch):
    """Isolate each test from the user's own settings and home."""
    for name in [name for name in os.environ if name.startswith("FIGLEAF_")]:
        monkeypatch.delenv(name)
    directory = tmp_path_factory.mktemp("home")
    monkeypatch.setenv("FIGLEAF_HOME", str(directory))
    return directory


@pytest.fixture(autouse=True)
def extend_time_budgets(monkeypatch):
    """Keep a slow machine from cutting short the work that a request does within a time budget."""
    for name in TIME_BUDGETS:
        monkeypatch.setattr(name, servers.HANG_TIMEOUT)


@pytest.fixture(scope="session")
def data():
    return needs.require_data_directory()


@pytest.fixture(scope="session")
def postgres():
    # fsync guards only against a crash of the host, and each dropped database forces a checkpoint.
    with servers.Postgres(fsync=False) as server:
        yield server


@pytest.fixture(scope="session")
def s3():
    with servers.S3() as server:
        yield server


@pytest.fixture
def redis_server(monkeypatch):
    with servers.Redis() as server:
        monkeypatch.setenv("FIGLEAF_BROKER_URL", server.url)
        yield server


@pytest.fixture(scope="module")
def browser():
    executable_path = needs.require_chromium()
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable_path)


@pytest.fixture(scope="session")
def sqlite_template(tmp_path_factory):
    """Return a migrated database. Copying it is far quicker than migrating for each test."""
    template_settings = Settings(home=tmp_path_factory.mktemp("template"), database_url=None)
    open_database(template_settings).close()
    return template_settings.sqlite_file


@pytest.fixture(scope="session")
def postgres_template(postgres):
    """Return the name of a migrated database."""
    url = postgres.create_database()
    open_database(Settings(database_url=url)).close()
    return url.rpartition("/")[2]


@pytest.fixture(params=["sqlite", "postgresql"])
def database(request, monkeypatch, home):
    """Open an empty database of each kind, and point the environment at it."""
    if request.param == "postgresql":
        template = request.getfixturevalue("postgres_template")
        server = request.getfixturevalue("postgres")
        url = server.create_database(template)
        # Deleting hundreds of them at the session's end would stall the other workers' disk I/O.
        request.addfinalizer(lambda: server.drop_database(url))
        monkeypatch.setenv("FIGLEAF_DATABASE_URL", url)
    else:
        shutil.copy(request.getfixturevalue("sqlite_template"), home)
    with closing(open_database(load_settings())) as opened:
        yield opened


@pytest.fixture
def blobs(home):
    return open_blob_store(load_settings())


@pytest.fixture
def notifier(home):
    with closing(WorkerNotifier(create_app(load_settings()))) as opened:
        yield opened


@pytest.fixture
def intake(database, blobs, notifier):
    return Intake(load_settings(), database, blobs, notifier)
