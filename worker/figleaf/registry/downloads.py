"""Large pinned files: downloaded from the hub with resumption, or verified in a directory."""

import errno
import hashlib
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from stat import S_ISREG

from filelock import FileLock, Timeout

from figleaf.core.errors import FigleafError
from figleaf.registry import hub
from figleaf.registry.siglip.preset import EmbeddingPreset, PinnedFile
from figleaf.runtime.paths import get_file_mode
from figleaf.settings import Settings

DOWNLOADS_DIRECTORY = "downloads"  # in the home directory


@contextmanager
def download_files(settings: Settings, preset: EmbeddingPreset) -> Iterator[Path]:
    """Yield a directory with the verified files of `preset`.

    It is deleted if the block succeeds. Otherwise it stays, so that the next call resumes.
    """
    directory = settings.ensure_directory(DOWNLOADS_DIRECTORY) / preset.name
    try:
        lock = FileLock(f"{directory}.lock", blocking=False).acquire()
    except Timeout:
        raise FigleafError(f"another `figleaf models pull {preset.name}` is running") from None
    with lock:
        directory.mkdir(exist_ok=True)
        _check_free_space(directory, preset)
        for name, pinned in preset.files.items():
            _download_file(preset, directory / name)
            if mismatch := _describe_mismatch(directory / name, pinned):
                (directory / name).unlink()
                raise FigleafError(
                    f"the download of {name} is damaged: {mismatch}. It was deleted, and nothing "
                    "was installed. Try again"
                )
        yield directory
        shutil.rmtree(directory)


def verify_files(directory: Path, preset: EmbeddingPreset) -> None:
    """Raise `FigleafError` unless `directory` has the files that `preset` pins."""
    source = f"{preset.repo} at revision {preset.revision}"
    for name in preset.files:
        if not S_ISREG(get_file_mode(directory / name)):
            names = " and ".join(preset.files)
            raise FigleafError(f"{directory} has no {name}. It needs {names} of {source}")
    for name, pinned in preset.files.items():
        if mismatch := _describe_mismatch(directory / name, pinned):
            raise FigleafError(f"{directory / name} is damaged, or is not of {source}: {mismatch}")


def _get_size(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0


def _check_free_space(directory: Path, preset: EmbeddingPreset) -> None:
    needed = sum(each.size - _get_size(directory / name) for name, each in preset.files.items())
    if (free := shutil.disk_usage(directory).free) < needed:
        raise FigleafError(
            f"the disk is too full: the download needs {needed / 1e6:,.0f} MB more in "
            f"{directory}, which has {free / 1e6:,.0f} MB free"
        )


def _download_file(preset: EmbeddingPreset, path: Path) -> None:
    """Append to `path` the bytes that it lacks of the file of that name in `preset`."""
    hub.configure_client()
    # `hf_hub_download` discards a partial file when its process ends.
    from huggingface_hub import hf_hub_url
    from huggingface_hub.file_download import http_get
    from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

    size = preset.files[path.name].size
    if _get_size(path) > size:
        path.unlink()
    try:
        with path.open("ab") as file:
            http_get(
                hf_hub_url(preset.repo, path.name, revision=preset.revision),
                file,
                resume_size=file.tell(),
                headers=build_hf_headers() | {"Accept-Encoding": "identity"},  # for byte ranges
                expected_size=size,
                displayed_filename=path.name,
            )
    except Exception as error:  # from the hub's client, httpx or the disk
        if type(error) is OSError and error.errno is None:
            return  # the client's check of the size, which the caller repeats
        cause = hub.describe_error(error)
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            cause = f"the disk of {path.parent} is full"
        raise FigleafError(
            f"cannot download {path.name} of {preset.repo} at revision {preset.revision}: {cause}. "
            f"Run the command again to resume, or get {' and '.join(preset.files)} another way "
            f"and run `figleaf models pull {preset.name} --from DIR`"
        ) from error


def _describe_mismatch(path: Path, pinned: PinnedFile) -> str | None:
    if (size := _get_size(path)) != pinned.size:
        return f"it has {size:,} bytes instead of {pinned.size:,}"
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    if digest != pinned.sha256:
        return f"its SHA-256 checksum is {digest} instead of {pinned.sha256}"
    return None
