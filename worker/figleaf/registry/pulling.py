"""Installs presets, from the hub or from a directory that has the hub's files."""

from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path, PurePosixPath

from figleaf.core.errors import FigleafError
from figleaf.detectors.onnx_classifier.preset import Preset, find_preset
from figleaf.registry import cache, catalog, changes, directories, downloads, hub, packing
from figleaf.registry.changes import ActiveSetChange
from figleaf.registry.siglip.packing import is_conversion_of, pack_embedding
from figleaf.registry.siglip.preset import EmbeddingPreset, load_embedding_preset
from figleaf.runtime.paths import get_file_mode
from figleaf.runtime.terminal import print_stderr
from figleaf.settings import Settings
from figleaf.storage.blobs import open_blob_store


def pull_presets(
    settings: Settings, names: Sequence[str], source_directory: Path | None
) -> tuple[ActiveSetChange | None, list[str], list[FigleafError]]:
    """Install and activate each of `names`. One that fails does not keep the others out.

    Return the change of the active set if any succeeded, the warnings, and the errors.
    """
    presets = [_find_any_preset(name) for name in dict.fromkeys(names)]  # before any download
    steps, warnings, errors = [], [], []
    for preset in presets:
        try:
            if isinstance(preset, EmbeddingPreset):
                steps.append(_pull_embedding(settings, preset, source_directory))
            else:
                files, notes = packing.pack_network(_get_graph(preset, source_directory), preset)
                steps.append(changes.add_model(settings, files))
                warnings += notes
        except FigleafError as error:
            errors.append(error)
        except OSError as error:  # such as a full disk during the conversion
            cause = f"{error.filename}: {error.strerror}" if error.filename else error.strerror
            errors.append(FigleafError(f"cannot install {preset.name}: {cause}"))
    return ActiveSetChange(steps[0].before, steps[-1].after) if steps else None, warnings, errors


def _find_any_preset(name: str) -> Preset | EmbeddingPreset:
    embedding = load_embedding_preset()
    return embedding if name.lower() == embedding.name else find_preset(name, [embedding.name])


def _get_graph(preset: Preset, source_directory: Path | None) -> bytes:
    """Return the verified graph of `preset`, from `source_directory` or else from the hub."""
    if source_directory is None or preset.hub is None:
        return hub.download_graph(preset)
    path = source_directory / preset.hub.file
    if not get_file_mode(path):
        path = source_directory / PurePosixPath(preset.hub.file).name
    graph = directories.read_file(path, packing.MAX_GRAPH_BYTES)
    if (digest := cache.compute_checksum(graph)) != preset.sha256:
        raise FigleafError(
            f"{path} is damaged, or is not the file of {preset.name}: its SHA-256 checksum is "
            f"{digest} instead of {preset.sha256}"
        )
    return graph


def _pull_embedding(
    settings: Settings, preset: EmbeddingPreset, source_directory: Path | None
) -> ActiveSetChange:
    if source_directory:
        downloads.verify_files(source_directory, preset)
    if model_id := _find_intact_conversion(settings, preset):
        return changes.use_models(settings, [model_id])
    download = downloads.download_files(settings, preset)
    with nullcontext(source_directory) if source_directory else download as directory:
        print_stderr(f"Converting {preset.name} to ONNX, which takes about a minute.")
        return changes.add_model(settings, pack_embedding(directory, preset))


def _find_intact_conversion(settings: Settings, preset: EmbeddingPreset) -> str | None:
    """Return the id of an installed conversion of `preset` whose stored files are undamaged."""
    for entry in reversed(catalog.list_installed(settings)):
        if is_conversion_of(entry, preset):
            blobs = open_blob_store(settings)
            if all(
                cache.compute_checksum(blobs.get(cache.get_blob_key(digest)) or b"") == digest
                for digest in entry.files.values()
            ):
                return entry.id
    return None
