"""`figleaf models pull` of the embedding model, of several presets, and from a directory."""

import errno
import hashlib
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
from filelock import FileLock
from typer.testing import CliRunner

from figleaf.cli.main import app
from figleaf.detectors.embedding.detector import IMAGE_GRAPH
from figleaf.detectors.embedding.text import TEXT_GRAPH, TOKENIZER
from figleaf.detectors.onnx_classifier import preset as presets
from figleaf.registry import cache, catalog, downloads, hub, pulling
from figleaf.registry.siglip.preset import CHECKPOINT
from figleaf.settings import Settings, load_settings
from figleaf.storage.blobs import open_blob_store
from tests.registry import embeddings, networks
from tests.registry.hub import serve_directory


@pytest.fixture
def source(tmp_path, monkeypatch):
    """Return a directory with a tiny checkpoint, which the preset `siglip2` then pins."""
    preset = embeddings.write_checkpoint(tmp_path / "source")
    monkeypatch.setattr(pulling, "load_embedding_preset", lambda: preset)
    return tmp_path / "source"


@pytest.fixture
def server(source, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    hub.configure_client()
    with serve_directory(source) as server:
        template = server.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr("huggingface_hub.constants.HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr("huggingface_hub.constants.DOWNLOAD_CHUNK_SIZE", 1000)
        monkeypatch.setattr("huggingface_hub.utils.build_hf_headers", dict)  # never a real token
        no_wait = SimpleNamespace(sleep=lambda seconds: None)
        monkeypatch.setattr("huggingface_hub.file_download.time", no_wait)
        yield server


def run_pull(*arguments):
    return CliRunner().invoke(app, ["models", "pull", *map(str, arguments)])


def pull_with_error(*arguments):
    """Return the error message of a pull, which must install nothing."""
    result = run_pull(*arguments)
    assert result.exit_code != 0 and catalog.list_installed(load_settings()) == []
    return str(result.exception)


def get_active_names():
    return {model.name for model in catalog.load_active_models(load_settings()).members}


def get_download_directory():
    return load_settings().ensure_directory(downloads.DOWNLOADS_DIRECTORY) / "siglip2"


def test_model_is_downloaded_once_and_shared_by_hosts(server, tmp_path, monkeypatch):
    monkeypatch.setenv("FIGLEAF_STORAGE_URL", str(tmp_path / "storage"))
    monkeypatch.setenv("FIGLEAF_DATABASE_URL", f"sqlite:///{tmp_path}/shared.db")
    first = run_pull("siglip2")
    assert first.exit_code == 0 and "siglip2@" in first.stdout
    assert not get_download_directory().exists()
    assert run_pull("SigLIP2").stdout == first.stdout
    assert server.requests == [(CHECKPOINT, 0), (TOKENIZER, 0)]
    directory = catalog.load_active_models(Settings(home=tmp_path / "other")).embedding.directory
    assert (directory / IMAGE_GRAPH).exists() and not (directory / TEXT_GRAPH).exists()


@pytest.mark.parametrize("has_ranges", [True, False])
def test_interrupted_download_resumes(server, has_ranges):
    server.cut_at = 5000
    message = pull_with_error("siglip2")
    assert "interrupted" in message and "--from DIR" in message
    server.cut_at, server.has_ranges = None, has_ranges
    server.requests.clear()
    assert run_pull("siglip2").exit_code == 0
    assert server.requests[0] == (CHECKPOINT, 5000) and "siglip2" in get_active_names()


@pytest.mark.parametrize("damage", [bytes.swapcase, lambda content: content[:-1]])
def test_damaged_file_is_rejected_and_not_resumed(server, source, damage):
    content = (source / CHECKPOINT).read_bytes()
    (source / CHECKPOINT).write_bytes(damage(content))
    assert f"{CHECKPOINT} is damaged" in pull_with_error("siglip2")
    assert f"{CHECKPOINT} is damaged" in pull_with_error("siglip2", "--from", source)
    (source / CHECKPOINT).write_bytes(content)
    assert run_pull("siglip2").exit_code == 0


def test_pull_repairs_a_damaged_stored_file(source):
    assert run_pull("siglip2", "--from", source).exit_code == 0
    (entry,) = catalog.list_installed(load_settings())
    open_blob_store(load_settings()).delete([cache.get_blob_key(entry.files[IMAGE_GRAPH])])
    assert run_pull("siglip2", "--from", source).exit_code == 0
    assert "siglip2" in get_active_names()


def test_lack_of_space_is_reported_before_the_download(server, source, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=1000))
    assert "the disk is too full" in pull_with_error("siglip2")
    assert server.requests == []
    assert "the storage is full" in pull_with_error("siglip2", "--from", source)


def test_disk_that_fills_during_the_download_is_reported(server, monkeypatch):
    def fail_to_write(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("huggingface_hub.file_download.http_get", fail_to_write)
    assert f"the disk of {get_download_directory()} is full" in pull_with_error("siglip2")


def test_concurrent_download_is_rejected(server):
    with FileLock(f"{get_download_directory()}.lock"):
        assert "is running" in pull_with_error("siglip2")


def test_unknown_preset_is_rejected_before_any_download(server):
    assert "open-nsfw, siglip2" in pull_with_error("siglip2", "siglip3")
    assert server.requests == []


def test_missing_source_file_is_named(source):
    (source / TOKENIZER).unlink()
    assert f"has no {TOKENIZER}" in pull_with_error("siglip2", "--from", source)


def test_several_presets_install_independently(source, tmp_path):
    graph, recommended = networks.build_graph(), presets.find_preset(presets.RECOMMENDED)
    text = (presets.PRESETS / f"{recommended.name}.toml").read_text()
    preset_path = tmp_path / f"{recommended.name}.toml"
    preset_path.write_text(text.replace(recommended.sha256, hashlib.sha256(graph).hexdigest()))
    graph_path = source / Path(recommended.hub.file).name
    graph_path.write_bytes(graph[:-1])
    result = run_pull(preset_path, "siglip2", "--from", source)
    assert "is damaged" in str(result.exception)
    assert {"siglip2", recommended.name} & get_active_names() == {"siglip2"}
    graph_path.write_bytes(graph)
    assert run_pull(preset_path, "siglip2", "--from", source).exit_code == 0
    assert {"siglip2", recommended.name} <= get_active_names()
