"""Figleaf as users install it: in a fresh environment, outside the checkout."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.needs import IS_CI
from tests.service import Serve

CHECKOUT = Path(__file__).parents[1]

pytestmark = pytest.mark.skipif(not IS_CI, reason="downloads every dependency, so it needs CI=true")


def run_uv(*arguments):
    subprocess.run([sys.executable, "-m", "uv", "--quiet", *arguments], check=True)


def build_wheel(directory):
    run_uv("build", "--wheel", "--out-dir", directory, CHECKOUT)
    return next(directory.glob("*.whl"))


def get_git_url(_directory):
    return f"git+{CHECKOUT.as_uri()}"


@pytest.mark.parametrize("source", [build_wheel, get_git_url])
def test_an_installed_figleaf_moderates_photos_and_serves_its_pages(source, tmp_path, data):
    environment = tmp_path / "environment"
    run_uv("venv", "--python", sys.executable, environment)
    run_uv(
        "pip", "install", "-p", environment, "-c", CHECKOUT / "requirements.lock", source(tmp_path)
    )
    with Serve(program=environment / "bin/figleaf") as service:
        outcomes = {
            service.client.post("/v1/images?wait=120", content=photo.read_bytes()).json()["outcome"]
            for photo in sorted(data.glob("photos/*/*"))[::40]
        }
        assert outcomes == {"allow", "review"}
        for page in ("/docs", "/review"):
            assert service.client.get(page, follow_redirects=True).status_code == 200
