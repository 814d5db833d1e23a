"""Model files: stored by checksum in the shared blob store, and cached on each host."""

import hashlib
import json
import re
import shutil
from datetime import datetime
from pathlib import Path

from figleaf.core.errors import FigleafError
from figleaf.core.manifest import MODELS_DIRECTORY, Manifest, ModelEntry
from figleaf.detectors.models import MANIFEST, Model, ModelSet
from figleaf.runtime.paths import create_temp_directory
from figleaf.settings import Settings
from figleaf.storage.blobs import BlobStore, open_blob_store

type ModelFiles = dict[str, bytes]  # the contents of a model directory, by file name


def compute_checksum(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def get_blob_key(digest: str) -> str:
    return f"{MODELS_DIRECTORY}/{digest}"


def delete_partial_uploads(blobs: BlobStore, cutoff: datetime) -> None:
    """Delete the files that a killed `models add` wrote to `blobs` before `cutoff`.

    Their names are a checksum, a dot and a random suffix.
    """
    names = (name for name, written_at in blobs.list(MODELS_DIRECTORY) if written_at < cutoff)
    blobs.delete([get_blob_key(name) for name in names if re.match(r"[0-9a-f]{64}\.", name)])


def build_entry(files: ModelFiles) -> ModelEntry:
    """Return the inactive catalog entry of the model `files`."""
    checksums = {name: compute_checksum(content) for name, content in files.items()}
    return ModelEntry(**json.loads(files[MANIFEST]) | {"files": checksums, "is_active": False})


def load_local_model(settings: Settings, entry: ModelEntry) -> Model:
    """Return this host's copy of `entry`, fetching any file that is missing or damaged."""
    if not entry.files:
        return next(model for model in ModelSet.load_bundled().members if model.id == entry.id)
    names = [name for name in entry.files if name not in entry.deferred_files]
    return Model.read(_fetch_local_files(settings, entry, names))


def fetch_deferred_files(settings: Settings, model: Manifest) -> Path:
    """Fetch the files of `model` that `load_local_model` omits, and return their directory."""
    entry = ModelEntry(**model.model_dump(exclude_defaults=True), files=model.deferred_files)
    return _fetch_local_files(settings, entry, list(entry.files))


def _fetch_local_files(settings: Settings, entry: ModelEntry, names: list[str]) -> Path:
    try:
        directory = settings.ensure_directory(MODELS_DIRECTORY) / entry.id
        directory.mkdir(exist_ok=True)
        for name in names:
            if not _has_checksum(directory / name, entry.files[name]):
                content = fetch_file(open_blob_store(settings), entry, name)
                _write_atomically(directory / name, content)
    except OSError as error:
        message = f"cannot keep a copy of {entry.id} in {settings.home}: {error.strerror}"
        raise FigleafError(message) from error
    return directory


def fetch_file(blobs: BlobStore, entry: ModelEntry, name: str) -> bytes:
    """Return the file `name` of `entry` from `blobs`, after verifying its checksum."""
    content = blobs.get(get_blob_key(entry.files[name]))
    if content is None:
        raise build_missing_error(entry, name)
    if compute_checksum(content) != entry.files[name]:
        raise FigleafError(f"{name} of {entry.id} is damaged in the storage; add the model again")
    return content


def build_missing_error(entry: ModelEntry, name: str) -> FigleafError:
    return FigleafError(
        f"{name} of {entry.id} is not in the storage. Give every host the same "
        "FIGLEAF_STORAGE_URL, or add the model again"
    )


def delete_local_copy(settings: Settings, entry: ModelEntry) -> None:
    shutil.rmtree(settings.home / MODELS_DIRECTORY / entry.id, ignore_errors=True)


def _has_checksum(path: Path, digest: str) -> bool:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest() == digest
    except FileNotFoundError:
        return False


def _write_atomically(path: Path, content: bytes) -> None:
    """Replace `path` with `content` in one step, since other workers read and write it too."""
    with create_temp_directory(path.parents[1]) as directory:
        (directory / path.name).write_bytes(content)
        (directory / path.name).replace(path)
